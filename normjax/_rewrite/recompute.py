"""Runs the products that read a norm's result, so that their backward pass does not keep it.

The tangent of `y @ w` is `dy @ w + y @ dw`, and y is kept for the second term alone. Here that term
is `remake(held) @ dw`, where `held` is what the norm keeps for its own backward pass. It is
deferred, so y is made again only when the products' cotangents have arrived.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from normjax._core.deferring import deferred
from normjax._jax import equations, programs
from normjax._problem.operands import Operands
from normjax._sites.graph import Value
from normjax._sites.readers import Readers

Arrays = list[jax.Array]


def products_without_keeping(
    readers: Readers,
    arrays: Mapping[Value, Any],
    held: Operands,
    remake: Callable[[Operands], jax.Array],
) -> dict[Value, jax.Array]:
    program = _as_program(readers)

    @jax.custom_jvp
    def products(y: jax.Array, weights: Arrays, held: Operands) -> Arrays:
        return programs.run(program, [y, *weights])

    def rule(primals: tuple[jax.Array, Arrays, Operands], tangents: Any) -> tuple[Arrays, Arrays]:
        _, weights, held = primals
        y_dot, weight_dots, _ = tangents
        results = products(*primals)
        terms: list[Arrays] = [[] for _ in results]
        if not isinstance(y_dot, SymbolicZero):
            for each, term in zip(terms, programs.run(program, [y_dot, *weights]), strict=True):
                each.append(term)

        # A frozen weight has no second term.
        moving = {i: dot for i, dot in enumerate(weight_dots) if not isinstance(dot, SymbolicZero)}
        frozen = {i: weight for i, weight in enumerate(weights) if i not in moving}

        def second_terms(fixed: Any, moving: dict[int, jax.Array]) -> Arrays:
            held, frozen = fixed
            factors = [(frozen | moving)[i] for i in range(len(results))]
            every = programs.run(program, [remake(held), *factors])
            return [every[i] for i in sorted(moving)]

        if moving:
            for i, term in zip(moving, deferred(second_terms, (held, frozen), moving), strict=True):
                terms[i].append(term)
        dots = []
        for result, each in zip(results, terms, strict=True):
            dots.append(sum(each[1:], each[0]) if each else jnp.zeros_like(result))
        return results, dots

    products.defjvp(rule, symbolic_zeros=True)
    y, *weights = (arrays[each] for each in readers.inputs)
    return dict(zip(readers.outputs, products(y, weights, held), strict=True))


def _as_program(readers: Readers) -> programs.Program:
    """The products, from y and their weights."""

    def replay(*inputs: jax.Array) -> Arrays:
        y, *weights = inputs
        forms, results = {readers.site.y: y}, []
        for node in readers.nodes:
            # Two products may share a weight, and each must then read its own tangent.
            is_product = node in readers.products
            weight = weights[len(results)] if is_product else None
            with equations.as_at(node.trail):
                operands = [forms.get(each, weight) for each in node.operands]
                (result,) = programs.bind(node.equation, operands)
            if is_product:
                results.append(result)
            else:
                forms[node.outputs[0]] = result
        return results

    return jax.make_jaxpr(replay)(*(each.aval for each in readers.inputs))
