"""Any text gives each parser of ours a result that means it, or a refusal. test_exec.py damages .npy files."""

import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

import dflowc as df
from dflowc._launch.deploy import parse_ranges
from dflowc.compiler.specs import parse_shape

fuzzed = settings(max_examples=400, derandomize=True, database=None, deadline=None)


def texts_of(*pieces):
    return st.text() | st.lists(st.sampled_from([*pieces, *"019 \t\n\0-,²٣\ufeff\ud800", "9" * 5000])).map(
        "".join
    )


@fuzzed
@given(texts_of("h", "größe", "*", "...", "_", "9223372036854775808"))
def test_shape_strings(text):
    try:
        shape = parse_shape(text)
    except df.DflowError as error:
        assert error.code == "misconfig.option"
    else:
        assert len(shape) == len(text.split()) <= 32 and parse_shape(" ".join(map(str, shape))) == shape
        assert all(size.isidentifier() if isinstance(size, str) else 0 <= size < 2**63 for size in shape)


@fuzzed
@given(texts_of("65535", "65536", "0-3", "+", "1e3", "_"))
def test_device_ranges(text):
    with contextlib.suppress(ValueError):
        numbers = parse_ranges(text)
        assert len(set(numbers)) == len(numbers) > 0 and 0 <= min(numbers) <= max(numbers) < 2**16
        assert text.isascii()


@fuzzed
@given(st.lists(st.integers(0, 60), min_size=1, unique=True))
def test_device_ranges_give_their_numbers_in_their_order(tens):
    text = " , ".join(f"{10 * ten}-{10 * ten + 2}" if ten % 2 else str(10 * ten) for ten in tens)
    assert parse_ranges(text) == tuple(10 * ten + more for ten in tens for more in range(3 if ten % 2 else 1))
