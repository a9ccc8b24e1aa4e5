"""Times one row with every contender."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from experiments.benchmarks import jax_layers
from experiments.benchmarks.data import Data, data_for
from experiments.benchmarks.rows import FORWARD, TRAINING, Row
from experiments.benchmarks.timing import Call, best_burst

_TORCH_COMPILERS = {"eager": None, "compiled": "inductor"}
_SHORT = 4 * 2**20  # bytes of x, up to which JAX's dispatch is a real share of a call
_REPEATS = 16  # of a short row within one program


def measure(row: Row, passes: Sequence[str], contenders: Sequence[str]) -> dict[str, Any]:
    """Seconds for each contender in each pass, and normjax's memory."""
    data = data_for(row)
    inputs = jax_layers.placed(row, data)
    found: dict[str, Any] = {"name": row.name, "bytes": row.nbytes}
    for which in passes:
        timed = dataclasses.replace(row, frozen=row.norm == "batch" and which == FORWARD)
        calls: dict[str, Call] = {}
        for name in contenders:
            if name in _TORCH_COMPILERS:
                calls |= _torch_calls(timed, which, name, data)
            else:
                calls[name] = waiting(_program(timed, which, name), inputs)
        repeated = ("normjax", "flax") if row.nbytes <= _SHORT else ()
        for name in repeated:
            calls[f"{name}, in a program"] = waiting(
                _repeating(timed, which, name), inputs, _REPEATS
            )
        if which == TRAINING:
            calls["five-streams"] = _five_streams(row.nbytes)
        found[which] = seconds = best_burst(calls)
        for name in repeated:
            seconds[f"{name}, in a program"] /= _REPEATS
        for name in _TORCH_COMPILERS:
            if f"{name}, channels last" in seconds:
                seconds[name] = min(seconds[name], seconds.pop(f"{name}, channels last"))
    if TRAINING in passes:
        found |= {"streams": row.streams(TRAINING), "memory": _memory(row)}
    jax.clear_caches()
    return found


def scaling(small: Row) -> dict[str, float]:
    """What ten times the rows cost in training."""
    large = dataclasses.replace(small, shape=(10 * small.shape[0], *small.shape[1:]))
    calls, memory = {}, {}
    for name, row in (("small", small), ("large", large)):
        inputs = jax_layers.placed(row, data_for(row))
        calls[name] = waiting(_program(row, TRAINING, "normjax"), inputs)
        memory[name] = sum(_memory(row).values()) * row.nbytes
    seconds = best_burst(calls)
    return {
        "time": seconds["large"] / seconds["small"],
        "memory": memory["large"] / memory["small"],
    }


def waiting(function: Any, *args: Any) -> Call:
    """On a CPU a program's results are all ready at once."""
    return lambda: jax.tree.leaves(function(*args))[0].block_until_ready()


def _program(row: Row, which: str, contender: str) -> Any:
    return jax.jit(jax_layers.step(jax_layers.layer(row, contender), which))


def _repeating(row: Row, which: str, contender: str) -> Any:
    """One program that runs the pass many times, so that JAX dispatches once, as for a model."""
    step = jax_layers.step(jax_layers.layer(row, contender), which)

    def program(inputs: jax_layers.Inputs, repeats: int) -> Any:
        def blanks() -> Any:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(step, inputs))

        def once(index: jax.Array, _: Any) -> Any:
            # The branch is always taken. Without it, XLA would run the pass once, before the loop.
            return lax.cond(index < repeats, lambda: step(inputs), blanks)

        return lax.fori_loop(0, _REPEATS, once, blanks())

    return jax.jit(program)


def _torch_calls(row: Row, which: str, contender: str, data: Data) -> dict[str, Call]:
    """One for each order in memory that PyTorch offers."""
    from experiments.benchmarks import torch_layers

    names = [contender] + [f"{contender}, channels last"] * (len(row.shape) == 4)
    return {
        name: functools.partial(
            torch_layers.step(row, which, _TORCH_COMPILERS[contender]),
            torch_layers.placed(row, data, channels_last=name != contender),
        )
        for name in names
    }


def _memory(row: Row) -> dict[str, float]:
    """Bytes kept for the backward pass beside the parameters, and XLA's temporaries, over x's."""
    layer, inputs = jax_layers.layer(row, "normjax"), jax_layers.input_types(row)

    def size(tree: Any) -> int:
        return sum(each.size * each.dtype.itemsize for each in jax.tree.leaves(tree))

    def pull_back(operands: Any, constants: Any) -> Any:
        return jax.vjp(lambda operands: layer(operands, constants)[0], operands)[1]

    kept = jax.eval_shape(pull_back, inputs["operands"], inputs["constants"])
    parameters = [each for each in inputs["operands"].values() if each.ndim == 1]
    analysis = _program(row, TRAINING, "normjax").lower(inputs).compile().memory_analysis()
    return {
        "kept": (size(kept) - size(parameters)) / row.nbytes,
        "temporary": analysis.temp_size_in_bytes / row.nbytes,
    }


def _five_streams(nbytes: int) -> Call:
    """Moves five times `nbytes`, as a forward and a backward pass must."""
    x, dy = (jax.device_put(np.full(nbytes // 4, value, np.float32)) for value in (1, 2))
    copy, add = jax.jit(lambda x: x + 1), jax.jit(lambda x, dy: x + dy)
    return lambda: (copy(x).block_until_ready(), add(x, dy).block_until_ready())
