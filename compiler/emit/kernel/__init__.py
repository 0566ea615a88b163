"""The C++ of a native function: `values` names and prints expressions, `nests` loops, and `source` the rest."""
