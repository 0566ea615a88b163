"""Finds edges whose two specs no message could meet. Sizes that are known flow down through names."""

from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError
from dflowc.compiler.port_spec import PortSpec
from dflowc.compiler.specs import Spec
from dflowc.compiler.wiring import Source, Step, Wiring


def check_specs(wiring: Wiring) -> list[DflowError]:
    return _follow(wiring)[1]


def known_specs(wiring: Wiring) -> list[Spec | None]:
    """For each stream, what is known of one of its messages, if that is an array."""
    return [each.spec if each and each.depth == 0 else None for each in _follow(wiring)[0]]


def spec_of(port: ir.Port) -> PortSpec | None:
    """The port's spec, together with the lists around it."""
    if port.spec is not None:
        return PortSpec((specs.dtype_name(port.spec), specs.sizes(port.spec)), (port.optional,))
    item = spec_of(port.item) if port.item else None
    return PortSpec(item.parts, (port.optional, *item.allows_none)) if item else None


def _follow(wiring: Wiring) -> tuple[list[PortSpec | None], list[DflowError]]:
    known = [spec_of(source.port) for source in wiring.sources]
    errors = []
    for step in wiring.steps:
        named_sizes: dict[str, int] = {}
        for argument in step.call.arguments:
            port = step.parameter(argument)
            declared, given = spec_of(port), None if argument.stream is None else known[argument.stream]
            if argument.stream is None or declared is None or given is None:
                continue
            wanted = declared.of_member() if step.node.batch else declared
            # An array may stand for the list of its rows, which only the run can tell.
            if wanted.depth > given.depth:
                continue
            # The names in a list are each item's own.
            sizes = dict(named_sizes) if wanted.depth else named_sizes
            if wanted.depth < given.depth or not _may_meet(wanted.spec, given.spec, sizes):
                errors.append(_mismatch(step, port, wiring.sources[argument.stream], given, sizes))
        for stream in step.outputs:
            known[stream] = _given_by(step, known[stream], named_sizes)
        if step.kind == "gather" and (item := known[step.streams[0]]):
            known[step.outputs[0]] = PortSpec(item.parts, (False, *item.allows_none))
        if step.kind == "select":
            known[step.outputs[0]] = known[step.streams[0]]
    return known, errors


def _given_by(step: Step, declared: PortSpec | None, named_sizes: dict[str, int]) -> PortSpec | None:
    if declared is None:
        return None
    sized = specs.with_sizes(declared.spec, named_sizes)
    given = declared._replace(parts=(specs.dtype_name(sized), specs.sizes(sized)))
    return given.of_member() if step.node.batch else given


def of_member(step: Step, spec: Spec) -> Spec:
    """The spec of one member. A batched node's own specs describe the whole batch."""
    sizes = specs.sizes(spec)
    return specs.from_parts(specs.dtype_name(spec), sizes[1:]) if step.node.batch and sizes else spec


def _dtypes_differ(wanted: Spec, given: Spec) -> bool:
    first, second = specs.dtype_name(wanted), specs.dtype_name(given)
    return first is not None and second is not None and not specs.dtypes_overlap(first, second)


def _may_meet(wanted: Spec, given: Spec, named_sizes: dict[str, int]) -> bool:
    if _dtypes_differ(wanted, given):
        return False
    wanted_sizes, given_sizes = specs.sizes(wanted), specs.sizes(given)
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
    step: Step, port: ir.Port, source: Source, given: PortSpec, named_sizes: dict[str, int]
) -> DflowError:
    wanted = spec_of(port)
    assert wanted is not None
    lines = [
        specs.compare(
            (str(wanted), _at(f"{step.label}({port.name})", step.proc.location)),
            (str(given), _at(source.label, source.location)),
        ),
        *(f"{name} is {size} in this call" for name, size in named_sizes.items()),
        *([f"wired at {step.call.location}"] if step.call.location else []),
    ]
    way = "x.astype(...)" if _dtypes_differ(wanted.spec, given.spec) else "x.reshape(...) or x.transpose(...)"
    if given.depth > wanted.depth:
        way = "np.stack(x)"
    return DflowError(
        "misconfig.type",
        f"{step.label} cannot take what {source.label} gives",
        node=step.node.name,
        detail="\n".join(lines),
        hint=f"convert between them, e.g. with {way}",
        facts={"expected": str(wanted), "received": str(given)},
    )
