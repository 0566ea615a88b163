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


def test_a_function_is_found_under_its_old_module():
    assert load_stored(b"cdflowc._images.reading\nread_image\n") is df.vision.read_image


def test_a_module_is_found_under_its_old_name():
    module = load_stored(b"ccloudpickle.cloudpickle\nsubimport\n(Vdflowc._images.reading\ntR")
    assert module.read_image is df.vision.read_image
