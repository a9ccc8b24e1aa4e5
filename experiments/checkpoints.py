"""Loads three pretrained checkpoints that are easy to get wrong, and compares with PyTorch's runs.

wav2vec2 has a weight norm along its kernel's width, DINOv2 an epsilon that is also Flax's default,
and SmolLM2 a norm whose weights look like offsets from 1 but are not.
"""

import argparse
import sys
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModel

import normjax.nnx
from normjax.interop import export_torch_model, load_torch_model

TOLERANCE = 1e-4
DINO_NAMES = {
    "patches": "embeddings.patch_embeddings.projection",
    "blocks": "encoder.layer",
    "*.attention": "*.attention.attention",
    "*.attention.out": "*.attention.output.dense",
    "*.fc*": "*.mlp.fc*",
    "*.gain*": "*.layer_scale*.lambda1",
}


class DinoBlock(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, epsilon = config.hidden_size, config.layer_norm_eps
        self.norm1 = normjax.nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        heads = config.num_attention_heads
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.gain1 = nnx.Param(jnp.ones(width))
        self.norm2 = normjax.nnx.LayerNorm(width, epsilon=epsilon, rngs=rngs)
        self.fc1 = nnx.Linear(width, config.mlp_ratio * width, rngs=rngs)
        self.fc2 = nnx.Linear(config.mlp_ratio * width, width, rngs=rngs)
        self.gain2 = nnx.Param(jnp.ones(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        x = x + self.gain1 * self.attention(self.norm1(x))
        return x + self.gain2 * self.fc2(nnx.gelu(self.fc1(self.norm2(x)), approximate=False))


class Dino(nnx.Module):
    """Maps one image of the size that DINOv2 was trained on to the last hidden state."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, patch = config.hidden_size, (config.patch_size, config.patch_size)
        tokens = 1 + (config.image_size // config.patch_size) ** 2
        self.patches = nnx.Conv(3, width, patch, patch, padding="VALID", rngs=rngs)
        self.embeddings = nnx.Dict(
            cls_token=nnx.Param(jnp.zeros((1, 1, width))),
            mask_token=nnx.Param(jnp.zeros((1, width))),
            position_embeddings=nnx.Param(jnp.zeros((1, tokens, width))),
        )
        keys = jax.random.split(rngs(), config.num_hidden_layers)
        self.blocks = nnx.vmap(lambda key: DinoBlock(config, nnx.Rngs(key)))(keys)
        self.layernorm = normjax.nnx.LayerNorm(width, epsilon=config.layer_norm_eps, rngs=rngs)

    def __call__(self, image: jax.Array) -> jax.Array:
        patches = self.patches(image).reshape(1, -1, self.patches.out_features)
        x = jnp.concatenate([self.embeddings["cls_token"][...], patches], axis=1)
        x = x + self.embeddings["position_embeddings"][...]
        scan = nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return self.layernorm(scan(DinoBlock.__call__)(self.blocks, x))


def download(name: str) -> str:
    return snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])


def difference(ours: Any, theirs: torch.Tensor) -> float:
    """The largest difference, as a share of the range of PyTorch's result."""
    expected = theirs.detach().numpy()
    return float(np.abs(np.asarray(ours) - expected).max() / np.ptp(expected))


def wav2vec2() -> dict[str, float]:
    folder = download("facebook/wav2vec2-base-960h")
    reference = AutoModel.from_pretrained(folder).encoder.pos_conv_embed.conv
    x = torch.randn(1, 50, reference.in_channels)
    expected = reference(x.mT).mT

    def convolution() -> nnx.Conv:
        sizes = (reference.in_channels, reference.out_channels, reference.kernel_size)
        options = {"padding": reference.padding, "feature_group_count": reference.groups}
        return nnx.Conv(*sizes, **options, rngs=nnx.Rngs(0))

    wrapped = normjax.nnx.WeightNorm(convolution(), feature_axes=0, rngs=nnx.Rngs(0))
    results, rename = {}, {"": "wav2vec2.encoder.pos_conv_embed.conv"}
    for name, layer in {"in a WeightNorm": wrapped, "in a plain Conv": convolution()}.items():
        with warnings.catch_warnings(action="error", category=UserWarning):
            load_torch_model(layer, folder, rename=rename, strict=False)
        results[f"wav2vec2's positional convolution, {name}"] = difference(
            layer(x.numpy()), expected
        )
    reference.load_state_dict(jax.tree.map(torch.from_numpy, export_torch_model(wrapped)[0]))
    results["the same, exported to PyTorch"] = difference(reference(x.mT).mT.detach(), expected)
    return results


def dinov2() -> dict[str, float]:
    folder = download("facebook/dinov2-small")
    reference = AutoModel.from_pretrained(folder)
    model = nnx.eval_shape(lambda: Dino(reference.config, nnx.Rngs(0)))
    with warnings.catch_warnings(action="error", category=UserWarning):
        load_torch_model(model, folder, rename=DINO_NAMES)
    size = reference.config.image_size
    image = torch.randn(1, size, size, 3)
    expected = reference(image.permute(0, 3, 1, 2)).last_hidden_state
    return {"DINOv2-small": difference(nnx.jit(Dino.__call__)(model, image.numpy()), expected)}


def smollm2() -> dict[str, float]:
    folder = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    config = AutoConfig.from_pretrained(folder)
    reference = AutoModel.from_pretrained(folder, dtype=torch.float32)
    theirs = {path: each for path, each in reference.named_modules() if path.endswith("norm")}
    width, rngs = config.hidden_size, nnx.Rngs(0)
    norms = nnx.List([normjax.nnx.RMSNorm(width, rngs=rngs) for _ in theirs])
    rename = {str(number): f"model.{path}" for number, path in enumerate(theirs)}
    with warnings.catch_warnings(action="error", category=UserWarning):
        load_torch_model(norms, folder, rename=rename, strict=False, eps=config.rms_norm_eps)
    x = torch.randn(4, width)
    pairs = zip(norms, theirs.values(), strict=True)
    worst = max(difference(ours(x.numpy()), torchs(x)) for ours, torchs in pairs)
    return {f"SmolLM2's {len(theirs)} norms": worst}


def main() -> int:
    argparse.ArgumentParser(
        prog="python -m experiments.checkpoints", description=__doc__
    ).parse_args()
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    results = wav2vec2() | dinov2() | smollm2()
    print(f"Difference from PyTorch over the output's range (limit {TOLERANCE:.0e}):")
    for name, value in results.items():
        print(f"  {name}: {value:.1e}")
    return 0 if all(value <= TOLERANCE for value in results.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
