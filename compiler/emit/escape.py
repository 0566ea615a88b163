"""Users' text, as text in C++, CMake and DOT."""

import html
import math
import re
import unicodedata

_ESCAPES = {"\n": "\\n", **{letter: f"\\{letter}" for letter in '"\\?'}}


def cpp_string(text: str) -> str:
    # Octal, since a hexadecimal escape would swallow the digits after it. "?" could begin a trigraph.
    escaped = (
        _ESCAPES.get(chr(byte)) or (chr(byte) if 32 <= byte < 127 else f"\\{byte:03o}")
        for byte in text.encode(errors="surrogateescape")
    )
    return f'"{"".join(escaped)}"'


def c_literal(value: object) -> str:
    """A string, a number, a bool or an enumerator as a constant expression of C."""
    if isinstance(value, str):
        return cpp_string(value)
    if isinstance(value, float) and not math.isfinite(value):
        return repr(value).upper().replace("INF", "INFINITY")
    if isinstance(value, int):
        # C reads the least int64 as the negation of a number that is too large.
        return "INT64_MIN" if value == -(2**63) else str(value).lower()
    return str(value)


def comment(text: str) -> str:
    """Text that is safe inside a one-line comment, which a line break or a backslash could end or extend."""
    return "".join(letter if letter.isprintable() and letter != "\\" else "?" for letter in text)


def cmake_string(text: str) -> str:
    return '"' + re.sub(r'([\\"$;])', r"\\\1", text).replace("\n", "\\n") + '"'


def dot_text(text: str) -> str:
    """Text for an HTML-like label, in which Graphviz still expands \\N, and refuses control characters and blanks."""
    visible = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)
    escaped = html.escape(visible if visible.strip() else repr(visible))
    # It takes a "]" alone between two tags for a syntax error.
    return escaped.replace("\\", "\\\\").replace("]", "&#93;")


def slug(text: str) -> str:
    """ASCII letters, digits and underscores: safe in a file name, a target or an identifier."""
    plain = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:60] or "udf"
