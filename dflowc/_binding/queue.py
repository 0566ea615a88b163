"""`df.Queue`."""

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from dflowc._binding.native import bridge
from dflowc._binding.timeouts import check_timeout
from dflowc.compiler.errors import DflowError

_T = TypeVar("_T")


def dequeue(index: int, timeout: float | None, *, as_value: bool) -> Any:
    timeout = check_timeout(timeout)
    code, item = bridge.dequeue(index, -1 if timeout is None else timeout, as_value)
    if code == "runtime.closed":
        raise EOFError("the stream has ended")
    if code == "runtime.timeout":
        raise DflowError(code, f"input {index} gave nothing for {timeout} s", hint="catch TimeoutError")
    if code != "ok":
        raise DflowError(code, "a queue can be read only by its own Queue function")
    return item


class Queue(Generic[_T]):
    """An input that a function reads itself. Annotate a parameter with it, and the function is called once."""

    def __init__(self, index: int, check: Callable[[Any], None] | None) -> None:
        self._index = index
        self._check = check

    def get(self, timeout: float | None = None) -> _T:
        """The next value. Raises EOFError at the end of the stream, and TimeoutError after `timeout` seconds, if given."""
        value: _T = dequeue(self._index, timeout, as_value=True)
        if self._check:
            self._check(value)
        return value

    def __iter__(self) -> Iterator[_T]:
        while True:
            try:
                yield self.get()
            except EOFError:
                return


Queue.__module__ = "dflowc"
