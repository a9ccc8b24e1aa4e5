"""What `check_arrays` was asked to check, held against the reference's names and shapes."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax
import numpy as np

from normjax.verify._inputs import pytorch
from normjax.verify._inputs.arguments import Arguments, as_real
from normjax.verify._inputs.leaves import Function, Value, flatten, is_float, match_gradients
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.traces import is_inexact


@dataclasses.dataclass(frozen=True)
class Dump:
    """A kernel's arrays, real and in the dtypes that it had them in. None leaves one out."""

    reference: Runner  # whose examples are the kernel's inputs
    names: Sequence[str]  # of those leaves
    gradients: Mapping[str, np.ndarray]
    outputs: Sequence[np.ndarray | None]
    cotangents: Sequence[np.ndarray | None]
    notes: Sequence[str]

    @property
    def dtypes(self) -> list[np.dtype]:
        """The leaves' dtypes, and then those of the other arrays."""
        arrays = [
            *self.reference.examples,
            *self.gradients.values(),
            *self.outputs,
            *self.cotangents,
        ]
        return [x.dtype for x in arrays if x is not None and is_inexact(x.dtype)]


def make_dump(
    reference: Function, args: Sequence[Value], output: Value, cotangent: Value, gradients: Value
) -> Dump:
    arguments = Arguments(reference, args)
    shapes = {
        leaf.name: tuple(leaf.value.shape) for leaf in arguments.leaves if is_float(leaf.value)
    }
    claimed = _gradients_by_name(arguments, shapes, gradients)
    arguments.chosen = _choose(arguments, claimed)
    if not claimed and output is None:
        raise ValueError("There is nothing to check: pass gradients, an output, or both.")

    function = arguments.flat_in_any_framework(arguments.bind(reference, shares_state=True))
    runner = Runner(function, [as_real(x) for x in arguments.arrays()])
    outputs = _like_outputs("output", output, runner.packing.shapes)
    cotangents = _like_outputs("cotangent", cotangent, runner.packing.shapes)
    if claimed and all(each is None for each in cotangents):
        raise ValueError("gradients need the cotangent that they were computed for, got None.")

    notes = []
    left_out = [name for name in shapes if name not in claimed]
    if left_out:
        notes.append(f"Not checked, for want of a gradient: {', '.join(left_out)}.")
    if output is None:
        notes.append("No output was given, so the values were not checked.")
    names = [leaf.name for leaf in arguments.chosen_leaves]
    real = {
        name: np.asarray(as_real(gradient)) for name, gradient in claimed.items() if gradient.size
    }
    return Dump(runner, names, real, outputs, cotangents, notes)


def _gradients_by_name(
    arguments: Arguments, shapes: Mapping[str, tuple[int, ...]], gradients: Value
) -> dict[str, np.ndarray]:
    if gradients is None:
        return {}
    # A dict goes by the arguments' names, unless it is the gradient of a single dict argument.
    names = {*arguments.names, *shapes}
    if isinstance(gradients, Mapping) and (set(gradients) <= names or len(arguments.names) > 1):
        leaves, _ = flatten(list(gradients.values()), list(map(str, gradients)))
        given = {leaf.name: leaf.value for leaf in leaves}
    else:
        given = match_gradients(gradients, arguments.leaves, arguments.names, "gradients must be")

    claimed = {name: _on_host(value) for name, value in given.items()}
    for name, gradient in claimed.items():
        if shapes.get(name) != gradient.shape or not is_inexact(gradient.dtype):
            needed = ", ".join(f"{name} {shape}" for name, shape in shapes.items()) or "none"
            raise ValueError(
                "gradients must hold floating-point arrays in the names and shapes of the "
                f"arguments, which are {needed}, but got {name} {gradient.shape} in "
                f"{gradient.dtype}."
            )
    return claimed


def _choose(arguments: Arguments, claimed: Mapping[str, np.ndarray]) -> list[int]:
    """A leaf that is held fixed would stay narrow in the float64 run, so all but masks vary."""
    floats = [index for index, leaf in enumerate(arguments.leaves) if is_float(leaf.value)]
    if not floats:
        raise ValueError(
            "There is nothing to check: no argument is a floating-point array. Pass the kernel's "
            "inputs after the reference."
        )
    chosen = []
    for index in floats:
        name, x = arguments.leaves[index].name, _on_host(arguments.leaves[index].value)
        if x.size and (name in claimed or not np.isin(x, (0, 1)).all()):
            chosen.append(index)
    return chosen or floats[:1]


def _like_outputs(
    role: str, given: Value, shapes: Sequence[tuple[int, ...]]
) -> list[np.ndarray | None]:
    """An array or None for each of the reference's floating-point outputs."""
    if given is None:
        return [None] * len(shapes)
    if isinstance(given, list) and len(shapes) == 1 and np.shape(given) == shapes[0]:
        leaves = [given]  # one array, written as a list
    else:
        leaves = jax.tree.leaves(given, is_leaf=lambda each: each is None)
    arrays: list[np.ndarray | None]
    arrays = [None if x is None else np.asarray(as_real(_on_host(x))) for x in leaves]
    if len(arrays) > len(shapes):  # as with indices, which have no derivative
        arrays = [x for x in arrays if x is not None and is_inexact(x.dtype)]

    got = [None if x is None else x.shape for x in arrays]
    fitting = [own in (shape, None) for own, shape in zip(got, shapes, strict=False)]
    if len(got) != len(shapes) or not all(fitting):
        raise ValueError(
            f"{role} must have the shapes of the reference's floating-point outputs, "
            f"{shapes}, but got {got}."
        )
    return arrays


def _on_host(value: Value) -> np.ndarray:
    return np.asarray(pytorch.to_array(value))
