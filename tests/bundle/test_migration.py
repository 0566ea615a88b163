"""Stored pickles that name private modules of an earlier release still load."""

import importlib
import pickle

import pytest

import dflowc as df
from dflowc._base import migration, unpickling


def load_stored(opcodes):
    """Loads a value in the layout of format 1: its pickle, and then that of the UDF classes."""
    return unpickling.loads(opcodes + pickle.STOP + pickle.dumps([]))


@pytest.mark.parametrize("old", migration.MOVED)
def test_each_row_leads_to_something_that_exists(old):
    module, name = migration.current_name(*f"dflowc.{old}".split(":"))
    assert hasattr(importlib.import_module(module), name or "__file__")


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("_graph.python", "declare"),  # In `df.pyflow(name="a")`.
        ("_graph.configured", "Configured"),  # In `udf.options`.
        ("_graph.graphs", "Report"),  # From `graph.validate()`.
        ("_graph.graphs", "Issue"),
        ("_signatures", "signature_of"),  # A global of `ff.proc_wrapper(outputs=2)`, which is copied.
    ],
)
def test_the_private_names_that_a_udf_can_hold_are_found(module, name):
    assert load_stored(f"cdflowc.{module}\n{name}\n".encode()).__name__ == name


def test_a_module_is_found_under_its_old_name():
    module = load_stored(b"ccloudpickle.cloudpickle\nsubimport\n(Vdflowc._images.reading\ntR")
    assert module.read_image is df.vision.read_image
