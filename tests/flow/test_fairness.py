"""A node that always has work keeps no other from its turn."""

import statistics

import numpy as np
from support.helpers import CPP
from support.udfs import PATIENCE

import dflowc as df
from dflowc._binding.native import lib

Line = df.cpp_udf(CPP / "lines.cpp", "Line", outputs={"Source": 1, "Sink": 0, "SentSince": 1})


@df.pyflow
def in_python(count):
    return count


def test_an_endless_cpp_source_does_not_starve_a_python_node(monkeypatch):
    # Otherwise one slow call would wake a second worker, which would hide the starvation.
    monkeypatch.setattr(lib.dfrt_next_tuning, "slow_call", 10**9)

    @df.graph
    def graph(zero):
        Line().Sink(Line().Source())
        return Line().SentSince(in_python(Line().SentSince(zero)))

    overtakers = []
    with graph.start() as run:
        for _ in range(101):
            run.push(np.int64(0))
            overtakers.append(int(run.pull(timeout=PATIENCE).value))
    assert statistics.median(overtakers) < 10_000
