"""The loop over batches behind `recalibrate` and `diagnose`."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import jax
import rich.console
import rich.progress

Carry = TypeVar("Carry")


def stream(
    advance: Callable[[Carry, Any], Carry],
    carry: Carry,
    batches: Iterable[Any],
    *,
    tool: str,
    unpacking: str | None,
    progress_label: str | None = None,
) -> Carry:
    """Runs `carry = advance(carry, batch)` over the batches, with at most two in flight.

    `unpacking` shows how to take a batch apart, or is None if the user has already said how.
    """
    if progress_label is not None:
        console = rich.console.Console(stderr=True)
        batches = rich.progress.track(batches, progress_label, console=console)
    empty = True
    for batch in batches:
        previous = carry
        if empty and unpacking is not None and isinstance(batch, tuple | list | Mapping):
            carry = _first_batch_of_parts(advance, carry, batch, tool, unpacking)
        else:
            carry = advance(carry, batch)
        empty = False
        jax.block_until_ready(previous)  # or queued calls would pile up, each holding its batch
    if empty:
        raise ValueError(
            f"{tool} needs at least one batch, but `batches` gave none. "
            "If it is an iterator, it may have been used up already."
        )
    return carry


def _first_batch_of_parts(
    advance: Callable[[Carry, Any], Carry], carry: Carry, batch: Any, tool: str, unpacking: str
) -> Carry:
    advice = (
        f"{tool} gave the model each batch, a {type(batch).__name__} of {len(batch)}, as one "
        f"argument. To take apart a batch such as (x, y), pass {unpacking}."
    )
    try:
        carry = advance(carry, batch)
    except (TypeError, AttributeError, ValueError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(f"{error}\n{advice}") from error
    # Flax's layers would stack arrays of one shape, and so take the targets for more inputs.
    shapes = {getattr(part, "shape", None) for part in batch}
    if len(batch) > 1 and len(shapes) == 1 and None not in shapes:
        warnings.warn(advice, stacklevel=4)
    return carry
