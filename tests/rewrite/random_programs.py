"""Seeded programs of two norms or near misses, among whatever else models hold."""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, nn
from jax.ad_checkpoint import checkpoint_name

# Equal sizes let a misplaced axis go unnoticed by shapes.
SHAPES = [(4, 4, 4), (2, 6, 4), (1, 4, 6), (4, 4), (2, 2, 2, 4)]
FAULTS = ["outside", "n - 1", "stopped", "floor", "other mean", "other x", "misplaced", "sum"]
SQUARES = [jnp.square, lambda d: d * d, lambda d: d**2, lambda d: d**2.0, lambda d: abs(d) ** 2]
DIVISIONS = [
    lambda a, v: a * lax.rsqrt(v),
    lambda a, v: a / jnp.sqrt(v),
    lambda a, v: v**-0.5 * a,
    lambda a, v: a * (1 / v**0.5),
]
ACTIVATIONS = [nn.relu, nn.silu, nn.gelu, jnp.tanh, lambda z: z * nn.sigmoid(1.7 * z)]


MASKS = ["where", "finite", "boolean factor", "integer factor", "weights"]
COUNTS = [lambda n: n, lambda n: jnp.maximum(n, 1), lambda n: n + 0.01]
ENCLOSURES = ["jit", "shared jit", "checkpoint", "scan", "cond", "shard_map", "ref"]


def mesh():
    return jax.make_mesh((2,), ("i",), axis_types=(jax.sharding.AxisType.Auto,))


class Program:
    """Draws the same function each time that it is called.

    Attributes:
        norms: For each norm, what may keep it from being found: a fault, "hint" or None.
        hints: How many of its values have a name and a sharding constraint.
    """

    def __init__(self, seed):
        self.seed = seed
        draw = random.Random(seed)
        self.shape = draw.choice(SHAPES)
        self.enclosure = draw.choice(ENCLOSURES) if draw.random() < 0.5 else None
        if self.enclosure == "shard_map" and self.shape[0] == 1:
            self.enclosure = None
        self.bad_value = draw.choice([np.nan, np.inf, -np.inf]) if draw.random() < 0.3 else None

    def inputs(self):
        x, z = np.random.default_rng(self.seed).normal(size=(2, *self.shape))
        if self.bad_value is not None:
            x.flat[self.seed % x.size] = self.bad_value
        return x, z

    def __call__(self, x, z):
        def body(x, z):  # a new function each time, since JAX would keep its trace
            return self.body(x, z)

        match self.enclosure:
            case "jit":
                return jax.jit(body)(x, z)
            case "shared jit":
                block = jax.jit(body)
                return block(x, z), block(x[::-1], z)
            case "checkpoint":
                return jax.checkpoint(body)(x, z)
            case "scan":
                return lax.scan(lambda z, x: (jnp.cos(z), body(x, z)), z, jnp.stack([x, -x]))
            case "cond":
                return lax.cond(z.sum() < 99, body, lambda x, z: body(z, x), x, z)
            case "shard_map":
                return jax.shard_map(body, mesh=mesh(), in_specs=jax.P("i"), out_specs=jax.P("i"))(
                    x, z
                )
            case "ref":
                store = jax.new_ref(x)
                y, others = body(store[...], z)
                store[...] += y
                return store[...], others
        return body(x, z)

    def body(self, x, z):
        self.random, self.z = random.Random(-self.seed), z
        self.outputs, self.norms, self.hints, self.has_boolean_factor = [], [], 0, False
        for _ in range(2):
            x = self.after(self.norm(self.before(x)))
        return x, [jnp.ravel(each) for each in self.outputs]

    def maybe(self, chance):
        return self.random.random() < chance

    def seen(self, value):
        """The value, which may get another reader, or a hint."""
        if self.maybe(0.1):
            self.outputs.append(jnp.sin(value))
        if self.maybe(0.02) and self.enclosure != "shard_map":
            self.hints += 1
            value = lax.with_sharding_constraint(value, jax.NamedSharding(mesh(), jax.P()))
            value = checkpoint_name(value, f"hint {self.hints}.")
        return value

    def array(self, shape, full=0.3):
        """Something that broadcasts to the shape, and may depend on what came before."""
        if self.maybe(0.1):
            return self.random.choice([np.full(1, 0.7), np.linspace(1, 2, shape[-1]), 1.5])
        whole = self.maybe(full)
        index = tuple(slice(None if whole or self.maybe(0.4) else 1) for _ in shape)
        array = jnp.cos(self.z * self.random.uniform(1, 2)).reshape(shape)[index]
        if self.outputs and self.maybe(0.3) and self.bad_value is None:
            array += self.outputs[-1].sum() / 10
        return jnp.broadcast_to(array, shape) if self.maybe(0.2) else array

    def product(self, x):
        """A dense layer."""
        width = x.shape[-1]
        return x @ jnp.cos(np.arange(width**2).reshape(width, -1) + self.z.ravel()[:width]) / 2

    def before(self, x):
        other = self.array(x.shape, full=0.8)
        ways = [
            lambda: x,
            lambda: x + other,
            lambda: other + x,
            lambda: x * nn.silu(other),
            lambda: self.product(x) + self.z.ravel()[: x.shape[-1]],
        ]
        return self.seen(self.random.choice(ways)())

    def plain_mean(self, axes):
        def mean(x):
            count = math.prod(x.shape[axis] for axis in axes)
            ways = [
                lambda: x.mean(axes, keepdims=True),
                lambda: jnp.expand_dims(self.seen(x.sum(axes)) * (1 / count), axes),
                lambda: (x / count).sum(axes, keepdims=True),
                lambda: x.mean(axes[:1], keepdims=True).mean(axes, keepdims=True),
            ]
            local = self.random.choice(ways)()
            return self.seen(lax.pmean(local, "i") if is_pooled else local)

        is_pooled = self.enclosure == "shard_map" and self.maybe(0.5)
        return mean

    def masked_mean(self, x, axes):
        kind, divisor = self.random.choice(MASKS), self.random.choice(COUNTS)
        index = tuple(slice(None if a in axes or self.maybe(0.6) else 1) for a in range(x.ndim))
        level = jnp.sin(9 * self.z).reshape(x.shape)[index]
        keep = {
            "finite": lambda: jnp.isfinite(x),
            "integer factor": lambda: (level > -0.5).astype(int),
            "weights": lambda: jnp.maximum(level + 0.5, 0),
        }.get(kind, lambda: level > -0.5)()
        self.has_boolean_factor |= kind in ("boolean factor", "integer factor")

        def mean(x):
            if kind in ("where", "finite"):
                return self.seen(x.mean(axes, keepdims=True, where=keep))
            count = divisor(keep.sum(axes, keepdims=True))
            return self.seen((x * keep).sum(axes, keepdims=True) / count)

        return mean

    def variance(self, x, center, mean, axes, is_plain):
        square = self.random.choice(SQUARES)
        if center is None:
            return mean(square(x))
        ways = [
            lambda: mean(square(x - center)),
            lambda: mean(square(x)) - square(center),
            lambda: jnp.maximum(mean(x * x) - center * center, 0),
        ]
        if is_plain:
            ways.append(lambda: x.var(axes, keepdims=True))
        return self.random.choice(ways)()

    def norm(self, x):
        choice, shape, hints_before = self.random.choice, x.shape, self.hints
        fault = choice(FAULTS) if self.maybe(0.3) else None
        if self.maybe(0.3):
            x = x.reshape(*shape[:-1], 2, -1)
        if self.maybe(0.2):
            x = x.T
        long = [axis for axis, size in enumerate(x.shape) if size > 1]
        axes = tuple(sorted(self.random.sample(long, self.random.randint(1, len(long)))))
        count, is_masked = math.prod(x.shape[axis] for axis in axes), self.maybe(0.3)
        mean = self.masked_mean(x, axes) if is_masked else self.plain_mean(axes)
        center = mean(x) if self.maybe(0.7) or fault == "other mean" else None
        is_plain = not is_masked and self.enclosure != "shard_map"
        var = self.seen(self.variance(x, center, mean, axes, is_plain))
        spoiled = {
            "n - 1": lambda: var * (count / (count - 1)),
            "sum": lambda: var * count,
            "stopped": lambda: lax.stop_gradient(var),
            "floor": lambda: jnp.maximum(var, 0.8),
            "misplaced": lambda: var.T if x.shape == x.shape[::-1] else var,
        }
        var = spoiled.get(fault, lambda: var)()
        if fault == "other mean":
            center = x.mean(choice(long), keepdims=True)
        y, divide = x[::-1] if fault == "other x" else x, choice(DIVISIONS)
        if fault == "outside":
            y = (y if center is None else y - center) / (jnp.sqrt(var + 1e-3) + 0.1)
        elif center is not None and self.maybe(0.3):
            factor = self.seen(divide(self.array(x.shape), var + 0.1))
            y = y * factor + (self.array(x.shape) - center * factor)
        else:
            y = y if center is None else self.seen(y - center)
            y = divide(y * self.array(x.shape) if self.maybe(0.3) else y, var + 0.1)
        self.norms.append(fault or ("hint" if self.hints > hints_before else None))
        return self.seen(y).reshape(shape)

    def after(self, y):
        steps = [
            lambda y: y * self.array(y.shape),
            lambda y: self.array(y.shape) + y,
            lambda y: y * (1 + self.array(y.shape)),
            lambda y: y + self.array(y.shape, full=0.7),
            lambda y: y.swapaxes(0, -1).reshape(y.shape),
            self.random.choice(ACTIVATIONS),
            lambda y: nn.silu(self.array(y.shape, full=0.8)) * y,
            lambda y: self.product(y) + self.product(y.astype(float)),
        ]
        if self.maybe(0.3):
            self.random.shuffle(steps)
        for step in steps:
            y = self.seen(step(y)) if self.maybe(0.45) else y
        return y
