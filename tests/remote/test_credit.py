"""What executors do ahead of the driver: the steps of generators and sources, batches and plain calls."""

import itertools
import os
import signal

import numpy as np
import pytest
from support.helpers import codes, pid_of, raises
from support.udfs import NEVER, PATIENCE, PROCESS, Gate, Journal, eventually, values

import dflowc as df
from dflowc import flow_func as ff

DIED = "runtime.executor_died"


@pytest.fixture(params=["process", pytest.param("ray", marks=pytest.mark.ray)])
def there(request):
    return {"placement": request.param}


def counting(made, ended=None, **options):
    """An endless generator that notes each item before it gives it."""

    @df.pyflow(**options)
    def count(_):
        try:
            for number in itertools.count():
                made.append(number)
                yield number
        finally:
            if ended is not None:
                ended.append("finally")

    return count


def length(journal):
    return len(list(journal))


def await_backpressure(run, node):
    eventually(lambda: run.stats()["nodes"][node]["state"] == "RepublishOutputData")


@pytest.mark.parametrize("depth", [1, 8])
def test_a_generator_runs_at_most_its_reader_s_queue_depth_ahead(there, depth):
    made, ended = Journal(), Journal()
    count = counting(made, ended, **there)
    with df.graph(lambda x: count(x)).start(queue_depth=depth) as run:
        samples = run.stream(None)
        await_backpressure(run, "count")
        # The queue and the item that found it full make `depth + 1`. The rest were made on credit.
        eventually(lambda: length(made) > depth + 1 + depth // 2)
        assert [sample.value for sample in itertools.islice(samples, 100)] == list(range(100))
        await_backpressure(run, "count")
        samples.close()
        eventually(lambda: ended)
        assert length(made) <= 100 + 2 * depth + 2 and ended == ["finally"]
        assert next(run.stream(None)).value == 0
        run.close()


def test_large_items_are_not_made_ahead_even_after_small_ones():
    megabyte = 1 << 20

    @df.pyflow(**PROCESS)
    def growing(count):
        yield from range(20)
        for number in range(count):
            yield np.full(2 * megabyte, number, np.uint8)

    first_byte = df.pyflow(lambda item: int(np.ravel(item)[0]))
    with df.graph(lambda count: first_byte(growing(count))).start(memory_limit=16 * megabyte) as run:
        assert run(40) == [*range(20), *range(40)]


def test_a_slow_generator_s_item_does_not_wait_for_the_next(there):
    gate = Gate()

    @df.pyflow(**there)
    def slow(_):
        yield from ("one", "two")
        yield gate("three")

    with df.graph(lambda x: slow(x)).start() as run:
        samples = run.stream(None)
        assert [next(samples).value for _ in range(2)] == ["one", "two"]
        gate.open()
        assert [sample.value for sample in samples] == ["three"]


def test_a_cancelled_generator_leaves_its_credit_unused():
    gate, ended = Gate(), Journal()

    @df.pyflow(**PROCESS)
    def slow(_):
        try:
            yield from map(gate, itertools.count())
        finally:
            ended.append("finally")

    with df.graph(lambda x: slow(x)).start() as run:
        samples = run.stream(None)
        gate.await_entry()
        samples.close()
        gate.open()
        eventually(lambda: ended)
    assert gate.seen == [0]


def test_a_generator_that_has_ended_ahead_can_be_cancelled(there, caplog):
    ended = Journal()

    @df.pyflow(**there)
    def short(fails):
        yield from range(10)
        ended.append(fails)
        if fails:
            raise ValueError("unwanted")

    with df.graph(lambda fails: short(fails)).start(queue_depth=8) as run:
        for fails in (False, True):
            samples = run.stream(fails)
            eventually(lambda fails=fails: fails in list(ended))
            samples.close()
        assert run(False) == list(range(10))
    assert "unwanted" in caplog.text


@pytest.mark.parametrize(
    ("last", "code"), [(lambda: 1 / 0, "runtime.udf_failed"), (lambda: (x for x in ()), "build.pickle")]
)
def test_a_failure_follows_the_items_before_it_and_ends_the_generator(there, last, code):
    after = Journal()

    @df.pyflow(**there)
    def failing(count):
        try:
            yield from range(count)
            yield last()
            after.append("step")
        finally:
            after.append("finally")

    with df.graph(lambda count: failing(count)).start() as run:
        samples = run.stream(50)
        assert [sample.value for sample in itertools.islice(samples, 50)] == list(range(50))
        with raises(code):
            next(samples)
    assert after == ["finally"]


def test_items_that_were_made_before_a_death_arrive_once(there):
    @df.pyflow(restarts=1, **there)
    def doomed(dies):
        yield from range(5)
        if dies:
            os.abort()

    with df.graph(lambda dies: doomed(dies)).start() as run:
        samples = run.stream(True)
        assert [sample.value for sample in itertools.islice(samples, 5)] == list(range(5))
        with raises(DIED):
            next(samples)
        assert run(False) == list(range(5))


def test_items_that_wait_in_the_driver_outlive_their_executor():
    made = Journal()
    count = counting(made, restarts=1, **PROCESS)
    with df.graph(lambda x: count(x)).start(queue_depth=8) as run:
        samples, got = run.stream(None), []
        eventually(lambda: length(made) > 12)
        os.kill(pid_of(run, "count"), signal.SIGKILL)
        eventually(lambda: run.stats()["nodes"]["count"]["restarts"] == 1)
        with raises(DIED):
            got.extend(sample.value for sample in samples)
    # The last may have been noted and not yet given.
    assert got in (list(made), list(made)[:-1])


def test_closing_the_input_delivers_all_that_a_source_has_made(there):
    made, ended = Journal(), Journal()
    count = counting(made, ended, **there)
    with df.graph(lambda: count(None)).start(queue_depth=8) as run:
        eventually(lambda: length(made) > 12)
        run.close_input()
        assert values(run) == list(made) and ended == ["finally"]


def test_a_source_makes_no_step_after_the_one_in_which_the_input_closed():
    gate = Gate()

    @df.pyflow(**PROCESS)
    def camera():
        yield from map(gate, itertools.count())

    with df.graph(lambda: camera()).start() as run:
        gate.await_entry()
        run.close_input()
        gate.open()
        assert values(run) == [0] and gate.seen == [0]


def test_a_source_knows_the_id_of_each_item_and_goes_on_after_a_bad_one(there):
    @df.pyflow(**there)
    def ids():
        for number in range(1, 101):
            yield (x for x in ()) if number == 50 else df.context().trans_id

    with df.graph(lambda: ids()).start() as run:
        samples = [run.pull(timeout=PATIENCE) for _ in range(49)]
        with raises("build.pickle"):
            run.pull(timeout=PATIENCE)
        samples += run
    assert [(each.value, each.trans_id) for each in samples] == [(n, n) for n in range(1, 101) if n != 50]


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_low_level_source_is_called_ahead_until_its_eos_or_the_input_s_end(is_closed):
    made = Journal()

    @df.pyflow(**PROCESS)
    class Counter:
        calls = 0

        @ff.proc_wrapper(outputs=1)
        def count(self, context, inputs):
            self.calls += 1
            made.append(self.calls)
            msg = context.alloc_tensor_msg((), np.int64)
            msg.get_tensor().get_mutable_data()[...] = self.calls
            if self.calls == 100:
                msg.set_flow_flags(ff.FlowFlag.EOS)
            return context.set_output(0, msg)

    with df.graph(lambda: Counter().count()).start(queue_depth=8) as run:
        eventually(lambda: length(made) > 12)
        if is_closed:
            run.close_input()
        assert values(run) == list(made)
    assert run.stats()["nodes"]["Counter"]["calls"] == length(made)
    assert length(made) <= 20 if is_closed else length(made) == 100


def test_an_object_s_other_procs_find_its_generator_where_a_thread_would():
    def seen(**options):
        @df.pyflow(**options)
        class Cursor:
            def items(self, count):
                for self.place in range(count):
                    yield self.place

            def look(self, _):
                return self.place

        cursor = df.graph(lambda count: (lambda each: each.look(each.items(count)))(Cursor()))
        with cursor.start(queue_depth=1) as run:
            return run(30)

    assert seen(**PROCESS) == seen()


def batcher(calls, function=list, **options):
    @df.pyflow(**options)
    class Batcher:
        def __call__(self, items: list):
            calls.append(items)
            return function(items)

    return df.graph(lambda x: Batcher()(x))


def hold_on(gate):
    return lambda items: gate(items) if "hold" in items else items


def queued(run):
    return run.stats()["nodes"]["Batcher"]["queued"]


def test_a_full_batch_is_sent_while_the_last_is_running_and_a_short_one_is_not(there):
    calls, gate = Journal(), Gate()
    with batcher(calls, hold_on(gate), batch=df.Batch(3), **there).start() as run:
        assert run("first") == "first"
        futures = [run.submit("hold")]
        gate.await_entry()
        # Each would be a batch of its own, if one were sent as soon as there is credit.
        for item in "abcde":
            futures.append(run.submit(item))
            queued(run)
        gate.open()
        assert [each.result() for each in futures] == ["hold", *"abcde"]
    assert calls == [["first"], ["hold"], list("abc"), list("de")]


def test_a_cancelled_member_leaves_a_batch_that_was_sent_ahead_and_the_rest_keep_their_order():
    calls, gate = Journal(), Gate()
    with batcher(calls, hold_on(gate), batch=df.Batch(2), **PROCESS).start() as run:
        assert run("first") == "first"
        held = run.submit("hold")
        gate.await_entry()
        futures = {item: run.submit(item) for item in "abcdef"}
        assert futures.pop("b").cancel()
        gate.open()
        assert [each.result() for each in (held, *futures.values())] == ["hold", *"acdef"]
    assert list(itertools.chain(*calls)) == ["first", "hold", *"acdef"]


def test_the_members_of_a_failed_batch_are_tried_again_before_the_next_batch(there):
    calls = Journal()
    graph = batcher(
        calls, lambda items: [1 // x for x in items], batch=df.Batch(2, NEVER, retry=True), **there
    )
    with graph.start() as run:
        results = list(run.map([1, 1, 1, 1, 0, 1, -1, -1, -1, -1], return_exceptions=True))
    assert codes(results) == [1, 1, 1, 1, "runtime.udf_failed", 1, -1, -1, -1, -1]
    assert calls == [[1, 1], [1, 1], [0, 1], [0], [1], [-1, -1], [-1, -1]]


@pytest.mark.parametrize("order", ["none", "stream"])
def test_quick_calls_do_not_wait_behind_a_slow_one_while_another_replica_is_idle(there, order):
    gate, calls = Gate(), Journal()

    @df.pyflow(replicas=2, **there)
    def serve(x):
        if x is not None:
            calls.append(x)
        return gate(x) if x == "slow" else x

    with df.graph(lambda x: serve(x)).start(order=order) as run:
        # Calls are sent ahead only once they have proved quick.
        list(run.map([None] * 200))
        items = [*range(20), "slow", *range(20, 60)]
        futures = {x: run.submit(x, stream_id=index) for index, x in enumerate(items)}
        slow = futures.pop("slow")
        try:
            assert [each.result(PATIENCE) for each in futures.values()] == list(range(60))
        finally:
            gate.open()
        assert slow.result() == "slow"
    assert sorted(calls, key=items.index) == items
