"""Decides from a model's data flow which batch norms fold into which layers, and folds them."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._jax.shapes import is_abstract
from normjax._ops.fold import fold_batch_norm
from normjax._tools.folding.flow import Flow, LayerCall, Marked, Stored
from normjax._tools.view.model import Module, Value


@dataclasses.dataclass(frozen=True)
class FoldReport:
    """What `fold_batch_norm` does with each batch norm, by its dotted path in the model.

    Attributes:
        folded: For each folded batch norm, the path of the layer that absorbs it.
        kept: For each batch norm that stays, the reason.

    Example:
        >>> from normjax.nnx import FoldReport
        >>> print(FoldReport(folded={"norm": "conv"}, kept={}))
        1 of 1 batch norms folded
          norm: folded into `conv`
    """

    folded: dict[str, str]
    kept: dict[str, str]

    def __str__(self) -> str:
        lines = [f"{len(self.folded)} of {len(self.folded) + len(self.kept)} batch norms folded"]
        lines += [f"  {norm}: folded into `{layer}`" for norm, layer in self.folded.items()]
        lines += [f"  {norm}: kept, because {reason}" for norm, reason in self.kept.items()]
        return "\n".join(lines)


class Candidate(NamedTuple):
    """A layer that may take part in a fold: a batch norm, or one that could absorb it."""

    module: Module
    is_norm: bool
    arrays: dict[str, Value]  # by the names of Flax's variables
    numbers: list[int]  # their places among the variables that `Flow` watches
    peculiarity: str | None  # why its arithmetic may not be the standard one


class Merger(NamedTuple):
    """One batch norm's worth of changes to the model."""

    layer: str
    kernel: jax.Array
    bias: jax.Array
    at_zero: jax.Array  # the batch norm's output for an input of 0
    masked: bool  # whether a call passes a mask


class _Axes(NamedTuple):
    """How a batch norm's variables line up with the kernel before it."""

    stacks: tuple[int, ...]  # the leading axes of both, if they are stacks of layers
    features: tuple[int, ...]  # the kernel's axes that reach its output
    channels: tuple[int, ...]  # those among them that the batch norm has


class _Unfoldable(Exception):
    """Carries the reason why a batch norm stays."""


Candidates = dict[str, Candidate]
Mergers = dict[str, Merger]  # by the batch norm's path


def plan(
    describe: Callable[[], Candidates], probe: Callable[[Mergers], Flow]
) -> tuple[Mergers, FoldReport]:
    """Decides what to fold. `probe(mergers)` traces the model with those changes made."""
    try:
        flow = probe({})
    except Exception as error:
        error.add_note("Folding traces the model on the example arguments, as `jax.jit` would.")
        raise
    layers, mergers, kept = describe(), {}, {}
    for path, layer in layers.items():
        if layer.is_norm:
            try:
                mergers[path] = _merger(path, layers, flow)
            except _Unfoldable as reason:
                kept[path] = str(reason)

    def objection(chosen: Mergers) -> str | None:
        # Python code may look at a layer's type or attributes, which no data flow shows.
        try:
            same = probe(chosen).operations == flow.operations
        except Exception as error:
            return f"the model's code fails once it is replaced: {error!r}"
        return None if same else "the model's code runs differently once it is replaced"

    # Usually one more trace clears them all. If not, they are tried one at a time.
    if mergers and objection(mergers):
        untried, mergers = mergers, {}
        for path, merger in untried.items():
            why = objection(mergers | {path: merger})
            if why:
                kept[path] = why
            else:
                mergers[path] = merger
    return mergers, FoldReport({path: merger.layer for path, merger in mergers.items()}, kept)


def warn_if_idle(report: FoldReport) -> None:
    if not report.folded:
        cause = f"\n{report}" if report.kept else " The model has none."
        warnings.warn(f"fold_batch_norm folded no batch norm.{cause}", stacklevel=3)


def own_copy(leaf: Value) -> Value:
    """A fresh buffer, or donating the original's to a training step would delete it too."""
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, may_alias=False)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _merger(norm: str, layers: Candidates, flow: Flow) -> Merger:
    layer = _layer_before(norm, layers, flow)
    axes = _paired_axes(norm, layer, layers, flow)
    kernel, bias, at_zero = _fold_arrays(layers[layer], layers[norm], axes)
    masked = any(call.facts["masked"] for call in flow.calls_of(norm))
    return Merger(layer, kernel, bias, at_zero, masked)


def _layer_before(norm: str, layers: Candidates, flow: Flow) -> str:
    """The path of the layer that can absorb a batch norm."""
    calls = flow.calls_of(norm)
    if layers[norm].peculiarity:
        raise _Unfoldable(f"it {layers[norm].peculiarity}")
    if not calls:
        raise _Unfoldable("the example never calls it")
    for call in calls:
        if call.facts["refusal"]:
            raise _Unfoldable(f"it is called with {call.facts['refusal']}")

    feeding = sorted({_linear_output(call, layers).layer for call in calls})
    if len(feeding) > 1:
        raise _Unfoldable(f"it is shared by several layers: `{'`, `'.join(feeding)}`")
    layer = feeding[0]
    if layers[layer].peculiarity:
        raise _Unfoldable(f"`{layer}` {layers[layer].peculiarity}")

    for call in flow.calls:
        reads_output = isinstance(call.value, Marked) and call.value.layer == layer
        if reads_output and call.mark.layer != norm:
            raise _Unfoldable(f"the output of `{layer}` also goes to `{call.mark.layer}`")
    if layer in flow.consumers:
        raise _Unfoldable(f"the output of `{layer}` also goes to {flow.consumers[layer]}")
    _check_variables(layer, layers[layer].numbers, flow, f"the weights of `{layer}`")
    _check_variables(norm, layers[norm].numbers, flow, "its variables")
    return layer


def _paired_axes(norm: str, layer: str, layers: Candidates, flow: Flow) -> _Axes:
    """The axes, which must be the same in every call of the two."""
    found = set()
    for call in flow.calls_of(norm):
        ours, theirs = call.mark, _linear_output(call, layers)
        if ours.scans is None or theirs.scans is None:
            raise _Unfoldable(f"it or `{layer}` is stacked along other than its leading axes")
        if not ours.axes or not set(ours.axes) <= set(theirs.axes):
            axis = layers[norm].module.axis
            raise _Unfoldable(f"its axis, {axis}, is not the feature axis of `{layer}`")
        if (ours.stacks, ours.scans) != (theirs.stacks, theirs.scans):
            raise _Unfoldable(f"it and `{layer}` are not stacked alike by `scan` or `vmap`")
        depth = len(ours.stacks) + len(ours.scans)
        places = tuple(theirs.axes.index(axis) for axis in ours.axes)
        found.add((depth, places))

    uses = {call.facts["kernel_axes"] for call in flow.calls_of(layer)}
    if len(uses) > 1 or len(found) > 1:
        raise _Unfoldable(f"it meets other axes of `{layer}` from call to call")
    (depth, places), features = found.pop(), uses.pop()
    return _Axes(tuple(range(depth)), features, tuple(features[place] for place in places))


def _linear_output(call: LayerCall, layers: Candidates) -> Marked:
    """The source of a batch norm's input, which must be a layer that could absorb it."""
    source = call.value
    if isinstance(source, Marked) and not layers[source.layer].is_norm:
        return source
    if isinstance(source, Marked):
        origin = f"`{source.layer}`"
    elif isinstance(source, Stored):
        origin = "a variable"
    else:
        origin = source
    raise _Unfoldable(f"it follows {origin}, not a Linear, Conv or ConvTranspose")


def _check_variables(layer: str, own: list[int], flow: Flow, subject: str) -> None:
    """The layer must read its own variables as they are stored, and nothing else may."""
    for call in flow.calls:
        read = [each.variable if isinstance(each, Stored) else None for each in call.variables]
        if call.mark.layer != layer and set(read) & set(own):
            raise _Unfoldable(f"{subject} are shared with `{call.mark.layer}`")
        if call.mark.layer == layer and read != own:
            raise _Unfoldable(f"{subject} are transformed or replaced before the call")
    if flow.touched & set(own):
        raise _Unfoldable(f"{subject} are also read or changed elsewhere")


def _fold_arrays(layer: Candidate, norm: Candidate, axes: _Axes) -> tuple[Value, Value, Value]:
    """The new kernel and bias, and the batch norm's output for an input of 0."""
    kernel = layer.arrays["kernel"]
    ours = math.prod(norm.arrays["mean"].shape[len(axes.stacks) :])
    theirs = math.prod(kernel.shape[axis] for axis in axes.channels)
    if ours != theirs:
        raise _Unfoldable(f"it has {ours} features and its layer {theirs}")
    given = [*layer.arrays.values(), *norm.arrays.values()]
    if any(isinstance(array, jax.core.Tracer) for array in given):
        raise TypeError(
            "Folding reads the weights' values, but they are being traced. Fold outside `jit`. "
            "For shapes alone, call `eval_shape` first and fold its result."
        )

    merge = functools.partial(_merged, axes=axes, epsilon=norm.module.epsilon)
    abstract = [is_abstract(array) for array in given]
    if any(abstract):
        new_kernel, bias, at_zero = jax.eval_shape(merge, layer.arrays, norm.arrays)
    else:
        new_kernel, bias, at_zero = merge(layer.arrays, norm.arrays)

    if new_kernel.dtype != kernel.dtype:
        raise _Unfoldable(f"its variables are complex and the kernel is {kernel.dtype}")
    if all(abstract):
        return kernel, layer.arrays.get("bias", bias), at_zero  # which keep their shardings
    if any(abstract):
        raise _Unfoldable("only some of its and its layer's variables have values")
    if not all(np.isfinite(jax.device_get(array)).all() for array in (new_kernel, bias)):
        raise _Unfoldable(f"the folded weights would not be finite in {kernel.dtype}")
    return new_kernel, bias, at_zero


Arrays = dict[str, jax.Array]


@functools.partial(jax.jit, static_argnames="axes")
def _merged(
    layer: Arrays, norm: Arrays, axes: _Axes, epsilon: float
) -> tuple[jax.Array, jax.Array, jax.Array]:
    def merge(
        kernel: jax.Array, bias: jax.Array | None, norm: Arrays, along: tuple[int, ...]
    ) -> tuple[jax.Array, jax.Array]:
        scale, shift, moving = norm.get("scale"), norm.get("bias"), (norm["mean"], norm["var"])
        return fold_batch_norm(
            kernel, bias, scale, shift, moving, channel_axis=along, epsilon=epsilon
        )

    # A stack is folded as one layer with more features. The norm may lack some of the kernel's.
    kernel, bias = layer["kernel"], layer.get("bias")
    features, channels = axes.stacks + axes.features, axes.stacks + axes.channels
    shape = [kernel.shape[axis] for axis in features]
    spread = [kernel.shape[axis] if axis in channels else 1 for axis in features]
    wide = {name: jnp.broadcast_to(each.reshape(spread), shape) for name, each in norm.items()}
    if bias is None:
        kernel, new_bias = merge(kernel, None, wide, features)
    else:
        kernel, new_bias = merge(kernel, bias.reshape(shape), wide, features)
        new_bias = new_bias.reshape(bias.shape)

    # In the dtype of scale and bias, on which that of the batch norm's result depends.
    affine = [norm[name] for name in ("scale", "bias") if name in norm]
    unit = jnp.ones_like(norm["mean"], jnp.result_type(*(affine or [norm["mean"]])))
    _, at_zero = merge(unit, None, norm, tuple(range(unit.ndim)))
    return kernel, new_bias, at_zero
