"""Decides whether a root is a norm's, and if it is not, says why."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from normjax._problem.problems import Norm
from normjax._sites import alignment, roots
from normjax._sites.algebra import ARITHMETIC, SUMS, Meaning, Reading, Variance, X, is_outside
from normjax._sites.graph import Node, Value, reading_nodes
from normjax._sites.polynomials import Base, Opaque, Polynomial, number, symbol
from normjax._sites.sites import Given, Placed, Site, in_order

_FARTHEST = 32  # operations between a root and its norm's result
NO_STATISTIC = (
    "the root is not of a mean of squares taken here, as in an optimizer's update or a batch norm "
    "in inference"
)
_NO_VARIANCE = "the root is not of a variance plus an epsilon, as in some optimizers' updates"
_STOPPED = "a stop_gradient on a statistic gives it other derivatives than a norm's"
_OBSTACLES = {
    **dict.fromkeys(("max", "min", "clamp"), "a statistic is clipped, or epsilon is a floor"),
    "custom_jvp_call": "a statistic passes through a custom_jvp",
    "custom_vjp_call": "a statistic passes through a custom_vjp",
}


class NearMiss(Exception):
    """It only resembles a norm. Of several readings, the one that got furthest gives the reason."""

    def __init__(self, reason: str, progress: int = 0) -> None:
        self.reason, self.progress = reason, progress


def recognize(root: Node) -> list[Site]:
    """A site for each result of the root's norm. Raises `NearMiss` if there is none."""
    misses = [NearMiss(NO_STATISTIC, -1)]
    for squared in roots.squared(root):
        for x in roots.choices_of_x(squared):
            try:
                return _with_x(root, x)
            except NearMiss as miss:
                if miss.reason == _STOPPED:
                    raise
                misses.append(miss)
    raise max(misses, key=lambda miss: miss.progress)


def check_shape(x: Value) -> None:
    if not x.is_static or x.size == 0:
        raise NearMiss("x is empty" if x.is_static else "x's shape is symbolic")


def _with_x(root: Node, x: Value) -> list[Site]:
    shape = x.shape
    splits: list[int] = []
    check_shape(x)
    while True:
        reading = Reading(x, shape)
        try:
            return _sites(root, reading, splits[0] if len(splits) == 1 else None)
        except alignment.Split as split:
            axis, inner = split.axis, split.inner
            shape = (*shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :])
            splits.append(axis)
        except Opaque:
            raise _blocked(reading, _NO_VARIANCE, 0) from None


def _sites(root: Node, reading: Reading, split: int | None) -> list[Site]:
    meaning = reading.meaning(root.outputs[0])
    bases = [s for s in meaning.polynomial.symbols if isinstance(s, Base)] if meaning else []
    if len(bases) != 1 or (variance := reading.variance(bases[0].polynomial)) is None:
        raise Opaque
    epsilon = variance.rest * (1 / variance.factor)
    if any(each.size != 1 for each in epsilon.symbols):
        raise _blocked(reading, "what is added to the variance is not one number", 1)
    if (epsilon.constant or 0) < 0:
        raise NearMiss("epsilon is negative", 1)
    common = {
        "x": in_order(reading.x, reading.shape),
        "epsilon": epsilon.renamed({each: Placed(each, ()) for each in epsilon.symbols}),
    }
    if variance.masked and reading.mask is not None:
        common["mask"] = symbol(Placed(*reading.mask))
    problem = _problem(root, reading, variance, split)

    sites = []
    values = [root.outputs[0]]
    for value in values:
        if not (meaning := reading.meaning(value)):
            continue
        if (affine := _affine(value, meaning, reading, variance, bases[0])) is not None:
            gives = {value: Given("y", alignment.of_x(meaning.view))}
            sites.append(Site(root, reading.shape, problem, common | affine, value, gives))
        elif len(values) < _FARTHEST:
            later = (each for node in reading_nodes(value) for each in node.outputs)
            values += [each for each in later if each not in values]
    if not sites:
        raise _without_result(root, reading, variance)
    sites[0].statistics = _statistics(reading, variance)
    return sites


def _problem(root: Node, reading: Reading, variance: Variance, split: int | None) -> Norm:
    devices = sorted(variance.over.devices, key=repr)
    groups = [groups for _, groups in devices if groups is not None]
    if groups and len(devices) > 1:
        raise NearMiss("statistics are pooled over several kinds of groups of devices", 1)
    axes = set(variance.over.axes)
    # Axes of size 1 make no difference, except to the reader of a report.
    for value, meaning in reading.meanings.items():
        is_sum = meaning and value.operation == "reduce_sum"
        if is_sum and value.node and value.operands[0].shape == reading.shape:
            axes |= {int(a) for a in value.node.params["axes"] if reading.shape[a] == 1}
    if split is not None and (split in axes) == (split + 1 in axes):
        split = None
    return Norm(
        tuple(sorted(axes)),
        np.dtype(root.outputs[0].dtype),
        center=variance.center,
        axis_names=tuple(name for names, _ in devices for name in names),
        axis_index_groups=groups[0] if groups else None,
        channel_axis=split,
    )


def _affine(
    value: Value, meaning: Meaning, reading: Reading, variance: Variance, base: Base
) -> dict[str, Polynomial] | None:
    """The scale and bias, if the value is `whitened * scale + bias`."""
    scale = meaning.polynomial.cofactor(frozenset([(X, 1), (base, -0.5)]))
    if value.size != reading.x.size or not scale.terms or not is_outside(scale):
        return None
    bias = meaning.polynomial - (symbol(X) - variance.mean) * symbol(base, -0.5) * scale
    if not is_outside(bias):
        return None
    if not math.isclose(variance.factor, 1, rel_tol=1e-12):
        # As in `x * sqrt(n) * rsqrt(sum(x * x))`, a constant has to make up for the factor.
        (monomial, constant), *others = scale.terms.items()
        tolerance = 2 * float(jnp.finfo(value.dtype).eps)
        makes_up = math.isclose(constant, math.sqrt(variance.factor), rel_tol=tolerance)
        if others or constant == 1 or not makes_up:
            return None
        scale = Polynomial([(monomial, 1.0)])
    arrays = scale.symbols | bias.symbols
    placed = {each: Placed(each, alignment.along_x(meaning.view, each)) for each in arrays}
    parts = {"scale": (scale, number(1)), "bias": (bias, number(0))}
    return {name: part.renamed(placed) for name, (part, none) in parts.items() if part != none}


def _statistics(reading: Reading, variance: Variance) -> dict[Value, Given]:
    """The values that are computed as the mean or the variance, or as a multiple of one."""
    found = {}
    for value, meaning in reading.meanings.items():
        if meaning is None or value.operation not in (*ARITHMETIC, *SUMS, "slice", "unstack"):
            continue
        for name, statistic in (("mean", variance.mean), ("var", variance.var)):
            if factor := meaning.polynomial.multiple_of(statistic):
                view = {
                    d: s
                    for d, s in alignment.of_x(meaning.view).items()
                    if d.axis not in variance.over.axes
                }
                found[value] = Given(name, view, factor)
    return found


def _without_result(root: Node, reading: Reading, variance: Variance) -> NearMiss:
    inside = {Base(m.polynomial) for m in reading.meanings.values() if m}
    for base in inside:
        terms: Any = base.polynomial.terms
        powers = [power for m in terms for name, power in m if isinstance(name, Base)]
        if powers == [0.5] and len(terms) == 2:
            return NearMiss("epsilon is added outside the root", 3)
    count = math.prod(reading.shape[axis] for axis in variance.over.axes)
    if not math.isclose(variance.factor, 1, rel_tol=1e-12):
        divisor = count / variance.factor
        return NearMiss(f"the sum of {count} squares is divided by {divisor:.6g}, not by n", 2)
    what = "x less its mean" if variance.center else "x"
    return _blocked(reading, f"the root is of x's statistics, but it does not divide {what}", 2)


def _blocked(reading: Reading, otherwise: str, progress: int) -> NearMiss:
    """The miss, with a better reason if an operation that has one was in the way."""
    names = [node.name for node in reading.obstacles]
    if "stop_gradient" in (*names, reading.x.operation):
        return NearMiss(_STOPPED)
    sums = [value for value in reading.meanings if value.operation == "reduce_sum"]
    if sums and all(each.size == reading.x.size for each in sums):
        return NearMiss("each set holds one value", progress)
    reason = next((_OBSTACLES[name] for name in names if name in _OBSTACLES), None)
    return NearMiss(reason or otherwise, progress + (reason is not None))
