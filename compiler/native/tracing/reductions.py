"""Sums, extremes, statistics and small matrix products."""

import functools
import math
from typing import Any

import numpy as np

from dflowc.compiler.native import scalars
from dflowc.compiler.native.expr import INDEX, ONE, ZERO, const, product
from dflowc.compiler.native.tensors import Tensor
from dflowc.compiler.native.tracing import views
from dflowc.compiler.native.tracing.operands import as_axes, cast, dtype_name, traced
from dflowc.compiler.native.tracing.session import Refusal, builder, require
from dflowc.compiler.native.tracing.symbols import Traced, implements, number

# Past this, BLAS is the better tool.
MAX_MATRIX_ELEMENTS = 4096


def _reduce(reducer: str, source: Tensor, axis: Any, keepdims: bool, dtype: str) -> Traced:
    gone = tuple(sorted(as_axes(axis, source.rank)))
    source = cast(source, "float32") if source.dtype == "float16" else source
    kept = tuple(extent for at, extent in enumerate(source.shape) if at not in gone)
    working = "float32" if dtype == "float16" else dtype
    result = cast(builder().make("reduce", working, kept, [source], (reducer, gone)), dtype)
    if keepdims:
        result = builder().reshape(
            result, tuple(ONE if at in gone else n for at, n in enumerate(source.shape))
        )
    return Traced(result, is_scalar=True)


def _count(x: Traced, axis: Any) -> Any:
    return number(product(x.tensor.shape[at] for at in as_axes(axis, x.ndim)))


def _total(reducer: str, a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    if (
        type(a) is tuple
        and axis is dtype is None
        and not keepdims
        and all(type(each) is int or getattr(each, "kind", None) is int for each in a)
    ):
        # Of a shape, so that it can be a size.
        return traced((sum if reducer == "sum" else math.prod)(a))
    x = traced(a)
    to = dtype_name(np.add.reduce(np.zeros(1, x.dtype), dtype=dtype).dtype)
    if to == "bool":
        return _truth("max" if reducer == "sum" else "min", x, axis, keepdims=keepdims)
    # Short integers stay short in their lanes, and widen as they are added up.
    stays = x.dtype.kind in "biu" and np.dtype(to).kind in "iu" and np.can_cast(x.dtype, to)
    return _reduce(reducer, x.tensor if stays else cast(x.tensor, to), axis, keepdims, to)


def _truth(reducer: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _reduce(reducer, cast(traced(a).tensor, "bool"), axis, keepdims, "bool")


def _extreme(reducer: str, a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    x = traced(a)
    count = product(x.tensor.shape[at] for at in as_axes(axis, x.ndim))
    require(scalars.apply("not_equal", count, ZERO), f"there is no {reducer} of no elements")
    if not reducer.startswith("arg"):
        return _reduce(reducer, x.tensor, axis, keepdims, x.tensor.dtype)
    if axis is not None:
        # Positions are kept in 32-bit lanes when the loop runs along another axis.
        if x.ndim > 1:
            is_short = scalars.apply("less", count, const(2**31))
            require(is_short, f"{reducer} takes an axis of under 2**31 elements")
        return _reduce(reducer, x.tensor, (axis,), keepdims, INDEX)
    position = _reduce(reducer, views.ravel(x).tensor, 0, False, INDEX)
    return views.reshaped(position, [ONE] * x.ndim) if keepdims else position


implements(np.sum)(functools.partial(_total, "sum"))
implements(np.prod)(functools.partial(_total, "prod"))
implements(np.any)(functools.partial(_truth, "max"))
implements(np.all)(functools.partial(_truth, "min"))
implements(np.min, np.amin)(functools.partial(_extreme, "min"))
implements(np.max, np.amax)(functools.partial(_extreme, "max"))
implements(np.argmin)(functools.partial(_extreme, "argmin"))
implements(np.argmax)(functools.partial(_extreme, "argmax"))


@implements(np.count_nonzero)
def _count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Traced:
    return _total("sum", traced(a).astype(bool), axis, keepdims=keepdims)


def _float_dtypes(x: Traced, dtype: Any) -> tuple[np.dtype[Any], np.dtype[Any]]:
    """The dtype of the result, and the one to compute in."""
    result = np.dtype(dtype if dtype is not None else x.dtype if x.dtype.kind == "f" else np.float64)
    if result.kind != "f":
        raise Refusal(f"asks for a statistic as {result}", "compute it as a float, and then use .astype(...)")
    return result, np.promote_types(result, np.float32)


@implements(np.mean)
def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    x = traced(a)
    result, working = _float_dtypes(x, dtype)
    is_exact = x.dtype.kind in "biu" and x.dtype.itemsize <= 4
    total = _total("sum", x, axis, None if is_exact else working, keepdims=keepdims)
    return (total.astype(working) / _count(x, axis)).astype(result)


def _variance(x: Traced, axis: Any, working: np.dtype[Any], ddof: Any, keepdims: bool) -> Any:
    squares = np.square(x.astype(working) - _mean(x, axis, working, keepdims=True))
    freedom = np.maximum(_count(x, axis) - ddof, 0).astype(working)
    return _total("sum", squares, axis, keepdims=keepdims) / freedom


@implements(np.var)
def _var(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    result, working = _float_dtypes(traced(a), dtype)
    return _variance(traced(a), axis, working, ddof, keepdims).astype(result)


@implements(np.std)
def _std(a: Any, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Any:
    result, working = _float_dtypes(traced(a), dtype)
    return np.sqrt(_variance(traced(a), axis, working, ddof, keepdims)).astype(result)


@implements(np.linalg.norm)
def _norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = traced(x)
    if ord is not None and not (ord == 2 and len(as_axes(axis, x.ndim)) == 1):
        raise Refusal(f"takes a norm of order {ord!r}", "write it with np.abs, sum and max")
    if axis is not None and len(as_axes(axis, x.ndim)) not in (1, 2):
        raise ValueError("Improper number of dimensions to norm.")
    result, working = _float_dtypes(x, None)
    return np.sqrt(_total("sum", np.square(x.astype(working)), axis, keepdims=keepdims)).astype(result)


@implements(np.matmul)
def _matmul(x1: Any, x2: Any) -> Any:
    left, right = traced(x1), traced(x2)
    if left.ndim == 0 or right.ndim == 0:
        raise ValueError("matmul: an operand does not have enough dimensions")
    counts = [product(each.tensor.shape[-2:]).fixed for each in (left, right)]
    if 1 not in (left.ndim, right.ndim) and all(n is None or n > MAX_MATRIX_ELEMENTS for n in counts):
        raise Refusal(
            f"multiplies two matrices, of which neither has a fixed size of up to {MAX_MATRIX_ELEMENTS:,} elements",
            "leave a large product to a Python UDF, where BLAS does it faster",
        )
    dtype = np.result_type(left.dtype, right.dtype)
    rows, columns = left[None] if left.ndim == 1 else left, right[:, None] if right.ndim == 1 else right
    first, second = rows.tensor.shape[-1], columns.tensor.shape[-2]
    require(
        scalars.apply("equal", first, second), "matmul: the inner sizes ", first, " and ", second, " differ"
    )
    inner = second if second.fixed is not None else first
    rows = views.reshaped(rows, [*rows.tensor.shape[:-1], inner, ONE])
    columns = views.reshaped(columns, [*columns.tensor.shape[:-2], ONE, inner, columns.tensor.shape[-1]])
    working = np.float32 if dtype == np.float16 else dtype
    result = _total("sum", rows.astype(working) * columns.astype(working), -2, working).astype(dtype)
    *stack, height, width = result.tensor.shape
    shape = (*stack, *[height] * (left.ndim > 1), *[width] * (right.ndim > 1))
    return Traced(builder().reshape(result.tensor, shape), is_scalar=True)


@implements(np.dot)
def _dot(a: Any, b: Any) -> Any:
    left, right = traced(a), traced(b)
    if right.ndim > 2 and left.ndim > 1:
        raise Refusal("takes np.dot of an array of more than two axes", "write it with @")
    return left * right if 0 in (left.ndim, right.ndim) else _matmul(left, right)
