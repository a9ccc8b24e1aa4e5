"""The user's model, from `model.factory`."""

import contextlib
import functools
import inspect
import operator
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
from flax import linen as nn
from flax import nnx

from normjax import _user_code
from normjax.studies._config import FactoryModel
from normjax.studies._errors import StudyError
from normjax.studies._models.linen_network import LinenNetwork
from normjax.studies._models.linen_norm import TrialNorm
from normjax.studies._models.network import Network, Shapes
from normjax.studies._models.nnx_network import NnxNetwork
from normjax.studies._models.norms import WRAPPERS, Layer, NormKeys, make_norm, with_norm


class Identity(nnx.Module):
    def __call__(self, x: jax.Array) -> jax.Array:
        return x


class NormMaker:
    """A factory's `norm`: `norm(features)` is a norm layer, and `norm(linear)` the two together."""

    def __init__(self, name: str, keys: NormKeys, seed: int, *, linen: bool = False) -> None:
        self.name = name
        self.uses = 0
        self._keys = keys
        self._linen = linen
        # Its own stream, so that a seed gives the model the same weights whatever the norm.
        self._rngs = nnx.Rngs(jax.random.fold_in(jax.random.key(seed), 2**31))

    def __call__(
        self,
        target: int | nnx.Linear | nnx.Conv | nn.Module | None = None,
        *,
        rngs: nnx.Rngs | None = None,
        name: str | None = None,
        use_running_average: bool | None = None,
    ) -> Layer:
        """The keywords are those that Flax's norms take, so that a model's code needs no change.

        `rngs` is NNX's, and is not drawn from. `name` and `use_running_average` are Linen's.
        """
        self.uses += 1
        if self.name in WRAPPERS and not isinstance(target, nnx.Module | nn.Module):
            raise StudyError(
                f'model.norm "{self.name}" normalizes weights, so it needs the layer that has '
                "them. Write norm(nnx.Linear(...)), or in Linen norm(nn.Dense(...))."
            )
        if getattr(target, "ndim", 0):
            raise TypeError("`norm` makes a layer, and got an array. Write norm(features)(x).")

        for_linen = target is None or name is not None or use_running_average is not None
        if isinstance(target, nn.Module):
            return TrialNorm(self.name, self._keys, target, use_running_average, name=name)
        if self._linen or for_linen:
            return TrialNorm(self.name, self._keys, None, use_running_average, name=name)
        if isinstance(target, nnx.Module):
            linear, norm = with_norm(self.name, target, self._keys, self._rngs)
            return linear if norm is None else nnx.Sequential(linear, norm)
        assert target is not None
        return make_norm(self.name, operator.index(target), self._keys, self._rngs) or Identity()


def network_from_factory(
    config: FactoryModel, norm: str, keys: NormKeys, shapes: Shapes
) -> Network:
    def build_nnx(seed: int) -> nnx.Module:
        maker = NormMaker(norm, keys, seed)
        model = _call_factory(config, maker, shapes, seed)
        assert isinstance(model, nnx.Module)
        _check_used(maker, config)
        return model

    with blamed_on(config.factory):
        if not _returns_linen(config, norm, keys, shapes):
            return NnxNetwork(build_nnx)
        maker = NormMaker(norm, keys, seed=0, linen=True)
        module = _call_factory(config, maker, shapes, seed=0)
        assert isinstance(module, nn.Module)
        network = LinenNetwork(module, shapes)
        _check_used(maker, config)  # Only now: a Linen module makes its layers when it is traced.
        return network


def _returns_linen(config: FactoryModel, norm: str, keys: NormKeys, shapes: Shapes) -> bool:
    """Calls the factory under `eval_shape`, where a huge model takes no memory."""
    returned = []

    def call() -> None:
        returned.append(_call_factory(config, NormMaker(norm, keys, seed=0), shapes, seed=0))

    jax.eval_shape(call)
    return isinstance(returned[0], nn.Module)


def _check_used(maker: NormMaker, config: FactoryModel) -> None:
    if not maker.uses and maker.name != "none":
        raise StudyError(
            f"{config.factory} never called `norm`, so model.norm would change nothing. Build "
            "each norm layer as norm(features), or as norm(layer) around the layer before it."
        )


def _call_factory(
    config: FactoryModel, maker: NormMaker, shapes: Shapes, seed: int
) -> nnx.Module | nn.Module:
    factory = _find(config.factory)
    offered = {
        "norm": maker,
        "input_shape": shapes.input_shape,
        "outputs": shapes.outputs,
        "rngs": nnx.Rngs(seed),
    }
    signature = _signature(factory)
    takes_all = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    arguments = {}
    for name, value in offered.items():
        if takes_all or name in signature.parameters:
            arguments[name] = value
    try:
        signature.bind(**arguments, **config.options)
    except TypeError as error:
        raise StudyError(
            f"{config.factory} cannot be called: {error}. A factory is given, by name, those of "
            f"{', '.join(offered)} that it takes, and each key of [model.options]."
        ) from None

    model = factory(**arguments, **config.options)
    if not isinstance(model, nnx.Module | nn.Module):
        raise StudyError(
            f"{config.factory} must return a flax.nnx.Module or a flax.linen.Module, got "
            f"{type(model).__qualname__}."
        )
    return model


def _signature(factory: Callable[..., object]) -> inspect.Signature:
    if inspect.isclass(factory) and issubclass(factory, nnx.Module):
        # NNX's metaclass makes every such class seem to take (*args, **kwargs).
        return inspect.signature(functools.partial(factory.__init__, None))
    return inspect.signature(factory)


def _find(target: str) -> Callable[..., object]:
    try:
        factory = _user_code.find(target).value
    except _user_code.NotFoundError as error:
        raise StudyError(f"model.factory: {error}") from None
    if not callable(factory):
        raise StudyError(f"model.factory: {target} is not a function or a class.")
    return factory


@contextlib.contextmanager
def blamed_on(target: str) -> Iterator[None]:
    """Reports an exception in the user's code with its lines there, and none of the libraries'."""
    try:
        yield
    except StudyError:
        raise
    except Exception as error:
        folder = Path(target.rpartition(":")[0]).parent
        own_frames = []
        for frame in traceback.extract_tb(error.__traceback__):
            file = Path(frame.filename)
            if file.parent == folder and file.is_file():
                own_frames.append(frame)
        lines = "".join(traceback.format_list(own_frames))
        raise StudyError(
            f"model.factory {target} failed:\n{lines}{type(error).__name__}: {error}"
        ) from error
