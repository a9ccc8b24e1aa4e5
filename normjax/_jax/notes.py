"""An equation that does nothing but hold some arrays, for a tool that reads the traced program."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normjax._jax.programs import Equation, interface

_NAME = "normjax_note"


def note(label: Hashable, arrays: Sequence[jax.Array]) -> jax.Array:
    """Leaves the arrays in the program that is being traced. Each `vmap` adds an axis in front.

    It returns a zero. `jax.grad` drops the note unless something that it keeps is made from that.
    """
    return _primitive().bind(*arrays, label=label)


def label_of(equation: Equation) -> Hashable | None:
    return equation.params["label"] if equation.primitive.name == _NAME else None


@functools.cache
def _primitive() -> Any:
    primitive = interface("jax.extend.core:Primitive")(_NAME)
    to_front = interface("jax.interpreters.batching:bdim_at_front")
    no_tangent = interface("jax.interpreters.ad:Zero")

    def zero(*operands: Any, label: Hashable) -> jax.Array:
        return jnp.zeros((), jnp.float32)

    def type_of_zero(*operands: Any, label: Hashable) -> Any:
        return jax.typeof(np.float32(0))

    def batched(data: Any, operands: Any, mapped: Any, *, label: Hashable) -> Any:
        if any(axis is not None for axis in mapped):
            pairs = zip(operands, mapped, strict=True)
            operands = [to_front(*pair, data.size, data.explicit_mesh_axis) for pair in pairs]
        return primitive.bind(*operands, label=label), None

    def jvp(primals: Any, tangents: Any, *, label: Hashable) -> Any:
        return primitive.bind(*primals, label=label), no_tangent(type_of_zero(label=label))

    primitive.def_impl(zero)
    primitive.def_abstract_eval(type_of_zero)
    lowering = interface("jax.interpreters.mlir:lower_fun")(zero, multiple_results=False)
    interface("jax.interpreters.mlir:register_lowering")(primitive, lowering)
    interface("jax.interpreters.batching:fancy_primitive_batchers")[primitive] = batched
    interface("jax.interpreters.ad:primitive_jvps")[primitive] = jvp
    return primitive
