"""From a recorded graph and the arguments of `start()` to a run."""

import os

from dflowc._binding.plan import Settings
from dflowc._errors import DflowError
from dflowc._graph.deploy import read_deploy
from dflowc._graph.program import lower
from dflowc._graph.recording import Recording
from dflowc._graph.revising import plan_for
from dflowc._run.limits import path_setting
from dflowc._run.run import Run


def start(
    recorded: Recording,
    settings: Settings,
    deploy: str | os.PathLike[str] | None,
    dump: str | os.PathLike[str] | None,
) -> Run:
    if path_setting("dump", dump) is not None:
        raise DflowError("misconfig.option", "dump= is not available in this version", hint="leave it out")
    is_deployed = deploy is not None and not recorded.issues
    overrides = (
        read_deploy(deploy, lower(recorded.name, [recorded], recorded.name).module.graphs[0])
        if is_deployed
        else {}
    )
    return Run(plan_for(recorded, overrides), settings)
