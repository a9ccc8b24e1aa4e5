"""Matrices and tilings, which are plain arithmetic on shapes, over more shapes than can be run."""

import itertools

import jax
import numpy as np
import pytest

from normjax._backends.gpu.matrices import as_matrices
from normjax._backends.gpu.tiling import Tuning, flat_tiles, tall_tiles, walking, whole_rows
from normjax._problem.operands import Operands, set_shape
from normjax._problem.problems import Norm

SIZES = [1, 2, 3, 4, 7, 12, 31, 64, 127, 128, 129, 199, 760, 1128, 4096, 8191, 16384]
PLANS = {
    "forward rows": lambda shape: whole_rows(shape, 32),
    "backward rows": lambda shape: whole_rows(shape, 48, 264),
    "tall": lambda shape: walking(tall_tiles(shape, Tuning()), Tuning()),
    "flat": lambda shape: walking(flat_tiles(shape, 16), Tuning()),
}


def subsets(size):
    return itertools.chain(*(itertools.combinations(range(size), n) for n in range(size + 1)))


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 1, 3, 1), (1, 2, 1, 3)])
def test_every_fold_keeps_sets_and_parameters_together(shape):
    def labels(small):
        return np.broadcast_to(np.arange(np.prod(small)).reshape(small), shape)

    for axes, constant in itertools.product(subsets(4), subsets(4)):
        scale = jax.ShapeDtypeStruct(set_shape(shape, constant), np.float32)
        operands = Operands(jax.ShapeDtypeStruct(shape, np.float32), scale)
        matrices = as_matrices(Norm(axes, np.dtype(np.float32)), operands)
        if matrices is None:
            last = max(axis for axis, size in enumerate(shape) if size > 1)
            assert scale.size > 1 and last in constant
            continue
        sets, scales = (
            labels(s).reshape(matrices.shape) for s in (matrices.set_shape, scale.shape)
        )
        assert (scales == scales[:, :1]).all()
        if matrices.rows_are_sets:
            assert (sets == np.arange(sets[..., 0].size).reshape(*matrices.shape[:2], 1)).all()
        else:
            assert (sets == sets[:, :1]).all()


@pytest.mark.parametrize("plan", PLANS)
def test_tiles_are_aligned_in_bounds_and_small_enough(plan):
    for rows, width in itertools.product([*SIZES, 802816], SIZES):
        tiling = PLANS[plan]((3, rows, width))
        pattern = tiling.lanes * tiling.vector
        assert width % tiling.vector == 0
        assert 128 % (tiling.lanes * tiling.thread_rows) == 0
        assert tiling.rows % tiling.thread_rows == 0 and tiling.rows <= rows
        assert tiling.columns % pattern == 0 and pattern <= width
        assert tiling.columns <= width or ("rows" in plan and tiling.columns - pattern < width)
        assert tiling.values <= max(48, -(-width // 512) * 4)
        assert (
            0
            <= tiling.spans * tiling.tiles_per_block * tiling.rows - rows
            < tiling.tiles_per_block * tiling.rows
        )
        assert "backward" not in plan or tiling.blocks <= 264
