"""What the GPU benchmark times. Imports neither JAX nor PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

from experiments.benchmarks.rows import FORWARD, TRAINING, Row

COPY = Row("copy", (2**18, 1024), affine=None)
REHEARSAL_COPY = Row("copy", (16, 64), affine=None)


class Job(NamedTuple):
    row: Row
    which: str  # pass
    contender: str
    tuning: dict[str, int] | None = None

    @property
    def key(self) -> str:
        changes = [f"{field}={value}" for field, value in (self.tuning or {}).items()]
        return ", ".join([self.row.name, self.which, self.contender, *changes])


class Timed(NamedTuple):
    """`run` starts one pass over each of the row's copies, and `wait` takes what it returned."""

    run: Callable[[], Any]
    wait: Callable[[Any], Any]
    difference: float | None = None  # from the XLA implementation's results


def copies(row: Row) -> int:
    """How many different inputs one timed program goes through, so that L2 holds none."""
    return 2 if row.nbytes < 2**20 else min(max(2**29 // row.nbytes, 2), 16)


def tunings(row: Row) -> list[tuple[str, dict[str, int]]]:
    """The sweep: changes to the kernels' `Tuning`, each with the pass that shows its effect."""
    if row.norm in ("layer", "rms"):
        return [(FORWARD, {"forward_values": values}) for values in (16, 48, 64)] + [
            (TRAINING, {"backward_values": values, "backward_blocks": blocks})
            for values, blocks in ((16, 4), (16, 8), (32, 3), (48, 3), (64, 2))
        ]
    choices = {"stream_values": (16, 64), "stream_lanes": (8, 128), "stream_tiles": (2, 4, 16)}
    return [(TRAINING, {field: value}) for field, values in choices.items() for value in values]
