"""The C++ of a native function: `source` is the way in, `nests` writes its loops, and `values` its expressions."""
