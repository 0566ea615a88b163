"""Makes seeded random graphs. A `Part` has one input and one output, and can be both wired and interpreted."""

import random
import time
from dataclasses import dataclass

import numpy as np

import dflowc as df
from support.interpreter import WHOLE, interpret


@dataclass(frozen=True)
class Rule:
    """A node's body: a hash of its arguments, which skips, fails or sleeps in the given shares of its calls."""

    salt: int
    skips: float = 0
    fails: float = 0
    delays: float = 0

    def __call__(self, *values):
        mixed = hash((self.salt, *(-1 if value is None else int(value) for value in values))) % 1_000_003
        if random.random() < self.delays:
            time.sleep(random.random() / 2000)
        if mixed % 101 < 101 * self.fails:
            raise ValueError(mixed)
        return df.SKIP if mixed % 103 < 103 * self.skips else np.int64(mixed)

    def items(self, value):
        return (self(value, index) for index in range(hash((self.salt, int(value))) % 5))


@df.pyflow
def one(x, rule):
    return rule(x)


@df.pyflow
class Stateful:
    """A class UDF, which also checks that each replica sees its transactions in order."""

    last = 0

    def __call__(self, x, rule):
        assert df.context().trans_id >= self.last
        self.last = df.context().trans_id
        return rule(x)


@df.pyflow
def in_list(xs: list, rule):
    return [rule(x) for x in xs]


@df.pyflow
def in_stack(xs, rule):
    return list(map(rule, xs))


@df.pyflow
def expand(x, rule):
    yield from rule.items(x)


@df.pyflow
def both(x, y, rule):
    return rule(x, y)


@df.pyflow
def either(x, y: int | None, rule):
    return rule(x, y)


@df.pyflow
def fold(xs, rule):
    return rule(*xs)


@df.pyflow
def count_from(start, count):
    yield from map(np.int64, range(start, start + count))


@df.pyflow
def running_total(queue: df.Queue):
    total = 0
    for value in queue:
        total += value
        if value % 3:
            yield total
    yield total + np.int64(1)


def interpret_queue(transactions):
    """What `running_total` gives, in the form that `interpret_window` uses."""
    return (
        (total, False) for total in running_total(value for value, _ in transactions if value is not df.SKIP)
    )


class Part:
    """A random graph from one stream to one. Each step is a node's kind, its rule, its inputs and its options."""

    def __init__(self, rng, share, kind, fails, *, has_ids_in_order=True):
        self.share, self.placement = share, kind
        self.replicas = rng.choice([1, 1, 2]) if kind == "ray" else None
        self.steps = []
        # A merge's labels depend on what it happened to get, so nothing joins on them.
        joinable = [0]
        kinds = ["one", "in_list", "in_stack", "expand", "both", "either", "gather", "merge"]
        # On Ray, favour plain calls, since those form chains from actor to actor.
        kinds += ["one"] * 6 if kind == "ray" else []
        for stream in range(1, rng.randint(2, 9)):
            kind = rng.choice(kinds + ["stateful"] * has_ids_in_order)
            inputs = (
                [rng.choice(joinable), rng.choice(joinable)] if kind in ("both", "either", "merge") else []
            )
            inputs = inputs or [max(rng.randrange(stream), rng.randrange(stream))]
            self.add(rng, kind, inputs, fails)
            if kind in ("expand", "gather") or (kind != "merge" and inputs[0] in joinable):
                joinable.append(stream)
        self.add(rng, "gather", [len(self.steps)], fails)

    def add(self, rng, kind, inputs, fails):
        rule = Rule(
            rng.getrandbits(30), rng.choice([0, 0.3]), rng.choice([0, fails]), rng.choice([0, 0, 0.2])
        )
        options = {"queue_depth": rng.choice([None, 1, 2]), "replicas": rng.choice([1, 1, 2, 3])}
        if self.placement == "ray":
            options["replicas"] = self.replicas if rng.random() < 0.8 else rng.choice([1, 2])
        options["balance"] = rng.choice([None, None, "stream"])
        if kind.startswith("in_"):
            options["batch"] = df.Batch(rng.randint(1, 6), rng.choice([0, 0.001]))
        if self.share and rng.random() < self.share:
            # In groups, so that a graph starts a few executors and not dozens.
            options.update(placement=self.placement, group=rng.choice("ab"))
        self.steps.append((kind, rule, inputs, options))

    def wire(self, x):
        streams = [x]
        for kind, rule, inputs, options in self.steps:
            given = [streams[index] for index in inputs]
            if kind == "merge":
                streams.append(df.merge(*given))
            elif kind == "gather":
                streams.append(fold.options(**options)(df.gather(*given), rule))
            elif kind == "stateful":
                streams.append(Stateful.options(**options)()(*given, rule))
            else:
                streams.append(globals()[kind].options(**options)(*given, rule))
        return streams[-1]

    def interpret(self, value, is_flush_marker=False):
        """Raises ValueError if the transaction fails."""
        streams = [{} if value is df.SKIP else {WHOLE: value}]
        for kind, rule, inputs, _ in self.steps:
            streams.append(interpret(kind, rule, [streams[index] for index in inputs], is_flush_marker))
        return streams[-1].get(WHOLE, df.SKIP)
