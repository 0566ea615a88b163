"""What counts against memory_limit, and when it stops counting."""

import numpy as np
import pytest
from support.helpers import on_threads_and_executors, raises
from support.udfs import Gate, eventually, relay, same, through

import dflowc as df

MIB = 1 << 20
PAYLOADS = {
    "array": lambda: np.zeros(MIB, np.uint8),
    "array in a dict": lambda: {"rows": [np.zeros(MIB, np.uint8)]},
    "bytes in a tuple": lambda: (1, bytes(MIB)),
    "text in a list": lambda: ["x" * MIB],
    "bytearray": lambda: bytearray(MIB),
}
EACH_PAYLOAD = pytest.mark.parametrize("make", PAYLOADS.values(), ids=PAYLOADS)


def used(run):
    return run.stats()["debug"]["used_bytes"]


@EACH_PAYLOAD
def test_a_push_waits_and_a_submit_is_refused_while_the_run_is_full(make):
    gate = Gate()
    with through(lambda x: gate(0)).start(queue_depth=64, memory_limit=8 * MIB) as run:
        assert sum(run.try_push(make()) for _ in range(20)) in (4, 5)
        assert run.try_push({"small": 1})
        with raises("resource.memory", "memory_limit of 8,388,608"):
            for _ in range(5):
                run.submit(make())
        gate.open()
        eventually(lambda: used(run) == 0)


@EACH_PAYLOAD
@pytest.mark.parametrize("kind", ["source", "source alone", "generator", "generator alone"])
def test_a_sender_on_a_thread_is_held_back(make, kind):
    most = 0

    @df.pyflow
    def produce(*_):
        nonlocal most
        for _ in range(40):
            most = max(most, used(started[0]) if started else 0)
            yield make()

    then = same if "alone" in kind else relay
    graph = df.graph(lambda: then(produce())) if "source" in kind else df.graph(lambda x: then(produce(x)))
    started = []
    with graph.start(queue_depth=64, memory_limit=12 * MIB) as run:
        started.append(run)
        if "generator" in kind:
            run.push(None)
            run.close_input()
        eventually(lambda: used(run) >= 6 * MIB)
        assert len(list(run)) == 40
    assert most <= 12 * MIB


@EACH_PAYLOAD
def test_a_gather_past_the_limit_fails_alone(make):
    @df.pyflow
    def produce(count):
        for _ in range(count):
            yield make()

    with df.graph(lambda n: df.gather(produce(n))).start(memory_limit=8 * MIB) as run:
        with raises("resource.memory", "gather", "memory_limit of 8388608"):
            run(50)
        assert len(run(6)) == 6


SCRATCH = np.zeros(MIB, np.uint8)


@on_threads_and_executors
@pytest.mark.parametrize("give", [lambda a: a.copy(), same, lambda a: {"a": a.copy()}, lambda a: [a]])
def test_results_stop_counting_once_the_caller_has_them(where, give):
    def fill(number):
        SCRATCH[:] = number
        return give(SCRATCH)

    with through(fill, placement=where).start(memory_limit=4 * MIB) as run:
        results = [run(number) for number in range(30)]
        eventually(lambda: used(run) == 0)
    arrays = [each["a"] if isinstance(each, dict) else np.ravel(each) for each in results]
    assert [array[-1] for array in arrays] == list(range(30))


@on_threads_and_executors
@pytest.mark.parametrize("way", ["call", "alloc", "submit", "pull", "stream"])
def test_kept_errors_do_not_count(where, way):
    def check(frame):
        scratch = df.context().alloc(MIB, np.uint8)
        try:
            return {}[len(scratch)]
        except KeyError as error:
            raise ValueError(frame[:1]) from error

    errors = []
    with through(check, placement=where).start(memory_limit=16 * MIB) as run:
        send = {
            "call": run,
            "alloc": lambda _: run(run.alloc(MIB, np.uint8)),
            "submit": lambda x: run.submit(x).result(),
            "pull": lambda x: (run.push(x), run.pull()),
            "stream": lambda x: list(run.stream(x)),
        }[way]
        for _ in range(20):
            with raises("runtime.udf_failed") as caught:
                send(SCRATCH)
            errors.append(caught.value)


def test_an_error_frees_a_finished_generator_and_leaves_a_suspended_one_alone():
    def catching():
        try:
            raise KeyError
        except KeyError as error:
            yield error
        yield "still going"

    @df.pyflow
    def fail(_):
        yield len(scratch := df.context().alloc(MIB, np.uint8))
        raise ValueError(len(scratch)) from next(suspended)

    suspended = catching()
    with df.graph(lambda x: fail(x)).start() as run:
        with raises("runtime.udf_failed") as caught:
            run(None)
        eventually(lambda: used(run) == 0)
    assert isinstance(caught.value.__cause__, ValueError) and next(suspended) == "still going"


def refuse(row):
    raise ValueError(row)


@pytest.mark.parametrize("fail", [lambda row: row.shape, refuse])
def test_an_array_that_the_exception_itself_holds_does_not_count(fail):
    with through(lambda frame: {"frame": frame}, fail).start(memory_limit=4 * MIB) as run:
        errors = list(run.map([SCRATCH] * 10, return_exceptions=True))
    assert {error.code for error in errors} == {"runtime.udf_failed"}
