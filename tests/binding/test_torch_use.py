"""Which UDFs are expected to import torch in the middle of a call."""

import functools
import importlib.machinery
import importlib.util
import sys
import types

import numpy as np
import pytest

from dflowc._binding.torch_use import may_import_torch


def helper():
    import torch

    return torch


def unknown_import():
    import a_module_that_is_not_loaded  # noqa: F401


def harmless(x):
    import colorsys

    return np.sum(x), colorsys, harmless


class Tool:
    @staticmethod
    def use():
        return helper()


tools = types.ModuleType("tools")
tools.cached = functools.cache(helper)


@pytest.fixture(autouse=True)
def torch_is_installed_but_not_imported(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: importlib.machinery.ModuleSpec(name, None))


@pytest.mark.parametrize(
    "udf",
    [
        helper,
        unknown_import,
        Tool,
        Tool(),
        functools.partial(helper),
        lambda: Tool.use(),
        lambda: tools.cached(),
        (lambda inner: lambda: inner())(helper),
    ],
)
def test_an_import_is_found_in_the_udf_and_its_helpers(udf):
    assert may_import_torch([udf])


def test_other_code_keeps_sharing_arrays():
    assert not may_import_torch([harmless, np.sum, np.zeros(3), dict, None])
