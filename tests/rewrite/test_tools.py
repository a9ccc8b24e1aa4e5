"""`convert` and `weight_decay_mask` on models with hand-written norms."""

import jax
import jax.numpy as jnp
import pytest
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx
from normjax.optim import weight_decay_mask
from tests.rewrite.helpers import layer, rms

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
X = jax.ShapeDtypeStruct((2, 4), jnp.float32)


class Whiten(nn.Module):
    @nn.compact
    def __call__(self, x):
        return (1 + self.param("weight", nn.initializers.zeros, 4)) * rms(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        modulated = layer(x) * nn.Dense(4, name="dense")(x[:1])
        return Whiten(name="whiten")(modulated), None


class Stack(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dropout(0.5, deterministic=not train)(nn.RMSNorm(name="flax")(x))
        axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
        return nn.scan(nn.remat(Block), length=2, **axes)(name="blocks")(x, None)[0]


class Steady(nnx.Module):
    def __init__(self):
        self.gain = self.twin = nnx.Param(jnp.ones(4))
        self.offset = nnx.Param(jnp.zeros(4))

    def __call__(self, x):
        return layer(x) * self.twin[...] + self.offset[...]


def abstract(make):
    return nnx.eval_shape(lambda: nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), *make()))


def init(model, *args):
    return jax.eval_shape(lambda x: model.init(jax.random.key(0), x, *args), X)


def test_convert_names_what_it_left():
    left = r"norms in `[^`]*helpers.py:\d+`, `blocks.whiten` as .* normjax.rewrite"
    with pytest.warns(UserWarning, match=left):
        normjax.linen.convert(Stack(), X, train=True)
    model = abstract(lambda: [Steady(), nnx.RMSNorm(4, rngs=nnx.Rngs(0))])
    with pytest.warns(UserWarning, match="norms in `layers.1` as .* normjax.rewrite"):
        normjax.nnx.convert(model, X)


def test_without_an_example_convert_runs_nothing_of_the_users():
    calls = []

    class ClipByNorm(nnx.Module):
        def __call__(self, x):
            calls.append(x)

    class Counted(nn.Module):
        def __call__(self, x):
            calls.append(x)
            return rms(x)

    model = abstract(lambda: [ClipByNorm(), nnx.RMSNorm(4, rngs=nnx.Rngs(0))])
    weight_decay_mask(normjax.nnx.convert(model))
    assert not calls
    init(normjax.linen.convert(nn.Sequential([Counted(), nn.RMSNorm()])))
    assert len(calls) == 1


def test_convert_says_when_it_changes_nothing():
    none, ours = "changes nothing: it found none.* normjax.rewrite", "nothing: .* normjax's already"
    with pytest.warns(UserWarning, match=none):
        normjax.nnx.convert(abstract(lambda: [Steady()]))
    with pytest.warns(UserWarning, match=ours):
        normjax.nnx.convert(normjax.nnx.RMSNorm(4, rngs=nnx.Rngs(0)))
    for norm, message in [(Whiten(), none), (normjax.linen.RMSNorm(), ours)]:
        model = nn.Sequential([norm])
        with pytest.warns(UserWarning, match=message):
            jax.eval_shape(normjax.linen.convert(model).apply, init(model), X)


def test_convert_is_silent_about_norms_that_are_ours():
    class Sound(nn.Module):
        @nn.compact
        def __call__(self, x):
            return normjax.rms_norm(x)

    class Outer(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.jit(nn.LayerNorm)()(Sound()(x))

    model = normjax.linen.convert(Outer(), X)
    for _ in range(2):  # the second time, nn.jit has the layer's trace in its cache
        jax.eval_shape(lambda variables, x: model.apply(variables, x), init(model), X)


def test_the_mask_of_a_linen_model():
    variables = init(Stack(), True)
    expected = {
        "blocks": {"dense": {"bias": True, "kernel": True}, "whiten": {"weight": False}},
        "flax": {"scale": False},
    }
    mask = weight_decay_mask(Stack(), X, train=True, hand_written=True)
    assert (mask(variables["params"]), mask(variables)) == (expected, {"params": expected})
    with pytest.warns(UserWarning, match="`blocks.whiten.weight`. .*hand_written=True"):
        mask = weight_decay_mask(Stack(), X, train=True)
    assert mask(variables["params"])["blocks"]["whiten"]["weight"]
    weight_decay_mask(Stack(), X, train=True, extra_norms=(Whiten,))
    with pytest.warns(UserWarning, match="no norm's weights to spare in Dense"):
        weight_decay_mask(nn.Dense(2), X)


def test_the_mask_of_an_nnx_model():
    model = abstract(lambda: [Steady()])
    mask = weight_decay_mask(model, X, hand_written=True)
    assert mask(nnx.to_pure_dict(nnx.state(model)))["layers"] == {
        0: {"bias": True, "kernel": True},
        1: {"gain": False, "offset": False},
    }
    with pytest.warns(UserWarning, match="hand-written norms: `layers.1"):
        weight_decay_mask(model, X)
    weight_decay_mask(model, extra_norms=(Steady,))
    with pytest.raises(TypeError, match="no example arguments"):
        weight_decay_mask(model, hand_written=True)
    with pytest.warns(UserWarning, match="no norm's weights"):
        weight_decay_mask(abstract(list))
