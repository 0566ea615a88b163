"""The one exception, and every code it can carry."""

import contextlib
import errno
import functools
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

# Each code with the hint that it has when the place that raises it knows no better one.
HINTS: Mapping[str, str] = {
    "misconfig.graph_shape": "graph.describe() shows how the graph is wired",
    "misconfig.type": "nothing is converted silently: convert the value, or change the spec",
    "misconfig.option": "see docs/python-api.md for the options and their values",
    "misconfig.version": "upgrade dflowc, or build it again with this version",
    "build.toolchain": "run `dflowc doctor`",
    "build.compile": "fix the first error that is shown",
    "build.unsupported": "rewrite that line, or leave the function in Python",
    "build.pickle": "create such objects in a class's __init__, which runs where the node does",
    "build.load": "check the name that the library registers, and that `ldd` finds all it needs",
    "build.plugin_missing": "install what is named",
    "runtime.udf_failed": "only this transaction failed; the run goes on",
    "runtime.init_failed": "check the node's arguments and what its constructor needs",
    "runtime.node_failed": "to fail one transaction and keep the run, use RaiseException or SetRetCode",
    "runtime.executor_died": "restarts= says how often in a row to start it again",
    "runtime.state_lost": "the stream's next transaction gets a new object; send again what that must know",
    "runtime.timeout": "allow more time, or see run.explain() for what takes it",
    "runtime.closed": "start the graph again",
    "runtime.suspended": "call run.resume() for the node",
    "runtime.dropped": "the transaction was given up before it finished",
    "runtime.cancelled": "run.cancel() was called for its stream; later transactions of the stream run as usual",
    "runtime.overloaded": "try again later, or raise max_waiting",
    "runtime.deadlock": "do not wait for a run from code that the run itself is waiting for",
    "resource.memory": "raise memory_limit, lower queue_depth, or keep fewer results",
    "io.file_not_found": "check the path",
    "io.permission_denied": "check the permissions of the path",
    "io.parse": "the file is damaged or of another kind",
    "io.connection_failed": "check the address, and that the server is up",
    "codec.failed": "the data is damaged or of another format",
}


class DflowError(Exception):
    """Every failure of dflowc.

    `message` is one line. `detail` is printed under it: a traceback, a compiler's output, or expected
    beside received. `facts` must be JSON-able, and go into `report`.
    """

    def __new__(cls, code: str, *args: Any, **kwargs: Any) -> "DflowError":
        return TimeoutError.__new__(_Timeout) if code == "runtime.timeout" else super().__new__(cls)

    def __init__(
        self,
        code: str,
        message: str,
        *,
        node: str | None = None,
        trans_id: int | None = None,
        detail: str = "",
        hint: str | None = None,
        command: str | None = None,
        facts: Mapping[str, Any] | None = None,
    ) -> None:
        self.args = (message,)
        self.code = code
        self.node = node
        self.trans_id = trans_id
        self.report: dict[str, Any] = {
            "code": code,
            "message": message,
            "node": node,
            "trans_id": trans_id,
            "detail": detail.rstrip(),
            "hint": hint or HINTS[code],
            **({"command": command} if command else {}),
            **(facts or {}),
        }

    def __str__(self) -> str:
        report = self.report
        below = [*report["detail"].splitlines(), f"hint: {report['hint']}"]
        if "command" in report:
            below.append(f"reproduce: {report['command']}")
        return "\n  ".join([f"{self.code}: {report['message']}", *below])

    def __reduce__(self) -> tuple[Any, ...]:
        return DflowError, (self.code, self.report["message"]), self.__dict__


class _Timeout(DflowError, TimeoutError):
    """What DflowError gives for runtime.timeout, so that `except TimeoutError` catches it."""


# Tracebacks and pickles show the public name.
DflowError.__module__ = _Timeout.__module__ = "dflowc"
_Timeout.__qualname__ = "DflowError"


def from_os_error(error: OSError, doing: str) -> DflowError:
    """The coded error for a failed file operation. `doing` completes "cannot ...", and names the path."""
    code = "io.file_not_found"
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        code = "io.permission_denied"
    elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
        return DflowError("resource.memory", f"cannot {doing}: {error.strerror}", hint="free some space")
    return DflowError(code, f"cannot {doing}: {error.strerror or error}")


@contextlib.contextmanager
def os_errors(doing: str) -> Iterator[None]:
    """Raises `from_os_error` in place of an OSError in the block."""
    try:
        yield
    except OSError as error:
        raise from_os_error(error, doing) from None


# It is asked of several frames for each node that is recorded.
@functools.lru_cache(1024)
def is_our_file(filename: str) -> bool:
    """Whether a frame of this file is noise in a user's traceback."""
    package = Path(__file__).parent.parent
    return filename.startswith("<frozen ") or Path(filename).is_relative_to(package)


def summarize(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    lines = "".join(traceback.format_exception_only(error)).splitlines()
    # A syntax error starts with an indented excerpt.
    return next(line for line in lines if not line.startswith(" "))


def user_traceback(error: BaseException) -> str:
    """The traceback as Python would print it, without our frames."""
    trace = traceback.TracebackException.from_exception(error)
    trace.stack[:] = [frame for frame in trace.stack if not is_our_file(frame.filename)]
    return "".join(trace.format())
