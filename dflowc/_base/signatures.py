"""A function's signature, even where `inspect` gives none."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

if sys.version_info >= (3, 14):
    import annotationlib

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return inspect.signature(function)
    except ValueError:
        # Some built-in functions do not say.
        return _ANY_ARGUMENTS
    except NameError:
        # From 3.14, annotations are evaluated only now. As text, they are read like postponed ones.
        if sys.version_info >= (3, 14):
            return inspect.signature(function, annotation_format=annotationlib.Format.STRING)
        raise
