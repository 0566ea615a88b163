"""Pickles the nodes that executors are to run, with the project's modules and files that they need."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from dflowc._base.attachments import pickled_as
from dflowc._binding.plan import plan_of_one_node
from dflowc._launch.preparing import Prepared
from dflowc._pickling.diagnosis import raise_unpicklable
from dflowc._pickling.pickling import Pickle, for_executor
from dflowc._remote.pinning import Pins
from dflowc._remote.seeding import DriverGenerators
from dflowc._remote.settings import DriverSettings
from dflowc.compiler.errors import DflowError

if TYPE_CHECKING:
    from dflowc._remote.artifacts import Artifacts


class Pickled(NamedTuple):
    plans: bytes
    other_modules: bytes
    # The run's random generators, and the number under which they have registered these plans.
    generators: DriverGenerators
    number: int
    # The files that a remote executor needs.
    artifacts: "Artifacts | None" = None


def _new_artifacts() -> "Artifacts":
    """Imported late, because the module imports Ray."""
    from dflowc._remote.artifacts import Artifacts

    return Artifacts()


class NodePickler:
    def __init__(self, pins: Pins, is_tapped: bool) -> None:
        self.generators = DriverGenerators()
        # The project's modules that the run began with. Every executor is sent them all.
        self.modules: frozenset[str] = frozenset()
        self._pins = pins
        self._is_tapped = is_tapped
        self._is_first = True

    def pickle(self, prepared: Prepared, groups: Sequence[Sequence[int]]) -> list[Pickled]:
        """The nodes of a group go in one pickle, so that what they share stays shared."""
        plan = prepared.plan
        settings = DriverSettings.capture()
        artifact_sets = [
            _new_artifacts() if plan.nodes[indices[0]].is_cross_host else None for indices in groups
        ]
        pickles = []
        for indices, artifacts in zip(groups, artifact_sets, strict=True):
            plans = [plan_of_one_node(plan, index, self._is_tapped) for index in indices]
            try:
                pickles.append(self._pickle((plans, settings), artifacts))
            except DflowError:
                raise
            except Exception as error:
                raise_unpicklable(prepared.program, error, [plan.nodes[index].name for index in indices])
        if self._is_first:
            self._is_first = False
            self.modules = self.modules.union(*(each.modules for each in pickles))
        numbers = self.generators.add([(each.generators, each.library_names) for each in pickles])
        pickled = []
        for each, number, artifacts in zip(pickles, numbers, artifact_sets, strict=True):
            lacking = self.modules - each.modules
            others = self._pickle(None, artifacts, lacking).data if lacking else b""
            pickled.append(Pickled(each.data, others, self.generators, number, artifacts))
        return pickled

    def _pickle(self, value: Any, artifacts: "Artifacts | None", carry: Collection[str] = ()) -> Pickle:
        if artifacts is not None:
            return for_executor(value, lambda each: artifacts.place(self._pins.pin(each)), carry=carry)
        with pickled_as(self._pins.pin):
            return for_executor(value, carry=carry)
