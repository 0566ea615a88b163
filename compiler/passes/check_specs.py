"""Finds edges whose two specs no message could meet. Sizes that are known flow down through names."""

from dflowc import _spec
from dflowc._errors import DflowError
from dflowc._spec import Spec
from dflowc.compiler import ir
from dflowc.compiler.wiring import Source, Step, Wiring


def check_specs(wiring: Wiring) -> list[DflowError]:
    return _follow(wiring)[1]


def known_specs(wiring: Wiring) -> list[Spec | None]:
    """By stream, of one message."""
    return _follow(wiring)[0]


def _follow(wiring: Wiring) -> tuple[list[Spec | None], list[DflowError]]:
    known = [source.port.spec for source in wiring.sources]
    errors = []
    for step in wiring.steps:
        named_sizes: dict[str, int] = {}
        for argument in step.call.arguments:
            port = step.parameter(argument)
            given = None if argument.stream is None else known[argument.stream]
            if argument.stream is None or port.spec is None or given is None:
                continue
            if not _may_meet(of_member(step, port.spec), given, named_sizes):
                errors.append(_mismatch(step, port, wiring.sources[argument.stream], given, named_sizes))
        for stream in step.outputs:
            spec = known[stream]
            known[stream] = spec and of_member(step, _spec.with_sizes(spec, named_sizes))
    return known, errors


def of_member(step: Step, spec: Spec) -> Spec:
    """A batched node's specs describe the batch."""
    sizes = _spec.sizes(spec)
    return _spec.from_parts(_spec.dtype_name(spec), sizes[1:]) if step.node.batch and sizes else spec


def _dtypes_differ(wanted: Spec, given: Spec) -> bool:
    first, second = _spec.dtype_name(wanted), _spec.dtype_name(given)
    return first is not None and second is not None and not _spec.dtypes_overlap(first, second)


def _may_meet(wanted: Spec, given: Spec, named_sizes: dict[str, int]) -> bool:
    if _dtypes_differ(wanted, given):
        return False
    wanted_sizes, given_sizes = _spec.sizes(wanted), _spec.sizes(given)
    if wanted_sizes is None or given_sizes is None:
        return True
    if len(wanted_sizes) != len(given_sizes):
        return False
    given_names: dict[str, int] = {}
    for want, have in zip(wanted_sizes, given_sizes, strict=True):
        if isinstance(have, int):
            if have != (named_sizes.setdefault(want, have) if isinstance(want, str) else want):
                return False
        elif isinstance(want, int) and given_names.setdefault(have, want) != want:
            return False
    return True


def _at(label: str, location: ir.Location | None) -> str:
    return f"{label}, {location}" if location else label


def _mismatch(
    step: Step, port: ir.Port, source: Source, given: Spec, named_sizes: dict[str, int]
) -> DflowError:
    assert port.spec is not None
    lines = [
        _spec.compare(
            (str(port.spec), _at(f"{step.label}({port.name})", step.proc.location)),
            (str(given), _at(source.label, source.location)),
        ),
        *(f"{name} is {size} in this call" for name, size in named_sizes.items()),
        *([f"wired at {step.call.location}"] if step.call.location else []),
    ]
    way = "x.astype(...)" if _dtypes_differ(port.spec, given) else "x.reshape(...) or x.transpose(...)"
    return DflowError(
        "misconfig.type",
        f"{step.label} cannot take what {source.label} gives",
        node=step.node.name,
        detail="\n".join(lines),
        hint=f"convert between them, e.g. with {way}",
        facts={"expected": str(port.spec), "received": str(given)},
    )
