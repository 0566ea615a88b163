"""Finds the models that UDFs on threads call from their own code, and loads them as the run starts.

Such a model would otherwise be read at its first call, when its file may have changed. An executor needs no such
search, since pickling its UDFs finds every model.
"""

import contextlib

from dflowc._binding.plan import Plan
from dflowc._udf.code import ModelCode
from dflowc._udf.configured import Configured, parts_of
from dflowc._udf.reachable import used_on_threads
from dflowc.compiler.errors import DflowError


def load_called_models(plan: Plan) -> None:
    if not ModelCode.__subclasses__():
        return
    for value in used_on_threads(plan):
        if type(value) is Configured and isinstance(code := parts_of(value)[0], ModelCode):
            # If the UDF does call it, that call raises the same error.
            with contextlib.suppress(DflowError):
                code.load()
