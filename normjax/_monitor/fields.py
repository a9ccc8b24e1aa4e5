"""What is read at a norm, and what is known of it beforehand."""

import dataclasses
from typing import NamedTuple

import jax

from normjax._monitor.places import Place

# A variance that rounding moves by more than this share of itself has about one digit left.
WORST_VARIANCE_ERROR = 0.05


class Reading(NamedTuple):
    """What was measured at one norm.

    Each field is an array, float32 or wider, with a leading axis for each `scan` around the norm.
    In a `while_loop` it is the largest of any iteration, up to the first with a fault. In a branch
    of `cond` that was not taken it is 0.

    Attributes:
        input_max, input_rms: The largest magnitude and the root mean square of the input, after
            any residual was added to it. Both are NaN if any element is.
        output_max, output_rms: The same of the output, after the scale and bias.
        gradient_max, gradient_rms: The same of the loss's gradient with respect to the input.
            None under `monitor`, and where `jax.grad` does not look, as in a `while_loop`.
        variance_max: The largest value that a hand-written norm took the root of, as the model
            computed it. It is not finite if the squares overflowed. None for other norms.
        variance_error: For a variance computed as `mean(x²) - mean(x)²`, the share of it that is
            rounding, from 0 to 1, where that is worst. None for other norms.
        calls: How often the norm ran: 1, except within `cond` and `while_loop`.

    Example:
        >>> import normjax
        >>> _, readings = normjax.monitor(normjax.rms_norm)([1.0, -7.0])
        >>> (reading,) = readings.values()
        >>> print(reading.input_max, reading.input_rms)
        7.0 5.0
    """

    input_max: jax.Array
    input_rms: jax.Array
    output_max: jax.Array
    output_rms: jax.Array
    gradient_max: jax.Array | None
    gradient_rms: jax.Array | None
    variance_max: jax.Array | None
    variance_error: jax.Array | None
    calls: jax.Array


SIZES = Reading._fields[:6]


class Dtypes(NamedTuple):
    input: str
    output: str
    squares: str | None  # of a hand-written norm's statistics


@dataclasses.dataclass(frozen=True)
class NormSite:
    name: str
    source: str  # file:line
    dtypes: Dtypes
    hand_written: bool  # or else it is a call of normjax's
    place: Place
