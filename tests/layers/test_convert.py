import copy
import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx

from .helpers import KEY, NAMES, arrays, assert_close, assert_same, grouped, sample, whiten

# Flax's layer norm is off by hundreds here, so a right answer shows that ours ran.
FAR = np.array([[10000.0, 10001.0, 10002.0]], np.float32)
RIGHT = whiten(FAR, 1)


def test_nnx_keeps_values_modes_and_the_original():
    rngs = nnx.Rngs(0)
    options = dict(scale_init=nnx.initializers.normal(1.0), epsilon=0.1, rngs=rngs)
    model = nnx.Sequential(*(getattr(nnx, name)(4, **grouped(name), **options) for name in NAMES))
    model.layers[0].mean[...] += 1
    model.layers[1].scale.set_metadata(note="kept")
    model.eval()
    before, x = arrays(model), sample((2, 3, 4))

    converted = normjax.nnx.convert(model, implementation="xla")
    assert [type(layer) for layer in converted.layers] == [getattr(normjax.nnx, n) for n in NAMES]
    assert {layer.implementation for layer in converted.layers} == {"xla"}
    assert converted.layers[1].scale.note == "kept"
    assert_same(arrays(converted), before)
    call = nnx.jit(lambda model: model(x))
    assert_close(call(converted), call(model), 2e-5)

    converted.train()
    converted.layers[0](x)
    assert [type(layer) for layer in model.layers] == [getattr(nnx, name) for name in NAMES]
    assert_same(arrays(model), before)


@pytest.mark.parametrize("name", NAMES)
def test_nnx_gives_the_layer_that_the_constructor_gives(name):
    ours, theirs = (
        getattr(api, name)(4, **grouped(name), rngs=nnx.Rngs(0)) for api in (normjax.nnx, nnx)
    )
    assert nnx.graphdef(normjax.nnx.convert(theirs)) == nnx.graphdef(ours)


def test_nnx_keeps_sharing_and_reaches_into_containers():
    class Model(nnx.Module):
        def __init__(self):
            self.first = nnx.LayerNorm(3, rngs=nnx.Rngs(0))
            self.rest = nnx.data({"pair": (self.first, nnx.LayerNorm(3, rngs=nnx.Rngs(0)))})

    model = normjax.nnx.convert(Model())
    assert model.first is model.rest["pair"][0]
    assert_close(model.rest["pair"][1](FAR), RIGHT)


def test_nnx_leaves_subclasses_and_says_so():
    class Mine(nnx.LayerNorm):
        pass

    ours = normjax.nnx.LayerNorm(3, activation="relu", rngs=nnx.Rngs(0))
    with pytest.warns(UserWarning, match=r"'layers.0' \(Mine\)\. "):
        model = normjax.nnx.convert(nnx.Sequential(Mine(3, rngs=nnx.Rngs(0)), ours))
    assert type(model.layers[0]) is Mine
    assert model.layers[1].activation == "relu"


class Compact(nn.Module):
    norm: type = nn.LayerNorm

    @nn.compact
    def __call__(self, x):
        return self.norm()(x)


class WithSetup(nn.Module):
    def setup(self):
        self.norm = nn.LayerNorm()

    def __call__(self, x):
        return self.encode(x)

    def encode(self, x):
        return self.norm(x)


class Subclass(nn.LayerNorm):
    activation: str = "its own business"

    @nn.compact
    def __call__(self, x):
        return super().__call__(x)


@pytest.mark.parametrize(
    "model",
    [
        nn.LayerNorm(),
        Compact(),
        WithSetup(),
        Compact(Subclass),
        Compact(nn.remat(nn.LayerNorm)),
        Compact(nn.jit(Compact)),
        nn.Sequential([nn.LayerNorm()]),
    ],
    ids=["root", "compact", "setup", "subclass", "remat", "jit", "field"],
)
def test_linen_converts_every_style_of_model(model):
    variables = model.init(KEY, FAR)
    wrong = model.apply(variables, FAR)
    assert np.abs(wrong - RIGHT).max() > 0.5
    converted = normjax.linen.convert(model)
    assert isinstance(converted, type(model))
    assert_same(converted.init(KEY, FAR), variables)
    assert_close(converted.apply(variables, FAR), RIGHT)
    assert_close(converted.bind(variables)(FAR), RIGHT)
    assert_same(model.apply(variables, FAR), wrong)


@pytest.mark.parametrize("method", ["encode", WithSetup.encode, lambda model, x: model.norm(x)])
def test_linen_converts_any_method(method):
    converted = normjax.linen.convert(WithSetup())
    y, variables = converted.init_with_output(KEY, FAR, method=method)
    assert_close((y, converted.apply(variables, FAR, method=method)), (RIGHT, RIGHT))


@pytest.mark.parametrize("inner", [Compact, WithSetup])
def test_linen_converts_a_submodule_under_its_own_name(inner):
    class Outer(nn.Module):
        convert: object
        field: nn.Module

        def setup(self):
            self.early = self.convert(inner())

        @nn.compact
        def __call__(self, x):
            return self.field(x), self.early(x), self.convert(inner())(x), inner()(x)

    plain = Outer(lambda module: module, inner())
    variables = plain.init(KEY, FAR)
    model = Outer(normjax.linen.convert, normjax.linen.convert(inner()))
    assert_same(model.init(KEY, FAR), variables)
    *converted, left = model.apply(variables, FAR)
    assert_close(converted, [RIGHT] * 3)
    assert_same(left, plain.apply(variables, FAR)[-1])


def test_linen_converts_all_five_layers():
    x = sample((2, 3, 4))
    for layer in [
        nn.BatchNorm(use_running_average=False),
        nn.LayerNorm(),
        nn.RMSNorm(),
        nn.GroupNorm(2),
        nn.InstanceNorm(),
    ]:
        with pytest.raises(ValueError, match="abacus"):
            jax.eval_shape(normjax.linen.convert(layer, implementation="abacus").init, KEY, x)


def test_linen_converted_models_compare_equal_as_static_arguments():
    first, second = (normjax.linen.convert(Compact()) for _ in range(2))
    assert first == second
    assert hash(first) == hash(second)
    assert first != Compact()


def test_each_convert_refuses_the_other_kind_of_model():
    with pytest.raises(TypeError, match=r"normjax\.nnx\.convert"):
        normjax.linen.convert(nnx.LayerNorm(3, rngs=nnx.Rngs(0)))
    with pytest.raises(TypeError, match=r"normjax\.linen"):
        normjax.nnx.convert(Compact())


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_linen_converted_models_can_be_copied(duplicate):
    once = normjax.linen.convert(WithSetup())
    variables = once.init(KEY, FAR)
    assert duplicate(once) == duplicate(normjax.linen.convert(once)) == once
    assert duplicate(normjax.linen.convert(once, implementation="xla")) != once
    assert_close(duplicate(once.apply)(variables, FAR), RIGHT)  # as a TrainState holds it
    assert_close(duplicate(nn.Sequential([once])).init_with_output(KEY, FAR)[0], RIGHT)


def test_converted_models_load_in_a_fresh_process():
    cloudpickle = pytest.importorskip("cloudpickle")

    class Local(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.LayerNorm(use_bias=False, use_scale=False)(x)

    plain = normjax.linen.convert(nn.LayerNorm(use_bias=False, use_scale=False))
    local = normjax.linen.convert(Local())
    layer = normjax.nnx.convert(nnx.LayerNorm(3, rngs=nnx.Rngs(0)))
    pickles = [pickle.dumps(plain), cloudpickle.dumps((local, local.apply, layer)), FAR]
    script = (
        "import pickle, sys; plain, rest, x = pickle.load(sys.stdin.buffer); "
        "plain, (local, apply, layer) = pickle.loads(plain), pickle.loads(rest); "
        "found = [plain.apply({}, x), local.apply({}, x), apply({}, x), layer(x)]; "
        "pickle.dump([y.tolist() for y in found], sys.stdout.buffer)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(pickles))
    assert_close(np.array(pickle.loads(output)), np.array([RIGHT] * 4))
