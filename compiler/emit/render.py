"""The templates' environment."""

import functools
from typing import TYPE_CHECKING, Any

from dflowc.compiler.emit import escape
from dflowc.compiler.origins import PACKAGE

if TYPE_CHECKING:
    import jinja2


@functools.cache
def _environment() -> "jinja2.Environment":
    # Imported here, since a program that only loads bundles never needs it.
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(PACKAGE / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(
        c=escape.c_literal,
        cpp=escape.cpp_string,
        cmake=escape.cmake_string,
        comment=escape.comment,
        dot=escape.dot_text,
    )
    environment.filters["kind"] = lambda value: type(value).__name__.lstrip("_")
    return environment


def render(template: str, **values: Any) -> bytes:
    return _environment().get_template(f"{template}.j2").render(values).encode(errors="surrogateescape")
