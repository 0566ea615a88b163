"""Executors leave the signals that end a program to the driver, and the cause of a death is reported correctly."""

import multiprocessing
import os
import signal
import subprocess
import time

import pytest
from support.udfs import PROCESS, one_node

import dflowc as df

ENDING = (signal.SIGTERM, signal.SIGHUP, signal.SIGINT)


def test_an_executor_survives_these_signals_from_its_first_instruction(monkeypatch):
    class SignalledAtOnce(subprocess.Popen):
        def __init__(self, command, **options):
            super().__init__(command, **options)
            for number in ENDING if "dflowc._remote.local_executor" in " ".join(map(str, command)) else ():
                self.send_signal(number)

    monkeypatch.setattr(subprocess, "Popen", SignalledAtOnce)
    with one_node(lambda _: os.getpid(), **PROCESS).start() as run:
        pid = run(0)
        for number in ENDING:
            os.kill(pid, number)
        assert list(run.map(range(20))) == [pid] * 20


def test_what_a_udf_starts_or_forks_is_still_ended_by_these_signals():
    def end_children(_):
        program = subprocess.Popen(["sleep", "60"])
        program.terminate()
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        child.terminate()
        child.join()
        return program.wait(), child.exitcode

    with one_node(end_children, **PROCESS).start() as run:
        assert list(run.map(range(5))) == [(-signal.SIGTERM, -signal.SIGTERM)] * 5


def test_a_death_whose_status_was_discarded_is_not_called_a_clean_exit():
    with one_node(lambda _: os.abort(), **PROCESS).start() as run:
        earlier = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            with pytest.raises(df.DflowError, match=r"(?s)ignores SIGCHLD.*Aborted") as caught:
                run(0)
        finally:
            signal.signal(signal.SIGCHLD, earlier)
    assert caught.value.code == "runtime.executor_died"
