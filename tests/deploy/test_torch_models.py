"""Whole models moved to and from PyTorch, compared with PyTorch's own."""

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
pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TOKENS = np.random.default_rng(0).integers(0, 7, (2, 5, 6))
UP = {"strides": 2, "padding": "VALID"}


class Theirs(torch.nn.Module):
    """Square wherever it can be, so that no shape gives a wrong layout away."""

    def __init__(self):
        super().__init__()
        layers = torch.nn
        self.embed, self.gain = layers.Embedding(7, 4), layers.Parameter(torch.ones(4))
        self.conv, self.bn = layers.Conv2d(4, 4, 2, groups=2), layers.BatchNorm2d(4, eps=0.1)
        self.up, self.up2 = (layers.ConvTranspose2d(4, 4, 2, stride=2) for _ in range(2))
        self.groups = layers.GroupNorm(2, 4, eps=0.1)
        block = lambda: {"fc": layers.Linear(4, 4), "norm": layers.LayerNorm(4, 0.1)}  # noqa: E731
        self.h = layers.ModuleList(layers.ModuleDict(block()) for _ in range(4))

    def forward(self, tokens):
        x = self.bn(self.conv((self.embed(tokens) * self.gain).permute(0, 3, 1, 2)))
        x = self.groups(self.up(x) * self.up2(x)).permute(0, 2, 3, 1)
        for block in self.h:
            x = x + block["fc"](block["norm"](x))
        return x


class NnxBlock(nnx.Module):
    def __init__(self, key):
        rngs = nnx.Rngs(key)
        self.fc = nnx.LinearGeneral(4, (2, 2), rngs=rngs)
        self.norm = normjax.nnx.LayerNorm(4, zero_centered=True, rngs=rngs)

    def __call__(self, x):
        return x + self.fc(self.norm(x)).reshape(x.shape)


class NnxModel(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed, self.gain = nnx.Embed(7, 4, rngs=rngs), nnx.Param(jax.numpy.ones(4))
        self.conv = nnx.Conv(4, 4, (2, 2), padding=0, feature_group_count=2, rngs=rngs)
        self.bn = normjax.nnx.BatchNorm(4, use_running_average=True, rngs=rngs)
        self.up = nnx.ConvTranspose(4, 4, (2, 2), **UP, rngs=rngs)
        self.up2 = nnx.ConvTranspose(4, 4, (2, 2), **UP, transpose_kernel=True, rngs=rngs)
        self.groups = nnx.GroupNorm(4, 2, rngs=rngs)
        self.blocks = nnx.vmap(NnxBlock)(jax.random.split(rngs(), 4))

    def __call__(self, tokens):
        x = self.bn(self.conv(self.embed(tokens) * self.gain))
        x = self.groups(self.up(x) * self.up2(x))
        scan = nnx.scan(in_axes=(0, nnx.Carry), out_axes=nnx.Carry)
        return scan(NnxBlock.__call__)(self.blocks, x)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_logical_partitioning(nn.initializers.ones, ("in", "heads", "out"))
        y = nn.DenseGeneral((2, 2), kernel_init=init, name="fc")(nn.LayerNorm(0.1, name="norm")(x))
        return x + y.reshape(x.shape), None


class LinenModel(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(7, 4, name="embed")(tokens) * self.param("gain", nn.initializers.ones, 4)
        x = nn.Conv(4, (2, 2), padding=0, feature_group_count=2, name="conv")(x)
        settings = {"epsilon": 0.1, "momentum": 0.9, "unbiased_moving_var": True}
        x = normjax.linen.BatchNorm(True, **settings, name="bn")(x)
        up = nn.ConvTranspose(4, (2, 2), (2, 2), "VALID", name="up")
        up2 = nn.ConvTranspose(4, (2, 2), (2, 2), "VALID", transpose_kernel=True, name="up2")
        x = nn.GroupNorm(None, 2, 0.1, name="groups")(up(x) * up2(x))
        stacked = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 4}
        blocks = nn.scan(LinenBlock, **stacked, metadata_params={nn.PARTITION_NAME: "layers"})
        return blocks(name="blocks")(x, None)[0]


@pytest.fixture(scope="module")
def theirs():
    torch.manual_seed(0)
    model = Theirs().eval()
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point():
            positive = name.endswith(("var", "norm.weight"))
            tensor.copy_(torch.randint(64 if positive else -128, 128, tensor.shape) / 128)
    with torch.no_grad():
        return model.state_dict(), model(torch.tensor(TOKENS)).numpy()


def assert_exported(exported, state_dict):
    np.testing.assert_equal(exported[0], {key: value.numpy() for key, value in state_dict.items()})
    assert exported[1]["bn"] == {"num_features": 4, "affine": True, "eps": 0.1, "momentum": 0.1}
    assert exported[1]["groups"]["num_groups"] == 2


def test_nnx_there_and_back(theirs):
    (state_dict, expected), model = theirs, nnx.eval_shape(NnxModel)
    report = interop.load_torch_model(model, state_dict, rename={"blocks": "h"}, eps=0.1)
    assert (report.missing, report.unused, len(report.loaded)) == ([], [], len(state_dict) - 1)
    assert_same(nnx.jit(NnxModel.__call__)(model, TOKENS), expected)
    assert_exported(interop.export_torch_model(model, rename={"blocks": "h"}), state_dict)


def test_linen_there_and_back(theirs):
    (state_dict, expected), model, names = theirs, LinenModel(), {"rename": {"blocks": "h"}}
    shapes = jax.eval_shape(model.init, jax.random.key(0), TOKENS)
    variables, _ = interop.load_torch_variables(model, shapes, state_dict, TOKENS, **names)
    assert jax.tree.structure(variables) == jax.tree.structure(shapes)
    assert_same(jax.jit(model.apply)(variables, TOKENS), expected)
    assert_exported(interop.export_torch_variables(model, variables, TOKENS, **names), state_dict)


def test_bert_from_the_shards_that_transformers_writes_and_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    from experiments import bert

    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "vocab_size": 7, "num_hidden_layers": 2}
    config = transformers.BertConfig(**sizes, num_attention_heads=2, initializer_range=0.5)
    reference = transformers.BertModel(config)
    reference.save_pretrained(tmp_path / "theirs", max_shard_size=2000)
    assert len(list(tmp_path.glob("theirs/*.safetensors"))) > 1
    model, _ = bert.from_torch(config, tmp_path / "theirs")
    assert bert.output_error(model, reference, TOKENS[0], np.tri(5, 6, 1, int)) < 1e-5

    exported = interop.export_torch_model(model, rename=bert.NAMES)[0]
    interop.save_safetensors(exported, tmp_path / "ours", max_shard_bytes=2000)
    returned = transformers.BertModel.from_pretrained(tmp_path / "ours", config=config)
    torch.testing.assert_close(returned.state_dict(), reference.state_dict(), rtol=0, atol=0)
