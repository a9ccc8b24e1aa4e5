"""Layers export through jax2onnx, and the ONNX rows of docs/conventions.md hold in onnxruntime."""

import collections

import jax
import numpy as np
import pytest
from flax import nnx

import normjax
from tests.functions.cases import assert_close

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

RNG = np.random.default_rng(0)
X = RNG.normal(size=(2, 4, 5, 6)).astype(np.float32)


def run(model, *arrays):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return session.run(
        None, dict(zip((each.name for each in session.get_inputs()), arrays, strict=True))
    )


def linear():
    return nnx.Linear(6, 3, rngs=nnx.Rngs(0))


LAYERS = {
    "BatchNorm": (6, {"activation": "relu"}),
    "BatchRenorm": (6, {}),
    "LayerNorm": (6, {"activation": "gelu"}),
    "RMSNorm": (6, {"zero_centered": True, "activation": "silu"}),
    "GroupNorm": (6, {"num_groups": 2}),
    "InstanceNorm": (6, {}),
    "RunningNorm": (6, {}),
    "LocalResponseNorm": (3, {}),
    "MeanStdNorm": (None, {}),
    "WeightNorm": (linear, {}),
    "SpectralNorm": (linear, {}),
}


def exported_equals(function, x):
    jax2onnx = pytest.importorskip("jax2onnx")
    expected = jax.jit(function)(x)
    with normjax.plain():
        model = jax2onnx.to_onnx(function, [("B", *x.shape[1:])])
    assert_close(run(model, x)[0], expected)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_exports(name):
    first, options = LAYERS[name]
    args = [first() if callable(first) else first] * (first is not None)
    if name not in ("LocalResponseNorm", "MeanStdNorm", "RunningNorm"):
        options = options | {"rngs": nnx.Rngs(0)}
    layer = getattr(normjax.nnx, name)(*args, **options)
    x = X + 1e4 if name in ("LayerNorm", "GroupNorm", "InstanceNorm", "MeanStdNorm") else X
    nnx.jit(lambda layer: layer(x))(layer)
    layer.eval()
    exported_equals(lambda x: layer(x), x)


def test_a_linen_layer_exports_with_a_mask_and_steps():
    layer = normjax.linen.LayerNorm()
    variables = layer.init(jax.random.key(0), X)
    exported_equals(lambda x: layer.apply(variables, x, mask=x < 1, shortcut=x, gate=x), X)


def test_rounding_before_the_scale_exports():
    def rounded(x):
        return normjax.rms_norm(
            x.astype("float16"), X[0, 0, 0], round_before_scale=True, dtype="float32"
        )

    exported_equals(rounded, X)


@pytest.mark.parametrize("folded", [False, True])
def test_relu_exports_as_one_node(folded):
    jax2onnx = pytest.importorskip("jax2onnx")

    def operators(activation):
        norm = normjax.nnx.BatchNorm(3, activation=activation, rngs=nnx.Rngs(0))
        model = nnx.Sequential(linear(), norm)
        model.eval()
        if folded:
            model = normjax.nnx.fold_batch_norm(model, X)
        with normjax.plain():
            exported = jax2onnx.to_onnx(lambda x: model(x), [("B", *X.shape[1:])])
        return collections.Counter(node.op_type for node in exported.graph.node)

    assert operators("relu") - operators(None) == {"Relu": 1}


def operator(name, *arrays, outputs=1, **attributes):
    helper = onnx.helper
    names = [f"in{i}" for i in range(len(arrays))], [f"out{i}" for i in range(outputs)]
    types = (
        [helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, None) for n in each]
        for each in names
    )
    graph = helper.make_graph([helper.make_node(name, *names, **attributes)], name, *types)
    return run(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11),
        *arrays,
    )


W, B, MEAN = RNG.normal(size=(3, 4)).astype(np.float32)
MOVING = normjax.MovingStats(MEAN, W * W)


@pytest.mark.parametrize("training", [False, True])
def test_batch_normalization(training):
    y, moving = normjax.batch_norm(X, W, B, MOVING, training=training, channel_axis=1, momentum=0.9)
    found = operator(
        "BatchNormalization",
        X,
        W,
        B,
        *MOVING,
        outputs=1 + 2 * training,
        training_mode=int(training),
    )
    assert_close([y, *moving][: len(found)], found)


@pytest.mark.parametrize("a", [-1, 2])
@pytest.mark.parametrize("broadcast", [False, True])
def test_layer_and_rms_normalization(a, broadcast):
    w, b = X[:, :, :1] if broadcast else X[0, 0].reshape(-1, *X.shape[a:])[:1].repeat(2, 0)
    if broadcast:
        w, b = w[None], b[None]
    options = {"axis": range(a % X.ndim, X.ndim), "epsilon": 1e-5}
    assert_close([normjax.rms_norm(X, w, **options)], operator("RMSNormalization", X, w, axis=a))
    assert_close(
        [normjax.layer_norm(X, w, b, **options)], operator("LayerNormalization", X, w, b, axis=a)
    )


def test_group_and_instance_normalization():
    options = {"channel_axis": 1, "epsilon": 1e-5}
    found = operator("GroupNormalization", X, W, B, num_groups=2)
    assert_close([normjax.group_norm(X, W, B, num_groups=2, **options)], found)
    found = operator("InstanceNormalization", X, W, B)
    assert_close([normjax.instance_norm(X, W, B, **options)], found)


def test_lrn():
    found = operator("LRN", X, size=3, alpha=0.5, beta=0.6, bias=2.0)
    options = {"size": 3, "axis": 1, "alpha": 0.5, "beta": 0.6, "kappa": 2.0, "even": "after"}
    assert_close([normjax.local_response_norm(X, **options)], found)
