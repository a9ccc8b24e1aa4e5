"""Whether a config suits its data, and what is worth knowing before it trains."""

import itertools
import math
from collections.abc import Iterator

import jax

from normjax._backends import registry
from normjax.studies import _config as schema
from normjax.studies import _limits as limits
from normjax.studies._data import Dataset
from normjax.studies._errors import StudyError
from normjax.studies._plan import total_steps
from normjax.studies._sweep import Sweep

_NORMS_OF_KEY = {
    "model.groups": ("group",),
    **dict.fromkeys(("model.momentum", "model.debias"), schema.BATCH_NORMS),
    **dict.fromkeys(("model.r_max", "model.d_max", "model.renorm_warmup_steps"), ("batch-renorm",)),
}


def check_fit(config: schema.Config, data: Dataset) -> None:
    model, train = config.model, config.train
    largest = max(train.batch_size)
    if largest > data.train.size:
        raise StudyError(
            f"train.batch_size must be at most the {data.train.size} training examples, "
            f"got {largest}."
        )
    if model.kind == "convnet" and len(data.input_shape) not in (2, 3):
        raise StudyError(
            'model.kind "convnet" needs examples of shape (height, width) or (height, width, '
            f'channels), got {data.input_shape}. Use "mlp".'
        )
    if "stages" in train.measure and not data.classes:
        raise StudyError('train.measure "stages" needs classes, and this data is for regression.')
    steps = total_steps(train, min(train.batch_size), data.train.size)
    limits.check("A trial's steps", steps, limits.STEPS, "Lower train.epochs.")
    evaluations = min(steps, train.evaluations)
    limits.check("train.evaluations", evaluations, limits.EVALUATIONS, "Lower it.")
    limits.check("The model's weights", _weights(model, data), limits.PARAMETERS, "Narrow it.")


def _weights(model: schema.ModelConfig, data: Dataset) -> int:
    """Of the matrices of a built-in model. Tracing a huge one to count them would not be quick."""
    shape = data.input_shape
    match model:
        case schema.MlpModel():
            widths = (math.prod(shape), *model.widths, data.outputs)
            return sum(before * after for before, after in itertools.pairwise(widths))
        case schema.ConvNetModel():
            channels = (math.prod(shape[2:]), *model.widths)
            kernels = sum(3 * 3 * before * after for before, after in itertools.pairwise(channels))
            return kernels + channels[-1] * data.outputs
        case schema.TransformerModel():
            layer = 12 * model.width**2  # 4 squares in attention, and 8 in the feed-forward net
            embeddings_and_head = model.width * (2 * data.outputs + shape[0])
            return model.depth * layer + embeddings_and_head
    return 0


def notices(config: Sweep) -> Iterator[str]:
    for key in sorted(config.axes.keys() & _NORMS_OF_KEY.keys()):
        others = [norm for norm in config.model.norm if norm not in _NORMS_OF_KEY[key]]
        if others:
            yield f"{key} does not affect the norms {others}, so their trials repeat each other."
    if any(v.train.extended_from and v.train.schedule != "constant" for v in config.variants):
        yield (
            "This run was extended. Where it had ended, the learning rate rises again to that of a "
            "schedule of the new length, so it differs from a run started at that length."
        )
    kinds = {each.model.kind for each in config.variants}
    norms = set(config.model.norm)
    if "mlp" in kinds and 1 in config.train.batch_size and "batch" in norms:
        yield "With train.batch_size = 1, an MLP's batch norm gives its bias whatever the input."
    ours = any(each.model.library == "normjax" for each in config.variants) and norms != {"none"}
    reason = registry.availability()["cpu"]
    if ours and reason and jax.default_backend() == "cpu":
        yield (
            f"The norms will run on XLA, not on the CPU kernels, because {reason}. With normjax "
            "installed by pip, `normjax train` uses the kernels that were built then."
        )
