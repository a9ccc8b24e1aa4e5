"""A row as a JAX function, with normjax's Linen layer or with Flax's.

A contender is "flax", "flax-two-pass", "normjax" with its defaults, or the name of one of
normjax's implementations.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax

import normjax
import normjax.linen
from experiments.benchmarks.rows import EPSILON, FORWARD, GROUPS, ArrayType, Row

Arrays = dict[str, Any]
Inputs = dict[str, Arrays]  # as `Row.inputs`
Layer = Callable[[Arrays, Arrays], tuple[Arrays, Any]]  # to the outputs and the moving statistics

BATCH_AXIS_NAME = "batch"
_CLASSES = {
    "layer": "LayerNorm",
    "rms": "RMSNorm",
    "batch": "BatchNorm",
    "group": "GroupNorm",
    "instance": "InstanceNorm",
}


def module(contender: str, norm: str, **options: Any) -> nn.Module:
    if norm == "group":
        options.setdefault("num_groups", GROUPS)
    if contender.startswith("flax"):
        return getattr(nn, _CLASSES[norm])(use_fast_variance=contender == "flax", **options)
    layer_class = getattr(normjax.linen, _CLASSES[norm])
    return layer_class(implementation=_implementation(contender), **options)


def layer(row: Row, contender: str) -> Layer:
    return functools.partial(_flax if contender.startswith("flax") else _normjax, row, contender)


def step(function: Layer, which: str) -> Callable[[Inputs], Any]:
    """One pass: the outputs, the moving statistics and, in training, the operands' gradients."""

    def run(inputs: Inputs) -> Any:
        def apply(operands: Arrays) -> tuple[Arrays, Any]:
            return function(operands, inputs["constants"])

        if which == FORWARD:
            return apply(inputs["operands"])
        outputs, pull_back, moving = jax.vjp(apply, inputs["operands"], has_aux=True)
        # In a model the cotangents depend on the outputs, so the two passes cannot be fused.
        # A barrier on what the forward pass saves would be unfair to Flax: a model has none.
        outputs, cotangents = lax.optimization_barrier((outputs, inputs["cotangents"]))
        return outputs, moving, pull_back(cotangents)[0]

    return run


def placed(row: Row, values: Inputs) -> Inputs:
    """Channels-last values in the row's order of axes and dtypes."""

    def array(value: Any, kind: ArrayType) -> jax.Array:
        if row.channels_first and value.ndim > 2:
            value = value.transpose(0, -1, *range(1, value.ndim - 1))
        return jnp.asarray(value, kind.dtype)

    return jax.tree.map(array, values, row.inputs)


def input_types(row: Row) -> Inputs:
    types = row.map_inputs(lambda _, array: jax.ShapeDtypeStruct(*array))
    return jax.eval_shape(functools.partial(placed, row), types)


def _normjax(row: Row, contender: str, operands: Arrays, constants: Arrays) -> tuple[Arrays, Any]:
    x, implementation = operands["x"], _implementation(contender)
    if row.norm.startswith("response"):
        response = normjax.linen.LocalResponseNorm(
            axis=_window_axes(row), implementation=implementation
        )
        return {"y": response.apply({}, x)}, {}

    arrays = _picked(operands | constants, "mask", "gate", "shortcut")
    if row.modulated:
        arrays["modulation"] = (operands["modulation_scale"], operands["modulation_shift"])
    every_flag = {
        "activation": row.activation,
        "gate_first": row.gate == "before",
        "round_before_scale": row.rounds,
        "zero_centered": row.zero_centered,
    }
    flags: dict[str, Any] = {name: value for name, value in every_flag.items() if value}

    if row.affine == "sample" or (row.norm == "group" and row.channels_first):
        if row.norm == "group":
            flags |= {"num_groups": GROUPS, "channel_axis": _channel_axis(row)}
        options = _picked(operands, "scale", "bias") | arrays | flags
        function = getattr(normjax, f"{row.norm}_norm")
        return {"y": function(x, epsilon=EPSILON, implementation=implementation, **options)}, {}
    norm = _bound(row, contender, operands, constants, row.affine is not None, **flags)
    if row.adds:
        (y, total), moving = norm(x, constants["residual"], method="add_norm", **arrays)
        return {"y": y, "total": total}, moving
    y, moving = norm(x, **arrays)
    return {"y": y}, moving


def _flax(row: Row, contender: str, operands: Arrays, constants: Arrays) -> tuple[Arrays, Any]:
    """Flax's layer, and around it what its users write."""
    x, mask, outputs = operands["x"], constants.get("mask"), {}
    if row.norm.startswith("response"):
        return {"y": _plain_response(x, _window_axes(row))}, {}
    if row.adds:
        x = outputs["total"] = x + constants["residual"]
    if row.gate == "before":
        x = x * jax.nn.silu(operands["gate"])
    if row.zero_centered:
        operands = operands | {"scale": 1 + operands["scale"]}

    scales_itself = row.affine == "channel" and not row.rounds
    norm = _bound(row, contender, operands, constants, scales_itself)
    if row.norm == "group":  # takes channels last only, and a mask with a value for each
        axis = _channel_axis(row)
        if mask is not None:
            mask = jnp.moveaxis(jnp.broadcast_to(mask, x.shape), axis, -1)
        y, moving = norm(jnp.moveaxis(x, axis, -1), mask=mask)
        y = jnp.moveaxis(y, -1, axis)
    else:
        y, moving = norm(x, mask=mask)
    if row.affine and not scales_itself:
        scaled = y * operands["scale"]
        y = (scaled + operands["bias"] if "bias" in operands else scaled).astype(y.dtype)

    if row.modulated:
        y = y * (1 + operands["modulation_scale"]) + operands["modulation_shift"]
    if row.shortcut:
        y = y + operands["shortcut"]
    if row.activation:
        y = getattr(jax.nn, row.activation)(y)
    if row.gate == "after":
        y = y * jax.nn.silu(operands["gate"])
    return outputs | {"y": y}, moving


def _bound(
    row: Row, contender: str, operands: Arrays, constants: Arrays, scales: bool, **options: Any
) -> Callable[..., Any]:
    """The row's Linen layer with its variables. A call returns the moving statistics too."""
    options |= {"epsilon": EPSILON, "dtype": row.output_dtype or row.dtype, "use_scale": scales}
    if row.norm != "rms":
        options["use_bias"] = scales
    if row.norm == "batch":
        options |= {"axis": _channel_axis(row), "use_running_average": row.frozen}
    if row.norm == "instance":
        options["feature_axes"] = _channel_axis(row)
    if row.split_by == "shard_map":
        options["axis_name"] = BATCH_AXIS_NAME
    variables = {
        "params": _picked(operands, "scale", "bias") if scales else {},
        "batch_stats": _picked(constants, "mean", "var"),
    }
    updated = ["batch_stats"] if row.norm == "batch" and not row.frozen else []
    apply = module(contender, row.norm, **options).apply
    return functools.partial(apply, variables, mutable=updated)


def _plain_response(x: jax.Array, axes: tuple[int, ...]) -> jax.Array:
    wide = x.astype(jnp.float32)
    window = [5 if axis in axes else 1 for axis in range(x.ndim)]
    squares = lax.reduce_window(wide * wide, 0.0, lax.add, window, [1] * x.ndim, "SAME")
    return (wide * (1 + 1e-4 / 5 ** len(axes) * squares) ** -0.75).astype(x.dtype)


def _window_axes(row: Row) -> tuple[int, ...]:
    if row.norm == "response-across":
        return (1,) if row.channels_first else (3,)
    return (2, 3) if row.channels_first else (1, 2)


def _channel_axis(row: Row) -> int:
    return 1 if row.channels_first else -1


def _implementation(contender: str) -> Any:
    return None if contender == "normjax" else contender


def _picked(arrays: Arrays, *names: str) -> Arrays:
    return {name: arrays[name] for name in names if name in arrays}
