"""An equation that does nothing but hold some arrays, for a tool that reads the traced program."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from normjax._jax.programs import Equation, interface

_NAME = "normjax_note"


def note(label: Hashable, arrays: Sequence[jax.Array]) -> None:
    """Leaves the arrays in the program that is being traced. Each `vmap` adds an axis in front."""
    _primitive().bind(*arrays, label=label)


def label_of(equation: Equation) -> Hashable | None:
    return equation.params["label"] if equation.primitive.name == _NAME else None


@functools.cache
def _primitive() -> Any:
    primitive = interface("jax.extend.core:Primitive")(_NAME)
    to_front = interface("jax.interpreters.batching:bdim_at_front")

    def nothing(*operands: Any, label: Hashable) -> list[Any]:
        return []

    def batched(data: Any, operands: Any, mapped: Any, *, label: Hashable) -> Any:
        if any(axis is not None for axis in mapped):
            pairs = zip(operands, mapped, strict=True)
            operands = [to_front(*pair, data.size, data.explicit_mesh_axis) for pair in pairs]
        return primitive.bind(*operands, label=label), []

    def jvp(primals: Any, tangents: Any, *, label: Hashable) -> Any:
        return primitive.bind(*primals, label=label), []

    primitive.multiple_results = True
    primitive.def_impl(nothing)
    primitive.def_abstract_eval(nothing)
    interface("jax.interpreters.mlir:register_lowering")(primitive, nothing)
    interface("jax.interpreters.batching:fancy_primitive_batchers")[primitive] = batched
    interface("jax.interpreters.ad:primitive_jvps")[primitive] = jvp
    return primitive
