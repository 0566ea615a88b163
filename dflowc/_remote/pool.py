"""All executors of one run: which node is in which, and their start and end."""

import functools
import io
import os
import sys
import tempfile
import time
import weakref
from collections.abc import Callable

from dflowc._binding.description import Description
from dflowc._binding.executors import arena_descriptor
from dflowc._binding.machine import Machine
from dflowc._binding.plan import NodePlan, Plan, Settings
from dflowc._launch.preparing import Prepared
from dflowc._pickling.pickling import for_executor
from dflowc._remote import control, output, reentry
from dflowc._remote.child import ChildExecutor
from dflowc._remote.environment import cpus_of, device_of, environment, own_variables
from dflowc._remote.executor import Code, Executor, Launch
from dflowc._remote.node_pickler import NodePickler, Pickled
from dflowc._remote.packing import Packer
from dflowc._remote.pinning import Pins
from dflowc._remote.settings import interpreter_variables
from dflowc._udf.reachable import used_on_threads

# An executor always gets this long to exit, whatever `close(timeout=)` says.
_EXIT_SECONDS = 1.0

_open_pools: weakref.WeakSet["ExecutorPool"] = weakref.WeakSet()


def _groups(plan: Plan) -> list[list[int]]:
    """The indices of the remote nodes, grouped by the executors that they share."""
    groups: dict[str | int, list[int]] = {}
    for index, node in enumerate(plan.nodes):
        if node.is_remote:
            groups.setdefault(node.placement.group or index, []).append(index)
    return list(groups.values())


def _connect_to_ray() -> Callable[[Machine, Launch, Code], Executor]:
    from dflowc._remote.ray import cluster

    cluster.connect()
    from dflowc._remote.ray.actor import RayExecutor
    from dflowc._remote.ray.connection import ConnectionRegistry

    return functools.partial(RayExecutor, registry=ConnectionRegistry())


class ExecutorPool:
    def __init__(self, prepared: Prepared, settings: Settings, pins: Pins) -> None:
        """Pickles the remote nodes, so that one which cannot be sent raises before any process starts."""
        plan = prepared.plan
        self.packer: Packer | None = None
        self.pins = pins
        self._settings = settings
        self._names = [node.name for node in plan.nodes]
        self._arena: io.FileIO | None = None
        self._executors: list[Executor] = []
        # The executors of each node, by replica.
        self._by_node: dict[int, list[Executor]] = {}
        self._earlier_restarts: dict[int, int] = {}
        self.pickler = NodePickler(pins, settings.is_tapped)
        groups = _groups(plan)
        self._importing = reentry.check_imports(plan.name) if groups else frozenset()
        self.spans_hosts = any(node.is_cross_host for node in plan.nodes)
        self._make_actor = _connect_to_ray() if self.spans_hosts else None
        self._groups: list[tuple[list[int], Pickled]] = []
        if groups:
            self.pickler.generators.leave_to_threads(used_on_threads(plan))
            self._groups = list(zip(groups, self.pickler.pickle(prepared, groups), strict=True))
            run = id(self) ^ time.time_ns()
            dumps = functools.partial(for_executor, known=self.pickler.modules, only_known=self.spans_hosts)
            # Not os.memfd_create, which conda's builds of Python lack.
            with tempfile.TemporaryFile() as file:
                classes = None if self.spans_hosts else file.fileno()
                self.packer = Packer(lambda value: dumps(value).data, run, classes)
            _open_pools.add(self)

    def start(self, machine: Machine, plan: Plan) -> None:
        if not self._groups:
            return
        # A duplicate, because a restart may need the arena while the run is closing its own descriptor.
        self._arena = io.FileIO(os.dup(arena_descriptor(machine)))
        for indices, plans in self._groups:
            replicas = {index: plan.nodes[index].replicas for index in indices}
            nodes = [plan.nodes[index] for index in indices]
            executors = self._launch(machine, nodes, Code(plans, machine.description, replicas))
            self._by_node |= {index: executors[:count] for index, count in replicas.items()}
        self._groups = []

    def _launch(self, machine: Machine, nodes: list[NodePlan], code: Code) -> list[Executor]:
        assert self.packer and self._arena
        handshake = control.Handshake(
            self._arena.fileno(),
            0,
            self.packer.file.fileno() if self.packer.file else None,
            self.packer.run,
            os.getpid(),
            self._settings.memory_limit,
            nodes[0].placement.group is not None,
            output.log_levels(),
            self._importing,
            self.pickler.modules,
            list(sys.argv),
        )
        label = nodes[0].name if len(nodes) == 1 else f"group {nodes[0].placement.group}"
        restarts = max(node.placement.restarts for node in nodes)
        resources = {key: amount for node in nodes for key, amount in node.placement.resources}
        is_cross_host = nodes[0].is_cross_host
        make = self._make_actor if self._make_actor and is_cross_host else ChildExecutor
        executors = []
        for replica in range(max(node.replicas for node in nodes)):
            variables = (
                interpreter_variables() | own_variables(nodes)
                if is_cross_host
                else environment(nodes, replica)
            )
            launch = Launch(
                label,
                replica,
                variables,
                cpus_of(nodes),
                restarts,
                handshake,
                device_of(nodes, replica),
                resources,
            )
            executors.append(make(machine, launch, code))
        self._executors = [each for each in self._executors if not each.join(0)] + executors
        for executor in executors:
            executor.start()
        return executors

    def launch_replacement(
        self, machine: Machine, plan: Plan, index: int, description: Description, plans: Pickled
    ) -> list[Executor]:
        """Starts a node's new code in fresh executors, where its crash cannot harm the old code.

        The present executors are reused for a group, which must stay together, and for a node with Ray resources,
        which the cluster may not have twice.
        """
        node = plan.nodes[index]
        code = Code(plans, description, {index: node.replicas})
        if node.placement.group is None and not (node.is_cross_host and node.placement.resources):
            return self._launch(machine, [node], code)
        for executor in self._by_node[index]:
            executor.add(code)
        return self._by_node[index]

    def finish_replacement(self, index: int, replacements: list[Executor], has_succeeded: bool) -> None:
        former = self._by_node[index]
        if replacements is former:
            return
        if has_succeeded:
            self._earlier_restarts[index] = self.restarts(index)
            self._by_node[index] = replacements
        for executor in former if has_succeeded else replacements:
            (executor.request_exit if has_succeeded else executor.kill)()

    def pids(self, index: int) -> list[int]:
        """Empty for a node that runs on threads."""
        return [each.pid for each in self._by_node.get(index, ()) if each.pid]

    def hosts(self, index: int) -> list[str]:
        """Empty for a node that runs on the driver's host."""
        return [each.host for each in self._by_node.get(index, ()) if each.host]

    def locate(self, index: int, replica: int) -> str:
        return self._by_node[index][replica].locate(self._names[index])

    def restarts(self, index: int) -> int:
        return self._earlier_restarts.get(index, 0) + sum(
            each.restarts for each in self._by_node.get(index, ())
        )

    def interrupt(self) -> None:
        for executor in self._executors:
            executor.interrupt()

    def kill(self) -> bool:
        """Kills every executor, and says whether there was any."""
        for executor in self._executors:
            executor.kill()
        return bool(self._executors)

    def close(self, timeout: float | None) -> None:
        """Called after the nodes have closed. Executors that have not exited within `timeout` are killed."""
        deadline = None if timeout is None else time.monotonic() + max(timeout, _EXIT_SECONDS)
        try:
            for executor in self._executors:
                executor.request_exit()
            for executor in self._executors:
                executor.join(deadline and max(0.0, deadline - time.monotonic()))
        finally:
            self.kill()
            for executor in self._executors:
                executor.join(_EXIT_SECONDS)
            self.pickler.generators.catch_up()
            self.close_files()

    def close_files(self) -> None:
        if self._arena is not None:
            self._arena.close()
        if self.packer is not None:
            self.packer.close()
        self.pins.release()


def _close_in_child() -> None:
    """A forked child that kept the arena's descriptor would keep all of the shared memory alive."""
    for pool in _open_pools:
        if pool._arena is not None:
            pool._arena.close()


os.register_at_fork(after_in_child=_close_in_child)
