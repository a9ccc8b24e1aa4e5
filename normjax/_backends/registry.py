"""What a back end is, and which one computes a problem."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from normjax._jax import interfaces
from normjax._problem import steps
from normjax._problem.operands import Gradients, Operands, Results
from normjax._problem.problems import Problem

Reason = str | None
_TITLES = {"response": "local response norm", "unit_length": "L2 norm"}


class Passes(NamedTuple):
    """How a back end computes one kind of problem, on one device's share of the arrays.

    Both passes are traced while a program is lowered, after every transformation, so they need no
    derivative, batching or sharding rules. No array is empty, scale and bias are wide and have one
    shape, and a gradient may be returned wide.
    """

    forward: Callable[[Any, Operands], Results]
    # From (problem, operands, saved, cotangents, wanted). `saved` is the forward pass's moments,
    # or None where sets are so small that keeping them would cost more than measuring them again.
    backward: Callable[..., Gradients]
    # The operands and options that they know of. Other steps run around them as ordinary JAX, and
    # a call with anything else is declined.
    accepts: Callable[[Any, Operands], Collection[str]]
    # Further reasons to decline, and to leave the default to another. All read only array types.
    decline: Callable[[Any, Operands], Reason] = lambda *_: None
    is_slow: Callable[[Any, Operands], bool] = lambda *_: False


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str  # what `implementation=` calls it; back ends for different platforms may share one
    platform: str | None  # as JAX's lowering names it; None for all
    priority: int | None  # the highest that serves is the default; None is never the default
    passes: Mapping[str, Passes]  # by `Problem.kind`
    is_kernel: bool = True  # XLA cannot divide it among devices, and exports would need it
    unusable: Callable[[], Reason] = lambda: None  # what rules out even lowering
    absent: Callable[[], Reason] = lambda: None  # what rules out running here
    settings: Callable[[], Any] = lambda: None  # whatever else changes its code, such as tuning

    def decline(self, problem: Problem, operands: Operands) -> Reason:
        if reason := self.unusable():
            return reason
        if (passes := self.passes.get(problem.kind)) is None:
            return f"it takes no {_TITLES.get(problem.kind, problem.kind)}"
        if reason := passes.decline(problem, operands):
            return reason
        known = {"x", "residual", *steps.BEFORE, *steps.AFTER, *passes.accepts(problem, operands)}
        if unknown := sorted(problem.features(operands).keys() - known):
            return f"it takes no {', '.join(_TITLES.get(name, name) for name in unknown)}"
        return None


BACKENDS: list[Backend] = []


def names() -> list[str]:
    return list(dict.fromkeys(backend.name for backend in BACKENDS))


def availability() -> dict[str, Reason]:
    """For each implementation, why this installation cannot run it, or None if it can."""
    return {
        each.name: (interfaces.FAILURE if each.is_kernel else None)
        or each.unusable()
        or each.absent()
        for each in BACKENDS
    }


def require(name: str, problem: Problem, operands: Operands) -> None:
    """Raises unless the named implementation takes the problem: it never falls back."""
    reasons = [each.decline(problem, operands) for each in BACKENDS if each.name == name]
    if all(reasons):
        raise DeclinedError(name, reasons[0])


def choose(
    name: str | None, platform: str | None, kernels: bool, problem: Problem, operands: Operands
) -> Backend:
    """The back end for a program on `platform`. Without `kernels`, none is the default."""
    here = [each for each in BACKENDS if each.platform in (None, platform)]
    here.sort(key=lambda each: each.priority or 0, reverse=True)
    for backend in here:
        default = name is None and backend.priority is not None and kernels >= backend.is_kernel
        serves = (default or backend.name == name) and not backend.decline(problem, operands)
        if serves and not (default and backend.passes[problem.kind].is_slow(problem, operands)):
            return backend
    assert name is not None  # XLA serves every call
    require(name, problem, operands)  # vmap and sharding change the shapes after tracing
    own = " and ".join(str(each.platform) for each in BACKENDS if each.name == name)
    raise DeclinedError(
        name, f"it runs on {own}, and this program is for {platform or 'others too'}"
    )


class DeclinedError(ValueError):
    """An implementation that was asked for by name cannot serve a call."""

    def __init__(self, name: str, reason: Reason) -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return (
            f"implementation={self.name!r} cannot serve this call: {self.reason}. "
            "Pass implementation=None to use the fastest one that can."
        )
