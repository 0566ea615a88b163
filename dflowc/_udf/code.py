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
    """A UDF as a bundle has it."""

    udf: ir.Udf
    library: Path


class Code(abc.ABC):
    name: str
    # Equal for two that could share a library and a pickle.
    key: Hashable
    stored: Stored | None = None
    # Of native code, the key of the function that it was traced from.
    origin: Hashable = None
    # The Python function or class that a node is made of, and the object to pickle for it.
    target: Callable[..., Any] | None = None
    public: Callable[..., Any] | None = None

    @abc.abstractmethod
    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What calling the UDF does."""

    def fixed_inputs(self) -> list[str] | None:
        """The names of its streams, if it is called with just those."""
        return None

    def port_names(self) -> tuple[list[str], ...]:
        """Of a model's inputs and outputs, by which a graph may have wired them."""
        return [], []

    def device(self, node: ir.Node) -> str:
        """The kind that it runs on."""
        return "cpu"

    def option_problems(self, node: ir.Node) -> Iterator[str]:
        """Why this code cannot have the node's options, whether code, a deploy file or a bundle gave them."""
        yield from ()

    def alone(self, options: Options) -> "Code":
        """What to build for it when no graph calls it."""
        return self

    @abc.abstractmethod
    def default_procs(self, options: Options) -> list[ir.Proc]:
        """Those to build when no graph says which."""

    @abc.abstractmethod
    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf: ...

    @abc.abstractmethod
    def recipe(self) -> Recipe:
        """How to pickle the UDF."""


class ModelCode(Code):
    """What `models=` takes. As a node, it is called with its streams like a function."""

    @abc.abstractmethod
    def load(self) -> object:
        """Loads it now for calls from ordinary code, which would otherwise do so at the first one."""

    @abc.abstractmethod
    def opener(self, replicas: int) -> Callable[[], Any]:
        """Loads it, in any process."""
