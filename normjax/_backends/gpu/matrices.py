"""A problem's arrays as a stack of matrices, (batches, rows, columns), with no data moved."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from normjax._problem.operands import Operands, set_shape
from normjax._problem.problems import Norm

STREAMS = ("shortcut", "gate")  # the fused steps whose operands have x's shape


@dataclasses.dataclass(frozen=True)
class Matrices:
    """x's axes in three runs: batches, rows and columns.

    Scale and bias never vary from row to row. Either each row is one set (layer and RMS norm), or
    each column of a batch lies within one set (channels-last batch, group and instance norm).
    """

    original: tuple[int, ...]  # x's shape
    axes: tuple[int, ...]  # of a set
    first_row_axis: int
    first_column_axis: int
    rows_are_sets: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        batches, rows, columns = (math.prod(run) for run in self._runs(self.original))
        return batches, rows, columns

    @property
    def set_shape(self) -> tuple[int, ...]:
        return set_shape(self.original, self.axes)

    @property
    def set_size(self) -> int:
        return math.prod(self.original[axis] for axis in self.axes)

    def each(self, **arrays: jax.Array | None) -> dict[str, jax.Array | None]:
        """The arrays in three dimensions, each of x's size, or 1 where the array does not vary."""
        return {name: None if a is None else self._reshaped(a) for name, a in arrays.items()}

    def _reshaped(self, array: jax.Array) -> jax.Array:
        runs = [
            whole if math.prod(run) > 1 else run
            for run, whole in zip(self._runs(array.shape), self._runs(self.original), strict=True)
        ]
        array = jnp.broadcast_to(array, sum(runs, ()))
        return array.reshape([math.prod(run) for run in runs])

    def from_columns(self, partials: jax.Array) -> jax.Array:
        """(batches, parts, columns) as parts, then x's axes with 1 for those of the rows."""
        batches, rows, columns = self._runs(self.original)
        return jnp.moveaxis(partials, 1, 0).reshape(-1, *batches, *(1,) * len(rows), *columns)

    def from_rows(self, partials: jax.Array) -> jax.Array:
        """(batches, parts, rows) as parts, then x's axes with 1 for those of the columns."""
        return jnp.moveaxis(partials, 1, 0).reshape(-1, *self.set_shape)

    def _runs(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
        rows, columns = self.first_row_axis, self.first_column_axis
        return shape[:rows], shape[rows:columns], shape[columns:]


def as_matrices(problem: Norm, operands: Operands) -> Matrices | None:
    """The problem's matrices, or None if its channels are not last."""
    shape = operands.x.shape
    parameters = [operands.scale, operands.bias, *operands.small_modulation]
    every = set(range(len(shape)))
    trivial = {axis for axis in every if shape[axis] == 1}  # these may join any run
    reduced = set(problem.axes) - trivial
    varying = {a for a in every for each in parameters if each is not None and each.shape[a] > 1}

    def start_of_run(members: set[int], end: int) -> int:
        while end and end - 1 in members | trivial:
            end -= 1
        return end

    columns = start_of_run(reduced, len(shape))
    if min(reduced, default=columns) >= columns and (not varying or reduced <= varying):
        return Matrices(shape, problem.axes, start_of_run(every - varying, columns), columns, True)

    if varying:
        columns = start_of_run(varying, len(shape))
        if math.prod(shape[columns:]) == 1:
            return None
    else:
        columns = min(reduced)
        while columns in reduced | trivial:
            columns += 1
    return Matrices(shape, problem.axes, start_of_run(reduced - varying, columns), columns, False)


def sum_partials(partials: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Restored partial sums, added over their parts and over each axis where `shape` has 1."""
    axes = [axis + 1 for axis, size in enumerate(shape) if size == 1]
    return partials.sum((0, *axes), keepdims=True)[0]
