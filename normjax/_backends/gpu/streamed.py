"""Kernels for sets that no block can hold: one pass for partial sums, and one to apply them.

Between the two, XLA combines the partial sums, across devices too. There are no atomics.
"""

import math
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normjax._backends.gpu import elementwise
from normjax._backends.gpu.matrices import Matrices, sum_partials
from normjax._backends.gpu.mosaic import Block, Tile, launch, per_column, per_row
from normjax._backends.gpu.tiling import Tiling, Tuning, flat_tiles, tall_tiles, walking
from normjax._backends.xla.devices import pool_over_devices, sum_over_devices
from normjax._backends.xla.moments import finite_square, overflow_guard
from normjax._backends.xla.norm import inverse_std, whiten
from normjax._problem.operands import (
    Cotangents,
    Gradients,
    Moments,
    Operands,
    Results,
    Wanted,
    only_wanted,
)
from normjax._problem.problems import Norm


def forward(problem: Norm, operands: Operands, matrices: Matrices, tuning: Tuning) -> Results:
    x, total, moments = operands.x, None, operands.moments
    if moments is None:
        moments, total = _moments(problem, x, operands.residual, matrices, tuning)
    elif operands.residual is not None:
        total = x + operands.residual

    def kernel(block: Block, refs: SimpleNamespace) -> None:
        tile = block.first_tile
        elementwise.store_y(tile, refs, _whitened(tile, refs), problem)

    out = launch(
        "normalize",
        kernel,
        _tiling(matrices, tuning),
        matrices.each(
            x=x if total is None else total, **elementwise.step_inputs(problem, operands)
        ),
        {"y": jax.ShapeDtypeStruct(matrices.shape, problem.dtype)},
        packed=_whitening(problem, operands, moments, matrices),
        backwards=True,
    )
    return Results(out.y.reshape(x.shape), total, moments if problem.returns_moments else None)


def backward(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
    matrices: Matrices,
    tuning: Tuning,
) -> Gradients:
    x, scale, bias, *_ = operands
    moments = operands.moments or saved or _moments(problem, x, None, matrices, tuning)[0]
    for_steps = elementwise.step_inputs(problem, operands, backward=True)
    inputs = matrices.each(x=x, dy=cotangents.y, **for_steps)
    writes = elementwise.stream_gradient_types(operands, wanted, matrices)
    whitening = _whitening(problem, operands, moments, matrices)
    through_moments = "x" in wanted and operands.moments is None

    dscale = dbias = mean_g = mean_gw = dx = None
    streams: Gradients = {}
    if through_moments or wanted - {"x"}:
        # With constant moments dx needs no sums, so the same pass writes it.
        writes_dx = "x" in wanted and not through_moments and cotangents.total is None
        also = writes | {"dx": jax.ShapeDtypeStruct(matrices.shape, x.dtype) if writes_dx else None}
        for_columns, for_sets, out = _gradient_sums(
            problem, inputs, whitening, scale, matrices, tuning, also
        )
        dx, streams = out.dx, elementwise.stream_gradients(out, wanted, matrices)
        if (parameter := bias if scale is None else scale) is not None:
            dscale, dbias = _sum_each(for_columns, parameter.shape)
        if through_moments:
            sums = sum_over_devices(problem, tuple(_sum_each(for_sets, matrices.set_shape)))
            mean_gw, mean_g = (total / moments.count for total in sums)

    def kernel(block: Block, refs: SimpleNamespace) -> None:
        tile = block.first_tile
        whitened, dz = _whitened_and_dz(problem, tile, refs)
        rest = map(tile.load_optional, (refs.mean_g, refs.mean_gw, refs.dtotal))
        g = elementwise.scaled(tile, refs, dz)
        tile.store(refs.dx, elementwise.dx(whitened, g, tile.load(refs.inv_std), *rest))

    if "x" in wanted and dx is None:
        dx = launch(
            "input_gradient",
            kernel,
            _tiling(matrices, tuning),
            inputs | matrices.each(dtotal=cotangents.total),
            dict.fromkeys(writes) | {"dx": jax.ShapeDtypeStruct(matrices.shape, x.dtype)},
            packed=whitening
            | matrices.each(mean_g=mean_g if problem.center else None, mean_gw=mean_gw),
            backwards=True,
        ).dx
    dx = None if dx is None else dx.reshape(x.shape)
    return only_wanted(wanted, x=dx, scale=dscale, bias=dbias, **streams)


def _moments(
    problem: Norm, x: jax.Array, residual: jax.Array | None, matrices: Matrices, tuning: Tuning
) -> tuple[Moments, jax.Array | None]:
    """The moments, and x + residual, from one read.

    Each block sums its elements' differences from an estimate of their mean, and the squares.
    """
    tiling = _tiling(matrices, tuning)

    def along_rows(block: Block, refs: SimpleNamespace) -> None:
        tile = block.first_tile
        x = elementwise.load_total(tile, refs)
        if problem.center:
            shift = elementwise.rounded(x.sum(1) / tiling.columns)
            x = x - tile.spread_rows(shift)
            tile.store_rows(refs.shift, shift)
            tile.store_rows(refs.first, tile.row_sums(x))
        tile.store_rows(refs.second, tile.row_sums(x * x))

    def down_columns(block: Block, refs: SimpleNamespace) -> None:
        if problem.center:
            sample = block.first_tile.load(refs.x)
            if refs.residual is not None:
                sample += block.first_tile.load(refs.residual)
            shift = elementwise.rounded(sample.sum(0) / tiling.rows)
            block.store_columns(refs.shift, shift)

        def visit(tile: Tile) -> list[jax.Array]:
            x = elementwise.load_total(tile, refs)
            if not problem.center:
                return [x * x]
            x = x - tile.spread_columns(shift)
            return [x, x * x]

        targets = [refs.first, refs.second] if problem.center else [refs.second]
        for ref, total in zip(targets, block.walk(visit, len(targets)), strict=True):
            block.store_columns(ref, total)

    if matrices.rows_are_sets:
        kernel, partial, restore = along_rows, per_row(tiling), matrices.from_rows
        each, extent = tiling.columns, matrices.shape[2]
    else:
        tiling = walking(tiling, tuning)
        kernel, partial, restore = down_columns, per_column(tiling), matrices.from_columns
        each, extent = tiling.rows * tiling.tiles_per_block, matrices.shape[1]
    out = launch(
        "moments",
        kernel,
        tiling,
        matrices.each(x=x, residual=residual),
        {
            "total": None if residual is None else jax.ShapeDtypeStruct(matrices.shape, x.dtype),
            "shift": partial if problem.center else None,
            "first": partial if problem.center else None,
            "second": partial,
        },
    )

    second = restore(out.second)
    if problem.center:
        part = lax.broadcasted_iota(jnp.int32, (len(second), *(1,) * x.ndim), 0)
        count = jnp.minimum(each, extent - part * each).astype(jnp.float32)
        shift, offset, var = _combine(
            count, restore(out.shift), restore(out.first), second, matrices
        )
    else:
        var = sum_partials(second, matrices.set_shape) / matrices.set_size
        shift = offset = jnp.zeros_like(var)
    var = overflow_guard(problem)(var)
    moments = Moments(jnp.full_like(var, matrices.set_size), shift, offset, var)
    total = None if residual is None else out.total.reshape(x.shape)
    return pool_over_devices(problem, moments), total


def _combine(
    count: jax.Array, shifts: jax.Array, first: jax.Array, second: jax.Array, matrices: Matrices
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each set's shift, offset and variance, from sums about each block's own shift.

    Pooling the blocks' moments would divide twice. Moving the sums keeps a constant set exact.
    """
    shifts_in_a_set = shifts.size // math.prod(matrices.set_shape)
    # Computed once, so that all its uses see the same bits.
    shift = lax.optimization_barrier(sum_partials(shifts, matrices.set_shape) / shifts_in_a_set)
    gap = shifts - shift[None]
    moved = jnp.stack([first + count * gap, second + gap * (2 * first + count * gap)])
    offset, square = elementwise.average(_sum_each(moved, matrices.set_shape), matrices.set_size)
    return shift, offset, jnp.maximum(square - finite_square(offset), 0)


def _gradient_sums(
    problem: Norm,
    inputs: dict[str, jax.Array | None],
    whitening: dict[str, jax.Array | None],
    scale: jax.Array | None,
    matrices: Matrices,
    tuning: Tuning,
    also: dict[str, jax.ShapeDtypeStruct | None],
) -> tuple[jax.Array, jax.Array, SimpleNamespace]:
    """Stacked partial sums, of `dz * whitened` and dz and of those times the scale, and `also`."""
    tiling = walking(_tiling(matrices, tuning), tuning)

    def kernel(block: Block, refs: SimpleNamespace) -> None:
        def visit(tile: Tile) -> list[jax.Array]:
            whitened, dz = _whitened_and_dz(problem, tile, refs)
            if matrices.rows_are_sets:
                g = elementwise.scaled(tile, refs, dz)
                tile.store_rows(refs.gw, tile.row_sums(g * whitened))
                tile.store_rows(refs.g, tile.row_sums(g))
            if refs.dx is not None:
                tile.store(refs.dx, elementwise.scaled(tile, refs, dz) * tile.load(refs.inv_std))
            return [dz * elementwise.as_scaled(whitened, problem), dz]

        for ref, total in zip((refs.dzw, refs.dz), block.walk(visit, 2), strict=True):
            block.store_columns(ref, total)

    outputs: dict[str, Any] = dict.fromkeys(("dzw", "dz"), per_column(tiling)) | also
    if matrices.rows_are_sets:
        outputs |= dict.fromkeys(("gw", "g"), per_row(tiling))
    out = launch("gradient_sums", kernel, tiling, inputs, outputs, packed=whitening)
    columns = jnp.stack([matrices.from_columns(out.dzw), matrices.from_columns(out.dz)])
    columns = columns.sum(1, keepdims=True)
    if matrices.rows_are_sets:
        return columns, jnp.stack([matrices.from_rows(out.gw), matrices.from_rows(out.g)]), out
    return columns, columns if scale is None else columns * scale[None, None], out


def _sum_each(stack: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """`sum_partials` of several arrays in one reduction: each launch costs microseconds."""
    return jax.vmap(lambda partials: sum_partials(partials, shape))(stack)


def _tiling(matrices: Matrices, tuning: Tuning) -> Tiling:
    if matrices.rows_are_sets:
        return flat_tiles(
            matrices.shape, tuning.stream_values // 2
        )  # each has parameters of its own
    return tall_tiles(matrices.shape, tuning)


def _whitening(
    problem: Norm, operands: Operands, moments: Moments, matrices: Matrices
) -> dict[str, jax.Array | None]:
    assert operands.epsilon is not None
    return matrices.each(
        shift=moments.shift if problem.center else None,
        offset=moments.offset if problem.center else None,
        inv_std=inverse_std(moments.var, operands.epsilon),
    )


def _whitened(tile: Tile, refs: SimpleNamespace) -> jax.Array:
    mean_parts = [tile.load(ref) for ref in (refs.shift, refs.offset) if ref is not None]
    return whiten(tile.load(refs.x), tile.load(refs.inv_std), *mean_parts)


def _whitened_and_dz(
    problem: Norm, tile: Tile, refs: SimpleNamespace
) -> tuple[jax.Array, jax.Array]:
    dy, whitened = tile.load(refs.dy), _whitened(tile, refs)
    return whitened, elementwise.before_activation(tile, refs, whitened, dy, problem)
