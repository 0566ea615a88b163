"""`dflowc test`."""

import collections
import dataclasses
import datetime
import decimal
import errno
import json
import random
import threading

import numpy as np
import pytest
from support.arrays import ARRAYS
from support.cli import dflowc_here
from support.commands import dflowc
from support.helpers import contents, flip_a_bit, raises, unpack, versions_of, write

import dflowc as df
from dflowc._testing import goldens
from dflowc._testing.comparing import Comparer
from dflowc._testing.snapshots import find, take_snapshot
from dflowc.compiler.build.cache import write_whole


@dataclasses.dataclass
class Box:
    corner: object


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


def difference(expected, received):
    arrays = {}
    sides = [[{"value": take_snapshot(value, arrays)}] for value in (expected, received)]
    found = Comparer(1e-5, 1e-8, arrays, arrays).messages(*json.loads(json.dumps(sides, allow_nan=False)))
    return found and found[:3]


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_every_array_is_compared(array):
    assert difference(array, array.copy()) is None
    assert not list(find(take_snapshot(array, {}), "opaque"))
    assert array.size == 0 or difference(array, np.full_like(array, 9))


@pytest.mark.parametrize(
    ("expected", "received", "found"),
    [
        (float("nan"), float("nan"), None),
        (np.array([np.nan, np.inf, 1]), np.array([np.nan, np.inf, 1 + 1e-7]), None),
        ({"a": 1, "b": {2, 3}}, {"b": {3, 2}, "a": 1}, None),
        (1.0, float("nan"), ("value", "1.0", "nan")),
        (2**60, 1, ("value", "int 0x1000000000000000", "1")),
        (np.True_, True, ("value", "np.bool True", "True")),
        (np.array([True, False]), np.array([True, True]), ("value[1]", "False", "True")),
        (1, True, ("value", "1", "True")),
        (10**9, 10**9 + 1, ("value", "1000000000", "1000000001")),
        (np.uint64(2**63), np.uint64(2**63 + 1), ("value", str(2**63), str(2**63 + 1))),
        (np.eye(9), np.eye(9) * np.arange(1, 10), ("value[1, 1]", "1.0", "2.0")),
        (np.zeros(20), np.zeros((20, 1), "f4"), ("value", "float64[20]", "float32[20 1]")),
        ({"k": [Box((1, 2.5))]}, {"k": [Box((1, 2.6))]}, ("value['k'][0].corner[1]", "2.5", "2.6")),
        ({"type": 1}, {"type": 1, "file": 2}, ("value['file']", "nothing", "2")),
        ([1], [1, 2], ("the length of value", "1", "2")),
        (b"abc", b"abd", ("value[2]", "99", "100")),
        (Plain(x=1), Plain(x=2), ("value.x", "1", "2")),
        (1j, 2j, ("value", "1j", "2j")),
        (df.Flag.EOS, df.Flag.SEG, ("value", "Flag EOS", "Flag SEG")),
    ],
)
def test_the_first_difference_is_named(expected, received, found):
    assert difference(expected, received) == found


@pytest.mark.parametrize(
    "make",
    [
        decimal.Decimal,
        datetime.date.fromordinal,
        range,
        lambda n: collections.deque([n]),
        lambda n: 2**80 + n,
    ],
)
def test_other_objects_are_compared_by_what_pickle_would_keep(make):
    assert difference(make(1), make(1)) is None and difference(make(1), make(2))


def test_what_cannot_be_looked_into_is_marked():
    assert len(list(find(take_snapshot({"a": [threading.Lock(), lambda: 0], "b": 1}, {}), "opaque"))) == 2


PIPELINE = """
    import numpy as np
    import dflowc as df

    @df.pyflow(name="../[bold] größe")
    def ramp(n, step):
        return np.arange(20) * step + n

    @df.pyflow(replicas=2, placement="thread")
    def rows(x):
        yield from x.reshape(2, 10)

    @df.pyflow
    def check(row, bad):
        if row[0] == bad:
            raise ValueError("a bad row")
        return {"sum": row.sum()}

    @df.graph
    def pipeline(n, *, step=1.0, bad=-1, name="check"):
        return df.gather(check.options(name=name)(rows(ramp(n, step)), bad))
"""


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `dflowc test`, and gives its status and all that it printed."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a-pipeline.py", PIPELINE)
    write(tmp_path / "in.jsonl", "1\n2\n3\n")

    def run(*arguments, inputs=("-i", "in.jsonl")):
        result = dflowc_here("test", "a-pipeline.py", *inputs, "--golden", "gold", *arguments)
        return result.returncode, result.stdout + result.stderr

    return run


def says(result, status, *fragments):
    assert result[0] == status, result[1]
    for fragment in fragments:
        assert fragment in result[1]


@pytest.mark.any_placement
def test_the_first_node_that_differs_is_named(command, tmp_path):
    says(command(), 1, "io.file_not_found", "--update")
    says(command("--update"), 0, "18 messages of 4 nodes")
    says(command(), 0, "ok")
    says(command("--set", "step=1.000001"), 0)
    says(command("--set", "step=1.000001", "--rtol", "0"), 1)
    says(
        command("--set", "step=2.0"),
        1,
        "../[bold] größe differs in transaction 1, at value[1] (19 of 20 elements)\n  expected  2.0\n  received  3.0",
        "also different: rows, check, gather",
    )
    says(command("--set", "name=Check"), 1, "Check is a new node", "also different: check")
    says(command("--rtol", "nan"), 2)
    says(command(inputs=()), 2)
    for lines in ("1\n2\n4\n", "1\n2\n"):
        write(tmp_path / "in.jsonl", lines)
        says(command(), 1, "the input n is not the recorded one in transaction 3")


@pytest.mark.any_placement
def test_a_failure_that_comes_or_goes_is_a_difference(command):
    command("--update")
    says(command("--set", "bad=12"), 1, "check now fails in transaction 2", "a bad row")
    says(command("--set", "bad=12", "--update"), 0, "1 failed transaction")
    says(command("--set", "bad=12"), 0)
    says(command(), 1, "check no longer fails in transaction 2")


def test_an_update_gives_the_same_bytes_and_touches_only_its_own(command, tmp_path, monkeypatch):
    gold = tmp_path / "gold"
    write(gold / goldens.ARRAYS / "mine.npy", "the user's")
    command("--update")
    first = contents(gold)
    assert not any(str(tmp_path).encode() in content or b"in.jsonl" in content for content in first.values())
    command("--update", "--set", "step=3.0")
    assert len(contents(gold)) == len(first) and contents(gold) != first
    command("--update")
    assert contents(gold) == first

    def fill_up_at_the_index(path, content):
        if path.name == goldens.INDEX:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_whole(path, content)

    with monkeypatch.context() as patch:
        patch.setattr(goldens, "write_whole", fill_up_at_the_index)
        says(command("--update", "--set", "step=3.0"), 1, "cannot write the goldens")
    write(tmp_path / "in.jsonl", "1\n{\n")
    says(command("--update"), 1, "io.parse")
    assert contents(gold) == first


def test_sources_and_windows_are_compared_and_a_gap_is_told(command, tmp_path):
    source = """
        import threading
        import numpy as np
        import dflowc as df

        @df.pyflow
        def numbers(count):
            yield from np.arange(count)

        @df.pyflow
        def lock(x):
            return threading.Lock()

        @df.pyflow
        def store(x) -> None:
            assert x != 1

        @df.graph
        def windows(*, count=5):
            first = numbers(count)
            store(first)
            lock(df.count_batch(df.merge(first, numbers(50)), 2))
    """
    write(tmp_path / "a-pipeline.py", source.replace("x != 1", "True"))
    says(command("--update", inputs=()), 0)
    says(command(inputs=()), 0, "not compared, from lock", "28 values not compared")
    says(
        command("--set", "count=6", inputs=()),
        1,
        "numbers differs in transaction 6, at the number of messages",
    )
    write(tmp_path / "a-pipeline.py", source)
    says(command(inputs=()), 1, "store now fails in transaction 2")


def test_damage_is_found_and_line_ends_are_none(command, tmp_path):
    command("--update")
    gold, chance = tmp_path / "gold", random.Random(0)
    for path in (gold / goldens.INDEX, next((gold / goldens.ARRAYS).iterdir())):
        good = path.read_bytes()
        for place in chance.sample(range(len(good) - 1), 150):
            for bad in (good[:place], flip_a_bit(good, place, chance)):
                path.write_bytes(bad)
                with pytest.raises(df.DflowError, match=r"io\.parse|misconfig\.version"):
                    goldens.read_golden(gold)
        path.write_bytes(good)
    index = gold / goldens.INDEX
    index.write_bytes(b"\xef\xbb\xbf" + index.read_bytes().replace(b"\n", b"\r\n"))
    says(command(), 0)
    path.unlink()
    says(command(), 1, "io.parse")
    index.write_text('{"format_version": 3}')
    with raises("misconfig.version"):
        goldens.read_golden(gold)


@pytest.mark.parametrize("fixture", versions_of("golden"))
def test_goldens_of_each_format_version_pass(fixture, tmp_path):
    unpack(fixture, tmp_path)
    result = dflowc("test", "pipeline.py", "-i", "inputs.jsonl", "--golden", "golden", cwd=tmp_path)
    assert result.returncode == 0, result


@pytest.mark.parametrize(
    "wiring", ["check(left()), scale(right(), k)", "scale(check(df.merge(left(), right())), k)"]
)
def test_a_failure_hides_nothing_of_another_source_with_the_same_id(tmp_path, wiring):
    source = write(
        tmp_path / "two-sources.py",
        f"""
        import dflowc as df

        left = df.pyflow(lambda: (yield from (1, 2, 3)), name="left")
        right = df.pyflow(lambda: (yield from (4, 5, 6)), name="right")
        check = df.pyflow(lambda x: 1 // (x - 2) and x or x, name="check")
        scale = df.pyflow(lambda x, k: x * k if x == 5 else x, name="scale")

        @df.graph
        def two(*, k=1):
            return {wiring}
        """,
    )
    arguments = ("test", source, "--golden", tmp_path / "golden")
    assert dflowc_here(*arguments, "--update").returncode == 0
    changed = dflowc_here(*arguments, "--set", "k=100")
    assert changed.returncode == 1 and "scale differs in transaction 2 of stream 1" in changed.stdout
