"""Gives each UDF its library: from the cache, or from one build of all that are missing."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

from dflowc.compiler import ir
from dflowc.compiler.build import cache, cmake, diagnostics, environment, vendoring
from dflowc.compiler.build.elf import check_library, warn_of_shared_statics
from dflowc.compiler.build.inputs import Inputs, linked_files
from dflowc.compiler.build.scratch import scratch_folder
from dflowc.compiler.build.toolchain import Compiler, find_compiler, processor_level
from dflowc.compiler.build.variants import Variant
from dflowc.compiler.emit import project as projects
from dflowc.compiler.emit import standalone

# Steps done, steps in all (0 while that is unknown), and what is being built.
Progress = Callable[[int, int, str], None]
_Settings = tuple[tuple[str, str], ...]


def no_progress(done: int, total: int, what: str) -> None:
    pass


def _digest(files: projects.Files) -> str:
    return cache.digest(
        part
        for place, content in sorted(files.items())
        for part in (os.fsencode(place), type(content).__name__.encode(), content)
    )


@functools.cache
def _sdk_digest() -> str:
    return f"{cache.FORMAT_VERSION}-{_digest({**projects.sdk(), **projects.tree_of('', [])})}"


def _anonymous(udf: ir.Udf) -> ir.Udf:
    # A function's file or notebook cell shows only in a comment, so it is left out of the cache key.
    return (
        dataclasses.replace(udf, id="", source_name="")
        if isinstance(udf, ir.PythonUdf | ir.NativeUdf)
        else udf
    )


def _project(udf: ir.Udf, folder: str, variant: Variant) -> projects.Project:
    project = projects.project_of(udf, folder)
    return dataclasses.replace(project, files=variant.locate(project.files, project.originals))


def _key(udf: ir.Udf, compiler: Compiler, level: int | None, variant: Variant) -> tuple[str, _Settings]:
    project = _project(_anonymous(udf), "udf", variant)
    is_cmake = isinstance(udf, ir.CppUdf) and projects.source_kind(udf) == "project"
    settings = tuple(environment.project_settings(project.files).items()) if is_cmake else ()
    levels = str(level) if isinstance(udf, ir.NativeUdf) else ""
    parts = (_digest(project.files), _sdk_digest(), compiler.identity, repr(settings), levels, variant)
    return cache.digest(map(str.encode, parts)), settings


def build_libraries(
    udfs: Iterable[ir.Udf],
    progress: Progress = no_progress,
    *,
    is_portable: bool = False,
    variant: Variant = Variant.RELEASE,
    jobs: int = 1,
) -> dict[str, Path]:
    """The path of each UDF's library, by its id. If all are in the cache, it starts no process.

    Unless they must be portable, kernels are built for this processor alone, in a third of the time.
    The variant is for the user's own C++: generated code has no line of theirs to stop at.
    `jobs` is how many compilers may run at once.
    """
    udfs = list(udfs)
    has_kernels = any(isinstance(udf, ir.NativeUdf) for udf in udfs)
    level = processor_level() if has_kernels and not is_portable else None
    libraries: dict[str, Path] = {}
    # One build takes all the UDFs that have the same variant and variables.
    missing: dict[tuple[Variant, _Settings], dict[str, list[ir.Udf]]] = {}
    compiler = functools.cache(find_compiler)
    for udf in udfs:
        if isinstance(udf, ir.BuiltinUdf):
            continue
        own = variant if ir.is_users_cpp(udf) else Variant.RELEASE
        if isinstance(udf, ir.CppUdf) and projects.is_prebuilt(udf):
            check_library(udf.source, udf.id)
            warn_of_shared_statics(udf.source)
            libraries[udf.id] = _movable(udf.source) if is_portable else udf.source
            continue
        key, settings = _key(udf, compiler(), level, own)
        if library := cache.look_up(key):
            libraries[udf.id] = library
        else:
            missing.setdefault((own, settings), {}).setdefault(key, []).append(udf)
    for (own, settings), by_key in missing.items():
        first = {key: same[0] for key, same in by_key.items()}
        built = _compile(first, compiler(), level, own, dict(settings), progress, jobs)
        libraries.update({udf.id: built[key] for key, same in by_key.items() for udf in same})
    return libraries


def _movable(library: Path) -> Path:
    """A library that the user built, in a form that can be copied with its companions alone."""
    if not vendoring.has_neighbours(library):
        return library
    with scratch_folder() as root:
        vendoring.copy_with_neighbours(library, root / "library.so")
        return cache.publish(cache.digest([os.fsencode(library)]), root / "library.so", None)


def _compile(
    udfs: dict[str, ir.Udf],
    compiler: Compiler,
    level: int | None,
    variant: Variant,
    settings: dict[str, str],
    progress: Progress,
    parallel: int,
) -> dict[str, Path]:
    jobs = [(udf, _project(udf, f"udf{index}", variant)) for index, udf in enumerate(udfs.values())]
    # If a source was saved again since its key was taken, it is unknown which version the job has.
    edited = {key for key, udf in udfs.items() if _key(udf, compiler, level, variant)[0] != key}
    what = ", ".join(udf.id for udf in udfs.values())

    def on_step(done: int, total: int) -> None:
        progress(done, total, what)

    on_step(0, 0)
    sdk = variant.locate(projects.sdk(), projects.sdk_headers())
    files = {**sdk, **projects.tree_of("udfs", (each for _, each in jobs))}
    libraries = {}
    try:
        with cmake.built(files, compiler, "all", on_step, level, variant, settings, parallel) as tree:
            for key, (udf, project) in zip(udfs, jobs, strict=True):
                library = projects.library_path(tree.root / "build", project.folder)
                # A wrapper or a kernel includes only our headers and the compiler's, and both are in its key.
                inputs = tree.inputs_of(library) if isinstance(udf, ir.CppUdf) else Inputs()
                if ir.is_users_cpp(udf):
                    vendoring.vendor(library, linked_files(library), [tree.root, udf.source])
                libraries[key] = cache.publish(key, library, None if key in edited else inputs)
    except cmake.BuildFailed as failure:
        raise diagnostics.explain(failure, jobs, compiler) from None
    return libraries


def build_graphs(project: projects.Project) -> Path:
    """The library that tells dflow-exec a bundle's graphs."""
    compiler = find_compiler()
    files = {**projects.sdk(), **standalone.runtime_sources(), **projects.tree_of("graphs", [project])}
    key = cache.digest(text.encode() for text in (_digest(files), _sdk_digest(), compiler.identity))
    if library := cache.look_up(key):
        return library
    try:
        with cmake.built(files, compiler, "dflow_graphs") as tree:
            return cache.publish(key, tree.root / "build" / standalone.LIBRARY, Inputs())
    except cmake.BuildFailed as failure:
        raise diagnostics.explain_graphs(failure) from None
