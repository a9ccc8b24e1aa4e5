"""A name for each norm: its module's path where there is one, or else its source line."""

import collections
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath

from normjax._jax import authors, equations
from normjax._jax.programs import Equation
from normjax._monitor.plans import Trail


class Clues(NamedTuple):
    source: str  # file:line
    scopes: tuple[str, ...]  # from `jax.named_scope`, outermost first
    is_in_linen: bool
    weights: tuple[int, ...]  # which of the program's inputs are its scale and bias


def clues(trail: Trail, weights: Sequence[int]) -> Clues:
    scopes = [scope for equation in trail for scope in _scopes(equation)]
    is_in_linen = any(authors.passes_through([each], "flax", "linen") for each in trail)
    return Clues(equations.source_line(trail), tuple(scopes), is_in_linen, tuple(weights))


def _scopes(equation: Equation) -> list[str]:
    """Without those that tell what a layer is and not where: normjax's own, and Equinox's."""
    scopes = [each for each in equations.scope([equation]).split("/") if each]
    if scopes and _is_own_scope(equation, scopes[-1]):
        scopes.pop()
    return [each for each in scopes if not each.startswith("eqx.")]


def _is_own_scope(equation: Equation, scope: str) -> bool:
    """A user's module may be called `layer_norm` too, but its scope is opened outside our `jit`."""
    is_in_function = authors.passes_through([equation], "normjax", "_ops")
    is_on_jit = equation.primitive.name == "jit" and scope != "local_response_norm"
    is_inside = authors.passes_through([equation], "normjax", "_core") or not is_on_jit
    return is_in_function and is_inside and scope.endswith("_norm")


def names(every: Sequence[Clues], paths: Sequence[Sequence[KeyPath]]) -> list[str]:
    """Distinct names. `paths` says where each of the program's inputs lies among the arguments."""
    roots = {_without_method(each.scopes[0]) for each in every if each.is_in_linen and each.scopes}
    found = []
    for each in every:
        of_weights = [_module_of(path) for index in each.weights for path in paths[index]]
        candidates = [*of_weights, ".".join(each.scopes), os.path.basename(each.source)]
        if each.is_in_linen:
            # Linen's own paths leave out the root module, and so do ours unless there are two.
            modules = _modules(each.scopes)
            candidates.insert(0, ".".join(modules[len(roots) == 1 :] or modules))
        found.append(next(filter(None, candidates)))
    return _numbered(found)


def _without_method(scope: str) -> str:
    return scope.partition(".")[0]


def _modules(scopes: Sequence[str]) -> list[str]:
    """Linen opens a scope for every method of a module that is called, such as `block.attend`."""
    modules: list[str] = []
    for scope in scopes:
        module = _without_method(scope)
        if module == scope or modules[-1:] != [module]:
            modules.append(module)
    return modules


def _module_of(path: KeyPath) -> str:
    """The path of the module that holds a weight. A plain dictionary of arrays has no modules."""
    if not any(isinstance(key, GetAttrKey) for key in path):
        return ""
    if path[-1] == GetAttrKey("value"):  # of an NNX variable
        path = path[:-1]
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".")


def _numbered(names: Sequence[str]) -> list[str]:
    """Names that occur more than once get the number of the call, as in `model.py:12#3`."""
    totals = collections.Counter(names)
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for name in names:
        numbered.append(name if totals[name] == 1 else f"{name}#{seen[name]}")
        seen[name] += 1
    return numbered
