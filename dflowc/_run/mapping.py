"""`run.map`: a window of transactions in flight, read in the order of the input or as they finish."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from contextvars import Context
from typing import TYPE_CHECKING, Any

import numpy as np

from dflowc._binding.native import bridge
from dflowc._run.reporter import ends_the_run
from dflowc._udf.context import log
from dflowc.compiler.errors import DflowError

if TYPE_CHECKING:
    from dflowc._binding._bridge import PackedMeta

# Taking an item from one of these never waits.
_IN_MEMORY = (list, tuple, range, np.ndarray, str, bytes, dict, set, frozenset)


class Mapper:
    """Makes the maps of one run."""

    def __init__(
        self,
        graph: str,
        port: bridge.Port,
        check_inputs: Callable[[tuple[Any, ...], int | None], None] | None,
    ) -> None:
        self._graph = graph
        self._port = port
        self._check_inputs = check_inputs
        self._lock = threading.Lock()
        # Items that an iterable gave after its map had closed. The runtime never saw them, so it did not count them.
        self.lost_items = 0

    def results(
        self,
        run: object,
        window_size: int,
        context: Context,
        meta: "PackedMeta",
        iterables: tuple[Iterable[Any], ...],
        return_exceptions: bool,
        is_ordered: bool,
    ) -> Iterator[Any]:
        """The results for the items.

        `run` is only held, since a run ends once nothing refers to it. `context` is that of map()'s caller.
        """
        items = zip(*iterables, strict=False)
        may_block = any(type(iterable) not in _IN_MEMORY for iterable in iterables)
        window = bridge.Window(
            self._port,
            items,
            self._check_inputs,
            meta,
            window_size,
            None if may_block else context,
            is_ordered,
        )
        with contextlib.closing(window):
            if may_block:
                threading.Thread(
                    target=context.run, args=(self._feed, window), name="dflowc-map", daemon=True
                ).start()
            while True:
                try:
                    # Not `yield from`, which never lets a signal or another thread in.
                    for result in window:
                        yield result if is_ordered else (window.index, result)
                    break
                except DflowError as error:
                    if not return_exceptions or ends_the_run(error) or window.index < 0:
                        raise
                    failure = error
                yield failure if is_ordered else (window.index, failure)
            # The iterable's own exception is no item's failure, even if it is a DflowError.
            if window.failure is not None:
                raise window.failure

    def _feed(self, window: bridge.Window) -> None:
        while window.feed():
            pass
        # A wait inside the iterable cannot be called off, and its item cannot be put back.
        if window.has_lost_item:
            log.warning(
                "a map of %s was closed while it waited for its iterable, and has dropped the item that then came; "
                "to lose none, end the iterable and read the map to its end",
                self._graph,
            )
            with self._lock:
                self.lost_items += 1
