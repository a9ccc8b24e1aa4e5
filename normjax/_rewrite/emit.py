"""Traces a site: arranges its operands, runs the norm, and gives each value its former type."""

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._backends.xla.moments import widened
from normjax._core import operations
from normjax._ops.operands import with_dtypes
from normjax._problem.operands import Operands, Results, statistics_dtype
from normjax._problem.problems import Norm
from normjax._sites.alignment import Alignment, Shape
from normjax._sites.graph import Value
from normjax._sites.polynomials import Polynomial, symbol
from normjax._sites.sites import Given, Placed, Site


def emit(site: Site, arrays: Mapping[Value, Any], implementation: str | None) -> dict[Value, Any]:
    """The values that the site gives and that something reads."""
    wanted = {value: given for value, given in site.gives.items() if value.readers}
    # The problem's dtype is still the statistics', which may have been wider than x and y.
    dtype = max(site.problem.dtype, site.y.dtype, site.x.dtype, key=lambda each: each.itemsize)
    evaluate = functools.partial(_evaluate, arrays, site.shape, statistics_dtype(dtype))
    problem = site.problem.but(
        dtype=dtype if dtype.itemsize > 4 else site.y.dtype,
        returns_moments=any(each.result not in ("y", "total") for each in wanted.values()),
    )
    operands = Operands(**jax.tree.map(evaluate, site.operands))
    results = _norm(problem, site.implementation or implementation, operands)
    return {
        value: _as(value, _result(results, given), given.view) for value, given in wanted.items()
    }


@functools.partial(jax.jit, static_argnums=(0, 1))
def _norm(problem: Norm, implementation: str | None, operands: Operands) -> Results:
    return operations.run(problem, with_dtypes(operands, problem.dtype), implementation)


def _evaluate(arrays: Mapping[Value, Any], shape: Shape, wide: Any, operand: Polynomial) -> Any:
    """An operand, with x's rank."""
    if (constant := operand.constant) is not None:
        return np.full((1,) * len(shape), constant, wide)
    placed = {each: _at_rank(arrays[each.value], each, shape) for each in operand.symbols}
    for each, array in placed.items():
        if operand == symbol(each):
            return array
    terms = []
    for monomial, coefficient in operand.terms.items():
        ordered = sorted(monomial, key=lambda pair: (pair[0].value.index, pair[0].axes))
        factors = (widened(placed[each]).astype(wide) ** int(power) for each, power in ordered)
        terms.append(math.prod(factors, start=coefficient))
    return functools.reduce(operator.add, terms)


def _at_rank(array: Any, placed: Placed, shape: Shape) -> Any:
    if list(placed.axes) != sorted(placed.axes):
        array = _reshape(array, [shape[axis] for axis in placed.axes])
        array = lax.transpose(array, np.argsort(placed.axes).tolist())
    return _reshape(array, [n if axis in placed.axes else 1 for axis, n in enumerate(shape)])


def _result(results: Results, given: Given) -> Any:
    moments: Any = results.moments
    if given.result == "mean":
        array = moments.shift + moments.offset
    else:
        array = getattr(results if given.result in Results._fields else moments, given.result)
    return array if math.isclose(given.factor, 1, rel_tol=1e-12) else array * given.factor


def _as(value: Value, array: Any, view: Alignment) -> Any:
    """An array of x's rank, in the shape and type of a value that has this view of x."""
    digits = sorted(view, key=lambda digit: -view[digit])
    if digits != sorted(digits, key=lambda digit: digit.axis):
        axes = [digit.axis for digit in digits]
        array = lax.transpose(array, [*axes, *(a for a in range(array.ndim) if a not in axes)])
    if array.size != value.size:
        own, full, end = [], [], value.size
        for digit in digits:
            own += [1, digit.size]
            full += [end // (view[digit] * digit.size), digit.size]
            end = view[digit]
        array = jnp.broadcast_to(_reshape(array, [*own, 1]), (*full, end))
    aval = value.aval
    array = _reshape(array, value.shape)
    if any(jax.typeof(array).sharding.spec) or any(aval.sharding.spec):
        array = jax.sharding.reshard(array, aval.sharding)
    if (array.dtype, array.weak_type) != (aval.dtype, aval.weak_type):
        array = lax.convert_element_type_p.bind(
            array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
        )
    missing = aval.manual_axis_type.varying - jax.typeof(array).manual_axis_type.varying
    return lax.pcast(array, tuple(missing), to="varying") if missing else array


def _reshape(array: Any, shape: Sequence[int]) -> Any:
    """Keeps the explicit sharding of each axis that begins where one of the new shape's does."""
    aval = jax.typeof(array)
    if not any(aval.sharding.spec):
        return lax.reshape(array, shape)
    spec = [None] * len(shape)
    starts = {math.prod(shape[:axis]): axis for axis, size in enumerate(shape) if size != 1}
    for old, names in enumerate(aval.sharding.spec):
        new = starts.get(math.prod(aval.shape[:old]))
        shards = aval.shape[old] // aval.sharding.shard_shape(aval.shape)[old]
        if new is not None and shards != 1 and shape[new] % shards == 0:
            spec[new] = names
    return lax.reshape(array, shape, out_sharding=aval.sharding.update(spec=jax.P(*spec)))
