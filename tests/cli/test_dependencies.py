"""What older releases of our dependencies get wrong. `make test-floors` runs it with the lowest that are allowed."""

import pytest
from support.cli import dflowc_here, fails
from support.helpers import deploy_file, raises
from support.udfs import same, through

from dflowc._cli import terminal

COMMANDS = ["new", "build", "pack", "run", "serve", "check", "show", "test", "replay"]


@pytest.mark.parametrize("command", [[], *([each] for each in COMMANDS)], ids=str)
def test_help_is_shown(command):
    result = dflowc_here(*command, "--help")
    assert result.returncode == 0 and "Usage" in result.stdout


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_argument_is_wrong_usage(command):
    fails(dflowc_here(command), "Missing argument", status=2)


def test_a_progress_bar_writes_nothing_into_a_pipe(capsys):
    with terminal.build_progress():
        pass
    assert capsys.readouterr() == ("", "")


def test_a_file_that_breaks_its_schema_gets_a_coded_error(tmp_path):
    deploy = deploy_file(tmp_path, 1, same={"replicas": "two"})
    with raises("misconfig.option", "replicas"):
        through(same).start(deploy=deploy)
