"""Checks the specs that a UDF's generated C++ wrapper cannot see: those of constants, items of lists, and queues."""

import contextlib
import functools
import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, NamedTuple, NoReturn

from dflowc._binding.hooks import close_async_generator, close_generator
from dflowc._binding.native import bridge
from dflowc._binding.plan import CallPlan
from dflowc.compiler.errors import DflowError
from dflowc.compiler.port_spec import Mismatch, PortSpec, is_sequence
from dflowc.compiler.specs import compare, describe_value
from dflowc.compiler.values import SKIP, Skip

Check = Callable[[Any], None]
Sizes = dict[str, int]


class _Port(NamedTuple):
    spec: PortSpec
    is_output: bool
    # Its index among the call's input streams, or among its outputs.
    number: int
    # Its index among the Python function's arguments, constants included, or among its results.
    slot: int
    name: str = ""


class Complaints:
    """Builds the errors for one call's bad arguments or results, whether this module or the bridge finds them."""

    def __init__(self, node: str, call: CallPlan) -> None:
        self._node = node
        self._proc = node if call.proc == "__call__" else f"{node}.{call.proc}"
        self._place = f", {call.location}" if call.location else ""
        self._senders = [argument.sender for argument in call.arguments if argument.stream is not None]
        self._output_count = call.output_count

    def mismatch(
        self,
        value: Any,
        is_output: int,
        index: int,
        port: str,
        expected: str,
        size_name: str | None,
        size: int,
    ) -> DflowError:
        """The error for a mismatch that the wrapper found. The bridge calls this."""
        return self._mismatch(Mismatch(value, "", size_name, size), bool(is_output), index, port, expected)

    def at_port(self, port: _Port, found: Mismatch) -> DflowError:
        return self._mismatch(found, port.is_output, port.number, port.name, str(port.spec))

    def _mismatch(self, found: Mismatch, is_output: bool, index: int, port: str, expected: str) -> DflowError:
        received = found.received
        if is_output:
            which = f"output {index}" if self._output_count > 1 else "its result"
            message = f"{self._node} returned what its own annotation does not allow"
            detail = compare((expected, f"{which}{self._place}"), (received, ""))
        else:
            message = f"{self._node} cannot take what {self._senders[index]} gives"
            detail = compare(
                (expected, f"{self._proc}({port}){self._place}"), (received, self._senders[index])
            )
        if found.size_name is not None:
            detail += f"\n{found.size_name} is already {found.size} in this call"
        facts = {"expected": expected, "received": received, "is_output": is_output}
        return DflowError("misconfig.type", message, detail=detail, facts=facts)

    def wrong_count(self, result: Any) -> DflowError:
        gave = (
            f"{len(result)} values" if isinstance(result, tuple | list) else f"one {describe_value(result)}"
        )
        return DflowError(
            "runtime.udf_failed",
            f"{self._proc} has {self._output_count} outputs, but returned {gave}{self._place}",
            hint=f"return a tuple of {self._output_count}, with df.SKIP where there is nothing",
        )

    def refuse_non_iterator(self, result: Any) -> NoReturn:
        if inspect.iscoroutine(result):
            result.close()
        raise DflowError(
            "misconfig.type",
            f"{self._proc} is a generator under its decorator, but returned {describe_value(result)}{self._place}",
            hint="call it from a plain function that returns that value, or from one that does `yield from` it",
        )

    def unawaited(self, result: Any) -> DflowError:
        is_coroutine = inspect.iscoroutine(result)
        if is_coroutine:
            result.close()
        kind = "a coroutine" if is_coroutine else "an async generator"
        return DflowError(
            "misconfig.type",
            f"{self._proc} gave {kind}, which nothing would run{self._place}",
            hint=f"{'await it' if is_coroutine else 'yield its items'}, in a function written with `async def`",
        )

    def refuse_if_ambiguous(self, result: tuple[Any, ...] | list[Any]) -> Skip | None:
        """Fails each member of a batch whose result could list either its outputs or its members.

        That is a tuple for one output, or a list of sequences for several. Gives df.SKIP to send in its place.
        """
        if self._output_count == 1:
            message = f"{self._proc} has one output, but returned a tuple for its batch{self._place}"
            hint = (
                "for several outputs, annotate it -> tuple[A, B]; for one item for each member, return a list"
            )
        elif any(isinstance(each, tuple | list) for each in result):
            message = f"{self._proc} has {self._output_count} outputs, but returned a list for its batch{self._place}"
            hint = f"return a tuple of {self._output_count}, each an array or a list with an item for each member"
        else:
            return None
        error = DflowError("runtime.udf_failed", message, hint=hint)
        for member in range(bridge.batch_size()):
            bridge.refuse_member(member, error, False)
        return SKIP


def _input_ports(call: CallPlan) -> list[_Port]:
    streams = [(slot, each) for slot, each in enumerate(call.arguments) if each.stream is not None]
    return [
        _Port(each.spec, False, number, slot, each.port)
        for number, (slot, each) in enumerate(streams)
        if each.spec is not None
    ]


def queue_check(node: str, call: CallPlan, index: int) -> Check | None:
    """A check for each value that a Queue function reads from this input. None if the input has no spec."""
    port = next((each for each in _input_ports(call) if each.number == index), None)
    if port is None:
        return None
    complaints = Complaints(node, call)

    def check(value: Any) -> None:
        if found := port.spec.find_mismatch(value, {}):
            raise complaints.at_port(port, found)

    return check


class CallChecks:
    """Checks a call against the specs inside its lists, and against the named sizes that its constants have fixed."""

    def __init__(self, node: str, call: CallPlan) -> None:
        self._call = call
        self._complaints = Complaints(node, call)
        self._constant_sizes: Sizes = {}
        for each in call.arguments:
            if each.stream is None and each.spec is not None:
                each.spec.find_mismatch(each.constant, self._constant_sizes)
        inputs = [] if call.kind == "queue" else _input_ports(call)
        outputs = [_Port(spec, True, at, at) for at, spec in enumerate(call.output_specs) if spec]
        # Arrays come before lists, since they fix names for the lists' items.
        self._inputs, self._outputs = (
            sorted(ports, key=lambda port: port.spec.depth) for ports in (inputs, outputs)
        )

    def guard(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps the function in these checks, unless its C++ wrapper already makes all that are needed."""
        is_needed = any(
            port.spec.depth > 0 or not self._constant_sizes.keys().isdisjoint(port.spec.parts[1] or ())
            for port in (*self._inputs, *self._outputs)
        )
        return functools.partial(self._checked_call, function) if is_needed else function

    def _checked_call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        sizes = dict(self._constant_sizes)
        # In a batch, a name is one size across the items that belong to one member.
        members: list[Sizes] = [{} for _ in range(bridge.batch_size())]
        if not self._check(self._inputs, (*args, *kwargs.values()), sizes, members):
            # The runtime fails the members that were refused, and calls again with the others.
            raise DflowError("misconfig.type", "a member of the batch does not meet its spec")
        result = function(*args, **kwargs)
        check = functools.partial(self._checked_result, sizes, members)
        if not self._call.is_generator:
            is_awaited = self._call.is_async and inspect.isawaitable(result)
            return _checked_outcome(check, result) if is_awaited else check(result)
        if isinstance(result, AsyncIterator):
            return _checked_async_items(check, result)
        return _checked_items(check, result) if isinstance(result, Iterator) else result

    def _checked_result(self, sizes: Sizes, members: list[Sizes], result: Any) -> Any:
        results = result if self._call.output_count > 1 else (result,)
        if isinstance(results, tuple | list) and len(results) == self._call.output_count:
            self._check(self._outputs, results, dict(sizes), members)
        return result

    def _check(self, ports: list[_Port], values: Any, sizes: Sizes, members: list[Sizes]) -> bool:
        """False if it has refused some members of a batch. Any other mismatch is raised."""
        are_all_good = True
        for port in ports:
            value = values[port.slot]
            if members and port.spec.depth > 0:
                are_all_good &= self._check_members(port, value, sizes, members)
                continue
            found = None if value is SKIP else _find_mismatch(port, None, value, sizes)
            # Anything else that is wrong with an array is for the wrapper to find.
            if found and (port.spec.depth > 0 or found.size_name is not None):
                raise self._complaints.at_port(port, found)
        return are_all_good

    def _check_members(self, port: _Port, items: Any, sizes: Sizes, members: list[Sizes]) -> bool:
        # The runtime refuses a result that has not one item for each member.
        if not is_sequence(items) or len(items) != len(members):
            return True
        port, are_all_good = port._replace(spec=port.spec.of_member()), True
        for index, (item, own_sizes) in enumerate(zip(items, members, strict=True)):
            if port.is_output and (item is SKIP or isinstance(item, BaseException)):
                continue
            own_sizes.update(sizes)
            if found := _find_mismatch(port, index, item, own_sizes):
                bridge.refuse_member(index, self._complaints.at_port(port, found), not port.is_output)
                are_all_good = False
        return are_all_good


def _find_mismatch(port: _Port, member: int | None, value: Any, sizes: Sizes) -> Mismatch | None:
    """Checks a list that a join reuses only for its first call, and again if a size that it names has changed."""
    cache = None if port.is_output or port.spec.depth == 0 else bridge.reuse_cache(port.number, member)
    if cache is None:
        return port.spec.find_mismatch(value, sizes)
    key = port.spec, *(sizes.get(size) for size in port.spec.parts[1] or () if isinstance(size, str))
    if key in cache:
        return None
    found = port.spec.find_mismatch(value, sizes)
    if found is None:
        cache[key] = True
    return found


def _checked_items(check: Callable[[Any], Any], items: Iterator[Any]) -> Iterator[Any]:
    try:
        # map() keeps no reference to an item. If one were kept, the runtime would have to copy the item.
        yield from map(check, items)
    finally:
        close_generator(items)


async def _checked_outcome(check: Callable[[Any], Any], result: Awaitable[Any]) -> Any:
    return check(await result)


async def _checked_async_items(check: Callable[[Any], Any], items: AsyncIterator[Any]) -> AsyncIterator[Any]:
    try:
        with contextlib.suppress(StopAsyncIteration):
            while True:
                yield check(await anext(items))
    finally:
        await close_async_generator(items)
