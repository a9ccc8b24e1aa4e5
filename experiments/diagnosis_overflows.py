"""The diagnosis study's second part: overflows, planted at random depths of float16 transformers.

The transformers have random weights. A fault changes one weight, so where it must show is known.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import normjax.nnx

_DEPTH, _WIDTH, _LENGTH = 8, 32, 8
_HALF: dict[str, Any] = {"dtype": jnp.float16}


class HandWrittenNorm(nnx.Module):
    """An RMS norm that squares its input in float16, so it overflows from 256 on."""

    def __init__(self, width: int, *, dtype: Any, rngs: nnx.Rngs) -> None:
        self.scale = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        inverse = jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)
        return x * inverse * self.scale[...].astype(x.dtype)


NORMS: dict[str, Callable[..., Any]] = {
    "Flax's LayerNorm": nnx.LayerNorm,
    "normjax's RMSNorm": normjax.nnx.RMSNorm,
    "hand-written": HandWrittenNorm,
}


class Block(nnx.Module):
    def __init__(self, norm: str, rngs: nnx.Rngs) -> None:
        self.norm1, self.norm2 = (NORMS[norm](_WIDTH, **_HALF, rngs=rngs) for _ in range(2))
        # In float32, as JAX's attention does not run in float16 on a CPU.
        self.attention = nnx.MultiHeadAttention(2, _WIDTH, decode=False, rngs=rngs)
        self.up = nnx.Linear(_WIDTH, 2 * _WIDTH, **_HALF, rngs=rngs)
        self.down = nnx.Linear(2 * _WIDTH, _WIDTH, **_HALF, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        x += self.attention(self.norm1(x)).astype(x.dtype)
        return x + self.down(nnx.gelu(self.up(self.norm2(x))))


class Transformer(nnx.Module):
    """Its blocks run under `scan`, or one by one after `unroll`."""

    def __init__(self, norm: str, rngs: nnx.Rngs) -> None:
        keys = jax.random.split(rngs.params(), _DEPTH)
        self.blocks: Any = nnx.vmap(lambda key: Block(norm, nnx.Rngs(key)))(keys)
        self.last = NORMS[norm](_WIDTH, **_HALF, rngs=rngs)
        self.head = nnx.Linear(_WIDTH, _WIDTH, **_HALF, rngs=rngs)

    def unroll(self) -> None:
        graphdef, state = nnx.split(self.blocks)
        members = (jax.tree.map(lambda stack, i=i: stack[i], state) for i in range(_DEPTH))
        self.blocks = nnx.List(nnx.merge(graphdef, each) for each in members)

    def __call__(self, x: jax.Array) -> jax.Array:
        if isinstance(self.blocks, nnx.List):
            for block in self.blocks:
                x = block(x)
        else:
            x = nnx.scan(lambda x, block: block(x), out_axes=nnx.Carry)(x, self.blocks)
        return self.head(self.last(x))


class Fault(NamedTuple):
    """`plant` changes the block at a depth. `shows` is "norm2", "next", "output" or None."""

    name: str
    plant: Callable[[Transformer, int], None]
    shows: str | None
    only_by_hand: bool = False  # whether norms that square in float32 survive it


def _multiply(weight: nnx.Variable, where: Any, factor: float) -> None:
    weight.get_value()[where] *= factor


def _add_outlier(model: Transformer, depth: int, size: float) -> None:
    model.blocks.down.bias.get_value()[depth, 0] = size


FAULTS = [
    Fault("healthy", lambda model, depth: None, None),
    Fault("one channel jumps to 200", functools.partial(_add_outlier, size=200), None),
    Fault("one channel jumps to 24,000", functools.partial(_add_outlier, size=24e3), "next", True),
    Fault(
        "an MLP's output overflows", lambda m, d: _multiply(m.blocks.down.kernel, d, 1e5), "next"
    ),
    Fault(
        "a norm's output overflows", lambda m, d: _multiply(m.blocks.norm2.scale, d, 6e4), "norm2"
    ),
    Fault(
        "a NaN in attention's weights",
        lambda m, d: _multiply(m.blocks.attention.key.kernel, (d, 0, 0, 0), np.nan),
        "norm2",
    ),
    Fault("the logits overflow", lambda m, d: _multiply(m.head.kernel, ..., 1e5), "output"),
]


def due(fault: Fault, norm: str, depth: int, unrolled: bool) -> str | None:
    """The name of the first row at fault."""
    if fault.shows is None or (fault.only_by_hand and NORMS[norm] is not HandWrittenNorm):
        return None
    if fault.shows == "output":
        return "(output)"
    name, depth = ("norm2", depth) if fault.shows == "norm2" else ("norm1", depth + 1)
    if depth == _DEPTH:
        return "last"
    return f"blocks.{depth}.{name}" if unrolled else f"blocks.{name}[{depth}]"


@functools.partial(jax.jit, static_argnums=0)
def _built(norm: str, seed: int) -> Transformer:
    return Transformer(norm, nnx.Rngs(jax.random.key(seed)))


def outcomes(norm: str, seed: int) -> Iterator[tuple[Fault, str]]:
    """Each fault, with "right", "missed", "false alarm" or "wrong place"."""
    random, healthy = np.random.default_rng(seed), _built(norm, seed)
    batches = random.normal(size=(2, 4, _LENGTH, _WIDTH)).astype(np.float16)
    for fault in FAULTS:
        model, depth, unrolled = jax.tree.map(np.array, healthy), random.integers(_DEPTH), seed % 2
        fault.plant(model, int(depth))
        if unrolled:
            model.unroll()
        report = normjax.nnx.diagnose(model, batches, show=False)
        found = [layer.name for layer in report.layers if layer.cause]
        expected = due(fault, norm, int(depth), bool(unrolled))
        if expected is None:
            yield fault, "right" if report.ok else "false alarm"
        else:
            yield fault, "right" if found == [expected] else "wrong place" if found else "missed"


def table(seeds: range) -> dict[str, dict[str, collections.Counter[str]]]:
    """The count of each outcome, by fault and by norm."""
    counts = {fault.name: {norm: collections.Counter[str]() for norm in NORMS} for fault in FAULTS}
    for norm in NORMS:
        for seed in seeds:
            for fault, outcome in outcomes(norm, seed):
                counts[fault.name][norm][outcome] += 1
    return counts
