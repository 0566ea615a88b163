"""What the commands show. Progress appears only on a terminal, and users' text is never read as markup."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn
from rich.text import Text

from dflowc.compiler import specs
from dflowc.compiler.build import libraries
from dflowc.compiler.errors import summarize

_SHOWN_ELEMENTS = 8
_SHOWN_CHARACTERS = 400


def count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def print_error(error: BaseException, prefix: str = "") -> None:
    print(f"{prefix}{error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)


def _progress() -> Progress:
    console = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
    )
    return Progress(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        redirect_stdout=sys.stdout.isatty(),
    )


@contextlib.contextmanager
def build_progress() -> Iterator[libraries.Progress]:
    with _progress() as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda done, total, what: bar.update(
            task, completed=done, total=total or None, description=f"building {what:.50}", visible=True
        )


@contextlib.contextmanager
def run_progress(name: str, total: int | None, figures: Callable[[int], str]) -> Iterator[Callable[[], None]]:
    """`figures` gives tables of at most so many rows, to show live above the bar."""
    bar = _progress()
    task, console = bar.add_task(f"running {name}", total=total), bar.console

    def render() -> Group:
        tables = figures(max(console.height // 4 - 1, 1))
        return Group(Text(f"\n{tables}\n", no_wrap=True, overflow="ellipsis"), bar.get_renderable())

    live = Live(console=console, get_renderable=render, transient=True, redirect_stdout=sys.stdout.isatty())
    with live if console.is_terminal else contextlib.nullcontext():
        yield lambda: bar.advance(task)


def brief(value: Any) -> str:
    """Describes a value in one line."""
    if isinstance(value, np.ndarray):
        elements = f" {value.tolist()}" if value.size <= _SHOWN_ELEMENTS else ""
        return specs.describe_value(value) + elements
    if isinstance(value, dict):
        return ", ".join(f"{key}={brief(item)}" for key, item in value.items())
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value))})"
    try:
        text = " ".join((str(value) if isinstance(value, np.generic) else repr(value)).split("\n"))
    except Exception as error:
        text = f"<a {type(value).__name__} that cannot be shown: {summarize(error)}>"
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}..."
