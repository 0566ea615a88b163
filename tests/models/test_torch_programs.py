"""Exported and scripted PyTorch programs give in a node what they give alone, in eval mode."""

import pytest
from support.helpers import raises

import dflowc as df

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


@pytest.fixture(scope="module")
def Loaded(torch):
    @df.npu_model(device="cpu")
    class Loaded(torch.nn.Module):
        def __init__(self, path):
            super().__init__()
            self.net = torch.export.load(path).module() if path.endswith(".pt2") else torch.jit.load(path)
            self.dropout = torch.nn.Dropout(0.9)

        def train(self, mode=True):
            super().train(mode)

        def forward(self, x):
            return self.dropout(self.net(x))

    return Loaded


@pytest.mark.parametrize("kind", ["exported", "scripted", "traced", "frozen"])
def test_a_saved_program_runs_in_eval_mode(torch, Loaded, tmp_path, kind):
    net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(0.5))
    x, path = torch.arange(8.0).reshape(2, 4), str(tmp_path / ("m.pt2" if kind == "exported" else "m.pt"))
    if kind == "exported":
        torch.export.save(torch.export.export(net.eval(), (x,)), path)
    elif kind == "scripted":
        torch.jit.script(net).save(path)
    else:
        traced = torch.jit.trace(net.eval(), x)
        (torch.jit.freeze(traced) if kind == "frozen" else traced).save(path)
    torch.testing.assert_close(df.graph(lambda x: Loaded(path)(x)).run(x), net.eval()(x))


@pytest.mark.parametrize(
    ("layer", "argument", "operator"), [("Dropout", 0.5, "dropout"), ("BatchNorm1d", 4, "batch_norm")]
)
def test_a_program_that_was_exported_in_training_mode_is_refused(
    torch, Loaded, tmp_path, layer, argument, operator
):
    path = str(tmp_path / "m.pt2")
    torch.export.save(torch.export.export(getattr(torch.nn, layer)(argument), (torch.ones(2, 4),)), path)
    with raises("runtime.init_failed", "training mode", operator):
        df.graph(lambda x: Loaded(path)(x)).start()
