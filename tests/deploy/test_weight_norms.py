"""PyTorch's weight norm and spectral norm, loaded and exported, against PyTorch's own layers."""

import jax
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import normjax.linen
import normjax.nnx
from normjax import interop
from tests.deploy.models import assert_same

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
APIS = {"legacy": torch.nn.utils, "parametrizations": torch.nn.utils.parametrizations}
WRAPPERS = {"weight_norm": normjax.nnx.WeightNorm, "spectral_norm": normjax.nnx.SpectralNorm}
X = np.random.default_rng(0).normal(size=(2, 3, 3)).astype(np.float32)

# Every axis has one size, so that no shape gives `dim` away. Then, for each of PyTorch's axes,
# the axis of Flax's kernel.
LAYERS = {
    "Linear": ((3, 3), {}, (1, 0)),
    "Conv1d": ((3, 3, 3), {"padding": "VALID"}, (2, 1, 0)),
    "ConvTranspose1d": ((3, 3, 3), {"padding": "VALID"}, (1, 2, 0)),
}
DIMS = [(name, dim) for name, (sizes, *_) in LAYERS.items() for dim in range(len(sizes))]
each_api = pytest.mark.parametrize("api", APIS)


def flax_layer(name):
    sizes, options, _ = LAYERS[name]
    return getattr(nnx, name.removesuffix("1d"))(*sizes, **options, rngs=nnx.Rngs(0))


def wrapped(method, name="Linear", **options):
    return WRAPPERS[method](flax_layer(name), **options, rngs=nnx.Rngs(0))


def torch_layer(name, /, api=None, method=None, calls=100, **options):
    torch.manual_seed(0)
    layer = getattr(torch.nn, name)(*LAYERS[name][0])
    if method:
        getattr(APIS[api], method)(layer, **options)
    for parameter in layer.parameters():
        parameter.data.normal_()
    for _ in range(calls):  # the power iteration
        run(layer)
    return layer.eval()


def run(layer):
    x = torch.from_numpy(X)
    return (layer(x) if isinstance(layer, torch.nn.Linear) else layer(x.mT).mT).detach().numpy()


def check_export(ours, name, api, method):
    state_dict, arguments = interop.export_torch_model(ours, weight_norms=api)
    returned = torch_layer(name, api, method, calls=0, **arguments.get("weight", {}))
    returned.load_state_dict(jax.tree.map(torch.from_numpy, state_dict))
    ours.eval()
    assert_same(run(returned), ours(X))
    return state_dict


@each_api
@pytest.mark.parametrize(("name", "dim"), [*DIMS, ("Conv1d", None)])
def test_weight_norm(api, name, dim):
    theirs = torch_layer(name, api, "weight_norm", calls=0, dim=dim)
    axis = None if dim is None else LAYERS[name][2][dim]
    plain, ours = flax_layer(name), wrapped("weight_norm", name, feature_axes=axis)
    for model in (plain, ours):
        interop.load_torch_model(model, theirs.state_dict())
        assert_same(model(X), run(theirs))
    exported = check_export(ours, name, api, "weight_norm")
    for key, tensor in theirs.state_dict().items():  # the same direction and lengths, to train on
        assert_same(exported[key], tensor.numpy())


@each_api
@pytest.mark.parametrize(("name", "dim"), DIMS)
def test_spectral_norm(api, name, dim):
    plain, ours = flax_layer(name), wrapped("spectral_norm", name)
    for calls in (1, 100):
        theirs = torch_layer(name, api, "spectral_norm", calls, dim=dim)
        interop.load_torch_model(plain, theirs.state_dict())
        assert_same(plain(X), run(theirs))
    if name != "Linear" and LAYERS[name][2][dim] != 2:
        with pytest.raises(ValueError, match=r"along another `dim`.*no wrapper"):
            interop.load_torch_model(ours, theirs.state_dict())
    else:
        interop.load_torch_model(ours, theirs.state_dict())
        assert_same(ours(X, update_stats=False), run(theirs))


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("api", [*APIS, "baked"])
def test_a_spectral_norm_that_has_not_converged_is_exported_as_it_runs(name, api):
    check_export(wrapped("spectral_norm", name), name, api, api != "baked" and "spectral_norm")


def test_vectors_that_were_never_iterated():
    for dim, per_layer in [(0, None), (1, {"": {"dim": 1}})]:
        theirs = torch_layer("Linear", "legacy", "spectral_norm", calls=0, dim=dim)
        plain = flax_layer("Linear")
        interop.load_torch_model(plain, theirs.state_dict(), per_layer=per_layer)
        assert_same(plain(X), run(theirs))
    with pytest.warns(UserWarning, match="times PyTorch's weight, as .* had not converged"):
        interop.load_torch_model(wrapped("spectral_norm"), theirs.state_dict())


def test_wrappers_that_differ_from_pytorchs():
    plain, ours = torch_layer("Linear"), wrapped("weight_norm")
    interop.load_torch_model(ours, plain.state_dict())
    assert_same(ours(X), run(plain))
    with pytest.warns(UserWarning, match="no spectral norm in the checkpoint"):
        interop.load_torch_model(wrapped("spectral_norm"), plain.state_dict())
    with pytest.raises(ValueError, match="use_scale=True"):
        interop.load_torch_model(wrapped("weight_norm", use_scale=False), plain.state_dict())

    theirs = torch_layer("Linear", "legacy", "weight_norm", dim=1)
    with pytest.warns(UserWarning, match="other axes .* train differently"):
        interop.load_torch_model(ours, theirs.state_dict())
    assert_same(ours(X), run(theirs))


def test_what_pytorch_cannot_spell_is_exported_baked():
    ours = wrapped("weight_norm", "Conv1d", feature_axes=(1, 2))
    with pytest.raises(ValueError, match=r"No `dim` of PyTorch's.*'baked'"):
        interop.export_torch_model(ours)
    check_export(ours, "Conv1d", "baked", None)

    twice = normjax.nnx.SpectralNorm(wrapped("weight_norm"), rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"more than one wrapper.*bake_weights"):
        interop.export_torch_model(twice)
    check_export(normjax.nnx.bake_weights(twice), "Linear", "legacy", None)


def test_flaxs_own_wrapper_under_either_spelling_of_its_path():
    theirs = torch_layer("Linear", "legacy", "weight_norm")
    for rename in ({"fc": "x"}, {"fc.layer_instance": "x", "fc.scales": None}, lambda path: "x"):
        model = nnx.Dict(fc=nnx.WeightNorm(flax_layer("Linear"), rngs=nnx.Rngs(0)))
        interop.load_torch_model(model, theirs.state_dict(prefix="x."), rename=rename)
        assert_same(model.fc(X), run(theirs))


class Compact(nn.Module):
    """Here the wrapped layer is its wrapper's sibling. `nn.jit` traces only one of the two."""

    @nn.compact
    def __call__(self, x):
        return nn.WeightNorm(nn.Dense(3, name="fc"))(x)


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        block = nn.jit(Compact)
        return block(name="a")(x), block(name="b")(x)


def test_linen_wrappers_beside_their_layers_and_baked():
    theirs = torch.nn.ModuleDict({"a": torch_layer("Linear", "legacy", "weight_norm")})
    theirs["b"] = torch_layer("Linear", "parametrizations", "spectral_norm")
    model, names = Twice(), {"rename": {"*.fc": "*"}}
    shapes = jax.eval_shape(model.init, jax.random.key(0), X)
    variables, _ = interop.load_torch_variables(model, shapes, theirs.state_dict(), X, **names)
    assert_same(np.array(model.apply(variables, X)), np.array([run(theirs.a), run(theirs.b)]))

    baked = normjax.linen.bake_weights(model, variables, X)
    state_dict, _ = interop.export_torch_variables(*baked, X, **names)
    assert sorted(state_dict) == ["a.bias", "a.weight", "b.bias", "b.weight"]
    assert_same(state_dict["a.weight"], theirs.a.weight.detach().numpy())
