"""SmolLM2-135M in NNX, with no normjax in it, and what `normjax.monitor` sees in it.

`python -m experiments.smollm` downloads the weights (270 MB), prints the report and draws it.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from huggingface_hub import hf_hub_download
from safetensors.flax import load_file
from tokenizers import Tokenizer

import normjax

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = "Norms sit at the door of every block, so they see all that passes through a model."


class RMSNorm(nnx.Module):
    def __init__(self, weight: jax.Array, epsilon: float) -> None:
        self.weight, self.epsilon = nnx.Param(weight), epsilon

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        scale = jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + self.epsilon)
        return self.weight[...] * (wide * scale).astype(x.dtype)


class Blocks(nnx.Module):
    """Every block's weights, stacked."""

    def __init__(self, config: dict[str, Any], weights: dict[str, jax.Array]) -> None:
        def stacked(name: str) -> jax.Array:
            depths = range(config["num_hidden_layers"])
            return jnp.stack([weights[f"model.layers.{i}.{name}.weight"] for i in depths])

        epsilon = config["rms_norm_eps"]
        self.attention_norm = RMSNorm(stacked("input_layernorm"), epsilon)
        self.mlp_norm = RMSNorm(stacked("post_attention_layernorm"), epsilon)
        names = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
        self.matrices = nnx.Dict(
            {name.split(".")[1]: nnx.Param(stacked(f"{name}_proj")) for name in names}
        )
        self.head_size = config["hidden_size"] // config["num_attention_heads"]
        self.base = config["rope_theta"]

    def __call__(self, x: jax.Array) -> jax.Array:
        """One block, on one sequence."""

        def project(name: str, x: jax.Array) -> jax.Array:
            return x @ self.matrices[name][...].T

        h = self.attention_norm(x)
        q, k, v = (project(name, h).reshape(len(x), -1, self.head_size) for name in "qkv")
        h = jax.nn.dot_product_attention(self._rotated(q), self._rotated(k), v, is_causal=True)
        x += project("o", h.reshape(x.shape))
        h = self.mlp_norm(x)
        return x + project("down", jax.nn.silu(project("gate", h)) * project("up", h))

    def _rotated(self, x: jax.Array) -> jax.Array:
        rates = self.base ** -(jnp.arange(0, self.head_size, 2) / self.head_size)
        angles = jnp.arange(len(x))[:, None, None] * rates
        cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
        low, high = jnp.split(x, 2, -1)
        return jnp.concatenate([low * cos - high * sin, high * cos + low * sin], -1)


class Llama(nnx.Module):
    def __init__(self, config: dict[str, Any], weights: dict[str, jax.Array]) -> None:
        self.embedding = nnx.Param(weights["model.embed_tokens.weight"])
        self.blocks = Blocks(config, weights)
        self.final_norm = RMSNorm(weights["model.norm.weight"], config["rms_norm_eps"])

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """The logits of each next token."""
        through = nnx.scan(Blocks.__call__, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        x = through(self.blocks, self.embedding[tokens])
        return self.final_norm(x) @ self.embedding[...].T


def load(text: str = TEXT) -> tuple[Llama, jax.Array]:
    """The pretrained model in float32, and the text's tokens."""
    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text("utf-8"))
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    model = Llama(config, {name: each.astype(jnp.float32) for name, each in weights.items()})
    return model, jnp.array(tokenizer.encode(text).ids)


def main() -> None:
    parser = argparse.ArgumentParser("python -m experiments.smollm", description=__doc__)
    parser.add_argument("--text", default=TEXT)
    parser.add_argument("--picture", type=Path, help="where to save the plot")
    options = parser.parse_args()
    model, tokens = load(options.text)
    _, readings = normjax.monitor(model)(tokens)
    print(report := readings.report())
    if options.picture:
        report.plot().savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
