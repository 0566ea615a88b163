"""Implements `trace=`: opens the file, and runs the runtime's trace writer on a Python thread."""

import fcntl
import itertools
import json
import logging
import os
from pathlib import Path

from dflowc._base.background import BackgroundThread
from dflowc._binding.machine import Machine
from dflowc._observe.layout import Layout
from dflowc.compiler.errors import from_os_error

_log = logging.getLogger("dflowc")


def _claim(path: Path) -> int:
    """Opens, locks and empties the file. If another run has it locked, this takes `name-2.json`, and so on."""
    for number in itertools.count(1):
        free = path if number == 1 else path.with_stem(f"{path.stem}-{number}")
        file = os.open(free, os.O_WRONLY | os.O_CREAT | os.O_NONBLOCK, 0o666)
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.fstat(file).st_size > 0:
                os.ftruncate(file, 0)
        except OSError as error:
            os.close(file)
            if not isinstance(error, BlockingIOError):
                raise
        else:
            break
    if free != path:
        _log.warning("another run is tracing to %s, so this one traces to %s", path, free)
    return file


class Tracer(BackgroundThread):
    def __init__(self, machine: Machine, layout: Layout, path: Path) -> None:
        super().__init__("trace", "the trace to be written")
        self._machine = machine
        self._path = path
        self._names = [
            json.dumps(name)[1:-1] for name in (*(call.label for call in layout.calls), layout.name)
        ]
        self._file = -1

    def start(self) -> None:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._file = _claim(self._path)
        except OSError as error:
            self._report(error)
        super().start()

    def _serve(self) -> None:
        error, lost = self._machine.write_trace(self._file, self._names)
        if self._file >= 0:
            # Unlocked explicitly, because closing would not release a lock that a forked child shares.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            os.close(self._file)
        if error:
            self._report(OSError(error, os.strerror(error)))
        elif lost:
            _log.warning("%d events came too fast to be written to the trace %s", lost, self._path)

    def _report(self, error: OSError) -> None:
        _log.error(
            "%s\n  the run goes on, and the trace ends here",
            from_os_error(error, f"write the trace {self._path}"),
        )
