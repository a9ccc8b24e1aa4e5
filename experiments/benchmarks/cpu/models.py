"""Whole models: training steps, compile time and eager calls."""

import time
from typing import Any

import jax
import numpy as np
from flax import nnx

import normjax.nnx
from experiments.benchmarks import networks
from experiments.benchmarks.cpu.layers import waiting
from experiments.benchmarks.rows import Network
from experiments.benchmarks.timing import best_burst, lower_quartile

Figures = dict[str, dict[str, float]]  # "seconds", and maybe "temporary" bytes, by contender

# As `networks` names them, with their titles in the report.
CONTENDERS = {
    "flax": "Flax",
    "normjax": "normjax's layers",
    "rewritten": "`rewrite`",
    "recomputed": "`recompute=True`",
    "checkpointed": "`jax.checkpoint`",
    "monitored": "`monitor_grad`",
    "none": "no norms",
}


def training_step(network: Network) -> Figures:
    """Seconds and temporary bytes, for each of `CONTENDERS`."""
    calls, temporary = {}, {}
    for contender in CONTENDERS:
        step, types = networks.training_step(network, contender)
        program: Any = jax.jit(step).lower(types).compile()
        calls[contender] = waiting(program, _random_like(types))
        temporary[contender] = program.memory_analysis().temp_size_in_bytes
    return {"seconds": lower_quartile(calls), "temporary": temporary}


def compile_time() -> Figures:
    """To trace, lower and compile the training step of a model with 50 norms."""
    best = dict.fromkeys(("normjax", "rewritten", "flax"), float("inf"))
    for contender in 2 * list(best):
        step, types = networks.training_step(
            Network("mlp", (32, 64)), contender, blocks=25, kinds=("batch", "layer")
        )
        jax.clear_caches()
        start = time.perf_counter()
        jax.jit(step).lower(types).compile()
        best[contender] = min(best[contender], time.perf_counter() - start)
    return {"seconds": best}


def eager_call(layer: str) -> Figures:
    """One call of an NNX layer outside `jit`."""
    x = _random_like(jax.ShapeDtypeStruct((32, 64), np.float32))
    libraries = {"normjax": normjax.nnx, "flax": nnx}
    calls = {
        name: waiting(getattr(library, layer)(64, rngs=nnx.Rngs(0)), x)
        for name, library in libraries.items()
    }
    return {"seconds": best_burst(calls)}


def _random_like(types: Any) -> Any:
    random = np.random.default_rng(0)

    def values(array: jax.ShapeDtypeStruct) -> jax.Array:
        return jax.device_put(random.normal(0, 0.1, array.shape).astype(array.dtype))

    return jax.tree.map(values, types)
