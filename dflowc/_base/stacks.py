"""Where in the user's code another thread is."""

import linecache
import sys
import traceback
from pathlib import Path

from dflowc.compiler.errors import is_our_file
from dflowc.compiler.origins import is_installed


def locate(thread: int) -> str | None:
    """The innermost line of the user's, and the function of a library's that it is waiting in."""
    if (innermost := sys._current_frames().get(thread)) is None:
        return None
    places = [(frame.f_code, line) for frame, line in traceback.walk_stack(innermost)]
    places = [place for place in places if not is_our_file(place[0].co_filename)]
    if not places:
        return None
    code, line = next((place for place in places if not is_installed(place[0].co_filename)), places[-1])
    source = linecache.getline(code.co_filename, line).strip()
    deepest = places[0][0]
    inside = "" if deepest is code else f", inside {deepest.co_qualname} of {Path(deepest.co_filename).name}"
    return f"at {Path(code.co_filename).name}:{line}{inside}" + (f": {source}" if source else "")
