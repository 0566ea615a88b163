"""Notices that an ending run waits for nothing but threads whose calls have outlived their `call_timeout`."""

import math
import time
from collections.abc import Collection

from dflowc._binding.machine import Machine


class HungThreads:
    def __init__(self, machine: Machine, sources: Collection[str]) -> None:
        self._machine = machine
        self._sources = sources
        self._calls = -1
        self._since = math.inf
        # The nodes that had such a thread at the last look.
        self.nodes: list[str] = []

    def stuck_since(self) -> float:
        """Looks at the run. Gives the time since which nothing else has been called; infinity if something has."""
        stats = {name: self._machine.node_stats(index) for index, name in enumerate(self._machine.node_names)}
        self.nodes = [name for name, node in stats.items() if node.hung_replicas]
        # The sources have been told to stop, so one that is still in its call is blocked too.
        others = [node for name, node in stats.items() if name not in self._sources]
        is_working = any(node.busy_replicas + node.down_replicas > node.hung_replicas for node in others)
        calls, self._calls = self._calls, sum(node.calls for node in others)
        if is_working or calls != self._calls or not self.nodes:
            self._since = math.inf
        else:
            self._since = min(self._since, time.monotonic())
        return self._since
