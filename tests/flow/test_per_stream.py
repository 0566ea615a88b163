"""Classes with per="stream", which have one object for each stream_id; and df.select."""

import collections
import os
import signal
import weakref

import numpy as np
import pytest
from support.helpers import CPP, deploy_file, pid_of, raises
from support.udfs import (
    NEVER,
    PATIENCE,
    Gate,
    Journal,
    apply,
    count_up,
    emit,
    eventually,
    fail_on_bad,
    pair,
    relay,
    results,
    same,
    values,
)

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream"])
EOS = {"flags": df.Flag.EOS}
Names = df.cpp_udf(CPP / "names.cpp", "Names")


@df.pyflow(per="stream")
class History:
    """Gives all that its stream has sent. The journal gets the stream and its history at each close."""

    def __init__(self, journal, function=same):
        self.journal, self.function, self.seen = journal, function, []
        self.stream_id = df.context().stream_id
        if self.stream_id == "unwelcome" and not journal:
            journal.append("refused")
            raise ValueError("no room")

    def __call__(self, x):
        assert df.context().stream_id == self.stream_id
        self.seen.append(self.function(x))
        return list(self.seen)

    def spell(self, word):
        for letter in word:
            yield self(letter)

    def where(self, _):
        return df.context().replica

    def close(self):
        assert df.context().stream_id == self.stream_id
        self.journal.append((self.stream_id, self.seen))
        if "sticky" in self.seen:
            raise OSError("cannot close")


def histories(journal, function=same, above=same, **options):
    return df.graph(lambda x: History.options(**options)(journal, function)(apply(x, above)))


def stream_count(run):
    return run.stats()["nodes"]["History"]["streams"]


def skip_none(x):
    return df.SKIP if x is None else fail_on_bad(x)


@every_order
@pytest.mark.parametrize("replicas", [1, 3])
def test_each_stream_has_an_object_that_gets_its_calls_in_order(order, replicas):
    journal, ids = Journal(), [0, 4, -8, "door", "0"]
    with histories(journal, replicas=replicas).start(order=order) as run:
        assert stream_count(run) == 0
        futures = [run.submit(x, stream_id=ids[x % 5]) for x in range(100)]
        assert results(futures) == [list(range(x % 5, x + 1, 5)) for x in range(100)]
        assert stream_count(run) == 5 and not journal
    assert dict(journal) == {each: list(range(at, 100, 5)) for at, each in enumerate(ids)}
    assert (run.stats()["nodes"]["History"]["calls"], stream_count(run)) == (100, 0)


@every_order
def test_eos_closes_the_object_before_its_caller_has_the_result(order):
    journal = Journal()
    with histories(journal).start(order=order) as run:
        assert [run("a", stream_id="door"), run("b", stream_id=2, flags=df.Flag.SEG)] == [["a"], ["b"]]
        assert run("c", stream_id="door", **EOS) == ["a", "c"]
        assert journal == [("door", ["a", "c"])]
        assert [run("d", stream_id="door"), run("e", stream_id=2)] == [["d"], ["b", "e"]]
    assert run.stats()["nodes"]["History"]["calls"] == run.stats()["pushed"] == 5


@every_order
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_transaction_right_behind_eos_gets_a_new_object(order, replicas):
    journal = Journal()
    with histories(journal, replicas=replicas).start(order=order) as run:
        futures = [run.submit(x, stream_id=x % 2, **(EOS if x % 6 > 3 else {})) for x in range(120)]
        assert results(futures) == [list(range(x // 6 * 6 + x % 2, x + 1, 2)) for x in range(120)]
        assert len(list(journal)) == 40


@every_order
@pytest.mark.parametrize(
    ("last", "where", "outcome"),
    [
        ("bad", "above", "runtime.udf_failed"),
        ("bad", "function", "runtime.udf_failed"),
        (None, "above", df.SKIP),
    ],
)
def test_eos_closes_it_when_its_transaction_fails_or_is_skipped(order, last, where, outcome):
    journal = Journal()
    with histories(journal, **{where: skip_none}).start(order=order) as run:
        run("a")
        assert results([run.submit(last, **EOS)]) == [outcome]
        assert journal == [(0, ["a"])]
        assert run("b") == ["b"]


@every_order
@pytest.mark.parametrize("where", ["above", "function"])
def test_eos_closes_it_when_its_transaction_is_cancelled(order, where):
    journal, gate = Journal(), Gate("held")
    with histories(journal, **{where: gate}).start(order=order) as run:
        run("a")
        last = run.submit("held", **EOS)
        gate.await_entry()
        assert last.cancel()
        following = run.submit("b")
        gate.open()
        assert following.result(PATIENCE) == ["b"]
        assert journal == [(0, ["a", "held"] if where == "function" else ["a"])]


@every_order
@pytest.mark.parametrize("ending", ["cancel", "timeout", "overload", "drop"])
def test_eos_closes_it_when_its_transaction_is_never_admitted(order, ending):
    journal, gate = Journal(), Gate("held")
    limits = {"overload": {"max_waiting": 0}, "drop": {"overflow": "drop_newest"}}.get(ending, {})
    with histories(journal, gate).start(order=order, max_in_flight=1, **limits) as run:
        first = run.submit("held")
        gate.await_entry()
        last = run.submit("lost", timeout=0.001 if ending == "timeout" else None, **EOS)
        assert last.cancel() if ending == "cancel" else last.exception(PATIENCE)
        gate.open()
        assert first.result(PATIENCE) == ["held"]
        eventually(lambda: journal == [(0, ["held"])])


def test_refused_streams_that_have_no_object_leave_nothing_waiting():
    gate = Gate()
    with histories(Journal(), gate).start(order="stream", max_in_flight=1, max_waiting=0) as run:
        run.submit("held")
        refused = [run.submit("lost", stream_id=each, **EOS) for each in range(1, 50)]
        assert set(results(refused)) == {"runtime.overloaded"} and run.stats()["waiting"] == 0
        gate.open()


def test_eos_closes_it_while_the_node_is_suspended():
    journal = Journal()
    with histories(journal).start() as run:
        run("a")
        run.suspend("History")
        assert results([run.submit("b", **EOS)]) == ["runtime.suspended"]
        assert journal == [(0, ["a"])] and run.stats()["nodes"]["History"]["dropped"] == 1


@every_order
def test_eos_closes_it_after_the_last_item(order):
    journal = Journal()
    with df.graph(lambda n: History(journal)(count_up(n))).start(order=order) as run:
        assert run(3, **EOS) == [[0], [0, 1], [0, 1, 2]]
        assert [run(1), run(0, **EOS)] == [[[0]], []]
        assert journal == [(0, [0, 1, 2]), (0, [0])]


@every_order
def test_eos_closes_it_after_its_generator(order):
    journal = Journal()
    with df.graph(lambda word: History(journal).spell(word)).start(order=order) as run:
        futures = [run.submit("ab"), run.submit("c", **EOS), run.submit("d")]
        assert results(futures) == [[["a"], ["a", "b"]], [["a", "b", "c"]], [["d"]]]
        assert journal == [(0, ["a", "b", "c"])]


def test_eos_reaches_an_object_below_a_merge_with_a_source():
    journal = Journal()
    graph = df.graph(lambda x: History(journal)(df.merge(emit([]), apply(x, skip_none))))
    with graph.start(order="stream") as run:
        for x, flags in [("a", {}), (None, EOS), ("b", {})]:
            run.push(x, stream_id="door", **flags)
        assert [run.pull(timeout=PATIENCE).value for _ in range(2)] == [["a"], ["b"]]
        assert journal == [("door", ["a"])]


@every_order
def test_an_idle_object_is_closed(order):
    journal = Journal()
    with histories(journal, idle=0.001, replicas=2).start(order=order) as run:
        for each in (1, "door"):
            run("a", stream_id=each)
        eventually(lambda: stream_count(run) == 0)
        assert dict(journal) == {1: ["a"], "door": ["a"]}
        assert run("b", stream_id="door") == ["b"]
    assert run.stats()["pushed"] == run.stats()["nodes"]["History"]["calls"] == 3


def test_an_idle_object_is_closed_after_its_source_has_ended():
    journal = Journal()
    graph = df.graph(lambda x: (relay(x), History.options(idle=0.05)(journal)(emit(["a"]))))
    with graph.start() as run:
        assert run.pull(timeout=PATIENCE).value == ["a"]
        eventually(lambda: journal == [(0, ["a"])])


@pytest.mark.parametrize("busy_with", ["call", "generator", "next proc", "admission"])
def test_an_object_with_work_is_not_idle(busy_with):
    journal, gate, clock = Journal(), Gate("b"), Journal()

    def wire(x):
        history = History.options(idle=0.001)(
            journal, same if busy_with in ("next proc", "admission") else gate
        )
        if busy_with == "next proc":
            return history(apply(pair(history.where(x), x), lambda both: gate(both[1])))
        result = history.spell(x) if busy_with == "generator" else history(x)
        return apply(result, lambda seen: gate(seen[-1]) and seen)

    sent = {"generator": ["abc"], "admission": ["b", "c"]}.get(busy_with, ["b"])
    start = Gate()
    with df.graph(lambda x: wire(apply(x, start))).start(max_in_flight=1) as run:
        futures = list(map(run.submit, sent))
        start.open()
        gate.await_entry()
        # Once this other run has closed its object, more than the idle time has passed.
        with histories(clock, idle=0.02).start() as other:
            other("tick")
            eventually(lambda: clock)
        gate.open()
        expected = {"generator": [["a"], ["a", "b"], ["a", "b", "c"]], "admission": ["b", "c"]}
        assert results(futures)[-1] == expected.get(busy_with, ["b"])
    assert len(list(journal)) == 1


def test_a_constructor_that_raises_fails_only_its_transaction():
    journal = Journal()
    with histories(journal).start() as run:
        with raises("runtime.udf_failed", "no room"):
            run("a", stream_id="unwelcome")
        assert [run("b"), run("c", stream_id="unwelcome")] == [["b"], ["c"]]
    assert journal == ["refused", (0, ["b"]), ("unwelcome", ["c"])]


def test_a_close_that_raises_fails_the_transaction_with_eos():
    journal = Journal()
    with histories(journal).start() as run:
        with raises("runtime.udf_failed", "cannot close"):
            run("sticky", **EOS)
        assert run("a") == ["a"]
    assert journal == [(0, ["sticky"]), (0, ["a"])]


@pytest.mark.parametrize("idle", [0.001, NEVER])
def test_any_other_close_that_raises_is_raised_at_the_end(idle):
    journal = Journal()
    with raises("runtime.udf_failed", "cannot close"), histories(journal, idle=idle).start() as run:
        for stream_id, x in enumerate(["sticky", "a", "sticky"]):
            run(x, stream_id=stream_id)
        eventually(lambda: idle == NEVER or stream_count(run) == 0)
    assert dict(journal) == {0: ["sticky"], 1: ["a"], 2: ["sticky"]}


def test_new_streams_go_to_the_replica_that_has_fewest():
    graph = df.graph(lambda x: History.options(replicas=3)(Journal()).where(x))
    with graph.start(order="stream") as run:
        assert [run(0, stream_id=each) for each in (0, 3, 6, 9, 12, 15, 3)] == [0, 1, 2, 0, 1, 2, 1]
        assert [run(0, stream_id=each, **EOS) for each in (6, 15)] == [2, 2]
        assert [run(0, stream_id=each) for each in "abc"] == [2, 2, 0]


def test_a_slow_stream_delays_only_its_replica():
    gate = Gate("held")
    with histories(Journal(), gate, replicas=2).start(order="stream") as run:
        slow = [run.submit(x, stream_id="door") for x in ("held", "next")]
        gate.await_entry()
        assert [run(x, stream_id="yard", timeout=PATIENCE) for x in "ab"] == [["a"], ["a", "b"]]
        gate.open()
        assert results(slow) == [["held"], ["held", "next"]]


@df.pyflow(per="stream")
class Slot:
    def __init__(self, journal):
        self.journal, self.value = journal, None

    def put(self, x):
        self.value = x
        return x

    def get(self, _):
        return self.value

    def close(self):
        self.journal.append(self.value)
        self.value = "closed"


@every_order
@pytest.mark.parametrize("is_chained", [True, False])
def test_an_object_with_several_procs_serves_one_transaction_at_a_time(order, is_chained):
    journal, gate = Journal(), Gate(0)

    @df.graph
    def graph(x):
        slot = Slot(journal)
        if is_chained:
            return slot.get(apply.options(replicas=3)(slot.put(x), gate))
        return slot.put(apply.options(replicas=3)(x, gate)), slot.get(x)

    with graph.start(order=order) as run:
        futures = [run.submit(x, **(EOS if x % 4 == 0 else {})) for x in range(13)]
        gate.await_entry()
        if order == "stream":
            assert run(50, stream_id=1, timeout=PATIENCE) in (50, (50, 50), (50, None))
        assert not journal
        gate.open()
        assert [each if is_chained else each[0] for each in results(futures)] == list(range(13))
        assert journal == [0, 4, 8, 12]


@df.pyflow(per="stream")
class Appender:
    def __init__(self, seen):
        self.seen = seen

    def __call__(self, x):
        self.seen.append(x)
        return self.seen


def test_each_object_has_its_own_copy_of_plain_arguments():
    with df.graph(lambda x: Appender(["start"])(x)).start() as run:
        assert [run(x, stream_id=x) for x in "ab"] == [["start", "a"], ["start", "b"]]


def test_what_a_constructor_sets_in_its_context_is_its_objects_own():
    @df.pyflow(per="stream")
    class Strict:
        def __init__(self):
            if df.context().stream_id == "strict":
                np.seterr(divide="raise")

        def __call__(self, _):
            return np.geterr()["divide"]

    with df.graph(lambda x: Strict()(x)).start() as run:
        assert [run(0, stream_id=each) for each in ("strict", "lax", "strict")] == ["raise", "warn", "raise"]


@pytest.mark.shares_memory
def test_no_object_outlives_its_close_or_a_cancelled_run():
    alive = weakref.WeakSet()

    @df.pyflow(per="stream")
    class Keeper:
        def __call__(self, x):
            alive.add(self)
            self.kept = df.context().alloc(100_000, np.uint8)
            yield from range(x)

    with pytest.raises(KeyError), df.graph(lambda x: Keeper()(x)).start(order="stream") as run:
        for each in range(3):
            run(1, stream_id=each)
        run(1, stream_id=0, **EOS)
        assert len(alive) == 2
        endless = run.stream(10**9, stream_id=1)
        next(endless)
        raise KeyError
    assert not alive and run.stats()["debug"]["used_bytes"] < 100_000


def test_replacing_the_code_closes_the_objects():
    journal = Journal()
    with histories(journal, replicas=2).start(order="stream") as run:
        for each in range(3):
            run("old", stream_id=each)
        run.replace("History", History, journal, str.upper)
        assert dict(journal) == {each: ["old"] for each in range(3)} and stream_count(run) == 0
        assert [run(x, stream_id=1) for x in "ab"] == [["A"], ["A", "B"]]
        with raises("misconfig.option", "is for a class"):
            run.replace("History", relay)
        with raises("misconfig.graph_shape", 'per="stream"'):
            run.replace("apply", History, journal)


# ---- Executors that die


def die_on_request(x):
    if x == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return x


@pytest.fixture
def remote(placement):
    return {"placement": "ray" if placement == "ray" else "process", "restarts": 5}


@every_order
@pytest.mark.parametrize("proc", ["__call__", "spell"])
def test_a_dead_executor_costs_each_of_its_streams_one_transaction(order, proc, remote):
    def wire(x):
        history = History.options(replicas=2, **remote)(Journal(), die_on_request)
        return history(x) if proc == "__call__" else df.gather(history.spell(apply(x, lambda x: [x])))

    def expect(*seen):
        return list(seen) if proc == "__call__" else [list(seen)]

    with df.graph(wire).start(order=order) as run:
        for each in range(5):
            run("a", stream_id=each)
        # Streams 0, 2 and 4 share a replica. Those that follow are on their way when it dies.
        sent = [("die", 0), ("b", 0), ("c", 0), ("b", 1), ("b", 2), ("c", 2), ("d", 2)]
        outcomes = results([run.submit(x, stream_id=each) for x, each in sent[:3]])
        outcomes += results([run.submit(x, stream_id=each) for x, each in sent[3:]])
        lost = "runtime.state_lost"
        assert outcomes == [
            "runtime.executor_died",
            lost,
            expect("c"),
            expect("a", "b"),
            lost,
            expect("c"),
            expect("c", "d"),
        ]
        with raises(lost, "History lost its state", "new object"):
            run("b", stream_id=4, **EOS)
        assert [run("c", stream_id=4), run("a", stream_id=5)] == [expect("c"), expect("a")]


def test_a_stream_whose_first_call_had_not_begun_loses_nothing(remote):
    gate = Gate("die")
    with histories(Journal(), lambda x: die_on_request(gate(x)), **remote).start() as run:
        list(run.map(range(200)))
        futures = [run.submit("die"), run.submit("a", stream_id=1), run.submit("b", stream_id=1)]
        gate.await_entry()
        gate.open()
        assert results(futures) == ["runtime.executor_died", ["a"], ["a", "b"]]


def test_all_the_items_of_a_transaction_miss_the_lost_object(remote):
    with df.graph(lambda n: History.options(**remote)(Journal())(count_up(n))).start() as run:
        run(200)
        first = pid_of(run, "History")
        os.kill(first, signal.SIGKILL)
        eventually(lambda: run.stats()["nodes"]["History"]["pids"] not in ([], [first]))
        assert results([run.submit(20), run.submit(2)]) == ["runtime.state_lost", [[0], [0, 1]]]


def test_an_idle_stream_of_a_dead_executor_is_forgotten(remote):
    with histories(Journal(), die_on_request, idle=0.001, **remote).start() as run:
        assert results([run.submit("die")]) == ["runtime.executor_died"]
        eventually(lambda: stream_count(run) == 0)
        assert run("a") == ["a"]


# ---- What is refused


@df.pyflow(per="stream")
class Odd:
    def read(self, queue: df.Queue):
        yield from queue

    def make(self):
        yield 1

    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    ("wire", "way_out"),
    [
        (lambda x: Odd.options(batch=df.Batch(2))()(x), "a node before or after"),
        (lambda x: Odd().read(x), "a method that takes one message"),
        (lambda x: (Odd().make(), x), "a UDF of its own"),
        (lambda x: Odd.options(concurrency=2)()(x), "use replicas"),
        (lambda x: relay.options(per="stream")(x), "make it a class"),
        (lambda x: Names.options(per="stream")().number(x), 'balance="stream"'),
        (lambda x: relay.options(idle=3)(x), 'needs per="stream"'),
    ],
)
def test_bad_combinations_are_refused(wire, way_out):
    with raises("misconfig.option", way_out):
        df.graph(wire).start()


@pytest.mark.parametrize("options", [{"per": "camera"}, {"idle": 0}, {"idle": float("nan")}, {"idle": "3"}])
def test_bad_values_are_refused(options):
    with raises("misconfig.option", f"{next(iter(options))} must be"):
        Odd.options(**options)


def test_it_needs_an_order():
    with raises("misconfig.option", 'per="stream"', 'order="stream"'):
        histories(Journal()).start(order="none")


def test_an_int_does_not_get_the_object_of_a_name_with_that_number():
    number = int(df.graph(lambda x: Names().number(x)).run(0, stream_id="door"))
    with histories(Journal()).start() as run:
        run("secret", stream_id="door")
        with raises("misconfig.option", "another stream_id"):
            run("a", stream_id=number)


def test_objects_follow_the_stream_ids_that_a_node_above_gives():
    journal = Journal()
    with df.graph(lambda x: History(journal)(Names().rename(x))).start() as run:
        assert [run(np.int8(x), stream_id=x % 2) for x in range(3)] == [[0], [1], [0, 2]]
        assert run(np.int8(3), stream_id=1, **EOS) == [1, 3]
        assert journal == [("left/#1", [1, 3])]


# ---- Bundles, and streams that are told apart in the graph


def test_a_bundle_keeps_both_and_a_deploy_file_may_set_idle(tmp_path):
    graph = df.graph(lambda x: Appender([])(df.select(x, "door")))
    graph.save(tmp_path / "bundle")
    with df.load(tmp_path / "bundle").start() as run:
        assert [run(x, stream_id=each) for x, each in enumerate(["door", 1, "door"])] == [
            [0],
            df.SKIP,
            [0, 2],
        ]
    with df.load(tmp_path / "bundle").start(deploy=deploy_file(tmp_path, Appender={"idle": 0.001})) as run:
        run(0, stream_id="door")
        eventually(lambda: run.stats()["nodes"]["Appender"]["streams"] == 0)


@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_select_passes_one_stream(order):
    ids = [0, -7, "door", "doo", "", "0", "é\0"]
    with df.graph(lambda x: tuple(df.select(x, each) for each in ids)).start(order=order) as run:
        for each in ids:
            assert run("x", stream_id=each) == tuple("x" if other == each else df.SKIP for other in ids)
        assert set(run("x", stream_id=1)) == {df.SKIP}


def test_selected_items_still_meet_their_siblings():
    @df.graph
    def graph(n):
        items = count_up(n)
        return df.gather(apply(pair(df.select(items, 1), items), sum))

    with graph.start() as run:
        assert [run(3, stream_id=1), run(3, stream_id=2)] == [[0, 2, 4], []]


def test_select_parts_merged_sources():
    graph = df.graph(lambda: df.select(df.merge(emit("abc"), emit("xyz")), 1))
    with graph.start() as run:
        assert values(run) == list("xyz")


@pytest.mark.parametrize("stream_id", [None, 1.5, 2**63, "x" * 65])
def test_select_refuses_what_is_no_stream_id(stream_id):
    with raises("misconfig.option", "stream_id must be"):
        df.graph(lambda x: df.select(x, stream_id)).start()


def test_balance_by_stream_spreads_and_keeps_more_ids_than_it_remembers():
    where = apply.options(replicas=4, balance="stream")
    with df.graph(lambda x: where(x, lambda _: df.context().replica)).start(order="stream") as run:
        first, again = (
            results([run.submit(0, stream_id=4 * each) for each in range(6000)]) for _ in range(2)
        )
    assert first == again
    assert min(collections.Counter(first[4096:]).values()) > 400
