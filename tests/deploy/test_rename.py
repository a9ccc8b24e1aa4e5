"""Wildcards, single tensors and fused tensors in `rename`."""

import numpy as np
import pytest
from flax import nnx

from normjax.interop import export_torch_model, load_torch_model
from tests.deploy.models import assert_same

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
QKV = ("*.query", "*.key", "*.value")


def linear(outputs=2, **options):
    return nnx.Linear(2, outputs, **options, rngs=nnx.Rngs(outputs))


def model():
    def norm():
        return nnx.RMSNorm(2, epsilon=0.1, rngs=nnx.Rngs(0))

    blocks = nnx.vmap(lambda _: nnx.Dict(fc1=linear(use_bias=False), norm=norm()))(np.ones(1))
    return nnx.Dict(blocks=blocks, norm=norm())


@pytest.mark.parametrize(
    ("rename", "keys"),
    [
        ({"blocks.*.fc1": "h.*.mlp.up"}, "h.0.mlp.up.weight blocks.0.norm.weight norm.weight"),
        ({"blocks.*": "layer_*"}, "layer_0.fc1.weight layer_0.norm.weight norm.weight"),
        ({"*.scale": "*.gamma"}, "blocks.0.fc1.weight blocks.0.norm.gamma norm.gamma"),
        ({"norm.weight": "g", "blocks": None}, "g"),
        ({"*.kernel": None}, "blocks.0.norm.weight norm.weight"),
        (
            {"": "net", "blocks": "h", "*.norm": "*.ln", "norm": "last", "*.scale": "*.gamma"},
            "h.0.fc1.weight h.0.ln.gamma last.gamma",
        ),
    ],
)
def test_names(rename, keys):
    state_dict = dict.fromkeys(keys.split())
    for number, key in enumerate(state_dict, 2):
        state_dict[key] = np.full((2, 2) if "fc1" in key or "up" in key else 2, number, np.float32)
    loaded = model()
    assert load_torch_model(loaded, state_dict, rename=rename).loaded == list(state_dict)
    np.testing.assert_equal(export_torch_model(loaded, rename=rename)[0], state_dict)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        ({"blocks.*.fc2": "h.*"}, r"`blocks\.\*\.fc2`, which matches nothing"),
        ({"blocks.*.fc": "h.*"}, "matches nothing"),
        ({"blocks.*": "*.*"}, "Give both sides as many"),
        ({("*.fc1", "*.fc2"): "*.both"}, "matches nothing"),
        ({"*.fc1": "*.norm"}, "two different tensors"),
    ],
)
def test_bad_entries(rename, message):
    with pytest.raises(ValueError, match=message):
        export_torch_model(model(), rename=rename)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_fused_matrix_with_pieces_of_different_sizes(transposed):
    attention = nnx.Dict(key=linear(1), query=linear(3), value=linear(2))
    weight, bias = np.arange(12, dtype=np.float32).reshape(6, 2), np.arange(6, dtype=np.float32)
    state_dict = {"qkv.weight": weight.T if transposed else weight, "qkv.bias": bias}
    options = {"rename": {QKV: "*.qkv"}, "per_layer": {"*": {"transposed": transposed}}}
    load_torch_model(attention, state_dict, **options)
    x = np.array([1, -2], np.float32)
    outputs = [attention[name](x) for name in ("query", "key", "value")]
    np.testing.assert_array_equal(np.concatenate(outputs), weight @ x + bias)
    np.testing.assert_equal(export_torch_model(attention, **options)[0], state_dict)

    with pytest.raises(ValueError, match=r"have \[3, 1, 2\] outputs"):
        load_torch_model(attention, state_dict | {"qkv.bias": bias[1:]}, **options)
    attention["key"] = linear(1, use_bias=False)
    with pytest.raises(ValueError, match="of 3 tensors, but the model has only 2"):
        load_torch_model(attention, state_dict, **options)


def test_pytorchs_multihead_attention():
    torch = pytest.importorskip("torch")
    theirs = torch.nn.MultiheadAttention(4, 2, batch_first=True)
    torch.nn.init.normal_(theirs.in_proj_bias)
    ours = nnx.eval_shape(lambda: nnx.MultiHeadAttention(2, 4, decode=False, rngs=nnx.Rngs(0)))
    rename = {QKV: "*.in_proj_", "out": "out_proj"}
    load_torch_model(ours, theirs.state_dict(), rename=rename)
    x = torch.randn(2, 3, 4)
    assert_same(nnx.jit(lambda ours: ours(x.numpy()))(ours), theirs(x, x, x)[0].detach().numpy())
    expected = {key: value.numpy() for key, value in theirs.state_dict().items()}
    np.testing.assert_equal(export_torch_model(ours, rename=rename)[0], expected)
