"""The compiler: from a recorded graph to C++ projects and their libraries. Private."""
