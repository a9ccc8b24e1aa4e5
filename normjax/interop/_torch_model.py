"""Moves whole models between PyTorch and Flax, without importing PyTorch."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from flax import linen as nn
from flax import nnx

from normjax._ops.arguments import warn
from normjax._tools.view.model import Changes, ModelView
from normjax._tools.view.paths import dotted, listing
from normjax.interop._checkpoint import LoadReport, describe_settings
from normjax.interop._export import Exported, export
from normjax.interop._load import load, warn_of_unasked_changes
from normjax.interop._names import NamedPart, Naming, PerLayer, name_parts
from normjax.interop._rename import Rename
from normjax.interop._spellings import WeightNorms
from normjax.interop._state_dict import StateDict, open_tensors
from normjax.linen import _view as linen_view
from normjax.nnx import _view as nnx_view


def load_torch_model(
    model: nnx.Module,
    state_dict: StateDict,
    *,
    rename: Rename = None,
    strict: bool = True,
    eps: float | None = None,
    momentum: float | None = None,
    zero_centered: bool | None = None,
    per_layer: PerLayer = None,
    stacked: Collection[str] = (),
) -> LoadReport:
    """Loads a PyTorch checkpoint into an NNX model, in place. After any error it is as it was.

    Linear, convolution and embedding layers get PyTorch's tensors in Flax's layout, and norms get
    PyTorch's conventions too. Any other `Param` or `BatchStat` is read as it is, under its path.
    A weight under PyTorch's weight norm or spectral norm goes into a wrapper, or into a plain layer
    already normalized. Variables keep their dtype and sharding, and may come from `nnx.eval_shape`.

    The norms' `epsilon`, `momentum` and `unbiased_moving_var` are attributes, which Orbax does not
    save. Keep `norm_settings(model)` beside the state, or build the layers with those values.

    Args:
        model: Its norms may be normjax's or Flax's.
        state_dict: A mapping of names to tensors, or the path of a safetensors file, of the index
            of a sharded one, or of the folder that holds either.
        rename: From dotted paths in the model to PyTorch's names, or to None to leave them alone.
            In a mapping, a key is the start of a path or a single tensor, and may hold `*`, as in
            `{"blocks.*.fc1": "layer.*.mlp.fc1"}`. A tuple of paths shares one fused tensor. A
            function gets each layer's path, and gives its prefix.
        strict: Whether a missing key is an error, and an unused one a warning.
        eps, momentum: PyTorch's, for every norm that has them. Without them a layer keeps the value
            that you built it with. If you gave none it gets PyTorch's default, and if that changes
            an epsilon there is a warning.
        zero_centered: Whether the weights of layer and RMS norms are offsets from 1, as Gemma's.
        per_layer: From patterns of paths, such as `"*.norm1"`, to keywords of `load_torch`, to
            `{"transposed": True}` for linear layers stored as `[inputs, outputs]`, as GPT-2's, or
            to the `dim` of a spectral norm.
        stacked: The modules that `nnx.vmap` or `nnx.scan` stacked, where the keys leave a doubt.
            Their members have the paths that they would have in a list.

    Raises:
        KeyError: A tensor is missing. The message lists the missing and the unused keys.
        ValueError: A tensor does not fit its layer.

    Example:
        >>> import normjax.interop, normjax.nnx
        >>> from flax import nnx
        >>> rngs = nnx.Rngs(0)
        >>> fc = nnx.Linear(2, 1, use_bias=False, rngs=rngs)
        >>> model = nnx.Sequential(normjax.nnx.RMSNorm(2, epsilon=1e-5, rngs=rngs), fc)
        >>> state_dict = {"0.weight": [1.0, 2.0], "1.weight": [[3.0, 4.0]]}
        >>> report = normjax.interop.load_torch_model(model, state_dict, rename={"layers": ""})
        >>> print(report.loaded, fc.kernel[...].tolist())
        ['0.weight', '1.weight'] [[3.0], [4.0]]
    """
    view = _nnx_view_of(model)
    for_norms = {"eps": eps, "momentum": momentum, "zero_centered": zero_centered}
    naming = Naming(rename, stacked, per_layer, for_norms)
    parts, changes, report = _load_whole(view, state_dict, naming, strict)
    warn_of_unasked_changes(parts, changes)

    biased = []
    for layer in view.layers:
        if changes.settings.get(layer.path, {}).keys() - layer.settings.keys():
            biased.append(dotted(layer.path))
    if biased:
        warn(
            f"Flax's batch norm, at {listing(biased, 3)}, would go on training with a biased "
            "moving variance, unlike PyTorch's. Call `normjax.nnx.convert` before loading.",
            UserWarning,
        )
    view.write(changes)
    return report


def export_torch_model(
    model: nnx.Module,
    *,
    rename: Rename = None,
    zero_centered: bool = False,
    per_layer: PerLayer = None,
    stacked: Collection[str] = (),
    weight_norms: WeightNorms = "parametrizations",
) -> Exported:
    """Gives an NNX model's variables as a PyTorch state dict: the way back from loading.

    Args:
        model: Its norms may be normjax's or Flax's.
        rename, zero_centered: As in `load_torch_model`.
        per_layer: Likewise, but norms take the keywords of `export_torch`.
        stacked: Likewise. Without it, a stack is taken to be the outermost module that holds
            nothing but stacked layers.
        weight_norms: How to write a `WeightNorm` or `SpectralNorm`: `"parametrizations"` for those
            of `torch.nn.utils.parametrizations`, `"legacy"` for those of `torch.nn.utils`, or
            `"baked"` for a plain layer with the normalized weight.

    Returns:
        `(state_dict, torch_kwargs)`: new NumPy arrays, with floats in float32 or wider, and the
        arguments with which to build PyTorch's norms. A norm layer's are under its prefix, and a
        weight norm's or spectral norm's under the plain key of its weight.

    Example:
        >>> import normjax.interop
        >>> from flax import nnx
        >>> model = nnx.Sequential(nnx.Conv(3, 8, (5, 5), rngs=nnx.Rngs(0)))
        >>> state_dict, _ = normjax.interop.export_torch_model(model)
        >>> state_dict["layers.0.weight"].shape
        (8, 3, 5, 5)
    """
    naming = Naming(rename, stacked, per_layer, {"zero_centered": zero_centered})
    return export(name_parts(_nnx_view_of(model), naming), weight_norms)


def load_torch_variables(
    model: nn.Module,
    variables: Mapping[str, Any],
    state_dict: StateDict,
    /,
    *example_args: Any,
    rename: Rename = None,
    strict: bool = True,
    eps: float | None = None,
    momentum: float | None = None,
    zero_centered: bool | None = None,
    per_layer: PerLayer = None,
    stacked: Collection[str] = (),
    **example_kwargs: Any,
) -> tuple[Mapping[str, Any], LoadReport]:
    """Loads a PyTorch checkpoint into new variables for a Linen model, and gives the report too.

    A Linen module cannot be changed, so a warning names the norms that are not built as PyTorch's.

    Args:
        model: Its layers are found by tracing `model.init`.
        variables: They give the dtypes, the shardings and what is not loaded. Shapes will do.
        state_dict: As in `load_torch_model`.
        *example_args, **example_kwargs: What `init` takes after its keys. Shapes will do.
        rename, strict, eps, momentum, zero_centered, per_layer, stacked: As in `load_torch_model`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.interop
        >>> from flax import linen as nn
        >>> model, x = nn.Dense(1, use_bias=False), jnp.ones(2)
        >>> shapes = jax.eval_shape(model.init, jax.random.key(0), x)
        >>> state_dict = {"weight": [[3.0, 4.0]]}
        >>> variables, report = normjax.interop.load_torch_variables(model, shapes, state_dict, x)
        >>> print(model.apply(variables, x))
        [7.]
    """
    view = _linen_view_of(model, variables, example_args, example_kwargs)
    for_norms = {"eps": eps, "momentum": momentum, "zero_centered": zero_centered}
    naming = Naming(rename, stacked, per_layer, for_norms)
    _, changes, report = _load_whole(view, state_dict, naming, strict)
    if report.settings:
        warn(
            "To compute and train as in PyTorch, build these norms from `normjax.linen` with "
            f"{'; '.join(describe_settings(report.settings))}. If PyTorch's model has other "
            "values, pass them as `eps` and `momentum`.",
            UserWarning,
        )
    return view.written(changes), report


def export_torch_variables(
    model: nn.Module,
    variables: Mapping[str, Any],
    /,
    *example_args: Any,
    rename: Rename = None,
    zero_centered: bool = False,
    per_layer: PerLayer = None,
    stacked: Collection[str] = (),
    weight_norms: WeightNorms = "parametrizations",
    **example_kwargs: Any,
) -> Exported:
    """Gives a Linen model's variables as a PyTorch state dict, as `export_torch_model` does.

    Args:
        model, variables: A Linen module, and all of its variables.
        *example_args, **example_kwargs: What `init` takes after its keys. Shapes will do.
        rename, zero_centered, per_layer, stacked, weight_norms: As in `export_torch_model`.

    Example:
        >>> import jax, jax.numpy as jnp, normjax.interop
        >>> from flax import linen as nn
        >>> model, x = nn.Dense(3), jnp.ones(2)
        >>> variables = model.init(jax.random.key(0), x)
        >>> normjax.interop.export_torch_variables(model, variables, x)[0]["weight"].shape
        (3, 2)
    """
    view = _linen_view_of(model, variables, example_args, example_kwargs)
    naming = Naming(rename, stacked, per_layer, {"zero_centered": zero_centered})
    return export(name_parts(view, naming), weight_norms)


def _load_whole(
    view: ModelView, state_dict: StateDict, naming: Naming, strict: bool
) -> tuple[list[NamedPart], Changes, LoadReport]:
    """Loads a checkpoint that is meant for this model alone, so that unused keys are suspect."""
    with open_tensors(state_dict) as tensors:
        parts = name_parts(view, naming, tensors.keys)
        changes, report = load(parts, tensors, strict)
    unused = listing(report.unused)
    if not report.loaded:
        warn(f"Nothing was loaded. The state dict has {unused}. Check `rename`.", UserWarning)
    elif report.unused and strict:
        warn(f"Nothing reads the state dict's {unused}. `strict=False` allows that.", UserWarning)
    return parts, changes, report


def _nnx_view_of(model: nnx.Module) -> nnx_view.NnxView:
    if not isinstance(model, nnx.Module):
        raise TypeError(
            f"`model` must be an `nnx.Module`, but is a {type(model).__name__}. Linen models have "
            "`load_torch_variables` and `export_torch_variables`."
        )
    return nnx_view.view_of(model)


def _linen_view_of(
    model: nn.Module,
    variables: Mapping[str, Any],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> linen_view.LinenView:
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"`model` must be an instance of a Linen module, but is a {type(model).__name__}. NNX "
            "models have `load_torch_model` and `export_torch_model`."
        )
    if not isinstance(variables, Mapping):
        raise TypeError(
            "`variables` must be the mapping that `model.init` returns, but is a "
            f"{type(variables).__name__}."
        )
    return linen_view.view_of(model, variables, args, kwargs)
