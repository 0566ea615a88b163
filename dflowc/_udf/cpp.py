"""`df.cpp_udf`."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dflowc._udf import recorder as recording
from dflowc._udf.code import Code, Recipe, Stored
from dflowc._udf.configured import Configured, check_options
from dflowc._udf.options import Options, output_count
from dflowc._udf.recorder import Instance, LiveNode, Recorder, wiring_error
from dflowc.compiler import ir, specs
from dflowc.compiler.emit.project import INCLUDE_DIR
from dflowc.compiler.errors import DflowError


def _attribute(value: Any) -> ir.AttributeValue:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        if str(np.dtype(value)) in specs.DTYPES:
            return ir.Dtype(np.dtype(value).name)
    elif isinstance(value, os.PathLike):
        return os.fsdecode(value)
    elif isinstance(value, list | tuple):
        return tuple(map(_attribute, value))
    elif isinstance(value, bool):
        return value
    elif isinstance(value, int) and -(2**63) <= value < 2**63:
        return int(value)
    elif isinstance(value, float):
        return float(value)
    elif isinstance(value, str):
        return str.__str__(value)
    raise TypeError(f"{value!r:.60}")


class CppCode(Code):
    def __init__(
        self, source: Path, name: str, pkg_config: tuple[str, ...], stored: Stored | None = None
    ) -> None:
        self.name = name
        self.key = (source, name, pkg_config)
        self.stored = stored
        self._source = source
        self._pkg_config = pkg_config
        self._location = recording.user_location()

    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (recorder := recording.active.get()) is None:
            raise wiring_error(
                f"the C++ UDF {self.name} runs only in a graph", "call it in a @df.graph function"
            )
        node = recorder.add_node(self, options)
        if args:
            hint = f"give it attributes by keyword, then call it with streams: {self.name}(...)(stream)"
            raise wiring_error(f"{node.name} is constructed with a positional argument", hint, node.name)
        for name, value in sorted(kwargs.items()):
            try:
                node.attributes += ((name, _attribute(value)),)
            except TypeError as error:
                message = f"the attribute {name} of {node.name} cannot be {error}, at {node.location}"
                hint = (
                    "an attribute is a bool, a 64-bit int, a float, a str, a numeric dtype, or a list of them"
                )
                recorder.issues.append(DflowError("misconfig.option", message, node=node.name, hint=hint))
        return Instance(node, self._call)

    def default_procs(self, options: Options) -> list[ir.Proc]:
        outputs = options.get("outputs")
        return [
            self._proc(name, options) for name in (outputs if isinstance(outputs, Mapping) else [ir.CALL])
        ]

    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf:
        return ir.CppUdf(udf_id, self.name, procs, self._source, self._pkg_config, self._location)

    def recipe(self) -> Recipe:
        return cpp_udf, (str(self._source), self.name), {"pkg_config": self._pkg_config}

    def _proc(self, name: str, options: Options) -> ir.Proc:
        if self.stored:
            return ir.find_proc(self.stored.udf, name)
        count = output_count(options, name)
        if count is None and isinstance(options.get("outputs"), Mapping):
            hint = f"outputs= names {', '.join(options['outputs'])}"
            raise wiring_error(f"{self.name} has no proc {name}", hint, self.name)
        return ir.Proc(name, (), (ir.Port(),) * (1 if count is None else count), self._location)

    def _call(
        self, recorder: Recorder, node: LiveNode, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        return recording.call_with_streams(recorder, node, self._proc(name, node.options), args, kwargs)


def cpp_udf(
    source: str | os.PathLike[str], udf: str, /, *, pkg_config: Sequence[str] = (), **options: Any
) -> Configured:
    """A C++ UDF. It acts like a `@df.pyflow` class whose keyword arguments are its attributes.

    Args:
        source: A .cpp file, a CMake project or a built library. A relative path is looked for beside the calling
            file, and then in the working folder.
        udf: The name under which the source registers the UDF.
        pkg_config: The pkg-config packages to compile and link with.
        options: The options of its nodes, as for `df.pyflow`.
    """
    if (
        not isinstance(source, str | os.PathLike)
        or not isinstance(udf, str)
        or not udf.isprintable()
        or not udf
    ):
        hint = 'write df.cpp_udf("scale.cpp", "Scale")'
        raise DflowError("misconfig.option", "cpp_udf takes a path and the name that it registers", hint=hint)
    packages = [pkg_config] if isinstance(pkg_config, str) else list(pkg_config or ())
    for package in packages:
        # pkg-config or CMake would read any other text as a flag, a list or a variable.
        if (
            not isinstance(package, str)
            or not package[:1].isalnum()
            or not set(package).isdisjoint(';"$\\\n')
        ):
            raise DflowError("misconfig.option", f"{udf}: {package!r} is not a pkg-config package", node=udf)
    if options.get("native"):
        raise DflowError(
            "misconfig.option", f"{udf}: native is for Python functions, and this is C++ already", node=udf
        )
    return Configured(
        CppCode(recording.find_file(Path(source)).resolve(), udf, tuple(packages)),
        check_options(options, udf),
    )


def get_include() -> str:
    """The folder to put on the include path when building a C++ UDF by hand."""
    return str(INCLUDE_DIR)


cpp_udf.__module__ = get_include.__module__ = "dflowc"
