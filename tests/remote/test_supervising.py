"""The thread that watches an executor reads its ring too, beside the I/O thread."""

import numpy as np
from support.udfs import PATIENCE

import dflowc as df


@df.pyflow(placement="process")
def fill(number):
    return np.full(100_000, number)


def test_a_request_for_memory_that_the_supervisor_reads_is_answered(monkeypatch):
    # It then looks for a frozen executor all the time, and so often gets to a record first.
    monkeypatch.setattr("dflowc._remote.child._QUIET_SECONDS", 0)
    with df.graph(lambda number: fill(number)).start() as run:
        assert all(run(number, timeout=PATIENCE)[-1] == number for number in range(1000))
