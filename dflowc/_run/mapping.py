"""`run.map`: a window of transactions in flight, read in order."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from typing import Any

import numpy as np

from dflowc._binding.native import bridge
from dflowc._run.reporter import ends_the_run
from dflowc.compiler.errors import DflowError

# Taking an item from one of these never waits.
_IN_MEMORY = (list, tuple, range, np.ndarray, str, bytes, dict, set, frozenset)


def _feed(window: bridge.Window) -> None:
    while window.feed():
        pass


def map_in_order(
    run: object,
    port: bridge.Port,
    check_inputs: Callable[[tuple[Any, ...], int | None], None] | None,
    window_size: int,
    context: Context,
    iterables: tuple[Iterable[Any], ...],
    return_exceptions: bool,
) -> Iterator[Any]:
    """The results for the items.

    `run` is only held, since a run ends once nothing refers to it. `context` is that of map()'s caller.
    """
    items = zip(*iterables, strict=False)
    may_block = any(type(iterable) not in _IN_MEMORY for iterable in iterables)
    window = bridge.Window(port, items, check_inputs, window_size, None if may_block else context)
    with contextlib.closing(window):
        if may_block:
            threading.Thread(target=context.run, args=(_feed, window), name="dflowc-map", daemon=True).start()
        while True:
            try:
                # Not `yield from`, which never lets a signal or another thread in.
                for result in window:  # noqa: UP028
                    yield result
                break
            except DflowError as error:
                if not return_exceptions or ends_the_run(error):
                    raise
                failure = error
            yield failure
        # The iterable's own exception is no item's failure, even if it is a DflowError.
        if window.failure is not None:
            raise window.failure
