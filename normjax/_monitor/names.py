"""A name for each norm: its module's path where there is one, or else its source line."""

import collections
import os
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.tree_util import GetAttrKey, KeyPath

from normjax._jax import equations
from normjax._monitor.plans import Trail


class Clues(NamedTuple):
    source: str  # file:line
    scopes: tuple[str, ...]  # from `jax.named_scope`, outermost first
    is_in_linen: bool
    weights: tuple[int, ...]  # which of the program's inputs are its scale and bias


def clues(trail: Trail, weights: Sequence[int]) -> Clues:
    # The scopes that Equinox's layers and normjax's functions open say what they are, not where.
    scopes = [each for each in equations.scope(trail).split("/") if each]
    scopes = [each for each in scopes if not each.startswith("eqx.")]
    if scopes and scopes[-1].endswith("_norm") and equations.passes_through(trail, "normjax._ops"):
        scopes.pop()
    is_in_linen = equations.passes_through(trail, "flax.linen")
    return Clues(equations.source_line(trail), tuple(scopes), is_in_linen, tuple(weights))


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
