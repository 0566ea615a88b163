"""Takes a recorded graph as far as it can go without running: validated, built and planned."""

import contextlib
import dataclasses
from typing import NamedTuple

from dflowc._binding.plan import Plan
from dflowc._graph.program import Program, lower_one
from dflowc._graph.recording import Recording
from dflowc._launch import deploy
from dflowc._launch.planning import make_plan
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.reachable import used_on_threads
from dflowc.compiler.build.libraries import no_progress
from dflowc.compiler.errors import DflowError


class Prepared(NamedTuple):
    """A plan and what it was made from, which a run needs in order to replace a node or explain a failed pickle."""

    plan: Plan
    program: Program
    overrides: deploy.Overrides


def _load_called_models(plan: Plan) -> None:
    """Loads the models that UDFs on threads call from their own code.

    Such a model would otherwise be read at its first call, when its file may have changed. An executor needs no such
    search, since pickling its UDFs finds every model.
    """
    if not ModelCode.__subclasses__():
        return
    for value in used_on_threads(plan):
        if type(value) is Configured and isinstance(code := parts_of(value)[0], ModelCode):
            # If the UDF does call it, that call raises the same error.
            with contextlib.suppress(DflowError):
                code.load()


def plan_for(recording: Recording, overrides: deploy.Overrides, only: str | None = None) -> Prepared:
    """Validates, and builds what is not cached. With `only`, no other node gets a library: their sources may be gone."""
    program = lower_one(recording)
    program = dataclasses.replace(program, module=deploy.apply(program.module, overrides))
    program.require_valid()
    plan = make_plan(program, program.libraries(no_progress, is_portable=False, only=only))
    _load_called_models(plan)
    return Prepared(plan, program, overrides)
