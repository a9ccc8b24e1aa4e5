"""The model of a config's `[model]` table: one of three built in, or the user's."""

import functools
import math
from collections.abc import Callable

import jax
from flax import nnx

import normjax.nnx
from normjax.studies import _config as schema
from normjax.studies._data import Dataset
from normjax.studies._models.builtin import ConvNet, Mlp, Transformer
from normjax.studies._models.factory import network_from_factory
from normjax.studies._models.network import Network, Shapes
from normjax.studies._models.nnx_network import NnxNetwork
from normjax.studies._models.norms import NormKeys

__all__ = ["ConvNet", "Mlp", "Transformer", "build_network", "shapes_of"]


def shapes_of(data: Dataset) -> Shapes:
    return Shapes(data.input_shape, data.train.inputs.dtype, data.outputs)


def build_network(model: schema.ModelConfig, norm: str, shapes: Shapes) -> Network:
    keys = model.model_dump(exclude={"kind", "norm", "factory", "options"})
    keys["library"] = nnx if model.library == "flax" else normjax.nnx
    if isinstance(model, schema.FactoryModel):
        return network_from_factory(model, norm, NormKeys(**keys), shapes)

    shape = shapes.input_shape
    build: Callable[..., nnx.Module]
    if isinstance(model, schema.TransformerModel):
        build = functools.partial(Transformer, shape[0])
    elif isinstance(model, schema.MlpModel):
        build = functools.partial(Mlp, math.prod(shape))
    else:
        channels = shape[2] if len(shape) == 3 else 1
        build = functools.partial(ConvNet, channels)
    if "activation" in keys:
        keys["activation"] = getattr(jax.nn, keys["activation"])
    return NnxNetwork(lambda seed: build(shapes.outputs, norm=norm, rngs=nnx.Rngs(seed), **keys))
