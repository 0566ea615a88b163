"""A class's calls for one transaction go to one replica, and that is not one which a hung call occupies."""

import pytest
from support.udfs import PATIENCE, Gate, apply, emit, relay, results

import dflowc as df

pytestmark = pytest.mark.any_placement


@df.pyflow(replicas=3)
class Worker:
    def __init__(self, gate):
        self._gate = gate

    def work(self, x):
        self._gate(x)
        return df.context().replica

    def look(self, _):
        return df.context().replica


def two_procs(x, gate):
    worker = Worker(gate)
    return df.gather(df.merge(worker.work(x), worker.look(x)))


def items(x, gate):
    return df.gather(Worker(gate).work(emit(apply(x, lambda x: [x, x]))))


def feeding_each_other(x, gate):
    worker = Worker(gate)
    first = worker.work(x)
    return df.gather(df.merge(first, worker.look(relay(first))))


every_shape = pytest.mark.parametrize("shape", [two_procs, items, feeding_each_other])


def check_the_others_are_served(run):
    lone = [run(number, stream_id=number, timeout=PATIENCE) for number in range(1, 7)]
    burst = results([run.submit(number, stream_id=number) for number in range(1, 31)])
    assert all(first == second for first, second in lone + burst)
    assert len({first for first, _ in lone}) == 2


@every_shape
@pytest.mark.parametrize("order", ["stream", "none"])
def test_nobody_waits_for_the_replica_of_a_hung_call(order, shape):
    gate = Gate("hang")
    with df.graph(lambda x: shape(x, gate)).start(order=order) as run:
        hung = run.submit("hang")
        gate.await_entry()
        check_the_others_are_served(run)
        gate.open()
        assert len(set(hung.result(PATIENCE))) == 1


@every_shape
@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_nor_for_that_of_a_cancelled_call_that_does_not_return(order, shape):
    gate = Gate("hang")
    with df.graph(lambda x: shape(x, gate)).start(order=order) as run:
        hung = run.submit("hang")
        gate.await_entry()
        hung.cancel()
        check_the_others_are_served(run)
        gate.open()


def test_an_object_is_granted_again_once_its_cancelled_calls_return():
    gate = Gate("hang")
    with df.graph(lambda x: feeding_each_other(x, gate)).start(order="none") as run:
        for _ in range(3):
            run.submit("hang")
        gate.await_entry(3)
        assert run.cancel(stream_id=0) == 3
        later = run.submit(1)
        gate.open()
        assert len(set(later.result(PATIENCE))) == 1
