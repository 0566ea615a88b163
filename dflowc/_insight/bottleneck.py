"""What limits a run that is moving, and what would help."""

from dflowc._insight.snapshot import Snapshot
from dflowc._insight.tables import duration, listing

# Below this share of the time, something is not what the run waits for.
_LIMITING_SHARE = 0.5
# A call that uses less of a core than this is waiting, and not computing.
_COMPUTING_SHARE = 0.3
# Handing a message on takes about a microsecond, which matters beside a call this short.
_SHORT_CALL_SECONDS = 5e-6
_FULL_CORE = 0.85
# The coarse clock needs a few ticks before idle time means anything.
_MEASURABLE_SECONDS = 0.05
_MOST_REPLICAS_ADVISED = 16


def _cores_used(snapshot: Snapshot, node: int) -> float:
    """Calls that are too short to have their CPU time read are too short to wait."""
    stats = snapshot.nodes[node]
    return float(stats.busy_time * (stats.cpu_share if stats.cpu_share >= 0 else 1) / snapshot.working_time)


def _takes_and_gives_tensors(snapshot: Snapshot, node: int) -> bool:
    calls = [snapshot.layout.calls[index] for index in snapshot.layout.nodes[node].calls]
    edges = [edge for call in calls for edge in (*call.inputs, *call.outputs)]
    return bool(edges) and all(snapshot.last_message(edge)["last_type"] == "tensor" for edge in edges)


def _native_hint(snapshot: Snapshot, node: int) -> list[str]:
    may_compile = snapshot.layout.nodes[node].language == "function" and _takes_and_gives_tensors(
        snapshot, node
    )
    return ["native=True, if it is NumPy arithmetic"] if may_compile else []


def _batch_hint(snapshot: Snapshot, node: int, reason: str) -> list[str]:
    shape = snapshot.layout.nodes[node]
    calls = [snapshot.layout.calls[index] for index in shape.calls]
    may_batch = not shape.is_batched and all(call.inputs and not call.is_generator for call in calls)
    return [f"batch=df.Batch(...), {reason}"] if may_batch else []


def _replicas_to_keep_up(snapshot: Snapshot, node: int, most: int) -> int:
    """With more, the next busiest node would be the bottleneck."""
    others = [snapshot.busy_share(each) for each in range(len(snapshot.layout.nodes)) if each != node]
    gain = snapshot.busy_share(node) / max(*others, 1e-3, 0)
    return min(snapshot.layout.nodes[node].replicas * max(round(gain), 2), most)


def _advice(snapshot: Snapshot, node: int) -> tuple[str, list[str]]:
    """What its calls spend their time on, and what to try."""
    shape, stats = snapshot.layout.nodes[node], snapshot.nodes[node]
    calls = [snapshot.layout.calls[index] for index in shape.calls]
    is_waiting = 0 <= stats.cpu_share < _COMPUTING_SHARE
    doing = "it mostly waits, and does not compute" if is_waiting else "it computes"
    if any(call.kind == "source" for call in calls):
        return doing, [] if is_waiting else ["moving its work to a node below it, which can have replicas"]
    if any(call.kind != "plain" for call in calls):
        return doing, ["moving its work to a plain node, which can have replicas"]

    cheaper = _native_hint(snapshot, node)
    if shape.language == "model":
        cheaper += _batch_hint(snapshot, node, "since a model does more for less in a batch")
    if snapshot.run.most_in_flight == 1 and not any(call.is_generator for call in snapshot.layout.calls):
        overlap = "run.map() or run.submit(), since one transaction at a time lets nothing overlap"
        return doing, [overlap, *([] if is_waiting else cheaper)]
    if is_waiting:
        replicas = _replicas_to_keep_up(snapshot, node, max(_MOST_REPLICAS_ADVISED, 2 * shape.replicas))
        hints = [f"replicas={replicas}, so that its waits overlap"]
        return doing, hints + _batch_hint(snapshot, node, "if one request can serve several items")

    needs_process = shape.language in ("function", "class") and not shape.is_remote
    cores_used = sum(_cores_used(snapshot, each) for each in range(len(snapshot.layout.nodes)))
    if cores_used >= _FULL_CORE * snapshot.cores or (shape.replicas >= snapshot.cores and not needs_process):
        return f"{doing}, and no core is left for another replica", cheaper or [
            "less work in each call, or more cores"
        ]
    replicas = _replicas_to_keep_up(snapshot, node, snapshot.cores)
    spread = f'replicas={replicas}, placement="process"' if needs_process else f"replicas={replicas}"
    return doing, [*cheaper, f"{spread}, to use more cores"]


def _lines(headline: str, hints: list[str]) -> list[str]:
    return [f"bottleneck: {headline}", *(f"  try {hint}" for hint in hints)]


def _the_gil(snapshot: Snapshot) -> list[str] | None:
    """Threads that together use one core, and that each seem busy with far less, are taking turns."""
    nodes = snapshot.layout.nodes
    used = {
        index: _cores_used(snapshot, index)
        for index, node in enumerate(nodes)
        if node.language in ("function", "class") and not node.is_remote
    }
    rivals = sorted((index for index, cores in used.items() if cores > 0.1), key=lambda index: -used[index])
    if snapshot.cores == 1 or snapshot.run.most_in_flight == 1 or not rivals:
        return None
    first = rivals[0]
    if not _FULL_CORE <= sum(used.values()) <= 2 - _FULL_CORE or used[first] / nodes[first].replicas > 0.75:
        return None
    names = [nodes[index].name for index in rivals]
    who = listing(names) if len(names) > 1 else f"the replicas of {names[0]}"
    hints = [*(f"{hint}, for {names[0]}" for hint in _native_hint(snapshot, first))]
    return _lines(f"the GIL, at which {who} take turns", [*hints, f'placement="process" for {names[0]}'])


def _an_output(snapshot: Snapshot) -> list[str] | None:
    layout = snapshot.layout
    for edge, stats in zip(layout.edges, snapshot.edges, strict=True):
        if edge.reader is None and (share := stats.room_wait_time / snapshot.working_time) >= _LIMITING_SHARE:
            headline = (
                f"the reader of {layout.reader_of(edge)}, which is full {min(share, 1):.0%} of the time"
            )
            return _lines(headline, ["moving the work that is done on each result into a node"])
    return None


def _with_its_chain(snapshot: Snapshot, node: int) -> str:
    shape = snapshot.layout.nodes[node]
    is_fused = any(snapshot.edges[edge].is_fused for edge in snapshot.layout.calls[shape.calls[0]].outputs)
    return f"{shape.name}, with the nodes that are fused into it," if is_fused else shape.name


def find_bottleneck(snapshot: Snapshot) -> list[str]:
    run, everyone = snapshot.run, range(len(snapshot.layout.nodes))
    if not any(stats.calls or stats.is_busy for stats in snapshot.nodes):
        return ["idle: no node has been called" + ("" if run.is_input_closed else ", and the input is open")]
    node = max(everyone, key=lambda index: (snapshot.busy_share(index), snapshot.nodes[index].is_busy))
    name, stats, share = _with_its_chain(snapshot, node), snapshot.nodes[node], snapshot.busy_share(node)
    pace = f"{duration(stats.mean_call_time)} a call" if stats.max_call_time else "still in its first call"
    busiest = f"{name} is the busiest node, at {pace}" if stats.max_call_time else f"{name} is {pace}"

    idle = 1 - snapshot.working_time / max(run.active_span, _MEASURABLE_SECONDS)
    if run.active_span > _MEASURABLE_SECONDS and idle > _LIMITING_SHARE:
        headline = f"the caller, who leaves the run idle {idle:.0%} of the time; {busiest}"
        return _lines(headline, ["moving the work that makes each input, or uses each result, into a node"])
    if share < _LIMITING_SHARE and (lines := _an_output(snapshot)):
        return lines
    if lines := _the_gil(snapshot):
        return lines
    if share < _LIMITING_SHARE and 0 < stats.mean_call_time < _SHORT_CALL_SECONDS:
        hints = [
            "larger messages, or fewer nodes",
            *_batch_hint(snapshot, node, "so that one call does many"),
        ]
        return _lines(f"passing messages on, since every call is short; {busiest}", hints)
    if not stats.max_call_time:
        return _lines(busiest, [])
    doing, hints = _advice(snapshot, node)
    return _lines(f"{name} is busy {share:.0%} of the time, at {pace}; {doing}", hints)
