"""What lets an actor outlive a dropped connection with no batch lost, repeated or out of order.

Ray repeats a call to the actor whose connection broke, but later calls may overtake it, and the first attempt may have
run too. A reply that was on its way is simply lost.
"""

import collections
import threading
from collections.abc import Iterator
from typing import Any, TypeVar

from dflowc._remote.ray.message_batches import MessageBatch

_Item = TypeVar("_Item")

# The number of reports made so far, and the batches of the latest; after a reconnection, of all unconfirmed ones.
Report = tuple[int, list[MessageBatch]]


class ReorderBuffer:
    """Puts each sender's batches back in order, and drops duplicates."""

    def __init__(self) -> None:
        self._last: dict[int, int] = {}
        # By sender, and then by the number of the batch that each follows.
        self._early: collections.defaultdict[int, dict[int, tuple[int, Any]]] = collections.defaultdict(dict)

    def accept(self, sender: int, previous: int, number: int, item: _Item) -> Iterator[_Item]:
        """Yields the items whose turn has come. `previous` is the number that the sender sent before, or -1."""
        early, last = self._early[sender], self._last.get(sender, -1)
        if number > last:
            early[previous] = number, item
        while last in early:
            last, due = early.pop(last)
            self._last[sender] = last
            yield due

    def give_up_on(self, sender: int) -> None:
        """The sender has died, so a gap in its batches will never be filled."""
        self._early.pop(sender, None)


class ReportBuffer:
    """An actor's replies to the driver, each kept until the driver confirms it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: collections.deque[list[MessageBatch]] = collections.deque()
        self._count = 0

    def add(self, batches: list[MessageBatch]) -> Report:
        with self._lock:
            self._kept.append(batches)
            self._count += 1
            return self._count, batches

    def confirm(self, received: int) -> None:
        with self._lock:
            while len(self._kept) > self._count - received:
                self._kept.popleft()

    def unconfirmed(self) -> Report:
        with self._lock:
            return self._count, [batch for batches in self._kept for batch in batches]
