"""Runs the products that read a norm's result, so that their backward pass does not keep it.

The tangents of the norm and of its readers are computed together, by one function of what the norm
alone would keep: x, its parameters and its moments. That function makes y again. It is deferred, so
in reverse mode it runs only when the products' cotangents have arrived.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from normjax._core import operations
from normjax._core.deferring import deferred
from normjax._jax import equations, programs
from normjax._jax.primitives import jvp_along
from normjax._jax.programs import Program
from normjax._problem.operands import Moments, Operands, Results
from normjax._problem.problems import Norm
from normjax._rewrite.arranging import as_value
from normjax._sites.sites import Readers, Site

Arrays = list[jax.Array]


class _Kept(NamedTuple):
    operands: Operands  # with the sum as x, if there was a residual
    moments: Moments | None
    others: Arrays  # the readers' other operands, such as the products' weights


def run_readers(
    site: Site,
    problem: Norm,
    implementation: str | None,
    operands: Operands,
    results: Results,
    others: Arrays,
) -> tuple[Results, Arrays]:
    """The products, and the norm's results with tangents that come from the same function."""
    assert site.readers is not None
    readers = _as_program(site, site.readers, results.y, others)
    has_total = results.total is not None

    def tangents(kept: _Kept, dots: _Kept) -> Any:
        y, norm_dots = operations.resume(
            problem, kept.operands, kept.moments, dots.operands, implementation, has_total
        )

        def read(y: jax.Array, others: Arrays) -> Arrays:
            return programs.run(readers, [y, *others])

        _, product_dots = jvp_along(read, (y, kept.others), (norm_dots.y, dots.others))
        return norm_dots.y, norm_dots.total, product_dots

    @jax.custom_jvp
    def products(y: jax.Array, kept: _Kept) -> Any:
        total = kept.operands.x if has_total else None
        return y, total, programs.run(readers, [y, *kept.others])

    def rule(primals: tuple[jax.Array, _Kept], given: tuple[Any, _Kept]) -> Any:
        y, kept = primals
        # y and the moments are functions of the operands, whose tangents account for them.
        dots = jax.tree.map(_none_if_zero, given[1]._replace(moments=None))
        if not jax.tree.leaves(dots.operands):  # only the weights are trained
            dots = dots._replace(operands=Operands(jnp.zeros_like(kept.operands.x)))
        return products(y, kept), deferred(tangents, kept, dots, problem.axis_names)

    products.defjvp(rule, symbolic_zeros=True)
    if results.total is not None:
        operands = operands._replace(x=results.total, residual=None)
    moments = results.moments if problem.keeps_moments(operands) else None
    y, total, outputs = products(results.y, _Kept(operands, moments, others))
    return results._replace(y=y, total=total), outputs


def _none_if_zero(tangent: Any) -> Any:
    return None if isinstance(tangent, SymbolicZero) else tangent


def _as_program(site: Site, readers: Readers, y: jax.Array, others: Arrays) -> Program:
    """The products, from y as the norm gives it and from their other operands."""

    def replay(y: jax.Array, *others: jax.Array) -> Arrays:
        arrays = dict(zip(readers.operands, others, strict=True))
        arrays[site.y] = as_value(y, site.gives[site.y].alignment, site.y.aval)
        for node in readers.nodes:
            with equations.as_at(node.trail):
                results = programs.bind(node.equation, [arrays[each] for each in node.operands])
            arrays.update(zip(node.outputs, results, strict=True))
        return [arrays[each] for each in readers.outputs]

    return jax.make_jaxpr(replay)(y, *others)
