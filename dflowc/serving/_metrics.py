"""`GET /metrics`, for Prometheus."""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from prometheus_client import exposition
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from dflowc._run.run import Run, explainer_of
from dflowc.serving._exchange import Reply

# In seconds.
_BOUNDS = (1e-4, 2.5e-4, 5e-4, 1e-3, 2.5e-3, 5e-3, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
# By their keys in `run.stats()`.
_RUN_GAUGES = {
    "waiting": "Requests that wait for admission.",
    "in_flight": "Requests that the run has admitted.",
}
_NODE_COUNTERS = {
    "calls": ("calls", "Calls of the node. A batch is one."),
    "errors": ("errors", "Calls that failed."),
    "timeouts": ("timeouts", "Calls that outlived call_timeout."),
    "restarts": ("restarts", "Executors that were started again."),
    "busy_time": ("busy_seconds", "Time in the node's code, over all its replicas."),
}


class Tally:
    """One model's requests. The library's own counters take a lock, which would add a tenth to a quick request."""

    def __init__(self) -> None:
        self.statuses: dict[int, int] = collections.defaultdict(int, {200: 0})
        self.buckets = [0] * (len(_BOUNDS) + 1)
        self.seconds = 0.0

    def add(self, status: int, seconds: float) -> None:
        self.statuses[status] += 1
        self.buckets[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self.seconds += seconds


class Measured(NamedTuple):
    name: str
    tally: Tally
    run: Run


class _Collector(Collector):
    def __init__(self, models: Iterable[Measured]) -> None:
        self._models = models

    def collect(self) -> Iterator[Metric]:
        model, node = ["model"], ["model", "node"]
        requests = CounterMetricFamily(
            "dflowc_requests", "Requests to run a model.", labels=[*model, "status"]
        )
        latency = HistogramMetricFamily(
            "dflowc_request_duration_seconds", "From a request's headers to its reply.", labels=model
        )
        gauges = {
            key: GaugeMetricFamily(f"dflowc_{key}", text, labels=model) for key, text in _RUN_GAUGES.items()
        }
        counters = {
            key: CounterMetricFamily(f"dflowc_node_{name}", text, labels=node)
            for key, (name, text) in _NODE_COUNTERS.items()
        }
        batches = SummaryMetricFamily("dflowc_node_batch_size", "Members of a node's batches.", labels=node)
        for name, tally, run in self._models:
            for status, count in sorted(tally.statuses.items()):
                requests.add_metric([name, str(status)], count)
            bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
            latency.add_metric(
                [name], list(zip(bounds, itertools.accumulate(tally.buckets), strict=True)), tally.seconds
            )
            stats, snapshot = run.stats(), explainer_of(run).snapshot()
            for key, gauge in gauges.items():
                gauge.add_metric([name], stats[key])
            for index, (node_name, figures) in enumerate(stats["nodes"].items()):
                for key, counter in counters.items():
                    counter.add_metric([name, node_name], figures[key])
                if snapshot.layout.nodes[index].batch:
                    batches.add_metric(
                        [name, node_name], snapshot.nodes[index].calls, snapshot.batch_members(index)
                    )
        yield from (requests, latency, *gauges.values(), *counters.values(), batches)


def report(models: Iterable[Measured]) -> Reply:
    kind = b"text/plain; version=0.0.4; charset=utf-8"
    return Reply(exposition.generate_latest(_Collector(models)), [(b"content-type", kind)])
