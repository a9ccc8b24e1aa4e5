"""Why something that resembles a norm is left alone."""

import math

from normjax._jax import programs
from normjax._sites.algebra import RULES, Interpreter
from normjax._sites.graph import Value
from normjax._sites.polynomials import Base
from normjax._sites.variances import Variance

NO_STATISTIC = (
    "the root is not of a mean taken here, as in an optimizer's update or a batch norm in inference"
)
NO_SQUARES = "no mean of an array's squares was found under the root"
NO_VARIANCE = "the root could not be read as one of a variance plus an epsilon"
STOPPED = "a stop_gradient on a statistic gives it other derivatives than a norm's"
DIFFERENTIATED = "it is already differentiated: rewrite the function, then differentiate that"
RETURNED = "the root leaves the call that computes it, and what it may divide lies outside"
TWO_MESHES = "part of it lies inside auto_axes or explicit_axes, and part outside"
ODD_PADDING = "it treats an empty set, or a NaN in the padding, in a way that no fused norm does"

_CLIPPED = "a statistic is clipped, or epsilon is a floor"
_OBSTACLES: dict[str | None, str] = {
    "max": _CLIPPED,
    "min": _CLIPPED,
    "clamp": _CLIPPED,
    "select_n": "a `where` inside it is no mask of the elements that it counts",
    "sharding_constraint": "it has a with_sharding_constraint inside, which fusing would drop",
    "name": "it has a checkpoint_name inside, which fusing would drop",
    "custom_jvp_call": "a statistic passes through a custom_jvp",
    "custom_vjp_call": "a statistic passes through a custom_vjp",
}
# Each interpretation of a root gets some way. The one that got furthest gives the reason.
NOTHING_READ, SQUARES_FOUND, VARIANCE_READ, EPSILON_READ, SURE = range(5)


class NearMiss(Exception):
    """It only resembles a norm."""

    def __init__(self, reason: str, progress: int = SQUARES_FOUND) -> None:
        self.reason, self.progress = reason, progress


def without_result(interpreter: Interpreter, variance: Variance) -> NearMiss:
    """For a root of a variance, when no later value is x divided by it."""
    for meaning in interpreter.meanings.values():
        terms = meaning.polynomial.terms if meaning else {}
        powers = [power for term in terms for name, power in term if isinstance(name, Base)]
        if powers == [0.5] and len(terms) == 2:
            return NearMiss("epsilon is added outside the root", SURE)
    if not math.isclose(variance.factor, 1, rel_tol=1e-12):
        count = math.prod(interpreter.facts.shape[axis] for axis in variance.over.axes)
        divisor = count / variance.factor
        reason = f"the sum of {count} squares is divided by {divisor:.6g}, not by n"
        if interpreter.facts.mask is not None or variance.over.devices:
            reason = f"the root is of {variance.factor:.6g} times the variance"
        return NearMiss(reason, EPSILON_READ)
    what = "x less its mean" if variance.center else "x"
    reason = f"the root is of x's statistics, but it does not divide {what}"
    return blocked(interpreter, reason, EPSILON_READ)


def blocked(interpreter: Interpreter, otherwise: str, progress: int) -> NearMiss:
    """The miss, with a better reason if some operation was in the way."""
    if any(each.operation == "stop_gradient" for each in (*interpreter.obstacles, interpreter.x)):
        return NearMiss(STOPPED, SURE)
    sums = [value for value in interpreter.meanings if value.operation == "reduce_sum"]
    if sums and all(each.size == interpreter.x.size for each in sums):
        return NearMiss("each set holds one value", progress)
    for obstacle in interpreter.obstacles:
        reason = _reason_for(obstacle, interpreter)
        if reason is not None:
            return NearMiss(reason, progress + 1)
    if interpreter.counted and otherwise == NO_VARIANCE:
        otherwise = "its squares are not averaged over one mask, or are divided by another count"
    return NearMiss(otherwise, progress)


def _reason_for(obstacle: Value, interpreter: Interpreter) -> str | None:
    name = obstacle.operation
    if name in programs.CALLS | programs.CONTROL:
        return f"part of it lies inside a {name}, and part outside"
    is_statistic = all(each.size < interpreter.x.size for each in obstacle.operands)
    if name in ("sharding_constraint", "name") or (is_statistic and name in _OBSTACLES):
        return _OBSTACLES[name]
    if is_statistic and name not in RULES:
        return f"a statistic passes through {name}"
    return None
