"""Executors take the driver's settings, and draw random numbers of their own."""

import decimal
import functools
import os
import random
import sys
import warnings

import numpy as np
import pytest
from support.commands import succeed
from support.helpers import deploy_file, raises
from support.udfs import PROCESS, one_node

import dflowc as df

ELSEWHERE = ["process", pytest.param("ray", marks=pytest.mark.ray)]


@pytest.mark.parametrize("where", ELSEWHERE)
def test_constructors_calls_and_close_have_the_drivers_settings(where, tmp_path):
    class Mine(UserWarning):
        pass

    def settings():
        warnings.warn("ignored", UserWarning, stacklevel=1)
        try:
            warnings.warn("raised", Mine, stacklevel=1)
        except Mine:
            return np.geterr()["divide"], str(decimal.Decimal(1) / 3), str(np.array([1 / 3]))

    class Look:
        def __init__(self):
            self.at_first = settings()

        def __call__(self, _):
            return self.at_first, settings()

        def close(self):
            (tmp_path / "closed").write_text(repr(settings()))

    expected = ("raise", "0.333", "[0.33]")
    with (
        warnings.catch_warnings(action="ignore"),
        np.errstate(divide="raise"),
        np.printoptions(precision=2),
        decimal.localcontext(prec=3),
    ):
        warnings.simplefilter("error", Mine)
        assert one_node(Look, placement=where).run(0) == (expected, expected)
    assert (tmp_path / "closed").read_text() == repr(expected)


def test_interpreter_options_reach_an_executor_which_imports_no_more_than_it_needs():
    script = """if True:
        import sys, numpy.random, dflowc as df
        sys.setrecursionlimit(4321)
        def look(_):
            return sys.flags.optimize, sys.flags.utf8_mode, sys.getrecursionlimit(), "numpy.random" in sys.modules
        print(df.graph(lambda x: df.pyflow(look, placement="process")(x)).run(0))
    """
    assert succeed(sys.executable, "-O", "-X", "utf8", "-c", script) == "(1, 1, 4321, False)\n"


@pytest.mark.parametrize("hidden", ["", "-1", "NoDevFiles"])
def test_a_hidden_device_is_not_given_to_an_executor(hidden, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
    deploy = deploy_file(tmp_path, 1, node={"devices": "0"})
    with raises("misconfig.option", "hides every device"):
        one_node(lambda x: x, **PROCESS).start(deploy=deploy)


def seeded_draws():
    """A UDF that draws from every kind of generator."""
    random.seed(1)
    np.random.seed(2)
    bound, bound_by_numpy = random.random, np.random.rand
    own, modern, legacy = random.Random(3), np.random.default_rng(4), np.random.RandomState(5)

    def draw(x):
        if x == "die":
            os._exit(1)
        shared = random.random(), bound(), np.random.rand(), bound_by_numpy()
        return *shared, own.random(), modern.random(), legacy.randn()

    return draw


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_seeded_program_draws_what_it_draws_on_a_thread_run_after_run(where):
    def two_runs(placement):
        graph = one_node(draw := seeded_draws(), placement=placement)
        return graph.run(0), graph.run(0), draw(0)

    assert two_runs(where) == two_runs("thread")


def test_replicas_and_restarts_draw_other_numbers_reproducibly():
    def draws():
        with one_node(seeded_draws(), **PROCESS, replicas=2, restarts=1, balance="stream").start() as run:
            first = [run.submit(0, stream_id=stream).result() for stream in (0, 1)]
            assert run.submit("die", stream_id=0).exception().code == "runtime.executor_died"
            return [*first, run.submit(0, stream_id=0).result()]

    found = draws()
    assert found[0] == seeded_draws()(0) and len({each for row in found for each in row}) == 21
    assert draws() == found


def test_two_nodes_do_not_repeat_each_other_and_the_first_that_draws_continues_the_driver():
    draw = df.pyflow(seeded_draws(), **PROCESS)
    relay = df.pyflow(lambda x: x, **PROCESS)
    first, second = df.graph(lambda x: (draw(relay(x)), draw(x))).run(0)
    assert first == seeded_draws()(0) and not set(first) & set(second)


@pytest.mark.heavy
def test_torch_gets_its_dtype_and_seeds_when_a_udf_imports_it():
    import torch

    own = torch.Generator().manual_seed(2)

    def draw(_):
        return torch.rand(1).item(), torch.rand(1, generator=own).item(), str(torch.tensor(0.1).dtype)

    def imports_late(_):
        was_imported = "torch" in sys.modules
        import torch

        return was_imported, torch.rand(1).item()

    torch.set_default_dtype(torch.float64)
    try:
        torch.manual_seed(1)
        expected = draw(0)
        torch.manual_seed(1), own.manual_seed(2)
        with one_node(draw, **PROCESS, replicas=2, balance="stream").start() as run:
            first, second = (run.submit(0, stream_id=stream).result() for stream in (0, 1))
        assert first == expected and set(first) & set(second) == {"torch.float64"}
        torch.manual_seed(1)
        assert one_node(imports_late, **PROCESS).run(0) == (False, expected[0])
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("wrap", [lambda draw: draw, functools.cache], ids=["plain", "cached"])
def test_an_executor_does_not_repeat_a_node_on_a_thread(wrap):
    draw = seeded_draws()
    here, there = df.pyflow(wrap(draw), name="here"), df.pyflow(draw, name="there", **PROCESS)
    first, second = df.graph(lambda x: (here(x), there(x))).run(0)
    assert first == seeded_draws()(0) and not set(first) & set(second)


def test_a_thread_with_a_generator_of_its_own_leaves_the_drivers_to_the_executor():
    own = df.pyflow(lambda x: np.random.default_rng(x).random() + random.Random(x).random())
    draw = df.pyflow(seeded_draws(), **PROCESS)
    assert df.graph(lambda x: draw(own(x))).run(0) == seeded_draws()(0)


def test_a_bundle_keeps_a_seed_and_seeds_an_unseeded_generator_anew(tmp_path):
    unseeded = np.random.default_rng(), np.random.RandomState()
    seeded = np.random.default_rng(1), np.random.default_rng(0x8C3C_010C_B475_4C90_5776_BDAC_5EE7_501)

    def draw(_):
        return [each.random() for each in unseeded], [each.random() for each in seeded]

    one_node(draw, placement="thread").save(tmp_path / "bundle")
    first, second = (df.load(tmp_path / "bundle").run(0) for _ in range(2))
    assert not set(first[0]) & set(second[0]) and first[1] == second[1] == draw(0)[1]
