"""What arrives, and who may write to it."""

import gc
import time
import weakref

import numpy as np
import pytest
from support.arrays import ARRAYS, address
from support.helpers import raises
from support.udfs import PROCESS, Gate, Journal, apply, eventually, one_node, relay, same, through

import dflowc as df

pytestmark = pytest.mark.any_placement


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_arrives_equal_whether_pushed_or_returned(array):
    seen = []

    def look(x):
        seen.append(x)
        return x

    results = [through(look).run(array), through(lambda _: array, look).run(None)]
    assert all(arrived.dtype.char == array.dtype.char for arrived in (*seen, results[0]))
    for arrived in (*seen, *results):
        assert type(arrived) is type(array)
        assert (arrived.dtype, arrived.shape) == (array.dtype, array.shape)
        assert arrived.tolist() == array.tolist()
        assert arrived.flags.c_contiguous and arrived.flags.aligned
    assert all(result.flags.writeable and not np.shares_memory(result, array) for result in results)


@pytest.mark.parametrize(
    "value",
    [b"", b"\0raw", bytearray(b"x"), None, "text", 1.5, True, (1, 2), np.float16(2), np.bool_(True), np.str_("a"),
     np.datetime64("2020"), np.timedelta64(3, "s"), np.complex64(1j), np.uint64(2**63)],
    ids=repr,
)  # fmt: skip
def test_a_value_arrives_as_the_type_that_was_sent(value):
    result = through(same, same).run(value)
    assert type(result) is type(value) and result == value


@pytest.mark.shares_memory
def test_an_object_goes_by_reference_and_is_let_go():
    class Thing:
        pass

    with through(same, same).start() as run:
        thing = Thing()
        assert run(thing) is thing
        gone = weakref.ref(thing)
        del thing
        eventually(lambda: gone() is None)


@pytest.mark.parametrize("make", [np.zeros, np.ma.zeros])
def test_the_caller_may_overwrite_what_it_pushed(make):
    gate, array = Gate(), make(3)
    with through(gate).start() as run:
        for value in range(5):
            array[:] = value
            run.push(array)
        gate.open()
        assert [run.pull().value[0] for _ in range(5)] == list(range(5))


@pytest.mark.parametrize(
    "expose",
    [
        same,
        lambda scratch: scratch[:2],
        lambda scratch: np.frombuffer(memoryview(scratch)),
        lambda s: s.view()[:],
    ],
)
def test_a_udf_may_return_the_same_scratch_array_each_call(expose):
    scratch = np.zeros(4)

    def fill(value):
        scratch[:] = value
        return expose(scratch)

    with through(fill, same).start() as run:
        assert [result[0] for result in list(run.map(range(100)))] == list(range(100))


@pytest.mark.shares_memory
def test_an_array_that_is_kept_in_a_returned_tuple_or_weakly_is_copied():
    pair, weak = (np.zeros(1), np.zeros(1)), []

    def weakly(_):
        array = np.zeros(1)
        weak.append(weakref.ref(array))
        return array

    graph = df.graph(lambda x: (*apply.options(outputs=2)(x, lambda _: pair), apply(x, weakly)))
    first, _, third = graph.run(None)
    assert not np.shares_memory(first, pair[0])
    assert weak[0]() is None and third.tolist() == [0]


@pytest.mark.shares_memory
def test_fresh_arrays_and_views_of_inputs_are_not_copied():
    addresses = []

    def make(_):
        array = np.arange(1000)
        addresses.append(address(array))
        return array.reshape(10, 100)

    def in_the_pool(_):
        array = df.context().alloc((10, 100), np.int64)
        addresses.append(address(array))
        return array

    for source in (make, in_the_pool):
        result = through(source, same, lambda x: x[1:]).run(None)
        assert address(result) == addresses[-1] + 800 and result.flags.writeable


@pytest.mark.shares_memory
def test_an_allocated_array_is_sent_without_a_copy_and_is_then_read_only():
    with through(address).start() as run:
        array = run.alloc((2, 3), np.float32)
        assert address(array) % 64 == 0
        array[:] = 1
        view = array[1:]
        assert run(array) == run(array) == address(array)
        assert run(view) != address(view)
        with pytest.raises(ValueError, match="read-only"):
            array[0] = 2
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True
        for shape, dtype in [(-1, np.uint8), (3, object), ("3", np.uint8), ((1,) * 33, np.uint8)]:
            with raises("misconfig.type"):
                run.alloc(shape, dtype)


def test_an_input_is_read_only_and_the_hint_says_to_copy():
    sibling = Journal()

    def increment(x):
        x += 1

    graph = df.graph(lambda x: (apply(x, increment), apply(x, sibling.append)))
    with raises("runtime.udf_failed", "x.copy()", "x += 1"):
        graph.run(np.zeros(3))
    assert [each.tolist() for each in sibling] == [[0, 0, 0]]


def test_a_branch_may_change_an_array_that_cannot_be_read_only():
    def increment(x):
        x += 1
        return x

    graph = df.graph(lambda x: (apply(x, increment), apply(x, increment), x))
    assert [each.tolist() for each in graph.run(np.ma.zeros(1))] == [[1], [1], [0]]


@pytest.mark.shares_memory
def test_each_result_is_the_caller_s_own():
    kept = []

    def keep(x):
        kept.append(x)
        return x

    results = df.graph(lambda x: (x, relay(x), apply(x, keep))).run(np.zeros(2))
    for number, result in enumerate(results, 1):
        result += number
    assert [each.tolist() for each in (*kept, *results)] == [[0, 0], [1, 1], [2, 2], [3, 3]]


@pytest.mark.shares_memory
def test_kept_inputs_and_results_stall_nothing_and_outlive_the_run():
    kept = []

    def keep(x):
        kept.append(x)
        return x * 2

    with through(keep, same).start(queue_depth=4) as run:
        results = [run(np.full(1000, value)) for value in range(400)]
    del run
    gc.collect()
    for value in range(400):
        assert (kept[value] == value).all() and (results[value] == 2 * value).all()


def test_every_buffer_goes_back_to_the_pool():
    def awkward(x):
        if x[0] % 3 == 0:
            raise ValueError
        return x.astype(">f4")

    with through(same, awkward, same).start() as run:
        assert len(list(run.map([np.full(9, value) for value in range(90)], return_exceptions=True))) == 90
        run(np.ones(1), attributes={"a": "b"})
        eventually(lambda: gc.collect() >= 0 and run.stats()["debug"]["live_buffers"] == 0)
        # A worker gives back the headers that it has at hand when it goes idle.
        eventually(lambda: run.stats()["debug"]["live_messages"] == 0)


def test_a_message_over_the_memory_limit_fails_alone():
    with through(lambda x: np.broadcast_to(np.uint8(0), len(x) * 1000)).start(memory_limit=1 << 20) as run:
        with raises("resource.memory", "memory_limit of 1,048,576"):
            run(np.zeros(2 << 20, np.uint8))
        with raises("resource.memory", "2,000,000 bytes") as caught:
            run(np.zeros(2000, np.uint8))
        assert caught.value.node == "lambda"
        assert len(run(np.zeros(2, np.uint8))) == 2000


@pytest.mark.heavy
def test_a_torch_tensor_arrives_as_one_and_no_branch_sees_another_s_change(torch):
    tensor = torch.zeros(2, dtype=torch.bfloat16)
    graph = df.graph(lambda x: (apply(x, lambda x: x.add_(1)), apply(x, lambda x: x.add_(2)), x))
    results = graph.run(tensor)
    assert all(type(each) is torch.Tensor and each.dtype == torch.bfloat16 for each in results)
    assert [each.tolist() for each in (tensor, *results)] == [[0, 0], [1, 1], [2, 2], [0, 0]]


@pytest.mark.parametrize("wrap", [list, iter])
def test_map_and_push_wait_for_memory_that_earlier_transactions_will_free(wrap):
    blocks = [np.zeros(1 << 20, np.uint8)] * 30
    with through(lambda x: time.sleep(0.001) or len(x)).start(queue_depth=64, memory_limit=6 << 20) as run:
        assert list(run.map(wrap(blocks))) == [1 << 20] * 30
        for block in blocks:
            run.push(block)
    assert run.stats()["finished"] == 60


def test_an_element_of_a_structured_array_is_copied():
    gate, array = Gate(), np.zeros(1, [("a", "i4")])
    with through(gate).start() as run:
        future = run.submit(array[0])
        array["a"] = 7
        gate.open()
        assert future.result()["a"] == 0


def test_small_huge_and_changing_sizes_arrive_in_order_and_their_memory_is_given_back():
    sizes = [1000, 200_000_000, 1000, *np.random.default_rng(0).integers(1, 1 << 20, 100)]
    with through(same).start(queue_depth=2) as run:
        arrays = (np.full(size, number, np.uint8) for number, size in enumerate(sizes))
        arrived = [(len(each), each.min(), each.max()) for each in run.map(arrays)]
        assert arrived == [(size, number, number) for number, size in enumerate(sizes)]
        eventually(lambda: run.stats()["debug"]["used_bytes"] == 0)
        eventually(lambda: run.stats()["debug"]["cached_bytes"] <= 16 << 20)


@pytest.mark.parametrize(("count", "size", "depth", "options"), [(100, 9000, 1, {}), (400, 2000, 4, PROCESS)])
def test_a_node_may_keep_far_more_inputs_than_its_queue_holds(count, size, depth, options):
    @df.pyflow(**options)
    class Keep:
        def __init__(self):
            self.kept = []

        def __call__(self, x):
            self.kept.append(x)
            assert all((each == number).all() for number, each in list(enumerate(self.kept))[-50:])
            return x * 2

        def close(self):
            assert [set(each) for each in self.kept] == [{value} for value in range(count)]

    with one_node(Keep).start(queue_depth=depth) as run:
        results = list(run.map([np.full(size, value) for value in range(count)]))
    del run
    gc.collect()
    assert all((result == 2 * value).all() for value, result in enumerate(results))
