"""Traces a site: arranges its operands, runs the norm, and gives each value its former type."""

import functools
import math
import operator
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normjax._core import array_types, operations
from normjax._ops.operands import with_dtypes
from normjax._problem.operands import Moments, Operands, Results, statistics_dtype
from normjax._problem.problems import Norm
from normjax._rewrite import padding
from normjax._rewrite.arranging import as_value, at_rank
from normjax._rewrite.recompute import run_readers
from normjax._sites.alignments import Shape
from normjax._sites.graph import Value
from normjax._sites.polynomials import Polynomial, number, symbol
from normjax._sites.sites import Given, Site


def emit(site: Site, arrays: Mapping[Value, Any], implementation: str | None) -> dict[Value, Any]:
    """The values that the site gives and that something reads."""
    implementation = site.implementation or implementation
    wanted = {value: given for value, given in site.gives.items() if value.readers}
    # The problem's dtype is still the statistics', which may have been wider than x and y.
    widest = max(site.problem.dtype, site.y.dtype, site.x.dtype, key=lambda each: each.itemsize)
    problem = site.problem.but(dtype=widest if widest.itemsize > 4 else site.y.dtype)
    evaluate = functools.partial(_evaluate, arrays, site.shape, statistics_dtype(widest))
    operands = Operands(**jax.tree.map(evaluate, site.operands))

    spoiled: padding.Spoiled = {}
    if site.padding is not None:
        spoiled = padding.spoiled_sets(problem, operands)
        problem, operands = padding.as_model(site.padding, problem, operands, spoiled)
    needs_moments = any(each.result not in ("y", "total") for each in wanted.values())
    if site.readers is not None:
        needs_moments |= problem.keeps_moments(operands)
        # The norm and its readers must keep the very same arrays, and not a cast of them each.
        operands = with_dtypes(operands, problem.dtype)
        operands = array_types.align(operands.x, operands)
    is_weighted = site.hand_written and operands.moments is not None
    problem = problem.but(returns_moments=needs_moments and not is_weighted)

    results = _norm(problem, implementation, operands)
    if is_weighted:
        results = results._replace(moments=operands.moments)
    values: dict[Value, jax.Array] = {}
    if site.readers is not None:
        others = [arrays[each] for each in site.readers.operands]
        results, products = run_readers(site, problem, implementation, operands, results, others)
        values.update(zip(site.readers.outputs, products, strict=True))
    for value, given in wanted.items():
        result = _result(site, results, given, spoiled)
        values[value] = as_value(result, given.alignment, value.aval)
    return values


@functools.partial(jax.jit, static_argnums=(0, 1))
def _norm(problem: Norm, implementation: str | None, operands: Operands) -> Results:
    return operations.run(problem, with_dtypes(operands, problem.dtype), implementation)


def _evaluate(
    arrays: Mapping[Value, Any], shape: Shape, wide: np.dtype, operand: Polynomial
) -> jax.Array:
    """An operand, with x's rank."""
    if operand.constant is not None:
        return jnp.full((1,) * len(shape), operand.constant, wide)
    arranged = {}
    for placed in operand.symbols:
        arranged[placed] = at_rank(arrays[placed.value], placed.axes, shape)
        if operand == symbol(placed):
            return arranged[placed]
        if operand == number(1) - symbol(placed) and placed.value.dtype == bool:
            return ~arranged[placed]
    terms: list[Any] = []
    for monomial, coefficient in operand.terms.items():
        # In the program's order, so that each trace gives the same program.
        ordered = sorted(monomial, key=lambda pair: (pair[0].value.index, pair[0].axes))
        factors = [arranged[each].astype(wide) ** int(power) for each, power in ordered]
        terms.append(math.prod(factors, start=coefficient))
    return functools.reduce(operator.add, terms)


def _result(site: Site, results: Results, given: Given, spoiled: padding.Spoiled) -> jax.Array:
    if given.result in Results._fields:
        return getattr(results, given.result)
    moments = results.moments
    assert isinstance(moments, Moments)
    mean = moments.shift + moments.offset
    if given.result == "mean":
        statistic = mean
    elif given.result == "var" and site.hand_written:
        # Around an infinite mean, the model's own variance holds `inf - inf`.
        statistic = jnp.where(jnp.isfinite(mean), moments.var, jnp.nan)
    else:
        statistic = getattr(moments, given.result)
    return padding.nan_where(spoiled, given.nan_from, statistic)
