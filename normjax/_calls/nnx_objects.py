"""Carries NNX objects into a trace, and their changes out, as `nnx.jit` does.

Flax is never imported here: no such object exists unless the user has imported it.
"""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax


def is_nnx_object(value: object) -> bool:
    nnx = sys.modules.get("flax.nnx")
    return nnx is not None and isinstance(value, nnx.Pytree | nnx.Variable)


class Flattened(NamedTuple):
    graphdef: Any
    state: Any  # a pytree of arrays


class Crossing:
    """One call's objects. The methods are listed in the order in which they are called."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._nnx = sys.modules["flax.nnx"]
        self._outside = list(objects)
        self._context = self._nnx.update_context(self)

    def __enter__(self) -> Flattened:
        """The objects, taken apart."""
        self._context.__enter__()
        with self._nnx.split_context(self) as context:
            return Flattened(*context.split(self._outside))

    def copies(self, given: Flattened) -> list[Any]:
        """Inside the trace, the objects that the function may change."""
        # `merge` would copy the refs too, and what is written to them would be lost.
        variables = self._nnx.to_flat_state(jax.tree.map(lambda leaf: leaf, given.state))
        with self._nnx.merge_context(self, True) as context:
            self._inside = context.unflatten(given.graphdef, variables)
        self._given = given
        return self._inside

    def changes(self, returned: Sequence[Any]) -> Flattened:
        """Inside the trace, after the call. The graphdef is None if only values have changed."""
        inside, given = self._inside, self._given
        del self._inside, self._given  # they hold tracers
        with self._nnx.split_context(self) as context:
            graphdef, state = context.split([*inside, *returned])
        if graphdef.with_no_outer_index() != given.graphdef:
            return Flattened(graphdef, state)
        # Writing back no more than this lets a call read a model that an outer trace closes over.
        before = dict(self._nnx.to_flat_state(given.state))
        changed = []
        for path, variable in self._nnx.to_flat_state(state):
            if _leaf_ids(variable) != _leaf_ids(before[path]) and not _is_ref(before[path]):
                changed.append((path, variable))
        return Flattened(None, self._nnx.from_flat_state(changed))

    def __exit__(self, *error: object) -> None:
        self._context.__exit__(*error)

    def update(self, changes: Flattened) -> list[Any]:
        """Changes the caller's objects likewise. Returns those that the function returned."""
        if changes.graphdef is None:
            self._nnx.update(self._outside, changes.state)
            return []
        with self as present:
            # Flax raises here if the objects belong to an outer trace. Its merge does not check.
            self._nnx.update(self._outside, present.state)
            with self._nnx.merge_context(self, False) as context:
                return context.merge(*changes)[len(self._outside) :]


def _leaf_ids(variable: object) -> list[int]:
    return [id(leaf) for leaf in jax.tree.leaves(variable)]


def _is_ref(variable: object) -> bool:
    """The program changes a ref in place, and Flax gives only a placeholder for its new value."""
    return any(isinstance(leaf, jax.Ref) for leaf in jax.tree.leaves(variable))
