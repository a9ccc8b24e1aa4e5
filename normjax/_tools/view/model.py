"""What a tool sees of a model, and what it hands back."""

import dataclasses
import inspect
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from normjax._layers.pooling import BatchState, Pool
from normjax._ops.moving import MovingStats
from normjax._tools.view.kinds import Kind, library_classes
from normjax._tools.view.paths import Path

Shape = tuple[int, ...]
Setting = float | bool
# An NNX or Linen module. Tools only read the attributes that the two frameworks name alike.
Module = Any
# An array, or only its shape and dtype in a model that `eval_shape` made.
Value = Any


class Variable(NamedTuple):
    """One array of a model."""

    path: Path
    key: Hashable  # the same for every path that leads to one shared variable
    value: Value


class NormalizedWeight(NamedTuple):
    """A weight that a wrapper normalizes, and the variables that the wrapper keeps for it."""

    weight: Variable
    variables: dict[str, Variable]  # by the names that the wrapper's kind declares
    stack: Shape | None  # the wrapper's, or None if no variable shows it


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """One layer, or a stack of like layers that `scan` or `vmap` made.

    Attributes:
        module: None if the view was made from Linen variables alone.
        variables: Those of its kind's that it has.
        built_shapes: The shape that each of those has in a layer that is not stacked.
        settings: Those of its kind's that it has. Flax's own layers lack normjax's additions.
        updates, pool: A batch norm's count of updates and its pooled moments, if it keeps them.
        extras: Its parameters that its kind does not declare, such as those of a subclass.
        normalizes: For a wrapper, the weights. A baked wrapper has none.
        same_as: If this is a further path to a shared layer, the path that the model's state uses.
    """

    path: Path
    kind: Kind
    module: Module
    variables: dict[str, Variable]
    built_shapes: dict[str, Shape]
    settings: dict[str, Setting]
    updates: Variable | None = None
    pool: Pool | None = None
    extras: tuple[Variable, ...] = ()
    normalizes: tuple[NormalizedWeight, ...] = ()
    same_as: Path | None = None

    @property
    def stack(self) -> Shape:
        """The sizes of the leading axes along which layers are stacked, as its variables show."""
        for name, built in self.built_shapes.items():
            shape = np.shape(self.variables[name].value)
            return shape[: max(len(shape) - len(built), 0)]
        return ()

    @property
    def is_stacked_in_front(self) -> bool:
        """False if the stack's axes are not the first ones of every variable."""
        if not self.stack:
            return True
        return all(
            np.shape(self.variables[name].value) == self.stack + built
            for name, built in self.built_shapes.items()
        )

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each variable in one member of the stack."""
        depth = len(self.stack)
        return {name: np.shape(each.value)[depth:] for name, each in self.variables.items()}

    @property
    def frozen(self) -> bool:
        return bool(self.settings.get("frozen"))

    @property
    def moving(self) -> MovingStats:
        """The statistics of a batch norm or a running norm."""
        return MovingStats(self.variables["mean"].value, self.variables["var"].value)

    @property
    def state(self) -> BatchState:
        """All that a batch norm stores."""
        updates = None if self.updates is None else self.updates.value
        return BatchState(self.moving, self.pool, updates)

    @property
    def own_variables(self) -> list[Variable]:
        """Its variables, its extras, and those that it keeps as a wrapper."""
        own = [*self.variables.values(), *self.extras]
        for normalized in self.normalizes:
            own += normalized.variables.values()
        return own

    def has_default(self, name: str) -> bool:
        """Whether the user left out this argument of the constructor.

        normjax's NNX norms record it. Other layers do not, but a default that was left alone is the
        very object in the constructor's signature, and an equal number that was passed is another.
        """
        value = getattr(self.module, name, None)
        passed = getattr(self.module, "_passed_defaults", None)
        for cls in library_classes(type(self.module)):
            parameter = inspect.signature(cls.__init__).parameters.get(name)  # type: ignore[misc]
            if parameter is None:
                continue
            if passed is not None:
                return name not in passed and bool(value == parameter.default)
            if value is parameter.default:
                return True
        return False


@dataclasses.dataclass(frozen=True, eq=False)
class ModelView:
    """A model's layers, and the variables that belong to none.

    Attributes:
        layers: Once for each path that leads to them.
        loose: The parameters and statistics that no kind declares, the layers' `extras` included.
    """

    layers: list[Layer]
    loose: list[Variable]

    def select(self, wanted: Callable[[Kind], bool]) -> list[Layer]:
        """The layers of the wanted kinds, with a shared one listed once."""
        return [each for each in self.layers if wanted(each.kind) and each.same_as is None]


@dataclasses.dataclass
class Changes:
    """What a tool wants of a model. Nothing changes until the view writes them, all at once.

    Attributes:
        values: New arrays, by their variable's key.
        settings: New settings, by their layer's path.
        pools: By a batch norm's path, its new pool, or None to remove the one that it has.
    """

    values: dict[Hashable, jax.Array] = dataclasses.field(default_factory=dict)
    settings: dict[Path, Mapping[str, Setting]] = dataclasses.field(default_factory=dict)
    pools: dict[Path, Pool | None] = dataclasses.field(default_factory=dict)
