"""The three built-in models: a multilayer perceptron, a conv net and a transformer."""

import itertools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, cast

import jax
import jax.numpy as jnp
from flax import nnx

import normjax.nnx
from normjax.studies._models.norms import Layer, NormKeys, make_norm, with_norm

Activation = Callable[[jax.Array], jax.Array]


class Block(nnx.Module):
    """A dense or convolutional layer, a norm and an activation."""

    def __init__(self, linear: Layer, norm: Layer | None, activation: Activation) -> None:
        self.linear = linear
        self.norm = norm
        self.activation = activation

    def preactivation(self, x: jax.Array) -> jax.Array:
        x = self.linear(x)
        return x if self.norm is None else self.norm(x)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.activation(self.preactivation(x))


def _linear_options(norm: str, init_std: float | None) -> dict[str, Any]:
    init = nnx.initializers.normal(init_std) if init_std else nnx.initializers.lecun_normal()
    # These norms subtract each channel's mean, and a bias with it.
    return {"kernel_init": init, "use_bias": norm not in ("batch", "batch-renorm", "instance")}


class Mlp(nnx.Module):
    """A multilayer perceptron: blocks of a dense layer, a norm and an activation, then a head.

    Args:
        features: the number of values in one example, which is flattened.
        classes: the number of outputs.
        widths: the number of units of each block.
        norm: a name that a config's `model.norm` takes, such as "batch", "layer" or "none".
        activation: applied after each norm.
        init_std: the standard deviation of the initial weights. The default is LeCun normal.
        rngs: draws the initial weights, which are the same whatever the norm.
        **norm_options: `library`, which is `normjax.nnx` or `flax.nnx`, and a config's keys for
            the norms: `groups`, `momentum`, `debias`, `r_max`, `d_max`, `renorm_warmup_steps`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from normjax.studies import Mlp
        >>> model = Mlp(4, 3, widths=[8], norm="layer", rngs=nnx.Rngs(0))
        >>> nnx.jit(Mlp.__call__)(model, jnp.ones((2, 4))).shape
        (2, 3)
    """

    def __init__(
        self,
        features: int,
        classes: int,
        *,
        widths: Sequence[int] = (100, 100),
        norm: str = "batch",
        activation: Activation = jax.nn.relu,
        init_std: float | None = None,
        rngs: nnx.Rngs,
        **norm_options: Any,
    ) -> None:
        # The weights are drawn first, so that a seed gives the same ones whatever the norm.
        options = _linear_options(norm, init_std)
        linears = []
        for before, after in itertools.pairwise((features, *widths)):
            linears.append(nnx.Linear(before, after, **options, rngs=rngs.fork()))
        self.head = nnx.Linear(widths[-1], classes, **_linear_options("none", init_std), rngs=rngs)
        self.blocks = _blocks(linears, norm, activation, NormKeys(**norm_options), rngs)

    def prepare(self, x: jax.Array) -> jax.Array:
        """Flattens each example, as the first block needs."""
        return x.reshape(len(x), -1)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.prepare(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class ConvNet(nnx.Module):
    """A conv net: blocks of a 3x3 convolution, a norm and an activation, then a mean and a head.

    Its input has shape [batch, height, width, channels], or no last axis if there is one channel.

    Args:
        channels: of the input.
        classes: the number of outputs.
        widths: the number of channels of each block.
        stride: of every convolution but the first.
        first_stride: of the first convolution.
        norm: a name that a config's `model.norm` takes, such as "batch", "layer" or "none".
        activation: applied after each norm.
        init_std: the standard deviation of the initial weights. The default is LeCun normal.
        rngs: draws the initial weights, which are the same whatever the norm.
        **norm_options: `library`, which is `normjax.nnx` or `flax.nnx`, and a config's keys for
            the norms: `groups`, `momentum`, `debias`, `r_max`, `d_max`, `renorm_warmup_steps`.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from normjax.studies import ConvNet
        >>> model = ConvNet(3, 10, widths=[8], norm="group", rngs=nnx.Rngs(0))
        >>> nnx.jit(ConvNet.__call__)(model, jnp.ones((2, 6, 6, 3))).shape
        (2, 10)
    """

    def __init__(
        self,
        channels: int,
        classes: int,
        *,
        widths: Sequence[int] = (16, 32, 64),
        stride: int = 2,
        first_stride: int = 1,
        norm: str = "batch",
        activation: Activation = jax.nn.relu,
        init_std: float | None = None,
        rngs: nnx.Rngs,
        **norm_options: Any,
    ) -> None:
        options = _linear_options(norm, init_std)
        linears: list[nnx.Conv] = []
        for before, after in itertools.pairwise((channels, *widths)):
            strides = stride if linears else first_stride
            linears.append(nnx.Conv(before, after, (3, 3), strides, **options, rngs=rngs.fork()))
        self.head = nnx.Linear(widths[-1], classes, **_linear_options("none", init_std), rngs=rngs)
        self.blocks = _blocks(linears, norm, activation, NormKeys(**norm_options), rngs)

    def prepare(self, x: jax.Array) -> jax.Array:
        """Adds an axis of channels, if there is none."""
        return x[..., None] if x.ndim == 3 else x

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.prepare(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean(axis=(1, 2)))


def _blocks(
    linears: Sequence[nnx.Linear | nnx.Conv],
    norm: str,
    activation: Activation,
    keys: NormKeys,
    rngs: nnx.Rngs,
) -> nnx.List:
    blocks = []
    for linear in linears:
        layer, norm_layer = with_norm(norm, linear, keys, rngs)
        blocks.append(Block(layer, norm_layer, activation))
    return nnx.List(blocks)


class TransformerLayer(nnx.Module):
    """Causal self-attention and a feed-forward net, each with a residual and a norm."""

    def __init__(
        self, width: int, heads: int, norm: str, pre_norm: bool, keys: NormKeys, rngs: nnx.Rngs
    ) -> None:
        def dense(before: int, after: int) -> nnx.Linear:
            init = nnx.initializers.xavier_normal()
            return nnx.Linear(before, after, kernel_init=init, rngs=rngs)

        self.heads = heads
        self.pre_norm = pre_norm
        self.query_key_value = dense(width, 3 * width)
        self.project = dense(width, width)
        self.expand = dense(width, 4 * width)
        self.contract = dense(4 * width, width)
        self.attention_norm = cast(Layer, make_norm(norm, width, keys, rngs))
        self.feed_forward_norm = cast(Layer, make_norm(norm, width, keys, rngs))

    def attend(self, x: jax.Array) -> jax.Array:
        batch, length, _ = x.shape
        projected = self.query_key_value(x).reshape(batch, length, 3, self.heads, -1)
        query, key, value = jnp.unstack(projected, axis=2)
        attended = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        return self.project(attended.reshape(x.shape))

    def feed_forward(self, x: jax.Array) -> jax.Array:
        return self.contract(jax.nn.relu(self.expand(x)))

    def __call__(self, x: jax.Array) -> jax.Array:
        if self.pre_norm:
            x = x + self.attend(self.attention_norm(x))
            return x + self.feed_forward(self.feed_forward_norm(x))
        x = self.attention_norm(x + self.attend(x))
        return self.feed_forward_norm(x + self.feed_forward(x))


class Transformer(nnx.Module):
    """A causal transformer, which gives the logits of the next token at each position.

    Args:
        context: the greatest number of tokens in an example.
        vocabulary: the number of distinct tokens.
        width: of the residual stream. The feed-forward nets are four times as wide.
        depth: the number of layers.
        heads: of the attention. It must divide `width`.
        norm: "pre-layer" or "pre-rms" normalizes the input of each branch, and "post-layer" or
            "post-rms" the sum after it.
        library: where the norm layers come from: `normjax.nnx` or `flax.nnx`.
        rngs: draws the initial weights.

    Example:
        >>> import jax.numpy as jnp
        >>> from flax import nnx
        >>> from normjax.studies import Transformer
        >>> model = Transformer(4, 20, width=8, depth=1, rngs=nnx.Rngs(0))
        >>> nnx.jit(Transformer.__call__)(model, jnp.zeros((2, 4), int)).shape
        (2, 4, 20)
    """

    def __init__(
        self,
        context: int,
        vocabulary: int,
        *,
        width: int = 64,
        depth: int = 4,
        heads: int = 2,
        norm: str = "pre-layer",
        library: ModuleType = normjax.nnx,
        rngs: nnx.Rngs,
    ) -> None:
        place, _, norm = norm.partition("-")
        pre_norm = place == "pre"
        keys = NormKeys(library)
        # Token plus position has variance 1, as the output of a norm has.
        init = nnx.initializers.normal(math.sqrt(0.5))
        self.tokens = nnx.Embed(vocabulary, width, embedding_init=init, rngs=rngs)
        self.positions = nnx.Embed(context, width, embedding_init=init, rngs=rngs)
        self.head = nnx.Linear(width, vocabulary, rngs=rngs)
        self.layers = nnx.List(
            TransformerLayer(width, heads, norm, pre_norm, keys, rngs.fork()) for _ in range(depth)
        )
        self.final_norm = make_norm(norm if pre_norm else "none", width, keys, rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions.embedding[: tokens.shape[1]]
        for layer in self.layers:
            x = layer(x)
        return self.head(x if self.final_norm is None else self.final_norm(x))
