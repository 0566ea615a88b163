"""`df.Model`."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dflowc._api.graphs import Graph
from dflowc._api.loading import positional_inputs
from dflowc._base.attachments import Attachment
from dflowc._graph.definition import Definition
from dflowc._models import archive, postprocessing, preprocessing
from dflowc._models.contract import head_shapes
from dflowc._models.onnx import model_of
from dflowc._udf.python import pyflow
from dflowc._udf.recorder import as_result, find_file, wiring_error
from dflowc.compiler import ir, specs
from dflowc.compiler.errors import DflowError


class Model:
    """An ONNX model with the contract that says how to feed it and read it.

    `.graph` is the whole of it, and `.preprocess`, `.inference` and `.postprocess` are its parts, each a graph too.

    Args:
        path: An archive that `dflowc pack` made.
        providers: ONNX Runtime's execution providers, as for `df.onnx_model`.
        threads: How many threads each replica of the model computes on.
        options: The options of its inference node, such as `batch`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise DflowError("misconfig.option", f"df.Model takes a path, not {path!r:.60}")
        self._path = find_file(Path(path)).absolute()
        self._arguments = {"providers": providers, "threads": threads, **options}
        unpacked = archive.unpack(self._path)
        self._contract = contract = unpacked.contract
        self._name = name = options.get("name") or contract["name"]
        self._udf = model_of(unpacked.file, unpacked.ports, providers, threads, {**options, "name": name})
        self._model = unpacked.ports
        self._output_names = [port.name for port in unpacked.ports.outputs]
        self._is_detector = (contract["postprocessing"] or {}).get("kind") not in (None, "classification")
        is_batched = options.get("batch") is not None
        function = preprocessing.function_for(contract, is_batched=is_batched, gives_size=self._is_detector)
        self._prepare = pyflow(
            function, name=f"{name}_preprocess", native=True, outputs=1 + self._is_detector
        )

        tensors = [_port(each, is_batched) for each in contract["inputs"]]
        image = [ir.Port("image", specs.Spec("uint8", "h w 3"))] if contract["preprocessing"] else tensors
        outputs = [*map(ir.Port, self._output_names), *[ir.Port("size")] * self._is_detector]
        self.preprocess = self._graph("preprocess", self._preprocess, image)
        self.inference = self._graph("inference", self._udf, tensors)
        self.postprocess = self._graph("postprocess", self._postprocess, outputs)
        self.graph = self._graph("graph", self._whole, image)

    def __repr__(self) -> str:
        return f"<df.Model {self._name} from {self._path.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(Model, **self._arguments), (Attachment(self._path),)

    @property
    def contract(self) -> dict[str, Any]:
        """A copy of the contract, with its defaults filled in."""
        return copy.deepcopy(self._contract)

    def run(self, *values: Any, **meta: Any) -> Any:
        """Runs the whole graph once on `values`, with the metadata `meta`. For more inputs, use `model.graph.start()`."""
        return self.graph.run(*values, **meta)

    @staticmethod
    def interpret(*outputs: Any, contract: dict[str, Any]) -> list[dict[str, Any]]:
        """What the postprocessing node does: gives the labels, scores and any boxes, as `contract` says to read them.

        `outputs` are the head's scores, then its boxes if it has any, then for a detector the image's size.
        """
        return postprocessing.interpret(contract, outputs)

    def _graph(self, part: str, function: Callable[..., Any], ports: list[ir.Port]) -> Graph:
        name = self._name if part == "graph" else f"{self._name}_{part}"

        def wire(*streams: Any) -> Any:
            if len(streams) != len(ports):
                raise wiring_error(
                    f"{name} takes ({', '.join(port.name for port in ports)}), and is given {len(streams)}"
                )
            return function(*streams)

        signature = inspect.Signature(positional_inputs(len(ports)))
        return Graph(Definition(wire, name, signature, (getattr, (self, part)), ports=tuple(ports)), {})

    def _preprocess(self, *streams: Any) -> Any:
        return self._prepare(*streams) if self._contract["preprocessing"] else as_result([*streams])

    def _postprocess(self, *streams: Any) -> Any:
        if (post := self._contract["postprocessing"]) is None:
            return as_result([*streams])
        archive.require_readable_head(self._path, self._contract, self._model)
        head = [streams[self._output_names.index(post[key])] for key in head_shapes(self._contract)]
        udf = pyflow(Model.interpret, name=f"{self._name}_postprocess")
        return udf(*head, *streams[len(self._output_names) :], contract=self._contract)

    def _whole(self, *streams: Any) -> Any:
        prepared = _all(self._preprocess(*streams))
        count = len(self._contract["inputs"])
        return self._postprocess(*_all(self._udf(*prepared[:count])), *prepared[count:])


def _port(entry: dict[str, Any], is_batched: bool) -> ir.Port:
    stem = "".join(filter(str.isalnum, entry["name"].encode("ascii", "ignore").decode()))
    sizes = tuple(size or f"_{stem}_{at}" for at, size in enumerate(entry["shape"]))
    return ir.Port(entry["name"], specs.from_parts(entry["dtype"], sizes[is_batched:]))


def _all(result: Any) -> tuple[Any, ...]:
    return tuple(result) if isinstance(result, tuple) else (result,)


Model.__module__ = Model.interpret.__module__ = "dflowc"
