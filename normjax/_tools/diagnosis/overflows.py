"""Finds, in one batch's run, the first norm at which values stop being finite."""

import collections
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from normjax._monitor.rows import Fault, Row
from normjax._tools.diagnosis.distances import is_finite, is_usable
from normjax._tools.diagnosis.observing import Call, Run
from normjax._tools.diagnosis.positions import Member
from normjax._tools.diagnosis.rows import Cause

_OUTPUT = Member("(output)", None)


class Blame(NamedTuple):
    key: Hashable  # of a row, or a `Member` that has none yet
    cause: Cause
    evidence: str


def in_order(run: Run) -> Iterator[tuple[Hashable, Call | Row]]:
    """The layers' calls and the monitor's readings as they ran, each with the key of its row.

    A layer's own reading follows its call. Any other is of a norm that is no layer.
    """
    waiting = None
    events: list[Call | Row] = [*run.calls, *run.readings]
    for event in sorted(events, key=lambda event: event.order):
        if isinstance(event, Call):
            waiting = event.key
            yield event.key, event
        else:
            is_layers = waiting is not None and not event.site.hand_written
            yield (waiting if is_layers else member_of(event)), event
            waiting = None


def member_of(reading: Row) -> Member:
    """For a norm that is no layer. Nested scans count as one stack."""
    index = None
    for loop, step in zip(reading.site.place.loops, reading.index, strict=True):
        index = (index or 0) * loop.length + step
    return Member(reading.site.name, index)


def blames(run: Run) -> Iterator[Blame]:
    """Stops at the first overflow, since all that follows it is spoiled."""
    side_by_side = collections.defaultdict(set)
    for call in run.calls:
        side_by_side[call.order].add(call.key)
    last = None
    for key, event in in_order(run):
        if isinstance(event, Call):
            last = event
        elif last is not None and key == last.key and len(side_by_side[last.order]) > 1:
            key = Member(last.member.path, None)  # one reading covers a whole stack under `vmap`
        if isinstance(event, Row) and event.fault is Fault.DIGITS:
            share = event.values["variance_error"]
            rounding = f"rounding makes up about {share:.0%} of its variance, mean(x²) - mean(x)²"
            yield Blame(key, "lost-digits", rounding)
        evidence = _overflow_in_call(event) if isinstance(event, Call) else _overflow_in(event)
        if evidence:
            yield Blame(key, "not-finite", evidence)
            return
        if isinstance(event, Call) and event.summary.moving and not is_usable(event.summary.moving):
            return  # which `causes` reports
    # On its own, -inf is as likely to be a masked logit.
    if run.in_output and run.in_output != ["-inf"]:
        found = " and ".join(run.in_output)
        yield Blame(
            _OUTPUT, "not-finite", f"it holds {found}, though no norm's input or output did"
        )


def _overflow_in_call(call: Call) -> str | None:
    if not is_finite(call.summary.channels):
        return "its input holds NaN or inf, or values whose squares overflow"
    if call.summary.squares_overflow:
        return "the squares of its input overflow, as force_float32_reductions is False"
    return None


def _overflow_in(reading: Row) -> str | None:
    top, dtypes = reading.values["input_max"], reading.site.dtypes
    match reading.fault:
        case Fault.INPUT:
            return f"its input holds {top}"
        case Fault.SQUARES:
            return f"its input reaches {top:.3g}, and its squares overflow {dtypes.squares}"
        case Fault.OUTPUT:
            found = reading.values["output_max"]
            return f"its input is finite, but its {dtypes.output} output holds {found}"
    return None
