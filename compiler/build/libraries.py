"""Gives each UDF its library: from the cache, or from one build of all that are missing."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from dflowc._errors import DflowError
from dflowc.compiler import ir
from dflowc.compiler.build import cache, cmake, diagnostics
from dflowc.compiler.build.elf import check_library, warn_of_shared_statics
from dflowc.compiler.build.toolchain import Compiler, find_compiler, processor_level
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.emit import project as projects
from dflowc.compiler.emit import standalone

# Steps done, steps in all (0 while that is unknown), and what is being built.
Progress = Callable[[int, int, str], None]


def no_progress(done: int, total: int, what: str) -> None:
    pass


def _digest(files: projects.Files) -> str:
    return cache.digest(part for place, text in sorted(files.items()) for part in (os.fsencode(place), text))


@functools.cache
def _sdk_digest() -> str:
    return _digest({**projects.sdk(), **projects.tree_of("", [])})


def _anonymous(udf: ir.Udf) -> ir.Udf:
    # Which file or notebook cell a function came from shows only in a comment.
    return (
        dataclasses.replace(udf, id="", source_name="")
        if isinstance(udf, ir.PythonUdf | ir.NativeUdf)
        else udf
    )


def _project(udf: ir.Udf, folder: str, variant: Variant) -> projects.Project:
    project = projects.project_of(udf, folder)
    return dataclasses.replace(project, files=variant.locate(project.files, project.originals))


def _key(udf: ir.Udf, compiler: Compiler, level: int | None, variant: Variant) -> str:
    project = _project(_anonymous(udf), "udf", variant)
    levels = str(level) if isinstance(udf, ir.NativeUdf) else ""
    return cache.digest(
        text.encode() for text in (_digest(project.files), _sdk_digest(), compiler.identity, levels, variant)
    )


def build_libraries(
    udfs: Iterable[ir.Udf],
    progress: Progress = no_progress,
    *,
    is_portable: bool = False,
    variant: Variant = Variant.RELEASE,
) -> dict[str, Path]:
    """Paths by UDF id. If nothing is missing, it starts no process.

    Unless they must be portable, kernels are built for this processor alone, in a third of the time.
    The variant is for the user's own C++: generated code has no line of theirs to stop at.
    """
    udfs = list(udfs)
    has_kernels = any(isinstance(udf, ir.NativeUdf) for udf in udfs)
    level = processor_level() if has_kernels and not is_portable else None
    libraries: dict[str, Path] = {}
    missing: dict[Variant, dict[str, list[ir.Udf]]] = {}
    compiler = functools.cache(find_compiler)
    for udf in udfs:
        if isinstance(udf, ir.BuiltinUdf):
            continue
        own = variant if ir.is_users_cpp(udf) else Variant.RELEASE
        if isinstance(udf, ir.CppUdf) and projects.is_prebuilt(udf):
            check_library(udf.source, udf.id)
            warn_of_shared_statics(udf.source)
            libraries[udf.id] = udf.source
        elif library := cache.look_up(key := _key(udf, compiler(), level, own)):
            libraries[udf.id] = library
        else:
            missing.setdefault(own, {}).setdefault(key, []).append(udf)
    for own, by_key in missing.items():
        built = _compile({key: same[0] for key, same in by_key.items()}, compiler(), level, own, progress)
        libraries.update({udf.id: built[key] for key, same in by_key.items() for udf in same})
    return libraries


def _compile(
    udfs: dict[str, ir.Udf], compiler: Compiler, level: int | None, variant: Variant, progress: Progress
) -> dict[str, Path]:
    jobs = [(udf, _project(udf, f"udf{index}", variant)) for index, udf in enumerate(udfs.values())]
    # A source that was saved again since its key was taken would be cached under the wrong one.
    keys = {old: _key(udf, compiler, level, variant) for old, udf in udfs.items()}
    what = ", ".join(udf.id for udf in udfs.values())
    progress(0, 0, what)
    sdk = variant.locate(projects.sdk(), projects.sdk_headers())
    files = {**sdk, **projects.tree_of("udfs", (each for _, each in jobs))}
    try:
        with cmake.built(
            files, compiler, "all", lambda done, total: progress(done, total, what), level, variant
        ) as root:
            # A wrapper includes only our headers and the compiler's, and both are in its key.
            has_cpp = any(isinstance(udf, ir.CppUdf) for udf in udfs.values())
            included = cmake.included_files(root / "build") if has_cpp else {}
            return {
                old: _publish(keys[old], root, project.folder, included if isinstance(udf, ir.CppUdf) else {})
                for old, (udf, project) in zip(udfs, jobs, strict=True)
            }
    except cmake.BuildFailed as failure:
        raise diagnostics.explain(failure, jobs, compiler) from None


def build_graphs(project: projects.Project) -> Path:
    """The library that tells dflow-exec a bundle's graphs."""
    compiler = find_compiler()
    files = {**projects.sdk(), **standalone.runtime_sources(), **projects.tree_of("graphs", [project])}
    c_settings = repr([os.environ.get(variable) for variable in ("CC", "CFLAGS")])
    key = cache.digest(text.encode() for text in (_digest(files), compiler.identity, c_settings))
    if library := cache.look_up(key):
        return library
    try:
        with cmake.built(files, compiler, "dflow_graphs") as root:
            return cache.publish(key, root / "build" / standalone.LIBRARY, set())
    except cmake.BuildFailed as failure:
        message, hint = "the graph for dflow-exec cannot be built", "it needs a C compiler, which CC picks"
        raise DflowError("build.toolchain", message, detail=failure.output, hint=hint) from None


def _publish(key: str, root: Path, folder: str, included: dict[str, set[Path]]) -> Path:
    ours = (paths for target, paths in included.items() if target.startswith(f"{folder}/"))
    outside = {path for paths in ours for path in paths if not path.is_relative_to(root)}
    return cache.publish(key, projects.library_path(root / "build", folder), outside)
