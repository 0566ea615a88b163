"""Runs the `dflowc` command in this process, which is quick and lets a test patch a limit, and reads its results."""

import contextlib
import copy
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from dflowc._cli import main
from dflowc._udf.context import log
from support.commands import execute
from support.helpers import contents


def dflowc_here(*arguments):
    command = ["dflowc", *map(str, arguments)]
    output, errors = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGTERM, signal.SIGHUP):
            stack.callback(signal.signal, number, signal.getsignal(number))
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
    printed = (stream.buffer.getvalue().decode() for stream in (output, errors))
    return subprocess.CompletedProcess(command, end.value.code, *printed)


def fails(result, *fragments, status=1):
    assert result.returncode == status, result
    assert "dflowc/" not in result.stderr
    for fragment in fragments:
        assert fragment in result.stderr


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def entries(folder):
    return [strict(line) for line in (folder / "index.jsonl").read_bytes().splitlines()]


def on_a_small_disk(folder, *command):
    """Runs the command with 150 KiB mounted on the new folder, which has the same files afterwards."""
    if execute("unshare", "-rm", "true").returncode != 0:
        pytest.skip("needs a mount namespace")
    folder.mkdir()
    script = 'mount -t tmpfs -o size=150k tmpfs "$0" && { "$@"; cp -r "$0" "$0-copy"; }'
    result = execute("unshare", "-rm", "sh", "-c", script, folder, *command)
    folder.with_name(f"{folder.name}-copy").replace(folder)
    return result


def indexed_files(folder):
    """Each result file's name, with its source. The folder must hold nothing but the index and what it lists."""
    listed = entries(folder)
    files = [(name, each["source"]) for each in listed for name in each["files"]]
    assert sorted(contents(folder)) == sorted(["index.jsonl", *(name for name, _ in files)])
    assert len({each["number"] for each in listed}) == len(listed)
    return files


def json_results(folder):
    return [strict(path.read_bytes()) for path in sorted(Path(folder).glob("0*.json"))]
