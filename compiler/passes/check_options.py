"""Finds options that make no sense for what a node does."""

from collections.abc import Iterator

from dflowc.compiler import ir, options
from dflowc.compiler.errors import DflowError
from dflowc.compiler.passes.check_per_stream import per_stream_problems
from dflowc.compiler.passes.find_loops import find_loops
from dflowc.compiler.passes.find_self_feeding import find_self_feeding
from dflowc.compiler.wiring import Step, Wiring


def check_options(wiring: Wiring) -> list[DflowError]:
    joins = {step.node.name for step in wiring.steps if len(step.streams) > 1 and step.kind == "plain"}
    loops = find_loops(wiring)
    generators = {step.node.name for step in wiring.steps if _is_python_generator(step)}
    may_overlap = {*find_self_feeding(wiring), *loops, *generators}
    groups: dict[str | None, list[ir.Node]] = {None: []}
    for step in wiring.steps:
        if step.node.group is not None:
            groups.setdefault(step.node.group, []).append(step.node)
    problems = {
        (step.node.name, problem): step.node
        for step in wiring.steps
        for problem in (
            *_problems(step, joins, may_overlap),
            *(_problems_on_a_loop(step) if step.node.name in loops else ()),
            *_restarts_of_a_sink(step, groups[step.node.group] or [step.node]),
            *per_stream_problems(step, step.node.name in loops),
            *_disagreements(step.node, groups[step.node.group]),
        )
    }
    return [option_issue(node, problem) for (_, problem), node in problems.items()]


def option_issue(node: ir.Node, problem: str) -> DflowError:
    place = f", at {node.location}" if node.location else ""
    return DflowError("misconfig.option", f"{node.name}: {problem}{place}", node=node.name)


def _disagreements(node: ir.Node, group: list[ir.Node]) -> Iterator[str]:
    for other in group[: group.index(node)] if group else ():
        names = [
            f"{option}[{name!r}]"
            for option in ("env", "resources")
            for name, value in getattr(node, option)
            if dict(getattr(other, option)).get(name, value) != value
        ]
        for name in ("placement", "restarts", "devices", "cpus"):
            first, second = getattr(node, name), getattr(other, name)
            names += [name] if first and second and first != second else []
        if names:
            yield f"it shares the executors of group {node.group!r} with {other.name}, but not its {names[0]}"
            return


def _restarts_of_a_sink(step: Step, sharing: list[ir.Node]) -> Iterator[str]:
    """`sharing` has the nodes of its executor, which a timeout of any of them starts again."""
    timed = next((node for node in sharing if node.call_timeout), None)
    if timed and ir.is_video(step.udf) and not step.outputs and step.node.placement != "thread":
        yield (
            f"the call_timeout of {timed.name} would start this video sink's executor again, and lose what it has "
            "written: give the sink an executor without call_timeout"
        )


def _spreading_options(node: ir.Node, is_built_in: bool) -> list[str]:
    given = options.from_fields(node)
    names: list[str] = [
        name for name in ("replicas", "batch", "balance", "catch_exceptions") if name in given
    ]
    # A video node may have one device, for its executor.
    return ["devices"] if len(node.devices) > (0 if is_built_in else 1) else names


def _is_python_generator(step: Step) -> bool:
    return isinstance(step.udf, ir.PythonUdf) and step.proc.is_generator and step.kind == "plain"


def _problems_on_a_loop(step: Step) -> Iterator[str]:
    if step.proc.is_async and step.kind == "queue":
        yield "a Queue function waits on its thread, so it cannot be async; use a class with an async method"
    elif step.kind == "queue" or step.proc.is_low_level:
        kind = "a Queue function" if step.kind == "queue" else "a flow_func proc"
        yield (
            f"{step.proc.name} is {kind}, which cannot run on the event loop of an object with async methods or "
            "interleaved generators; give it a node of its own, and write it without async"
        )


def _problems(step: Step, joins: set[str], may_overlap: set[str]) -> Iterator[str]:
    node = step.node
    is_low_level = isinstance(step.udf, ir.CppUdf) or step.proc.is_low_level
    is_built_in = step.kind in ("window", "gather", "merge", "select")
    # Each of these nodes keeps one state for its whole stream, which replicas or a batch would split.
    if (is_built_in or ir.is_video(step.udf)) and (refused := _spreading_options(node, is_built_in)):
        yield f"a {step.kind if is_built_in else 'video node'} can have no {refused[0]}"
    elif step.kind in ("source", "queue") and (node.replicas > 1 or node.batch):
        yield f"a {'source' if step.kind == 'source' else 'Queue function'} can have no replicas or batch"
    elif node.batch and (step.proc.is_generator or not step.streams):
        yield "only a call that takes streams and returns can have a batch"
    if node.placement == "thread" and (node.env or node.cpus):
        yield f'{"env" if node.env else "cpus"} is for an executor, so it needs placement="process" or "ray"'
    if node.resources and node.placement != "ray":
        yield 'resources are Ray\'s, so they need placement="ray"'
    if node.placement != "thread" and is_built_in:
        yield "a built-in node runs in the driver"
    if node.device and not isinstance(step.udf, ir.PythonUdf):
        yield "device is for a @df.npu_model class"
    if node.models and (is_built_in or isinstance(step.udf, ir.NativeUdf)):
        yield f"a {step.kind if is_built_in else 'native function'} cannot run models"
    if node.align and node.name not in joins:
        yield "align is for a call with several streams"
    if node.concurrency and node.name not in may_overlap and node.per is None:
        yield (
            "concurrency is for async code, a generator that takes streams, or an object in which one proc feeds "
            "another with no window or Queue function between; to overlap other calls, use replicas"
        )
    if node.call_timeout and is_built_in:
        yield f"a {step.kind} cannot hang, so it can have no call_timeout: give that to the node that may"
    elif node.call_timeout and step.kind == "queue":
        yield (
            "a Queue function is one call for the whole stream, so it can have no call_timeout: "
            "move the work that may hang into a node of its own"
        )
    if node.balance in ("scatter", "gather") and not is_low_level:
        yield f"balance={node.balance!r} is for C++ and flow_func procs, which can give their outputs positions"
    if node.catch_exceptions and not is_low_level:
        yield "catch_exceptions is for C++ and flow_func procs, which can read the exception"
