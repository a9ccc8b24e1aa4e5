"""Checks the arguments that several norms share, and puts each into one canonical form."""

import operator
import sys
import traceback
import warnings
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._backends import registry
from normjax._problem.problems import Activation, Implementation
from normjax._problem.steps import ACTIVATIONS

# Anything `jnp.asarray` takes, nested lists included.
Values = jax.typing.ArrayLike | Sequence[Any]
Axes = int | Sequence[int]
AxisName = Hashable | Sequence[Hashable]
IndexGroups = Sequence[Sequence[int]]
Modulation = tuple[Values | None, Values | None]
DType = jax.typing.DTypeLike


class Options(NamedTuple):
    """The static options that every norm with a mask takes."""

    axis_names: tuple[Hashable, ...]
    axis_index_groups: tuple[tuple[int, ...], ...] | None
    activation: Activation | None
    dtype: np.dtype | None
    implementation: Implementation | None
    round_before_scale: bool
    traced_epsilon: bool = False


def options(
    axis_name: AxisName | None = None,
    axis_index_groups: IndexGroups | None = None,
    activation: Activation | None = None,
    dtype: DType | None = None,
    implementation: Implementation | None = None,
    round_before_scale: bool = False,
) -> Options:
    if callable(activation):  # jax.nn's own are the ones that have names, and can be fused
        named = (name for name in ACTIVATIONS if getattr(jax.nn, name) is activation)
        activation = next(named, activation)  # type: ignore[arg-type]
    else:
        check_choice("activation", activation, ACTIVATIONS, "Or pass a function.")
    check_choice("implementation", implementation, registry.names())
    names: tuple[Hashable, ...] = ()
    if axis_name is not None:
        names = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)
    groups = None
    if axis_index_groups is not None:
        if not names:
            raise ValueError(
                f"axis_index_groups={axis_index_groups} divides a named axis, but axis_name is "
                "None. Pass the axis' name, or leave the groups out."
            )
        groups = tuple(tuple(map(operator.index, group)) for group in axis_index_groups)
    result_dtype = None
    if dtype is not None:
        result_dtype = jax.dtypes.canonicalize_dtype(dtype)
        if not jnp.issubdtype(result_dtype, jnp.inexact):
            raise ValueError(
                f"dtype must be a floating or complex type, got {result_dtype}. "
                "Round and cast the result yourself."
            )
    rounds = flag("round_before_scale", round_before_scale)
    return Options(names, groups, activation, result_dtype, implementation, rounds)


def check_choice(name: str, value: object, allowed: Iterable[str], hint: str = "") -> None:
    if value is not None and not (isinstance(value, str) and value in allowed):
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"{name} must be None or one of {choices}, got {value!r}. {hint}".rstrip())


def warn(message: str, category: type[Warning]) -> None:
    """Warns at the caller's own line, whichever of our layers and functions lie between."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("normjax", "flax", "jax"):
            break
        level += 1
    warnings.warn(message, category, stacklevel=level)


def array(values: Values | None) -> Any:
    """Something that `jax.jit` takes as one array, or None for None."""
    if isinstance(values, np.ndarray):
        are_integers = values.dtype.kind in "iu"
        if are_integers and jax.dtypes.canonicalize_dtype(values.dtype) != values.dtype:
            return values.astype(np.float32)  # without x64, JAX would wrap them to 32 bits
        return values
    if values is None or isinstance(values, jax.Array):
        return values
    return jnp.asarray(values)


def _visible(values: Values | None) -> Any:
    """Like `array`, but Python and NumPy numbers stay concrete under `jax.jit`, for checking."""
    leaves = jax.tree.leaves(values) if isinstance(values, list | tuple) else [values]
    plain = all(isinstance(leaf, int | float | np.generic | np.ndarray) for leaf in leaves)
    return np.asarray(values) if plain else array(values)


def required(name: str, values: Values | None) -> Any:
    if values is None:
        raise ValueError(f"{name} must be an array, got None.")
    return array(values)


def pair(name: str, values: object, expected: str) -> tuple[Any, Any]:
    """The two arrays of a named tuple such as `expected`, or of a plain one."""
    if not isinstance(values, tuple | list) or len(values) != 2 or any(v is None for v in values):
        raise ValueError(f"{name} must be a {expected}, got {values!r}.")
    return array(values[0]), array(values[1])


def static(name: str, value: Any) -> Any:
    """An option that decides what is compiled."""
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{name} must be a constant, got {value}. Under jax.jit, make it static.")
    return value


def flag(name: str, value: Any) -> bool:
    if static(name, value) is None or np.ndim(value) != 0 or value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}.")
    return bool(value)


def is_int(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def axes(name: str, value: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Ascending, non-negative axes of an array of `shape`."""
    try:
        given = tuple(map(operator.index, value if isinstance(value, Iterable) else (value,)))
    except TypeError:
        raise ValueError(
            f"{name} must be an int or a tuple of ints, got {value!r}. "
            "Under jax.jit, make it static."
        ) from None
    rank = len(shape)
    if not all(-rank <= axis < rank for axis in given):
        allowed = f"Use axes from {-rank} to {rank - 1}." if rank else "Give x an axis."
        raise ValueError(f"{name}={value} is out of range for x of shape {shape}. {allowed}")
    found = tuple(sorted({axis % rank for axis in given}))
    if len(found) != len(given):
        raise ValueError(f"{name}={value} repeats an axis of x of shape {shape}. Name each once.")
    return found


def some_axes(name: str, value: Axes, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not (found := axes(name, value, shape)):
        raise ValueError(f"{name} must name at least one axis of x of shape {shape}, got {value}.")
    return found


def number(name: str, value: Any, *, most: float = np.inf, hint: str = "") -> Any:
    """A scalar from 0 to `most`. A traced one, such as a schedule's, cannot be checked."""
    if not isinstance(value, float | int):
        if value is None or isinstance(value, str):
            raise ValueError(f"{name} must be one real number, got {value!r}.")
        value = _visible(value)
        if value.shape != () or jnp.iscomplexobj(value):
            raise ValueError(
                f"{name} must be one real number, got {value.dtype} of shape {value.shape}."
            )
        if isinstance(value, jax.core.Tracer):
            return value
    if not 0 <= float(value) <= most or float(value) == np.inf:
        rule = "finite and at least 0" if most == np.inf else f"in [0, {most:g}]"
        raise ValueError(f"{name} must be {rule}, got {value}. {hint}".rstrip())
    return float(value) if isinstance(value, int) else value


def constant(name: str, value: Any) -> float:
    return float(number(name, static(name, value)))


def epsilon(value: Any) -> Any:
    return number("epsilon", value, hint="Usual values are 1e-6 to 1e-3.")


def mask(values: Values | None) -> Any:
    """A mask as an array. Numbers other than 0 and 1 are refused where they can be seen."""
    found = _visible(values)
    if found is None or found.dtype == bool or isinstance(found, jax.core.Tracer):
        return found
    with jax.ensure_compile_time_eval():
        binary = bool(((found == 0) | (found == 1)).all())
        if not binary:
            raise ValueError(
                f"mask must hold booleans, or only 0 and 1, got values from {found.min()} to "
                f"{found.max()}. Weights and additive masks are not supported: pass a comparison, "
                "true where an element counts."
            )
    return found


def mask_at_rank(given: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """A boolean mask of x's rank."""
    missing = len(shape) - given.ndim

    def fits(sizes: tuple[int, ...]) -> bool:
        return all(size in (1, full) for size, full in zip(given.shape, sizes, strict=True))

    if missing > 0 and given.size != 1 and fits(shape[: given.ndim]):
        nones = ", ".join(["None"] * missing)
        trailing = f", or mask[{nones}, ...] for the last axes" if fits(shape[missing:]) else ""
        raise ValueError(
            f"mask of shape {given.shape} fits the leading axes of x of shape {shape}, but "
            f"broadcasting would line it up with the last ones. Pass mask[..., {nones}], of shape "
            f"{given.shape + (1,) * missing}{trailing}."
        )
    if missing < 0 or not fits(shape[missing:]):
        raise ValueError(
            f"mask must broadcast to x's shape {shape}, got shape {given.shape}. "
            "Give it x's rank, with size 1 along the axes where it does not vary."
        )
    return given.astype(bool).reshape((1,) * missing + given.shape)


def feature_at_rank(
    name: str,
    given: jax.Array,
    shape: tuple[int, ...],
    feature_axes: tuple[int, ...],
    also: str = "",
) -> jax.Array:
    """An array with one value for each feature, reshaped to x's rank."""
    expected = tuple(shape[axis] for axis in feature_axes)
    if given.shape != expected:
        raise ValueError(
            f"{name} must have shape {expected}, that of x of shape {shape} along axes "
            f"{feature_axes}{also}, got shape {given.shape}. "
            "Reshape it, or check the axis argument."
        )
    return jnp.expand_dims(given, [axis for axis in range(len(shape)) if axis not in feature_axes])


def floating(x: jax.Array) -> jax.Array:
    """x as an array of a definite floating or complex type: integers give float32."""
    return jax.lax.convert_element_type(x, floating_dtype(x.dtype))


def floating_dtype(dtype: DType) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(dtype if jnp.issubdtype(dtype, jnp.inexact) else "float32")


def promoted(*dtypes: DType) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return jnp.result_type(*dtypes)
