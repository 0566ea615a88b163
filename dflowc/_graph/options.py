"""A UDF's options, and what each may be."""

import difflib
from collections.abc import Callable, Mapping
from typing import Any

from dflowc._errors import DflowError
from dflowc._run.limits import MAX_QUEUE_DEPTH

MAX_OUTPUTS = 1024

Options = Mapping[str, Any]


def _is_count(value: Any, low: int, high: int) -> bool:
    return type(value) is int and low <= value <= high


def _is_outputs(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(
            isinstance(proc, str) and _is_count(count, 0, MAX_OUTPUTS) for proc, count in value.items()
        )
    return _is_count(value, 0, MAX_OUTPUTS)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and value.isprintable() and value.strip() != ""


_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "name": (_is_name, "one line of text"),
    "outputs": (_is_outputs, f"an int from 0 to {MAX_OUTPUTS}, or a dict of those by proc"),
    "queue_depth": (
        lambda value: _is_count(value, 1, MAX_QUEUE_DEPTH),
        f"an int from 1 to {MAX_QUEUE_DEPTH:,}",
    ),
    "catch_exceptions": (lambda value: isinstance(value, bool), "True or False"),
}

# Options of which this version has only the default.
_FIXED: dict[str, Any] = {
    "native": False,
    "placement": "thread",
    "replicas": 1,
    "restarts": 0,
    **dict.fromkeys(("group", "batch", "align", "balance", "env", "resources", "models")),
}


def check_options(given: Options, udf: str | None) -> dict[str, Any]:
    """The options that make a difference. None stands for the default."""

    def refuse(problem: str, hint: str | None = None) -> DflowError:
        return DflowError("misconfig.option", f"{udf}: {problem}" if udf else problem, node=udf, hint=hint)

    for name, value in given.items():
        if name in _FIXED:
            if value is not None and (type(value) is not type(_FIXED[name]) or value != _FIXED[name]):
                hint = f"this version has only {name}={_FIXED[name]!r}"
                raise refuse(f"{name}={value!r} is not available", hint)
        elif name not in _CHECKS:
            close = difflib.get_close_matches(name, [*_CHECKS, *_FIXED], n=1)
            raise refuse(f"there is no option {name!r}", f"did you mean {close[0]}?" if close else None)
        elif value is not None and not _CHECKS[name][0](value):
            raise refuse(f"{name} must be {_CHECKS[name][1]}, not {value!r}")
    return {name: value for name, value in given.items() if name in _CHECKS}


def output_count(options: Options, proc: str) -> int | None:
    outputs = options.get("outputs")
    return outputs.get(proc) if isinstance(outputs, Mapping) else outputs
