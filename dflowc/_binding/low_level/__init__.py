"""The implementation of `dflowc.flow_func`, which calls the UDF ABI through cffi."""
