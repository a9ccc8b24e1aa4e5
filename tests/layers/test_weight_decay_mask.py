import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx
from flax.traverse_util import flatten_dict

import normjax.linen
import normjax.nnx
from normjax.optim import weight_decay_mask

from .helpers import KEY, arrays


def names(tree, chosen):
    return {"/".join(map(str, path)) for path, v in flatten_dict(tree).items() if chosen(v)}


def spared(mask):
    return names(mask, lambda decay: not decay)


class Gain(nnx.Module):
    def __init__(self):
        self.scale = nnx.Param(jnp.ones(2))


class Model(nnx.Module):
    """Names and ranks that mislead."""

    def __init__(self):
        rngs, ones = nnx.Rngs(0), nnx.initializers.ones
        self.ln = nnx.LayerNorm(2, bias_init=ones, rngs=rngs)
        self.norm = nnx.Linear(2, 2, bias_init=ones, rngs=rngs)
        self.stack = nnx.vmap(lambda _: normjax.nnx.RMSNorm(2, rngs=nnx.Rngs(0)))(jnp.arange(3))
        self.more = nnx.List([Gain(), normjax.nnx.BatchNorm(2, use_bias=False, rngs=rngs)])


NORMS = {"ln/scale", "ln/bias", "stack/scale", "more/1/scale"}


@pytest.mark.parametrize(
    ("wrt", "decayed"),
    [
        (nnx.Param, {"norm/kernel", "norm/bias", "more/0/scale"}),
        (nnx.All(nnx.Param, nnx.PathContains("more")), {"more/0/scale"}),
    ],
)
def test_nnx_optimizer_decays_all_but_the_norms(wrt, decayed):
    model = Model()
    before = arrays(model)
    tx = optax.adamw(0.1, weight_decay=1.0, mask=weight_decay_mask(model))
    zeros = jax.tree.map(np.zeros_like, nnx.state(model, wrt))
    nnx.jit(nnx.Optimizer.update)(nnx.Optimizer(model, tx, wrt=wrt), model, zeros)
    assert names(jax.tree.map(np.subtract, arrays(model), before), np.any) == decayed


def test_nnx_options_on_an_abstract_model():
    model = nnx.eval_shape(Model)
    params = arrays(model, nnx.Param)
    assert spared(weight_decay_mask(model)(params)) == NORMS
    assert spared(weight_decay_mask(model, decay_biases=False)(params)) == NORMS | {"norm/bias"}
    assert spared(weight_decay_mask(model, extra_norms=(Gain,))(params)) == NORMS | {"more/0/scale"}


def test_nnx_parameter_shared_with_a_norm():
    model = nnx.Dict(a=Gain(), b=nnx.RMSNorm(2, rngs=nnx.Rngs(0)))
    model.a.scale = model.b.scale
    assert weight_decay_mask(model)(arrays(model)) == {"a": {"scale": False}}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        boxed = nn.with_partitioning(nn.initializers.ones, (None,))
        return nn.Dense(2, name="norm")(normjax.linen.RMSNorm(scale_init=boxed, name="ln")(x)), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        x = nn.Dropout(0.1, deterministic=not train)(
            x * self.param("scale", nn.initializers.ones, 2)
        )
        x = nn.jit(nn.BatchNorm)(not train, name="first")(x)
        return nn.scan(
            nn.jit(nn.remat(Block)),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=3,
            metadata_params={nn.PARTITION_NAME: None},
        )(name="stack")(x, None)[0]


def test_linen_under_lifted_transformations():
    model, x = LinenModel(), jax.ShapeDtypeStruct((4, 2), jnp.float32)
    variables = jax.eval_shape(lambda x: model.init(KEY, x, train=True), x)
    norms = {"first/scale", "first/bias", "stack/ln/scale"}
    for _ in range(2):  # the second time, nn.jit has a trace in its cache
        mask = weight_decay_mask(model, x, train=True)
        assert spared(nn.meta.unbox(mask(variables["params"]))) == norms
    assert spared(nn.meta.unbox(mask(variables))) == {f"params/{name}" for name in norms} | {
        "batch_stats/first/mean",
        "batch_stats/first/var",
    }

    params = jax.tree.map(lambda a: np.ones(a.shape, a.dtype), variables["params"])
    tx = optax.adamw(0.1, weight_decay=1.0, mask=mask)
    updates, _ = jax.jit(lambda p: tx.update(jax.tree.map(jnp.zeros_like, p), tx.init(p), p))(
        params
    )
    assert names(nn.meta.unbox(updates), np.any) == {
        "scale",
        "stack/norm/kernel",
        "stack/norm/bias",
    }


def test_bad_arguments():
    model = nnx.eval_shape(Model)
    with pytest.raises(ValueError, match=r"no parameter 'other.kernel'"):
        weight_decay_mask(model)({"other": {"kernel": 1.0}})
    with pytest.raises(TypeError, match="Parameters alone"):
        weight_decay_mask(nnx.state(model))
    with pytest.raises(TypeError, match="Only a Linen model"):
        weight_decay_mask(model, decay_bias=False)
    with pytest.raises(TypeError, match=r"arguments that model\.init takes"):
        weight_decay_mask(LinenModel())


def test_linen_norms_in_a_shared_scope_with_broadcast_parameters():
    class Shared(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            norm = nn.RMSNorm()
            nn.share_scope(self, norm)
            return norm(x * self.param("gain", nn.initializers.ones, 2)), None

    model = nn.scan(Shared, variable_broadcast="params", split_rngs={"params": False}, length=2)()
    mask = weight_decay_mask(model, np.ones(2, np.float32), None)
    assert mask({"gain": 1.0, "scale": 1.0}) == {"gain": True, "scale": False}
