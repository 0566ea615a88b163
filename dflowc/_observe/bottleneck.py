"""What limits a run that is moving, and what would help."""

from dflowc._observe import restraints
from dflowc._observe.snapshot import Snapshot
from dflowc._observe.tables import duration, listing

# Something that is busy or full for less than this share of the time does not limit the run.
_LIMITING_SHARE = 0.5
# A call that would use less of a core than this, if one were free, is waiting and not computing.
_COMPUTING_SHARE = 0.3
# A call that is ready to run without a core for this share of its time is starved.
_STARVED_SHARE = 0.3
# Handing a message on takes about a microsecond, which matters beside a call this short.
_SHORT_CALL_SECONDS = 5e-6
_FULL_CORE = 0.85
_TRACE_OF_A_CORE = 0.02
_SATURATED_SHARE = 0.75
# The coarse clock needs a few ticks before idle time means anything.
_MEASURABLE_SECONDS = 0.05
_MOST_REPLICAS_ADVISED = 16


def _cores_used(snapshot: Snapshot, node: int) -> float:
    """How many cores the node keeps busy. Calls too short to have their CPU time sampled count as computing."""
    stats = snapshot.nodes[node]
    if snapshot.layout.nodes[node].calls_on_loop:
        return float(snapshot.loop_shares[node] * snapshot.layout.nodes[node].replicas)
    busy = snapshot.busy_shares[node] * snapshot.layout.nodes[node].replicas
    return float(busy * (min(stats.cpu_share, 1) if stats.cpu_share >= 0 else stats.max_call_time > 0))


def _cores_used_here(snapshot: Snapshot) -> float:
    nodes = enumerate(snapshot.layout.nodes)
    return sum(_cores_used(snapshot, index) for index, node in nodes if not node.is_cross_host)


def _starved_share(snapshot: Snapshot, node: int) -> float:
    """Of its calls' time, how much went to waiting for a core: neither computing nor asleep."""
    stats = snapshot.nodes[node]
    return max(1 - float(stats.cpu_share + stats.sleep_share), 0) if stats.sleep_share >= 0 else 0.0


def _is_waiting(snapshot: Snapshot, node: int) -> bool:
    """Whether the node's calls mostly sleep. Time spent waiting for a core does not count as sleep."""
    return bool(0 <= snapshot.nodes[node].cpu_share < _COMPUTING_SHARE * (1 - _starved_share(snapshot, node)))


def _interpreters(snapshot: Snapshot) -> dict[str | None, list[int]]:
    """The nodes that share a GIL: the driver's under None, and each group's under its name."""
    interpreters: dict[str | None, list[int]] = {}
    for index, node in enumerate(snapshot.layout.nodes):
        if node.language in ("function", "class") and (node.placement.group or not node.is_remote):
            interpreters.setdefault(node.placement.group if node.is_remote else None, []).append(index)
    return interpreters


def _sleeps_for_a_starved_gil(snapshot: Snapshot, node: int) -> bool:
    """A thread sleeps while it waits for the GIL, also when the holder of the GIL is waiting for a core."""
    nodes = snapshot.layout.nodes
    peers = next((each for each in _interpreters(snapshot).values() if node in each), [])
    wanted = sum(
        _cores_used(snapshot, each)
        + snapshot.busy_shares[each] * nodes[each].replicas * _starved_share(snapshot, each)
        for each in peers
    )
    # A node that really sleeps uses next to no CPU, however late the scheduler wakes it.
    computes = snapshot.nodes[node].cpu_share >= _TRACE_OF_A_CORE
    return bool(computes and wanted >= _FULL_CORE and _starved_share(snapshot, node) >= _STARVED_SHARE / 2)


def _shortage(snapshot: Snapshot, node: int) -> tuple[str, str] | None:
    """If the node lacks CPU: a description of the shortage, and its remedy."""
    is_here = not snapshot.layout.nodes[node].is_cross_host
    used, quota = _cores_used_here(snapshot), snapshot.cpu_quota
    if is_here and quota is not None and used >= _FULL_CORE * quota:
        return f"the run uses all of its cgroup's quota of {quota:.3g} CPU", "a higher CPU quota"
    if is_here and used >= _FULL_CORE * snapshot.cores:
        return "no core is left for another replica", "less work in each call, or more cores"
    share = _starved_share(snapshot, node)
    if _sleeps_for_a_starved_gil(snapshot, node) or (
        share >= _STARVED_SHARE and not _is_waiting(snapshot, node)
    ):
        more = "more cores" if quota is None or not is_here else "more cores or a higher CPU quota"
        return (
            f"it is starved of a core for {share:.0%} of each call",
            f"{more}, or less other work on its host",
        )
    return None


def _takes_and_gives_tensors(snapshot: Snapshot, node: int) -> bool:
    edges = [edge for call in snapshot.layout.calls_of(node) for edge in (*call.inputs, *call.outputs)]
    return bool(edges) and all(snapshot.last_message(edge)["last_type"] == "tensor" for edge in edges)


def _native_hint(snapshot: Snapshot, node: int) -> list[str]:
    may_compile = snapshot.layout.nodes[node].language == "function" and _takes_and_gives_tensors(
        snapshot, node
    )
    return ["native=True, if it is NumPy arithmetic"] if may_compile else []


def _batch_hint(snapshot: Snapshot, node: int, reason: str) -> list[str]:
    shape, calls = snapshot.layout.nodes[node], snapshot.layout.calls_of(node)
    may_batch = shape.batch is None and all(call.inputs and not call.is_generator for call in calls)
    return [f"batch=df.Batch(...), {reason}"] if may_batch else []


def _replicas_to_keep_up(snapshot: Snapshot, node: int, most: int) -> int:
    """The number of replicas, up to `most`, at which the next busiest node becomes the bottleneck."""
    others = [snapshot.busy_shares[each] for each in range(len(snapshot.layout.nodes)) if each != node]
    gain = float(snapshot.busy_shares[node] / max([*others, 1e-3]))
    return min(snapshot.layout.nodes[node].replicas * max(round(gain), 2), most)


def _ways_to_fill(snapshot: Snapshot, node: int) -> list[str]:
    """Advice for a run in which even the busiest node has time to spare."""
    shape = snapshot.layout.nodes[node]
    if shape.balance is not None and shape.replicas > 1:
        return [
            f'more streams or labels: balance="{shape.balance}" leaves a replica idle unless one falls to it'
        ]
    return ["more transactions at a time, from more callers or with run.map()"]


def _advice(snapshot: Snapshot, node: int) -> tuple[str, list[str]]:
    """What its calls spend their time on, and what to try."""
    shape, shortage = snapshot.layout.nodes[node], _shortage(snapshot, node)
    calls = snapshot.layout.calls_of(node)
    cheaper = _native_hint(snapshot, node)
    if shape.language == "model":
        cheaper += _batch_hint(snapshot, node, "since a model does more for less in a batch")
    if shortage is not None and shape.language != "video":
        problem, remedy = shortage
        # Beside others that use up the cores, a node that only sleeps is still not said to compute.
        computes = snapshot.nodes[node].cpu_share >= _TRACE_OF_A_CORE or not _is_waiting(snapshot, node)
        return f"it computes, and {problem}" if computes else problem, [*cheaper, remedy]
    is_waiting = _is_waiting(snapshot, node)
    doing = "it mostly waits, and does not compute" if is_waiting else "it computes"
    if any(call.kind == "source" for call in calls):
        return doing, [] if is_waiting else ["moving its work to a node below it, which can have replicas"]
    if any(call.kind != "plain" for call in calls):
        return doing, ["moving its work to a plain node, which can have replicas"]

    if shape.language == "video":
        work = "decodes" if any(call.is_generator for call in calls) else "encodes"
        return f"it {work}", ["smaller or fewer frames"]

    if snapshot.run.most_in_flight == 1 and not any(call.is_generator for call in snapshot.layout.calls):
        overlap = "run.map() or run.submit(), since one transaction at a time lets nothing overlap"
        return doing, [overlap, *([] if is_waiting else cheaper)]
    if snapshot.busy_shares[node] < _LIMITING_SHARE or shape.calls_on_loop:
        return doing, _ways_to_fill(snapshot, node)
    replicas = _replicas_to_keep_up(snapshot, node, max(_MOST_REPLICAS_ADVISED, 2 * shape.replicas))
    if is_waiting:
        hints = [f"replicas={replicas}, so that its waits overlap"]
        return doing, hints + _batch_hint(snapshot, node, "if one request can serve several items")

    if shape.is_cross_host:
        return doing, [*cheaper, f"replicas={replicas}, if the cluster has cores to spare"]
    needs_process = shape.language in ("function", "class") and not shape.is_remote
    if snapshot.cores == 1 or (shape.replicas >= snapshot.cores and not needs_process):
        return f"{doing}, and no core is left for another replica", cheaper or [
            "less work in each call, or more cores"
        ]
    replicas = _replicas_to_keep_up(snapshot, node, snapshot.cores)
    spread = f'replicas={replicas}, placement="process"' if needs_process else f"replicas={replicas}"
    return doing, [*cheaper, f"{spread}, to use more cores"]


def _lines(headline: str, hints: list[str]) -> list[str]:
    return [f"bottleneck: {headline}", *(f"  try {hint}" for hint in hints)]


def _the_gil(snapshot: Snapshot) -> list[str] | None:
    """Detects contention for the GIL: threads that together use one core, while none comes near that alone."""
    nodes = snapshot.layout.nodes
    may_overlap = snapshot.cores > 1 and snapshot.run.most_in_flight > 1
    for group, peers in _interpreters(snapshot).items() if may_overlap else ():
        used = {
            each: _cores_used(snapshot, each) / (nodes[each].replicas if nodes[each].is_remote else 1)
            for each in peers
        }
        first, *others = sorted(used, key=lambda index: -used[index])
        each_thread = used[first] / (nodes[first].replicas if group is None else 1)
        if not _FULL_CORE <= sum(used.values()) <= 2 - _FULL_CORE or each_thread > _SATURATED_SHARE:
            continue
        names = [nodes[index].name for index in (first, *(each for each in others if used[each] > 0.1))]
        who = listing(names) if len(names) > 1 else f"the threads of {names[0]}"
        move = (
            f'placement="process" for {names[0]}' if group is None else f"taking {names[0]} out of its group"
        )
        hints = [f"{hint}, for {names[0]}" for hint in _native_hint(snapshot, first)]
        return _lines(f"the GIL, at which {who} take turns", [*hints, move])
    return None


def _an_output(snapshot: Snapshot) -> list[str] | None:
    for edge, share in zip(snapshot.layout.edges, snapshot.full_shares, strict=True):
        if edge.reader is None and share >= _LIMITING_SHARE:
            headline = (
                f"the reader of {snapshot.layout.reader_of(edge)}, which is full {share:.0%} of the time"
            )
            return _lines(headline, ["moving the work that is done on each result into a node"])
    return None


def _a_batch(snapshot: Snapshot) -> list[str] | None:
    """Detects a batched node that spends the run waiting out its timeout, with batches that are not full."""
    for index, (node, stats) in enumerate(zip(snapshot.layout.nodes, snapshot.nodes, strict=True)):
        if node.batch is None or not stats.calls:
            continue
        size = snapshot.batch_members(index) / stats.calls
        waited = stats.calls * node.batch.timeout / snapshot.working_time
        if size < _SATURATED_SHARE * node.batch.max_size and waited >= _LIMITING_SHARE:
            headline = (
                f"the timeout of {node.name}, whose batches have {size:.1f} of {node.batch.max_size} members"
            )
            return _lines(headline, ["a shorter timeout in its df.Batch", "more transactions at a time"])
    return None


def _busiest(snapshot: Snapshot) -> int:
    """The busiest node. A source that blocks on I/O looks busy, so its share is discounted."""
    layout = snapshot.layout

    def rank(node: int) -> tuple[float, bool]:
        share, stats = snapshot.busy_shares[node], snapshot.nodes[node]
        is_source = layout.calls_of(node)[0].kind == "source"
        is_waiting = is_source and (_is_waiting(snapshot, node) or not stats.max_call_time)
        return (_SATURATED_SHARE * share if is_waiting else share), bool(stats.busy_replicas)

    return max(range(len(layout.nodes)), key=rank)


def _with_its_chain(snapshot: Snapshot, node: int) -> str:
    shape = snapshot.layout.nodes[node]
    is_fused = any(snapshot.edges[edge].is_fused for edge in snapshot.layout.calls_of(node)[0].outputs)
    return f"{shape.name}, with the nodes that are fused into it," if is_fused else shape.name


def _verdict(snapshot: Snapshot) -> list[str]:
    node = _busiest(snapshot)
    name, stats, share = _with_its_chain(snapshot, node), snapshot.nodes[node], snapshot.busy_shares[node]
    if not stats.max_call_time:
        return _lines(f"{name} is still in its first call", [])
    pace = f"{duration(stats.mean_call_time)} a call"
    busiest = f"{name} is the busiest node, at {pace}"

    idle = 1 - snapshot.working_time / max(snapshot.active_span, _MEASURABLE_SECONDS)
    has_backlog = snapshot.run.unadmitted_for >= 0 or stats.queued > 0
    if snapshot.active_span > _MEASURABLE_SECONDS and idle > _LIMITING_SHARE and not has_backlog:
        headline = f"the caller, who leaves the run idle {idle:.0%} of the time; {busiest}"
        return _lines(headline, ["moving the work that makes each input, or uses each result, into a node"])
    if restraint := restraints.of_an_event_loop(snapshot, node) or next(
        restraints.of_a_moving_run(snapshot, node), None
    ):
        return _lines(f"{restraint.text}; {busiest}", [restraint.remedy])
    has_time_to_spare = share < _LIMITING_SHARE
    if lines := (has_time_to_spare and (_an_output(snapshot) or _a_batch(snapshot))) or _the_gil(snapshot):
        return lines
    if has_time_to_spare and stats.mean_call_time < _SHORT_CALL_SECONDS:
        hints = [
            "larger messages, or fewer nodes",
            *_batch_hint(snapshot, node, "so that one call does many"),
        ]
        return _lines(f"passing messages on, since every call is short; {busiest}", hints)
    doing, hints = _advice(snapshot, node)
    if has_time_to_spare:
        return _lines(
            f"no one node; the busiest, {name}, is busy only {share:.0%} of the time, at {pace}", hints
        )
    return _lines(f"{name} is busy {share:.0%} of the time, at {pace}; {doing}", hints)


def find_bottleneck(snapshot: Snapshot) -> list[str]:
    run = snapshot.run
    if not any(stats.max_call_time or stats.busy_replicas or stats.timeouts for stats in snapshot.nodes):
        return ["idle: no node has been called" + ("" if run.is_input_closed else ", and the input is open")]
    drops = [f"  {run.dropped} of {run.pushed} transactions were dropped"] if run.dropped else []
    return _verdict(snapshot) + drops
