"""Writes all the variables of a model as PyTorch's tensors."""

from typing import Any, get_args

import numpy as np

from normjax._jax.shapes import is_abstract
from normjax._tools.view.model import Variable
from normjax._tools.view.paths import dotted
from normjax.interop import _weight_norms
from normjax.interop._names import Index, NamedPart
from normjax.interop._rename import TorchName, incomplete_fusion
from normjax.interop._spellings import WeightNorms, spell
from normjax.interop._torch_conventions import export_norm
from normjax.interop._weight_norms import Arrays

# The state dict, and the arguments with which to build PyTorch's norms.
Exported = tuple[dict[str, np.ndarray], dict[str, dict[str, Any]]]


def export(parts: list[NamedPart], weight_norms: WeightNorms) -> Exported:
    if weight_norms not in get_args(WeightNorms):
        raise ValueError(
            f"`weight_norms` must be one of {get_args(WeightNorms)}, but is {weight_norms!r}."
        )
    writer = _Writer(weight_norms)
    for part in parts:
        writer.write(part)
    return writer.finished()


class _Writer:
    def __init__(self, style: WeightNorms) -> None:
        self.style = style
        self.state_dict: dict[str, np.ndarray] = {}
        self.arguments: dict[str, dict[str, Any]] = {}
        # For each fused tensor: the axis along which its pieces lie, and those written so far.
        self.fused: dict[str, tuple[int, list[np.ndarray | None]]] = {}

    def write(self, part: NamedPart) -> None:
        stacks = _on_host(part, part.variables)
        names: dict[str, dict[Index, TorchName]] = {}
        for index, path in part.members.items():
            arrays = _member(stacks, index)
            if self.style == "baked":
                arrays = {name: _baked(part, name, index, each) for name, each in arrays.items()}

            if part.layer is not None and part.is_norm:
                tensors, arguments = export_norm(part.layer, arrays, part.options)
                prefix = part.renaming.module(path)
                if prefix is not None:
                    self.arguments[prefix.key] = arguments
            else:
                tensors = {name: part.layout(name).to_torch(each) for name, each in arrays.items()}

            for name, tensor in tensors.items():
                if name not in names:
                    names[name] = part.names(name)
                if not names[name]:
                    continue
                if self.style != "baked" and part.wrappings.get(name):
                    self._add_wrapped(part, name, index, arrays[name], names[name][index])
                elif names[name][index].pieces > 1:
                    self._add_piece(names[name][index], tensor, part.layout(name).output_axis)
                else:
                    self._add(names[name][index].key, tensor)

    def _add(self, key: str, tensor: np.ndarray) -> None:
        first = self.state_dict.setdefault(key, tensor)
        if first is not tensor and not np.array_equal(first, tensor):
            raise ValueError(
                f"`rename` gives two different tensors the key `{key}`. To fuse them, give their "
                "paths as one tuple."
            )

    def _add_piece(self, name: TorchName, tensor: np.ndarray, axis: int) -> None:
        _, pieces = self.fused.setdefault(name.key, (axis, [None] * name.pieces))
        if pieces[name.piece] is not None and not np.array_equal(pieces[name.piece], tensor):  # type: ignore[arg-type]
            raise ValueError(f"`rename` gives two different tensors one place in `{name.key}`.")
        pieces[name.piece] = tensor

    def _add_wrapped(
        self, part: NamedPart, name: str, index: Index, weight: np.ndarray, torch_name: TorchName
    ) -> None:
        wrapping, key = part.wrapping(name), torch_name.key
        assert wrapping is not None
        if torch_name.pieces > 1:
            raise ValueError(
                f"`{key}` would be fused from layers that have wrappers of their own. Export with "
                "`weight_norms='baked'`."
            )
        own = _member(_on_host(part, wrapping.normalized.variables), index)
        method, tensors, dim = _weight_norms.take_apart(
            wrapping.wrapper, weight, own, part.layout(name), key
        )
        for role, spelled in spell(key, method, self.style).keys.items():
            self._add(spelled, tensors[role])
        self.arguments[key] = {"name": key.rpartition(".")[2], "dim": dim}
        if method == "spectral_norm":
            module = wrapping.wrapper.module
            self.arguments[key] |= {"n_power_iterations": module.n_steps, "eps": module.epsilon}

    def finished(self) -> Exported:
        for key, (axis, pieces) in self.fused.items():
            present = [piece for piece in pieces if piece is not None]
            if len(present) < len(pieces):
                raise incomplete_fusion(key, len(present), len(pieces))
            self._add(key, np.concatenate(present, axis))
        return self.state_dict, self.arguments


def _baked(part: NamedPart, name: str, index: Index, weight: np.ndarray) -> np.ndarray:
    wrapping = part.wrapping(name)
    if wrapping is None:
        return weight
    own = _member(_on_host(part, wrapping.normalized.variables), index)
    return _weight_norms.effective_weight(wrapping.wrapper, weight, own)


def _on_host(part: NamedPart, variables: dict[str, Variable]) -> Arrays:
    if any(is_abstract(variable.value) for variable in variables.values()):
        raise ValueError(f"`{dotted(part.path)}` has shapes but no values to export.")
    return {name: np.asarray(variable.value) for name, variable in variables.items()}


def _member(stacks: Arrays, index: Index) -> Arrays:
    return {name: np.asarray(stack[index]) for name, stack in stacks.items()}
