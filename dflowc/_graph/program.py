"""Recorded graphs as IR, beside the live objects that the IR leaves out."""

import itertools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dflowc._binding.resources import cpu_count
from dflowc._graph.recording import Recording
from dflowc._udf.code import Code
from dflowc._udf.options import Options, node_fields
from dflowc.compiler import ir
from dflowc.compiler.build.libraries import Progress, build_libraries
from dflowc.compiler.build.sanitizer import require_runtime
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.emit.project import source_kind
from dflowc.compiler.errors import DflowError
from dflowc.compiler.passes.check_options import check_options, option_issue
from dflowc.compiler.passes.check_order import check_order
from dflowc.compiler.passes.check_specs import check_specs
from dflowc.compiler.passes.fuse_kernels import fuse_kernels
from dflowc.compiler.passes.insert_windows import insert_windows
from dflowc.compiler.picture import to_dot
from dflowc.compiler.wiring import resolve


@dataclass(frozen=True)
class Program:
    module: ir.Module
    # By UDF id.
    codes: Mapping[str, Code]
    # One for each of the module's graphs.
    recordings: Sequence[Recording]

    def issues(self) -> list[DflowError]:
        found = []
        for graph, recording in zip(self.module.graphs, self.recordings, strict=True):
            wiring = resolve(self.module, graph)
            found += [
                *recording.issues,
                *check_specs(wiring),
                *(() if recording.issues else check_options(wiring)),
                *check_order(wiring, graph.order),
            ]
            found += (
                option_issue(node, problem)
                for node in graph.nodes
                for problem in self.codes[node.udf].option_problems(node)
            )
        for udf in self.module.udfs:
            try:
                if isinstance(udf, ir.CppUdf):
                    source_kind(udf)
            except DflowError as error:
                found.append(error)
        return found

    def require_valid(self) -> None:
        if issues := self.issues():
            first, *others = issues
            for other in others:
                first.add_note(f"also {other.code}: {other.report['message']}")
            raise first

    def libraries(
        self,
        progress: Progress,
        *,
        is_portable: bool,
        variant: Variant = Variant.RELEASE,
        only: str | None = None,
    ) -> dict[str, Path]:
        """Builds the UDFs' libraries, by UDF id. Portable ones are for a bundle, and the others for this machine's CPU.

        `only` names the one node whose library is wanted.
        """
        wanted = {udf.id for udf in self.module.udfs}
        if only is not None:
            wanted = {node.udf for graph in self.module.graphs for node in graph.nodes if node.name == only}
        stored = {
            each: code.stored.library for each, code in self.codes.items() if code.stored and each in wanted
        }
        missing = [udf for udf in self.module.udfs if udf.id in wanted and udf.id not in stored]
        # A host of a Ray cluster may have an older processor than this one.
        portable = {udf.id for udf in missing} if is_portable else self._kernels_on_ray()
        libraries = dict(stored)
        for is_for_any_cpu in (False, True):
            if udfs := [udf for udf in missing if (udf.id in portable) == is_for_any_cpu]:
                libraries |= build_libraries(
                    udfs, progress, is_portable=is_for_any_cpu, variant=variant, jobs=cpu_count()
                )
        if not is_portable:
            self._require_sanitizers(libraries)
        return libraries

    def to_dot(self) -> str:
        outputs = {udf_id: code.port_names()[1] for udf_id, code in self.codes.items()}
        return to_dot(self.module, {udf_id: names for udf_id, names in outputs.items() if names})

    def _kernels_on_ray(self) -> set[str]:
        kernels = {udf.id for udf in self.module.udfs if isinstance(udf, ir.NativeUdf)}
        nodes = (node for graph in self.module.graphs for node in graph.nodes)
        return kernels & {node.udf for node in nodes if node.placement == "ray"}

    def _require_sanitizers(self, libraries: Mapping[str, Path]) -> None:
        nodes = (node for graph in self.module.graphs for node in graph.nodes)
        # A node whose `env` sets LD_PRELOAD may load the sanitizer's runtime itself.
        used = {node.udf for node in nodes if "LD_PRELOAD" not in dict(node.env)}
        for udf in self.module.udfs:
            if udf.id in used and udf.id in libraries:
                require_runtime(libraries[udf.id], udf.id)


@dataclass
class _Entry:
    id: str
    code: Code
    procs: dict[str, ir.Proc] = field(default_factory=dict)


class _UdfTable:
    """One entry for each UDF, however many nodes use it."""

    def __init__(self) -> None:
        self.entries: dict[Hashable, _Entry] = {}

    def entry(self, code: Code, options: Options) -> _Entry:
        key = (code.key, repr(options.get("outputs")))
        if key not in self.entries:
            taken = {entry.id for entry in self.entries.values()}
            names = itertools.chain([code.name], (f"{code.name}_{number}" for number in itertools.count(2)))
            self.entries[key] = _Entry(next(name for name in names if name not in taken), code)
        return self.entries[key]


def _lower_graph(recording: Recording, table: _UdfTable) -> ir.Graph:
    calls = recording.recorder.calls
    for call in calls:
        table.entry(call.node.code, call.node.options).procs[call.proc.name] = call.proc
    nodes = tuple(
        ir.Node(
            node.name,
            table.entry(node.code, node.options).id,
            node.attributes,
            location=node.location,
            **node_fields(node.options),
        )
        # In the order of the flow, which is not that of construction.
        for node in dict.fromkeys(call.node for call in calls)
    )
    return ir.Graph(
        recording.name,
        recording.inputs,
        nodes,
        tuple(call.call for call in calls),
        recording.outputs,
        recording.returns,
        recording.output_keys,
        recording.location,
        recording.order,
    )


def lower(
    name: str, recordings: Sequence[Recording], main: str | None, udfs: Iterable[tuple[Code, Options]] = ()
) -> Program:
    """Turns recordings into one IR module, and runs the passes that rewrite it. `udfs` are kept even if unused."""
    table = _UdfTable()
    graphs = tuple(_lower_graph(recording, table) for recording in recordings)
    traced = {entry.code.origin for entry in table.entries.values()}
    for code, options in udfs:
        if code.key not in traced and not (entry := table.entry(code.alone(options), options)).procs:
            entry.procs = {proc.name: proc for proc in entry.code.default_procs(options)}
    entries = [entry for entry in table.entries.values() if entry.procs]
    lowered = tuple(
        entry.code.lower(entry.id, tuple(proc for _, proc in sorted(entry.procs.items())))
        for entry in entries
    )
    module, origins = fuse_kernels(insert_windows(ir.Module(name, lowered, graphs, main)))
    codes = {entry.id: entry.code for entry in entries}
    return Program(module, codes | {added: codes[origin] for added, origin in origins.items()}, recordings)


def lower_one(recording: Recording) -> Program:
    return lower(recording.name, [recording], recording.name)
