"""`dflowc serve`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from dflowc._api.graphs import Graph, definition_of
from dflowc._api.loading import load
from dflowc._base.extras import require_extra
from dflowc._cli.arguments import Deploy, Settings, build_graph, parse_settings
from dflowc._cli.source_file import SourceFile, with_settings
from dflowc._models import archive
from dflowc._models.model import Model
from dflowc.compiler.bundle.read import read_module
from dflowc.compiler.errors import DflowError
from dflowc.serving import _app

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def _parse_size(text: str) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([kmg]i?|)b?", text.lower())):
        raise typer.BadParameter(f"{text!r} is not a size, such as 500kB or 64MiB", param_hint="--max-body")
    return int(float(match[1]) * _UNITS[match[2]])


def _require_one_udf(target: Path, count: int) -> None:
    if count > 1:
        hint = "write a graph for each that is to be served, as in `name = df.graph(lambda x: udf(x))`"
        raise DflowError(
            "misconfig.graph_shape", f"{target} has no graph to serve, and {count} UDFs", hint=hint
        )


def _graphs_of(target: Path, settings: Mapping[str, Any]) -> dict[str, Graph]:
    """Those that no other graph calls, by name; or the only UDF."""
    if target.is_dir():
        module = read_module(target)
        names = (
            [module.main]
            if module.main
            else [each.name for each in module.graphs if each.name not in module.called]
        )
        if not names:
            _require_one_udf(target, len(module.udfs))
        graphs = [load(target, name) for name in names] or [load(target)]
        graphs = [with_settings(graph, settings) for graph in graphs]
    elif archive.is_archive(target):
        graphs = [with_settings(Model(target.absolute()).graph, settings)]
    else:
        source = SourceFile(target, settings)
        if roots := source.roots():
            return {name: source.open(name) for name in roots}
        _require_one_udf(target, source.udf_count)
        graphs = [source.open(None)]
    return {graph.name: graph for graph in graphs}


def _open_models(targets: list[Path], settings: Mapping[str, Any]) -> dict[str, Graph]:
    models: dict[str, Graph] = {}
    for target in targets:
        found = _graphs_of(target, settings)
        if repeated := found.keys() & models.keys():
            message = f"{target} has a graph called {min(repeated)}, as an earlier target has"
            raise DflowError(
                "misconfig.option", message, hint="a model goes by its graph's name, so rename one"
            )
        models |= found
    for key in settings:
        if not any(definition_of(graph).takes(key) for graph in models.values()):
            hint = "settings are a graph's keyword-only parameters; a bundle's were fixed when it was built"
            raise DflowError("misconfig.option", f"no graph that is served has a setting {key!r}", hint=hint)
    return models


def serve(
    targets: Annotated[
        list[Path],
        typer.Argument(metavar="TARGET...", help="Python files, bundles or model archives.", readable=False),
    ],
    host: Annotated[
        str, typer.Option(help="Any but loopback needs DFLOWC_API_KEY, or --no-auth.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For a body, a result, or each item of a streamed reply.")
    ] = _app.TIMEOUT,
    max_waiting: Annotated[
        int, typer.Option(min=0, help="Requests that may wait for room in a model. Any more get 429.")
    ] = _app.MAX_WAITING,
    max_body: Annotated[
        str, typer.Option(metavar="SIZE", help="Of a body, also once it is decompressed or decoded.")
    ] = f"{_app.MAX_BODY >> 20}MiB",
    deploy: Deploy = None,
    settings: Settings = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Without a key, answer anyone.")] = False,
) -> None:
    """Serve graphs over HTTP, each as a model of its name."""
    for package in ("uvicorn", "httptools", "uvloop"):
        require_extra(package, "serve", "dflowc serve")
    from dflowc.serving import _server

    size = _parse_size(max_body)
    models = _open_models(targets, parse_settings(settings))
    app = _app.app(
        models, timeout=timeout, max_waiting=max_waiting, max_body=size, deploy=deploy, no_auth=no_auth
    )
    for graph in models.values():
        build_graph(graph)

    def announce(url: str) -> None:
        print(f"serving on {url}", *(f"  POST {url}/run/{name}" for name in models), sep="\n", flush=True)

    _server.serve(app, host, port, timeout, announce)
