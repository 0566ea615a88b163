"""Replaces the windows of a module with the C++ UDFs that implement them."""

import dataclasses

from dflowc.compiler import ir
from dflowc.compiler.origins import PACKAGE

_SOURCE = PACKAGE / "builtins" / "windows.cpp"


def insert_windows(module: ir.Module) -> ir.Module:
    def replace(udf: ir.Udf) -> ir.Udf:
        if isinstance(udf, ir.BuiltinUdf) and udf.name in ir.WINDOWS:
            return ir.CppUdf(udf.id, ir.WINDOWS[udf.name], udf.procs, _SOURCE)
        return udf

    return dataclasses.replace(module, udfs=tuple(map(replace, module.udfs)))
