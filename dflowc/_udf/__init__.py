"""UDFs: their decorators, their ports and options, and how a call of one is recorded."""
