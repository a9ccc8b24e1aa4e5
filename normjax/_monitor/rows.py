"""Readings as Python numbers: a row for each time that a norm ran, and what is wrong with it."""

import dataclasses
import enum
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from normjax._monitor.fields import WORST_VARIANCE_ERROR, NormSite, Reading

_LARGEST_SET = 2**32


class Fault(enum.Enum):
    """In the order in which they arise within a norm."""

    INPUT = "input not finite"
    SQUARES = "squares overflow"
    DIGITS = "variance lost its digits"
    OUTPUT = "output not finite"
    GRADIENT = "gradient not finite"


@dataclasses.dataclass(frozen=True)
class Row:
    site: NormSite
    index: tuple[int, ...]  # along the reading's leading axes
    values: dict[str, float]  # the fields of its `Reading` that are not None

    @property
    def name(self) -> str:
        return self.site.name + (f"[{','.join(map(str, self.index))}]" if self.index else "")

    @property
    def order(self) -> tuple[int, ...]:
        return self.site.place.order(self.index)

    @property
    def lane(self) -> tuple[int, ...]:
        """The part of the index that the caller's own `vmap`, or loop over steps, has added."""
        return self.index[: len(self.index) - len(self.site.place.loops)]

    @property
    def fault(self) -> Fault | None:
        def is_finite(field: str) -> bool:
            return math.isfinite(self.values.get(field, 0))

        if not is_finite("input_max"):
            return Fault.INPUT
        if self._squares_overflow():
            return Fault.SQUARES
        if self.values.get("variance_error", 0) > WORST_VARIANCE_ERROR:
            return Fault.DIGITS
        if not is_finite("output_max"):
            return Fault.OUTPUT
        return None if is_finite("gradient_max") else Fault.GRADIENT

    def _squares_overflow(self) -> bool:
        variance, top = self.values.get("variance_max", 0), self.values["input_max"]
        if math.isnan(variance) and self.site.dtypes.squares:
            # It is inf - inf, unless x is far too small for that. An empty mask gives 0 / 0.
            return top * top * _LARGEST_SET > limit(self.site.dtypes.squares)
        return math.isinf(variance)

    def share_of_limit(self, dtype: str | None = None) -> float:
        """How near its largest value is to the largest that this dtype, or else its own, holds."""
        own = self.site.dtypes
        dtypes = {"input_max": own.input, "output_max": own.output, "gradient_max": own.input}
        shares = [self.values.get(name, 0) / limit(dtype or dtypes[name]) for name in dtypes]
        if own.squares and not dtype:
            shares.append(self.values["input_max"] / math.sqrt(limit(own.squares)))
        return float(np.max(shares))


def limit(dtype: str) -> float:
    return float(jnp.finfo(jnp.dtype(dtype)).max)


def rows_of(sites: Sequence[NormSite], readings: Sequence[Reading]) -> list[Row]:
    """In the order of execution. A norm that did not run has none."""
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(readings)):
        raise TypeError(
            "These readings are being traced, so they hold no numbers yet. Return them from the "
            "jitted function, and call report() or scalars() outside it."
        )
    rows = []
    for site, reading in zip(sites, jax.device_get(readings), strict=True):
        fields = {n: np.asarray(v) for n, v in reading._asdict().items() if v is not None}
        shape, lengths = fields["calls"].shape, tuple(loop.length for loop in site.place.loops)
        if shape[len(shape) - len(lengths) :] != lengths:
            raise ValueError(
                f"The reading of {site.name} must end in an axis for each scan around it, "
                f"{lengths}, but has shape {shape}. Put any axes of your own first."
            )
        for index in np.ndindex(shape):
            if fields["calls"][index]:
                rows.append(Row(site, index, {n: float(v[index]) for n, v in fields.items()}))
    return sorted(rows, key=lambda row: row.order)


def first_at_fault(rows: Sequence[Row]) -> Row | None:
    """The forward pass runs first, and the backward pass meets the norms in reverse."""
    faulty = [row for row in rows if row.fault]
    earliest = [row for row in faulty if row.lane == faulty[0].lane]
    forward = [row for row in earliest if row.fault != Fault.GRADIENT]
    return next(iter(forward or earliest[::-1]), None)
