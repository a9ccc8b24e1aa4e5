"""Whole models, written once for any contender's norms, and their training step.

Each starts with a projection, so that every norm has a full backward pass. Besides the contenders
of `jax_layers`, there are "none", which leaves the norms out, and these, on Flax's own layers:

- "rewritten": `normjax.rewrite(loss)`;
- "recomputed": `normjax.rewrite(loss, recompute=True)`;
- "checkpointed": `jax.checkpoint` on each block, saving its products and convolutions;
- "monitored": `normjax.monitor_grad(loss)`, whose readings the step returns;
- "FILE.py:NAME": `NAME(loss)` stands in for `jax.grad(loss, has_aux=True)`.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import normjax
from experiments.benchmarks import jax_layers
from experiments.benchmarks.jax_layers import Arrays
from experiments.benchmarks.rows import Network, wraps_flax
from normjax import _user_code

_OUTPUTS = 16


class _Model(nn.Module):
    """A stem, some blocks and a head. A block may read `time`, a diffusion model's embedding."""

    contender: str
    dtype: str
    blocks: int = 1
    scanned: bool = False
    checkpointed: bool = False
    activations: jax.sharding.Sharding | None = None  # or else the compiler chooses

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        time: Any = x[:, :1, :1] if x.ndim == 4 else None  # one pixel stands in for it
        x = self.stem(x)
        policy = jax.checkpoint_policies.dots_saveable if self.checkpointed else None
        if self.scanned:
            scan = nn.scan(
                nn.remat(type(self).scanned_block, prevent_cse=False, policy=policy),
                variable_axes={"params": 0, "batch_stats": 0},
                split_rngs={"params": True},
                in_axes=nn.broadcast,
                length=self.blocks,
            )
            x, _ = scan(self.copy(name="blocks"), x, time)
        else:
            block = nn.remat(_block, policy=policy) if self.checkpointed else _block
            for _ in range(self.blocks):
                x = block(self, x, time)
        return self.head(x)

    @nn.compact
    def scanned_block(self, x: jax.Array, time: jax.Array) -> tuple[jax.Array, None]:
        return self.pinned(self.block(self.pinned(x), time)), None

    @nn.nowrap
    def pinned(self, x: jax.Array) -> jax.Array:
        if self.activations is None:
            return x
        return jax.lax.with_sharding_constraint(x, self.activations)

    @nn.nowrap
    def stem(self, x: jax.Array) -> jax.Array:
        return x

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        raise NotImplementedError

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return self.dense(_OUTPUTS, x)

    @nn.nowrap
    def norm(self, kind: str, x: jax.Array, **options: int) -> jax.Array:
        if self.contender == "none":
            return x
        if kind == "batch":
            options["use_running_average"] = False
        return jax_layers.module(self.contender, kind, dtype=self.dtype, **options)(x)

    @nn.nowrap
    def dense(self, width: int, x: jax.Array, bias: bool = True) -> jax.Array:
        return self.pinned(nn.Dense(width, use_bias=bias, dtype=self.dtype)(x))

    @nn.nowrap
    def conv(self, width: int, size: int, x: jax.Array, bias: bool = True) -> jax.Array:
        return self.pinned(nn.Conv(width, (size, size), use_bias=bias, dtype=self.dtype)(x))


def _block(model: _Model, x: jax.Array, time: Any) -> jax.Array:
    return model.block(x, time)


class Decoder(_Model):
    """RMS norm before causal attention and before a gated MLP, and on queries and keys."""

    @nn.nowrap
    def stem(self, x: jax.Array) -> jax.Array:
        return self.dense(x.shape[-1], x, bias=False)

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        x += self.attention(self.norm("rms", x), qk_norm=True)
        return x + self.gated_mlp(self.norm("rms", x))

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return self.dense(_OUTPUTS, self.norm("rms", x), bias=False)

    @nn.nowrap
    def attention(self, x: jax.Array, qk_norm: bool) -> jax.Array:
        batch, length, width = x.shape
        heads = (batch, length, max(width // 128, 4), -1)
        q, k, v = (self.dense(width, x, bias=False).reshape(heads) for _ in range(3))
        if qk_norm:
            q, k = self.norm("rms", q), self.norm("rms", k)
        attended = nn.dot_product_attention(q, k, v, mask=jnp.tri(length, dtype=bool))
        return self.dense(width, attended.reshape(x.shape), bias=False)

    @nn.nowrap
    def gated_mlp(self, x: jax.Array) -> jax.Array:
        width = x.shape[-1]
        gate, up = (self.dense(3 * width, x, bias=False) for _ in range(2))
        return self.dense(width, nn.silu(gate) * up, bias=False)


class SandwichDecoder(Decoder):
    """RMS norm before and after attention and the MLP, as in Gemma 2."""

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        x += self.norm("rms", self.attention(self.norm("rms", x), qk_norm=False))
        return x + self.norm("rms", self.gated_mlp(self.norm("rms", x)))


class VisionTransformer(_Model):
    @nn.nowrap
    def stem(self, x: jax.Array) -> jax.Array:
        return self.dense(x.shape[-1], x)

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        width = x.shape[-1]
        attention = nn.MultiHeadDotProductAttention(max(width // 64, 1), dtype=self.dtype)
        x += attention(self.norm("layer", x))
        return x + self.dense(width, nn.gelu(self.dense(4 * width, self.norm("layer", x))))

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return self.dense(_OUTPUTS, self.norm("layer", x).mean(1))


class BottleneckResNet(_Model):
    blocks: int = 2

    @nn.nowrap
    def stem(self, x: jax.Array) -> jax.Array:
        return self.conv(x.shape[-1], 1, x, bias=False)

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = nn.relu(self.norm("batch", self.conv(width // 4, 1, x, bias=False)))
        h = nn.relu(self.norm("batch", self.conv(width // 4, 3, h, bias=False)))
        return nn.relu(x + self.norm("batch", self.conv(width, 1, h, bias=False)))

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return self.dense(_OUTPUTS, x.mean((1, 2)))


class UNet(_Model):
    """A diffusion model's residual blocks, which add the time before their second norm."""

    @nn.nowrap
    def stem(self, x: jax.Array) -> jax.Array:
        return self.conv(x.shape[-1], 1, x)

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        width = x.shape[-1]
        h = self.conv(width, 3, nn.silu(self.norm("group", x))) + self.dense(width, time)
        return x + self.conv(width, 3, nn.silu(self.norm("group", h)))

    @nn.nowrap
    def head(self, x: jax.Array) -> jax.Array:
        return self.conv(_OUTPUTS, 1, nn.silu(self.norm("group", x)))


class ModulatedUNet(UNet):
    """The time scales and shifts the second norm's output. The norms have 8 groups."""

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        width = x.shape[-1]
        scale, shift = jnp.split(self.dense(2 * width, time), 2, axis=-1)
        h = self.conv(width, 3, nn.silu(self.norm("group", x, num_groups=8)))
        h = self.norm("group", h, num_groups=8) * (1 + scale) + shift
        return x + self.conv(width, 3, nn.silu(h))


class Mlp(_Model):
    blocks: int = 3
    kinds: tuple[str, ...] = ("layer",)  # the norms of a block

    @nn.nowrap
    def block(self, x: jax.Array, time: jax.Array) -> jax.Array:
        for kind in self.kinds:
            x = nn.relu(self.norm(kind, self.dense(x.shape[-1], x)))
        return x


MODELS: dict[str, type[_Model]] = {
    "decoder": Decoder,
    "sandwich": SandwichDecoder,
    "vit": VisionTransformer,
    "resnet": BottleneckResNet,
    "unet": UNet,
    "modulated": ModulatedUNet,
    "mlp": Mlp,
}


def training_step(
    network: Network, contender: str, **fields: Any
) -> tuple[Callable[[Arrays], Any], Arrays]:
    """A step of gradient descent on the squared error, and the types of its inputs."""
    if network.blocks is not None:
        fields["blocks"] = network.blocks
    model = MODELS[network.model](
        "flax" if wraps_flax(contender) else contender,
        network.dtype,
        scanned=network.scanned,
        checkpointed=contender == "checkpointed",
        **fields,
    )
    optimizer = optax.sgd(0.01)

    def loss(params: Any, state: Any, x: jax.Array, target: jax.Array) -> tuple[jax.Array, Any]:
        y: Any
        y, state = model.apply({"params": params, **state}, x, mutable=["batch_stats"])
        return optax.squared_error(y.astype(jnp.float32), target).mean(), state

    def step(inputs: Arrays) -> Any:
        params = inputs["params"]
        gradients, state = _gradient(loss, contender)(
            params, inputs["state"], inputs["x"], inputs["target"]
        )
        updates, _ = optimizer.update(gradients, optimizer.init(params))
        return optax.apply_updates(params, updates), state

    x = jax.ShapeDtypeStruct(network.shape, jnp.dtype(network.dtype))
    y, state = jax.eval_shape(lambda x: model.init_with_output(jax.random.key(0), x), x)
    target = jax.ShapeDtypeStruct(y.shape, jnp.float32)
    return step, {"params": state.pop("params"), "state": state, "x": x, "target": target}


def _gradient(loss: Callable[..., Any], contender: str) -> Callable[..., Any]:
    if ":" in contender:
        users_gradient: Any = _user_code.find(contender).value
        return users_gradient(loss)
    if contender == "monitored":
        return functools.partial(_monitored, loss)
    if contender == "rewritten":
        loss = normjax.rewrite(loss)
    if contender == "recomputed":
        loss = normjax.rewrite(loss, recompute=True)
    return jax.grad(loss, has_aux=True)


def _monitored(loss: Callable[..., Any], *args: Any) -> tuple[Any, Any]:
    ((_, state), gradients), readings = normjax.monitor_grad(loss, has_aux=True)(*args)
    return gradients, (state, readings)
