"""torch ignores the read-only flag, and still must not change what another reader sees."""

import numpy as np
import pytest
from support.arrays import address
from support.commands import run_script
from support.helpers import on_threads_and_executors
from support.udfs import apply, count_up, relay, same, then, through

import dflowc as df

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")]


@on_threads_and_executors
def test_an_operation_in_place_reaches_no_other_reader(torch, where):
    def unwrap(value):
        return value[0] if isinstance(value, list) else value

    def change(value):
        for convert in (torch.as_tensor, torch.from_dlpack, lambda x: torch.from_numpy(np.asarray(x))):
            convert(unwrap(value)).add_(1)
        return float(unwrap(value)[0])

    @df.graph
    def siblings(x):
        changed = apply.options(placement=where)(x, change)
        return changed, then(x, changed, lambda value: float(unwrap(value)[0]))

    with siblings.start() as run:
        for value in (np.zeros(5000), torch.zeros(5000)):
            assert [run(value), run([value])] == [(3, 0)] * 2
            assert value[0] == 0


def test_the_same_holds_for_the_items_of_a_gather_in_shared_memory(torch):
    @df.graph
    def siblings(n):
        tensors = df.gather(apply.options(placement="process")(count_up(n), lambda _: torch.zeros(5000)))
        changed = apply.options(placement="process")(tensors, lambda each: float(each[0].add_(1)[0]))
        return changed, then(tensors, changed, lambda each: float(each[0][0]))

    with siblings.start() as run:
        assert run(2) == (1, 0)


def test_the_same_holds_where_a_helper_of_the_udf_imports_torch():
    result = run_script("""
        def add_one(x):
            import torch
            torch.from_numpy(x).add_(1)
        @df.pyflow
        def change(x):
            add_one(x)
            return 0
        print(df.graph(lambda x: df.pyflow(lambda x, _: x[0])(x, change(x))).run(np.zeros(5000)))
    """)
    assert result.stdout == "0.0\n", result.stderr


@pytest.mark.parametrize("keep", ["tensor over an array", "read-only input"])
def test_a_sender_that_keeps_its_input_cannot_change_what_it_sent(torch, keep):
    kept = []

    def total(x):
        if kept:
            torch.from_numpy(kept[0]).add_(1)
        else:
            kept.append(np.asarray(x))
        return kept[0] if keep == "read-only input" else torch.from_numpy(kept[0])

    with through(total).start() as run:
        for _ in range(4):
            run.push(np.ones(4) if keep == "read-only input" else torch.ones(4))
        run.close_input()
        run.wait()
        assert [float(sample.value[0]) for sample in run] == [1, 2, 3, 4]


def test_a_sent_tensor_can_still_be_resized(torch):
    for tensor in (torch.ones(2), torch.ones(2, dtype=torch.bfloat16), torch.ones(2, dtype=torch.bool)):
        assert torch.equal(through(same).run(tensor), tensor)
        assert len(tensor.resize_(100)) == 100


def test_a_plain_chain_copies_nothing(torch):
    def fresh(_):
        array, tensor = np.zeros(5000), torch.zeros(5000)
        return array, tensor, address(array), tensor.data_ptr()

    array, tensor, *addresses = through(fresh, same, list).run(None)
    assert [address(array), tensor.data_ptr()] == addresses
    with through(same, same, same).start() as run:
        run(array)
        assert run.stats()["copies"] == 1


def test_tensors_inside_keep_their_types_and_those_on_other_devices_go_by_reference(torch):
    sent = [torch.nn.Parameter(torch.ones(2)), torch.ones(2).to_sparse(), torch.ones(2, 2).max(0)]
    elsewhere = torch.ones(2, device="meta")
    for *found, reference in df.graph(lambda x: (relay(x), x)).run([*sent, elsewhere]):
        assert reference is elsewhere and list(map(type, found)) == list(map(type, sent))
        assert found[0].data_ptr() != sent[0].data_ptr()
        assert found[2].values.data_ptr() != sent[2].values.data_ptr()


def test_with_torch_a_kept_error_does_not_hold_an_allocated_input_against_the_limit(torch):
    errors = []
    with df.graph(lambda x: df.pyflow(lambda _: 1 / 0)(x)).start(memory_limit=4 << 20) as run:
        for _ in range(8):
            with pytest.raises(df.DflowError) as caught:
                run(run.alloc(1 << 20, np.uint8))
            errors.append(caught.value)
    assert {error.code for error in errors} == {"runtime.udf_failed"}
