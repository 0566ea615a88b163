"""What every executor does: it runs the nodes that the driver assigns, and passes on what they log.

Each import here delays every start.
"""

import functools
import io
import logging
import marshal
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TextIO

from dflowc._base import unpickling
from dflowc._binding import executors
from dflowc._binding.failure import Failure
from dflowc._binding.machine import Machine
from dflowc._binding.native import bridge
from dflowc._binding.plan import Plan, Post, Settings
from dflowc._remote import control, reentry
from dflowc._remote.packing import Packer
from dflowc._remote.seeding import ExecutorGenerators
from dflowc._remote.settings import DriverSettings

_IN_THE_TEXT = ("msg", "args", "exc_info", "exc_text", "stack_info")


def _current_node() -> str | None:
    current = bridge.current()
    return current[0] if current else None


class _MarkedLines(io.TextIOWrapper):
    """Marks each printed line with the node that wrote it."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__(stream.buffer, stream.encoding, stream.errors, write_through=True)
        self._unfinished = threading.local()

    def write(self, text: str) -> int:
        if (node := _current_node()) is None:
            return super().write(text)
        *lines, self._unfinished.text = (getattr(self._unfinished, "text", "") + text).split("\n")
        super().write("".join(f"{control.NAME_MARK}{node}{control.NAME_MARK}{line}\n" for line in lines))
        return len(text)

    def flush(self) -> None:
        if getattr(self._unfinished, "text", ""):
            self.write("\n")


def _as_data(value: Any) -> Any:
    """Built-in data stays as it is. Anything else becomes text, since the driver may be unable to unpickle it."""
    try:
        return marshal.loads(marshal.dumps(value))
    except ValueError:
        return str(value)


class _ToDriver(logging.Handler):
    def __init__(self, send: Callable[[Any], None]) -> None:
        super().__init__()
        self._pid = os.getpid()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        if os.getpid() != self._pid:
            print(self.format(record), file=sys.stderr)
            return
        try:
            text = self.format(record)
            fields = {key: _as_data(value) for key, value in vars(record).items() if key not in _IN_THE_TEXT}
            self._send({**fields, "msg": text, "node": _current_node()})
        except Exception:
            self.handleError(record)


def _dumps(handshake: control.Handshake, value: Any) -> bytes:
    from dflowc._pickling.pickling import for_executor

    return for_executor(value, known=handshake.modules, only_known=handshake.classes is None).data


def _classes_of_nodes(sent: tuple[list[Plan], DriverSettings]) -> list[type]:
    """The nodes' classes and their bases. They take the driver's present attributes even if already loaded here."""
    targets = [node.python.target for plan in sent[0] for node in plan.nodes if node.python]
    return [base for target in targets if isinstance(target, type) for base in target.__mro__]


class NodeRunner:
    def __init__(self, handshake: control.Handshake, send: Callable[[Any], None]) -> None:
        if handshake.is_shared:
            sys.stdout, sys.stderr = _MarkedLines(sys.stdout), _MarkedLines(sys.stderr)
        logging.root.addHandler(_ToDriver(send))
        for name, level in handshake.log_levels.items():
            logging.getLogger(name).setLevel(level)
        reentry.is_executor = True
        reentry.importing_above.update(handshake.importing)
        self._send = send
        self._settings = Settings(1, "block", handshake.memory_limit)
        # A module may read its program's arguments as it is imported.
        sys.argv[:] = handshake.argv
        self._generators: list[ExecutorGenerators] = []
        self._packer = Packer(
            functools.partial(_dumps, handshake),
            handshake.run,
            handshake.classes,
            lambda generators: self._generators[0].reseed(generators),
        )
        self._ports: dict[bridge.Port, Machine] = {}

    def handle(self, message: control.StackQuery | type[KeyboardInterrupt]) -> None:
        if isinstance(message, control.StackQuery):
            self._answer(message)
        else:
            for port in list(self._ports):
                port.interrupt_udfs()

    def _answer(self, query: control.StackQuery) -> None:
        machines = [each for each in list(self._ports.values()) if each.node_names == (query.node,)]
        places = (machine.locate(0, 0) for machine in machines)
        self._send(query._replace(place=next(filter(None, places), None)))

    def assign(
        self,
        assignment: control.Assignment,
        fetch_artifacts: Callable[[control.Assignment], Any] = lambda _: None,
    ) -> None:
        """Starts the assigned nodes. `fetch_artifacts` gets the files that they need, and gives their folder."""
        wanted = [
            (at, Post(*address, assignment.replica))
            for at, address in enumerate(assignment.addresses)
            if address[0]
        ]
        if not wanted:
            return
        try:
            plans, settings = self._load(assignment, fetch_artifacts(assignment))
        except BaseException as error:
            for _, post in wanted:
                self._report(post, False, "build.load", b"load", error)
                executors.close_channel(post.channel)
            return
        for at, post in wanted:
            threading.Thread(target=self._run, args=(plans[at], post, settings), daemon=True).start()

    def _load(self, assignment: control.Assignment, folder: Any) -> tuple[list[Plan], DriverSettings]:
        if assignment.other_modules:
            unpickling.load(assignment.other_modules, bundle=folder)
        (plans, settings), objects = unpickling.load(assignment.plans, "overwrite", _classes_of_nodes, folder)
        settings.apply_to_process()
        self._generators.append(ExecutorGenerators(assignment.seeds, objects, not self._generators))
        return plans, settings

    def _report(self, post: Post, is_late: bool, code: str, text: bytes, cause: Any) -> None:
        packed = b"" if cause is None else self._packer.pack_exception(text.decode(errors="replace"), cause)
        executors.fail_channel(post.channel, is_late, code, text, packed)

    def _run(self, plan: Plan, post: Post, settings: DriverSettings) -> None:
        try:
            settings.apply_to_thread()
            machine = Machine(plan, self._settings, self._packer, post)
            # The port uses the run until it is freed, so it must keep the machine alive.
            port = bridge.Port(machine, machine.start(), False, None, ())
        except Exception as error:
            self._report(post, False, "build.load", b"load", error)
        else:
            self._ports[port] = machine
            machine.join(-1)
            del self._ports[port]
            for generators in self._generators:
                generators.report(self._send)
            if raw := port.failure():
                failure = Failure._make(raw)
                self._report(post, False, failure.code, failure.message, failure.cause)
            while event := port.next_event():
                failure = Failure._make(event[1])
                self._report(post, True, failure.code, failure.message, failure.cause)
        executors.close_channel(post.channel)
