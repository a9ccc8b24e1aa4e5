"""What a back end is, and which one computes a problem."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from normjax._jax import interfaces
from normjax._problem import steps
from normjax._problem.operands import Gradients, Operands, Results
from normjax._problem.problems import Problem

Reason = str | None  # why not, or None if there is no obstacle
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
    # Any further reason to decline. This, `accepts` and `is_slow` read only the arrays' types.
    decline: Callable[[Any, Operands], Reason] = lambda *_: None
    # Whether to leave a call that it could take to another back end, unless asked for by name.
    is_slow: Callable[[Any, Operands], bool] = lambda *_: False


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to compute norms, on one platform or on all."""

    name: str  # what `implementation=` calls it; back ends for different platforms may share one
    platform: str | None  # as JAX's lowering names it; None for all
    priority: int | None  # the highest that serves is the default; None is never the default
    passes: Mapping[str, Passes]  # by `Problem.kind`
    is_kernel: bool = True  # XLA cannot divide it among devices, and exports would need it
    unusable: Callable[[], Reason] = lambda: None  # what rules out even lowering
    absent: Callable[[], Reason] = lambda: None  # what rules out running here
    settings: Callable[[], Any] = lambda: None  # whatever else changes its code, such as tuning

    def decline(self, problem: Problem, operands: Operands) -> Reason:
        """Why it cannot compute this problem."""
        passes = self.passes.get(problem.kind)
        if passes is None:
            return self.unusable() or _takes_no([problem.kind])
        reason = self.unusable() or passes.decline(problem, operands)
        if reason:
            return reason
        # Steps are never an obstacle, since they can run around it.
        known = {"x", "residual", *steps.BEFORE, *steps.AFTER, *passes.accepts(problem, operands)}
        unknown = problem.features(operands).keys() - known
        return _takes_no(unknown) if unknown else None


BACKENDS: list[Backend] = []


def names() -> list[str]:
    return list(dict.fromkeys(backend.name for backend in BACKENDS))


def availability() -> dict[str, Reason]:
    """For each implementation, why this installation cannot run it, or None if it can."""
    reasons: dict[str, Reason] = {}
    for backend in BACKENDS:
        if backend.is_kernel and interfaces.FAILURE:
            reasons[backend.name] = interfaces.FAILURE
        else:
            reasons[backend.name] = backend.unusable() or backend.absent()
    return reasons


def require(name: str, problem: Problem, operands: Operands) -> None:
    """Raises unless the named implementation takes the problem: it never falls back."""
    reasons = [each.decline(problem, operands) for each in BACKENDS if each.name == name]
    if all(reasons):
        raise DeclinedError(name, reasons[0])


def choose(
    name: str | None, platform: str | None, kernels: bool, problem: Problem, operands: Operands
) -> Backend:
    """The named back end, or else the default, for a program on `platform`.

    Without `kernels`, the default is never a kernel.
    """
    here = [each for each in BACKENDS if each.platform in (None, platform)]
    here.sort(key=lambda each: each.priority or 0, reverse=True)
    for backend in here:
        if name is None:
            may_serve = backend.priority is not None and (kernels or not backend.is_kernel)
        else:
            may_serve = backend.name == name
        if not may_serve or backend.decline(problem, operands):
            continue
        if name is not None or not backend.passes[problem.kind].is_slow(problem, operands):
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


def _takes_no(features: Collection[str]) -> str:
    return f"it takes no {', '.join(_TITLES.get(name, name) for name in sorted(features))}"
