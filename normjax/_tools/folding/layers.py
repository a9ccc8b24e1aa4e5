"""What folding knows of the layers' calls, in either framework."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import opt_einsum

from normjax._jax.marks import mark
from normjax._layers.forms import resolve_axes
from normjax._problem import steps
from normjax._tools.view.model import Module

_STEPS = ("modulation", "shortcut", "gate")
_STANDARD_FUNCTIONS = {
    "dot_general": jax.lax.dot_general,
    "dot_general_cls": None,
    "conv_general_dilated": jax.lax.conv_general_dilated,
    "conv_general_dilated_cls": None,
    "einsum_op": jnp.einsum,
}


def custom_function(module: Module, promote_dtype: object) -> str | None:
    """Says which of a layer's functions is not the standard one, if any."""
    for name, standard in (_STANDARD_FUNCTIONS | {"promote_dtype": promote_dtype}).items():
        if getattr(module, name, None) not in (None, standard):
            return f"has a custom `{name}`"
    return None


def mark_linear(
    module: Module, y: jax.Array, variables: list[jax.Array], args: Any, kwargs: Any, **facts: Any
) -> jax.Array:
    """Marks the output `y` of a call, with the axes that it has from the kernel, `variables[0]`."""
    kernel = variables[0]
    # For each axis of y that comes from the kernel, the kernel's axis.
    if hasattr(module, "einsum_str"):
        pairs = _einsum_axes(module.einsum_str, kernel, *args, **kwargs)
    elif hasattr(module, "axis"):  # LinearGeneral, DenseGeneral
        batch = len(module.batch_axis if hasattr(module, "batch_axis") else module.batch_dims)
        features = kernel.ndim - batch - np.size(module.axis)
        pairs = {axis: axis for axis in (*range(batch), *range(-features, 0))}
    else:
        pairs = {-1: -2 if getattr(module, "transpose_kernel", False) else -1}
    # Counted from the end, they hold for a stack of kernels too.
    kernel_axes = tuple(axis % kernel.ndim - kernel.ndim for axis in pairs.values())
    return mark(y, variables, tuple(pairs), kernel_axes=kernel_axes, **facts)


def _einsum_axes(
    default: str, kernel: Any, inputs: Any, einsum_str: str | None = None, **_: Any
) -> dict[int, int]:
    equation = (einsum_str or default).replace(" ", "")
    operands, result, _ = opt_einsum.parser.parse_einsum_input((equation, inputs, kernel))  # type: ignore[assignment]
    letters = operands.split(",")[1]
    if len(set(letters)) < len(letters):  # Flax can add no bias to a kernel's diagonal
        return {}
    return {axis: letters.index(each) for axis, each in enumerate(result) if each in letters}


def mark_norm(
    module: Module,
    x: jax.Array,
    variables: list[jax.Array],
    training: bool,
    options: Mapping[str, Any],
    **facts: Any,
) -> jax.Array:
    """Marks the input of a batch norm, with what in its call stands in the way of folding."""
    refusal = "`use_running_average=False`" if training else unserved(module, options)
    axes, masked = resolve_axes("axis", module.axis, x.shape), options.get("mask") is not None
    return mark(x, variables, axes, refusal=refusal, masked=masked, **facts)


def unserved(module: Module, options: Mapping[str, Any]) -> str | None:
    """Names what `finish` cannot serve among the keywords of a batch norm's call."""
    given = [name for name, value in options.items() if value is not None]
    for name in given:
        if name not in ("mask", *_STEPS):
            return f"`{name}`, which folding does not know"
    if "gate" in given and getattr(module, "gate_first", False):
        return "a `gate` that comes first"
    if "mask" in given and len(given) > 1:
        return f"`{'` and `'.join(given)}` together"
    return None


def check_folded_call(module: Module, training: bool, options: Mapping[str, Any]) -> None:
    if training:
        raise ValueError(
            "A folded batch norm serves inference only, but was called with "
            "`use_running_average=False`. Train the original model, then fold again."
        )
    refusal = unserved(module, options)
    if refusal:
        raise TypeError(
            f"A folded batch norm was called with {refusal}. Fold again with an example that "
            "passes it, so that this batch norm stays."
        )


def finish(module: Module, x: jax.Array, at_zero: Any, dtype: Any, **options: Any) -> jax.Array:
    """The part of a batch norm that no kernel can hold: the steps after it, and its dtype.

    `at_zero`, if given, is its output for an input of 0, as which it reads masked NaN and infinity.
    """
    if options.get("mask") is not None and at_zero is not None:
        axes = resolve_axes("axis", module.axis, x.shape)
        at_zero = at_zero.reshape([size if i in axes else 1 for i, size in enumerate(x.shape)])
        x = jnp.where(jnp.asarray(options["mask"], bool) | jnp.isfinite(x), x, at_zero)
    scale, shift = (None, None) if options.get("modulation") is None else options["modulation"]
    arrays = {"modulation_scale": scale, "modulation_shift": shift}
    arrays |= {name: options.get(name) for name in ("shortcut", "gate")}
    settings = {name: _widened(array) for name, array in arrays.items() if array is not None}
    activation = getattr(module, "activation", None)
    if callable(activation):
        gate = settings.pop("gate", None)
        x = steps.apply(activation(steps.apply(_widened(x), **settings)), gate=gate)
    elif settings or activation is not None:
        x = steps.apply(_widened(x), activation=activation, **settings)
    return x.astype(dtype)


def _widened(array: Any) -> jax.Array:
    array = jnp.asarray(array)
    return array.astype(jnp.promote_types(array.dtype, jnp.float32))
