"""How an NNX layer extends Flax's constructor, and reads its variables."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar, cast

import jax
from flax import nnx
from flax.nnx.nn import dtypes

from normjax._layers.calls import as_array
from normjax._layers.forms import sizes
from normjax._ops.arguments import Values

Init = TypeVar("Init", bound=Callable[..., None])


class Extended:
    """The defaults of normjax's additions, for layers that were pickled without them."""

    gate_first = round_before_scale = False
    batch_axes, channel_axis = 1, -1
    # The settings that loading from PyTorch would change, at their defaults.
    _loading_changes: Mapping[str, object] = {"epsilon": 1e-6}
    _passed_defaults: tuple[str, ...] = ()


def notes_passed_defaults(init: Init) -> Init:
    """Has a constructor call `note_passed` with the keywords that it was given."""

    @functools.wraps(init)
    def noting(self: Extended, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        note_passed(self, kwargs)

    return cast(Init, noting)


def note_passed(layer: Extended, passed: Collection[str]) -> None:
    """Records which settings the user chose though they equal the default, for the loaders.

    It takes an attribute: `nnx.jit` and pickle both exchange a number for an equal one.
    """
    names = []
    for name, default in layer._loading_changes.items():
        value = getattr(layer, name)
        if name in passed and isinstance(value, numbers.Real) and value == default:
            names.append(name)
    if names:
        layer._passed_defaults = tuple(names)


def extends(flax_layer: type[nnx.Module]) -> Callable[[Init], Init]:
    """Shows Flax's arguments in place of a constructor's `*args` and `**kwargs`."""

    def decorate(init: Init) -> Init:
        theirs, ours = inspect.signature(flax_layer.__init__), inspect.signature(init)
        added = [p for p in ours.parameters.values() if p.kind is p.KEYWORD_ONLY]
        signature = theirs.replace(parameters=[*theirs.parameters.values(), *added])
        init.__signature__ = signature  # type: ignore[attr-defined]
        return init

    return decorate


def read(layer: Any, x: Values, *names: str) -> tuple[Any, ...]:
    """x and the named variables' arrays, after the layer's own `promote_dtype` if it has one."""
    arrays = [as_array(x)]
    for name in names:
        variable = getattr(layer, name)
        arrays.append(None if variable is None else variable[...])
    if promotes(layer):
        return tuple(layer.promote_dtype(tuple(arrays), dtype=layer.dtype))
    return tuple(arrays)


def promotes(layer: Any) -> bool:
    # Flax's default would copy x. The functions convert as they read instead.
    return layer.promote_dtype is not dtypes.promote_dtype


def fit(layer: nnx.Module, x: jax.Array, axes: tuple[int, ...], *arrays: Any) -> tuple[Any, ...]:
    """Gives x's shape along `axes` to arrays that NNX stores flat."""
    shape = sizes(x.shape, axes)
    fitted = []
    for array in arrays:
        if array is not None:
            check_features(layer, x, axes, array.size)
            if array.shape != shape:
                array = array.reshape(shape)
        fitted.append(array)
    return tuple(fitted)


def check_features(
    layer: nnx.Module, x: jax.Array, axes: tuple[int, ...], num_features: int
) -> None:
    found = math.prod(sizes(x.shape, axes))
    if found != num_features:
        raise ValueError(
            f"This {type(layer).__name__} holds {num_features} features, but an input of shape "
            f"{x.shape} has {found} along the feature axes {axes}. Check num_features, and that "
            "the input has its features where the layer looks for them."
        )
