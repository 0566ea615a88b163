"""The C++ wrapper of a Python UDF. It depends on the signature alone."""

import functools

from msgspec import Struct

from dflowc.compiler import ir, specs
from dflowc.compiler.emit.escape import slug
from dflowc.compiler.emit.render import render


class _Axis(Struct, frozen=True):
    # The size, or the index of the name.
    value: int
    name: str | None


class _Check(Struct, frozen=True):
    constant: str
    text: str
    dtype: str
    dtype_name: str | None
    axes: tuple[_Axis, ...] | None
    allows_none: bool


class _Port(Struct, frozen=True):
    name: str
    check: _Check | None


class _Proc(Struct, frozen=True):
    name: str
    namespace: str
    signature: str
    size_name_count: int
    takes_queues: bool
    parameters: tuple[_Port, ...]
    outputs: tuple[_Port, ...]


def _port(port: ir.Port, constant: str, size_names: dict[str, int]) -> _Port:
    if port.spec is None:
        return _Port(port.name, None)
    axes = None
    if (sizes := specs.sizes(port.spec)) is not None:
        axes = tuple(
            _Axis(size_names.setdefault(size, len(size_names)), size)
            if isinstance(size, str)
            else _Axis(size, None)
            for size in sizes
        )
    name = specs.dtype_name(port.spec)
    dtype = f"DFLOW_{name.upper()}" if name in specs.DTYPES else "DFLOW_DTYPE_OTHER"
    return _Port(port.name, _Check(constant, str(port.spec), dtype, name, axes, port.optional))


def _signature(udf: ir.PythonUdf, proc: ir.Proc) -> str:
    name = f"{udf.name}.{proc.name}" if udf.is_class else udf.name
    parameters = ", ".join(
        f"{port.name}: {port.spec}" if port.spec else port.name for port in proc.parameters
    )
    outputs = ", ".join(str(port.spec or "any") for port in proc.outputs)
    return f"{name}({parameters}) {'yields' if proc.is_generator else '->'} ({outputs})"


def _proc(udf: ir.PythonUdf, index: int, proc: ir.Proc) -> _Proc:
    names: dict[str, int] = {}
    parameters = tuple(_port(port, f"kInput{at}", names) for at, port in enumerate(proc.parameters))
    outputs = tuple(_port(port, f"kOutput{at}", names) for at, port in enumerate(proc.outputs))
    return _Proc(
        proc.name,
        f"df_{index}_{slug(proc.name)}",
        _signature(udf, proc),
        len(names),
        proc.takes_queues,
        parameters,
        outputs,
    )


@functools.lru_cache(maxsize=1024)
def wrapper_source(udf: ir.PythonUdf) -> bytes:
    return render("wrapper.cpp", udf=udf, procs=[_proc(udf, *each) for each in enumerate(udf.procs)])
