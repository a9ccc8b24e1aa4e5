"""Kernels that hold whole rows in registers, and so read every array once."""

from types import SimpleNamespace

import jax
import jax.numpy as jnp

from normjax._backends.gpu import elementwise
from normjax._backends.gpu.matrices import Matrices, sum_partials
from normjax._backends.gpu.mosaic import Block, Tile, launch, per_column, per_row
from normjax._backends.gpu.tiling import Tuning, whole_rows
from normjax._backends.xla.norm import inverse_std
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

_ROOM_FOR_THREE = 48  # values a thread, up to which the registers hold three tiles


def forward(problem: Norm, operands: Operands, matrices: Matrices, tuning: Tuning) -> Results:
    x, epsilon, residual = operands.x, operands.epsilon, operands.residual
    tiling = whole_rows(matrices.shape, tuning.forward_values)

    def kernel(block: Block, refs: SimpleNamespace) -> None:
        tile = block.first_tile
        total = elementwise.load_total(tile, refs)
        centered, shift, offset, var = _center(tile, total, problem, matrices.set_size)
        whitened = centered * _inv_std(tile, refs, var)
        elementwise.store_y(tile, refs, whitened, problem)
        for ref, values in ((refs.shift, shift), (refs.offset, offset), (refs.var, var)):
            if ref is not None and values is not None:
                tile.store_rows(ref, values)

    statistic = per_row(tiling) if problem.returns_moments else None
    out = launch(
        "rows_forward",
        kernel,
        tiling,
        matrices.each(
            x=x, residual=residual, epsilon=epsilon, **elementwise.step_inputs(problem, operands)
        ),
        {
            "y": jax.ShapeDtypeStruct(matrices.shape, problem.dtype),
            "total": None if residual is None else jax.ShapeDtypeStruct(matrices.shape, x.dtype),
            "shift": statistic if problem.center else None,
            "offset": statistic if problem.center else None,
            "var": statistic,
        },
    )
    moments = None
    if problem.returns_moments:
        var = out.var.reshape(matrices.set_shape)
        shift, offset = (
            jnp.zeros_like(var) if part is None else part.reshape(var.shape)
            for part in (out.shift, out.offset)
        )
        moments = Moments(jnp.full_like(var, matrices.set_size), shift, offset, var)
    total = None if residual is None else out.total.reshape(x.shape)
    return Results(out.y.reshape(x.shape), total, moments)


def backward(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
    matrices: Matrices,
    tuning: Tuning,
) -> Gradients:
    x, scale, bias, epsilon, *_ = operands
    sums = len(wanted & {"scale", "bias"})
    # Each block leaves a row of partial sums, so few blocks walk far.
    blocks = tuning.multiprocessors * tuning.backward_blocks if sums else None
    tiling = whole_rows(matrices.shape, tuning.backward_values, blocks)
    width = matrices.set_size

    def kernel(block: Block, refs: SimpleNamespace) -> None:
        def visit(tile: Tile) -> list[jax.Array]:
            centered, dy = tile.load(refs.x), tile.load(refs.dy)
            # Loads do not move up past a reduction, and there this one would be waited for alone.
            dtotal = tile.load_optional(refs.dtotal) if tiling.values <= _ROOM_FOR_THREE else None
            if refs.var is None:
                centered, _, _, var = _center(tile, centered, problem, width)
            else:
                var = tile.load_rows(refs.var)
                if problem.center:
                    centered = (centered - tile.load(refs.shift)) - tile.load(refs.offset)
            inv_std = _inv_std(tile, refs, var)
            whitened = centered * inv_std
            dz = elementwise.before_activation(tile, refs, whitened, dy, problem)
            if "x" in wanted:
                g = elementwise.scaled(tile, refs, dz)
                mean_g = tile.spread_rows(tile.row_sums(g) / width) if problem.center else None
                mean_gw = tile.spread_rows(tile.row_sums(g * whitened) / width)
                if dtotal is None:
                    dtotal = tile.load_optional(refs.dtotal)
                tile.store(refs.dx, elementwise.dx(whitened, g, inv_std, mean_g, mean_gw, dtotal))
            return [dz * elementwise.as_scaled(whitened, problem)] * ("scale" in wanted) + [dz] * (
                "bias" in wanted
            )

        targets = [ref for ref in (refs.dscale, refs.dbias) if ref is not None]
        for ref, total in zip(targets, block.walk(visit, sums), strict=True):
            block.store_columns(ref, total)

    mean = {"shift": saved.shift, "offset": saved.offset} if saved and problem.center else {}
    out = launch(
        "rows_backward",
        kernel,
        tiling,
        matrices.each(
            x=x,
            dy=cotangents.y,
            dtotal=cotangents.total,
            **elementwise.step_inputs(problem, operands, backward=True),
            epsilon=epsilon,
            var=saved.var if saved else None,
            **mean,
        ),
        {
            "dx": jax.ShapeDtypeStruct(matrices.shape, x.dtype) if "x" in wanted else None,
            "dscale": per_column(tiling) if "scale" in wanted else None,
            "dbias": per_column(tiling) if "bias" in wanted else None,
            **elementwise.stream_gradient_types(operands, wanted, matrices),
        },
    )
    dscale, dbias = (
        None
        if sums is None or like is None
        else sum_partials(matrices.from_columns(sums), like.shape)
        for sums, like in ((out.dscale, scale), (out.dbias, bias))
    )
    dx = out.dx.reshape(x.shape) if "x" in wanted else None
    streams = elementwise.stream_gradients(out, wanted, matrices)
    return only_wanted(wanted, x=dx, scale=dscale, bias=dbias, **streams)


def _center(
    tile: Tile, x: jax.Array, problem: Norm, width: int
) -> tuple[jax.Array, jax.Array | None, jax.Array | None, jax.Array]:
    """x less its rows' means, the two parts of those means, and the variances."""
    shift = offset = None
    if problem.center:
        shift = elementwise.rounded(tile.row_sums(x) / width)
        x = x - tile.spread_rows(shift)
        offset = elementwise.average(tile.row_sums(x), width)
        x = x - tile.spread_rows(offset)
    var = tile.row_sums(x * x) / width
    if not problem.as_written:
        var = var + 0 * var  # NaN if the squares overflowed: inf would give y = 0
    return x, shift, offset, var


def _inv_std(tile: Tile, refs: SimpleNamespace, var: jax.Array) -> jax.Array:
    return tile.spread_rows(inverse_std(var, tile.load_rows(refs.epsilon)))
