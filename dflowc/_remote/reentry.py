"""Stops a module that starts executors as it is imported, if they import it too: each would start more, for ever."""

import sys
import traceback

from dflowc.compiler.errors import DflowError

is_executor = False
# In an executor: the modules that its driver, or a driver above that, was importing when it started executors.
importing_above: set[str] = set()


def check_imports(graph: str) -> frozenset[str]:
    """Raises if such a module is starting executors again. Gives the `importing_above` of the new executors."""
    frames = (
        frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "<module>"
    )
    importing = {frame.f_globals.get("__name__", "__main__") for frame in frames} - {"__main__"}
    if again := importing & importing_above:
        module = min(again)
        raise DflowError(
            "runtime.deadlock",
            f"an executor imports {module}, and the import of {module} starts the executors of {graph} again",
            hint=f"start the graph from a function, after {module} has been imported",
        )
    return frozenset(importing | importing_above)
