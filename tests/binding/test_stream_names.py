"""A `stream_id` that is a str: where it shows, and that it is never taken for another."""

import platform

import numpy as np
import pytest
from support.commands import build_with_cmake
from support.helpers import CPP, raises, resident_bytes, unpack, versions_of
from support.udfs import NEVER, PATIENCE, Gate, count_up, echo, eventually, relay, same, through

import dflowc as df
from dflowc import flow_func as ff

Names = df.cpp_udf(CPP / "names.cpp", "Names")
IDS = ["door", "", "7", 7, "größe", "a\0b", "é" * 32, -(2**63)]
# The 64-bit FNV-1a hash of "door"; and two names that have one hash.
DOOR = -2569877088458682647
TWINS = ("gMPflVXtwGDXbIhP73TX", "LtHf1prlU1bCeYZEdqWf")
clashes = pytest.mark.parametrize("ids", [("door", DOOR), (DOOR, "door"), TWINS], ids=str)


def own_id(_):
    return df.context().stream_id


@pytest.mark.any_placement
@pytest.mark.parametrize("order", ["run", "stream", "none"])
def test_every_way_in_keeps_the_id(order):
    with through(same, own_id).start(order=order) as run:
        for each in IDS:
            assert run(0, stream_id=each) == run.submit(0, stream_id=each).result() == each
            assert list(run.map(range(2), stream_id=each)) == [each, each]
            run.push(0, stream_id=each, user_data=b"u", attributes={"a": "b"})
            for sample in (run.pull(), *run.stream(0, stream_id=each, user_data=b"u", attributes={"a": "b"})):
                assert (sample.value, sample.stream_id) == (each, each)
                assert (sample.user_data, sample.attributes) == (b"u", {"a": "b"})


@pytest.mark.parametrize("wrong", ["é" * 32 + "x", "\ud800", b"door", 2**63, 1.0], ids=ascii)
def test_a_wrong_id_is_refused(wrong):
    with through(same).start() as run:
        for call in (lambda **meta: run(0, **meta), lambda **meta: run.map([0], **meta), run.cancel):
            with raises("misconfig.option", "stream_id must be", "64 bytes"):
                call(stream_id=wrong)


@pytest.mark.any_placement
def test_items_lists_and_queue_functions_keep_the_name():
    with df.graph(lambda n: echo(df.gather(count_up(n)))).start(order="stream") as run:
        for each in IDS:
            run.push(2, stream_id=each)
            assert run.pull().stream_id == each


@pytest.mark.any_placement
def test_each_member_of_a_batch_has_its_own_id():
    @df.pyflow(batch=df.Batch(len(IDS), NEVER))
    def members(_):
        return [member.stream_id for member in df.context().members]

    with df.graph(lambda x: members(x)).start() as run:
        futures = [run.submit(None, stream_id=each) for each in IDS]
        assert [future.result() for future in futures] == IDS


@pytest.mark.any_placement
@pytest.mark.parametrize("order", ["run", "stream"])
def test_each_name_has_its_own_window(order):
    with df.graph(lambda x: relay(df.count_batch(x, 3, timeout=0.2))).start(order=order) as run:
        for number, each in enumerate(IDS):
            run.push(np.int64(number), stream_id=each)
        windows = [run.pull(timeout=PATIENCE) for _ in IDS]
    assert {each.stream_id: each.value.tolist() for each in windows} == {
        each: [number] for number, each in enumerate(IDS)
    }


@pytest.mark.any_placement
def test_names_get_their_replicas_in_turn_and_keep_them():
    with through(lambda _: df.context().replica, replicas=3, balance="stream").start() as run:
        assert [run(0, stream_id=name) for name in "abccba"] == [0, 1, 2, 2, 1, 0]


@df.pyflow
class Rename:
    @ff.proc_wrapper(outputs=1)
    def rename(self, context, inputs):
        old = inputs[0].get_stream_id()
        inputs[0].set_stream_id(f"left/{old}" if isinstance(old, str) else f"left/#{old}")
        return context.set_output(0, inputs[0])


@pytest.mark.any_placement
@pytest.mark.parametrize("node", [Names, Rename], ids=["C++", "ff"])
def test_a_proc_renames_a_stream_and_the_other_metadata_stays(node):
    with df.graph(lambda x: through(own_id)(node().rename(x))).start() as run:
        for old, new in (("door", "left/door"), ("", "left/"), (7, "left/#7")):
            [sample] = run.stream(0, stream_id=old, user_data=b"u", attributes={"a": "b"})
            assert (sample.value, sample.stream_id) == (new, new)
            assert (sample.user_data, sample.attributes) == (b"u", {"a": "b"})
        with raises("misconfig.option" if node is Names else "runtime.udf_failed", "64 bytes"):
            run(0, stream_id="x" * 60)


@pytest.mark.any_placement
def test_cpp_sees_a_fixed_number_and_an_output_with_that_number_keeps_the_name():
    with df.graph(lambda x: Names().number(x)).start() as run:
        [sample] = run.stream(0, stream_id="door")
    assert (sample.value, sample.stream_id) == (DOOR, "door")


@pytest.mark.parametrize("fixture", versions_of("abi"))
def test_a_library_that_was_built_with_names_still_runs(fixture, tmp_path):
    """Each was built on x86-64 for that version of the C ABI, and must never be made again."""
    bundle = unpack(fixture, tmp_path) / "bundle"
    if platform.machine() != "x86_64":
        build_with_cmake(bundle)
    with df.load(bundle).start() as run:
        assert [each.stream_id for each in run.stream(0, stream_id="door")] == ["left/door"]


@clashes
def test_ids_with_one_number_are_not_in_the_run_together(ids):
    gate, (first, second) = Gate(), ids
    with through(gate, own_id).start(order="stream") as run:
        future = run.submit(0, stream_id=first)
        with raises("misconfig.option", "both have the number"):
            run.submit(0, stream_id=second)
        assert run.cancel(stream_id=second) == 0
        gate.open()
        assert (future.result(), run(0, stream_id=second)) == ids


@clashes
def test_ids_with_one_number_do_not_share_a_window(ids):
    with df.graph(lambda x: df.count_batch(x, 2)).start() as run:
        for number, each in enumerate(ids):
            run.push(np.int64(number), stream_id=each)
            eventually(lambda: run.stats()["in_flight"] == 0)
        run.close_input()
        assert [(each.stream_id, each.value.tolist()) for each in run] == [(ids[0], [0]), (ids[1], [1])]


def test_a_hundred_thousand_names_that_come_and_go_leave_memory_flat():
    def serve(numbers):
        for number in numbers:
            run.push(np.int8(0), stream_id=f"session-{number}", flags=df.Flag.EOS)
            assert run.pull().stream_id == f"session-{number}"

    with df.graph(lambda x: df.count_batch(x, 4, timeout=NEVER)).start(order="stream") as run:
        serve(range(-5000, 0))
        before = resident_bytes()
        serve(range(100_000))
        # The smallest block of the heap, kept for each name, would come to 3 MB.
        assert resident_bytes() - before < 2**20
