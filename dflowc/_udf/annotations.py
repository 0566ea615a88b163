"""Reads ports from a function's annotations."""

import builtins
import collections.abc
import dataclasses
import functools
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any

import numpy as np

from dflowc._base.introspection import closure_by_name
from dflowc._binding.queue import Queue
from dflowc.compiler import ir
from dflowc.compiler.errors import DflowError, summarize
from dflowc.compiler.specs import Spec, dtype_name, from_parts, sizes
from dflowc.compiler.values import Skip

Scope = Mapping[str, Any]

_ITERABLES = (
    collections.abc.Iterator,
    collections.abc.Iterable,
    collections.abc.Generator,
    collections.abc.AsyncIterator,
    collections.abc.AsyncIterable,
    collections.abc.AsyncGenerator,
)
_SEQUENCES = (list, collections.abc.Sequence, collections.abc.MutableSequence, collections.abc.Collection)
# Where reading a recursive alias, such as `type Tree = list[Tree]`, stops.
_MAX_LIST_DEPTH = 8


class _Unknown(type):
    """Stands for a name that exists only for type checking, so that `tuple[Frame, Box]` is still two outputs."""

    def __getattr__(cls, name: str) -> "_Unknown":
        if name.startswith("_"):
            raise AttributeError(name)
        return cls

    def __getitem__(cls, item: Any) -> "_Unknown":
        return cls


class _Names(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        return getattr(builtins, name, None) or _Unknown(name, (), {})


def local_aliases(frame: types.FrameType) -> Scope:
    """The types among a frame's locals. Postponed annotations may name them after the frame is gone."""
    if frame.f_locals is frame.f_globals:
        return {}
    return {
        name: value
        for name, value in frame.f_locals.items()
        if issubclass(type(value), type | Spec | types.ModuleType | int | str) or typing.get_origin(value)
    }


def innermost(function: Any) -> Any:
    """The function under any decorators, partials and callable instances."""
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return innermost(function.func)
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        return inspect.unwrap(type(function).__call__)
    return function


def layers(function: Any) -> Iterator[Any]:
    """Each function that a call may go through, from the outermost decorator to `innermost(function)`."""
    wrappers: list[Any] = []
    inner = inspect.unwrap(function, stop=wrappers.append)
    for layer in (*wrappers, inner):
        if isinstance(layer, functools.partial):
            yield from layers(layer.func)
        elif inspect.ismethod(layer) and inspect.isfunction(type(layer.__func__).__call__):
            yield from layers(layer.__func__)
        # inspect takes any object with __get__ for a routine, also one whose class has a __call__ in Python.
        elif inspect.isclass(layer) or (
            inspect.isroutine(layer) and not inspect.isfunction(type(layer).__call__)
        ):
            yield layer
        elif callable(layer):
            yield from layers(type(layer).__call__)


def location_of(function: Any) -> ir.Location | None:
    code = getattr(innermost(function), "__code__", None)
    return ir.Location(code.co_filename, code.co_firstlineno) if code else None


class Annotations:
    def __init__(self, function: Callable[..., Any], scope: Scope) -> None:
        self._function = innermost(function)
        self._scope = scope

    def parameter(self, parameter: inspect.Parameter) -> ir.Port:
        if self.is_queue(parameter):
            return self._queue_port(parameter)
        is_list = self._origins(parameter.annotation) in ([list], [collections.abc.Sequence])
        return dataclasses.replace(self._port(parameter.name, parameter.annotation), is_list=is_list)

    def _queue_port(self, parameter: inspect.Parameter) -> ir.Port:
        """The port of each value read from a df.Queue. The spec may be around the df.Queue, or in its brackets."""
        port = self._port(parameter.name, parameter.annotation)
        [queue] = (each for each in self._members(parameter.annotation) if each is not types.NoneType)
        inner = self._port(parameter.name, next(iter(typing.get_args(queue)), Any))
        return inner if port.spec is None and (inner.spec or inner.item) else port

    def is_queue(self, parameter: inspect.Parameter) -> bool:
        return self._origins(parameter.annotation) == [Queue]

    def item_of(self, annotation: Any) -> Any:
        """The X of a generator's Iterator[X]."""
        members = self._members(annotation)
        is_iterable = self._origins(annotation) in ([each] for each in _ITERABLES)
        return next(iter(typing.get_args(members[0])), Any) if is_iterable else Any

    def _origins(self, annotation: Any) -> list[Any]:
        return [
            typing.get_origin(each) or each
            for each in self._members(annotation)
            if each is not types.NoneType
        ]

    def outputs(self, annotation: Any, count: int | None) -> tuple[ir.Port, ...]:
        """The output ports that a return annotation implies. `count`, from `outputs=`, overrides their number."""
        members = self._members(annotation)
        whole = self._port("", annotation)
        implied: tuple[ir.Port, ...] = (whole,)
        if members == [types.NoneType]:
            implied = ()
        elif len(members) == 1 and typing.get_origin(members[0]) is tuple:
            items = typing.get_args(members[0])
            if len(items) > 1 and ... not in items:
                implied = tuple(self._port("", item) for item in items)
        return implied if count in (None, len(implied)) else (ir.Port(),) * (count or 0)

    def _evaluate(self, annotation: Any) -> Any:
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            return self._evaluate(self._evaluate_text(annotation))
        if type(annotation).__name__ == "TypeAliasType":
            return self._evaluate(annotation.__value__)
        return types.NoneType if annotation is None else annotation

    def _evaluate_text(self, text: str) -> Any:
        # From 3.14, annotations have a closure of their own, and in it the body of a method's class.
        own = closure_by_name(getattr(self._function, "__annotate__", None))
        names = _Names(getattr(self._function, "__globals__", {}))
        for scope in (self._scope, closure_by_name(self._function), own, own.get("__classdict__", {})):
            names.update(scope)
        try:
            value = eval(text, {}, names)
        except DflowError:
            raise
        except Exception as error:
            if "Spec(" in text:
                message = f"the annotation {text} cannot be evaluated: {summarize(error)}"
                raise DflowError(
                    "misconfig.type", message, hint="import what a spec uses at run time"
                ) from error
            # Prose, or a form that only type checkers know: it says nothing to us.
            return Any
        return Any if isinstance(value, str) and value == text else value

    def _members(self, annotation: Any, specs: list[Spec] | None = None) -> list[Any]:
        """The types that the annotation allows, but for df.Skip. Specs on the way are added to `specs`."""
        annotation = self._evaluate(annotation)
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is Annotated:
            if specs is not None:
                specs += [extra for extra in arguments[1:] if isinstance(extra, Spec)]
            return self._members(arguments[0], specs)
        if origin in (typing.Union, types.UnionType):
            return [member for argument in arguments for member in self._members(argument, specs)]
        return [] if annotation is Skip else [annotation]

    def _item_port(self, annotation: Any, depth: int) -> ir.Port | None:
        """The port of the X in list[X], Sequence[X] or tuple[X, ...], if it has a spec at any depth."""
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        is_sequence = origin in _SEQUENCES or (origin is tuple and arguments[1:] == (...,))
        if not (is_sequence and arguments) or depth == _MAX_LIST_DEPTH:
            return None
        item = self._port("", arguments[0], depth + 1)
        return item if item.spec or item.item else None

    def _port(self, name: str, annotation: Any, depth: int = 0) -> ir.Port:
        specs: list[Spec] = []
        members = self._members(annotation, specs)
        # A batch may return an exception in a member's place.
        members = [member for member in members if not (depth and _is_exception(member))]
        types_ = [member for member in members if member is not types.NoneType]
        is_optional = len(types_) < len(members)
        is_one_type = len(types_) == 1 or typing.get_origin(self._evaluate(annotation)) is Annotated
        if not is_one_type or not types_:
            return ir.Port(name, None, is_optional)
        specs.insert(0, Spec(_array_dtype(types_[0]) if len(types_) == 1 else None))
        dtype = next((found for spec in reversed(specs) if (found := dtype_name(spec))), None)
        shape = next((given for spec in reversed(specs) if (given := sizes(spec)) is not None), None)
        has_spec = len(specs) > 1 or dtype is not None
        if has_spec:
            return ir.Port(name, from_parts(dtype, shape), is_optional)
        return ir.Port(
            name, None, is_optional, item=self._item_port(types_[0], depth) if len(types_) == 1 else None
        )


def _is_exception(annotation: Any) -> bool:
    return isinstance(annotation, type) and issubclass(annotation, BaseException)


def _array_dtype(annotation: Any) -> type | None:
    """The np.float32 of npt.NDArray[np.float32]."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is np.ndarray and len(arguments) == 2:
        arguments = typing.get_args(arguments[1])
    elif getattr(origin, "__name__", "") != "NDArray":
        return None
    scalar = (typing.get_origin(arguments[0]) or arguments[0]) if arguments else None
    return scalar if isinstance(scalar, type) and issubclass(scalar, np.generic) else None
