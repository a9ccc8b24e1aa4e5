"""A Linen model as a `Network`."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import errors
from flax import linen as nn
from flax.core import unfreeze

import normjax.linen
import normjax.optim
from normjax.studies._errors import StudyError
from normjax.studies._models.network import Model, Score, Shapes, Tree, Variables

# The usual names of the argument or field that sets a model's mode, with its value in training.
_MODE_NAMES = {
    "train": True,
    "training": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}
_KEY = "random_key"  # its place among the moving variables


@dataclasses.dataclass
class LinenModel:
    """A module with its variables, which is called on a batch as an NNX model is."""

    module: nn.Module
    variables: Tree
    key: jax.Array
    training: bool

    def __call__(self, inputs: jax.Array) -> jax.Array:
        module, mode = _in_mode(self.module, self.training)
        if not self.training:
            try:
                outputs, _ = module.apply(self.variables, inputs, mutable=[], **mode)
            except (errors.InvalidRngError, errors.ModifyScopeVariableError) as error:
                raise StudyError(
                    "In inference, a Linen model must draw no random numbers and change no "
                    "variables. Give its __call__ an argument `train`, and pass the mode on to "
                    f"its layers, as in nn.Dropout(0.1, deterministic=not train). {error}"
                ) from error
            return outputs

        self.key, key = jax.random.split(self.key)
        moving = [name for name in self.variables if name != "params"]
        # Linen draws every stream that it lacks, such as "dropout", from this one key.
        outputs, updated = module.apply(self.variables, inputs, rngs=key, mutable=moving, **mode)
        self.variables = self.variables | unfreeze(updated)
        return outputs


class LinenNetwork:
    def __init__(self, module: nn.Module, shapes: Shapes) -> None:
        self._module, self._inference = _in_mode(module, training=False)
        self._example = jax.ShapeDtypeStruct((2, *shapes.input_shape), shapes.input_dtype)
        self._init = jax.jit(self._variables_from)

        self.has_batch_norms = False
        with nn.intercept_methods(self._note_batch_norms):
            jax.eval_shape(self._variables_from, jax.random.key(0))

    def _note_batch_norms(
        self, proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any
    ) -> Any:
        self.has_batch_norms |= isinstance(context.module, nn.BatchNorm)
        return proceed(*args, **kwargs)

    def _variables_from(self, key: jax.Array) -> Variables:
        for_weights, for_training = jax.random.split(key)
        example = jnp.zeros(self._example.shape, self._example.dtype)
        # In training mode, since some models have layers that inference never calls.
        module, mode = _in_mode(self._module, training=True)
        variables = module.init(for_weights, example, **mode)
        return _split(nn.meta.unbox(unfreeze(variables)), for_training)

    def init(self, seed: int) -> Variables:
        return self._init(jax.random.key(seed))

    def model(self, variables: Variables, *, training: bool = False) -> LinenModel:
        collections = {"params": variables.params, **variables.moving}
        key = jax.random.wrap_key_data(collections.pop(_KEY))
        return LinenModel(self._module, collections, key, training)

    def variables_of(self, model: LinenModel) -> Variables:
        return _split(model.variables, model.key)

    def by_batch_statistics(self, variables: Variables) -> Model:
        collections = self.model(variables).variables

        def call(inputs: jax.Array) -> jax.Array:
            with nn.intercept_methods(_use_batch_statistics):
                outputs, _ = self._module.apply(
                    collections, inputs, mutable=["batch_stats"], **self._inference
                )
            return outputs

        return call

    def readings(self, model: LinenModel, loss: Callable[[Model], jax.Array]) -> normjax.Readings:
        def loss_of(params: Tree) -> jax.Array:
            return loss(dataclasses.replace(model, variables=model.variables | {"params": params}))

        _, readings = normjax.monitor_grad(loss_of)(model.variables["params"])
        return readings

    def decay_mask(self) -> Callable[[Tree], Tree]:
        module, mode = _in_mode(self._module, training=True)
        return normjax.optim.weight_decay_mask(module, self._example, **mode)

    def recalibrated(self, variables: Variables, batches: Sequence[np.ndarray]) -> Variables:
        model = self.model(variables)
        measured = normjax.linen.recalibrate(
            self._module, model.variables, batches, **self._inference
        )
        return _split(measured, model.key)

    def diagnose(self, variables: Variables, batches: Sequence[np.ndarray], score: Score) -> str:
        model = self.model(variables)
        report = normjax.linen.diagnose(
            self._module,
            model.variables,
            batches,
            show=False,
            score=lambda collections: score(_split(collections, model.key)),
            **self._inference,
        )
        return str(report)


def _in_mode(module: nn.Module, training: bool) -> tuple[nn.Module, dict[str, Any]]:
    """The module, and the arguments for its call, that make for training or for inference."""
    parameters = inspect.signature(type(module).__call__).parameters
    fields = [field.name for field in dataclasses.fields(module)]
    arguments = {}
    for name, in_training in _MODE_NAMES.items():
        value = in_training if training else not in_training
        if name in parameters:
            arguments[name] = value
        elif name in fields:
            module = module.clone(**{name: value})  # type: ignore[arg-type]
    return module, arguments


def _split(collections: Mapping[str, Any], key: jax.Array) -> Variables:
    moving = {**collections, _KEY: jax.random.key_data(key)}
    params = moving.pop("params", {})
    return Variables(params, moving)


def _use_batch_statistics(proceed: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
    layer = context.module
    if not isinstance(layer, nn.BatchNorm) or context.method_name != "__call__":
        return proceed(*args, **kwargs)
    # Linen takes the mode from the layer or from the call, and refuses to get it from both.
    object.__setattr__(layer, "use_running_average", None)
    return proceed(*args[:1], **kwargs | {"use_running_average": False})
