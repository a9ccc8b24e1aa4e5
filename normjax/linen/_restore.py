"""Restores Linen variables together with what `freeze` and `accumulate` put among them."""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
from flax import serialization
from flax.core import FrozenDict

from normjax._ops.arguments import warn
from normjax._tools.view.paths import dotted, listing
from normjax.linen._calls import FROZEN, POOL
from normjax.linen._view import kind_of_statistics

Target = TypeVar("Target")


def restore(target: Target, saved: bytes | Mapping[str, Any]) -> Target:
    """Restores a checkpoint with its norms frozen and accumulating as they were when it was saved.

    `flax.serialization.from_bytes` drops whatever its target lacks, so that a frozen batch norm
    would thaw. This does the same job, but takes those entries from the checkpoint. If it lacks one
    that `target` has, that is dropped, with a warning.

    Args:
        target: fresh variables or their shapes, or a tree that holds them, such as a `TrainState`.
        saved: what `flax.serialization.to_bytes` returned, or nested dicts of arrays, such as Orbax
            restores when it is given no target.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.linen
        >>> from flax import serialization
        >>> fresh = normjax.linen.BatchNorm(False).init(jax.random.key(0), jnp.ones((2, 1)))
        >>> saved = serialization.to_bytes(normjax.linen.freeze(fresh))
        >>> sorted(normjax.linen.restore(fresh, saved)["batch_stats"])
        ['frozen', 'mean', 'var']
    """
    if isinstance(saved, bytes | bytearray):
        state = serialization.msgpack_restore(saved)
    elif isinstance(saved, Mapping):
        state = serialization.to_state_dict(saved)
    else:
        raise TypeError(
            f"`saved` must be a checkpoint's bytes or nested dicts, but is a "
            f"{type(saved).__name__}. For a file, pass `pathlib.Path(name).read_bytes()`."
        )
    dropped = []

    def as_saved(keys: jax.tree_util.KeyPath, statistics: Any) -> Any:
        if not _is_a_layers_statistics(statistics):
            return statistics
        path = [jax.tree_util.keystr((key,), simple=True) for key in keys]
        stored = state
        for name in path:
            stored = stored.get(name) if isinstance(stored, Mapping) else None
        if not isinstance(stored, Mapping):
            return statistics  # Flax will say what is missing

        result = dict(statistics)
        for name in (FROZEN, POOL):
            if name in stored:
                result[name] = stored[name]
            elif name in result:
                del result[name]
                dropped.append(dotted((*path, name)))
        return FrozenDict(result) if isinstance(statistics, FrozenDict) else result

    matching = jax.tree.map_with_path(as_saved, target, is_leaf=_is_a_layers_statistics)
    restored = serialization.from_state_dict(matching, state)
    if dropped:
        warn(
            f"restore drops the target's {listing(dropped, 3)}, which the checkpoint lacks. To "
            "have them, call freeze or accumulate after restoring.",
            UserWarning,
        )
    return restored


def _is_a_layers_statistics(node: object) -> bool:
    return kind_of_statistics(node) is not None
