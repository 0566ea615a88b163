"""The JSON objects of a bundle, as types that msgspec checks. docs/bundle.md describes them.

Versions 2 and 3 only added fields that may be absent, so these types read every version.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from dflowc.compiler.options import MAX_PORTS
from dflowc.compiler.values import Order

# Text that can become a C string: it has no NUL, and no surrogate but those that stand for a file name's bytes.
Text = Annotated[str, Meta(pattern=r"\A[^\x00\ud800-\udc7f\udd00-\udfff]*\Z")]
Index = Annotated[int, Meta(ge=0)]
Digest = Annotated[str, Meta(pattern=r"\A[0-9a-f]+\Z")]
# A path below the bundle's folder, with no "." or ".." in it.
Place = Annotated[str, Meta(pattern=r"\A(?!(.*/)?\.{0,2}(/|\Z))[^\x00]+\Z")]


class _Object(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A misspelt key is refused, since ignoring it would silently give its field the default."""


class Spec(_Object):
    dtype: Text | None
    shape: tuple[Index | str, ...] | None


class Port(_Object):
    name: Text = ""
    spec: Spec | None = None
    optional: bool = False
    is_list: bool = field(default=False, name="list")
    item: "Port | None" = None


class Proc(_Object):
    name: Text
    parameters: tuple[Port, ...]
    outputs: Annotated[tuple[Port, ...], Meta(max_length=MAX_PORTS)]
    generator: bool = False
    queues: bool = False
    low_level: bool = False
    is_async: bool = field(default=False, name="async")


class Link(_Object):
    digest: Digest
    feeds: Annotated[tuple[Index, ...], Meta(min_length=1)]


class Config(_Object, kw_only=True):
    name: Text
    kind: Literal["python_function", "python_class", "native", "cpp", "builtin"]
    source: str | None = None
    digest: Digest | None = None
    fused: tuple[Link, ...] = ()
    procs: Annotated[tuple[Proc, ...], Meta(min_length=1)]


class Node(_Object):
    """Its options lie beside these fields, and `compiler/options.py` checks them."""

    name: str
    udf: str
    attributes: dict[Text, Any] = field(default_factory=dict)
    models: tuple[Text, ...] = ()


class Argument(_Object, kw_only=True):
    stream: Index | None = None
    parameter: Index
    keyword: Text | None = None


class Call(_Object):
    node: str
    proc: str
    arguments: tuple[Argument, ...]


class Graph(_Object):
    name: Text
    inputs: Annotated[tuple[Port, ...], Meta(max_length=MAX_PORTS)]
    nodes: tuple[dict[str, Any], ...]
    calls: tuple[Call, ...]
    outputs: Annotated[tuple[Index, ...], Meta(max_length=MAX_PORTS)]
    returns: Literal["nothing", "stream", "tuple", "dict"]
    output_keys: tuple[str, ...] = ()
    order: Order = "run"


class UdfEntry(_Object):
    id: Text
    folder: Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_]+\Z")]


class GraphFile(_Object):
    name: str
    main: str | None
    udfs: tuple[UdfEntry, ...]
    graphs: tuple[Graph, ...]
    called: tuple[str, ...] = ()


class Manifest(_Object):
    python: str
    # The digest of each file under build/.
    sha256: dict[Place, Digest]
    # The `codec.content_digest` of graph.json and of each config.json. Version 1 has none.
    built_from: dict[Place, Digest] | None = None
