"""The caller's context variables and settings, as UDFs on threads see them."""

import contextvars
import decimal
import warnings
import weakref

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import PATIENCE, Gate, apply, count_up, eventually, pair, relay, through, values

import dflowc as df

WHO = contextvars.ContextVar("who", default="nobody")
OTHER = contextvars.ContextVar("other", default="nothing")


def who(_):
    return WHO.get()


def as_caller(name, function, *args, **kwargs):
    """Calls it in a context that has only this name."""
    context = contextvars.Context()
    if name is not None:
        context.run(WHO.set, name)
    return context.run(function, *args, **kwargs)


def test_each_way_in_brings_its_callers_context():
    with as_caller("starter", through(lambda x: x, who).start) as run:
        assert as_caller("call", run, 0) == "call"
        assert as_caller(None, run, 0) == "nobody"
        assert as_caller("submit", run.submit, 0).result() == "submit"
        assert [sample.value for sample in as_caller("stream", run.stream, 0)] == ["stream"]
        assert list(as_caller("list", run.map, [0, 1])) == ["list"] * 2
        assert list(as_caller("iterator", run.map, iter([0, 1]))) == ["iterator"] * 2
        as_caller("push", run.push, 0)
        assert run.pull(timeout=PATIENCE).value == "push"


def test_a_context_follows_its_transaction_through_items_and_across_ordering_domains():
    graph = df.graph(lambda x, y: apply.options(replicas=2)(count_up(apply(pair(x, y), sum)), who))
    with graph.start() as run:
        for name in "ab":
            as_caller(name, run.push, 1, input="x")
            as_caller(name, run.push, 1, input="y")
        run.close_input()
        assert values(run) == list("aabb")


def test_constructors_close_sources_and_queue_functions_see_the_context_of_start():
    seen = {}

    @df.pyflow
    class Node:
        def __init__(self):
            seen["constructor"] = WHO.get()

        def source(self):
            seen["source"] = WHO.get()
            yield 0

        def read(self, queue: df.Queue):
            yield from (seen.setdefault("queue", WHO.get()) for _ in queue)

        def close(self):
            seen["close"] = WHO.get()

    @df.graph
    def graph():
        node = Node()
        return apply(node.read(node.source()), who)

    with as_caller("starter", graph.start) as run:
        assert values(run) == ["starter"]
    assert seen == dict.fromkeys(["constructor", "source", "queue", "close"], "starter")


@pytest.mark.parametrize("name", [None, "caller"])
def test_what_a_call_sets_ends_with_it(name):
    def meddle(_):
        before = OTHER.get(), np.geterr()["divide"], decimal.getcontext().prec
        OTHER.set("meddled")
        np.seterr(divide="raise")
        decimal.getcontext().prec = 3
        return before

    def caller():
        if name:
            decimal.getcontext()
        with through(meddle, meddle).start() as run:
            return [*run.map(range(3)), run(0), meddle(0)]

    assert as_caller(name, caller) == [("nothing", "warn", 28)] * 5


def test_settings_are_those_at_the_time_of_the_call():
    def settings(_):
        return np.geterr()["divide"], decimal.getcontext().prec

    gate = Gate()
    with through(gate, settings).start() as run, decimal.localcontext(prec=5) as context:
        with np.errstate(divide="raise"):
            future = run.submit(0)
        context.prec = 9
        gate.open()
        assert (future.result(), run(0)) == (("raise", 5), ("warn", 9))


def test_what_a_constructor_sets_holds_for_its_own_calls_only():
    @df.pyflow
    class Precise:
        def __init__(self):
            decimal.getcontext().prec = 50
            self.token = OTHER.set("own")

        def __call__(self, _):
            return decimal.getcontext().prec, OTHER.get(), WHO.get()

        def close(self):
            OTHER.reset(self.token)

    graph = df.graph(lambda x: (Precise()(x), apply(x, lambda _: (decimal.getcontext().prec, OTHER.get()))))
    with decimal.localcontext(prec=7), graph.start() as run:
        assert run(0) == ((50, "own", "nobody"), (7, "nothing"))
        assert as_caller("caller", run, 0)[0] == (50, "own", "caller")
        assert decimal.getcontext().prec == 7


def test_a_constructor_that_only_computes_with_decimals_does_not_hide_the_callers_precision():
    @df.pyflow
    class Third:
        def __init__(self):
            self.one = decimal.Decimal(1) / 3 * 3

        def __call__(self, _):
            return decimal.getcontext().prec

    with as_caller(None, df.graph(lambda x: Third()(x)).start) as run, decimal.localcontext(prec=4):
        assert run(0) == 4


def test_a_generator_keeps_its_context_until_it_ends_or_is_closed():
    ends = []

    @df.pyflow
    def speak(count):
        token = OTHER.set(WHO.get())
        try:
            yield from (OTHER.get() for _ in range(count))
        finally:
            OTHER.reset(token)
            ends.append(WHO.get())

    with df.graph(lambda count: speak(count)).start() as run:
        assert as_caller("whole", run, 2) == ["whole"] * 2
        samples = as_caller("cancelled", run.stream, 10**9)
        assert next(samples).value == "cancelled"
        samples.close()
        unfinished = as_caller("closed", run.stream, 10**9)
        next(unfinished)
        run.close()
    assert ends == ["whole", "cancelled", "closed"]


def test_a_batch_sees_what_its_members_agree_on():
    def seen(batch):
        return [(WHO.get(), OTHER.get(), decimal.getcontext().prec)] * len(batch)

    def submit():
        OTHER.set("shared")
        decimal.getcontext().prec = 6
        return run.submit(np.zeros(1))

    with as_caller("starter", through(seen, batch=df.Batch(2, 1000)).start) as run:
        for names, expected in ("aa", "a"), ("ab", "starter"):
            futures = [as_caller(name, submit) for name in names]
            assert [future.result() for future in futures] == [(expected, "shared", 6)] * 2


def test_a_finished_transaction_keeps_nothing_of_its_context():
    request = np.zeros(1)
    reference = weakref.ref(request)
    with through(lambda _: 0).start() as run:
        as_caller(request, run, 0)
        del request
        eventually(lambda: reference() is None)


def test_a_run_inside_a_graphs_function_does_not_record_into_that_graph():
    inner = through(lambda x: relay(x) + 1)

    @df.graph
    def outer(x):
        offset = inner.run(1)
        return apply(x, lambda value: value + offset)

    assert outer.run(10) == 12


def test_warning_filters_reach_a_udf():
    graph = through(lambda _: warnings.warn("careful", stacklevel=1))
    with warnings.catch_warnings(action="error"), raises("runtime.udf_failed", "careful"):
        graph.run(0)


@pytest.mark.heavy
def test_torchs_default_dtype_reaches_a_udf(torch):
    torch.set_default_dtype(torch.float64)
    try:
        assert through(lambda _: str(torch.zeros(1).dtype)).run(0) == "torch.float64"
    finally:
        torch.set_default_dtype(torch.float32)
