"""Plain data never changes under its reader."""

import collections
import dataclasses
import enum
import functools
import threading

import numpy as np
import pytest
from support.arrays import Exported, address
from support.helpers import raises
from support.nested_values import (
    Box,
    Point,
    describe,
    describe_and_scribble,
    objects,
    parts_of,
    random_value,
    scribble,
)
from support.udfs import Gate, Journal, apply, count_up, relay, same, then, through

import dflowc as df
from dflowc import flow_func as ff

pytestmark = pytest.mark.any_placement


@df.pyflow
def scribble_behind(seed):
    value = random_value(seed)
    yield value
    scribble(value)
    yield random_value(seed)


@df.pyflow
def describe_from_queue(values: df.Queue):
    for value in values:
        yield describe_and_scribble(value)


@df.pyflow(batch=df.Batch(4))
def describe_each(values: list):
    return [describe_and_scribble(value) for value in values]


SEEDS = range(120)


@pytest.mark.parametrize("options", [{}, {"placement": "process", "group": "one"}], ids=["apart", "grouped"])
def test_random_values_arrive_as_sent_whatever_their_sender_and_other_readers_do(options):
    @df.graph
    def readers(x):
        x = relay.options(**options)(x)
        first = apply.options(**options)(x, describe_and_scribble)
        last = then.options(**options)(x, first, describe_and_scribble)
        alone = apply.options(**options)(relay.options(**options)(x), describe_and_scribble)
        return first, last, alone, x, relay(x)

    with readers.start() as run:
        futures = []
        for seed in SEEDS:
            futures.append(run.submit(value := random_value(seed)))
            assert describe_and_scribble(value) == describe(random_value(seed))
        for seed, future in zip(SEEDS, futures, strict=True):
            *descriptions, one, other = future.result()
            assert all(
                part.flags.writeable for part in parts_of((one, other)) if isinstance(part, np.ndarray)
            )
            descriptions += describe_and_scribble(one), describe_and_scribble(other)
            assert descriptions == [describe(random_value(seed))] * 5, seed


def test_random_values_that_are_yielded_reach_gathers_batches_and_queues_as_sent():
    @df.graph
    def readers(seed):
        values = scribble_behind(seed)
        gathered = apply(df.gather(values), lambda both: list(map(describe_and_scribble, both)))
        return gathered, describe_each(values)

    with readers.start() as run:
        for seed, found in zip(SEEDS, run.map(SEEDS), strict=True):
            assert found == ([describe(random_value(seed))] * 2,) * 2, seed
    with df.graph(lambda seed: describe_from_queue(scribble_behind(seed))).start() as run:
        for seed in SEEDS[:30]:
            run.push(seed)
            assert [run.pull().value for _ in range(2)] == [describe(random_value(seed))] * 2, seed


def test_two_readers_of_a_gather_in_its_items_executor_both_get_them():
    in_group = {"placement": "process", "group": "one"}

    @df.graph
    def readers(n):
        rows = df.gather(apply.options(**in_group)(count_up(n), lambda n: {"n": n}))
        first = apply.options(**in_group)(rows, lambda rows: [row.pop("n") for row in rows])
        return first, then.options(**in_group)(rows, first, list)

    assert readers.run(2) == ([0, 1], [{"n": 0}, {"n": 1}])


@pytest.mark.parametrize("kind", ["masked", "structured"])
def test_containers_inside_any_array_of_objects_are_copied(kind):
    lists = objects([0], [1])
    sent = np.ma.array(lists, mask=[0, 1]) if kind == "masked" else np.rec.fromarrays([[7, 8], lists])

    def inner(array):
        return array.data if kind == "masked" else array["f1"]

    def change(array):
        inner(array)[0].append(9)
        return inner(array).tolist()

    changed, kept = df.graph(lambda x: (apply(x, change), x)).run(sent)
    assert changed == [[0, 9], [1]]
    assert inner(kept).tolist() == inner(sent).tolist() == [[0], [1]]
    assert type(kept) is type(sent) and kept.tolist() == sent.tolist()


def test_a_class_with_slots_comes_back_from_an_executor():
    @dataclasses.dataclass(slots=True)
    class Row:
        n: int
        tags: list

    assert through(lambda n: Row(n, ["a"]), placement="process").run(1) == Row(1, ["a"])


def test_a_kept_part_of_a_fresh_result_is_copied():
    buffer, history = np.zeros(2), []

    def step(n):
        buffer[:] = n
        history.append(n)
        return {"n": n, "nested": [(buffer[:1], history)]}

    with through(step, same).start() as run:
        results = [each["nested"][0] for each in list(run.map(range(4)))]
    assert [(array[0], seen) for array, seen in results] == [(n, list(range(n + 1))) for n in range(4)]


def test_a_low_level_proc_sends_a_snapshot_and_reads_a_copy():
    class Twice:
        @ff.proc_wrapper(outputs=1)
        def proc(self, context, messages):
            value = messages[0].get_value()
            value["seen"].append(1)
            context.set_output(0, value)
            value["seen"].append(2)
            context.set_output(0, messages[0])
            return 0

    with df.graph(lambda x: df.pyflow(Twice)().proc(x)).start() as run:
        run.push({"seen": []})
        assert [run.pull().value for _ in range(2)] == [{"seen": [1]}, {"seen": []}]


def test_a_member_that_is_tried_again_is_as_it_was_sent():
    @df.pyflow(batch=df.Batch(2, 60))
    def consume(rows: list):
        return [1 / row.pop() for row in rows]

    with df.graph(lambda x: consume(x)).start() as run:
        good, bad = run.map([[2], [0]], return_exceptions=True)
    assert good == 0.5 and "ZeroDivisionError" in str(bad)


def draw(row):
    row["image"] += 1
    return row


def test_only_a_sole_reader_may_write_to_the_arrays_inside():
    row = {"image": np.zeros(2000)}
    assert through(draw, draw).run(row)["image"][0] == 2 and row["image"][0] == 0
    # The second reader is the only one left by the time that it is called.
    with raises("runtime.udf_failed", "read-only"):
        df.graph(lambda x: then(x, apply(x, len), draw)).run(row)


@pytest.mark.shares_memory
def test_arrays_inside_are_copied_neither_along_a_chain_nor_for_each_reader():
    def fresh(_):
        image = np.zeros(5000)
        return Box([image], address(image))

    result = through(fresh, same, lambda box: {"box": box}).run(None)["box"]
    assert address(result.first[0]) == result.second

    @df.graph
    def both(x):
        box = apply(x, fresh)
        return [apply(box, lambda box: address(box.first[0]) == box.second) for _ in range(2)]

    assert list(both.run(None)) == [True, True]


@pytest.mark.shares_memory
def test_nesting_has_no_limit():
    deep = functools.reduce(lambda inner, _: [{"inner": inner}], range(100_000), None)
    for result in df.graph(lambda x: (relay(x), x)).run(deep):
        depth, original = 0, deep
        while result is not None:
            assert result is not original
            depth, result, original = depth + 1, result[0]["inner"], original[0]["inner"]
        assert depth == 100_000


def test_a_key_stays_the_same_object_as_a_value_elsewhere():
    @dataclasses.dataclass(eq=False)
    class Vertex:
        tags: list

    start = Vertex([])
    found = through(same).run({"start": start, "cost": {start: 1, (start, 2): 3}, "seen": {start}})
    vertex = found["start"]
    assert vertex is not start and vertex.tags is not start.tags
    assert (found["cost"], found["seen"]) == ({vertex: 1, (vertex, 2): 3}, {vertex})


@pytest.mark.shares_memory
def test_a_subclass_is_copied_without_running_its_methods():
    class Attributes(dict):
        def __init__(self, required):
            super().__init__(required)
            self.__dict__ = self

        def __setitem__(self, key, value):
            raise TypeError

    ordered = collections.OrderedDict(a=1, b=2)
    ordered.move_to_end("a")
    sent = Attributes({"rows": [ordered]})
    found = through(same).run(sent)
    assert type(found) is Attributes and found.rows is found["rows"] is not sent.rows
    assert list(found.rows[0]) == ["b", "a"]


@pytest.mark.shares_memory
def test_other_objects_inside_go_by_reference():
    class Corner(Point, enum.Enum):
        ORIGIN = [0], [0]

    @dataclasses.dataclass
    class Owner:
        def __del__(self):
            pass

    others = [threading.Lock(), Corner.ORIGIN, Owner(), Box, collections.deque()]
    found = through(same).run(Box(others, None)).first
    assert found is not others and list(map(id, found)) == list(map(id, others))


@pytest.mark.shares_memory
def test_a_dlpack_object_that_cannot_copy_itself_arrives_as_an_array():
    class Stubborn(Exported):
        def __deepcopy__(self, memo):
            return self

    gate, sent = Gate(), Stubborn(np.zeros(2))
    with through(gate).start() as run:
        future = run.submit(sent)
        sent.array[:] = 1
        gate.open()
        assert np.from_dlpack(future.result()).tolist() == [0, 0]


class Counted:
    """Notes each time that it is pickled or unpickled."""

    def __init__(self, journal):
        self.journal = journal

    def __getstate__(self):
        self.journal.append("pickled")
        return vars(self)

    def __setstate__(self, state):
        vars(self).update(state)
        self.journal.append("unpickled")


@pytest.mark.parametrize("batch", [None, df.Batch(3)])
@pytest.mark.parametrize("where", ["thread", "process"])
def test_a_value_that_a_join_reuses_is_copied_once_for_each_transaction(where, batch):
    def note(item, table):
        table["seen"].append(item)
        return len(table["seen"])

    def note_each(items: list, tables: list):
        return list(map(note, items, tables))

    journal = Journal()
    join = df.pyflow(note_each if batch else note, placement=where, batch=batch)

    @df.graph
    def joined(n):
        table = apply.options(placement="thread")(n, lambda _: {"seen": [], "probe": Counted(journal)})
        counts = join(count_up(n), table)
        return counts, then.options(placement="thread")(table, df.gather(counts), lambda table: table["seen"])

    with joined.start() as run:
        assert [run(20), run(20)] == [(list(range(1, 21)), [])] * 2
    assert journal == (["pickled", "unpickled"] * 2 if where == "process" else [])


def test_a_reused_buffer_in_a_tuple_is_as_safe_as_by_itself():
    def frames(count):
        buffer = np.zeros(4)
        for index in range(count):
            buffer[:] = index
            yield index, buffer

    found = df.graph(lambda n: df.gather(df.pyflow(frames)(n))).run(20)
    assert [(index, frame[0]) for index, frame in found] == [(index, index) for index in range(20)]


@pytest.mark.ray
@pytest.mark.parametrize("make", [np.asarray, lambda array: {"rows": array}])
def test_a_value_that_a_join_reuses_goes_to_another_host_once(make, monkeypatch):
    import ray

    @df.pyflow(placement="ray")
    def look_up(item, table):
        return table if item == 9 else int((table["rows"] if isinstance(table, dict) else table)[item])

    stored, put = [], ray.put
    with df.graph(lambda n, table: look_up(count_up.options(placement="thread")(n), table)).start() as run:
        monkeypatch.setattr(ray, "put", lambda value, **options: stored.append(1) or put(value, **options))
        for start in range(2):
            *found, table = run(10, make(np.arange(start, 200_000)))
            assert found == list(range(start, start + 9))
            assert (table["rows"] if isinstance(table, dict) else table)[0] == start
        assert len(stored) == 2
