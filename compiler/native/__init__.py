"""From a NumPy function to loops.

tracing/ runs the function and records `tensors`. `fusion` chooses which of them get memory, `lowering` gives the
value of one element of each of those as an `expr`, `loops` arranges the loops around it, and `steps` puts it all in order.
"""
