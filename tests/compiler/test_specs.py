"""Specs, here all under postponed annotations."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Annotated, Optional

import numpy as np
import numpy.typing as npt
import pytest
from support.commands import succeed
from support.helpers import raises, write
from support.native import spec
from support.udfs import relay, taking

import dflowc as df

if TYPE_CHECKING:
    import decimal
    from fractions import Fraction

Image = Annotated[np.ndarray, df.Spec(np.uint8, "h w 3")]
Planes = Annotated[np.ndarray, df.Spec(np.float32, "3 h w")]
IMAGE = np.zeros((4, 5, 3), np.uint8)


@df.pyflow
def to_planes(image: Image, flip: bool = False) -> Planes:
    return image.astype(np.float32).transpose((2, 1, 0) if flip else (2, 0, 1))


@df.pyflow
def blend(first: Image, second: Image | None) -> Image:
    return first


def giving(annotation):
    def give(x):
        return x

    give.__annotations__["return"] = annotation
    return df.pyflow(give)


def test_validate_finds_every_mismatch_before_anything_is_built(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")

    @df.graph
    def graph(x):
        return to_planes(to_planes(to_planes(x))), blend(x, np.zeros(3))

    report = graph.validate()
    assert not report.ok
    assert sorted((issue.code, issue.node) for issue in report.issues) == [
        ("misconfig.type", "blend"),
        ("misconfig.type", "to_planes_2"),
        ("misconfig.type", "to_planes_3"),
    ]
    with raises("misconfig.type", "expected  uint8[h w 3]", "received  float32[3 h w]", "test_specs.py:"):
        df.graph(lambda x: to_planes(to_planes(x))).start()


@pytest.mark.parametrize(
    ("given", "wanted", "is_valid"),
    [
        (spec(np.uint8, "n"), spec(None, "4"), True),
        (spec(np.uint8, "3"), spec(None, "4"), False),
        (spec(np.uint8, "n n"), spec(None, "3 4"), False),
        (spec(np.uint8, "3 4"), spec(None, "n n"), False),
        (spec(np.uint8, ""), spec(None, "n"), False),
        (spec(">f4"), spec(np.float32), False),
        (npt.NDArray[np.float32], npt.NDArray[np.floating], True),
        (npt.NDArray[np.integer], npt.NDArray[np.floating], False),
        (spec("U5"), npt.NDArray[np.str_], True),
        (npt.NDArray[np.int8] | df.Skip, npt.NDArray[np.uint8], False),
        (npt.NDArray[np.int8] | npt.NDArray[np.uint8], npt.NDArray[np.uint8], True),
    ],
)
def test_two_specs_on_an_edge(given, wanted, is_valid):
    assert df.graph(lambda x: taking(wanted)(giving(given)(x))).validate().ok == is_valid


def test_a_known_size_flows_through_names():
    @df.graph
    def graph(x: Annotated[np.ndarray, df.Spec(np.uint8, "224 224 3")]):
        return taking(spec(None, "3 64 64"))(to_planes(x))

    assert "float32[3 224 224]" in str(graph.validate())


def test_each_message_is_checked_and_nothing_is_converted():
    with df.graph(lambda x: to_planes(relay(x))).start() as run:
        for value, received in [
            (IMAGE.astype(np.int8), "int8[4 5 3]"),
            (IMAGE[0], "uint8[5 3]"),
            (IMAGE[..., :2], "uint8[4 5 2]"),
            (IMAGE.tolist(), "list"),
            (None, "None"),
        ]:
            with raises(
                "misconfig.type", f"received  {received}", "to_planes(image), test_specs.py"
            ) as caught:
                run(value)
            assert caught.value.node == "to_planes"
        assert run(IMAGE).shape == (3, 4, 5)


def test_a_name_is_one_size_throughout_a_call():
    with df.graph(lambda x, y: (blend(x, y), to_planes(x, flip=True))).start() as run:
        square = np.zeros((4, 4, 3), np.uint8)
        assert run(square, None)[1].shape == (3, 4, 4)
        with raises("misconfig.type", "w is already 4"):
            run(square, IMAGE)
        with raises("misconfig.type", "its own annotation", "h is already 4"):
            run(IMAGE, IMAGE)


@pytest.mark.parametrize(
    ("annotation", "good", "bad"),
    [
        (npt.NDArray[np.floating], np.zeros(1, np.float16), np.zeros(1, np.int8)),
        (spec("M8[s]"), np.zeros(1, "M8[s]"), np.zeros(1, "M8[ms]")),
        (spec([("a", "i4")]), np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")])),
        (spec(np.float32, "2"), np.ma.zeros(2, np.float32), np.zeros(2, ">f4")),
        (spec(np.float32, ""), np.float32(1), 1.0),
    ],
)
def test_dtypes_beyond_the_plain_ones(annotation, good, bad):
    with df.graph(lambda x: taking(annotation)(x)).start() as run:
        assert run(good)
        with raises("misconfig.type"):
            run(bad)


def test_a_graph_s_own_annotation_refuses_a_value_before_it_is_admitted():
    @df.graph
    def graph(image: Image):
        return relay(image)

    with graph.start() as run:
        with raises("misconfig.type", "graph(image)"):
            run.push(np.zeros(3))
        assert run.stats()["pushed"] == 0


@pytest.mark.any_placement
def test_names_that_exist_only_for_type_checking_or_locally():
    Row = Annotated[np.ndarray, df.Spec(np.int64, "2")]

    @df.pyflow
    def odd(
        row: Row,
        missing: Optional[Fraction[int]],  # noqa: UP045
    ) -> tuple[decimal.Decimal | None, Fraction]:
        return missing, int(row.sum())

    with df.graph(lambda x, y: odd(x, y)).start() as run:
        assert run(np.array([1, 2]), df.SKIP) == (None, 3)
        with raises("misconfig.type", "int64[2]"):
            run(np.array([1]), 1)


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_deferred_annotations_may_name_what_exists_only_for_type_checking(tmp_path):
    script = write(
        tmp_path / "deferred.py",
        """
        import dataclasses, threading
        from typing import Annotated
        import numpy as np
        import dflowc as df

        UNPICKLABLE = threading.Lock()

        @dataclasses.dataclass
        class Total:
            value: Fraction

        def make(Row):
            def declare():
                @df.pyflow(placement="process")
                def split(row: Row, *, by: Fraction = 1) -> tuple[Row, Fraction]:
                    return row * by, Total(int(row.sum()))

                return split

            return declare()

        split = make(Annotated[np.ndarray, df.Spec(np.int64, "2")])

        @df.pyflow
        class First:
            Small = Annotated[np.ndarray, df.Spec(None, "n")]

            def __call__(self, row: Small, total: Fraction) -> Small:
                return row[: total.value]

        @df.graph
        def graph(x: Fraction):
            return First()(*split(x))

        graph.save("bundle")
        for each in (graph, df.load("bundle")):
            with each.start() as run:
                print(run(np.array([1, 2])))
                for bad in ([1], [1, 0]):
                    error = run.submit(np.array(bad)).exception()
                    print(error.code, error.node)
        """,
    )
    printed = succeed(sys.executable, script, cwd=tmp_path)
    assert printed == "[1 2]\nmisconfig.type split\nmisconfig.type First\n" * 2


@pytest.mark.parametrize(
    "arguments", [("flaot",), (None, "h,w"), (None, (3, 4)), (None, "-1"), (None, "n " * 33)]
)
def test_a_bad_spec_is_refused(arguments):
    with raises("misconfig.option"):
        df.Spec(*arguments)
