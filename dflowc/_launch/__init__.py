"""From a recorded graph to a run: the deploy file, the plan, and replacing a node."""
