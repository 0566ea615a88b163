"""Paths, files and checks that tests of every area use."""

import contextlib
import dataclasses
import json
import os
import shutil
import textwrap
from pathlib import Path

import pytest

import dflowc as df

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
CPP = ROOT / "tests/support/cpp"

on_threads_and_executors = pytest.mark.parametrize("where", ["thread", "process"])
everywhere = pytest.mark.parametrize(
    "where", ["thread", "process", pytest.param("ray", marks=pytest.mark.ray)]
)
in_executors = pytest.mark.parametrize("where", ["process", pytest.param("ray", marks=pytest.mark.ray)])


@contextlib.contextmanager
def raises(code, *fragments):
    with pytest.raises(df.DflowError) as caught:
        yield caught
    assert caught.value.code == code, caught.value
    for fragment in fragments:
        assert fragment in str(caught.value)


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return path


def unpack(fixture, folder):
    shutil.unpack_archive(FIXTURES / f"{fixture}.tar.gz", folder, filter="data")
    return folder


def versions_of(kind):
    """The fixtures of this kind, one for each format version."""
    found = sorted(path.name.removesuffix(".tar.gz") for path in FIXTURES.glob(f"{kind}-*.tar.gz"))
    assert found
    return found


def contents(folder):
    """Everything below the folder, by relative path. A subfolder counts as an empty file."""
    paths = folder.rglob("*")
    return {str(path.relative_to(folder)): b"" if path.is_dir() else path.read_bytes() for path in paths}


def deploy_file(folder, version=2, **nodes):
    content = {"format_version": version, "nodes": nodes}
    return write(folder / "deploy.json", json.dumps(content, default=dataclasses.asdict))


def count_own(kind):
    """This process's threads ("task") or descriptors ("fd")."""
    return len(list(Path("/proc/self", kind).iterdir()))


def pid_of(run, node):
    return run.stats()["nodes"][node]["pids"][0]


def codes(results):
    """With each error replaced by its code."""
    return [each.code if isinstance(each, df.DflowError) else each for each in results]


def flip_a_bit(data, place, chance):
    return data[:place] + bytes([data[place] ^ 1 << chance.randrange(8)]) + data[place + 1 :]
