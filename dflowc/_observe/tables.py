"""A snapshot as plain text."""

from collections.abc import Sequence

from dflowc._observe.snapshot import Snapshot

_MOST_NAMES = 4
# Columns that are left out when they would hold only zeros.
_OPTIONAL = ("retries", "dropped", "copied", "bytes")


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.1f} {unit}"


def size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.{0 if unit == 'B' else 1}f} {unit}"
        count /= 1024
    return f"{count:.1f} TiB"


def listing(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        names = [*names[: _MOST_NAMES - 1], f"{len(names) - _MOST_NAMES + 1} others"]
    return " and ".join([", ".join(names[:-1]), names[-1]] if len(names) > 1 else names)


def _table(columns: dict[str, list[str]], left: tuple[str, ...]) -> list[str]:
    shown = {name: cells for name, cells in columns.items() if name not in _OPTIONAL or set(cells) - {"0"}}
    padded = [
        [(cell.ljust if name in left else cell.rjust)(width) for cell in (name, *cells)]
        for name, cells in shown.items()
        for width in [max(map(len, (name, *cells)))]
    ]
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def _rest(count: int, noun: str) -> list[str]:
    return [f"and {count} more {noun}"] if count > 0 else []


def node_table(snapshot: Snapshot, most: int) -> list[str]:
    """A row for each node, or for the `most` busiest."""
    everyone = range(len(snapshot.layout.nodes))
    chosen = sorted(sorted(everyone, key=lambda node: -snapshot.busy_shares[node])[:most])
    stats = [snapshot.nodes[index] for index in chosen]
    times = {
        name: [duration(getattr(each, f"{name}_call_time")) if each.max_call_time else "-" for each in stats]
        for name in ("median", "p99", "max")
    }
    shares = {
        "busy": snapshot.busy_shares,
        "no input": snapshot.input_shares,
        "no room": snapshot.room_shares,
    }
    columns = {
        "node": [snapshot.layout.nodes[index].name for index in chosen],
        **{
            name: [str(getattr(each, name)) for each in stats]
            for name in ("calls", "errors", "retries", "dropped")
        },
        **times,
        **{name: [f"{share[index]:.0%}" for index in chosen] for name, share in shares.items()},
        "copied": [size(each.copied_bytes) if each.copies else "0" for each in stats],
    }
    return _table(columns, ("node",)) + _rest(len(everyone) - most, "nodes") if chosen else []


def _last(snapshot: Snapshot, edge: int) -> str:
    kind, dtype, shape = snapshot.last_message(edge).values()
    return kind or "" if shape is None else f"{dtype}[{' '.join(map(str, shape))}]"


def edge_table(snapshot: Snapshot, most: int) -> list[str]:
    """A row for each edge, or for the `most` fullest."""
    layout, everyone = snapshot.layout, range(len(snapshot.layout.edges))
    chosen = sorted(sorted(everyone, key=lambda edge: -snapshot.edges[edge].mean_queued)[:most])
    stats = [snapshot.edges[index] for index in chosen]
    columns = {
        "edge": [f"{layout.edges[at].label} -> {layout.reader_of(layout.edges[at])}" for at in chosen],
        **{name: [str(getattr(each, name)) for each in stats] for name in ("messages", "dropped")},
        "bytes": [size(each.bytes) if each.bytes else "0" for each in stats],
        "queue": [f"{each.queued}/{each.capacity}" for each in stats],
        "mean": [f"{each.mean_queued:.1f}" for each in stats],
        "last": [_last(snapshot, index) for index in chosen],
    }
    return _table(columns, ("edge", "last")) + _rest(len(everyone) - most, "edges") if chosen else []


def figures(snapshot: Snapshot, most: int) -> str:
    tables = (node_table(snapshot, most), edge_table(snapshot, most))
    return "\n\n".join("\n".join(lines) for lines in tables if lines)
