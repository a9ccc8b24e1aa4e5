"""Gives back ends a scale and a bias that are wide and have one shape.

A modulation that is smaller than x goes into them, so that every back end fuses it:
`(z * scale + bias) * (1 + a) + b` is `z * (scale * (1 + a)) + (bias * (1 + a) + b)`.
"""

import jax.numpy as jnp

from normjax._backends.xla.split import Arrays, wide_and_alike, wide_vjp
from normjax._backends.xla.sums import sum_to_shape
from normjax._problem import steps
from normjax._problem.operands import Gradients, Operands, Wanted

_AFFINE = ("scale", "bias")
_MODULATION = ("modulation_scale", "modulation_shift")


def merged(operands: Operands) -> Operands:
    parts = _parts(operands)
    return operands.but(dict.fromkeys(parts) | _merge(parts))


def wanted_when_merged(operands: Operands, wanted: Wanted) -> Wanted:
    """The gradients of the merged operands from which `pull_back` can make the wanted ones."""
    parts = _parts(operands)
    if not (operands.small_modulation and wanted & parts.keys()):
        return wanted
    return wanted.difference(parts).union(_merge(parts))


def pull_back(operands: Operands, gradients: Gradients, wanted: Wanted) -> Gradients:
    """From the gradients of the merged operands, those of the operands as they were."""
    parts = _parts(operands)
    if not (operands.small_modulation and wanted & parts.keys()):
        return gradients
    cotangents = {}
    for name, array in _merge(parts).items():
        cotangents[name] = sum_to_shape(gradients[name], array.shape)
    return gradients | wide_vjp(_merge, parts, cotangents)


def _parts(operands: Operands) -> Arrays:
    """The operands that are merged."""
    names = (*_AFFINE, *_MODULATION) if operands.small_modulation else _AFFINE
    return {name: getattr(operands, name) for name in names if getattr(operands, name) is not None}


def _merge(parts: Arrays) -> Arrays:
    affine = wide_and_alike(parts)
    factor, shift = affine.pop("modulation_scale", None), affine.pop("modulation_shift", None)
    if factor is not None:
        affine.setdefault("scale", jnp.ones_like(factor))
        affine = {name: steps.apply(each, modulation_scale=factor) for name, each in affine.items()}
    if shift is not None:
        affine.setdefault("bias", jnp.zeros_like(shift))
        affine["bias"] = steps.apply(affine["bias"], modulation_shift=shift)
    return affine
