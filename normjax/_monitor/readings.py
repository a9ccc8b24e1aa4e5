"""What `monitor` returns beside the function's result."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from normjax._monitor.fields import SIZES, NormSite, Reading
from normjax._monitor.report import Report
from normjax._monitor.rows import rows_of


class Readings(Mapping[str, Reading]):
    """A mapping from each norm's name to its `Reading`, in the order of the calls, and a pytree.

    `monitor` and `monitor_grad` make it. Axes that your own `vmap` or `scan` puts in front of the
    readings show as more indices in the names.

    Attributes:
        sites: For each norm, its `name`, `source` line, `dtypes` and whether it is `hand_written`.
        readings: For each norm, its `Reading`.
        unread: The source lines of calls that hold norms which could not be read.

    Example:
        >>> import jax.numpy as jnp, normjax
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.RMSNorm(2, rngs=nnx.Rngs(0)))
        >>> _, readings = normjax.monitor(model)(jnp.array([[1.0, -7.0]]))
        >>> list(readings), readings.scalars()["input_max/layers.0"]
        (['layers.0'], 7.0)
    """

    def __init__(
        self, sites: Sequence[NormSite], readings: Sequence[Reading], unread: Sequence[str]
    ) -> None:
        self.sites, self.readings, self.unread = tuple(sites), tuple(readings), tuple(unread)
        self._by_name = {site.name: each for site, each in zip(sites, readings, strict=True)}

    def __getitem__(self, name: str) -> Reading:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Readings of {list(self)}>"

    def scalars(self) -> dict[str, float]:
        """The sizes as a flat dict for a logger, with keys such as `input_max/blocks.norm[11]`.

        A norm that did not run, in a branch that was not taken, is left out.
        """
        rows = rows_of(self.sites, self.readings)
        return {
            f"{field}/{row.name}": row.values[field]
            for field in SIZES
            for row in rows
            if field in row.values
        }

    def report(self) -> Report:
        """A table to print, which also has the attributes `ok` and `first`, and `plot()`."""
        return Report(tuple(rows_of(self.sites, self.readings)), self.unread)


def _flatten(readings: Readings) -> tuple[list[tuple[Any, Reading]], Any]:
    children = [(jax.tree_util.DictKey(name), each) for name, each in readings.items()]
    return children, (readings.sites, readings.unread)


def _unflatten(static: Any, children: Any) -> Readings:
    return Readings(static[0], list(children), static[1])


jax.tree_util.register_pytree_with_keys(Readings, _flatten, _unflatten)
