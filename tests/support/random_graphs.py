"""Makes seeded random graphs. A `Part` has one input and one output, and can be both wired and interpreted."""

import asyncio
import random
import time
from dataclasses import dataclass, replace

import numpy as np

import dflowc as df
from support.interpreter import GAP, WHOLE, Transaction, are_related, interpret, whole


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

    async def later(self, *values):
        """The same for async code, whose delays let other calls overtake it."""
        if random.random() < self.delays:
            await asyncio.sleep(random.random() / 500)
        return replace(self, delays=0)(*values)

    def items(self, value):
        return (self(value, index) for index in range(self.count(value)))

    def count(self, value):
        return hash((self.salt, int(value))) % 5


@df.pyflow
def one(x, rule):
    return rule(x)


class InOrder:
    """Also checks that each instance sees its transactions in the order that is promised."""

    def __init__(self, order):
        self.order, self.last = order, {}

    def __call__(self, x, rule):
        context = df.context()
        key = {"run": None, "stream": context.stream_id, "none": context.trans_id}[self.order]
        assert context.trans_id >= self.last.get(key, 0)
        self.last[key] = context.trans_id
        return rule(x)


Stateful = df.pyflow(InOrder)


@df.pyflow(per="stream")
class OfStream(InOrder):
    """The same for one stream, which also checks that its calls do not overlap, and end before its close()."""

    def __init__(self, order):
        super().__init__(order)
        self.stream_id, self.is_free = df.context().stream_id, True

    def __call__(self, x, rule):
        assert self.is_free and df.context().stream_id == self.stream_id
        return super().__call__(x, rule)

    async def later(self, x, rule):
        result = self(x, rule)
        self.is_free = False
        try:
            await asyncio.sleep(0)
        finally:
            self.is_free = True
        return result

    def close(self):
        assert self.is_free
        self.is_free = False


def remember(seen, x, rule):
    """A result that depends on all that its stream has sent. A value that fails is remembered too."""
    seen.append(int(x))
    return rule(len(seen), sum(seen), *seen[-2:])


@df.pyflow(per="stream")
class Memory:
    """Each of its procs gives one message for one. The journal gets the stream and its values at each close."""

    def __init__(self, journal):
        self.journal, self.seen = journal, []

    def plain(self, x, rule):
        return remember(self.seen, x, rule)

    def generator(self, x, rule):
        yield self.plain(x, rule)

    async def later(self, x, rule):
        await replace(rule, fails=0).later(x)
        return self.plain(x, rule)

    async def generator_later(self, x, rule):
        yield await self.later(x, rule)

    def relay(self, x):
        return x

    def close(self):
        if self.seen:
            self.journal.append((df.context().stream_id, self.seen))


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
async def one_later(x, rule):
    return await rule.later(x)


@df.pyflow
async def either_later(x, y: int | None, rule):
    return await rule.later(x, y)


@df.pyflow
async def in_list_later(xs: list, rule):
    return await asyncio.gather(*map(rule.later, xs))


@df.batched(max_size=4)
def shared_step(rules, values, indices):
    def attempt(rule, *arguments):
        try:
            return rule(*arguments)
        except ValueError as error:
            return error

    return list(map(attempt, rules, values, indices))


@df.pyflow
async def expand_later(x, rule):
    for index in range(rule.count(x)):
        yield await (shared_step(rule, x, index) if rule.salt % 2 else rule.later(x, index))


@df.pyflow
async def replay_later(values):
    for value in values:
        await asyncio.sleep(0)
        yield value


# By kind of node, code that gives the same results on an event loop.
ON_A_LOOP = {
    "one": [one_later],
    "either": [either_later],
    "in_list": [in_list_later],
    "expand": [expand_later, expand_later, expand],
}


@df.pyflow
def hang_on(x, values, released):
    """Given one of `values`, it does not return before it has timed out and `released` is true."""
    while x in values and not (df.context().cancelled and released):
        time.sleep(0.001)
    return x


@df.pyflow
async def await_on(x, values, _released):
    """The same, but it ends as soon as its task is cancelled."""
    await asyncio.sleep(3600 if x in values else 0)
    return x


@df.pyflow
def interrupt_on(x, values):
    if x in values:
        df.context().cancel_earlier()
    return x


@df.pyflow
def replay(values):
    yield from values


@df.pyflow
def running_total(queue: df.Queue):
    total = 0
    for value in queue:
        total += value
        if value % 3:
            yield total
    yield total + np.int64(1)


def interpret_queue(transactions):
    return map(Transaction, running_total(each.value for each in transactions if each.has_value))


@dataclass(frozen=True)
class Shape:
    """What is known of a stream before the graph runs, which decides what it can be joined with."""

    lineage: tuple = ()
    # The generators above it since the last gather, also through merges and joins by label.
    generators: frozenset = frozenset()
    # A merge's labels depend on what it happened to get, so nothing joins on them.
    is_merged: bool = False
    # It may carry the call for an item that has no children, which has no label of its own.
    lacks_labels: bool = False

    def can_meet(self, other, kind):
        """Whether the docs define what a node of this kind gives for the two streams."""
        if self.is_merged or other.is_merged:
            return False
        if kind != "merge" and are_related(self.lineage, other.lineage):
            return True
        if self.lacks_labels or other.lacks_labels:
            return False
        has_one_lineage = all(each.generators == set(each.lineage) for each in (self, other))
        return kind == "merge" or has_one_lineage or not self.generators & other.generators


def shape_of(name, kind, inputs):
    first, last = inputs[0], inputs[-1]
    generators = first.generators | last.generators
    if kind == "gather":
        return Shape()
    if kind == "expand":
        return Shape((*first.lineage, name), generators | {name})
    if kind == "merge" or not are_related(first.lineage, last.lineage):
        return Shape((name,), generators, is_merged=kind == "merge")
    may_be_childless = kind == "either" and 0 < len(first.lineage) < len(last.lineage)
    return replace(
        max(inputs, key=lambda each: len(each.lineage)),
        generators=generators,
        lacks_labels=may_be_childless or first.lacks_labels or last.lacks_labels,
    )


class Part:
    """A random graph from one stream to one. Each step is a node's kind, its rule, its inputs and its options.

    `share` of the nodes get `placement`. `order` is the run's, and `id_order` is that in which trans_ids must rise.
    A `df.select` passes one of `stream_ids`.
    """

    def __init__(self, rng, share, placement, fails, order="run", id_order=None, stream_ids=()):
        self.share, self.placement, self.order, self.id_order = share, placement, order, id_order or order
        self.replicas = rng.choice([1, 1, 2]) if placement == "ray" else None
        self.stream_ids = stream_ids
        self.steps, self.shapes = [], [Shape()]
        kinds = ["one", "stateful", "in_list", "in_stack", "expand", "both", "either", "gather", "merge"]
        kinds += ["select"] * bool(stream_ids) + ["of_stream"] * (order != "none")
        # On Ray, favour plain calls, since those form chains from actor to actor.
        kinds += ["one"] * 6 if placement == "ray" else []
        # Some graphs are mostly nested generators and their joins.
        kinds += rng.choice([[], ["expand", "both", "either"] * 3])
        for stream in range(1, rng.randint(2, 9)):
            kind, inputs = rng.choice(kinds), [max(rng.randrange(stream), rng.randrange(stream))]
            if kind in ("both", "either", "merge"):
                inputs = [0] if self.shapes[inputs[0]].is_merged else inputs
                shape = self.shapes[inputs[0]]
                partners = [index for index, each in enumerate(self.shapes) if shape.can_meet(each, kind)]
                inputs = rng.sample([*inputs, rng.choice(partners)], 2) if partners else [0, 0]
            if kind == "expand" and len(self.shapes[inputs[0]].generators) > 3:
                kind = "one"
            self.add(rng, kind, inputs, fails)
        self.add(rng, "gather", [len(self.steps)], fails)

    def add(self, rng, kind, inputs, fails):
        rule = Rule(
            rng.getrandbits(30), rng.choice([0, 0.3]), rng.choice([0, fails]), rng.choice([0, 0, 0.2])
        )
        options = {"queue_depth": rng.choice([None, 1, 2]), "replicas": rng.choice([1, 1, 2, 3])}
        if self.placement == "ray":
            options["replicas"] = self.replicas if rng.random() < 0.8 else rng.choice([1, 2])
        options["balance"] = rng.choice([None, None, None if self.order == "none" else "stream"])
        if kind.startswith("in_"):
            options["batch"] = df.Batch(rng.randint(1, 6), rng.choice([0, 0.001]))
        if kind in ("both", "either") and rng.random() < 0.2:
            # Limits that are never reached must change nothing.
            options["align"] = df.Align(1000.0, 100_000, rng.choice([True, False]))
        if rule.salt % 4 == 0:
            # So must a timeout.
            options["call_timeout"] = 1000.0
        if self.share and rng.random() < self.share:
            # In groups, so that a graph starts a few executors and not dozens.
            options.update(placement=self.placement, group=rng.choice("ab"))
        self.shapes.append(shape_of(len(self.steps), kind, [self.shapes[index] for index in inputs]))
        self.steps.append((kind, rule, inputs, options))

    def wire(self, x):
        streams = [x]
        for kind, rule, inputs, options in self.steps:
            given = [streams[index] for index in inputs]
            if kind == "merge":
                streams.append(df.merge(*given))
            elif kind == "gather":
                streams.append(fold.options(**options)(df.gather(*given), rule))
            elif kind == "select":
                streams.append(df.select(*given, self.selected_by(rule)))
            elif kind == "of_stream":
                streams.append(self.wire_objects(*given, rule, options))
            elif kind == "stateful":
                streams.append(Stateful.options(**options)(self.id_order)(*given, rule))
            elif kind in ON_A_LOOP and (choice := random.Random(rule.salt)).random() < 0.4:
                udf = choice.choice(ON_A_LOOP[kind]).options(
                    **options, concurrency=choice.choice([None, 1, 2, 5])
                )
                streams.append(udf(*given, rule))
            else:
                streams.append(globals()[kind].options(**options)(*given, rule))
        return streams[-1]

    def selected_by(self, rule):
        return self.stream_ids[rule.salt % len(self.stream_ids)]

    def wire_objects(self, x, rule, options):
        choice = random.Random(rule.salt)
        node = OfStream.options(**options, idle=choice.choice([None, 0.0002]))
        if choice.random() < 0.5:
            return node(self.id_order)(x, rule)
        return node.options(concurrency=choice.choice([None, 2, 5]))(self.id_order).later(x, rule)

    def interpret(self, transaction):
        """The transaction's value at the output. Raises ValueError if it fails."""
        streams = [whole(transaction.value)]
        for name, (kind, rule, inputs, _) in enumerate(self.steps):
            given = [streams[index] for index in inputs]
            if kind == "select":
                rule = (lambda x: x) if transaction.stream_id == self.selected_by(rule) else (lambda _: GAP)
            streams.append(interpret(name, kind, rule, given, transaction.is_flush_marker))
        return streams[-1].at(WHOLE)
