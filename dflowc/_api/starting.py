"""From a recorded graph and the arguments of `start()` to a run."""

import os
from collections.abc import Callable

from dflowc._binding.plan import Settings
from dflowc._dump.dumping import begin_dump
from dflowc._graph.program import lower_one
from dflowc._graph.recording import Recording
from dflowc._launch.deploy import read_deploy
from dflowc._launch.preparing import plan_for
from dflowc._run.ending import Ending
from dflowc._run.limits import path_setting
from dflowc._run.run import Run


def start(
    recorded: Recording,
    settings: Settings,
    deploy: str | os.PathLike[str] | None,
    dump: str | os.PathLike[str] | None,
    on_open: Callable[[Ending], None] | None = None,
) -> Run:
    folder = path_setting("dump", dump)
    is_deployed = deploy is not None and not recorded.issues
    overrides = read_deploy(deploy, lower_one(recorded).module.graphs[0]) if is_deployed else {}
    prepared = plan_for(recorded, overrides)
    sink = None if folder is None else begin_dump(folder, lower_one(recorded))
    return Run(prepared, settings, sink, on_open)
