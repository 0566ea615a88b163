"""Torch tensors and `df.npu_model`."""

from typing import Annotated

import numpy as np
import pytest
from support.arrays import Exported, place_in_shared_memory
from support.helpers import raises
from support.models import names_a_private_module
from support.native import graph_of, spec
from support.udfs import apply, relay, same, through

import dflowc as df

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def Scale(torch):
    @df.npu_model
    class Scale(torch.nn.Module):
        def __init__(self, factor):
            super().__init__()
            self.factor = torch.nn.Parameter(torch.tensor(float(factor)))
            self.dropout = torch.nn.Dropout(0.9)

        def forward(self, x: Annotated[torch.Tensor, df.Spec(None, "b n")]):
            return self.dropout(x).mul_(self.factor)

        def tokens(self, x):
            for _ in range(2):
                yield (x * self.factor).requires_grad

        def modes(self, x) -> tuple[bool, str]:
            return torch.is_inference_mode_enabled(), df.context().device

    return Scale


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_tensors_of_any_kind_arrive_as_they_were_sent(torch, placement):
    grid = torch.arange(6000.0).reshape(60, 100)
    odd = [grid.clone().requires_grad_(), grid.to_sparse(), torch.nn.Parameter(grid), (grid * 1j).conj()]
    with through(same, same, placement=placement).start() as run:
        for tensor in (
            grid,
            grid.T,
            grid[:0],
            grid[1, 2],
            grid.bfloat16(),
            grid.half(),
            grid > 5,
            *odd[1::2],
        ):
            found = run(tensor)
            assert (type(found), found.dtype, found.layout) == (type(tensor), tensor.dtype, tensor.layout)
            assert torch.equal(found.to_dense(), tensor.to_dense())
        assert all(run(each).requires_grad for each in odd[::2])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_tensor_that_is_given_away_is_not_copied(torch, dtype):
    seen = []

    def note(x):
        seen.append(x.data_ptr())
        return x

    found = through(lambda n: note(torch.ones(n, dtype=getattr(torch, dtype))), note, note).run(5000)
    assert seen == [found.data_ptr()] * 3


def test_a_tensor_is_not_copied_between_processes(torch):
    def note(x):
        x[int(x[0])] = place_in_shared_memory(x)
        x[0] += 1
        return x

    found = through(note, note, note, placement="process").run(torch.ones(100_000, dtype=torch.int64))
    assert found[1:4].tolist() == [place_in_shared_memory(found)] * 3


def test_a_tensor_that_can_still_be_written_is_copied(torch):
    scratch, array = torch.zeros(4), np.zeros(4, np.float32)
    storage = torch.zeros(4).untyped_storage()
    for give in (
        lambda: torch.empty(0).set_(storage),
        lambda: scratch,
        lambda: scratch[:2],
        lambda: scratch.detach(),
        lambda: torch.from_numpy(array),
    ):
        with through(lambda n, give=give: give().fill_(n)).start() as run:
            assert [each[0] for each in [run(1), run(2)]] == [1, 2]


def test_native_code_reads_a_tensor(torch):
    assert graph_of(lambda x: x + 1, spec("float32", "n")).run(torch.ones(2)).tolist() == [2, 2]


def test_bfloat16_has_a_spec(torch):
    @df.pyflow
    def narrow(x: Annotated[torch.Tensor, df.Spec(torch.bfloat16, "n")]):
        return x

    with df.graph(lambda x: narrow(x)).start() as run:
        assert run(torch.ones(2, dtype=torch.bfloat16)).dtype == torch.bfloat16
        with raises("misconfig.type", "bfloat16[n]", "uint16[2]"):
            run(np.ones(2, np.uint16))


@pytest.mark.parametrize("placement", ["thread", "process"])
def test_a_module_runs_in_inference_mode_on_its_device(torch, Scale, placement):
    @df.graph
    def scaled(x):
        module = Scale.options(placement=placement, device="cpu")(3)
        return module(x), relay(x), *module.modes(x)

    with scaled.start() as run:
        for value in (np.ones((1, 2000), np.float32), torch.ones(1, 2000, dtype=torch.bfloat16)):
            found, unchanged, *modes = run(value)
            assert (type(found), found[0, 0], unchanged[0, 0], modes) == (torch.Tensor, 3, 1, [True, "cpu"])
            assert str(found.dtype).endswith(str(value.dtype))
        assert run.stats()["nodes"]["Scale"]["device"] == "cpu"
        with raises("misconfig.type", "any[b n]"):
            run(torch.ones(3))
    assert isinstance(Scale(2), torch.nn.Module)


def test_a_module_takes_dlpack_batches_and_new_weights_and_is_saved(torch, Scale, tmp_path):
    relu = df.npu_model(torch.nn.ReLU, device="cpu")
    assert df.graph(lambda x: relu()(x)).run(Exported(np.float32([-1, 2]))).tolist() == [0, 2]
    graph = df.graph(
        lambda x: apply(Scale.options(batch=df.Batch(4, 0.01), replicas=2)(3)(x), torch.Tensor.tolist)
    )
    graph.save(tmp_path)
    assert not names_a_private_module(tmp_path)
    rows = torch.arange(20.0).reshape(10, 2).bfloat16()
    with df.load(tmp_path).start() as run:
        assert list(run.map(rows)) == (rows * 3).tolist()
        run.replace("Scale", Scale, 2)
        assert list(run.map(rows)) == (rows * 2).tolist()


def test_a_generator_runs_in_inference_mode(Scale):
    assert df.graph(lambda x: Scale(2).tokens(x)).run(np.ones(1)) == [False, False]


def test_a_device_that_is_insisted_on_must_be_there(torch, Scale):
    with df.graph(lambda x: Scale(1)(x)).start() as run, raises("misconfig.option", "npu"):
        run.replace("Scale", Scale.options(device="npu"), 1)
    with raises("misconfig.option", "npu"):
        df.graph(lambda x: Scale.options(device="npu")(1)(x)).start()
    with raises("misconfig.option", "torch.nn.Module class"):
        df.npu_model(torch.nn.ReLU())
    with raises("misconfig.option", "npu_model"):
        df.graph(lambda x: relay.options(device="cpu")(x)).start()
