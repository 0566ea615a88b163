"""A graph's function runs once for each start, and none of its streams becomes a constant."""

import collections
import dataclasses
import functools
import pickle
import threading
import types
from pathlib import Path
from typing import Annotated

import numpy as np
import pytest
from support.commands import dflowc, output_of, run_script
from support.helpers import CPP, raises, write
from support.udfs import apply, relay

import dflowc as df


@df.pyflow
class Count:
    def __init__(self, history):
        self.history = history

    def __call__(self, x):
        self.history.append(x)
        return len(self.history)


def test_each_start_runs_the_function_once_and_gets_its_own_arguments():
    recordings = []

    @df.graph
    def graph(x):
        recordings.append(None)
        return Count([])(x)

    assert not recordings
    with graph.start() as first, graph.start() as second:
        assert [first("a"), first("b"), second("c")] == [1, 2, 1]
    assert graph.run("d") == 1 and len(recordings) == 3


@dataclasses.dataclass
class State:
    counts: np.ndarray
    table: np.ndarray
    function: object = abs


@df.pyflow(replicas=2, balance="stream")
class Tally:
    def __init__(self, history, state, lock=None):
        self.history, self.state = history, state

    def __call__(self, _):
        self.history["calls"].append(None)
        self.state.counts += 1
        return len(self.history["calls"]), int(self.state.counts[0]), id(self.state.table)


def tallies(graph):
    with graph.start() as run:
        return [run(0, stream_id=stream) for stream in (0, 1, 0, 1)]


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_each_replica_has_its_own_plain_arguments(placement):
    (table := np.zeros(3)).flags.writeable = False
    tally = Tally.options(placement=placement)
    found = tallies(df.graph(lambda x: tally({"calls": []}, state=State(np.zeros(1), table))(x)))
    assert [each[:2] for each in found] == [(1, 1), (1, 1), (2, 2), (2, 2)]
    assert placement != "thread" or {each[2] for each in found} == {id(table)}


def test_replicas_that_are_given_a_lock_share_their_arguments():
    history = {"calls": []}
    tallies(df.graph(lambda x: Tally(history, State(np.zeros(1), None), threading.Lock())(x)))
    assert len(history["calls"]) == 4


def test_run_records_a_graph_of_sources_once():
    recordings = []

    @df.pyflow
    def numbers():
        yield from (1, 2)

    graph = df.graph(lambda: recordings.append(None) or {"number": numbers()})
    assert len(graph.run()) == 2 and len(recordings) == 1


def test_the_command_line_records_a_graph_once(tmp_path):
    code = "import dflowc as df\n@df.graph\ndef g(x, *, n):\n    print('recorded')\n    return df.merge(x)\n"
    write(tmp_path / "p.py", code)
    write(tmp_path / "in.jsonl", "1\n")
    result = dflowc("run", "p.py", "-i", "in.jsonl", "--set", "n=1", cwd=tmp_path)
    assert result.returncode == 0 and (result.stdout + result.stderr).count("recorded") == 1


def test_a_udf_or_global_that_is_defined_again_takes_effect_even_after_a_look_at_the_graph():
    notebook = {"df": df}
    cell = "@df.pyflow\ndef step(x):\n    return x + {}\n"
    exec(cell.format(1) + "graph = df.graph(lambda x: step(x))", notebook)
    assert notebook["graph"].run(0) == 1
    notebook["graph"].describe()
    exec(cell.format(2), notebook)
    assert notebook["graph"].run(0) == 2


def test_a_native_function_is_traced_again_with_its_globals_as_they_are_now():
    table = np.float32([1, 2])

    @df.pyflow(native=True)
    def scale(x: Annotated[np.ndarray, df.Spec(np.float32, "2")]):
        return x * table

    graph = df.graph(lambda x: scale(x))
    assert graph.run(np.ones(2, np.float32)).tolist() == [1, 2]
    table[0] = 5
    assert graph.run(np.ones(2, np.float32)).tolist() == [5, 2]


def test_code_can_be_profiled_after_a_class_has_closed():
    """Tracing a native function sets a profile function, and may come right after another run has closed."""
    script = """
        import sys

        @df.pyflow
        class Same:
            def __call__(self, x):
                return x

        df.graph(lambda x: Same()(x)).run(1)
        sys.setprofile(lambda *event: None)
        print((lambda: "done")())
        """
    assert run_script(script).stdout == "done\n"


def test_the_runs_of_a_loaded_bundle_share_nothing(tmp_path):
    script = """
        import dataclasses
        LOG = []

        @dataclasses.dataclass
        class Counts:
            values: tuple

        class Helper:
            def note(self):
                LOG.append(None)

        @df.pyflow
        class Count:
            shared = []

            def __init__(self, history):
                self.history = history

            def __call__(self, x):
                Helper().note()
                self.shared.append(x), self.history.append(x)
                return Counts((len(LOG), len(self.shared), len(self.history)))

        df.graph(lambda x: Count([])(x)).save("bundle")
        """
    output_of(script, cwd=tmp_path)
    loaded = df.load(tmp_path / "bundle")
    with loaded.start() as first, loaded.start() as second:
        results = [first(0), first(0), second(0)]
    assert [each.values for each in results] == [(1, 1, 1), (2, 2, 2), (1, 1, 1)]
    assert df.load(tmp_path / "bundle").run(0) == results[0] == results[2]
    alone = df.load(tmp_path / "bundle", "Count")
    assert alone.bind(history=[]).run(0) == alone.bind(history=[]).run(0) == results[0]


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def in_an_array(x):
    array = np.empty(1, object)
    array.fill(x)
    return array


def in_a_class(x):
    return type("Holder", (), {"stream": x})


def in_a_global(x):
    return eval("lambda: [stream for _ in '.']", {"stream": x})


@pytest.mark.parametrize(
    "misuse",
    [
        lambda x: f"{x}.txt",
        lambda x: f"{x:>8}",
        lambda x: Path("out", f"{x!r}.txt"),
        lambda x: {repr(x): 1},
        lambda x: str([x]).encode(),
        lambda x: len(str(x)),
        lambda x: "%s" % x,  # noqa: UP031
        lambda x: pickle.dumps(x),
        lambda x: {1: "one"}.get(x),
        lambda x: {x},
        lambda x: x == relay(x),
        lambda x: types.SimpleNamespace(stream=x),
        lambda x: Slotted(x),
        lambda x: Slotted(x).__repr__,
        lambda x: functools.partial(max, default=x),
        lambda x: collections.deque([x]),
        lambda x: [[[[[[[[x]]]]]]]],
        lambda x: (each for each in [x]),
        lambda x: lambda value=x: value,
        lambda x: lambda *, value=x: value,
        in_an_array,
        in_a_class,
        in_a_global,
    ],
)
def test_a_stream_does_not_become_a_constant(misuse):
    for graph in (lambda x: apply(x, misuse(x)), lambda x: Count(misuse(x))(x)):
        with raises("misconfig.graph_shape", "stream", "test_recording.py:"):
            df.graph(graph).start()


def test_a_stream_is_found_in_a_udf_an_attribute_and_a_constant_that_is_filled_later():
    def filled_later(x):
        result = apply(x, constant := [])
        constant.append(x)
        return result

    def in_a_method(x):
        @df.pyflow
        class Local:
            def __call__(self, value):
                return x

        return Local()(x)

    scale = df.cpp_udf(CPP / "scale.cpp", "Scale")
    for graph in (
        filled_later,
        in_a_method,
        lambda x: df.pyflow(lambda value, other=x: other)(x),
        lambda x: scale(label=repr(x))(x),
    ):
        assert [issue.code for issue in df.graph(graph).validate().issues] == ["misconfig.graph_shape"]


def test_a_stream_may_be_shown_and_kept_beside_constants_with_cycles():
    kept, cycle = [], []
    cycle.append(cycle)

    @df.graph
    def graph(x):
        kept.append((x, repr(x)))
        return apply(x, functools.partial(lambda constant, value: value, cycle))

    assert graph.run(3) == 3 and kept[0][1] == "<df.Stream from x>"
