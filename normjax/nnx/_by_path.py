"""Holds the variables that a weight or spectral norm keeps for each weight."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

from flax import nnx

from normjax.nnx._graph import GraphPath


class ByPath(nnx.Pytree, Mapping[GraphPath, nnx.Variable]):
    """A mapping from paths to variables, whose keys in `nnx.state` are the paths' text.

    Flax's wrappers use tuples as keys. Checkpoint formats store a key as its text, such as
    `"('kernel',)"`, and a restore with no target gives that back, which no tuple matches.
    """

    def __init__(self, variables: Mapping[GraphPath, nnx.Variable]) -> None:
        for path, variable in variables.items():
            self[path] = variable

    def __getitem__(self, path: GraphPath | str) -> nnx.Variable:
        return vars(self)[path_text(path)]

    def __setitem__(self, path: GraphPath | str, variable: nnx.Variable) -> None:
        setattr(self, path_text(path), variable)

    def __iter__(self) -> Iterator[GraphPath]:
        return (ast.literal_eval(name) for name in vars(self) if name.startswith("("))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    __hash__ = object.__hash__

    def _graph_node_set_key(self, key: GraphPath | str, value: Any) -> None:
        """Lets `nnx.update` take a state with tuples as keys: Flax's, or an earlier normjax's."""
        if isinstance(key, tuple):
            nnx.update(self[key], value)
        else:
            super()._graph_node_set_key(key, value)


def by_path(variables: Mapping[GraphPath, nnx.Variable]) -> Mapping[GraphPath, nnx.Variable]:
    """`variables`, as a wrapper's attribute."""
    # `nnx.merge` pairs leaves by the order of their keys. Where 10 would sort before 2, a state
    # that was stored with tuples would silently give each weight another's variables.
    if sorted(variables) != sorted(variables, key=path_text):
        return nnx.data(dict(variables))
    return nnx.data(ByPath(variables))


def path_text(path: GraphPath | str) -> str:
    """The same for a path whose own keys are tuples or their text, as in nested wrappers."""
    if isinstance(path, str):
        return path
    return str(tuple(map(_parsed, path)))


def _parsed(key: Any) -> Any:
    return ast.literal_eval(key) if isinstance(key, str) and key.startswith("('") else key
