"""Loads a pretrained BERT into a scanned NNX model, and compares it with PyTorch's own run."""

import argparse
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from flax import nnx
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer, BertModel

import normjax.nnx
from normjax.interop import LoadReport, export_torch_model, load_torch_model

TOLERANCE = 1e-4
SENTENCES = ["A checkpoint holds tensors, but not conventions.", "Epsilon is one of them."]
NAMES = {
    "word": "embeddings.word_embeddings",
    "position": "embeddings.position_embeddings",
    "token_type": "embeddings.token_type_embeddings",
    "norm": "embeddings.LayerNorm",
    "blocks": "encoder.layer",
    "*.attention": "*.attention.self",
    "*.attention.out": "*.attention.output.dense",
    "*.norm1": "*.attention.output.LayerNorm",
    "*.up": "*.intermediate.dense",
    "*.down": "*.output.dense",
    "*.norm2": "*.output.LayerNorm",
    "pooler": "pooler.dense",
}


class Block(nnx.Module):
    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, heads = config.hidden_size, config.num_attention_heads
        self.attention = nnx.MultiHeadAttention(heads, width, decode=False, rngs=rngs)
        self.norm1 = normjax.nnx.LayerNorm(width, rngs=rngs)
        self.up = nnx.Linear(width, config.intermediate_size, rngs=rngs)
        self.down = nnx.Linear(config.intermediate_size, width, rngs=rngs)
        self.norm2 = normjax.nnx.LayerNorm(width, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.norm1(x + self.attention(x, mask=mask[:, None, None]))
        return self.norm2(x + self.down(nnx.gelu(self.up(x), approximate=False)))


class Bert(nnx.Module):
    """Maps tokens and their mask, `[batch, length]`, to the last hidden state and its pooling."""

    def __init__(self, config: Any, rngs: nnx.Rngs) -> None:
        width, depth = config.hidden_size, config.num_hidden_layers
        self.word = nnx.Embed(config.vocab_size, width, rngs=rngs)
        self.position = nnx.Embed(config.max_position_embeddings, width, rngs=rngs)
        self.token_type = nnx.Embed(config.type_vocab_size, width, rngs=rngs)
        self.norm = normjax.nnx.LayerNorm(width, rngs=rngs)
        keys = jax.random.split(rngs(), depth)
        self.blocks = nnx.vmap(lambda key: Block(config, nnx.Rngs(key)))(keys)
        self.pooler = nnx.Linear(width, width, rngs=rngs)

    def __call__(self, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, jax.Array]:
        places = self.position(jnp.arange(tokens.shape[1]))
        x = self.norm(self.word(tokens) + self.token_type(jnp.zeros_like(tokens)) + places)
        scan = nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        x = scan(lambda block, x: block(x, mask))(self.blocks, x)
        return x, jnp.tanh(self.pooler(x[:, 0]))


def from_torch(config: Any, checkpoint: str | Path) -> tuple[Bert, LoadReport]:
    model = nnx.eval_shape(lambda: Bert(config, nnx.Rngs(0)))
    return model, load_torch_model(model, checkpoint, rename=NAMES, eps=config.layer_norm_eps)


def output_error(model: Bert, reference: Any, tokens: np.ndarray, mask: np.ndarray) -> float:
    """The largest difference from PyTorch in either output, as a share of that output's range."""
    with torch.no_grad():
        expected = reference.eval()(torch.tensor(tokens), torch.tensor(mask)).to_tuple()
    actual = nnx.jit(Bert.__call__)(model, jnp.asarray(tokens), jnp.asarray(mask))
    pairs = zip(actual, (tensor.numpy() for tensor in expected), strict=True)
    return max(float(np.abs(ours - theirs).max() / np.ptp(theirs)) for ours, theirs in pairs)


def exports_unchanged(model: Bert, reference: Any) -> bool:
    ours, theirs = export_torch_model(model, rename=NAMES)[0], reference.state_dict()
    return ours.keys() == theirs.keys() and all(np.array_equal(ours[k], theirs[k]) for k in ours)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m experiments.bert", description=__doc__)
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a hub name or a folder"
    )
    folder = name = parser.parse_args().model
    try:
        if not Path(name).is_dir():
            folder = snapshot_download(name, allow_patterns=["*.safetensors", "*.json", "*.txt"])
        reference = BertModel.from_pretrained(folder)
        batch = AutoTokenizer.from_pretrained(folder)(SENTENCES, padding=True, return_tensors="np")
        model, report = from_torch(reference.config, folder)
    except (OSError, KeyError, ValueError) as cause:
        parser.error(f"cannot load {name} as a BertModel: {cause}")
    error = output_error(model, reference, batch["input_ids"], batch["attention_mask"])
    unchanged = exports_unchanged(model, reference)
    print(report)
    print(f"Outputs, difference from PyTorch over their range: {error:.1e} (limit {TOLERANCE:.0e})")
    print(f"The export equals PyTorch's state dict: {unchanged}")
    return 0 if unchanged and error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
