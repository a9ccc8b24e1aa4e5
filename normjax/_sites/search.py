"""Finds the sites of one program. Those of the programs that it calls are searched for apart."""

import collections
import dataclasses
from collections.abc import Callable

from normjax._jax import equations, programs
from normjax._jax.programs import Equation, Program
from normjax._problem.problems import Norm
from normjax._sites import reasons, roots
from normjax._sites.algebra import RULES
from normjax._sites.graph import Graph, Node, Value
from normjax._sites.reasons import NearMiss
from normjax._sites.recognize import check_shape, recognize
from normjax._sites.sites import OWN_CALL, Site, of_own_call

# What norms and their steps are made of.
_VOCABULARY = {*RULES, OWN_CALL, "jit", "custom_jvp_call", "stop_gradient"}
_VOCABULARY |= {"min", "clamp", "is_finite", "and", "or", "exp", "logistic", "tanh"}
_MOST_EQUATIONS_TO_REPEAT = 40


@dataclasses.dataclass
class Search:
    graph: Graph
    sites: list[Site]
    skipped: list[tuple[Node, str]]  # each with its reason


def search(program: Program, *, is_body: bool = False, differentiated: bool = False) -> Search:
    """`is_body` says that another program calls it, and `differentiated` that the call is."""
    graph = Graph(program, keep=_stays_a_call(program))
    sites: dict[Value, Site] = {}
    skipped = []
    for node in graph.refresh():
        assert isinstance(node, Node)
        try:
            found = _sites_at(node, is_body)
            if found and (differentiated or equations.is_differentiated(node.trail)):
                raise NearMiss(reasons.DIFFERENTIATED)
        except NearMiss as miss:
            skipped.append((node, miss.reason))
        else:
            sites |= {site.y: site for site in found}
    return Search(graph, list(sites.values()), skipped)


def may_hold_norm(equation: Equation) -> bool:
    """A quick test, which spares most calls a search."""
    for body in programs.bodies(equation):
        if any(each.primitive.name in (*roots.ROOTS, OWN_CALL) for each in programs.walk(body)):
            return True
    return False


def _sites_at(node: Node, is_body: bool) -> list[Site]:
    if node.name == OWN_CALL and isinstance(node.params["problem"], Norm):
        check_shape(node.operands[0])
        return [of_own_call(node)]
    if roots.divides(node):
        return recognize(node)
    if is_body and roots.is_returned(node):
        raise NearMiss(reasons.RETURNED)
    return []


def _stays_a_call(program: Program) -> Callable[[Equation], bool]:
    """Which of the program's `jit`s not to open.

    A norm may be spread over several, such as `jnp.var` and `jnp.where`, so those are opened. A
    block of the model stays a call, so that it is still traced, rewritten and compiled only once.
    """
    own = programs.opened(program).eqns
    calls = collections.Counter(
        id(each.params["jaxpr"])
        for each in programs.walk(program, equations.is_plain_call)
        if equations.is_plain_call(each)
    )
    verdicts: dict[int, bool] = {}

    def decide(call: Equation, body: Program) -> bool:
        names = [programs.name_of(each) for each in programs.walk(body)]
        only_parts_of_norms = _VOCABULARY.issuperset(names)
        if equations.is_from_jax_or_normjax(body):
            return not only_parts_of_norms
        is_repeated = calls[id(body)] > 1
        if may_hold_norm(call) and _holds_norm(body):
            return is_repeated or len(own) == 1 or not only_parts_of_norms
        return is_repeated and len(names) > _MOST_EQUATIONS_TO_REPEAT

    def stays(call: Equation) -> bool:
        body = call.params["jaxpr"]
        if id(body) not in verdicts:
            verdicts[id(body)] = decide(call, body)
        return verdicts[id(body)]

    return stays


@programs.cached_by_program
def _holds_norm(body: Program) -> bool:
    found = search(body)
    return bool(found.sites) or any(may_hold_norm(node.equation) for node in found.graph.nodes)
