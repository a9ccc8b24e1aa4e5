"""Runs a program with its norms as normjax's, and notes what it met."""

import dataclasses
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from normjax._core.plain import is_plain
from normjax._jax import equations, precision, programs
from normjax._jax.equations import Trail
from normjax._jax.programs import Program
from normjax._rewrite.emit import emit
from normjax._sites import reasons, roots
from normjax._sites.absorb import absorb
from normjax._sites.elementwise import ARITHMETIC
from normjax._sites.graph import BROADCAST, CAST, Graph, Node, Value
from normjax._sites.readers import products_reading, take_readers
from normjax._sites.search import may_hold_norm, search
from normjax._sites.sites import Site

_REARRANGING = (CAST, BROADCAST, "reshape", "squeeze", "transpose", "pvary", "copy", "slice")


@dataclasses.dataclass(frozen=True)
class Settings:
    implementation: str | None = None
    recompute: bool = False


class RewrittenSite(NamedTuple):
    calls: Trail  # those that the site's program lies within
    site: Site
    weights: frozenset[int]  # the outermost inputs that are its scale and bias
    products: list[Node]  # those that read its result


@dataclasses.dataclass
class Notes:
    found: list[RewrittenSite] = dataclasses.field(default_factory=list)
    skipped: list[tuple[Trail, str]] = dataclasses.field(default_factory=list)


def run(
    program: Program,
    inputs: Sequence[Any],
    settings: Settings,
    *,
    is_body: bool = False,
    differentiated: bool = False,
) -> tuple[list[Any], Notes]:
    found = search(program, is_body=is_body, differentiated=differentiated)
    graph = found.graph
    absorb(graph, found.sites)
    graph.refresh()
    products = {site: products_reading(site) for site in found.sites}
    if settings.recompute:
        take_readers(graph, found.sites)

    notes = Notes(skipped=[(node.trail, reason) for node, reason in found.skipped])
    arrays = graph.given | dict(zip(graph.inputs, inputs, strict=True))
    for producer in graph.schedule():
        if isinstance(producer, Site):
            site, node = producer, producer.node
            wide_enough = precision.enough_for([site.problem, site.y, *site.inputs])
            with equations.as_at(node.trail), node.equation.ctx.manager, wide_enough, _promoting():
                arrays |= emit(site, arrays, settings.implementation)
            weights = _inputs_behind(graph, site.inputs_of("scale") + site.inputs_of("bias"))
            notes.found.append(RewrittenSite((), site, weights, products[site]))
        elif isinstance(producer, Node):
            operands = [arrays[each] for each in producer.operands]
            types = [each.aval for each in (*producer.operands, *producer.outputs)]
            with equations.as_at(producer.trail), precision.enough_for(types):
                if producer.name == "mul":
                    results = _multiply(producer, arrays)
                else:
                    results = _bind(graph, producer, operands, settings, differentiated, notes)
            for value, result in zip(producer.outputs, results, strict=True):
                if value.replacement is None:
                    arrays[value] = result
    return [arrays[each] for each in graph.outputs], notes


def _promoting() -> AbstractContextManager[object]:
    """The model's own casts are left out, and strict promotion would miss them."""
    return jax.numpy_dtype_promotion("standard")


def _multiply(node: Node, arrays: Mapping[Value, Any]) -> list[Any]:
    """Outside jit, `x * mask` is compiled with its cast, and XLA then reads NaN * False as 0."""
    result = node.outputs[0]
    for x, factor in (node.operands, node.operands[::-1]):
        is_mask = factor.operation == CAST and factor.operands[0].dtype == bool
        if is_mask and x.aval == result.aval and not isinstance(arrays[x], jax.core.Tracer):
            with _promoting():
                return [jnp.multiply(arrays[x], arrays[factor.operands[0]])]
    return programs.bind(node.equation, [arrays[each] for each in node.operands])


def _bind(
    graph: Graph,
    node: Node,
    operands: list[Any],
    settings: Settings,
    differentiated: bool,
    notes: Notes,
) -> list[Any]:
    """Runs one node, with its bodies rewritten."""
    if not may_hold_norm(node.equation):
        return programs.bind(node.equation, operands)
    if node.name not in programs.CALLS | programs.CONTROL:
        for body in programs.bodies(node.equation):
            notes.skipped += _sealed(body, node.trail, node.name.removesuffix("_call"))
        return programs.bind(node.equation, operands)

    differentiated = differentiated or equations.is_differentiated(node.trail)

    def rewritten(body: Program) -> Program:
        new_body, inner = _rewritten_body(body, settings, differentiated, is_plain())
        # A body's inputs are the last of the operands. A loop's condition has others.
        count = len(programs.opened(body).invars)
        is_condition = body is node.params.get("cond_jaxpr")
        given = node.operands[len(node.operands) - count :]
        for finding in inner.found:
            weights = [] if is_condition else [given[each] for each in finding.weights]
            calls = (*node.trail, *finding.calls)
            notes.found.append(
                finding._replace(calls=calls, weights=_inputs_behind(graph, weights))
            )
        notes.skipped += [((*node.trail, *trail), reason) for trail, reason in inner.skipped]
        return new_body if inner.found else body

    return programs.bind_with_bodies(node.equation, operands, rewritten)


@programs.cached_by_program
def _rewritten_body(
    body: Program, settings: Settings, differentiated: bool, plain: bool
) -> tuple[Program, Notes]:
    """JAX traces a block once, however often it is called, and compiles each new program anew."""
    noted = []

    def rewritten(*inputs: Any) -> list[Any]:
        outputs, notes = run(body, inputs, settings, is_body=True, differentiated=differentiated)
        noted.append(notes)
        return outputs

    return programs.traced_like(body, rewritten), noted[0]


def _sealed(body: Program, calls: Trail, name: str) -> list[tuple[Trail, str]]:
    """What resembles a norm in a body that must stay as it is."""
    skipped: list[tuple[Trail, str]] = []
    for node in Graph(body).refresh():
        assert isinstance(node, Node)
        trail = (*calls, *node.trail)
        if roots.divides(node):
            reason = f"it is inside a {name}, whose rules are its author's"
            skipped.append((trail, reason if roots.has_sum(node) else reasons.NO_STATISTIC))
        for inner in programs.bodies(node.equation):
            skipped += _sealed(inner, trail, name)
    return skipped


def _inputs_behind(graph: Graph, values: Sequence[Value]) -> frozenset[int]:
    """The inputs that the values are elementwise functions of, as `1 + weight` is of a weight."""
    found = set()
    for value in values:
        while value.operation in (*ARITHMETIC, *_REARRANGING, "exp"):
            unknown = [each for each in value.operands if each.constant is None]
            if len(unknown) != 1:
                break
            (value,) = unknown
        if value in graph.positions:
            found.add(graph.positions[value])
    return frozenset(found)
