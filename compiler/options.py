"""Every option, declared once. Code, the deploy file and bundles are all checked against this schema.

To add an option of a node, add a field to `NodeOptions`. Decorators, `.options()`, the deploy file, bundles and
`describe()` follow from it. If the C runtime is to read it, add a field to dfrt_node_desc, and set that in `descriptors.py`.
Options that are wrong only in combination are found by `passes/check_options.py`.
"""

import dataclasses
import difflib
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta

from dflowc.compiler.specs import MAX_RANK
from dflowc.compiler.values import MAX_QUEUE_DEPTH, Align, Batch

# The streams that a call or a graph takes, or gives.
MAX_PORTS = 1024
MAX_REPLICAS = 1024
MAX_BATCH_SIZE = 2**20
MAX_RESTARTS = 2**31 - 1
# Well within the range of the runtime's clock.
MAX_SECONDS = 10**9
DEFAULT_IDLE = 300.0

# The arguments of ray.remote(), and the resources that they stand for.
_RESOURCE_ALIASES = {"num_cpus": "CPU", "num_gpus": "GPU"}

# The upper bound refuses infinity, and either bound refuses NaN.
_Amount = Annotated[float, Meta(ge=0, le=sys.float_info.max)]
_BatchSize = Annotated[int, Meta(ge=1, le=MAX_BATCH_SIZE)]
_QueueDepth = Annotated[int, Meta(ge=1, le=MAX_QUEUE_DEPTH)]
_PortCount = Annotated[int, Meta(ge=0, le=MAX_PORTS)]
_EnvName = Annotated[str, Meta(pattern=r"\A[^=\x00]+\Z")]
_EnvValue = Annotated[str, Meta(pattern=r"\A[^\x00]*\Z")]


class OptionError(ValueError):
    """A refused option. The caller adds where it was given: a UDF's name, or a place in a file."""

    def __init__(self, problem: str, hint: str | None = None) -> None:
        super().__init__(problem)
        self.hint = hint


def require_known(given: Collection[str], known: Collection[str], noun: str) -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"there are: {', '.join(known)}"
            raise OptionError(f"there is no {noun} {name!r}", hint)


def without_numpy(value: Any) -> Any:
    """Turns NumPy scalars into Python numbers, so that an option can be computed with NumPy."""
    if isinstance(value, Mapping):
        return {key: item.item() if isinstance(item, np.generic) else item for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value


@dataclass(frozen=True)
class Option:
    # The type that msgspec converts its value to.
    schema: Any
    # Completes "<name> must be ...".
    wanted: str
    # A condition that the type cannot express.
    holds: Callable[[Any], bool] = lambda value: True
    # The class that code gives it as, such as df.Batch. A file has an object of the same fields.
    record: type[Any] | None = None

    def refusal(self, name: str, given: Any) -> OptionError:
        return OptionError(f"{name} must be {self.wanted}, not {given!r:.200}")

    def check(self, name: str, given: Any, *, is_json: bool = False) -> Any:
        """The value as code would give it, in plain Python types. Raises OptionError."""
        value = given
        if self.record and is_json and isinstance(given, dict):
            require_known(given, self.schema.__struct_fields__, "key")
        elif self.record:
            value = dataclasses.asdict(given) if isinstance(given, self.record) else None
        try:
            value = msgspec.convert(without_numpy(value), self.schema)
        except ValueError:
            raise self.refusal(name, given) from None
        if not self.holds(value):
            raise self.refusal(name, given)
        return self.record(**msgspec.structs.asdict(value)) if self.record else value


def count(low: int, high: int) -> Option:
    return Option(Annotated[int, Meta(ge=low, le=high)], f"an int from {low:,} to {high:,}")


def _one_of(*words: str) -> Option:
    quoted = [f'"{word}"' for word in words]
    return Option(Literal[words], f"{', '.join(quoted[:-1])} or {quoted[-1]}")


def is_name(text: str) -> bool:
    return text.isprintable() and text.strip() != ""


def _are_resources(amounts: Mapping[str, float]) -> bool:
    names = {_RESOURCE_ALIASES.get(name, name) for name in amounts}
    return len(names) == len(amounts) and all(map(is_name, names))


class _Batch(msgspec.Struct, forbid_unknown_fields=True):
    max_size: _BatchSize
    timeout: _Amount = Batch.timeout
    retry: bool | None = Batch.retry


class _Align(msgspec.Struct, forbid_unknown_fields=True):
    timeout: _Amount | None = Align.timeout
    max_cache: _QueueDepth = Align.max_cache
    drop: bool = Align.drop


_FLAG = Option(bool, "True or False")
_SECONDS = Option(Annotated[float, Meta(gt=0, le=MAX_SECONDS)], f"seconds above 0, up to {MAX_SECONDS:,}")
_NAME = Option(str, "one line of text", is_name)
_BATCH = Option(
    _Batch,
    f"a df.Batch with a max_size from 1 to {MAX_BATCH_SIZE:,}, a timeout from 0, and a retry of True, False or None",
    record=Batch,
)
# The arguments of df.batched.
BATCH_SIZE = count(1, MAX_BATCH_SIZE)
DELAY = Option(_Amount, "seconds from 0")
_ALIGN = Option(
    _Align, f"a df.Align with a timeout from 0 and a max_cache from 1 to {MAX_QUEUE_DEPTH:,}", record=Align
)
_ENV = Option(dict[_EnvName, _EnvValue], "a dict of names to str")
_RESOURCES = Option(
    dict[str, _Amount], 'a dict of names to amounts from 0, such as {"GPU": 1}', _are_resources
)
# The front end checks the values, since only it knows what a model is.
MODELS = Option(
    dict[str, Any], "a dict of names to df.onnx_model(...)", lambda models: all(map(is_name, models))
)


def _field(default: Any, option: Option, *, is_deployable: bool = True) -> Any:
    """`is_deployable` says whether a deploy file may override it."""
    return dataclasses.field(default=default, metadata={"option": option, "is_deployable": is_deployable})


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """The options that a node of the IR has, and that a bundle stores. A dict is kept as its sorted pairs."""

    queue_depth: int | None = _field(None, count(1, MAX_QUEUE_DEPTH))
    catch_exceptions: bool = _field(False, _FLAG, is_deployable=False)
    replicas: int = _field(1, count(1, MAX_REPLICAS))
    # How many calls a replica has in flight, and how many transactions may be inside an object whose procs feed
    # each other. None stands for the default; see passes/find_loops.py.
    concurrency: int | None = _field(None, count(1, MAX_QUEUE_DEPTH), is_deployable=False)
    call_timeout: float | None = _field(None, _SECONDS)
    batch: Batch | None = _field(None, _BATCH)  # noqa: RUF009
    align: Align | None = _field(None, _ALIGN)  # noqa: RUF009
    balance: str | None = _field(None, _one_of("stream", "scatter", "gather"))
    # "stream" gives a class one object for each stream_id, which is closed after `idle` seconds without work.
    per: str | None = _field(None, Option(Literal["stream"], '"stream"'), is_deployable=False)
    idle: float | None = _field(None, Option(_Amount, "seconds above 0", lambda seconds: seconds > 0))
    placement: str = _field("thread", _one_of("thread", "process", "ray"))
    group: str | None = _field(None, _NAME)
    restarts: int = _field(0, count(0, MAX_RESTARTS))
    env: tuple[tuple[str, str], ...] = _field((), _ENV)
    resources: tuple[tuple[str, float], ...] = _field((), _RESOURCES)
    # The device of a PyTorch module.
    device: str | None = _field(None, _one_of("npu", "cuda", "cpu", "auto"), is_deployable=False)


_FIELDS = dataclasses.fields(NodeOptions)
DEFAULTS: Mapping[str, Any] = {each.name: each.default for each in _FIELDS}
DEPLOYABLE = tuple(each.name for each in _FIELDS if each.metadata["is_deployable"])

# Everything that code may give. The first four shape the UDF itself, so only code gives them.
_OPTIONS: Mapping[str, Option] = {
    "name": _NAME,
    "outputs": Option(
        _PortCount | dict[str, _PortCount], f"an int from 0 to {MAX_PORTS:,}, or a dict of those by proc"
    ),
    "native": _FLAG,
    "models": MODELS,
    **{each.name: each.metadata["option"] for each in _FIELDS},
}

# The arguments of df.count_batch and df.time_batch, which become their nodes' attributes.
_WINDOWS: Mapping[str, Mapping[str, Option]] = {
    "count_batch": {
        "batch_size": count(1, MAX_BATCH_SIZE),
        "timeout": Option(_Amount | None, "None or seconds from 0"),
        "padding": _FLAG,
        "slide_stride": Option(Annotated[int, Meta(ge=0)], "from 0 to batch_size"),
    },
    "time_batch": {
        "window": Option(
            Annotated[float, Meta(le=sys.float_info.max)],
            "seconds above 0, or -1",
            lambda seconds: seconds > 0 or seconds == -1,
        ),
        "batch_dim": Option(Annotated[int, Meta(ge=-1, lt=MAX_RANK)], "an axis, or -1"),
        "drop_remainder": _FLAG,
    },
}
# An attribute cannot be None, so a window without a timeout has this one.
_NO_TIMEOUT = -1.0


def check(given: Mapping[str, Any], *, is_json: bool = False) -> dict[str, Any]:
    """The options, each as code would give it. None stands for the default. Raises OptionError."""
    require_known(given, _OPTIONS, "option")
    return {
        name: None if value is None else _OPTIONS[name].check(name, value, is_json=is_json)
        for name, value in given.items()
    }


def to_fields(checked: Mapping[str, Any]) -> dict[str, Any]:
    """The checked options that are fields of `NodeOptions`, in the form that they have there."""
    fields = {}
    for name in checked.keys() & DEFAULTS:
        value = DEFAULTS[name] if checked[name] is None else checked[name]
        if isinstance(value, Mapping):
            aliases = _RESOURCE_ALIASES if name == "resources" else {}
            value = tuple(sorted((aliases.get(key, key), item) for key, item in value.items()))
        fields[name] = value
    return fields


def from_fields(node: NodeOptions) -> dict[str, Any]:
    """The options that are not at their defaults, each as code would give it."""
    values = {name: getattr(node, name) for name in DEFAULTS}
    return {
        name: dict(value) if isinstance(value, tuple) else value
        for name, value in values.items()
        if value != DEFAULTS[name]
    }


def window_attributes(kind: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of the window that has these arguments. Raises OptionError."""
    checked = {name: option.check(name, arguments[name]) for name, option in _WINDOWS[kind].items()}
    if checked.get("slide_stride", 0) > checked.get("batch_size", 0):
        raise OptionError(f"slide_stride must be from 0 to batch_size, not {checked['slide_stride']}")
    return {name: _NO_TIMEOUT if value is None else value for name, value in checked.items()}


def check_window_attributes(kind: str, attributes: Mapping[str, Any]) -> None:
    """Raises OptionError unless `window_attributes` could have given these."""
    arguments = {name: attributes.get(name) for name in _WINDOWS[kind]}
    if arguments.get("timeout") == _NO_TIMEOUT:
        arguments["timeout"] = None
    # By repr, since C++ does not read an int as a float.
    if repr(sorted(window_attributes(kind, arguments).items())) != repr(sorted(attributes.items())):
        raise OptionError(f"{dict(attributes)!r:.200} are not the attributes of a {kind}")
