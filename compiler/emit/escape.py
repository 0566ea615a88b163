"""Users' text, as text in C++ and CMake."""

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


def comment(text: str) -> str:
    """For the middle of a one-line comment, which a line break or a backslash could end or extend."""
    return "".join(letter if letter.isprintable() and letter != "\\" else "?" for letter in text)


def cmake_string(text: str) -> str:
    return '"' + re.sub(r'([\\"$;])', r"\\\1", text).replace("\n", "\\n") + '"'


def slug(text: str) -> str:
    """ASCII letters, digits and underscores: safe in a file name, a target or an identifier."""
    plain = unicodedata.normalize("NFKD", text.replace("ß", "ss")).encode("ascii", "ignore").decode()
    return re.sub(r"[^A-Za-z0-9]+", "_", plain).strip("_")[:60] or "udf"
