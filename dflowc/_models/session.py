"""An ONNX model as it runs. Executors import this and onnx_values.py, and nothing else of the package."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from dflowc._base.attachments import Attachment
from dflowc._base.extras import require_extra
from dflowc._binding.resources import cpu_count
from dflowc._models.onnx_values import CONVERTERS, Input, bind
from dflowc._remote.pinning import Pins
from dflowc._udf.context import context
from dflowc.compiler.errors import DflowError
from dflowc.compiler.stamps import Stamps, require_unchanged

CPU = "CPUExecutionProvider"
CUDA_PROVIDERS = ("CUDAExecutionProvider", "TensorrtExecutionProvider")
# ONNX Runtime's execution providers, each with its options.
Providers = tuple[tuple[str, Mapping[str, Any]], ...]


def runtime() -> Any:
    return require_extra("onnxruntime", "onnx", "an ONNX model")


def missing_provider(name: str, why: str) -> DflowError:
    hint = (
        f"install an ONNX Runtime that has it; this one has {', '.join(runtime().get_available_providers())}"
    )
    return DflowError("build.plugin_missing", f"the provider {name} {why}", hint=hint)


def _share_of_cores(replicas: int) -> int:
    # The driver gives each executor its share of the cores in this variable.
    told = os.environ.get("OMP_NUM_THREADS", "")
    return int(told) if told.isdecimal() else max(1, cpu_count() // replicas)


def _on_device(providers: Providers, number: str) -> Providers:
    return tuple(
        (name, {**settings, "device_id": number} if name in CUDA_PROVIDERS else settings)
        for name, settings in providers
    )


class Session:
    def __init__(
        self,
        model: str | os.PathLike[str],
        files: Stamps,
        inputs: Sequence[Input],
        providers: Providers,
        threads: int | None,
        replicas: int,
        selects_device: bool = False,
    ) -> None:
        """`selects_device` is for a replica on a thread that a deploy file gives a device. An executor sees only its own."""
        if selects_device:
            providers = _on_device(providers, context().device.rpartition(":")[2])
        ort, path = runtime(), os.fspath(model)
        # An executor's copy was checked as it was made.
        files = files if path == files[0][0] else ()
        self._inputs = inputs
        self._converters = [(each.name, CONVERTERS[each.kind]) for each in inputs]
        require_unchanged(files)
        # ONNX Runtime maps external weights, so it would see them rewritten. An executor is given a copy already.
        self._pins = Pins()
        if isinstance(model, Attachment) and model.companions:
            path = os.fspath(self._pins.pin(model))
        options = ort.SessionOptions()
        options.intra_op_num_threads = threads or _share_of_cores(replicas)
        # Between calls, its threads would spin on the cores that other nodes need.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Its failures are raised, so its log would say each twice.
        options.log_severity_level = 4
        preferred = providers[0][0]
        if preferred != CPU:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        try:
            self._session = ort.InferenceSession(
                path, options, [(name, dict(settings)) for name, settings in providers], enable_fallback=False
            )
        except Exception as error:
            first, _, rest = str(error).partition("\n")
            raise DflowError(
                "io.parse", f"ONNX Runtime cannot load {os.fspath(model)}: {first}", detail=rest
            ) from None
        finally:
            # The mapping outlives the copy, which is kept only for other replicas to share.
            if replicas == 1:
                self._pins.release()
        require_unchanged(files)
        for name, _ in providers:
            if name not in self._session.get_providers():
                raise missing_provider(name, "did not start")
        if preferred != CPU:
            self._require_used(preferred)
        self._outputs = [each.name for each in self._session.get_outputs()]

    def _require_used(self, provider: str) -> None:
        """ONNX Runtime silently gives the CPU every operator that the providers before it decline."""
        if all(each.ep_name != provider for each in self._session.get_provider_graph_assignment_info()):
            raise DflowError(
                "misconfig.option",
                f"the provider {provider} takes none of the model's operators",
                hint="remove it from providers=, or export the model with operators and dtypes that it supports",
            )

    def run(self, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Checks the specs, since no wrapper has, and runs the model. ONNX Runtime itself would silently convert a list."""
        values = bind(self._inputs, args, kwargs)
        for port, value in zip(self._inputs, values, strict=True):
            port.check(value)
        return tuple(self._compute(values))

    def __call__(self, *args: Any) -> Any:
        results = self._compute(args)
        return tuple(results) if len(results) > 1 else results[0]

    def _compute(self, values: Sequence[Any]) -> Any:
        """Runs the model. ONNX Runtime reads the arrays without a copy, and releases the GIL."""
        feed = {name: convert(value) for (name, convert), value in zip(self._converters, values, strict=True)}
        return self._session.run(self._outputs, feed)
