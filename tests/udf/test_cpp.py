"""C++ UDFs at run time."""

import numpy as np
import pytest
from support.helpers import raises
from support.udfs import relay

import dflowc as df

pytestmark = pytest.mark.any_placement

Scale = df.cpp_udf("../support/cpp/scale.cpp", "Scale", outputs=1)
Kit = df.cpp_udf("../support/cpp/kit.cpp", "Kit")


def calling(proc, **attributes):
    return df.graph(lambda x: getattr(Kit(**attributes), proc)(x))


def test_one_library_serves_nodes_with_their_own_attributes():
    graph = df.graph(lambda x: Scale(factor=3)(relay(Scale(factor=0.5)(x))))
    result = graph.run(np.arange(6, dtype=np.float32).reshape(2, 3).T)
    assert result.dtype == np.float32 and result.tolist() == [[0, 4.5], [1.5, 6], [3, 7.5]]


def test_procs_share_one_object_and_see_their_parameters_and_metadata():
    @df.graph
    def graph(x):
        kit = Kit.options(name="größe", outputs={"Add": 1, "Describe": 1})()
        return kit.Add(x), kit.Describe(x, x)

    with graph.start() as run:
        run(np.int64(2))
        total, text = run(np.int64(3), trans_id=8, flags=df.Flag.SEG, start_time=1.5, user_data=b"ab")
    assert (total, text.decode()) == (b"5", "größe cpu 0 3 2 1 5 8 2 1.5 b 0 0 8")


def test_attributes_of_every_kind():
    graph = calling(
        "Attributes",
        flag=True,
        large=2**62,
        real=np.float32(0.5),
        text='"ß"',
        dtype=np.float16,
        grid=[[], (7,)],
    )
    assert graph.run(None).decode() == f'000000 1 {2**62} 0.5 "ß" 1 7 164000 164000 164001 -1'


@pytest.mark.parametrize("value", [None, {}, 2**63, np.dtype(">f4"), [1j]], ids=repr)
def test_what_cannot_be_an_attribute(value):
    with raises("misconfig.option", "the attribute odd", "test_cpp.py:"):
        calling("Relay", odd=value).start()


@pytest.mark.parametrize(
    "value", [b"raw", None, {"a": 1}, np.float32(1), np.array(["2020"], "M8[Y]")], ids=repr
)
def test_any_value_can_be_passed_on(value):
    result = calling("Relay").run(value)
    assert type(result) is type(value) and result == value


def test_an_output_inherits_what_it_does_not_set():
    with df.graph(lambda x: (relay(Kit().Stamp(x)), x)).start() as run:
        run.push(1, start_time=5, end_time=6, attributes={"a": "b"})
        stamped, sibling = run.pull(0), run.pull(1)
    assert (stamped.trans_id, stamped.flags, stamped.start_time, stamped.end_time) == (99, 3, 5, 7)
    assert stamped.attributes == {"a": "b"}
    assert (sibling.trans_id, sibling.flags, sibling.end_time) == (1, 0, 6)


def test_changing_an_input_is_not_seen_by_a_sibling():
    changed, sibling = df.graph(lambda x: (Kit().ConjugateFlat(x), x)).run(
        np.array([[1j], [2j]], np.complex64)
    )
    assert (changed.tolist(), sibling.tolist()) == ([-1j, -2j], [[1j], [2j]])


def test_a_kept_message_stays_valid_and_takes_the_new_transaction_s_metadata():
    with calling("Previous").start() as run:
        assert run(np.arange(3)) is df.SKIP
        [sample] = run.stream("next")
        assert (sample.value.tolist(), sample.trans_id) == ([0, 1, 2], 2)


def test_several_messages_on_one_output_are_streamed_and_are_no_single_result():
    with df.graph(lambda x: relay(Kit().Twice(x))).start() as run:
        assert [sample.value.tolist() for sample in run.stream(None)] == [[1], [2]]
        with raises("misconfig.graph_shape", "gather"):
            run(None)


@pytest.mark.parametrize(
    ("how", "code", "words"),
    [
        ("not a tensor", "misconfig.type", "reads a tensor from raw bytes"),
        ("dtype", "misconfig.type", "reads float32 from a tensor of float64[2 3]"),
        ("shape", "misconfig.type", "no tensor of uint8[-1]"),
        ("memory", "resource.memory", "memory_limit"),
        ("raise", "runtime.udf_failed", "code 12 (context id 34)"),
        ("code", "runtime.udf_failed", "code 56"),
    ],
)
def test_what_fails_one_transaction(how, code, words):
    with calling("Misbehave").start() as run:
        with raises(code, words) as caught:
            run(how.encode())
        assert (caught.value.node, caught.value.trans_id) == ("Kit", 1)
        assert run(b"fine") == b"fine"


@pytest.mark.parametrize(
    ("how", "words"),
    [
        ("status", "Misbehave returned 564000"),
        ("throw", "threw std::runtime_error: out of \ufffd luck"),
        ("throw int", "threw int"),
        ("index", "set output 3, but was declared with outputs=1"),
        ("empty", "empty FlowMsg"),
    ],
)
def test_what_fails_the_run(how, words):
    with calling("Misbehave").start() as run:
        for call in (lambda: run(how.encode()), lambda: run.push(b"fine"), run.pull, run.wait):
            with raises("runtime.node_failed", words):
                call()
        assert run.stats()["nodes"]["Kit"]["state"] == "ProcError"


def test_a_failed_run_that_nobody_asked_about_raises_on_leaving():
    with raises("runtime.node_failed"), calling("Misbehave").start() as run:
        run.push(b"status")


@pytest.mark.parametrize(
    ("graph", "code", "words"),
    [
        (df.graph(lambda x: Scale()(x)), "runtime.init_failed", "no attribute factor"),
        (df.graph(lambda x: Scale(factor="2")(x)), "runtime.init_failed", "factor is of another type"),
        (calling("Relay", broken=True), "runtime.init_failed", "Init returned 9900001"),
        (calling("Absent"), "build.load", "no proc Absent; it has Relay, Add"),
        (
            df.graph(lambda x: df.cpp_udf("../support/cpp/scale.cpp", "Scal")()(x)),
            "build.load",
            "it has Scale",
        ),
        (
            df.graph(lambda x: df.cpp_udf("../support/cpp/absent.cpp", "A")()(x)),
            "io.file_not_found",
            "test_cpp.py:",
        ),
        (df.graph(lambda x: Scale(x)), "misconfig.graph_shape", "Scale(...)(stream)"),
        (df.graph(lambda x: Scale()(x, 2.0)), "misconfig.graph_shape", "as attributes"),
    ],
)
def test_what_fails_the_start(graph, code, words):
    with raises(code, words):
        graph.start()


def test_log_lines_arrive_in_logging_at_a_limited_rate(caplog):
    calling("Log").run(None)
    first = caplog.records[0]
    assert (first.name, first.levelname, first.getMessage()) == ("dflowc.Kit", "WARNING", "line 0, 100%")
    assert 100 <= len(caplog.records) < 1000
