"""How a stack of matrices is shared among blocks, and a block's tile among its 128 threads."""

import dataclasses
import math

THREADS = 128  # a block is one warpgroup
WARP = 32
# Mosaic moves at most 16 bytes at once, and float32 parameters share the data's layout.
_VECTOR = 4
# With fewer side by side, an access of half-precision data covers less than two memory sectors.
_FEWEST_LANES = 8
# A thread needs registers for each column's parameters and sums, but shares them among its rows.
_MOST_COLUMNS = 16


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Block sizes. The defaults come from an H100's register counts, not yet from timings."""

    multiprocessors: int = 132
    # Kernels that hold whole rows in registers.
    widest_forward: int = 16384
    widest_backward: int = 8192
    forward_values: int = 32  # a thread's share of a tile, where the width leaves a choice
    backward_values: int = 48
    # Blocks on each multiprocessor, which stay for the whole kernel and so must all fit at once.
    # Two do, however many registers the compiler takes.
    backward_blocks: int = 2
    # Kernels that stream.
    stream_values: int = 32
    stream_lanes: int = WARP
    # Tiles that a block sums. Its first gives the estimate of the mean, so in the worst case the
    # variance loses this factor to cancellation.
    stream_tiles: int = 8


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Each block walks down `tiles_per_block` tiles of one batch.

    Threads form a `thread_rows` by `lanes` grid, each with `vector` adjacent columns, and that
    pattern repeats to fill the tile. If the grid has fewer than 128 places, threads double up.

    Nothing is padded and no access is out of bounds: a last tile that would stick out is moved
    back to overlap its neighbour. Sums leave the repeated elements out, and stores write the same
    values twice.
    """

    shape: tuple[int, int, int]
    vector: int
    lanes: int
    thread_rows: int
    rows: int  # of a tile
    columns: int  # of a tile; more than the array has when a whole row's last pattern overlaps
    tiles_per_block: int = 1

    @property
    def row_tiles(self) -> int:
        return _ceil_div(self.shape[1], self.rows)

    @property
    def column_tiles(self) -> int:
        return _ceil_div(self.shape[2], self.columns)

    @property
    def spans(self) -> int:
        """The number of blocks that share a column."""
        return _ceil_div(self.row_tiles, self.tiles_per_block)

    @property
    def blocks(self) -> int:
        return self.shape[0] * self.spans * self.column_tiles

    @property
    def values(self) -> int:
        """A thread's share of a tile."""
        return (self.rows // self.thread_rows) * (self.columns // self.lanes)


def whole_rows(shape: tuple[int, int, int], values: int, blocks: int | None = None) -> Tiling:
    """Tiles of whole rows, with about `values` elements a thread, for at most about `blocks`."""
    batches, _, width = shape
    vector = math.gcd(width, _VECTOR)
    lanes = 2 * _floor_power_of_two(max(_ceil_div(width, _MOST_COLUMNS) - 1, 1))
    lanes = min(max(lanes, _FEWEST_LANES), THREADS, _floor_power_of_two(width // vector))
    columns = _ceil_div(width, lanes * vector) * lanes * vector
    tiling = _stack_rows(shape, vector, lanes, columns, values)
    if blocks is None:
        return tiling
    spans = max(blocks // batches, 1)
    return dataclasses.replace(tiling, tiles_per_block=_ceil_div(tiling.row_tiles, spans))


def tall_tiles(shape: tuple[int, int, int], tuning: Tuning) -> Tiling:
    """Narrow tiles, in which a thread keeps to one vector of columns and their parameters."""
    width = shape[2]
    vector = math.gcd(width, _VECTOR)
    vectors = width // vector
    lanes = min(tuning.stream_lanes, _floor_power_of_two(vectors))
    while lanes > _FEWEST_LANES and -vectors % lanes > vectors / 8:  # too much overlap
        lanes //= 2
    return _stack_rows(shape, vector, lanes, lanes * vector, tuning.stream_values)


def flat_tiles(shape: tuple[int, int, int], values: int) -> Tiling:
    """Tiles that are pieces of one row."""
    width = shape[2]
    vector = math.gcd(width, _VECTOR)
    lanes = min(THREADS, _floor_power_of_two(width // vector))
    repeats = max(min(values // vector, width // (lanes * vector)), 1)
    return Tiling(shape, vector, lanes, 1, 1, repeats * lanes * vector)


def walking(tiling: Tiling, tuning: Tuning) -> Tiling:
    """The same tiles for a kernel that sums down the columns, still with blocks to fill the GPU."""
    affordable = tiling.blocks // (4 * tuning.multiprocessors)
    tiles = min(affordable, tuning.stream_tiles, tiling.row_tiles)
    return dataclasses.replace(tiling, tiles_per_block=max(tiles, 1))


def _stack_rows(
    shape: tuple[int, int, int], vector: int, lanes: int, columns: int, values: int
) -> Tiling:
    thread_rows = min(THREADS // lanes, _floor_power_of_two(shape[1]))
    repeats = max(min(values * lanes // columns, shape[1] // thread_rows), 1)
    # Use as few tiles as cover the rows, and of those the ones that overlap least.
    tiles = _ceil_div(shape[1], repeats * thread_rows)
    repeats = _ceil_div(shape[1], tiles * thread_rows)
    return Tiling(shape, vector, lanes, thread_rows, repeats * thread_rows, columns)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _floor_power_of_two(n: int) -> int:
    return 1 << (n.bit_length() - 1)
