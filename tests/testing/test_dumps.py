"""What `dump=` records, and that each kind of node replays from it."""

import dataclasses
import datetime
import json
import logging
import os
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import numpy as np
import pytest
from support.arrays import ARRAYS
from support.commands import run_script
from support.helpers import CPP, flip_a_bit, raises
from support.udfs import count_up, emit, fail_on_bad, pair, relay, same, through, zipped

import dflowc as df
from dflowc._testing.dumps import find_dump
from dflowc._testing.replaying import Replay, recorded_calls


def recorded(folder, node):
    dump = find_dump(folder, node)
    [stream] = recorded_calls(dump, node)[0].outputs
    return dump, [message for message in dump.read([stream])[stream] if message.has_value]


def verdicts(folder, node, *ids):
    dump = find_dump(folder, node)
    replay = Replay(dump, dump.graph(), recorded_calls(dump, node), 0, 0)
    return list(replay.verdicts(lambda trans_id: not ids or trans_id in ids))


def outcomes(folder, node, *ids):
    return [verdict.outcome for verdict in verdicts(folder, node, *ids)]


def record(graph, folder, values):
    with graph.start(dump=folder) as run:
        return list(run.map(values, return_exceptions=True))


@pytest.mark.any_placement
def test_every_value_comes_back_equal_and_of_its_type(tmp_path):
    @dataclasses.dataclass
    class Box:
        corner: tuple

    arrays = [*ARRAYS.values(), np.array(["2020"], ">M8[Y]"), np.arange(10**5)]
    others = [b"", b"\0\n", None, "größe", 2**80, np.float16(2), np.bool_(True), np.str_("a"), np.longlong(3)]
    others += [np.timedelta64(3, "s"), np.datetime64("2020"), Box((1, 2)), [Box(()), {1}], datetime.date.min]
    record(through(same), tmp_path, [*arrays, *others])
    dump, messages = recorded(tmp_path, "same")
    for sent, message in zip([*arrays, *others], messages, strict=True):
        value = dump.value(message)
        assert type(value) is type(sent)
        if isinstance(sent, np.ndarray):
            assert (value.dtype, value.dtype.char, value.shape) == (sent.dtype, sent.dtype.char, sent.shape)
            assert value.tolist() == sent.tolist()
        else:
            assert value == sent
    assert not dump.is_cut_short
    assert [each for each in verdicts(tmp_path, "same") if each.outcome != "equal"] == []


@pytest.mark.heavy
def test_torch_tensors_come_back(tmp_path):
    # It gives NumPy a bfloat16, which torch cannot convert to.
    import onnx  # noqa: F401
    import torch

    tensors = [
        torch.arange(6).reshape(2, 3).T,
        torch.ones(2, dtype=torch.bfloat16),
        torch.ones(1, requires_grad=True),
    ]
    assert through(same).run(torch.ones(2).to(torch.float8_e5m2)).dtype == torch.float8_e5m2
    record(through(same), tmp_path, tensors)
    dump, messages = recorded(tmp_path, "same")
    for sent, value in zip(tensors, map(dump.value, messages), strict=True):
        assert value.dtype == sent.dtype and torch.equal(value, sent)
    assert outcomes(tmp_path, "same") == ["equal"] * 3


@pytest.mark.any_placement
def test_a_replayed_node_sees_the_recorded_metadata(tmp_path):
    def look(x):
        context = df.context()
        fields = ("trans_id", "user_data", "attributes", "start_time", "end_time", "flags", "stream_id")
        return [getattr(context, name) for name in fields]

    with through(look).start(dump=tmp_path) as run:
        run(0, trans_id=2**64 - 1, user_data=b"\0u", attributes={"ö": "\n"}, flags=df.Flag.SEG, stream_id=-4)
        run(0, trans_id=7)
        run(1, trans_id=7)
    assert outcomes(tmp_path, "look") == ["equal"] * 3


def test_what_cannot_be_pickled_is_reported_once_and_the_rest_is_kept(tmp_path, caplog):
    def lock(x):
        return threading.Lock() if x else x

    def kind(x):
        return type(x).__name__

    record(through(lock, kind), tmp_path, [1, 1, 0])
    assert caplog.text.count("build.pickle: the dump lacks values from lock") == 1
    assert outcomes(tmp_path, "lock") == ["not compared", "not compared", "equal"]
    first, _, last = verdicts(tmp_path, "kind")
    assert "was not recorded" in str(first.error) and last.outcome == "equal"


def test_an_object_that_stays_in_its_group_is_recorded_as_such(tmp_path, caplog):
    def lock(x):
        return threading.Lock()

    record(through(lock, bool, placement="process", group="both"), tmp_path, [1, 2])
    assert caplog.text.count("stayed in the executor") == 1
    assert [each.error.code for each in verdicts(tmp_path, "bool")] == ["build.pickle"] * 2


def test_a_graph_that_cannot_be_pickled_still_dumps_its_data(tmp_path, caplog):
    lock = threading.Lock()

    def guarded(x):
        with lock:
            return x

    assert record(through(guarded), tmp_path, [5]) == [5]
    dump, [message] = recorded(tmp_path, "guarded")
    assert dump.value(message) == 5 and "the dump has no code" in caplog.text
    with raises("build.load", "--code", "cannot be pickled"):
        dump.graph()


@df.pyflow
def odd(x):
    return x if x % 2 else df.SKIP


@df.pyflow
def describe(whole, item, maybe: int | None, suffix):
    return f"{whole} {item} {maybe} {df.context().data_label}{suffix}"


@df.pyflow(batch=df.Batch(4, timeout=0.001))
def shout(texts: list[str]):
    return [text.upper() for text in texts]


@pytest.mark.any_placement
def test_joins_generators_batches_and_gathers_replay(tmp_path):
    @df.graph
    def pipeline(n):
        items = count_up(n)
        odds = odd(items)
        return df.gather(shout(describe(n, items, odds, suffix="!"))), df.gather(pair(odds, n)), df.merge(n)

    record(pipeline, tmp_path, [4, 0, 1, 40])
    for node in ("count_up", "odd", "describe", "shout", "pair", "gather"):
        assert outcomes(tmp_path, node) == ["equal"] * 4, node
    with raises("misconfig.graph_shape", "merge cannot be replayed"):
        verdicts(tmp_path, "merge")


@df.pyflow
class Account:
    def __init__(self, balance):
        self.balance = balance

    def pay(self, amount):
        self.balance += amount
        return self.balance

    def double(self, _):
        self.balance *= 2
        return self.balance


@pytest.mark.any_placement
def test_an_object_goes_through_the_same_states_however_its_procs_took_turns(tmp_path):
    @df.graph
    def bank(amount):
        account = Account(10)
        return account.double(relay(account.pay(amount)))

    record(bank, tmp_path, range(50))
    assert outcomes(tmp_path, "Account") == ["equal"] * 100
    assert outcomes(tmp_path, "Account", 30) == ["equal"] * 2


@pytest.mark.any_placement
def test_cpp_and_native_nodes_replay(tmp_path):
    vector = Annotated[np.ndarray, df.Spec(np.float32, "n")]

    @df.pyflow(native=True)
    def shift(x: vector):
        return x + 1

    scale = df.cpp_udf(CPP / "scale.cpp", "Scale")
    record(df.graph(lambda x: scale(factor=3.0)(shift(shift(x)))), tmp_path, np.ones((2, 5), np.float32))
    for node in ("shift", "shift_2", "Scale"):
        assert outcomes(tmp_path, node) == ["equal"] * 2


@pytest.mark.any_placement
def test_windows_queue_functions_and_joins_across_sources_replay(tmp_path):
    @df.graph
    def streams():
        first, second = emit(np.arange(7)), emit(np.arange(5) * 10)
        return df.count_batch(first, 3), zipped(first, second), pair(first, second)

    with streams.start(dump=tmp_path) as run:
        list(run)
    assert outcomes(tmp_path, "count_batch") == ["equal"] * 3
    assert outcomes(tmp_path, "zipped") == ["equal"] * 5
    assert outcomes(tmp_path, "zipped", 2) == ["equal"]
    assert outcomes(tmp_path, "pair") == ["equal"] * 5 + ["not called"] * 2
    with raises("misconfig.graph_shape", "it is a source"):
        verdicts(tmp_path, "emit")


def test_a_window_is_flushed_where_its_timeout_did_it(tmp_path):
    with df.graph(lambda x: df.count_batch(x, 3, timeout=0.001)).start(dump=tmp_path) as run:
        for number in range(3):
            run.push(np.array(number))
            run.pull()
    assert outcomes(tmp_path, "count_batch") == ["equal"] * 3


def test_a_window_that_a_stopped_run_never_gave_is_no_difference(tmp_path):
    run = df.graph(lambda x: (df.count_batch(x, 2), x)).start(dump=tmp_path)
    for number in range(3):
        run.push(np.array(number))
    for _ in range(4):
        run.pull()
    run.close()
    assert outcomes(tmp_path, "count_batch") == ["equal", "not compared"]


@pytest.mark.any_placement
def test_a_failure_is_shown_again_at_its_own_node(tmp_path):
    @df.graph
    def pipeline(words):
        return df.gather(relay(df.pyflow(fail_on_bad)(emit(words))))

    record(pipeline, tmp_path, [["a"], ["b", "bad", "c"], ["bad"]])
    _, second, third = verdicts(tmp_path, "fail_on_bad")
    assert (second.text, second.error.trans_id) == ("as in the recorded run", 2)
    assert "a bad item" in str(third.error)
    assert outcomes(tmp_path, "relay") == ["equal", "not compared", "not called"]
    assert outcomes(tmp_path, "gather") == ["equal", "not called", "not called"]


def test_the_input_that_killed_an_executor_is_in_the_dump(tmp_path):
    def crash(x):
        return os.abort() if x == "bad" else x

    with raises("runtime.executor_died"), through(crash, placement="process").start(dump=tmp_path) as run:
        run("good")
        run("bad")
    dump = find_dump(tmp_path, "crash")
    assert [dump.value(message) for message in dump.read([0])[0]] == ["good", "bad"]
    assert outcomes(tmp_path, "crash", 1) == ["equal"]


def test_a_queue_function_that_fails_is_shown(tmp_path):
    @df.pyflow
    def reader(words: df.Queue):
        yield from map(fail_on_bad, words)

    graph = df.graph(lambda: reader(emit(["a", "bad", *"c" * 100])))
    with raises("runtime.node_failed"), graph.start(dump=tmp_path) as run:
        run.wait()
    assert "a bad item" in str(verdicts(tmp_path, "reader")[-1].error)


def test_a_cpp_proc_gets_a_gathered_list_as_tensors(tmp_path):
    streams = df.cpp_udf(CPP / "streams.cpp", "Streams", outputs={"sizes": 1})
    record(df.graph(lambda n: streams().sizes(df.gather(count_up(n)))), tmp_path, np.array([3, 0]))
    assert outcomes(tmp_path, "Streams") == ["equal"] * 2


def test_runs_that_share_a_folder_lose_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("DFLOWC_DUMP", str(tmp_path))
    (tmp_path / "run-0001").write_text("the user's")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(through(same).run, range(3)))
    through(str).run(0)
    runs = [recorded(tmp_path / f"run-000{number}", "same") for number in (2, 3, 4)]
    assert sorted(dump.value(message) for dump, [message] in runs) == [0, 1, 2]
    assert find_dump(tmp_path, "same").directory.name == "run-0004"
    assert (tmp_path / "run-0001").read_text() == "the user's"
    with raises("misconfig.option", "no node 'other'", "str, same"):
        find_dump(tmp_path, "other")


def test_a_folder_that_cannot_be_made_is_logged(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert record(through(same), tmp_path / "file" / "dump", [1]) == [1]
    [entry] = caplog.records
    assert entry.levelno == logging.ERROR and "io.file_not_found: cannot write a dump" in entry.message


def test_a_dump_that_runs_out_of_room_ends_and_the_run_goes_on(tmp_path):
    result = run_script(f"""
        import resource
        from support.udfs import same, through
        with through(same).start(dump={str(tmp_path)!r}) as run:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
            print(sum(each.size for each in run.map(np.zeros(10**4) for _ in range(2000))))
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        through(same).start(dump={str(tmp_path)!r}).close()
    """)
    assert (result.returncode, result.stdout) == (0, "20000000\n")
    assert "goes on without a dump" in result.stderr and len(list(tmp_path.iterdir())) == 1
    assert result.stderr.count("cannot write the dump") == 1 and "Traceback" not in result.stderr
    assert recorded(tmp_path, "same")[0].is_cut_short
    assert set(outcomes(tmp_path, "same")) <= {"equal", "not compared"}


def test_damage_is_found_and_a_cut_keeps_what_came_before(tmp_path):
    record(through(same), tmp_path, [np.arange(3), "text", b"raw"])
    run, chance = tmp_path / "run-0001", random.Random(0)
    whole = (run / "messages.bin").read_bytes()
    counts = []
    for size in range(len(whole)):
        (run / "messages.bin").write_bytes(whole[:size])
        dump, messages = recorded(run, "same")
        assert dump.is_cut_short
        counts.append(len([*map(dump.value, messages)]))
    assert counts == sorted(counts) and counts[-1] == 3
    (run / "messages.bin").write_bytes(whole)
    for name in ("messages.bin", "dump.json", "code/graph.json", "code/apply/config.json"):
        good = (run / name).read_bytes()
        for place in chance.sample(range(len(good)), 150):
            (run / name).write_bytes(flip_a_bit(good, place, chance))
            with pytest.raises(df.DflowError, match=r"io\.parse|misconfig\.version"):
                recorded(run, "same")[0].graph()
        (run / name).write_bytes(good)
    shutil.rmtree(run / "code")
    index = json.loads((run / "dump.json").read_text())
    (run / "dump.json").write_text(json.dumps(index | {"format_version": 4}))
    with raises("misconfig.version"):
        find_dump(tmp_path, "same")
