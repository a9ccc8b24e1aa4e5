"""Decides from a model's data flow which batch norms fold into which layers, and folds them."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normjax._ops.fold import fold_batch_norm
from normjax._tools.folding.flow import Call, Flow, Marked, Stored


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


class Layer(NamedTuple):
    """A linear layer or a batch norm."""

    module: Any  # has the attributes of Flax's layer
    is_norm: bool
    arrays: dict[str, Any]  # by the names of Flax's variables
    numbers: list[int]  # their places among the variables that `Flow` watches
    peculiarity: str | None  # why its arithmetic may not be the standard one


class Merger(NamedTuple):
    """One batch norm's worth of changes to the model."""

    layer: str
    kernel: jax.Array
    bias: jax.Array
    at_zero: jax.Array  # the batch norm's output for an input of 0
    masked: bool  # whether a call passes a mask


class _Unfoldable(Exception):
    """Carries the reason why a batch norm stays."""


def plan(
    describe: Callable[[], dict[str, Layer]], probe: Callable[[dict[str, Merger]], Flow]
) -> tuple[dict[str, Merger], FoldReport]:
    """The mergers by batch norm. `probe(mergers)` traces the model with those changes made."""
    try:
        flow = probe({})
    except Exception as error:
        error.add_note("Folding traces the model on the example arguments, as `jax.jit` would.")
        raise
    layers, mergers, kept = describe(), {}, {}
    for norm in (path for path, layer in layers.items() if layer.is_norm):
        calls = [call for call in flow.calls if call.mark.layer == norm]
        try:
            layer = _layer_before(norm, calls, layers, flow)
            axes = _paired_axes(norm, layer, calls, layers, flow)
            arrays = _fold_arrays(layers[layer], layers[norm], *axes)
            masked = any(call.facts["masked"] for call in calls)
            mergers[norm] = Merger(layer, *arrays, masked=masked)  # type: ignore[misc]
        except _Unfoldable as reason:
            kept[norm] = str(reason)

    def objection(chosen: dict[str, Merger]) -> str | None:
        # Python code may look at a layer's type or attributes, which no data flow shows.
        try:
            same = probe(chosen).operations == flow.operations
        except Exception as error:
            return f"the model's code fails once it is replaced: {error!r}"
        return None if same else "the model's code runs differently once it is replaced"

    if mergers and objection(mergers):
        candidates, mergers = mergers, {}
        for norm, merger in candidates.items():
            if why := objection(mergers | {norm: merger}):
                kept[norm] = why
            else:
                mergers[norm] = merger
    return mergers, FoldReport({norm: merger.layer for norm, merger in mergers.items()}, kept)


def warn_if_idle(report: FoldReport) -> None:
    if not report.folded:
        cause = f"\n{report}" if report.kept else " The model has none."
        warnings.warn(f"fold_batch_norm folded no batch norm.{cause}", stacklevel=3)


def own_copy(leaf: Any) -> Any:
    """A fresh buffer, or donating the original's to a training step would delete it too."""
    if isinstance(leaf, jax.Array):
        return jax.device_put(leaf, may_alias=False)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _layer_before(norm: str, calls: list[Call], layers: dict[str, Layer], flow: Flow) -> str:
    """The path of the layer that can absorb a batch norm."""
    if reason := layers[norm].peculiarity:
        raise _Unfoldable(f"it {reason}")
    if not calls:
        raise _Unfoldable("the example never calls it")
    if refusal := next(filter(None, (call.facts["refusal"] for call in calls)), None):
        raise _Unfoldable(f"it is called with {refusal}")
    layer, *more = sorted({_linear_output(call, layers).layer for call in calls})
    if more:
        raise _Unfoldable(f"it is shared by several layers: `{'`, `'.join([layer, *more])}`")
    if reason := layers[layer].peculiarity:
        raise _Unfoldable(f"`{layer}` {reason}")

    readers = [c.mark.layer for c in flow.calls if getattr(c.value, "layer", None) == layer]
    others = [f"`{reader}`" for reader in readers if reader != norm]
    if consumer := others[0] if others else flow.consumers.get(layer):
        raise _Unfoldable(f"the output of `{layer}` also goes to {consumer}")
    _check_variables(layer, layers[layer].numbers, flow, f"the weights of `{layer}`")
    _check_variables(norm, layers[norm].numbers, flow, "its variables")
    return layer


def _paired_axes(
    norm: str, layer: str, calls: list[Call], layers: dict[str, Layer], flow: Flow
) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """How many leading axes are stacks, the kernel's feature axes, and those that the norm has."""
    uses = {call.facts["kernel_axes"] for call in flow.calls if call.mark.layer == layer}
    found = set()
    for call in calls:
        ours, theirs = call.mark, _linear_output(call, layers)
        if ours.scans is None or theirs.scans is None:
            raise _Unfoldable(f"it or `{layer}` is stacked along other than its leading axes")
        if not ours.axes or not set(ours.axes) <= set(theirs.axes):
            axis = layers[norm].module.axis
            raise _Unfoldable(f"its axis, {axis}, is not the feature axis of `{layer}`")
        if (ours.stacks, ours.scans) != (theirs.stacks, theirs.scans):
            raise _Unfoldable(f"it and `{layer}` are not stacked alike by `scan` or `vmap`")
        found.add((len(ours.stacks + ours.scans), tuple(map(theirs.axes.index, ours.axes))))
    if len(uses) > 1 or len(found) > 1:
        raise _Unfoldable(f"it meets other axes of `{layer}` from call to call")
    (depth, places), kernel_axes = found.pop(), uses.pop()
    return depth, kernel_axes, tuple(kernel_axes[place] for place in places)


def _linear_output(call: Call, layers: dict[str, Layer]) -> Marked:
    source = call.value
    if isinstance(source, Marked):
        if not layers[source.layer].is_norm:
            return source
        source = f"`{source.layer}`"
    origin = source if isinstance(source, str) else "a variable"
    raise _Unfoldable(f"it follows {origin}, not a Linear, Conv or ConvTranspose")


def _check_variables(layer: str, own: list[int], flow: Flow, subject: str) -> None:
    """The layer must read its own variables as they are stored, and nothing else may."""
    for call in flow.calls:
        read = [s.variable if isinstance(s, Stored) else None for s in call.variables]
        if call.mark.layer != layer and set(read) & set(own):
            raise _Unfoldable(f"{subject} are shared with `{call.mark.layer}`")
        if call.mark.layer == layer and read != own:
            raise _Unfoldable(f"{subject} are transformed or replaced before the call")
    if flow.touched & set(own):
        raise _Unfoldable(f"{subject} are also read or changed elsewhere")


def _fold_arrays(
    layer: Layer, norm: Layer, depth: int, features: tuple[int, ...], channels: tuple[int, ...]
) -> tuple[Any, Any, Any]:
    kernel, mean = layer.arrays["kernel"], norm.arrays["mean"]
    ours, theirs = math.prod(mean.shape[depth:]), math.prod(kernel.shape[a] for a in channels)
    if ours != theirs:
        raise _Unfoldable(f"it has {ours} features and its layer {theirs}")
    stacks = tuple(range(depth))
    axes = (stacks + features, stacks + channels)
    merge = functools.partial(_merged, axes=axes, epsilon=norm.module.epsilon)
    given = [*layer.arrays.values(), *norm.arrays.values()]
    if any(isinstance(array, jax.core.Tracer) for array in given):
        raise TypeError(
            "Folding reads the weights' values, but they are being traced. Fold outside `jit`. "
            "For shapes alone, call `eval_shape` first and fold its result."
        )
    abstract = any(isinstance(array, jax.ShapeDtypeStruct) for array in given)
    evaluate = functools.partial(jax.eval_shape, merge) if abstract else merge
    new_kernel, bias, at_zero = evaluate(layer.arrays, norm.arrays)
    if new_kernel.dtype != kernel.dtype:
        raise _Unfoldable(f"its variables are complex and the kernel is {kernel.dtype}")
    if abstract:
        if not all(isinstance(array, jax.ShapeDtypeStruct) for array in given):
            raise _Unfoldable("only some of its and its layer's variables have values")
        return kernel, layer.arrays.get("bias", bias), at_zero  # which keep their shardings
    if not all(np.isfinite(jax.device_get(array)).all() for array in (new_kernel, bias)):
        raise _Unfoldable(f"the folded weights would not be finite in {kernel.dtype}")
    return new_kernel, bias, at_zero


@functools.partial(jax.jit, static_argnames="axes")
def _merged(layer: Any, norm: Any, axes: Any, epsilon: float) -> tuple[Any, Any, Any]:
    (features, channels), kernel, bias = axes, layer["kernel"], layer.get("bias")
    shape = [kernel.shape[axis] for axis in features]
    spread = [kernel.shape[axis] if axis in channels else 1 for axis in features]

    def merge(kernel: Any, bias: Any, norm: Any, axes: tuple[int, ...]) -> Any:
        theirs = (norm.get("scale"), norm.get("bias"), (norm["mean"], norm["var"]))
        return fold_batch_norm(kernel, bias, *theirs, channel_axis=axes, epsilon=epsilon)

    wide = {name: jnp.broadcast_to(each.reshape(spread), shape) for name, each in norm.items()}
    kernel, new_bias = merge(kernel, None if bias is None else bias.reshape(shape), wide, features)
    # In the dtype of scale and bias, on which that of the batch norm's result depends.
    affine = [norm[name] for name in ("scale", "bias") if name in norm]
    unit = jnp.ones_like(norm["mean"], jnp.result_type(*affine or [norm["mean"]]))
    at_zero = merge(unit, None, norm, tuple(range(unit.ndim)))[1]
    return kernel, new_bias.reshape(shape if bias is None else bias.shape), at_zero
