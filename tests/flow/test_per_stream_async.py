"""Classes with per="stream" whose methods are async, and what call_timeout does to the objects of either kind."""

import asyncio
import gc
import json
import os
import signal
import time
import weakref

import pytest
from support.helpers import raises
from support.udfs import NEVER, PATIENCE, Gate, Journal, apply, count_up, emit, eventually, results

import dflowc as df

pytestmark = pytest.mark.any_placement
every_order = pytest.mark.parametrize("order", ["run", "stream"])
EOS = {"flags": df.Flag.EOS}
TIMEOUT, LOST = "runtime.timeout", "runtime.state_lost"
# Long enough for a quick call on a loaded machine.
LIMIT = 0.5


@df.pyflow(per="stream", concurrency=8)
class Chat:
    """Gives all that its stream has sent. The gate may hold a call, its "clean-up" or the "close"."""

    def __init__(self, journal, gate=None):
        self.journal, self.gate, self.seen, self.is_busy = journal, gate or Gate("nothing"), [], False
        self.stream_id, self.loop = df.context().stream_id, asyncio.get_running_loop()

    async def __call__(self, x):
        assert not self.is_busy and self.loop is asyncio.get_running_loop()
        self.is_busy = True
        try:
            await asyncio.sleep(0)
            await self.gate.wait(x)
        except asyncio.CancelledError:
            await self.gate.wait("clean-up")
            self.seen.append("cancelled")
            raise
        finally:
            self.is_busy = False
        if x == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        assert df.context().stream_id == self.stream_id
        self.seen.append(x)
        return list(self.seen)

    async def spell(self, word):
        for letter in word:
            yield await self(letter)

    def count(self, _):
        return len(self.seen)

    async def close(self):
        assert not self.is_busy and self.loop is asyncio.get_running_loop()
        await asyncio.sleep(0)
        await self.gate.wait("close")
        self.journal.append((df.context().stream_id, self.seen))
        if "sticky" in self.seen:
            raise OSError("cannot close")


def chats(journal, gate=None, proc="__call__", **options):
    return df.graph(lambda x: getattr(Chat.options(**options)(journal, gate), proc)(x))


def stream_count(run, node="Chat"):
    return run.stats()["nodes"][node]["streams"]


@pytest.fixture
def remote(placement):
    return {"placement": "ray" if placement == "ray" else "process"}


@every_order
@pytest.mark.parametrize(("replicas", "concurrency"), [(1, 1), (1, 8), (2, 2)])
def test_each_object_gets_its_calls_one_after_another(order, replicas, concurrency):
    journal = Journal()
    with chats(journal, replicas=replicas, concurrency=concurrency).start(order=order) as run:
        futures = [run.submit(x, stream_id=x // 3 % 5, **(EOS if x % 30 == 17 else {})) for x in range(90)]
        histories, closed = {}, []
        for x, result in enumerate(results(futures)):
            histories.setdefault(x // 3 % 5, []).append(x)
            assert result == histories[x // 3 % 5]
            closed += [(0, histories.pop(0))] if x % 30 == 17 else []
        assert journal == closed
    assert dict(list(journal)[3:]) == histories and run.stats()["nodes"]["Chat"]["calls"] == 90


@every_order
def test_streams_overlap_up_to_the_concurrency(order):
    gate = Gate("held")
    with chats(Journal(), gate, concurrency=3).start(order=order) as run:
        futures = [run.submit("held", stream_id=each) for each in (0, 0, 1, 2, 3)]
        gate.await_entry(3)
        assert len(list(gate.seen)) == 3
        gate.open()
        assert results(futures) == [["held"], ["held"] * 2, *[["held"]] * 3]


def test_a_stream_with_a_backlog_takes_only_one_place():
    gate = Gate("held")
    with chats(Journal(), gate, concurrency=2).start(order="stream") as run:
        backlog = [run.submit(x, stream_id="door") for x in ["held", *range(30)]]
        gate.await_entry()
        assert run("a", stream_id="yard", timeout=PATIENCE, **EOS) == ["a"]
        gate.open()
        assert results(backlog)[-1] == ["held", *range(30)]


@every_order
def test_the_items_of_one_transaction_come_in_turn(order):
    journal = Journal()
    with df.graph(lambda n: Chat(journal)(count_up(n))).start(order=order) as run:
        assert run(40, **EOS)[-1] == list(range(40)) and journal == [(0, list(range(40)))]


@every_order
def test_generators_of_many_streams_interleave_and_end_before_the_close(order):
    journal, word = Journal(), "abcdefghijklmnopqrstuvwxyz"
    with chats(journal, proc="spell", concurrency=2).start(order=order, queue_depth=1) as run:
        futures = [run.submit(word, stream_id=x // 2, **(EOS if x % 2 else {})) for x in range(8)]
        assert ["".join(each[-1]) for each in results(futures)] == [word, word * 2] * 4
        assert dict(journal) == {each: list(word * 2) for each in range(4)}


@df.pyflow(per="stream")
class Plain:
    def __init__(self, journal, gate=None):
        self.journal, self.gate, self.seen = journal, gate or Gate("nothing"), []

    def __call__(self, x):
        self.seen.append(self.gate(x))
        return list(self.seen)

    def spell(self, word):
        yield from map(self, word)

    async def close(self):
        await self.gate.wait("close")
        self.journal.append((df.context().stream_id, self.seen))


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_plain_generator_may_have_concurrency_and_an_async_close(concurrency):
    journal = Journal()
    graph = df.graph(lambda x: Plain.options(concurrency=concurrency)(journal).spell(x))
    with graph.start(order="stream") as run:
        assert [run("ab"), run("c", **EOS), run("d", stream_id="e")][1] == [["a", "b", "c"]]
        assert journal == [(0, ["a", "b", "c"])]
    assert list(journal)[1:] == [("e", ["d"])]


def test_the_objects_that_are_left_at_the_end_close_side_by_side():
    @df.pyflow(per="stream", concurrency=4)
    class Session:
        closing = 0

        def __init__(self, journal):
            self.journal = journal

        async def __call__(self, x):
            return x

        async def close(self):
            type(self).closing += 1
            await asyncio.sleep(0)
            self.journal.append(self.closing)
            type(self).closing -= 1
            if df.context().stream_id == 2:
                raise SystemExit

    journal = Journal()
    with raises("runtime.udf_failed", "SystemExit"), df.graph(lambda x: Session(journal)(x)).start() as run:
        assert [run(x, stream_id=x) for x in range(10)] == list(range(10))
    assert (len(list(journal)), max(journal)) == (10, 4)


def test_an_idle_object_is_closed():
    journal = Journal()
    with chats(journal, idle=0.001).start(order="stream") as run:
        run("a", stream_id="door")
        eventually(lambda: stream_count(run) == 0)
        assert journal == [("door", ["a"])]


def test_a_close_that_raises_fails_its_transaction_or_else_the_run():
    with raises("runtime.udf_failed", "cannot close"), chats(Journal()).start() as run:
        assert results([run.submit("sticky", **EOS), run.submit("sticky")]) == [
            "runtime.udf_failed",
            ["sticky"],
        ]


@every_order
@pytest.mark.parametrize("flags", [{}, EOS])
def test_a_cancelled_call_has_cleaned_up_before_its_object_goes_on(order, flags):
    journal, gate = Journal(), Gate("held", "clean-up")
    with chats(journal, gate).start(order=order) as run:
        first = run.submit("held", **flags)
        gate.await_entry()
        assert first.cancel()
        following = run.submit("b")
        gate.await_entry(2)
        gate.open()
        assert following.result(PATIENCE) == (["b"] if flags else ["cancelled", "b"])
        assert journal == ([(0, ["cancelled"])] if flags else [])


@every_order
def test_a_close_is_finished_though_its_transaction_is_cancelled(order):
    journal, gate = Journal(), Gate("close")
    with chats(journal, gate).start(order=order) as run:
        last = run.submit("a", **EOS)
        gate.await_entry()
        assert last.cancel()
        following = run.submit("b")
        gate.open()
        assert following.result(PATIENCE) == ["b"] and journal == [(0, ["a"])]


@every_order
def test_a_close_waits_for_the_cancelled_call_of_another_proc(order):
    journal, gate = Journal(), Gate("held", "clean-up")

    @df.graph
    def graph(x):
        chat = Chat(journal, gate)
        return chat.count(chat(x))

    with graph.start(order=order) as run:
        assert [run("a"), run("b")] == [1, 2]
        last = run.submit("held", **EOS)
        gate.await_entry()
        assert last.cancel()
        gate.await_entry(2)
        gate.open()
        eventually(lambda: journal == [(0, ["a", "b", "cancelled"])])


def test_a_call_that_another_source_feeds_delays_the_close_and_nothing_else():
    journal, gate = Journal(), Gate("held")

    @df.graph
    def graph(x):
        chat = Chat(journal, gate)
        return chat(emit(["held"])), chat.count(x)

    with graph.start() as run:
        gate.await_entry()
        run.push(0, **EOS)
        run.push(0)
        assert [run.pull(timeout=PATIENCE).value for _ in range(2)] == [0, 0] and not journal
        gate.open()
        eventually(lambda: journal == [(0, ["held"])])


@pytest.mark.shares_memory
def test_no_object_outlives_its_close_or_a_cancelled_run():
    alive, gate = weakref.WeakSet(), Gate()

    @df.pyflow(per="stream", concurrency=4)
    class Keeper:
        async def __call__(self, x):
            alive.add(self)
            return await gate.wait(x)

        async def close(self):
            await asyncio.sleep(0)

    with pytest.raises(KeyError), df.graph(lambda x: Keeper()(x)).start(order="stream") as run:
        futures = [run.submit(0, stream_id=each, **EOS) for each in range(3)]
        gate.await_entry(3)
        assert futures[0].cancel()
        eventually(lambda: (gc.collect(), len(alive))[1] == 2)
        raise KeyError
    gc.collect()
    assert not alive


def test_replacing_the_code_closes_the_objects():
    journal = Journal()
    with chats(journal).start(order="stream") as run:
        results([run.submit("old", stream_id=each) for each in range(3)])
        run.replace("Chat", Chat, journal)
        assert dict(journal) == {each: ["old"] for each in range(3)} and stream_count(run) == 0
        assert [run(x) for x in "ab"] == [["a"], ["a", "b"]]


@pytest.mark.parametrize("node", [Chat, Plain], ids=["async", "plain"])
def test_a_trace_has_the_calls_and_the_close(node, tmp_path):
    with df.graph(lambda x: node.options(name="node")(Journal())(x)).start(
        trace=tmp_path / "trace.json"
    ) as run:
        assert [run("a"), run("b", **EOS)] == [["a"], ["a", "b"]] and "node" in run.explain()
    trace = json.loads((tmp_path / "trace.json").read_text())
    slices = [each for each in trace if each["ph"] == "X" and each["name"] == "node"]
    # The flush marker behind EOS has the id 0, and may find the object closed already.
    assert [each["args"]["trans_id"] for each in slices] in ([1, 2, 2], [1, 2, 2, 0])


@df.batched(max_size=4, timeout=NEVER)
def step_size(items):
    return [len(items)] * len(items)


def test_a_batched_function_serves_all_streams_and_a_batched_method_its_own():
    @df.pyflow(per="stream", concurrency=4)
    class Decoder:
        @df.batched(max_size=2, timeout=NEVER)
        def own(self, items):
            return [items] * len(items)

        async def __call__(self, x):
            return await step_size(x), (await asyncio.gather(self.own(x), self.own(-x)))[0]

    with df.graph(lambda x: Decoder()(x)).start(order="stream") as run:
        assert results([run.submit(x, stream_id=x) for x in range(4)]) == [(4, [x, -x]) for x in range(4)]


@every_order
def test_a_dead_executor_costs_each_stream_one_transaction(order, remote):
    with chats(Journal(), restarts=5, **remote).start(order=order) as run:
        results([run.submit("a", stream_id=each) for each in range(2)])
        assert results([run.submit(x) for x in ("die", "b", "c")]) == ["runtime.executor_died", LOST, ["c"]]
        assert results([run.submit(x, stream_id=1, **EOS) for x in "bc"]) == [LOST, ["c"]]
        eventually(lambda: stream_count(run) == 1)


# ---- call_timeout


def test_a_task_that_times_out_costs_no_state():
    with chats(Journal(), Gate("held"), call_timeout=LIMIT).start(order="stream") as run:
        # Waiting behind the calls of its own stream does not count.
        outcomes = results([run.submit(x) for x in ("a", "held", "held", "b")])
        assert outcomes == [["a"], TIMEOUT, TIMEOUT, ["a", "cancelled", "cancelled", "b"]]


def test_a_close_that_times_out_is_cancelled():
    with chats(Journal(), Gate("close"), call_timeout=LIMIT).start(order="stream") as run:
        assert results([run.submit(x, **EOS) for x in "ab"]) == [TIMEOUT, TIMEOUT]
        eventually(lambda: stream_count(run) == 0)
        assert run.stats()["nodes"]["Chat"]["restarts"] == 0


def test_an_idle_close_that_times_out_does_not_keep_another_node_from_closing():
    journal, gate = Journal(), Gate("close")

    @df.graph
    def graph(x):
        stuck = Chat.options(name="stuck", call_timeout=LIMIT, idle=0.001)(Journal(), gate)
        return Chat.options(idle=0.001)(journal)(apply(stuck(x), len))

    with graph.start() as run:
        run("a")
        eventually(lambda: stream_count(run) == stream_count(run, "stuck") == 0)
        assert journal == [(0, [1])] and run.stats()["nodes"]["stuck"]["timeouts"] == 1


@every_order
@pytest.mark.parametrize("is_async", [False, True])
def test_an_executor_that_is_killed_for_a_timeout_loses_its_objects(order, is_async, remote):
    class Stubborn:
        def __init__(self):
            self.seen = []

        def plain(self, x):
            time.sleep(NEVER if x == "hang" else 0)
            self.seen.append(x)
            return list(self.seen)

        async def blocking(self, x):
            return self.plain(x)

    node = df.pyflow(Stubborn, per="stream", call_timeout=LIMIT, **remote)
    with df.graph(lambda x: node().blocking(x) if is_async else node().plain(x)).start(order=order) as run:
        results([run.submit("a", stream_id=each) for each in range(2)])
        assert results([run.submit(x) for x in ("hang", "b", "c")]) == [TIMEOUT, LOST, ["c"]]
        assert results([run.submit(x, stream_id=1) for x in "bc"]) == [LOST, ["c"]]


@pytest.mark.shares_memory
def test_a_thread_that_times_out_keeps_its_object():
    gate = Gate("held")
    with df.graph(lambda x: Plain.options(call_timeout=LIMIT)(Journal(), gate)(x)).start() as run:
        assert results([run.submit("a"), run.submit("held")]) == [["a"], TIMEOUT]
        gate.open()
        assert run("b") == ["a", "held", "b"]
