"""Calls the norm kernels: once for each pass, or twice with a sum over devices between."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from normjax._backends.cpu import library
from normjax._backends.cpu.layout import GROUPS, SAMPLES, Layout, plan
from normjax._backends.registry import Passes
from normjax._backends.xla.devices import pool_over_devices, sum_over_devices
from normjax._backends.xla.moments import overflow_guard, pool
from normjax._backends.xla.sums import sum_along
from normjax._problem.operands import (
    Cotangents,
    Gradients,
    Moments,
    Operands,
    Results,
    Wanted,
    statistics_dtype,
)
from normjax._problem.problems import Norm
from normjax._problem.steps import round_to

_ACCEPTED = (
    *("center", "unit_length", "axis_names", "axis_index_groups", "returns_moments", "as_written"),
    *("epsilon", "mask", "moments", "residual", "scale", "bias", "activation"),
)
_PARAMETERS = ("scale", "bias", "input_bias")

# These two are in the order of src/calls.h. A stream is a step's operand that has x's type.
_ACTIVATIONS = (None, "relu", "silu", "gelu", "jax_relu")
_STREAMS = ("modulation_scale", "modulation_shift", "shortcut", "gate")

# The optional buffers, in the order of src/handlers.cc. A result's name begins with "new".
_SUMS = ("sum_g", "sum_g_whitened")
_FIRST_BUFFERS = ("epsilon", "scale", "bias", "mask", *Moments._fields)
_LAST_BUFFERS = (*_STREAMS, *(f"new {name}" for name in _STREAMS), "input_bias", "new input_bias")
_BUFFERS = {
    "forward": (
        *_FIRST_BUFFERS,
        *("residual", "new y", "new total", "new count", "new shift", "new offset", "new var"),
        *_LAST_BUFFERS,
    ),
    "backward": (
        *_FIRST_BUFFERS,
        *("dy", "dtotal", *_SUMS, "new x", "new scale", "new bias"),
        *(f"new {name}" for name in _SUMS),
        *_LAST_BUFFERS,
    ),
}

Arrays = dict[str, jax.Array]
_Value = TypeVar("_Value")


def accepts(problem: Norm, operands: Operands) -> list[str]:
    accepted = list(_ACCEPTED)
    if _takes_input_bias(problem, operands):
        accepted.append("input_bias")
    else:
        operands = operands._replace(input_bias=None)
    if _takes_streams(problem, operands):
        accepted += [*_STREAMS, "gate_before", "rounding"]
    return accepted


def _takes_input_bias(problem: Norm, operands: Operands) -> bool:
    """It is packed like a scale, which must not cost a copy that the call would not make anyway."""
    if operands.input_bias is None:
        return False
    without = _plan(problem, operands._replace(input_bias=None)).layout
    return _copies(without) or not _copies(_plan(problem, operands).layout)


def _takes_streams(problem: Norm, operands: Operands) -> bool:
    """All of these steps or none, since one that ran outside would change the others' dtypes."""
    x = operands.x
    if operands.mask is not None or problem.dtype != x.dtype:
        return False
    for name in (*_STREAMS, "gate_before"):
        stream = getattr(operands, name)
        if stream is not None and (stream.shape, stream.dtype) != (x.shape, x.dtype):
            return False
    if problem.rounding is None:
        return True
    return problem.rounding == x.dtype and _plan(problem, operands).layout.elementwise


class _Plan(NamedTuple):
    layout: Layout
    # Reduced axes that the layout treats as kept, to be pooled between two kernels. That spares a
    # copy where parameters vary by sample and statistics do not.
    parts: tuple[int, ...] = ()


def _plan(problem: Norm, operands: Operands) -> _Plan:
    shape = operands.x.shape
    parameters = [operands.scale, operands.bias, operands.input_bias, *operands.small_modulation]
    shapes = [each.shape for each in parameters if each is not None]
    varying = jnp.broadcast_shapes(*shapes) if shapes else None
    layout = plan(shape, problem.axes, varying)
    if varying is not None and varying != shape and _copies(layout):
        parts = tuple(axis for axis in problem.axes if varying[axis] != 1)
        apart = plan(shape, tuple(a for a in problem.axes if a not in parts), varying)
        if parts != problem.axes and not _copies(apart):
            return _Plan(apart, parts)
    return _Plan(layout)


def _copies(layout: Layout) -> bool:
    """Whether it needs a transposed x, or parameters as large as x."""
    return layout.transposes or layout.size(*layout.parameter_slots) == math.prod(layout.shape)


def is_slow(problem: Norm, operands: Operands) -> bool:
    layout = _plan(problem, operands._replace(input_bias=None)).layout
    # With constant statistics a norm is elementwise, and XLA fuses it into its neighbours. Its
    # loop keeps up with memory only in full precision, along a last axis of enough channels, and
    # with one array to read.
    elementwise = operands.moments is not None and operands.shortcut is None
    fuses_well = elementwise and operands.x.dtype.itemsize >= 4
    return layout.transposes or (fuses_well and layout.runs_along_channels)


def forward(problem: Norm, operands: Operands) -> Results:
    kernel = _Kernel(problem, operands)
    layout = kernel.layout
    given: Arrays = {}
    results: list[str] = []
    if operands.residual is not None:
        given["residual"] = layout.arrange(operands.residual)
        results.append("total")

    if kernel.pools:
        found = kernel.forward(given, [*results, *Moments._fields])
        found |= kernel.pooled_moments(found)
        kernel.x = found.get("total", kernel.x)
        found |= kernel.forward(_picked(found, Moments._fields), ["y"])
    else:
        given |= kernel.packed_moments(operands.moments)
        if problem.returns_moments:
            results += Moments._fields
        found = given | kernel.forward(given, ["y", *results])

    total = layout.restore(found["total"]) if "total" in found else None
    moments = None
    if problem.returns_moments:
        moments = Moments(*(kernel.of_sets(found[name]) for name in Moments._fields))
    return Results(layout.restore(found["y"]).astype(problem.dtype), total, moments)


def backward(
    problem: Norm,
    operands: Operands,
    saved: Moments | None,
    cotangents: Cotangents,
    wanted: Wanted,
) -> Gradients:
    kernel = _Kernel(problem, operands)
    layout = kernel.layout
    given = kernel.packed_moments(operands.moments or saved)
    if kernel.pools and not given:
        given = kernel.pooled_moments(kernel.forward({}, Moments._fields))
    given["dy"] = layout.arrange(cotangents.y.astype(kernel.y_dtype))

    # The kernels have one gate, and a flag for where it acts.
    buffers = {name: "gate" if name == "gate_before" else name for name in sorted(wanted)}
    found: Arrays = {}
    if kernel.pools and wanted & {"x", "gate_before", "input_bias"}:
        # Channel parameters get their gradients with the sums, and elementwise ones with dx.
        early = [] if layout.elementwise else sorted(wanted & {"scale", "bias"})
        found = kernel.backward(given, [*early, *_SUMS])
        given |= kernel.pooled_sums(found)
    if cotangents.total is not None:
        given["dtotal"] = layout.arrange(cotangents.total)
    found |= kernel.backward(given, [name for name in buffers.values() if name not in found])

    gradients = {}
    for name, buffer in buffers.items():
        if name in _PARAMETERS:
            gradients[name] = layout.unpack_gradient(found[buffer], getattr(operands, name).shape)
        else:
            gradients[name] = layout.restore(found[buffer])
    return gradients


PASSES = Passes(forward, backward, accepts, lambda _, given: library.decline(given.x), is_slow)


class _Kernel:
    """The two entry points. They take and return packed arrays, by their names in `_BUFFERS`."""

    def __init__(self, problem: Norm, operands: Operands) -> None:
        assert operands.epsilon is not None
        layout, self.parts = _plan(problem, operands)
        self.problem, self.layout = problem, layout
        self.constant_moments = operands.moments is not None
        self.pools = not self.constant_moments and bool(problem.axis_names or self.parts)
        self.x = layout.arrange(operands.x)
        self.wide = statistics_dtype(self.x.dtype)
        converts = problem.dtype == self.x.dtype or self.wide in (problem.dtype, self.x.dtype)
        self.y_dtype = problem.dtype if converts else self.wide

        epsilon_per_set = operands.epsilon.size != 1
        self.flags = (  # in the order of src/handlers.cc
            problem.center,
            problem.unit_length,
            self.constant_moments,
            layout.elementwise,
            SAMPLES in layout.parameter_slots,
            epsilon_per_set,
            problem.rounding is not None,
            operands.gate_before is not None,
            problem.as_written,
        )

        if operands.gate_before is not None:
            operands = operands._replace(gate=operands.gate_before)
        if operands.input_bias is not None:
            rounded = round_to(operands.input_bias.astype(self.wide), self.x.dtype)
            operands = operands._replace(input_bias=rounded)
        packers: dict[str, Callable[[jax.Array], jax.Array]] = {"mask": layout.pack_mask}
        packers |= dict.fromkeys(_PARAMETERS, layout.pack_parameter)
        packers |= dict.fromkeys(_STREAMS, layout.arrange)
        packers["epsilon"] = layout.pack_sets if epsilon_per_set else lambda one: one
        self.operands: Arrays = {}
        for name, pack in packers.items():
            if getattr(operands, name) is not None:
                self.operands[name] = pack(getattr(operands, name))

    def packed_moments(self, moments: Moments | None) -> Arrays:
        if moments is None:
            return {}
        return {name: self.layout.pack_sets(array) for name, array in moments._asdict().items()}

    def pooled_moments(self, local: Arrays) -> Arrays:
        """The moments of whole sets, from those of this kernel's parts of them."""
        moments = Moments(*(self.layout.unpack_sets(local[name]) for name in Moments._fields))
        if self.parts:
            moments = pool(moments, self._sum_over_parts, overflow_guard(self.problem))
        return self.packed_moments(pool_over_devices(self.problem, moments))

    def pooled_sums(self, local: Arrays) -> Arrays:
        sums = tuple(self.layout.unpack_sets(local[name]) for name in _SUMS)
        if self.parts:
            sums = self._sum_over_parts(sums)
        sums = sum_over_devices(self.problem, sums)
        return dict(zip(_SUMS, map(self.layout.pack_sets, sums), strict=True))

    def of_sets(self, packed: jax.Array) -> jax.Array:
        """One value for each set, from an array that repeats it for each of the set's parts."""
        array = self.layout.unpack_sets(packed)
        return array[tuple(slice(1 if a in self.parts else None) for a in range(array.ndim))]

    def _sum_over_parts(self, values: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        return tuple(sum_along(each, self.parts) for each in values)

    def forward(self, given: Arrays, results: Sequence[str]) -> Arrays:
        return self._call("forward", given, results, self.x)

    def backward(self, given: Arrays, results: Sequence[str]) -> Arrays:
        """A result with an operand's name is that operand's gradient."""
        return self._call("backward", given, results, given["dy"])

    def _call(
        self, target: str, given: Arrays, results: Sequence[str], source: jax.Array
    ) -> Arrays:
        order = _BUFFERS[target]
        arrays = _picked(self.operands | given, order)
        types = _picked({f"new {name}": self._type_of(name) for name in results}, order)
        found = library.call(
            target,
            [self.x, *arrays.values(), *library.operation_count(source, self._operations(target))],
            list(types.values()),
            slots=self.layout.arranged_slots,
            rows_per_line=np.int64(self.layout.rows_per_line),
            present=_bits([name in arrays or name in types for name in order]),
            flags=_bits(self.flags),
            activation=np.int64(_ACTIVATIONS.index(self.problem.activation)),
        )
        return {name.removeprefix("new "): array for name, array in zip(types, found, strict=True)}

    def _type_of(self, result: str) -> library.ArrayType:
        if result in _PARAMETERS:
            return self.operands[result].shape, self.wide
        if result in (*Moments._fields, *_SUMS):
            return (self.layout.size(SAMPLES), 1, 1, self.layout.size(GROUPS), 1, 1), self.wide
        return self.x.shape, self.y_dtype if result == "y" else self.x.dtype

    def _operations(self, target: str) -> int:
        """About what XLA counts for each element in the same formula."""
        center = self.problem.center
        count = 1 + center + len(self.operands.keys() & {*_PARAMETERS, *_STREAMS})
        if not self.constant_moments:
            count += 2 + center
        if self.problem.activation:
            count += 1
        if target == "backward":
            count *= 2
        return math.ceil(count / 2) if self.pools else count  # two kernels share the pass


def _picked(named: Mapping[str, _Value], names: Sequence[str]) -> dict[str, _Value]:
    """Those of `names` that are present, in that order."""
    return {name: named[name] for name in names if name in named}


def _bits(values: Sequence[bool]) -> np.int64:
    return np.int64(sum(value << index for index, value in enumerate(values)))
