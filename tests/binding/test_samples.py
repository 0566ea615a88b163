"""The bridge makes a df.Sample without calling its __init__."""

import dataclasses
import gc
import pickle
import sys
import weakref

import pytest
from support.udfs import relay

import dflowc as df

pytestmark = pytest.mark.any_placement

META = {
    "trans_id": 2**64 - 1,
    "user_data": b"a\0b",
    "attributes": {"camera": "north"},
    "start_time": 1.5,
    "end_time": 2.5,
    "flags": df.Flag.EOS | df.Flag.SEG,
    "stream_id": -7,
}


@df.pyflow
def count_up(count):
    yield from range(count)


@df.graph
def keyed(count):
    return {"item": count_up(count)}


def test_a_sample_is_what_its_constructor_would_make():
    with keyed.start() as run:
        streamed = list(run.stream(2, **META))[1]
        run.push(2, **META)
        pulled = [run.pull(), run.pull()][1]
    expected = df.Sample(1, "item", data_label=1, route_label=streamed.route_label, **META)
    for sample in (streamed, pulled, pickle.loads(pickle.dumps(pulled)), dataclasses.replace(pulled)):
        assert type(sample) is df.Sample and repr(sample) == repr(expected)
    with pytest.raises(dataclasses.FrozenInstanceError):
        pulled.value = 0


def test_each_sample_has_attributes_of_its_own():
    with keyed.start() as run:
        first, second = run.stream(2)
    first.attributes["seen"] = "yes"
    assert second.attributes == {}


def test_a_sample_in_a_cycle_is_collected():
    with df.graph(lambda x: relay(x)).start() as run:
        [sample] = run.stream({1})
    sample.attributes["self"] = sample
    value = weakref.ref(sample.value)
    del sample
    gc.collect()
    assert value() is None


def test_making_a_sample_calls_no_python_function():
    called = set()
    with keyed.start() as run:
        run.push(3)
        sys.setprofile(lambda frame, event, _: event == "call" and called.add(frame.f_code.co_name))
        try:
            samples = [run.pull(), run.pull(), run.pull()]
        finally:
            sys.setprofile(None)
    assert [sample.value for sample in samples] == [0, 1, 2]
    assert not called & {"__init__", "unpack"}
