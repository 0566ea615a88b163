"""All executors of one run: which node is in which, and their start and end."""

import io
import os
import time
import weakref
from collections.abc import Sequence

from dflowc._binding.description import Description
from dflowc._binding.machine import Machine
from dflowc._binding.native import lib
from dflowc._binding.plan import NodePlan, Plan, Settings
from dflowc._process import control, output
from dflowc._process.environment import cpus_of, environment
from dflowc._process.executor import Code, Executor, Launch
from dflowc._process.packing import Packer

# An interpreter needs this long to exit, whatever `close(timeout=)` says.
_EXIT_SECONDS = 1.0

_open_fleets: weakref.WeakSet["Fleet"] = weakref.WeakSet()


def _groups(plan: Plan) -> list[list[int]]:
    """The nodes that share executors."""
    groups: dict[str | int, list[int]] = {}
    for index, node in enumerate(plan.nodes):
        if node.is_remote:
            groups.setdefault(node.placement.group or index, []).append(index)
    return list(groups.values())


def _plan_of_one(plan: Plan, index: int) -> Plan:
    calls = tuple(
        call._replace(
            node=0,
            arguments=tuple(each._replace(stream=each.stream and 0) for each in call.arguments),
        )
        for call in plan.calls
        if call.node == index
    )
    return Plan(plan.name, ("",), (plan.nodes[index],), calls, (), "nothing")


class Fleet:
    def __init__(self, plan: Plan, settings: Settings) -> None:
        """Raises for what cannot be sent, before anything is started."""
        self.packer: Packer | None = None
        self._settings = settings
        self._names = [node.name for node in plan.nodes]
        self._arena: io.FileIO | None = None
        self._executors: list[Executor] = []
        # By node, and then by replica.
        self._hosts: dict[int, list[Executor]] = {}
        self._earlier_restarts: dict[int, int] = {}
        # The project's packages that executors import themselves. All must agree on them.
        self._by_name: set[str] = set()
        known = None
        while known != self._by_name:
            known = set(self._by_name)
            self._groups = [(indices, self.pickle_nodes(plan, indices)) for indices in _groups(plan)]
        if self._groups and (pickle := plan.pickle):
            by_name, run = self._by_name, id(self) ^ time.time_ns()
            with io.FileIO(os.memfd_create("dflowc-classes")) as classes:
                self.packer = Packer(
                    lambda value: pickle(value, set(by_name)), by_name.__contains__, run, classes.fileno()
                )
            _open_fleets.add(self)

    def pickle_nodes(self, plan: Plan, indices: Sequence[int]) -> bytes:
        """In one pickle, so that what the nodes share stays shared."""
        assert plan.pickle is not None and plan.blame is not None
        try:
            return plan.pickle([_plan_of_one(plan, index) for index in indices], self._by_name)
        except Exception as error:
            plan.blame(error, [plan.nodes[index].name for index in indices], self._by_name)

    def start(self, machine: Machine, plan: Plan) -> None:
        if not self._groups:
            return
        # A restart may need it while the run is closing its own.
        self._arena = io.FileIO(os.dup(lib.dfrt_arena_descriptor(machine.handle)))
        for indices, plans in self._groups:
            executors = self._launch(
                machine,
                [plan.nodes[index] for index in indices],
                _code(plan, machine.description, indices, plans),
            )
            self._hosts |= {index: executors[: plan.nodes[index].replicas] for index in indices}
        self._groups = []

    def _launch(self, machine: Machine, nodes: list[NodePlan], code: Code) -> list[Executor]:
        assert self.packer and self._arena
        greeting = control.Greeting(
            self._arena.fileno(),
            0,
            self.packer.file.fileno(),
            self.packer.run,
            os.getpid(),
            self._settings.memory_limit,
            nodes[0].placement.group is not None,
            output.log_levels(),
        )
        label = nodes[0].name if len(nodes) == 1 else f"group {nodes[0].placement.group}"
        restarts = max(node.placement.restarts for node in nodes)
        launches = [
            Launch(label, replica, environment(nodes, replica), cpus_of(nodes), restarts, greeting)
            for replica in range(max(node.replicas for node in nodes))
        ]
        executors = [Executor(machine, launch, code) for launch in launches]
        self._executors = [each for each in self._executors if not each.join(0)] + executors
        for executor in executors:
            executor.start()
        return executors

    def host_successor(
        self, machine: Machine, plan: Plan, index: int, description: Description, plans: bytes
    ) -> list[Executor]:
        """New code gets executors of its own, where its crash cannot reach the old; but a group stays together."""
        code = _code(plan, description, [index], plans)
        if plan.nodes[index].placement.group is None:
            return self._launch(machine, [plan.nodes[index]], code)
        for executor in self._hosts[index]:
            executor.add(code)
        return self._hosts[index]

    def settle_succession(self, index: int, successors: list[Executor], has_succeeded: bool) -> None:
        former = self._hosts[index]
        if successors is former:
            return
        if has_succeeded:
            self._earlier_restarts[index] = self.restarts(index)
            self._hosts[index] = successors
        for executor in former if has_succeeded else successors:
            (executor.dismiss if has_succeeded else executor.kill)()

    def pids(self, index: int) -> list[int]:
        """Empty for a node that runs on threads."""
        return [each.pid for each in self._hosts.get(index, ()) if each.pid]

    def locate(self, index: int, replica: int) -> str:
        return self._hosts[index][replica].locate(self._names[index])

    def restarts(self, index: int) -> int:
        return self._earlier_restarts.get(index, 0) + sum(
            each.restarts for each in self._hosts.get(index, ())
        )

    def interrupt(self) -> None:
        for executor in self._executors:
            executor.interrupt()

    def kill(self) -> bool:
        """Says whether there was any."""
        for executor in self._executors:
            executor.kill()
        return bool(self._executors)

    def close(self, timeout: float | None) -> None:
        """When their nodes have closed."""
        deadline = None if timeout is None else time.monotonic() + max(timeout, _EXIT_SECONDS)
        try:
            for executor in self._executors:
                executor.dismiss()
            for executor in self._executors:
                executor.join(deadline and max(0.0, deadline - time.monotonic()))
        finally:
            self.kill()
            for executor in self._executors:
                executor.join(_EXIT_SECONDS)
            self.close_files()

    def close_files(self) -> None:
        if self._arena is not None:
            self._arena.close()
        if self.packer is not None:
            self.packer.close()


def _code(plan: Plan, description: Description, indices: Sequence[int], plans: bytes) -> Code:
    nodes = [(description.graph.nodes + index, plan.nodes[index].replicas) for index in indices]
    return Code(plans, nodes, description)


def _let_go_in_child() -> None:
    """It would keep all of the shared memory alive."""
    for fleet in _open_fleets:
        if fleet._arena is not None:
            fleet._arena.close()


os.register_at_fork(after_in_child=_let_go_in_child)
