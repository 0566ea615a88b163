"""`df.pyflow`, and the marks that it leaves on functions and classes."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from dflowc._base import unpickling
from dflowc._udf import recorder as recording
from dflowc._udf.annotations import local_aliases
from dflowc._udf.code import Recipe
from dflowc._udf.configured import Configured, check_options, parts_of
from dflowc._udf.options import Options
from dflowc._udf.python_code import PythonCode
from dflowc.compiler.errors import DflowError
from dflowc.compiler.origins import is_installed

_P = ParamSpec("_P")
_R = TypeVar("_R")
_R_co = TypeVar("_R_co", covariant=True)
_C = TypeVar("_C", bound=type)

# The attribute under which a decorated function, or a decorated class's `__new__`, has its definition.
_MARK = "_dflowc_udf"
# CPython's Py_TPFLAGS_HEAPTYPE and Py_TPFLAGS_IMMUTABLETYPE.
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


class FunctionUdf(Protocol[_P, _R_co]):
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R_co: ...
    def options(self, **options: Any) -> "FunctionUdf[_P, _R_co]": ...


class Decorator(Protocol):
    @overload
    def __call__(self, udf: _C, /) -> _C: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, udf: Callable[_P, _R], /) -> FunctionUdf[_P, _R]: ...


class PyflowCode(PythonCode):
    def recipe(self) -> Recipe:
        return pyflow, (self.public,), {}


def _wrap_function(code: PythonCode, options: Options) -> Callable[..., Any]:
    target = code.target

    @functools.wraps(target)
    def udf(*args: Any, **kwargs: Any) -> Any:
        return target(*args, **kwargs) if recording.active.get() is None else code.use(options, args, kwargs)

    configured = Configured(code, options)
    vars(udf).update({_MARK: configured, "options": configured.options})
    code.public = udf
    return udf


class _ClassOptions:
    """`Class.options`. An instance's own attribute of that name hides it."""

    def __get__(self, instance: object, owner: type) -> Callable[..., Configured]:
        configured = as_configured(owner)
        assert configured is not None
        return configured.options


def _mark_class(cls: type, code: PythonCode, options: Options) -> None:
    """Changes the class's `__new__` to add a node when a graph is being recorded. The class itself is not replaced."""
    own_new = vars(cls).get("__new__")
    looks_like = cls.__new__ if inspect.isfunction(cls.__new__) else cls.__init__  # type: ignore[misc]

    def __new__(klass: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recording.active.get() is not None and (configured := as_configured(klass)):
            return configured(*args, **kwargs)
        # Not `cls`, which a decorator such as dataclass(slots=True) may have replaced with a copy.
        holder = next(
            base for base in klass.__mro__ if getattr(vars(base).get("__new__"), "__func__", None) is __new__
        )
        create = own_new or super(holder, klass).__new__
        if create is not object.__new__:
            return create(klass, *args, **kwargs)
        if (args or kwargs) and klass.__init__ is object.__init__:
            raise TypeError(f"{klass.__name__}() takes no arguments")
        return create(klass)

    # For inspect.signature(cls).
    vars(__new__).update({_MARK: Configured(code, options), "own_new": own_new})
    vars(__new__)["__wrapped__"] = (lambda cls: None) if looks_like is object.__init__ else looks_like
    cls.__new__ = staticmethod(__new__)  # type: ignore[method-assign]
    if not any("options" in vars(base) for base in cls.__mro__):
        cls.options = _ClassOptions()  # type: ignore[attr-defined]


def unmarked(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """A decorated class's attributes as the user wrote them."""
    own_new = vars(cls.__new__)["own_new"]
    kept = {name: value for name, value in attributes.items() if not isinstance(value, _ClassOptions)}
    del kept["__new__"]
    return {**kept, "__new__": own_new} if own_new else kept


def is_marked_class(cls: type) -> bool:
    return "__new__" in vars(cls) and hasattr(cls.__new__, _MARK)


def as_configured(udf: Any) -> Configured | None:
    """The code and options of a UDF. None for any other object."""
    if isinstance(udf, Configured):
        return udf
    if isinstance(udf, types.FunctionType):
        configured: Configured | None = vars(udf).get(_MARK)
        # Another decorator on top copies the mark, but is not the UDF.
        return configured if configured and parts_of(configured)[0].public is udf else None
    if not isinstance(udf, type) or (base := next(filter(is_marked_class, udf.__mro__), None)) is None:
        return None
    configured = getattr(base.__new__, _MARK)
    assert configured is not None
    code, options = parts_of(configured)
    assert isinstance(code, PythonCode)
    return (
        configured
        if code.target is udf
        else Configured(PyflowCode(udf, code.scope), {**options, **({} if base is udf else {"name": None})})
    )


def _belongs_to_a_library(cls: type) -> bool:
    """Whether an installed package defines the class. One that is being decorated is not yet in its module."""
    module = sys.modules.get(cls.__module__)
    return getattr(module, cls.__name__, None) is cls and is_installed(
        getattr(module, "__file__", None) or ""
    )


def declare(udf: Any, options: Options, *, is_decorator: bool) -> Any:
    configured = as_configured(udf)
    if configured is not None and (not isinstance(udf, type) or is_marked_class(udf)):
        return configured.options(**options) if options else udf
    if not callable(udf):
        hint = 'options are keywords: @df.pyflow(name="...")'
        raise DflowError(
            "misconfig.option", f"pyflow takes a function or a class, not {udf!r:.60}", hint=hint
        )
    code = PyflowCode(udf, local_aliases(recording.user_frame()))
    options = check_options(options, code.name)
    if not code.is_class:
        return _wrap_function(code, options)
    is_mutable = udf.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
    if not (is_decorator and is_mutable) or _belongs_to_a_library(udf):
        return Configured(code, options)
    _mark_class(udf, code, options)
    return udf


@overload
def pyflow(udf: _C, /, **options: Any) -> _C: ...
@overload
def pyflow(udf: Callable[_P, _R], /, **options: Any) -> FunctionUdf[_P, _R]: ...
@overload
def pyflow(**options: Any) -> Decorator: ...
def pyflow(udf: Any = None, /, **options: Any) -> Any:
    """Makes a function or class a UDF: inside a graph, calling it adds a node. Elsewhere it acts as before.

    Args:
        udf: A function, another callable, or a class. Without it, the result is a decorator.
        options: The options of its nodes, such as `name`, `replicas` or `placement`; see docs/python-api.md.
    """
    if udf is None:
        return functools.partial(declare, options=options, is_decorator=True)
    return declare(udf, options, is_decorator=not options)


pyflow.__module__ = "dflowc"


def decorate_loaded_classes() -> None:
    while unpickling.undecorated_classes:
        cls, options = unpickling.undecorated_classes.pop()
        if not is_marked_class(cls):
            pyflow(**options)(cls)
