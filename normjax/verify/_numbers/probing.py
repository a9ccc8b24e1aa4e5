"""Applies a function's derivative to a few fixed probes."""

from collections.abc import Sequence

import numpy as np

from normjax.verify._numbers import hints
from normjax.verify._numbers.judgement import Hint, Judgement, Worst
from normjax.verify._numbers.measures import (
    Packing,
    Point,
    index_of,
    join,
    make_probes,
    natural_scale,
)
from normjax.verify._numbers.runnable import Mode, Runnable


class Probing:
    """Probes for one mode: cotangents, which give every leaf's gradient, or one leaf's tangents.

    The results form a matrix, with a row for each probe and a range of `columns` for each leaf.
    Any version of the function can be given the same probes, since they are exact in `native`.
    """

    def __init__(
        self,
        mode: Mode,
        leaves: Sequence[int],
        native: Runnable,
        point: Point,
        outputs: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.mode = mode
        self.leaves = leaves
        self.point = point
        self.rng = rng
        self._native = native
        self._outputs = outputs
        self._probe_size = 1.0
        if mode == "reverse":
            probes = make_probes(outputs, rng)
            columns = Packing(x.shape for x in point).columns
        else:
            probes = make_probes(point[leaves[0]].ravel(), rng)
            columns = [slice(0, outputs.size)]
        self.probes = [self._round(probe) for probe in probes]
        self.columns = dict(zip(leaves, columns, strict=True))

    def _round(self, probe: np.ndarray) -> np.ndarray:
        if self.mode == "reverse":
            return self._native.round_output(probe)
        return self._native.round_input(self.leaves[0], probe)

    def shrink_probes(self) -> None:
        self._probe_size /= 256
        self.probes = [self._round(probe / 256) for probe in self.probes]

    def scaled_probes(self, factor: float) -> list[np.ndarray]:
        return [self._round(factor * probe) for probe in self.probes]

    def at_the_point(self, function: Runnable) -> np.ndarray:
        return self.evaluate(function, self.point, self.probes)

    def evaluate(
        self, function: Runnable, point: Point, probes: Sequence[np.ndarray]
    ) -> np.ndarray:
        rows = []
        for probe in probes:
            if self.mode == "reverse":
                gradients, _ = function.pull(point, probe)
                rows.append(join(gradients))
            else:
                tangent = function.push(point, self.leaves[0], probe)
                rows.append(np.where(np.isfinite(self._outputs), tangent, 0))
        return np.stack(rows)

    def natural_scale(self, leaf: int) -> float:
        return self._probe_size * natural_scale(self._outputs, self.point[leaf])

    def shaped(self, leaf: int, row: np.ndarray) -> np.ndarray:
        """One leaf's part of a row, in the shape that the user knows it by."""
        if self.mode == "reverse":
            return row.reshape(self.point[leaf].shape)
        shapes = self._native.packing.shapes
        return row.reshape(shapes[0]) if len(shapes) == 1 else row

    def locate(self, leaf: int, position: int, actual: float, expected: float | None) -> Worst:
        if self.mode == "reverse":
            return Worst(index_of(position, self.point[leaf].shape), actual, expected)
        output, index = self._native.packing.locate(position)
        return Worst(index, actual, expected, output)

    def judge_not_finite(self, leaf: int, actual: np.ndarray) -> Judgement:
        """The failure of a leaf whose results hold NaN or infinity."""
        wrong = ~np.isfinite(actual)
        row, position = map(int, np.argwhere(wrong)[0])
        hint = hints.describe_not_finite(
            self.shaped(leaf, actual[row]), self.shaped(leaf, wrong.any(axis=0))
        )
        if not np.isfinite(self._outputs).all():
            hint = Hint(f"{hint.text} Some of the function's own values are not finite either.")
        worst = self.locate(leaf, position, float(actual[row, position]), None)
        return Judgement("fail", np.inf, worst=worst, hint=hint)
