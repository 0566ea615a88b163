"""A Python function or class as the code of a node: its procs, and how a call of one is recorded."""

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflowc._base.signatures import signature_of
from dflowc._binding.low_level.wrappers import LowLevel, is_init, proc_marks
from dflowc._binding.plan import PythonTarget
from dflowc._udf import recorder as recording
from dflowc._udf.annotations import Annotations, Scope, innermost, layers, location_of
from dflowc._udf.arguments import check_constants, input_names, match_parameters
from dflowc._udf.code import Code, Stored
from dflowc._udf.options import Options, given_to, output_count
from dflowc._udf.recorder import Instance, LiveArgument, LiveNode, Recorder, Stream, wiring_error
from dflowc._udf.torch_host import TorchHost, choose_device
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError
from dflowc.compiler.options import require_known

if TYPE_CHECKING:
    from dflowc._udf.native import NativeCode


def _name_of(target: Any) -> str:
    while isinstance(target, functools.partial):
        target = target.func
    return str(getattr(target, "__name__", type(target).__name__)).strip("<>")


class PythonCode(Code):
    """A subclass gives the `recipe`, since it knows the public function that made the UDF."""

    target: Callable[..., Any]

    def __init__(self, target: Callable[..., Any], scope: Scope) -> None:
        self.target = self.public = target
        self.name = _name_of(target)
        self.key = id(target)
        self.scope = scope
        self.is_class = inspect.isclass(target)
        self._procs: dict[tuple[str, int | None], ir.Proc] = {}

    def use(self, options: Options, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (recorder := recording.active.get()) is None:
            return self.target(*args, **kwargs)
        if options.get("native"):
            self._require_plain_function(options)
        self._require_procs(options.get("outputs"))
        node = recorder.add_node(self, options)
        if not self.is_class:
            return self._call(recorder, node, ir.CALL, args, kwargs)
        node.args, node.kwargs = args, kwargs
        if any(isinstance(each, Stream) for each in (*args, *kwargs.values())):
            hint = f"construct it with its settings, then call it with streams: {self.name}(...)(stream)"
            raise wiring_error(f"the constructor of {node.name} is given a stream", hint, node.name)
        try:
            self.constructor_signature().bind(*args, **self.constructor_keywords(kwargs))
        except TypeError as error:
            recorder.issues.append(
                wiring_error(f"{node.name} cannot be constructed: {error}", node=node.name)
            )
        return Instance(node, self._call)

    def option_problems(self, node: ir.Node) -> Iterator[str]:
        if node.device and not self._is_torch_module():
            yield "device is for a @df.npu_model class"

    def _require_procs(self, outputs: int | Mapping[str, int] | None) -> None:
        """A misspelt proc in `outputs=` would leave the real one with one output, which holds its whole tuple."""
        if isinstance(outputs, Mapping):
            procs = [name for name in self._methods() if name not in vars(object)]
            with given_to(self.name):
                require_known(outputs, procs if self.is_class else [ir.CALL], "proc for outputs= called")

    def _require_plain_function(self, options: Options) -> None:
        proc = None if self.is_class else self.proc(ir.CALL, options)
        if proc is None or proc.is_generator or proc.takes_queues or proc.is_async:
            kind = (
                "a class"
                if proc is None
                else "a Queue function"
                if proc.takes_queues
                else "async"
                if proc.is_async
                else "a generator"
            )
            message = f"{self.name} is {kind}, at {(proc and proc.location) or recording.user_location()}"
            hint = "native code keeps no state and gives one result a call: write a function that takes the settings"
            raise DflowError("build.unsupported", message, node=self.name, hint=hint)

    def alone(self, options: Options) -> Code:
        if not options.get("native"):
            return self
        self._require_plain_function(options)
        stream = Recorder().new_stream("input")
        parameters = list(signature_of(self.target).parameters.values())
        arguments = [LiveArgument(stream, at) for at in range(len(input_names(parameters)))]
        return self._compile(self.proc(ir.CALL, options), arguments)

    def _compile(self, proc: ir.Proc, arguments: list[LiveArgument]) -> "NativeCode":
        # Imported here, so that an executor that imports a module of UDFs does not load the compiler.
        from dflowc._udf.native import compile_call

        return compile_call(self, proc, arguments)

    def stored_as(self, stored: Stored) -> "PythonCode":
        code = copy.copy(self)
        code.stored, code.name, code.key = stored, stored.udf.name, (self.key, stored.library)
        return code

    def device(self, node: ir.Node) -> str:
        if node.device and node.placement == "ray":
            # The driver's own devices say nothing about those of the actor's host.
            asked = [kind for key, kind in (("NPU", "npu"), ("GPU", "cuda")) if dict(node.resources).get(key)]
            return node.device if node.device != "auto" else (*asked, "cuda" if node.devices else "cpu")[0]
        return choose_device(node.device, node.name) if node.device else "cpu"

    def python_target(self, live: LiveNode, node: ir.Node, device: str) -> PythonTarget:
        if node.device:
            return PythonTarget(
                TorchHost,
                (self.target, device, node.placement != "thread", live.args, live.kwargs),
                wants_tensors=True,
            )
        is_low_level = self.init_method() or any(map(proc_marks, self._methods().values()))
        make_driver = functools.partial(LowLevel, live.kwargs) if is_low_level else None
        return PythonTarget(
            self.target, live.args, self.constructor_keywords(live.kwargs), self.init_method(), make_driver
        )

    def _is_torch_module(self) -> bool:
        return any(
            base.__module__ == "torch.nn.modules.module" for base in getattr(self.target, "__mro__", ())
        )

    def constructor_signature(self) -> inspect.Signature:
        # From __init__ as it is now: another decorator may have added it after ours.
        init = self._method("__init__")
        return signature_of(
            init if init and inspect.isfunction(innermost(getattr(init, "__func__", init))) else self.target
        )

    def constructor_keywords(self, kwargs: Mapping[str, Any]) -> Mapping[str, Any]:
        """A low-level class's keywords are its attributes, of which a constructor gets those that it names."""
        if not self.is_class or not any(proc_marks(each) for each in self._methods().values()):
            return kwargs
        parameters = self.constructor_signature().parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        return {name: value for name, value in kwargs.items() if takes_any or name in parameters}

    def init_method(self) -> str | None:
        return next((name for name, method in self._methods().items() if is_init(method)), None)

    def _methods(self) -> dict[str, Callable[..., Any]]:
        found = ((name, self._method(name)) for name in dir(self.target) if self.is_class)
        return {name: method for name, method in found if method is not None}

    def default_procs(self, options: Options) -> list[ir.Proc]:
        self._require_procs(options.get("outputs"))
        names = [ir.CALL]
        if self.is_class and self._method(ir.CALL) is None:
            left_out = ("close", "options", self.init_method())
            names = [name for name in self._methods() if not name.startswith("_") and name not in left_out]
        return [self.proc(name, options) for name in names]

    def lower(self, udf_id: str, procs: tuple[ir.Proc, ...]) -> ir.Udf:
        location = procs[0].location
        source_name = Path(location.file).name if location else "a library"
        if self.stored and isinstance(self.stored.udf, ir.PythonUdf):
            procs, source_name = self.stored.udf.procs, self.stored.udf.source_name
        return ir.PythonUdf(udf_id, self.name, self.is_class, procs, source_name, location)

    def _method(self, name: str) -> Callable[..., Any] | None:
        """The class's method of that name, bound as on an instance, so that its signature has no `self`."""
        assert isinstance(self.target, type)
        found = next((vars(base)[name] for base in self.target.__mro__ if name in vars(base)), None)
        if isinstance(found, staticmethod | classmethod):
            return found.__get__(None, self.target)
        if not callable(found) or inspect.isclass(found):
            return None
        return types.MethodType(found, object()) if hasattr(type(found), "__get__") else found

    def function(self, proc: str) -> Callable[..., Any]:
        proc = "forward" if proc == ir.CALL and self._is_torch_module() else proc
        function = self._method(proc) if self.is_class else self.target
        if function is None or proc == "close":
            problem = "is called when the run closes, not by the graph" if function else "is not a method"
            raise wiring_error(f"{self.name}.{proc} {problem}", node=self.name)
        return function

    def proc(self, name: str, options: Options) -> ir.Proc:
        if self.stored:
            return ir.find_proc(self.stored.udf, name)
        key = (name, output_count(options, name))
        if key not in self._procs:
            self._procs[key] = self._read_proc(*key)
        return self._procs[key]

    def _read_proc(self, name: str, count: int | None) -> ir.Proc:
        function = self.function(name)
        location = location_of(function)
        # A decorator may be a generator or async where the function under it is not, and the reverse.
        chain = list(layers(function))
        is_async_generator = any(map(inspect.isasyncgenfunction, chain))
        is_async = is_async_generator or any(map(inspect.iscoroutinefunction, chain))
        if marks := proc_marks(function):
            count = marks[0] if count is None else count
            # Checked first, since an absurd count would otherwise be allocated.
            recording.check_port_counts(self.name, 0, count, self.name)
            outputs = (ir.Port(),) * count
            return ir.Proc(
                name, (), outputs, location, takes_queues=marks[1], is_low_level=True, is_async=is_async
            )
        signature, annotations = signature_of(function), Annotations(function, self.scope)
        is_generator = is_async_generator or any(map(inspect.isgeneratorfunction, chain))
        result = signature.return_annotation
        return ir.Proc(
            name,
            tuple(map(annotations.parameter, signature.parameters.values())),
            annotations.outputs(annotations.item_of(result) if is_generator else result, count),
            location,
            is_generator,
            takes_queues=any(map(annotations.is_queue, signature.parameters.values())),
            is_async=is_async,
        )

    def _check_queues(self, node: LiveNode, name: str, arguments: list[LiveArgument]) -> Iterator[DflowError]:
        function = self.function(name)
        annotations, parameters = (
            Annotations(function, self.scope),
            list(signature_of(function).parameters.values()),
        )
        for argument in arguments:
            parameter = parameters[argument.parameter]
            if annotations.is_queue(parameter) != isinstance(argument.value, Stream):
                hint = "each stream that it takes must be annotated df.Queue, and each df.Queue must be given a stream"
                yield wiring_error(
                    f"{node.name} is a Queue function, but for {parameter.name}", hint, node.name
                )

    def _call(
        self, recorder: Recorder, node: LiveNode, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        signature, proc = signature_of(self.function(name)), self.proc(name, node.options)
        if proc.is_low_level:
            return recording.call_with_streams(recorder, node, proc, args, kwargs)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            hint = f"it takes ({', '.join(signature.parameters)})"
            recorder.issues.append(wiring_error(f"{node.name} cannot be called so: {error}", hint, node.name))
            arguments = []
        else:
            arguments = match_parameters(signature, args, kwargs)
            recorder.issues += (mismatches := check_constants(node, proc, arguments))
            recorder.issues += self._check_queues(node, name, arguments) if proc.takes_queues else ()
            if node.options.get("native") and not mismatches:
                try:
                    node.code = traced = self._compile(proc, arguments)
                except DflowError as error:
                    recorder.issues.append(error)
                else:
                    proc = traced.proc
                    arguments = [
                        LiveArgument(each.value, at, each.keyword) for at, each in enumerate(arguments)
                    ]
        return recording.as_result(recorder.add_call(node, proc, arguments))
