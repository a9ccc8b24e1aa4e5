"""Traces a program again, with its norms as normjax's, and notes what it met."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from normjax._jax import equations, programs
from normjax._jax.programs import Equation, Program
from normjax._problem.problems import Norm
from normjax._rewrite.emit import emit
from normjax._sites import roots
from normjax._sites.absorb import absorb
from normjax._sites.algebra import ARITHMETIC
from normjax._sites.graph import BROADCAST, CAST, Graph, Node, Value
from normjax._sites.recognize import NO_STATISTIC, NearMiss, check_shape, recognize
from normjax._sites.sites import OWN_CALL, Site, of_own_call

DIFFERENTIATED = "it is already differentiated: rewrite the function, then differentiate that"
_ENTERED = ("jit", "scan", "while", "cond", "remat2", "shard_map")
_REARRANGING = (CAST, BROADCAST, "reshape", "squeeze", "transpose", "pvary", "copy", "slice")

Trail = tuple[Equation, ...]
Origins = Sequence[int | None]  # for each of a body's inputs, the outermost input that it is


@dataclasses.dataclass
class Rebuilder:
    implementation: str | None = None
    # Each site, with the outermost inputs that are its scale and bias.
    found: list[tuple[Trail, Site, set[int]]] = dataclasses.field(default_factory=list)
    skipped: list[tuple[Trail, str]] = dataclasses.field(default_factory=list)

    def run(
        self, program: Program, inputs: Sequence[Any], origins: Origins, calls: Trail = ()
    ) -> list[Any]:
        graph = Graph(program)
        absorb(graph, self._sites(graph, calls))
        origin_of = dict(zip(graph.inputs, origins, strict=True))
        arrays = graph.given | dict(zip(graph.inputs, inputs, strict=True))
        for step in graph.schedule():
            if isinstance(step, Site):
                with equations.as_at(step.node.trail), step.node.equation.ctx.manager:
                    arrays |= emit(step, arrays, self.implementation)
                affine = step.inputs_of("scale") + step.inputs_of("bias")
                weights = {i for each in affine if (i := _origin(each, origin_of)) is not None}
                self.found.append((calls + step.node.trail, step, weights))
            elif isinstance(step, Node):
                with equations.as_at(step.trail):
                    results = self._bind(step, [arrays[v] for v in step.operands], origin_of, calls)
                pairs = zip(step.outputs, results, strict=True)
                arrays.update(pair for pair in pairs if pair[0].replacement is None)
        return [arrays[each] for each in graph.outputs]

    def _sites(self, graph: Graph, calls: Trail) -> list[Site]:
        sites: dict[Value, Site] = {}
        for node in graph.refresh():
            assert isinstance(node, Node)
            own = node.name == OWN_CALL and isinstance(node.params["problem"], Norm)
            if not (own or roots.divides(node)):
                continue
            try:
                if own:
                    check_shape(node.operands[0])
                found = [of_own_call(node)] if own else recognize(node)
                if equations.is_differentiated(calls + node.trail):
                    raise NearMiss(DIFFERENTIATED)
                sites |= {site.y: site for site in found}
            except NearMiss as miss:
                self.skipped.append((calls + node.trail, miss.reason))
        return list(sites.values())

    def _bind(
        self, node: Node, inputs: list[Any], origin_of: dict[Value, Any], calls: Trail
    ) -> list[Any]:
        bodies = programs.bodies(node.equation)
        names = {each.primitive.name for body in bodies for each in programs.walk(body)}
        if not names & {*roots.ROOTS, OWN_CALL}:
            return programs.bind(node.equation, inputs)
        calls += node.trail
        if node.name not in _ENTERED:
            for body in bodies:
                self._note_sealed(body, calls, node.name.removesuffix("_call"))
            return programs.bind(node.equation, inputs)

        def run(body: Program, inputs: Sequence[Any]) -> list[Any]:
            origins = [_origin(each, origin_of) for each in node.operands]
            if body is node.params.get("cond_jaxpr"):
                origins = [None] * len(origins)
            return self.run(body, inputs, origins[len(origins) - len(inputs) :], calls)

        return programs.enter(node.equation, inputs, run)

    def _note_sealed(self, body: Program, calls: Trail, name: str) -> None:
        for node in Graph(body).refresh():
            assert isinstance(node, Node)
            if roots.divides(node):
                reason = f"it is inside a {name}, whose rules are its author's"
                self.skipped.append(
                    (calls + node.trail, reason if roots.squared(node) else NO_STATISTIC)
                )
            for inner in programs.bodies(node.equation):
                self._note_sealed(inner, calls + node.trail, name)


def _origin(value: Value, origin_of: dict[Value, int | None]) -> int | None:
    """The one outermost input that the value is an elementwise function of, as `1 + weight` is."""
    while value not in origin_of:
        unknown = [each for each in value.operands if each.constant is None]
        if value.operation not in (*ARITHMETIC, *_REARRANGING, "exp") or len(unknown) != 1:
            return None
        (value,) = unknown
    return origin_of[value]
