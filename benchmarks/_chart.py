"""The rows whose baseline is a peer, as bars on a logarithmic scale."""

from pathlib import Path

import matplotlib.figure
from _rows import Row

PEERS = (
    "queue.Queue",
    "multiprocessing.Queue",
    "Ray",
    "dora-rs",
    "Holoscan",
    "GStreamer",
    "XLA",
    "PyAV",
    "OpenCV",
    "mosec",
    "FastAPI",
    "LitServe",
)
WIN, LOSS = "#2a7ab0", "#c8503c"


def draw(rows: list[Row], path: Path) -> None:
    bars = [(row, row.ratio) for row in rows if row.ratio and row.against.startswith(PEERS)]
    figure = matplotlib.figure.Figure((10, 1 + 0.25 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (row, speedup) in enumerate(bars):
        axes.barh(place, speedup - 1, left=1, color=WIN if speedup >= 1 else LOSS)
        reach = max(speedup, row.target or 1, 1)
        axes.annotate(f"{speedup:.3g}x", (reach, place), (5, 0), textcoords="offset points", va="center")
        if row.target:
            axes.plot(row.target, place, "k|", markersize=12)
    axes.set_yticks(range(len(bars)), [f"{row.name}: {row.against}" for row, _ in bars])
    axes.set(
        xscale="log", ylim=(len(bars) - 0.4, -0.6), xlabel="times as fast as the peer; a tick is the target"
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.margins(x=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    # Text stays text, and the same rows give the same bytes.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dflowc"}):
        figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
