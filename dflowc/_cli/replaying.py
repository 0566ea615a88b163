"""`dflowc replay`."""

import collections
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from dflowc._base.importing import NAMESPACE_PREFIX
from dflowc._cli import terminal
from dflowc._cli.arguments import Atol, GraphName, Rtol, Settings, open_graph
from dflowc._testing.dumps import find_dump
from dflowc._testing.replaying import Outcome, Replay, Verdict, recorded_calls
from dflowc.compiler.errors import DflowError


def _chooser(texts: list[str]) -> Callable[[int], bool]:
    ranges = []
    for part in (part.strip() for text in texts for part in text.split(",")):
        match = re.fullmatch(r"([0-9]{1,20})(?:-([0-9]{1,20}))?", part)
        if not match or not (ids := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise typer.BadParameter(
                f"{part!r} is no id, and no range such as 5-7", param_hint="--transaction"
            )
        ranges.append(ids)
    return lambda trans_id: not ranges or any(trans_id in ids for ids in ranges)


def _modules_with(script: Path) -> dict[str, ModuleType]:
    """The loaded modules, with `script` as `__main__`, which it may have been when the dump was recorded."""
    modules = {name: module for name, module in sys.modules.items() if name != "__main__"}
    file = str(script.absolute())
    own = [each for each in modules.values() if getattr(each, "__dict__", {}).get("__file__") == file]
    return modules | {"__main__": own[-1]} if own else modules


def _modules_of_bundle() -> dict[str, ModuleType]:
    """Those that the dump's bundle has imported, by the names that they had in the recorded run.

    The recorded values must have the classes that the bundle's UDFs know, or `isinstance` would fail.
    """
    bundled = (name for name in list(sys.modules) if name.startswith(NAMESPACE_PREFIX))
    return {name.partition(".")[2]: sys.modules[name] for name in bundled}


def _print(verdict: Verdict) -> None:
    subject = "all" if verdict.trans_id is None else f"transaction {verdict.trans_id}"
    heading = ", ".join(filter(None, (subject, verdict.label)))
    # Flushed, since the next call may crash this process as it did the recorded one.
    print(": ".join(filter(None, (heading, verdict.outcome, verdict.text))), flush=True)
    for value in verdict.values:
        print(f"  it gives  {terminal.brief(value)}", flush=True)
    if verdict.error:
        terminal.print_error(verdict.error)


def replay(
    folder: Annotated[
        Path, typer.Argument(metavar="DUMP", help="What dump= named, or one run in it.", readable=False)
    ],
    node: Annotated[str, typer.Option("--node", metavar="NAME", help="The node to run.")],
    transactions: Annotated[
        list[str] | None,
        typer.Option("--transaction", "-t", metavar="IDS", help="Only these, such as 3,5-7."),
    ] = None,
    code: Annotated[
        Path | None,
        typer.Option(
            "--code", metavar="FILE", help="Take the node from this file or bundle.", readable=False
        ),
    ] = None,
    graph: GraphName = None,
    settings: Settings = None,
    rtol: Rtol = 0.0,
    atol: Atol = 0.0,
) -> None:
    """Run one node on what dump= recorded, and compare its results. A dump is code: loading one runs it."""
    is_chosen = _chooser(transactions or [])
    if code is None and (graph or settings):
        raise typer.BadParameter("they choose from the file that --code names", param_hint="--graph, --set")
    dump = find_dump(folder, node)
    calls = recorded_calls(dump, node)
    source = dump.graph() if code is None else open_graph(code, graph, settings)
    dump.modules = _modules_of_bundle() if code is None else _modules_with(code)
    replayed = Replay(dump, source, calls, rtol, atol)
    # The node runs in this process, so this process takes the executor's environment.
    os.environ.update(replayed.node.options.get("env") or {})

    print(f"replaying {node} from {dump.directory}", flush=True)
    if dump.is_cut_short:
        print(
            "the dump is cut short: its run crashed, was killed, could not write, or is still going",
            flush=True,
        )
    for caveat in replayed.caveats():
        print(f"note: {caveat}", flush=True)
    counts: collections.Counter[Outcome] = collections.Counter()
    for verdict in replayed.verdicts(is_chosen):
        counts[verdict.outcome] += 1
        _print(verdict)
    if not counts:
        problem = f"no transaction {', '.join(transactions)}" if transactions else "no input"
        hint = "a replay needs a transaction that reached the node"
        raise DflowError(
            "misconfig.option", f"{dump.directory} has {problem} for {node}", node=node, hint=hint
        )
    print(", ".join(f"{counts[outcome]} {outcome}" for outcome in Outcome if counts[outcome]))
    if counts[Outcome.DIFFERENT] or counts[Outcome.FAILED]:
        raise typer.Exit(1)
