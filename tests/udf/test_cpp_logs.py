"""The C++ log macros."""

import logging
import re

import numpy as np
from support.commands import execute
from support.helpers import CPP, on_threads_and_executors
from support.udfs import eventually

import dflowc as df

Chatty = df.cpp_udf(CPP / "chatty.cpp", "Chatty")


def chatty(placement="thread", **attributes):
    return df.graph(lambda x: Chatty.options(placement=placement)(**attributes)(x))


def tally(lines, text):
    """How many were shown, and how many were said to be suppressed."""
    counts = (re.search(r"(\d+) more .*suppressed", line) for line in lines)
    return sum(line.startswith(text) for line in lines), sum(int(count[1]) for count in counts if count)


def lines_of(caplog, node, level):
    return [text for *source, text in caplog.record_tuples if source == [f"dflowc.{node}", level]]


@on_threads_and_executors
def test_every_level_arrives_and_every_line_is_shown_or_counted(caplog, where):
    caplog.set_level(logging.DEBUG, "dflowc")
    chatty(where, text="again", farewells=150).run(np.int64(1000))
    assert lines_of(caplog, "Chatty", logging.DEBUG) == ["debug"]
    assert lines_of(caplog, "Chatty", logging.INFO) == ["info"]
    shown, suppressed = tally(lines_of(caplog, "Chatty", logging.WARNING), "again")
    assert 100 <= shown < 1000 == shown + suppressed
    assert sum(tally(lines_of(caplog, "Chatty", logging.ERROR), "farewell")) == 150


def test_a_node_neither_uses_up_the_lines_of_another_nor_gets_its_count(caplog):
    with chatty(text="loud").start() as loud:
        loud(np.int64(1000))
        df.graph(lambda x: Chatty.options(name="other")(text="quiet")(x)).run(np.int64(3))
    assert lines_of(caplog, "other", logging.WARNING) == ["quiet"] * 3
    assert sum(tally(lines_of(caplog, "Chatty", logging.WARNING), "loud")) == 1000


def test_the_next_line_that_is_shown_has_the_count(caplog):
    with chatty(text="again").start() as run:
        run(np.int64(1000))
        eventually(lambda: run(np.int64(1)) and "more from this line were suppressed" in caplog.text)
        calls = run.stats()["nodes"]["Chatty"]["calls"]
    assert sum(tally(caplog.messages, "again")) == 1000 + calls - 1


@on_threads_and_executors
def test_a_long_line_says_that_it_was_cut_and_keeps_its_characters_whole(caplog, where):
    chatty(where, text="x" * 2048).run(np.int64(1))
    chatty(where, text="€" * 1000).run(np.int64(1))
    assert caplog.messages == ["x" * 2048, "€" * 682 + "... (954 more bytes were cut)"]


def test_dflow_exec_shows_or_counts_every_warning(tmp_path):
    chatty(text="again").save(tmp_path / "bundle")
    np.save(tmp_path / "in.npy", np.int64(1000))
    result = execute(tmp_path / "bundle/build/dflow-exec", tmp_path / "bundle", "-i", tmp_path / "in.npy")
    shown, suppressed = tally(result.stderr.splitlines(), "[Chatty] again")
    assert result.returncode == 0 and shown < 1000 == shown + suppressed
