"""The decorators that make methods low-level, and how those methods are called."""

import contextlib
import itertools
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from dflowc._base.signatures import signature_of
from dflowc._binding.low_level.context import FlowMsgQueue, MetaRunContext, current_call
from dflowc._binding.low_level.message import FlowMsg, api
from dflowc._binding.low_level.statuses import FLOW_FUNC_ERR_END_OF_STREAM
from dflowc._binding.native import ffi, lib
from dflowc.compiler.errors import DflowError
from dflowc.compiler.values import SKIP, Skip

_F = TypeVar("_F", bound=Callable[..., Any])

# Plain data on the method itself, so that it is pickled with it. Bundles store these names.
_INIT, _PROC = "flow_func_init", "flow_func_proc"


def init_wrapper(method: _F | None = None, /) -> Any:
    """Marks `method` as `def init(self, params)`, which runs after the constructor and may return a status."""
    if method is None:
        return init_wrapper
    setattr(method, _INIT, True)
    return method


def proc_wrapper(method: _F | None = None, /, *, outputs: int = 1, queues: bool | None = None) -> Any:
    """Marks `method` as `def proc(self, context, inputs)`, which may return a status.

    It has `outputs` outputs, and sends on them with `context.set_output`. With `queues`, it is called only once, and
    `inputs` are FlowMsgQueues that it reads itself. By default, `queues` follows from the annotation of `inputs`.
    """
    if type(outputs) is not int or outputs < 0:
        raise DflowError("misconfig.option", f"outputs must be an int from 0, not {outputs!r}")

    def mark(method: _F) -> _F:
        annotations = (str(each.annotation) for each in signature_of(method).parameters.values())
        takes_queues = any("FlowMsgQueue" in text for text in annotations) if queues is None else queues
        setattr(method, _PROC, (outputs, takes_queues))
        return method

    return mark if method is None else mark(method)


def proc_marks(method: Any) -> tuple[int, bool] | None:
    """A low-level proc's number of outputs, and whether it takes queues."""
    return getattr(method, _PROC, None)


def is_init(method: Any) -> bool:
    return getattr(method, _INIT, False) is True


def _status(result: Any) -> int:
    if result is not None and not (isinstance(result, int) and 0 <= result < 2**31):
        hint = "return a status or nothing, and send results with context.set_output()"
        raise DflowError("misconfig.type", f"it returned {result!r:.40}, which is no status", hint=hint)
    return result or 0


class LowLevel:
    """Drives the marked methods of one object."""

    def __init__(self, attributes: Mapping[str, Any]) -> None:
        self._context = MetaRunContext(attributes)

    def init(self, method: Callable[..., Any]) -> int:
        return _status(method(self._context))

    def adapt(self, method: Callable[..., Any]) -> Callable[[], Skip]:
        """The proc as a function without arguments. That returns df.SKIP, since a proc sends its outputs itself."""
        marks = proc_marks(method)
        assert marks is not None

        def with_messages() -> Skip:
            call = current_call()
            handles = (lib.dfrt_call_argument(call, index) for index in itertools.count())
            inputs = [FlowMsg(api.retain(each)) for each in itertools.takewhile(ffi.NULL.__ne__, handles)]
            lib.dfrt_call_set_status(call, _status(method(self._context, inputs)))
            return SKIP

        def with_queues() -> Skip:
            call = current_call()
            with contextlib.suppress(EOFError):
                status = _status(method(self._context, list(map(FlowMsgQueue, range(api.input_count(call))))))
                lib.dfrt_call_set_status(call, 0 if status == FLOW_FUNC_ERR_END_OF_STREAM else status)
            return SKIP

        return with_queues if marks[1] else with_messages
