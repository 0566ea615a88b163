"""Finds the line of the user's code in a traceback, or in another thread's stack."""

import linecache
import re
import sys
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import FrameType
from typing import Any

from dflowc.compiler.errors import DflowError, is_our_file
from dflowc.compiler.origins import is_installed


def last_user_line(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not is_our_file(frame.filename)]
    frames = [frame for frame in frames if not is_installed(frame.filename)] or frames
    return f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else ""


def with_user_line(error: DflowError) -> DflowError:
    """Adds the user's line to an error's message, since its traceback may not be shown."""
    line = last_user_line(error)
    if line and not re.search(r", at .+:\d+", error.report["message"]):
        error.report["message"] += f", at {line}"
        error.args = (error.report["message"],)
    return error


def locate(thread: int) -> str | None:
    """The innermost line of user code that the thread is on, and the library function that it is inside, if any."""
    innermost = sys._current_frames().get(thread)
    return None if innermost is None else _describe(frame for frame, _ in traceback.walk_stack(innermost))


def locate_await(awaitable: Any) -> str | None:
    """The same for the `await` at which a coroutine or an async generator is suspended."""
    frames = []
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "ag_frame", None):
        frames.append(frame)
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "ag_await", None)
    return _describe(reversed(frames))


def _describe(frames: Iterable[FrameType]) -> str | None:
    """`frames` begins with the innermost."""
    places = [(frame.f_code, frame.f_lineno) for frame in frames if not is_our_file(frame.f_code.co_filename)]
    if not places:
        return None
    code, line = next((place for place in places if not is_installed(place[0].co_filename)), places[-1])
    source = linecache.getline(code.co_filename, line).strip()
    deepest = places[0][0]
    inside = "" if deepest is code else f", inside {deepest.co_qualname} of {Path(deepest.co_filename).name}"
    return f"at {Path(code.co_filename).name}:{line}{inside}" + (f": {source}" if source else "")
