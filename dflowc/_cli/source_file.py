"""A Python file as the command line sees it: the graphs and UDFs that it defines."""

import dataclasses
import sys
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dflowc._api.graphs import Graph, definition_of, is_template, recording_of, with_cached_recording
from dflowc._api.loading import choose, one_node
from dflowc._base.stacks import last_user_line, with_user_line
from dflowc._graph.program import Program, lower
from dflowc._udf.code import Code
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.options import Options
from dflowc._udf.python import as_configured
from dflowc.compiler.errors import DflowError, os_errors, summarize, user_traceback


def _execute(path: Path) -> types.ModuleType:
    """As an import would, so code under `if __name__ == "__main__"` does not run."""
    with os_errors(f"read {path}"):
        source = path.read_bytes()
    if path.suffix != ".py":
        # It would run on threads, but its UDFs would be pickled as those of an installed module, by name.
        hint = "give a file whose name ends in .py, in lower case"
        raise DflowError("misconfig.option", f"{path} is not named as a Python module is", hint=hint)
    is_free = path.stem.isidentifier() and path.stem not in (*sys.modules, *sys.stdlib_module_names)
    module = types.ModuleType(path.stem if is_free else "dflowc_user_file")
    module.__file__ = str(path.absolute())
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.absolute().parent))
    try:
        code = compile(source, module.__file__, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line = f":{error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        hint = "it must be Python source, saved as UTF-8"
        detail = user_traceback(error)
        raise DflowError(
            "build.compile", f"{path}{line}: {summarize(error)}", detail=detail, hint=hint
        ) from None
    try:
        exec(code, vars(module))
    except DflowError as error:
        raise with_user_line(error) from error.__cause__
    except (Exception, SystemExit) as error:
        hint = 'the file is imported: put what should run only in a script under `if __name__ == "__main__":`'
        message = f"importing {path} raised {summarize(error)}, at {last_user_line(error)}"
        raise DflowError("build.compile", message, detail=user_traceback(error), hint=hint) from error
    return module


def with_settings(graph: Graph, settings: Mapping[str, Any]) -> Graph:
    """Binds those of the settings that the graph has."""
    own = {key: settings[key] for key in filter(definition_of(graph).takes, settings)}
    return with_cached_recording(graph.bind(**own))


class SourceFile:
    def __init__(self, path: Path, settings: Mapping[str, Any]) -> None:
        self._path = path
        self._settings = settings
        self._graphs: dict[str, Graph] = {}
        self._udfs: dict[str, tuple[Code, Options]] = {}
        seen: set[int] = set()
        for name, value in list(vars(_execute(path)).items()):
            if id(value) in seen or not isinstance(value, Graph | Configured | type | types.FunctionType):
                continue
            seen.add(id(value))
            if isinstance(value, Graph):
                self._graphs[name] = with_settings(value, settings)
            elif configured := as_configured(value):
                self._udfs[name] = parts_of(configured)
        if not self._graphs and not self._udfs:
            hint = "decorate a function with @df.pyflow or @df.graph, at the top level of the file"
            raise DflowError("misconfig.graph_shape", f"{path} defines no UDF or graph", hint=hint)

    @property
    def udf_count(self) -> int:
        return len(self._udfs)

    def _standalone_graphs(self) -> dict[str, Graph]:
        """All but those that lack a setting, and that another graph, or a binding of them, stands in for."""
        whole = [graph for graph in self._graphs.values() if not is_template(graph)]
        used = {function for graph in whole for function in recording_of(graph).recorder.inlined}
        used |= {definition_of(graph).function for graph in whole}
        return {
            name: graph
            for name, graph in self._graphs.items()
            if not (is_template(graph) and definition_of(graph).function in used)
        }

    def roots(self) -> list[str]:
        """The graphs that no other calls."""
        graphs = self._standalone_graphs()
        inlined = {function for graph in graphs.values() for function in recording_of(graph).recorder.inlined}
        return [name for name, graph in graphs.items() if definition_of(graph).function not in inlined]

    def _main(self) -> str | None:
        return roots[0] if len(roots := self.roots()) == 1 else None

    def program(self) -> Program:
        for key in self._settings:
            if not any(definition_of(graph).takes(key) for graph in self._graphs.values()):
                hint = "settings are a graph's keyword-only parameters"
                raise DflowError(
                    "misconfig.option", f"no graph of {self._path} has a setting {key!r}", hint=hint
                )
        recordings = [
            dataclasses.replace(recording_of(graph), name=name)
            for name, graph in self._standalone_graphs().items()
        ]
        program, roots = lower(self._path.stem, recordings, self._main(), self._udfs.values()), self.roots()
        called = tuple(each.name for each in recordings if each.name not in roots)
        return dataclasses.replace(program, module=dataclasses.replace(program.module, called=called))

    def graph(self, name: str | None) -> Graph:
        graph = self.open(name)
        # Only to refuse a setting that it lacks: the others are bound, and it may be recorded already.
        graph.bind(**self._settings)
        return graph

    def open(self, name: str | None) -> Graph:
        """A graph, or a UDF as one, with those of the settings that it has."""
        name = choose(name, None if name else self._main(), list(self._graphs), list(self._udfs), self._path)
        if name in self._graphs:
            return self._graphs[name]
        code, options = self._udfs[name]
        return with_settings(one_node(code, code.default_procs(options), dict(options), None), self._settings)
