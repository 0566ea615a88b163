"""The command in this process, which saves starting Python and lets a test lower a limit."""

import contextlib
import copy
import io
import signal
import subprocess
import sys

import pytest

from dflowc._cli import main
from dflowc._run.context import log


def dflowc_here(*arguments):
    command, output, errors = ["dflowc", *map(str, arguments)], io.StringIO(), io.StringIO()
    with contextlib.ExitStack() as stack:
        stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        stack.callback(log.setLevel, log.level)
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(sys, "argv", command)
        for owner, name in ((sys, "path"), (log, "handlers"), (log, "propagate")):
            patch.setattr(owner, name, copy.copy(getattr(owner, name)))
        with (
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(errors),
            pytest.raises(SystemExit) as end,
        ):
            main()
    return subprocess.CompletedProcess(command, end.value.code, output.getvalue(), errors.getvalue())


def fails(result, *fragments, status=1):
    assert result.returncode == status, result
    assert "dflowc/" not in result.stderr
    for fragment in fragments:
        assert fragment in result.stderr
