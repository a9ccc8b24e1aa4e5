"""Tracing a user's model before any training, so that its faults cost no time."""

import jax

from normjax.studies import _limits as limits
from normjax.studies._config import FactoryModel
from normjax.studies._data import Dataset
from normjax.studies._errors import StudyError
from normjax.studies._models import build_network, shapes_of
from normjax.studies._models.factory import blamed_on


def try_factory(config: FactoryModel, norm: str, batch_size: int, data: Dataset) -> None:
    network = build_network(config, norm, shapes_of(data))
    inputs, labels = data.train.take(slice(batch_size))
    allowed_shapes = [(*labels.shape, data.outputs) if data.classes else labels.shape]
    if data.outputs == 1:
        allowed_shapes.append((batch_size,))

    def run(inputs: jax.Array) -> None:
        variables = network.init(seed=0)
        weights = sum(leaf.size for leaf in jax.tree.leaves(variables.params))
        limits.check("The model's weights", weights, limits.PARAMETERS, "Narrow it.")
        if not weights:
            raise StudyError(f"The model of {config.factory} has no parameters to train.")

        for training in (True, False):
            model = network.model(variables, training=training)
            outputs = model(inputs)
            shape = getattr(outputs, "shape", type(outputs).__name__)
            if shape not in allowed_shapes:
                raise StudyError(
                    f"The model of {config.factory} must map inputs of shape {inputs.shape} to "
                    f"outputs of shape {allowed_shapes[0]}, got {shape}."
                )
            afterwards = network.variables_of(model)
            if len(jax.tree.leaves(afterwards)) > len(jax.tree.leaves(variables)) and training:
                raise StudyError(
                    f"The model of {config.factory} gains variables with each call, as by `sow`. "
                    "A compiled training step needs the same ones throughout, so leave that out."
                )

    with blamed_on(config.factory):
        jax.eval_shape(run, inputs)
