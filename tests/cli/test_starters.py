"""`dflowc new`."""

import json
import re
import shlex
import sys

import pytest
from support.cli import dflowc_here
from support.commands import dflowc, execute, succeed
from support.helpers import write


@pytest.mark.parametrize(("name", "flags"), [("numpy", []), ("my größe-1", ["--cpp"])])
def test_a_starter_passes_its_own_test_and_its_readme_is_true(tmp_path, name, flags):
    assert dflowc("new", name, *flags, cwd=tmp_path).returncode == 0
    project = tmp_path / name
    succeed(sys.executable, "-m", "pytest", cwd=project)
    readme = (project / "README.md").read_text()
    commands = re.findall(r"^dflowc (.*)", readme.partition("## Debugging")[0], re.MULTILINE)
    assert readme.startswith(f"# {name}\n") and len(commands) == 4
    for command in commands:
        result = dflowc(*shlex.split(command, comments=True), cwd=project)
        assert (result.returncode, result.stderr) == (0, "")


def test_the_cpp_starter_has_a_compile_command_before_any_build(tmp_path):
    dflowc_here("new", tmp_path, "--cpp")
    [entry] = json.loads((tmp_path / "build/compile_commands.json").read_text())
    assert entry["file"] == str(tmp_path / "smooth.cpp")
    result = execute(*entry["arguments"], "-fsyntax-only", "-Wextra", cwd=entry["directory"])
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize("name", ["class", "pipeline", "a/b", "-x", "{{ it's }}"])
def test_any_name_will_do(tmp_path, name, monkeypatch):
    monkeypatch.chdir(tmp_path)
    advice = dflowc_here("new", "--", name).stdout.splitlines()[-1]
    succeed("sh", "-c", advice.partition("&&")[0] + "&& test -f pipeline.py")


@pytest.mark.parametrize(
    ("name", "words"),
    [
        (".", "misconfig.option: . is not empty"),
        ("notes", "misconfig.option: notes is a file"),
        ("notes/below", "cannot create notes/below"),
        ("x" * 300, "File name too long"),
    ],
    ids=["full", "file", "below a file", "long"],
)
def test_what_is_refused_changes_nothing(tmp_path, name, words, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notes = write(tmp_path / "notes", "mine")
    result = dflowc_here("new", name)
    assert result.returncode == 1 and words in result.stderr and "Traceback" not in result.stderr
    assert list(tmp_path.iterdir()) == [notes] and notes.read_text() == "mine"
