"""What a node runs, whatever its language, and how a graph's function gets at its procs."""

import abc
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dflowc._udf.options import Options
from dflowc.compiler import ir

# A public function with its arguments and keywords. Calling it makes a UDF again, so pickles need no private names.
Recipe = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Stored:
    """A UDF that was loaded from a bundle: its IR and its built library."""

    udf: ir.Udf
    library: Path


class Code(abc.ABC):
    name: str
    # Two codes with equal keys can share a library and a pickle.
    key: Hashable
    stored: Stored | None = None
    # For native code, the key of the function that it was traced from.
    origin: Hashable = None
    # `target` is the user's function or class. `public` is what the decorator gave for it, and is what gets pickled.
    target: Callable[..., Any] | None = None
    public: Callable[..., Any] | None = None

    @abc.abstractmethod
    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls the UDF. While a graph is being recorded, that adds a node."""

    def fixed_inputs(self) -> list[str] | None:
        """The names of its inputs, if it takes exactly those and no constants."""
        return None

    def port_names(self) -> tuple[list[str], ...]:
        """The names of a model's inputs and of its outputs. A graph may have wired them by name."""
        return [], []

    def device(self, node: ir.Node) -> str:
        """The kind of device that the node runs on."""
        return "cpu"

    def option_problems(self, node: ir.Node) -> Iterator[str]:
        """Why this code cannot have the node's options, whether code, a deploy file or a bundle gave them."""
        yield from ()

    def alone(self, options: Options) -> "Code":
        """The code to build when no graph calls this UDF."""
        return self

    @abc.abstractmethod
    def default_procs(self, options: Options) -> list[ir.Proc]:
        """The procs to build when no graph says which it calls."""

    @abc.abstractmethod
    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf: ...

    def recipe(self) -> Recipe:
        """How to pickle the UDF. Built-in and traced code have no recipe, since no user's object holds them."""
        raise TypeError(f"the code of {self.name} is not a Python object")


class ModelCode(Code):
    """What `models=` takes. As a node, it is called with its streams like a function."""

    @abc.abstractmethod
    def load(self) -> object:
        """Loads the model now. Calls from ordinary code would otherwise load it at the first one."""

    @abc.abstractmethod
    def opener(self, replicas: int) -> Callable[[], Any]:
        """A function that loads the model, and that can be sent to an executor."""
