"""How a run ends in a program that goes on: by `with`, by `close`, or by becoming unreachable."""

import collections
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.helpers import is_running, pid_of, raises
from support.udfs import Gate, Journal, eventually, same, through

import dflowc as df
from dflowc._run import ending

PLACEMENTS = ("thread", "process")


@pytest.fixture
def short_grace(monkeypatch):
    monkeypatch.setattr(ending, "GRACE_SECONDS", 0.05)
    monkeypatch.setattr(ending, "WARNING_SECONDS", 0.3)


@df.pyflow
class Sink:
    def __init__(self, journal, in_close=same):
        self.journal, self.in_close = journal, in_close

    def __call__(self, x) -> None:
        self.journal.append(x)

    def close(self):
        self.in_close(None)
        self.journal.append("closed")


def open_when(gate, condition):
    threading.Thread(target=lambda: (eventually(condition), gate.open()), daemon=True).start()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_close_takes_as_long_as_it_needs_and_a_warning_names_the_node(placement, short_grace, caplog):
    journal, gate = Journal(), Gate()
    with df.graph(lambda x: Sink.options(placement=placement)(journal, gate)(x)).start() as run:
        run.push(1)
        open_when(gate, lambda: "still waits for Sink to close" in caplog.text)
    assert journal == [1, "closed"] and "did not return" not in caplog.text


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_a_call_that_timed_out_does_not_hold_the_end_up_and_its_node_is_still_closed(
    placement, short_grace, caplog
):
    journal = Journal()

    @df.pyflow(placement=placement)
    class Poll:
        def __call__(self, x):
            journal.append("called")
            while True:
                time.sleep(0.001)

        def close(self):
            journal.append("closed")

    with df.graph(lambda x: Poll()(x)).start() as run:
        future = run.submit(1)
        eventually(lambda: journal)
        future.cancel()
    eventually(lambda: journal == ["called", "closed"])
    assert "Poll did not return" in caplog.text


def test_after_an_exception_a_close_that_overstays_is_killed(short_grace, caplog):
    graph = df.graph(lambda x: Sink.options(placement="process")(Journal(), Gate())(x))
    with pytest.raises(KeyError), graph.start() as run:
        raise KeyError
    assert not is_running(pid_of(run, "Sink"))
    assert "Sink did not return, and was killed" in caplog.text


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_unreachable_run_finishes_its_work_and_warns(placement):
    journal = Journal()
    run = df.graph(lambda x: Sink.options(placement=placement)(journal)(x)).start()
    for number in range(5):
        run.push(number)
    [pid] = run.stats()["nodes"]["Sink"]["pids"]
    with pytest.warns(ResourceWarning, match="never closed"):
        del run
    eventually(lambda: journal == [0, 1, 2, 3, 4, "closed"])
    eventually(lambda: placement == "thread" or not is_running(pid))


def test_futures_streams_and_maps_keep_their_run_reachable():
    graph = through(same)
    future, samples = graph.start().submit(1), graph.start().stream(2)
    listed, generated = graph.start().map(range(100)), graph.start().map(each for each in range(100))
    gc.collect()
    with pytest.warns(ResourceWarning) as warned:
        assert not warned
        assert (future.result(), [sample.value for sample in samples]) == (1, [2])
        assert list(listed) == list(generated) == list(range(100))
        del future
        eventually(lambda: gc.collect() >= 0 and len(warned) == 4)


def test_a_udf_or_a_callback_may_close_its_own_run():
    journal, gate = Journal(), Gate()
    run = df.graph(lambda x: Sink(journal, lambda _: run.close())(through(gate)(x))).start()
    run.submit(1).add_done_callback(lambda _: (run.close(), journal.append("returned")))
    gate.open()
    eventually(lambda: journal == [1, "closed", "returned"])


@df.pyflow
def endless(x):
    while True:
        yield x


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize("order", ["run", "none"])
def test_leaving_the_block_cancels_streams_that_are_not_read_to_their_end(placement, order):
    with df.graph(lambda x: endless.options(placement=placement)(x)).start(order=order) as run:
        begun, unbegun = run.stream(1), run.stream(2)
        assert next(begun).value == 1
    for samples in (begun, unbegun):
        with raises("runtime.cancelled", "not been read to its end"):
            list(samples)
    assert run.stats()["dropped"] == 2


def test_a_thread_that_is_still_reading_a_stream_is_told_that_it_was_cut_short():
    with ThreadPoolExecutor(1) as pool:
        with df.graph(lambda x: endless(x)).start() as run:
            samples = run.stream(1)
            next(samples)
            reading = pool.submit(collections.deque, samples, 0)
        assert reading.exception().code == "runtime.cancelled"


def test_leaving_the_block_gives_up_a_source_that_stays_blocked(short_grace, caplog):
    gate = Gate()

    def listen():
        yield gate(1)

    with df.graph(lambda: df.pyflow(listen)()).start():
        gate.await_entry()
    assert "ends without the next item of listen" in caplog.text
