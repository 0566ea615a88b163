"""The settings of the interpreter and of libraries that change what a UDF computes, which executors take from the driver."""

import contextlib
import contextvars
import decimal
import sys
import warnings
from typing import Any, NamedTuple

import numpy as np

from dflowc._remote.import_hooks import loaded, when_imported

_LOCALE_CATEGORIES = ("LC_COLLATE", "LC_MONETARY", "LC_NUMERIC", "LC_TIME")


class _NamedCategory(type):
    """Stands for the warning category of the same name, whose library may not be imported, and may never be."""

    def __subclasscheck__(cls, other: type) -> bool:
        return any(_name_of(base) == _name_of(cls) for base in other.__mro__)


def _name_of(category: Any) -> tuple[str, str]:
    return category.__module__, category.__name__


def _category(module: str, name: str) -> type:
    if module == "builtins":
        return vars(sys.modules[module])[name]  # type: ignore[no-any-return]
    return _NamedCategory(name, (Warning,), {"__module__": module})


def interpreter_options() -> list[str]:
    """-O, -W, -X utf8 and the others that multiprocessing passes on."""
    import subprocess

    return list(subprocess._args_from_interpreter_flags())  # type: ignore[attr-defined]


def interpreter_variables() -> dict[str, str]:
    """The interpreter options that change results, as environment variables for a process that Ray starts."""
    flags = {"PYTHONOPTIMIZE": sys.flags.optimize, "PYTHONUTF8": sys.flags.utf8_mode}
    return {name: str(value) for name, value in flags.items() if value}


class DriverSettings(NamedTuple):
    warning_filters: list[tuple[Any, ...]]
    recursion_limit: int
    int_digits: int
    locales: dict[str, str]
    numpy_errors: dict[str, Any]
    numpy_printing: dict[str, Any]
    decimal_context: decimal.Context
    # None if the driver has not imported torch.
    torch: tuple[str, str, bool, bool] | None

    @classmethod
    def capture(cls) -> "DriverSettings":
        """Reads the settings as the calling thread sees them."""
        import locale

        torch = loaded("torch")
        errors: dict[str, Any] = dict(np.geterr())
        locales = {name: locale.setlocale(getattr(locale, name)) for name in _LOCALE_CATEGORIES}
        # From Python 3.14, `catch_warnings` may keep its filters in a context variable.
        filters = getattr(warnings, "_get_filters", lambda: warnings.filters)()
        return cls(
            [(action, text, _name_of(category), *rest) for action, text, category, *rest in filters],
            sys.getrecursionlimit(),
            sys.get_int_max_str_digits(),
            {name: value for name, value in locales.items() if value != "C"},
            errors | ({"call": np.geterrcall()} if {"call", "log"} & set(errors.values()) else {}),
            dict(np.get_printoptions()),
            _decimal_context(),
            torch
            and (
                str(torch.get_default_dtype()).removeprefix("torch."),
                _matmul_precision(torch),
                torch.are_deterministic_algorithms_enabled(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
        )

    def apply_to_process(self) -> None:
        """Called after the UDFs' modules are imported, so that the driver's values override what those modules set."""
        sys.setrecursionlimit(self.recursion_limit)
        sys.set_int_max_str_digits(self.int_digits)
        for name, value in self.locales.items():
            import locale

            locale.setlocale(getattr(locale, name), value)
        filters = [
            (action, text, _category(*name), *rest) for action, text, name, *rest in self.warning_filters
        ]
        warnings.resetwarnings()
        warnings.filters[:] = filters  # type: ignore[index]
        if self.torch is not None:
            when_imported("torch", self._apply_to_torch)

    def _apply_to_torch(self, torch: Any) -> None:
        assert self.torch is not None
        dtype, precision, is_deterministic, only_warns = self.torch
        torch.set_default_dtype(getattr(torch, dtype))
        if precision and precision != _matmul_precision(torch):
            torch.set_float32_matmul_precision(precision)
        # Set only if it differs, because setting it imports much of torch's compiler.
        if is_deterministic != torch.are_deterministic_algorithms_enabled():
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)

    def apply_to_thread(self) -> None:
        """These are context variables. A run gives its UDFs those of the thread that starts it.

        Only those that differ are set, since a context with any variable in it is copied for every call.
        """
        if self.numpy_errors != np.geterr():
            errors = dict(self.numpy_errors)
            np.seterrcall(errors.pop("call", None))
            np.seterr(**errors)
        if self.numpy_printing != np.get_printoptions():
            np.set_printoptions(**self.numpy_printing)
        # Decimal contexts have no ==, but show all their settings.
        if repr(self.decimal_context) != repr(_decimal_context()):
            decimal.setcontext(self.decimal_context.copy())


def _decimal_context() -> decimal.Context:
    """A copy of this thread's context. Calling `getcontext` directly would set a context variable."""
    return contextvars.copy_context().run(decimal.getcontext).copy()


def _matmul_precision(torch: Any) -> str:
    """Empty if the precision was set per backend, in which case torch refuses to report a single one."""
    with contextlib.suppress(RuntimeError):
        return str(torch.get_float32_matmul_precision())
    return ""
