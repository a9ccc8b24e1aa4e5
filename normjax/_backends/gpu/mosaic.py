"""All use of Pallas: launching a kernel, and what a kernel can do with its block and tiles.

Tiles go straight from global memory to registers. There are no asynchronous copies, and threads
meet only inside Mosaic's own reductions, so the kernels have no synchronization to get wrong.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu

from normjax._backends.gpu.tiling import THREADS, WARP, Tiling

plgpu: Any = mosaic_gpu  # its signatures differ between the JAX versions that are supported
Ref = Any
Slice = Any  # what pl.ds makes
# Running sums of more values than this a thread would crowd the tile out of the registers.
_MOST_SUMS_IN_REGISTERS = 32


def launch(
    name: str,
    kernel: Callable[["Block", SimpleNamespace], None],
    tiling: Tiling,
    inputs: Mapping[str, jax.Array | None],
    outputs: Mapping[str, jax.ShapeDtypeStruct | None],
    *,
    packed: Mapping[str, jax.Array | None] | None = None,
    backwards: bool = False,
) -> SimpleNamespace:
    """Runs `kernel(block, refs)` for each block, and returns the outputs by name.

    `refs` has each input and output by name, or None where that was given. `packed` are small
    inputs that travel as one array, so that XLA prepares them all in one launch. `backwards` starts
    at the end of the array, which is what the kernel before has left in the L2 cache.
    """
    packed = packed or {}
    arrays, small, types = _given(inputs), _given(packed), _given(outputs)
    if small:
        arrays["packed"] = jnp.stack(jnp.broadcast_arrays(*small.values()))

    # The body may be cached, so it holds only names and no traced array.
    all_names, ref_names, small_names = [*inputs, *packed, *outputs], [*arrays, *types], [*small]

    def body(*refs: Ref) -> None:
        index = lax.axis_index("block")
        if backwards:
            index = tiling.blocks - 1 - index
        rest, column_tile = _divmod(index, tiling.column_tiles)
        batch, span = _divmod(rest, tiling.spans)
        named: dict[str, Ref] = dict.fromkeys(all_names)
        named |= zip(ref_names, refs, strict=True)
        named |= {key: named["packed"].at[i] for i, key in enumerate(small_names)}
        kernel(Block(tiling, batch, span, column_tile), SimpleNamespace(**named))

    call = plgpu.kernel(
        body,
        out_type=tuple(types.values()),
        grid=(tiling.blocks,),
        grid_names=("block",),
        kernel_name=f"normjax_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,  # layouts as given, not inferred
            approx_math=True,  # the hardware's exp and rsqrt, good to a few units in the last place
            # No kernel reads global memory that it writes, and each thread's running sums in
            # shared memory are its own. Reductions keep their barriers.
            unsafe_no_auto_barriers=True,
        ),
    )
    with jax.check_tracer_leaks(False):  # Pallas fails the check by itself, with any kernel
        results = call(*arrays.values())
    return SimpleNamespace(**dict.fromkeys(outputs) | dict(zip(types, results, strict=True)))


def per_row(tiling: Tiling) -> jax.ShapeDtypeStruct:
    """The type of an output of `Tile.store_rows`."""
    return jax.ShapeDtypeStruct((tiling.shape[0], tiling.column_tiles, tiling.shape[1]), "float32")


def per_column(tiling: Tiling) -> jax.ShapeDtypeStruct:
    """The type of an output of `Block.store_columns`."""
    return jax.ShapeDtypeStruct((tiling.shape[0], tiling.spans, tiling.shape[2]), "float32")


@dataclasses.dataclass(frozen=True)
class Block:
    """One block's place in the array."""

    tiling: Tiling
    batch: jax.Array
    span: jax.Array
    column_tile: jax.Array

    @property
    def first_tile(self) -> "Tile":
        return Tile(self, self.span * self.tiling.tiles_per_block)

    def walk(self, visit: Callable[["Tile"], Sequence[jax.Array]], sums: int) -> list[jax.Array]:
        """Calls `visit` on each tile, and sums each of its `sums` results down the rows."""
        tiling, layout = self.tiling, _layout(self.tiling)
        shape = (tiling.thread_rows, tiling.columns)
        first = self.span * tiling.tiles_per_block
        last = lax.min(first + tiling.tiles_per_block, jnp.int32(tiling.row_tiles))

        def each_threads_sums(index: jax.Array) -> list[jax.Array]:
            tile = Tile(self, index)
            terms = [tile.without_repeats(term, axis=0) for term in visit(tile)]
            return [term.reshape(-1, *shape).sum(0) for term in terms]

        def zeros() -> jax.Array:
            return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout)

        def in_registers(index: jax.Array, totals: list[jax.Array]) -> list[jax.Array]:
            return [a + b for a, b in zip(totals, each_threads_sums(index), strict=True)]

        def in_shared_memory(*totals: Ref) -> list[jax.Array]:
            for total in totals:
                _write(total, zeros())

            @pl.loop(first, last)
            def _(index: jax.Array) -> None:
                for total, term in zip(totals, each_threads_sums(index), strict=True):
                    _write(total, _load(total, layout) + term)

            return [_load(total, layout) for total in totals]

        threads_double_up = tiling.thread_rows * tiling.lanes < THREADS
        if tiling.tiles_per_block == 1:
            totals = each_threads_sums(first)
        elif threads_double_up or sums * tiling.columns <= _MOST_SUMS_IN_REGISTERS * tiling.lanes:
            totals = lax.fori_loop(first, last, in_registers, [zeros() for _ in range(sums)])
        else:
            totals = pl.run_scoped(in_shared_memory, *[plgpu.SMEM(shape, jnp.float32)] * sums)
        return [_sum_across_threads(total, 0) for total in totals]

    def store_columns(self, ref: Ref, values: jax.Array) -> None:
        """Writes one value for each of the block's columns."""
        for columns, piece in self.cut(values):
            _store(ref, (self.batch, self.span, columns), piece)

    def pieces(self) -> list[Slice]:
        """The runs of the array's columns that make up a tile."""
        width, columns = self.tiling.shape[2], self.tiling.columns
        if columns <= width:
            return [pl.ds(_start(self.column_tile, columns, width), columns)]
        pattern = self.tiling.lanes * self.tiling.vector
        return [pl.ds(0, columns - pattern), pl.ds(width - pattern, pattern)]

    def cut(self, values: jax.Array) -> list[tuple[Slice, jax.Array]]:
        """Each of `pieces` with its share of the last axis of `values`."""
        head, *tail = self.pieces()
        if not tail:
            return [(head, values)]
        *rows, _ = values.shape
        corner = [0] * len(rows)
        return [
            (head, lax.slice(values, (*corner, 0), (*rows, head.size))),
            (tail[0], lax.slice(values, (*corner, head.size), values.shape)),
        ]


@dataclasses.dataclass(frozen=True)
class Tile:
    """One of a block's tiles. Values are float32: a whole tile, or one for each row or column."""

    block: Block
    index: jax.Array

    def load(self, ref: Ref) -> jax.Array:
        """This tile of a folded array, broadcast along the dimensions where that has size 1."""
        _, rows, columns = ref.shape
        if columns == 1:
            return self.spread_rows(self.load_rows(ref))
        layout = _layout(self.block.tiling)
        where, layout = (0, layout.reduce(0)) if rows == 1 else (self._rows, layout)
        pieces = [_load(ref.at[self._batch(ref), where, p], layout) for p in self.block.pieces()]
        values = lax.concatenate(pieces, pieces[0].ndim - 1).astype(jnp.float32)
        return self.spread_columns(values) if rows == 1 else values

    def load_optional(self, ref: Ref | None) -> jax.Array | None:
        return None if ref is None else self.load(ref)

    def load_rows(self, ref: Ref) -> jax.Array:
        """One value for each row, from a folded array of one column."""
        layout = _layout(self.block.tiling).reduce(1)
        if ref.shape[1] == 1:
            values = jnp.full(self._shape[:1], ref[self._batch(ref), 0, 0])
            return plgpu.layout_cast(values, layout).astype(jnp.float32)
        return _load(ref.at[self._batch(ref), self._rows, 0], layout).astype(jnp.float32)

    def store(self, ref: Ref, values: jax.Array) -> None:
        for columns, piece in self.block.cut(values):
            _store(ref, (self.block.batch, self._rows, columns), piece)

    def store_rows(self, ref: Ref, values: jax.Array) -> None:
        _store(ref, (self.block.batch, self.block.column_tile, self._rows), values)

    def spread_rows(self, values: jax.Array) -> jax.Array:
        """A tile from one value for each row."""
        return self._laid_out(lax.broadcast_in_dim(values, self._shape, (0,)))

    def spread_columns(self, values: jax.Array) -> jax.Array:
        """A tile from one value for each column."""
        return self._laid_out(lax.broadcast_in_dim(values, self._shape, (1,)))

    def row_sums(self, values: jax.Array) -> jax.Array:
        values, tiling = self.without_repeats(values, axis=1), self.block.tiling
        return _sum_across_threads(values, 1) if tiling.columns == tiling.lanes else values.sum(1)

    def without_repeats(self, values: jax.Array, axis: int) -> jax.Array:
        """`values` with zeros in the rows or columns that have been seen before."""
        tiling = self.block.tiling
        size, extent = self._shape[axis], tiling.shape[axis + 1]
        if extent % size == 0:
            return values
        position = self._laid_out(lax.broadcasted_iota(jnp.int32, self._shape, axis))
        if size > extent:
            head = self.block.pieces()[0].size
            fresh = (position < head) | (position >= head + size - extent)
        else:
            index = self.block.column_tile if axis else self.index
            fresh = position >= (index + 1) * size - extent
        return lax.select(fresh, values, self.zeros())

    def zeros(self) -> jax.Array:
        return self._laid_out(jnp.zeros(self._shape, jnp.float32))

    @property
    def _shape(self) -> tuple[int, int]:
        return self.block.tiling.rows, self.block.tiling.columns

    @property
    def _rows(self) -> Slice:
        tiling = self.block.tiling
        return pl.ds(_start(self.index, tiling.rows, tiling.shape[1]), tiling.rows)

    def _batch(self, ref: Ref) -> jax.Array | int:
        return self.block.batch if ref.shape[0] > 1 else 0

    def _laid_out(self, values: jax.Array) -> jax.Array:
        return plgpu.layout_cast(values, _layout(self.block.tiling))


def _sum_across_threads(values: jax.Array, axis: int) -> jax.Array:
    """A sum to which each thread brings one term, and which all must get to the same bits.

    The compiler would fuse a thread's own product, unrounded, with its neighbours' rounded ones.
    Adding 0 rounds it first.
    """
    return (values + 0.0).sum(axis)


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def _load(ref: Ref, layout: Any) -> jax.Array:
    # An "optimized" transfer refuses any access that is not of whole, aligned cache lines.
    return plgpu.load(ref, layout=layout, optimized=False)


def _store(ref: Ref, index: tuple[Any, ...], values: jax.Array) -> None:
    if values.size == 1:  # Mosaic stores a lone element only as a scalar
        index = tuple(i.start if isinstance(i, pl.Slice) else i for i in index)
        while values.ndim:
            values = values.sum(0)
    _write(ref.at[index], values.astype(ref.dtype))


def _write(ref: Ref, values: jax.Array) -> None:
    if hasattr(plgpu, "store"):  # in newer JAX, where assignment insists on being optimized
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values


def _start(index: jax.Array, size: int, extent: int) -> jax.Array:
    return lax.min(index * size, jnp.int32(extent - size)) if extent % size else index * size


def _divmod(a: jax.Array, b: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(a, jnp.int32(b)), lax.rem(a, jnp.int32(b))


def _layout(tiling: Tiling) -> Any:
    """The tiling's grid of threads, in Mosaic's terms."""
    rows, lanes, vector = tiling.thread_rows, tiling.lanes, tiling.vector
    warp_lanes = min(lanes, WARP)
    warp_rows = min(rows, WARP // warp_lanes)
    warps = (rows // warp_rows) * (lanes // warp_lanes)

    def spare(times: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(times),) if times > 1 else ()

    # The tiled dimensions end: warps down, warps across, lanes down, lanes across, the vector.
    layout = mgpu.TiledLayout(
        plgpu.Tiling(((rows, lanes * vector), (warp_rows, warp_lanes * vector), (vector,))),
        warp_dims=(*spare(THREADS // WARP // warps), -5, -4),
        lane_dims=(*spare(WARP // (warp_rows * warp_lanes)), -3, -2),
        vector_dim=-1,
        _check_canonical=False,
    ).canonicalize()
    return plgpu.Layout.TILED(layout.tiling, layout.warp_dims, layout.lane_dims, layout.vector_dim)
