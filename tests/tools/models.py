"""One model that holds every row's layer, side by side, so that a tool runs once for them all.

Each layer is `block.ROW.layer`, and receives the output of a linear layer, `block.ROW.before`.
`NnxCase` and `LinenCase` give the two frameworks one interface.
"""

import dataclasses
import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx
from tests.tools.rows import CHANNELS, ROWS

ARRANGEMENTS = ("plain", "scan", "vmap", "shared", "partitioned", "bfloat16")
DEPTH = 2
ONES = jax.nn.initializers.ones  # unlike the default, it can be pickled


def layer_class(name, ours, flaxs, use_flaxs):
    return getattr(flaxs if use_flaxs and hasattr(flaxs, name) else ours, name)


class NnxBranch(nnx.Module):
    def __init__(self, name, arrangement, use_flaxs):
        row, rngs = ROWS[name], nnx.Rngs(0)
        cls = layer_class(name, normjax.nnx, nnx, use_flaxs)
        takes = inspect.signature(cls.__init__).parameters
        options, sharding = dict(row.options), {}
        if arrangement == "partitioned":
            sharding = {"kernel_metadata": {"out_sharding": (None, "model")}}
            if "scale_metadata" in takes:
                options["scale_metadata"] = {"out_sharding": ("model",)}

        def linear():
            return nnx.Linear(CHANNELS, CHANNELS, kernel_init=ONES, **sharding, rngs=rngs)

        given = {"num_features": CHANNELS, "rngs": rngs, "layer_instance": linear()}
        self.before = linear()
        self.layer = cls(**options, **{key: given[key] for key in given if key in takes})
        self.twin = self.layer if arrangement == "shared" else None

    def __call__(self, x):
        x = self.before(x)
        return self.layer(x) if self.twin is None else (self.layer(x) + self.twin(x)) / 2


class NnxModel(nnx.Module):
    def __init__(self, arrangement, use_flaxs):
        def block(_=None):
            return nnx.Dict({name: NnxBranch(name, arrangement, use_flaxs) for name in ROWS})

        self.arrangement = arrangement
        self.block = (
            nnx.vmap(block)(jnp.ones(DEPTH)) if arrangement in ("scan", "vmap") else block()
        )

    def __call__(self, x):
        def call(block):
            return {name: branch(x) for name, branch in block.items()}

        if self.arrangement in ("scan", "vmap"):
            return getattr(nnx, self.arrangement)(call, in_axes=0, out_axes=0)(self.block)
        return call(self.block)


class LinenBranch(nn.Module):
    row: str
    arrangement: str
    use_flaxs: bool
    train: bool

    def setup(self):
        cls = layer_class(self.row, normjax.linen, nn, self.use_flaxs)
        options, kernel_init = dict(ROWS[self.row].options), ONES
        if self.arrangement == "partitioned":
            kernel_init = nn.with_partitioning(ONES, (None, "model"))
            if hasattr(cls, "scale_init"):
                options["scale_init"] = nn.with_partitioning(ONES, ("model",))
        if hasattr(cls, "use_running_average"):
            options["use_running_average"] = not self.train
        if ROWS[self.row].wraps:
            options["layer_instance"] = nn.Dense(CHANNELS, kernel_init=kernel_init)
        self.before = nn.Dense(CHANNELS, kernel_init=kernel_init)
        self.layer = cls(**options)

    def __call__(self, x):
        mode = {"update_stats": self.train} if self.row == "SpectralNorm" else {}
        x = self.before(x)
        y = self.layer(x, **mode)
        return (y + self.layer(x, **mode)) / 2 if self.arrangement == "shared" else y


class LinenBlock(nn.Module):
    fields: tuple

    @nn.compact
    def __call__(self, carry, x):
        return carry, {name: LinenBranch(name, *self.fields, name=name)(x) for name in ROWS}


class LinenModel(nn.Module):
    arrangement: str
    use_flaxs: bool
    train: bool = False

    @nn.compact
    def __call__(self, x):
        block = LinenBlock
        stacked = {"variable_axes": {"params": 0, "batch_stats": 0}, "split_rngs": {"params": True}}
        if self.arrangement == "scan":
            block = nn.scan(block, **stacked, in_axes=nn.broadcast, length=DEPTH)
        elif self.arrangement == "vmap":
            block = nn.vmap(block, **stacked, in_axes=None, axis_size=DEPTH)
        return block((self.arrangement, self.use_flaxs, self.train), name="block")(None, x)[1]


def address(keys):
    """A leaf's row, "before" or "layer", and its variable's name, however they are nested."""
    path = [jax.tree_util.keystr((key,), simple=True) for key in keys]
    row, module, *rest = path[path.index("block") + 1 :]
    words = [word for word in re.findall(r"\w+", " ".join(rest)) if word != "value"]
    if "pool" in words:
        return row, module, f"pool {words[-1]}"
    return row, module, "scale" if "scales" in words else words[-1]


def leaves(tree):
    return {address(keys): leaf for keys, leaf in jax.tree.leaves_with_path(tree)}


@functools.cache
def starting_values(shapes):
    rng, values = np.random.default_rng(0), {}
    for key, shape in shapes:
        # Sixty-fourths, which bfloat16 holds exactly.
        values[key] = rng.integers(16, 96, shape) / 64 * (not key[2].endswith("_rest"))
    _, singular, vectors = np.linalg.svd(values["SpectralNorm", "layer", "kernel"])
    values["SpectralNorm", "layer", "u"] = np.abs(vectors[..., :1, :])
    values["SpectralNorm", "layer", "sigma"] = singular[..., 0]
    return values


def filled(shapes, arrangement):
    """The same values, whichever framework or classes made the shapes."""
    values = starting_values(tuple(sorted((key, x.shape) for key, x in leaves(shapes).items())))

    def fill(keys, leaf):
        key = address(keys)
        is_narrow = arrangement == "bfloat16" and key[2] in ("kernel", "scale", "bias")
        value = np.asarray(values[key], jnp.bfloat16 if is_narrow else leaf.dtype)
        if arrangement == "partitioned":
            spec = jax.P(*[None] * (value.ndim - 1), "model") if value.ndim else jax.P()
            return jax.device_put(value, jax.NamedSharding(jax.sharding.get_mesh(), spec))
        return jax.device_put(value)

    return jax.tree.map_with_path(fill, shapes)


@functools.cache
def nnx_shapes(arrangement, use_flaxs):
    def build():
        model = NnxModel(arrangement, use_flaxs)
        model.eval()
        return nnx.split(model)

    return jax.eval_shape(build)


@functools.cache
def linen_shapes(model):
    return jax.eval_shape(model.init, jax.random.key(0), np.ones((2, 3, CHANNELS), np.float32))


_call_nnx = nnx.jit(NnxModel.__call__)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _call_linen(model, mutable, variables, x):
    return model.apply(variables, x, mutable=mutable)


@dataclasses.dataclass
class NnxCase:
    arrangement: str
    model: nnx.Module
    api = normjax.nnx

    @classmethod
    def make(cls, arrangement, use_flaxs=False):
        graphdef, shapes = nnx_shapes(arrangement, use_flaxs)
        return cls(arrangement, nnx.merge(graphdef, filled(shapes, arrangement)))

    @property
    def state(self):
        return nnx.state(self.model)

    @state.setter
    def state(self, state):
        nnx.update(self.model, state)

    @property
    def parameters(self):
        return nnx.state(self.model, nnx.Param)

    @property
    def arguments(self):
        """What the tools that run a model take first."""
        return (self.model,)

    def run(self, x, train=False):
        self.model.train() if train else self.model.eval()
        return _call_nnx(self.model, x)

    def change(self, tool, *args):
        getattr(self.api, tool)(self.model, *args)

    def recalibrate(self, batches):
        self.api.recalibrate(self.model, batches)

    def replace(self, result):
        self.model = result


@dataclasses.dataclass
class LinenCase:
    arrangement: str
    model: nn.Module
    state: dict
    api = normjax.linen

    @classmethod
    def make(cls, arrangement, use_flaxs=False):
        # Flax's wrappers cannot initialize partitioned weights, and have the variables of ours.
        variables = filled(linen_shapes(LinenModel(arrangement, False)), arrangement)
        return cls(arrangement, LinenModel(arrangement, use_flaxs), variables)

    @property
    def parameters(self):
        return self.state["params"]

    @property
    def arguments(self):
        return self.model, self.state

    def run(self, x, train=False):
        if not train:
            return _call_linen(self.model, False, self.state, x)
        y, new = _call_linen(self.model.clone(train=True), "batch_stats", self.state, x)
        self.state = self.state | new
        return y

    def change(self, tool, *args):
        self.state = getattr(self.api, tool)(self.state, *args)

    def recalibrate(self, batches):
        self.state = self.api.recalibrate(self.model, self.state, batches)

    def replace(self, result):
        self.model, self.state = result
