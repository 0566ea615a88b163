"""`dflowc replay`, on new dumps and on those of earlier releases."""

import platform
import shlex
import signal
import sys

import pytest
from support.commands import dflowc, execute
from support.helpers import ROOT, unpack, versions_of, write
from support.udfs import same, through

from dflowc._dump.dumping import begin_dump
from dflowc._testing.dumps import find_dump

SCRIPT = """
    import dataclasses
    import dflowc as df

    @dataclasses.dataclass
    class Box:
        size: int

    @df.pyflow
    def pack(size):
        return Box(size)

    @df.pyflow(name="../[bold] größe", placement="process")
    def share(box):
        assert isinstance(box, Box)
        return Box(12 // box.size)

    @df.graph
    def pipeline(size):
        return share(pack(size))
"""
NODE = "../[bold] größe"


def test_the_command_replays_a_killed_script_and_its_edited_code(tmp_path):
    killed = """
    import os, sys
    sys.path.append(sys.argv[1])
    from support.udfs import eventually
    run = pipeline.start(dump="a dump")
    list(run.map([1, 0, 5], return_exceptions=True))
    run(6, user_data=b"last")
    eventually(lambda: b"last" in open("a dump/run-0001/messages.bin", "rb").read())
    os.kill(os.getpid(), 9)
    """
    script = write(tmp_path / "script.py", SCRIPT + killed)
    assert execute(sys.executable, script, ROOT / "tests", cwd=tmp_path).returncode == -signal.SIGKILL
    script.unlink()
    result = dflowc("replay", tmp_path / "a dump", "--node", NODE, "-t", "1-3")
    assert result.returncode == 1 and "cut short" in result.stdout and NODE in result.stdout
    assert "1: equal\ntransaction 2: failed: as in the recorded run\ntransaction 3: equal" in result.stdout
    assert "ZeroDivisionError" in result.stderr and "script.py" in result.stderr

    edited = write(tmp_path / "edited.py", SCRIPT.replace("12 // box.size", "12 // (box.size % 5 or 1)"))
    result = dflowc("replay", tmp_path / "a dump", "--node", NODE, "--code", edited, "-t", "2,3")
    assert result.returncode == 1 and "it gives  Box(size=12)" in result.stdout
    assert "at value.size\n  expected  2\n  received  12" in result.stdout
    assert dflowc("replay", tmp_path, "--node", NODE, "-t", "3-1").returncode == 2


def test_the_reproducing_command_quotes_its_names(tmp_path):
    sink = begin_dump(tmp_path / "a b", through(same)._program())
    assert shlex.split(sink.command_for("it's"))[2:] == [str(tmp_path / "a b" / "run-0001"), "--node", "it's"]


@pytest.mark.parametrize("fixture", versions_of("dump"))
def test_a_dump_of_each_format_version_replays(fixture, tmp_path):
    unpack(fixture, tmp_path)
    result = dflowc("replay", "dump", "--node", "weigh", "--code", "pipeline.py", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.endswith("\n5 equal\n"), result


@pytest.mark.skipif(
    (sys.implementation.cache_tag, platform.machine()) != ("cpython-311", "x86_64"),
    reason="it was built there",
)
@pytest.mark.parametrize("fixture", versions_of("dump")[1:])
def test_a_dump_since_format_2_replays_with_its_own_code_and_that_code_s_classes(fixture, tmp_path):
    unpack(fixture, tmp_path)
    (tmp_path / "pipeline.py").unlink()
    result = dflowc("replay", "dump", "--node", "weigh", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.endswith("\n5 equal\n"), result


def test_a_dump_of_format_3_has_the_names_of_its_streams(tmp_path):
    [inputs] = find_dump(unpack("dump-3", tmp_path) / "dump", "weigh").read({0}).values()
    assert [each.stream_id for each in inputs] == [0, "door", "", "größe", 7]


def test_a_node_that_asks_ray_for_resources_is_replayed_on_a_thread(tmp_path):
    script = write(tmp_path / "script.py", SCRIPT + "\n    with pipeline.start(dump='dump') as run: run(3)\n")
    assert execute(sys.executable, script, cwd=tmp_path).returncode == 0
    on_ray = write(tmp_path / "on_ray.py", SCRIPT.replace('"process"', '"ray", resources={"GPU": 1}'))
    result = dflowc("replay", tmp_path / "dump", "--node", NODE, "--code", on_ray)
    assert result.returncode == 0 and "1 equal" in result.stdout, result
