"""The Ray actor that wraps a RemoteExecutor, and the check that its host is like the driver's.

The class and `facts` are defined inside functions so that they are pickled by value. A host without dflowc can then
still say so.
"""

import functools
import importlib
import importlib.metadata
import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import ray

from dflowc.compiler.errors import DflowError


def _make_facts() -> Callable[[], dict[str, str]]:
    def facts() -> dict[str, str]:
        """What libraries, pickled code and records depend on."""
        version = next(
            (each.version for each in importlib.metadata.distributions(name="dflowc")), "not installed"
        )
        python = (
            f"{platform.python_implementation()} {sys.version_info[0]}.{sys.version_info[1]}{sys.abiflags}"
        )
        return {"architecture": platform.machine(), "Python": python, "dflowc": version}

    return facts


_facts = _make_facts()


def check_host(theirs: Mapping[str, str], host: str) -> None:
    for name, ours in _facts().items():
        if theirs[name] != ours:
            hint = "hosts must be alike in that; resources= chooses among them"
            raise DflowError(
                "misconfig.version",
                f"on the Ray host {host}, {name} is {theirs[name]}, and here {ours}",
                hint=hint,
            )


@functools.cache
def actor_class() -> Any:
    facts = _facts

    class Executor:
        _executor: Any = None

        def describe_host(self) -> tuple[dict[str, str], str, str, int]:
            node = ray.get_runtime_context().get_node_id()
            return facts(), f"{platform.node()} ({ray.util.get_node_ip_address()})", node, os.getpid()

        def set_up(self, *arguments: Any) -> Any:
            # The call is repeated if its reply was lost.
            if self._executor is None:
                module = importlib.import_module("dflowc._remote.ray.remote_executor")
                self._executor = module.RemoteExecutor(*arguments)
            return self._executor.journal.path

        def clock(self) -> int:
            return time.monotonic_ns()

        # Ray repeats a call whose connection broke, perhaps after later ones. The executor restores their order.
        @ray.method(max_task_retries=-1)  # type: ignore[untyped-decorator]
        def deliver(self, batch: Any) -> None:
            self._executor.deliver(batch)

        @ray.method(max_task_retries=-1)  # type: ignore[untyped-decorator]
        def deliver_forwarded(self, batch: Any, piggybacked: Any, previous: int) -> None:
            self._executor.deliver_forwarded(batch, piggybacked, previous)

        # Not a generator: Ray can free an object whose reference is inside one of a generator's items.
        @ray.method(concurrency_group="reporting")  # type: ignore[untyped-decorator]
        def report(self, epoch: int, received: int) -> Any:
            return self._executor.report(epoch, received)

        def reconnect(self, epoch: int) -> None:
            self._executor.reconnect(epoch)

    return ray.remote(concurrency_groups={"reporting": 1}, enable_task_events=False)(Executor)
