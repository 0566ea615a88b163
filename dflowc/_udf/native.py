"""`native=True`: a function with its constants, as the kernel that it traces to."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

from dflowc._base.stacks import last_user_line
from dflowc._udf import recorder as recording
from dflowc._udf.code import Code, Stored
from dflowc._udf.options import Options
from dflowc._udf.recorder import LiveArgument, Stream, wiring_error
from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError, summarize, user_traceback
from dflowc.compiler.native.tensors import Kernel, Tensor
from dflowc.compiler.native.tracing.session import Refusal
from dflowc.compiler.native.tracing.trace import Given, trace


class NativeCode(Code):
    """A traced kernel. Its proc has one parameter for each argument of the call that it was traced for."""

    def __init__(self, udf: ir.NativeUdf, stored: Stored | None = None, origin: Hashable = None) -> None:
        self.origin = origin
        self.name = udf.name
        self.key = (udf.digest, udf.procs, stored and stored.library)
        self.stored = stored
        self._udf = udf

    @property
    def proc(self) -> ir.Proc:
        return self._udf.procs[0]

    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Takes only streams, since the constants are compiled in."""
        recorder = recording.active.get()
        assert recorder is not None
        places = [at for at, port in enumerate(self.proc.parameters) if port.spec]
        if kwargs or len(args) != len(places):
            raise wiring_error(f"{self.name} takes {len(places)} stream(s) and nothing else", node=self.name)
        node = recorder.add_node(self, options)
        return recording.as_result(recorder.add_call(node, self.proc, list(map(LiveArgument, args, places))))

    def fixed_inputs(self) -> list[str]:
        return [port.name for port in self.proc.parameters if port.spec]

    def default_procs(self, options: Options) -> list[ir.Proc]:
        return [self.proc]

    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf:
        return dataclasses.replace(self._udf, id=udf_id)


def compile_call(code: Code, proc: ir.Proc, arguments: Sequence[LiveArgument]) -> NativeCode:
    name, function = code.name, code.target
    assert function is not None
    proc = _with_sizes_of_constants(proc, arguments)
    ports = [proc.parameters[each.parameter] for each in arguments]
    given = [
        Given(port.name, each.keyword, port.spec, isinstance(each.value, Stream), each.value)
        for each, port in zip(arguments, ports, strict=True)
    ]
    if optional := next(
        (port for port, each in zip(ports, given, strict=True) if each.is_stream and port.optional), None
    ):
        message = f"{name} may be given None for {optional.name}, at {proc.location}"
        raise DflowError(
            "build.unsupported", message, node=name, hint="native code takes only arrays: drop the `| None`"
        )
    kernel = _traced(name, function, proc, given)
    parameters = tuple(
        port if each.is_stream else ir.Port(port.name) for port, each in zip(ports, given, strict=True)
    )
    outputs = tuple(_output(tensor, at) for at, tensor in enumerate(kernel.outputs))
    procs = (ir.Proc(ir.CALL, parameters, outputs, proc.location),)
    source_name = Path(proc.location.file).name if proc.location else "a library"
    return NativeCode(
        ir.NativeUdf(name, name, procs, source_name, kernel.digest(), (), (kernel,), proc.location),
        origin=code.key,
    )


def _with_sizes_of_constants(proc: ir.Proc, arguments: Sequence[LiveArgument]) -> ir.Proc:
    """Where a constant argument fixes a named size, substitutes it in the specs of the streams and results too."""
    named_sizes: dict[str, int] = {}
    for each in arguments:
        if not isinstance(each.value, Stream) and (spec := proc.parameters[each.parameter].spec):
            specs.accepts(spec, each.value, named_sizes)

    def fix(port: ir.Port) -> ir.Port:
        return dataclasses.replace(port, spec=port.spec and specs.with_sizes(port.spec, named_sizes))

    return dataclasses.replace(
        proc, parameters=tuple(map(fix, proc.parameters)), outputs=tuple(map(fix, proc.outputs))
    )


def _traced(name: str, function: Callable[..., Any], proc: ir.Proc, given: list[Given]) -> Kernel:
    token = recording.active.set(None)
    try:
        return trace(name, function, given, [port.spec for port in proc.outputs])
    except Refusal as refusal:
        message = f"{name} {refusal}, at {last_user_line(refusal) or proc.location}"
        detail = _user_frames(refusal)
        raise DflowError(refusal.code, message, node=name, detail=detail, hint=refusal.hint) from None
    except Exception as error:
        message = f"{name} raised {summarize(error)}, at {last_user_line(error) or proc.location}"
        hint = "it was run on symbolic arrays: correct that line, or see docs/native.md for what is covered"
        raise DflowError(
            "build.unsupported", message, node=name, detail=user_traceback(error), hint=hint
        ) from error
    finally:
        recording.active.reset(token)


def _user_frames(refusal: Refusal) -> str:
    """The user's traceback without its heading, or its last line, which names a private exception."""
    return "\n".join(line[2:] for line in user_traceback(refusal).splitlines() if line.startswith("  "))


def _output(tensor: Tensor, index: int) -> ir.Port:
    """A port with the traced dtype and shape, so that its readers are checked even if it has no annotation."""
    names: dict[Any, str] = {}
    sizes = tuple(
        extent.attr if extent.op in ("const", "size") else names.setdefault(extent, f"_{index}_{len(names)}")
        for extent in tensor.shape
    )
    return ir.Port(spec=specs.from_parts(tensor.dtype, sizes))
