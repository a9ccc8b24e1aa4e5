"""Traces a site: arranges its operands, runs the norm, and gives each value its former type."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from normjax._core import operations
from normjax._ops.operands import with_dtypes
from normjax._problem.operands import Moments, Operands, Results, statistics_dtype
from normjax._problem.problems import Norm
from normjax._rewrite import padding
from normjax._rewrite.arranging import as_value, at_rank
from normjax._sites.alignments import Alignment
from normjax._sites.graph import Value
from normjax._sites.polynomials import Polynomial, number, symbol
from normjax._sites.sites import Given, Site


class Emitted:
    """One run of a site.

    Attributes:
        values: Those that the site gives and that something reads.
        held: If it is to be recomputed, what y can be made from: what its backward pass keeps.
    """

    def __init__(
        self,
        site: Site,
        arrays: Mapping[Value, Any],
        implementation: str | None,
        to_recompute: bool = False,
    ) -> None:
        self._site, self._arrays = site, arrays
        self._implementation = site.implementation or implementation
        wanted = {value: given for value, given in site.gives.items() if value.readers}
        # The problem's dtype is still the statistics', which may have been wider than x and y.
        widest = max(site.problem.dtype, site.y.dtype, site.x.dtype, key=lambda d: d.itemsize)
        self._wide = statistics_dtype(widest)
        problem = site.problem.but(dtype=widest if widest.itemsize > 4 else site.y.dtype)
        operands = Operands(**jax.tree.map(self._evaluate, site.operands))

        self._spoiled: padding.Spoiled = {}
        if site.padding is not None:
            self._spoiled = padding.spoiled_sets(problem, operands)
            problem, operands = padding.as_model(site.padding, problem, operands, self._spoiled)
        needs_moments = any(each.result not in ("y", "total") for each in wanted.values())
        needs_moments |= to_recompute and problem.keeps_moments(operands)
        is_weighted = site.hand_written and operands.moments is not None
        self._problem = problem.but(returns_moments=needs_moments and not is_weighted)

        results = _norm(self._problem, self._implementation, operands)
        if results.moments is None:
            results = results._replace(moments=operands.moments)
        x = operands.x if results.total is None else results.total
        self.held = operands._replace(x=x, residual=None, moments=results.moments)
        self.values = {}
        for value, given in wanted.items():
            self.values[value] = as_value(self._result(results, given), given.alignment, value.aval)

    def remaker(self) -> Callable[[Operands], jax.Array]:
        """The function from `held` to y. It refers to no array, since JAX keeps it for later."""
        problem = self._problem.but(returns_moments=False)
        if self.held.moments is not None:
            problem = problem.but(axis_names=(), axis_index_groups=None, epsilon_may_differ=False)
        y = self._site.y
        alignment = self._site.gives[y].alignment
        return functools.partial(_remake, problem, self._implementation, alignment, y.aval)

    def _evaluate(self, operand: Polynomial) -> jax.Array:
        """An operand, with x's rank."""
        shape = self._site.shape
        if operand.constant is not None:
            return jnp.full((1,) * len(shape), operand.constant, self._wide)
        arrays = {}
        for placed in operand.symbols:
            arrays[placed] = at_rank(self._arrays[placed.value], placed.axes, shape)
            if operand == symbol(placed):
                return arrays[placed]
            if operand == number(1) - symbol(placed) and placed.value.dtype == bool:
                return ~arrays[placed]
        terms = []
        for monomial, coefficient in operand.terms.items():
            # In the program's order, so that each trace gives the same program.
            ordered = sorted(monomial, key=lambda pair: (pair[0].value.index, pair[0].axes))
            factors = [arrays[each].astype(self._wide) ** int(power) for each, power in ordered]
            terms.append(math.prod(factors, start=coefficient))
        return functools.reduce(operator.add, terms)

    def _result(self, results: Results, given: Given) -> jax.Array:
        if given.result in Results._fields:
            return getattr(results, given.result)
        moments = results.moments
        assert isinstance(moments, Moments)
        if given.result == "mean":
            statistic = moments.shift + moments.offset
        else:
            statistic = getattr(moments, given.result)
        return padding.nan_where(self._spoiled, given.nan_from, statistic)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _norm(problem: Norm, implementation: str | None, operands: Operands) -> Results:
    return operations.run(problem, with_dtypes(operands, problem.dtype), implementation)


def _remake(
    problem: Norm, implementation: str | None, alignment: Alignment, aval: Any, held: Operands
) -> jax.Array:
    return as_value(_norm(problem, implementation, held).y, alignment, aval)
