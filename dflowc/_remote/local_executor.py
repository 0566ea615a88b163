"""The main program of an executor on the driver's host. It exits when the driver closes the control socket."""

import atexit
import faulthandler
import io
import os
import sys
from typing import Any

from dflowc._binding import executors
from dflowc._binding.native import bridge
from dflowc._remote import control, signals
from dflowc._remote.hosting import NodeRunner


def main(control_socket: int) -> None:
    signals.leave_to_driver()
    if sys.version_info >= (3, 14):
        # A C stack would push the user's own lines out of the report of a death.
        faulthandler.enable(c_stack=False)
    os.set_inheritable(control_socket, False)
    atexit.register(bridge.bar_workers)
    reader = control.Reader(control_socket)
    while (messages := reader.read()) is not None:
        for message in messages:
            if isinstance(message, control.Handshake):
                runner = _connect(message, control_socket)
            elif isinstance(message, control.Assignment):
                # This runs on the main thread, because some modules can be imported only there.
                runner.assign(message)
                signals.reset_handlers()
            else:
                runner.handle(message)


def _connect(handshake: control.Handshake, control_socket: int) -> NodeRunner:
    if not executors.connect_local(handshake.arena, handshake.offset, control_socket, handshake.driver_pid):
        sys.exit("dflowc: the driver is gone, or its shared memory cannot be mapped")
    file = io.BufferedWriter(io.FileIO(control_socket, "w", closefd=False))

    def send(message: Any) -> None:
        # A single write, so that the buffered file's lock keeps messages of different threads apart.
        file.write(control.encode(message))
        file.flush()

    runner = NodeRunner(handshake, send)
    if handshake.classes is not None:
        os.close(handshake.classes)
    return runner
