"""From the IR to the text of C++ projects. Nothing here depends on the machine, the date or a path."""
