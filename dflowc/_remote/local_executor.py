"""An executor's main program on the driver's host. It exits when the driver hangs up."""

import atexit
import faulthandler
import io
import os
import sys
from typing import Any

from dflowc._binding.native import bridge, lib
from dflowc._remote import control, signals
from dflowc._remote.hosting import Host


def main(lifeline: int) -> None:
    signals.leave_to_driver()
    if sys.version_info >= (3, 14):
        # A C stack would push the user's own lines out of the report of a death.
        faulthandler.enable(c_stack=False)
    os.set_inheritable(lifeline, False)
    atexit.register(bridge.bar_workers)
    reader = control.Reader(lifeline)
    while (messages := reader.read()) is not None:
        for message in messages:
            if isinstance(message, control.Greeting):
                host = _settle_in(message, lifeline)
            elif isinstance(message, control.Assignment):
                # On the main thread, which some modules insist on being imported by.
                host.take(message)
                signals.reset_handlers()
            else:
                host.obey(message)


def _settle_in(greeting: control.Greeting, lifeline: int) -> Host:
    if not lib.dfrt_local_executor_connect(greeting.arena, greeting.offset, lifeline, greeting.driver_pid):
        sys.exit("dflowc: the driver is gone, or its shared memory cannot be mapped")
    file = io.BufferedWriter(io.FileIO(lifeline, "w", closefd=False))

    def send(message: Any) -> None:
        # One write, which the file's own lock keeps whole.
        file.write(control.encode(message))
        file.flush()

    host = Host(greeting, send)
    if greeting.classes is not None:
        os.close(greeting.classes)
    return host
