"""Takes a norm's arrays from the shapes and dtypes that users give to those of a problem."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normjax._ops import arguments
from normjax._ops.arguments import Modulation, Options, Values
from normjax._problem.operands import OPERANDS, Moments, Operands, statistics_dtype

_TITLES = {
    "modulation_scale": "modulation's scale",
    "modulation_shift": "modulation's shift",
    "gate_before": "gate",
}


def describe(
    x: jax.Array,
    scale: Values | None,
    bias: Values | None,
    *,
    epsilon: Any,
    mask: Values | None = None,
    residual: Values | None = None,
    modulation: Modulation | None = None,
    shortcut: Values | None = None,
    gate: Values | None = None,
    gate_first: bool = False,
    **options: Any,
) -> tuple[Options, Operands]:
    """A call's static options, as `arguments.options` takes them, and its arrays."""
    if modulation is not None and not (
        isinstance(modulation, tuple | list) and len(modulation) == 2
    ):
        found = getattr(modulation, "shape", None)
        raise ValueError(
            "modulation must be a pair (scale, shift), each None or an array of x's rank, got "
            f"{repr(modulation) if found is None else f'one array of shape {found}'}."
        )
    if (gate_first := arguments.flag("gate_first", gate_first)) and gate is None:
        raise ValueError("gate_first=True places the gate, but gate is None. Pass gate=z too.")
    factor, shift = modulation or (None, None)
    arrays = {
        "scale": scale,
        "bias": bias,
        "residual": residual,
        "modulation_scale": factor,
        "modulation_shift": shift,
        "shortcut": shortcut,
        "gate_before" if gate_first else "gate": gate,
    }
    given = Operands(
        x,
        epsilon=arguments.epsilon(epsilon),
        mask=arguments.mask(mask),
        **{name: arguments.array(each) for name, each in arrays.items() if each is not None},
    )
    traced_epsilon = isinstance(given.epsilon, jax.core.Tracer)
    return arguments.options(**options)._replace(traced_epsilon=traced_epsilon), given


def at_rank(given: Operands, feature_axes: tuple[int, ...]) -> Operands:
    shape = given.x.shape

    def reshaped(name: str, value: Any) -> Any:
        if value is None or name in ("x", "moments"):
            return value
        if name == "epsilon":
            return jnp.reshape(value, (1,) * len(shape))
        if name == "mask":
            return arguments.mask_at_rank(value, shape)
        if OPERANDS[name].broadcasts:
            features = feature_axes if name in ("scale", "bias") else None
            return _broadcasting(_TITLES.get(name, name), value, shape, features)
        if value.shape != shape:
            raise ValueError(
                f"{name} must have x's shape {shape}, got shape {value.shape}. Broadcast it first."
            )
        return value

    return Operands(*map(reshaped, Operands._fields, given))


def input_dtype(given: Operands) -> np.dtype:
    """That of x, or of x + residual."""
    terms = (each for each in (given.x, given.residual) if each is not None)
    return arguments.promoted(*(arguments.floating_dtype(each.dtype) for each in terms))


def result_dtype(given: Operands, options: Options) -> np.dtype:
    dtype = input_dtype(given)
    if any(jnp.iscomplexobj(each) for each in jax.tree.leaves(given)):
        dtype = arguments.promoted(dtype, np.complex64)
        _check_complex(dtype, options.dtype or dtype, options)
    return options.dtype or dtype


def with_dtypes(given: Operands, result: np.dtype) -> Operands:
    """The operands in the dtypes that back ends take."""
    dtype = input_dtype(given)
    if dtype.itemsize < 2:  # 8-bit floats have no arithmetic of their own
        dtype = np.dtype(np.float32)
    if any(jnp.iscomplexobj(each) for each in jax.tree.leaves(given)):
        dtype = arguments.promoted(dtype, np.complex64)
    if jnp.finfo(result).bits == 64:
        dtype = arguments.promoted(dtype, np.float64)
    wide = statistics_dtype(dtype)
    real = jnp.finfo(wide).dtype
    dtypes = {"x": dtype, "wide": wide, "real": real}

    def cast(name: str, value: Any) -> Any:
        to = dtypes.get(OPERANDS[name].dtype)
        if value is None or to is None:
            return value
        if isinstance(value, Moments):
            return Moments(*map(lax.convert_element_type, value, (real, wide, wide, real)))
        value = jnp.asarray(value)
        # It may be as large as x, and the backward pass would keep the wide copy.
        stays = value.ndim == given.x.ndim and value.dtype in (jnp.bfloat16, jnp.float16)
        if stays and OPERANDS[name].dtype == "wide" and wide == np.float32:
            to = value.dtype
        return lax.convert_element_type(value, to)

    return Operands(*map(cast, Operands._fields, given))


def _broadcasting(
    name: str, given: jax.Array, shape: tuple[int, ...], feature_axes: tuple[int, ...] | None
) -> jax.Array:
    """An array of x's rank that broadcasts to x, or else one with a value for each feature."""
    pairs = zip(given.shape, shape, strict=False)
    if given.ndim == len(shape) and all(size in (1, full) for size, full in pairs):
        return given
    sizes = ", ".join("1" if size == 1 else f"1 or {size}" for size in shape)
    if feature_axes is not None:
        also = f", or x's rank with sizes ({sizes})"
        return arguments.feature_at_rank(name, given, shape, feature_axes, also)
    raise ValueError(
        f"{name} must have the rank of x of shape {shape}, with sizes ({sizes}), got shape "
        f"{given.shape}. Add axes of size 1 where it does not vary, as in array[:, None, :]."
    )


def _check_complex(dtype: np.dtype, result: np.dtype, options: Options) -> None:
    if not jnp.issubdtype(result, jnp.complexfloating):
        raise ValueError(
            f"dtype={result} would drop the imaginary part of a {dtype} result. "
            "Leave dtype out, and take the result's real part if that is what you need."
        )
    if isinstance(options.activation, str):
        raise ValueError(
            f"activation={options.activation!r} needs real values, got {dtype}. "
            "Leave it out, and apply an activation of your own to the result."
        )
