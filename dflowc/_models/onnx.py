"""`df.onnx_model`."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from dflowc._base.attachments import Attachment
from dflowc._binding.plan import PythonTarget
from dflowc._models.onnx_batch import batch_problem
from dflowc._models.onnx_file import OnnxFile, read_onnx
from dflowc._models.onnx_values import bind
from dflowc._models.session import CPU, CUDA_PROVIDERS, Providers, Session, missing_provider, runtime
from dflowc._udf import recorder as recording
from dflowc._udf.arguments import check_constants
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import Configured, check_options
from dflowc._udf.options import Options, given_to
from dflowc._udf.python_code import PythonCode
from dflowc._udf.recorder import LiveArgument, LiveNode, wiring_error
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.options import count

_THREADS = count(1, 1024)
_DEVICES = {CPU: "cpu", **dict.fromkeys(CUDA_PROVIDERS, "cuda")}


class Outputs(tuple[Any, ...]):
    """The outputs of a model that has several. Each can be had by position, or by name as a key or an attribute."""

    _names: Sequence[str]

    @classmethod
    def of(cls, names: Sequence[str], values: Sequence[Any]) -> Any:
        outputs = cls(values)
        outputs._names = names
        return outputs if len(outputs) > 1 else outputs[0]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self._names:
            raise wiring_error(f"the model has no output {key!r}", f"it has {', '.join(self._names)}")
        return super().__getitem__(self._names.index(key) if isinstance(key, str) else key)

    def __getattribute__(self, name: str) -> Any:
        """An output comes before a tuple's own `index` and `count`."""
        return self[name] if name[0] != "_" and name in self._names else super().__getattribute__(name)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


class OnnxCode(PythonCode, ModelCode):
    def __init__(self, file: Attachment, ports: OnnxFile, providers: Providers, threads: int | None) -> None:
        super().__init__(Session, {})
        self.name, self.key = file.path.stem, (ports.stamps, repr(providers), threads)
        self.public = Configured(self, {})
        self._file, self._ports, self._providers, self._threads = file, ports, providers, threads
        self._location = recording.user_location()

    @functools.cached_property
    def _own_session(self) -> Session:
        return self.opener(1)()

    def load(self) -> Session:
        return self._own_session

    def opener(self, replicas: int) -> Callable[[], Session]:
        return functools.partial(Session, *self._arguments(replicas))

    def _arguments(self, replicas: int) -> tuple[Any, ...]:
        for error in self._ports.type_errors():
            raise error
        return self._file, self._ports.stamps, self._ports.feeds, self._providers, self._threads, replicas

    def fixed_inputs(self) -> list[str]:
        return [port.name for port in self._ports.inputs]

    def port_names(self) -> tuple[list[str], ...]:
        return self.fixed_inputs(), [port.name for port in self._ports.outputs]

    def option_problems(self, node: ir.Node) -> Iterator[str]:
        if node.device:
            yield "an ONNX model takes no device="
        if node.batch and self._batch_problem:
            yield self._batch_problem

    @functools.cached_property
    def _batch_problem(self) -> str | None:
        return batch_problem(self._ports)

    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        names = [port.name for port in self._ports.outputs]
        for name in self._ports.initialized.intersection(kwargs):
            raise DflowError(
                "misconfig.graph_shape",
                f"{name} of {self.name} has an initializer, so it is a weight and cannot be given",
                hint="to make it an input, export the model without that initializer",
            )
        if (recorder := recording.active.get()) is None:
            return Outputs.of(names, self._own_session.run(*args, **kwargs))
        node, proc = recorder.add_node(self, options), self.proc(ir.CALL, options)
        for name in filter(options.get, ("native", "outputs")):
            message = f"{node.name} is an ONNX model, which takes no {name}=, at {node.location}"
            recorder.issues.append(DflowError("misconfig.option", message, node=node.name))
        try:
            values = bind(self._ports.feeds, args, kwargs)
        except TypeError as error:
            raise wiring_error(f"{node.name} cannot be called so: {error}", node=node.name) from None
        arguments = [LiveArgument(value, at) for at, value in enumerate(values)]
        recorder.issues += (*self._ports.type_errors(), *check_constants(node, proc, arguments))
        return Outputs.of(names, recorder.add_call(node, proc, arguments))

    def default_procs(self, options: Options) -> list[ir.Proc]:
        return [self.proc(ir.CALL, options)]

    def proc(self, name: str, options: Options) -> ir.Proc:
        if self.stored:
            return self.stored.udf.procs[0]
        outputs = tuple(dataclasses.replace(port, name="") for port in self._ports.outputs)
        return ir.Proc(ir.CALL, self._ports.inputs, outputs, self._location)

    def python_target(self, live: LiveNode, node: ir.Node, device: str) -> PythonTarget:
        selects_device = bool(node.devices) and node.placement == "thread"
        return PythonTarget(Session, (*self._arguments(node.replicas), selects_device))

    def device(self, node: ir.Node) -> str:
        name = self._providers[0][0]
        return _DEVICES.get(name, name.removesuffix("ExecutionProvider").lower())

    def recipe(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        return onnx_model, (self._file,), {"providers": self._providers, "threads": self._threads}


def _providers(given: Any) -> Providers:
    entries = [given] if isinstance(given, str) else [CPU] if given is None else given
    try:
        pairs = tuple((each, {}) if isinstance(each, str) else (each[0], dict(each[1])) for each in entries)
    except (TypeError, ValueError, LookupError):
        pairs = ()
    if not pairs:
        raise DflowError(
            "misconfig.option", f"providers is a list of names or (name, options), not {given!r:.80}"
        )
    for name, _ in pairs:
        if name not in runtime().get_available_providers():
            raise missing_provider(name, "is not in this ONNX Runtime")
    # ONNX Runtime's own list of available providers starts with this one, which runs no operator of ONNX.
    return tuple(pair for pair in pairs if pair[0] != "AzureExecutionProvider") or pairs


def model_of(file: Attachment, ports: OnnxFile, providers: Any, threads: Any, options: Options) -> Configured:
    with given_to(file.path.stem):
        threads = None if threads is None else _THREADS.check("threads", threads)
    file = dataclasses.replace(file, companions=ports.data_files, stamps=ports.stamps)
    code = OnnxCode(file, ports, _providers(providers), threads)
    return Configured(code, check_options(options, code.name))


def onnx_model(
    path: str | os.PathLike[str],
    providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
    threads: int | None = None,
    **options: Any,
) -> Configured:
    """A UDF that runs a model on ONNX Runtime. Its ports and their specs are the model's.

    Args:
        path: The .onnx file. A relative path is looked for beside the calling file, and then in the working folder.
        providers: ONNX Runtime's execution providers in order of preference, each a name or `(name, options)`.
        threads: How many threads each replica computes on.
        options: The node's options, as for `df.pyflow`.
    """
    if not isinstance(path, str | os.PathLike):
        raise DflowError("misconfig.option", f"onnx_model takes a path, not {path!r:.60}")
    # Symbolic links are not resolved: in a download cache, a model's weights lie beside the link and not its target.
    found = recording.find_file(Path(path)).absolute()
    return model_of(Attachment(found), read_onnx(found), providers, threads, options)


onnx_model.__module__ = "dflowc"
