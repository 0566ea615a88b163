"""A UDF with options."""

import functools
from typing import Any

from dflowc._udf.code import Code, ModelCode
from dflowc._udf.options import Options, given_to
from dflowc.compiler import options as schema


class Configured:
    """What `udf.options(...)` and `df.cpp_udf(...)` give. It is called as the UDF is."""

    def __init__(self, code: Code, options: Options) -> None:
        self._code = code
        self._options = options

    def __repr__(self) -> str:
        options = "".join(f", {name}={value!r}" for name, value in self._options.items())
        return f"<UDF {self._code.name}{options}>"

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._code.use(self._options, args, kwargs)

    def options(self, **options: Any) -> "Configured":
        """The same UDF with these `options` changed. They are those of `df.pyflow`."""
        return Configured(self._code, {**self._options, **check_options(options, self._code.name)})

    def __reduce__(self) -> tuple[Any, ...]:
        function, arguments, keywords = self._code.recipe()
        return functools.partial(function, **keywords, **self._options), arguments


def check_options(given: Options, udf: str) -> dict[str, Any]:
    """The options in plain Python types. An error names `udf`."""
    with given_to(udf):
        checked = schema.check(given)
        for model in (checked.get("models") or {}).values():
            if not (isinstance(model, Configured) and isinstance(model._code, ModelCode)):
                raise schema.MODELS.refusal("models", given["models"])
    return checked


def parts_of(udf: Configured) -> tuple[Code, Options]:
    return udf._code, udf._options
