"""State that a function changes though it is no argument: Haiku's, Linen's and Keras's.

Left alone, it would keep the tracers of our trace. So each kind is set aside while the function is
traced, and its new values leave the trace as results.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from normjax._jax.programs import interface


class HiddenState(Protocol):
    def set_aside(self) -> AbstractContextManager[object]:
        """When this context ends, the state is as it was before."""

    def read(self) -> Any:
        """A pytree of the state's values, at the end of that context."""

    def write(self, values: Any) -> None: ...


def hidden_states(arguments: Sequence[object], only_looking: bool) -> list[HiddenState]:
    states: list[HiddenState] = []
    if "haiku" in sys.modules and interface("haiku._src.base:inside_transform")():
        states.append(_HaikuFrame(only_looking))
    if "flax.linen" in sys.modules:
        running = interface("flax.linen.module:_context").module_stack
        roots = {each.scope.root for each in running if each is not None and each.scope}
        states += [_LinenVariables(root) for root in roots]
    layers = [each for each in arguments if is_keras_layer(each)]
    if layers:
        states.append(_KerasVariables(layers))
    return states


def is_keras_layer(value: object) -> bool:
    # Keras 2, which cannot run on JAX, has no such name.
    layer_type = getattr(sys.modules.get("keras"), "Layer", ())
    return isinstance(value, layer_type)


class _HaikuFrame:
    """The parameters, state and random keys of the `hk.transform` that is running."""

    def __init__(self, only_looking: bool) -> None:
        self._only_looking = only_looking
        self.read = interface("haiku._src.stateful:internal_state")
        self.write = interface("haiku._src.stateful:update_internal_state")

    def set_aside(self) -> AbstractContextManager[object]:
        temporary = interface("haiku._src.stateful:temporary_internal_state")
        # The Python state numbers the modules, and so names their parameters.
        return temporary(self.read(), share_python_state=not self._only_looking)


class _LinenVariables:
    """The variables of the `init` or `apply` that is running. Scopes share their nested dicts."""

    def __init__(self, root: Any) -> None:
        self._root = root
        self._before = {(id(parent), name): parent[name] for parent, name in self._places()}
        self._changed: list[tuple[dict[str, Any], str]] = []

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        try:
            yield
        finally:
            for parent, name in self._places():
                if (id(parent), name) in self._before:
                    parent[name] = self._before[id(parent), name]
                else:
                    del parent[name]

    def read(self) -> list[Any]:
        for parent, name in self._places():
            if parent[name] is not self._before.get((id(parent), name)):
                self._changed.append((parent, name))
        return [parent[name] for parent, name in self._changed]

    def write(self, values: list[Any]) -> None:
        for (parent, name), value in zip(self._changed, values, strict=True):
            parent[name] = value

    def _places(self) -> list[tuple[dict[str, Any], str]]:
        places = []
        collections = self._root._variables.items()  # `variables()` may give frozen copies
        waiting = [each for name, each in collections if self._root.is_mutable_collection(name)]
        while waiting:
            parent = waiting.pop()
            for name, child in parent.items():
                if isinstance(child, dict):
                    waiting.append(child)
                else:
                    places.append((parent, name))
        return places


class _KerasVariables:
    def __init__(self, layers: Sequence[Any]) -> None:
        self._layers = layers
        self._before = {id(variable): variable.value for variable in self._variables()}
        self._changed: list[Any] = []

    @contextlib.contextmanager
    def set_aside(self) -> Iterator[None]:
        try:
            yield
        finally:
            for variable in self._variables():
                before = self._before.get(id(variable))
                if before is not None and variable.value is not before:
                    variable.assign(before)

    def read(self) -> list[Any]:
        for variable in self._variables():
            if variable.value is not self._before.get(id(variable)):
                self._changed.append(variable)
        return [variable.value for variable in self._changed]

    def write(self, values: list[Any]) -> None:
        for variable, value in zip(self._changed, values, strict=True):
            variable.assign(value)

    def _variables(self) -> list[Any]:
        return [variable for layer in self._layers for variable in layer.variables]
