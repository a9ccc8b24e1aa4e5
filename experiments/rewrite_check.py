"""Checks `normjax.rewrite` on transformers' Flax models, and counts the CPU time of its tracing.

The models are tiny, with random weights. They need transformers 4.57, the last release with Flax
models, and so an environment of their own: see docs/evidence/rewrite.md.
"""

import argparse
import collections
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import normjax
from experiments.benchmarks import networks, report
from experiments.benchmarks.rows import Network

_TOLERANCE = 1e-4  # of float32 results through two blocks, relative to the largest
_DECODER = {
    **{"vocab_size": 32, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2},
    **{"num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": 16},
}
_MODELS: dict[str, dict[str, Any]] = {
    "T5": {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2, "num_heads": 2},
    "Llama": _DECODER,
    "Gemma": _DECODER | {"head_dim": 8, "hidden_activation": "gelu_pytorch_tanh"},
    "GPT2": {"vocab_size": 32, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2},
    "ResNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 1]},
}


def main() -> int:
    parser = argparse.ArgumentParser("python -m experiments.rewrite_check", description=__doc__)
    parser.add_argument("part", choices=["transformers", "tracing"])
    if parser.parse_args().part == "tracing":
        print(_tracing())
        return 0
    import transformers

    if not hasattr(transformers, "FlaxT5Model"):
        parser.error(f"transformers {transformers.__version__} has no Flax models. Install 4.57.")
    _restore_clip_keywords()
    rows = [_compare(transformers, name) for name in _MODELS]
    header = ["model", "norm layers", "found", "skipped", "steps", "outputs", "gradients"]
    print(report.table(header, [cells for cells, _ in rows]))
    return int(not all(passed for _, passed in rows))


def _restore_clip_keywords() -> None:
    """transformers 4.57 calls `jnp.clip` with NumPy's old keywords, which JAX has dropped."""
    clip = jnp.clip

    def either(x: Any, *bounds: Any, **keywords: Any) -> jax.Array:
        return clip(x, *bounds, **{key.removeprefix("a_"): v for key, v in keywords.items()})

    jnp.clip = either  # type: ignore[assignment]


def _compare(transformers: Any, name: str) -> tuple[list[str], bool]:
    config = getattr(transformers, f"{name}Config")(**_MODELS[name])
    model = getattr(transformers, f"Flax{name}Model")(config, _do_init=False)
    random = np.random.default_rng(0)
    tokens = random.integers(32, size=(2, 6))
    images = random.normal(size=(4, 3, 32, 32)).astype(np.float32)
    params = jax.tree.map(
        lambda each: random.normal(0, 0.3, each.shape).astype(each.dtype), model.params_shape_tree
    )

    def forward(params: Any) -> tuple[jax.Array, Any]:
        if name == "ResNet":
            outputs, state = model(images, params=params, train=True)
            return outputs.last_hidden_state, state
        extra = {"decoder_input_ids": tokens} if name == "T5" else {}
        return model(tokens, params=params, **extra).last_hidden_state, None

    def run(function: Callable[..., Any], params: Any) -> Any:
        y, pull_back, state = jax.vjp(function, params, has_aux=True)
        return (y, state), pull_back(jnp.cos(jnp.arange(y.size, dtype=y.dtype)).reshape(y.shape))

    compiled = jax.jit(run, static_argnums=0)
    ours, theirs = (compiled(each, params) for each in (normjax.rewrite(forward), forward))
    errors = [_error(*pair) for pair in zip(ours, theirs, strict=True)]
    found = normjax.find_norms(forward, params)
    names = (jax.tree_util.keystr(path).lower() for path, _ in jax.tree.leaves_with_path(params))
    layers = sum(
        ("norm" in each or "ln_" in each) and each.endswith(("'scale']", "'weight']"))
        for each in names
    )
    steps = collections.Counter(step for site in found.found for step in site.steps)
    counts = (layers, len(found.found), len(found.skipped))
    cells = [name, *map(str, counts), ", ".join(f"{n} {step}" for step, n in steps.items())]
    passed = layers == len(found.found) and all(each < _TOLERANCE for each in errors)
    return cells + [f"{each:.0e}" for each in errors], passed


def _error(ours: Any, theirs: Any) -> float:
    a, b = (np.concatenate([*map(np.ravel, jax.tree.leaves(each))]) for each in (ours, theirs))
    return float(np.abs(a - b).max() / np.abs(b).max())


def _tracing() -> str:
    """The lesser CPU time of two, with JAX's caches cleared, to trace a training step."""
    rows = []
    for model, shape, sizes in (
        ("mlp", (32, 64), {"blocks": 50, "kinds": ("batch", "layer")}),
        ("decoder", (2, 16, 64), {"blocks": 25}),
        ("resnet", (2, 8, 8, 16), {"blocks": 34}),
    ):
        best = dict.fromkeys(("flax", "rewritten"), float("inf"))
        for contender in 2 * list(best):
            step, types = networks.training_step(Network(model, shape), contender, **sizes)
            jax.clear_caches()
            start = time.process_time()
            jax.jit(step).trace(types)
            best[contender] = min(best[contender], time.process_time() - start)
        norms = sum("Norm" in name for name in types["params"])
        rows.append([model, str(norms), *(f"{each:.2f}" for each in best.values())])
    return report.table(["model", "norms", "Flax, CPU seconds", "rewritten"], rows)


if __name__ == "__main__":
    sys.exit(main())
