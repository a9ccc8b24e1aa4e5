"""Finds what a masked norm does with an empty set, and with a NaN in its padding.

Polynomials cannot tell `where(mask, x, 0)` from `x * mask`, or `count` from `maximum(count, 1)`.
The model's results can. So its own operations are run here, in NumPy, on a set of two elements.
"""

from typing import Literal, NamedTuple

import numpy as np

from normjax._sites import constants
from normjax._sites.algebra import PICKS, STACKS, SUMS, Interpreter, picked_position
from normjax._sites.elementwise import exponent
from normjax._sites.graph import Node, Value

Cause = Literal["empty set", "NaN in padding"]


class _Trial(NamedTuple):
    x: tuple[float, float]
    valid: tuple[bool, bool]


_ORDINARY = _Trial((0, 0), (True, True))
_TRIALS: dict[Cause, _Trial] = {
    "empty set": _Trial((0, 0), (False, False)),
    "NaN in padding": _Trial((0, np.nan), (True, False)),
}


def causes_of_nan(interpreter: Interpreter, root: Node, value: Value) -> frozenset[Cause] | None:
    """What makes the value NaN throughout a set. None if either gives it yet another number."""
    ordinary = _run(interpreter, root, value, _ORDINARY)[0]
    causes: set[Cause] = set()
    for cause, trial in _TRIALS.items():
        result = _run(interpreter, root, value, trial)[0]
        if np.isnan(result):
            causes.add(cause)
        elif result != ordinary:
            return None
    return frozenset(causes)


def clears_padding(interpreter: Interpreter, root: Node, y: Value) -> bool:
    """Whether a NaN in the padding is gone from y, even from its own place."""
    return not np.isnan(_run(interpreter, root, y, _TRIALS["NaN in padding"])[-1])


def _run(interpreter: Interpreter, root: Node, wanted: Value, trial: _Trial) -> np.ndarray:
    """The value at each of the two elements. Inside, a first axis holds the parts of a stack."""
    mask = interpreter.facts.mask
    assert mask is not None
    known = {
        interpreter.x: np.array([trial.x], float),
        mask.value: (np.array([trial.valid]) != mask.inverted).astype(float),
    }

    def evaluate(value: Value) -> np.ndarray:
        if value not in known:
            if value.constant is not None or interpreter.meanings.get(value) is None:
                return np.full((1, 1), 1.0 if value.constant is None else value.constant)
            operands = [evaluate(each) for each in value.operands]
            # An epsilon of 0 must not pass for a NaN of the mask's making.
            is_root = value.node is root
            known[value] = operands[0] * 0 + 1 if is_root else _apply(value, operands)
        return known[value]

    with np.errstate(all="ignore"):
        return evaluate(wanted)[0]


def _apply(value: Value, operands: list[np.ndarray]) -> np.ndarray:
    assert value.node is not None
    name, power = value.node.name, exponent(value.node)
    if power is not None:
        return operands[0] ** power
    if name in constants.RULES:
        return constants.RULES[name](*operands).astype(float)
    if name in SUMS:
        product = np.prod(np.broadcast_arrays(*operands), axis=0)
        only_multiplies = name == "dot_general" and not value.params["dimension_numbers"][0][0]
        return product if only_multiplies else product.sum(1, keepdims=True)
    if name in STACKS:
        return np.concatenate(np.broadcast_arrays(*operands))
    if name in PICKS:
        return operands[0][[picked_position(value)]]
    if name == "select_n":
        return np.where(operands[0], operands[2], operands[1])
    if name == "not":
        return 1 - operands[0]
    return operands[0]
