"""The two sources of the truth: a reference, or else the function itself without its rules.

Both answer the same questions, and build each answer when it is first asked for.
"""

import abc
import dataclasses
import functools

from normjax.verify._numbers import hints
from normjax.verify._numbers.comparison import Pairing
from normjax.verify._numbers.judgement import Hint
from normjax.verify._pipeline.subject import Subject
from normjax.verify._pipeline.widening import gains_by_widening, pair_widened
from normjax.verify._programs.replay import FLOAT64, Replay, has_straight_through
from normjax.verify._programs.runner import FlatFunction, Runner
from normjax.verify._programs.versions import Versions

_WITHOUT_RULES = Replay(FLOAT64)


class Truth(abc.ABC):
    method: str  # what the report calls it
    is_reference: bool

    @property
    @abc.abstractmethod
    def derivative(self) -> Runner | None:
        """The true derivative of the native function, if autodiff can give it."""

    @property
    @abc.abstractmethod
    def baseline(self) -> Runner | None:
        """Plain autodiff in the native dtypes, which shows how much rounding is normal."""

    @property
    @abc.abstractmethod
    def widened(self) -> Pairing[Runner] | None:
        """The function's rules and the truth, both as wide as they go, if that is more exact."""

    @property
    @abc.abstractmethod
    def values(self) -> Runner:
        """The most exact source of the true values. It need not have a derivative."""

    @property
    @abc.abstractmethod
    def plain(self) -> Runner:
        """Trusted code in the native dtypes, which shows how much the values normally round."""

    @abc.abstractmethod
    def as_meant(self, version: Runner) -> list[tuple[Runner, Hint]]:
        """Derivatives of a version that honour what looks deliberate, each with its explanation."""


def choose_truth(subject: Subject) -> Truth:
    if subject.case.reference is None:
        return Autodiff(subject)
    return Reference(subject, subject.case.reference)


class Autodiff(Truth):
    """The function's own values, differentiated in float64 without its rules and stop_gradients."""

    method = "autodiff"
    is_reference = False

    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._versions = subject.versions
        self._as_meant: dict[Runner, list[tuple[Runner, Hint]]] = {}

    @functools.cached_property
    def derivative(self) -> Runner | None:
        if not self._versions.native.is_transparent():
            return None
        return self._versions.rewritten(self._versions.native, _WITHOUT_RULES)

    @functools.cached_property
    def baseline(self) -> Runner | None:
        return self._versions.rewritten(self._versions.native, Replay())

    @functools.cached_property
    def widened(self) -> Pairing[Runner] | None:
        wide = self._versions.wide
        if wide is None or not gains_by_widening(self._subject):
            return None
        trusted = self._versions.rewritten(wide, _WITHOUT_RULES)
        return pair_widened(self._subject, wide, trusted, self.method)

    @property
    def values(self) -> Runner:
        return self._versions.wider or self._versions.native

    @property
    def plain(self) -> Runner:
        return self._versions.native

    def as_meant(self, version: Runner) -> list[tuple[Runner, Hint]]:
        if version not in self._as_meant:
            stopped = dataclasses.replace(_WITHOUT_RULES, keep_stop_gradient=True)
            ways = []
            if version.contains("stop_gradient"):
                ways.append((stopped, hints.STOP_GRADIENT))
            if has_straight_through(version.trace("values")):
                through = dataclasses.replace(stopped, keep_straight_through=True)
                ways.append((through, hints.STRAIGHT_THROUGH))
            built = [(self._versions.rewritten(version, how), hint) for how, hint in ways]
            self._as_meant[version] = [(runner, hint) for runner, hint in built if runner]
        return self._as_meant[version]


class Reference(Truth):
    """A function that the user trusts, rules and all."""

    method = "reference"
    is_reference = True

    def __init__(self, subject: Subject, reference: FlatFunction) -> None:
        self._subject = subject
        self._native = Runner(reference, subject.case.arrays)
        self._versions = Versions(self._native, subject.point, subject.modes)
        ours, theirs = subject.native.packing.shapes, self._native.packing.shapes
        if ours != theirs:
            raise ValueError(
                "reference must return floating-point arrays of the same shapes as fn, but fn "
                f"returns {ours} and reference returns {theirs}."
            )

    @property
    def derivative(self) -> Runner | None:
        return self._versions.replayed or self._versions.wide or self.baseline

    @functools.cached_property
    def baseline(self) -> Runner | None:
        return self._versions.if_it_runs(lambda: self._native)

    @functools.cached_property
    def widened(self) -> Pairing[Runner] | None:
        if not gains_by_widening(self._subject):
            return None
        return pair_widened(self._subject, self._versions.wide, self._versions.wide, self.method)

    @functools.cached_property
    def values(self) -> Runner:
        # No mode is asked of it, so it may be written in NumPy.
        return Versions(self._native, self._subject.point, modes=[]).wide or self._native

    @property
    def plain(self) -> Runner:
        return self._native

    def as_meant(self, version: Runner) -> list[tuple[Runner, Hint]]:
        return []  # the reference says what is meant


class SharedReference(Reference):
    """A reference whose float64 version was compiled before, for a check at another dtype.

    The self-test checks each function at every dtype, float64 included, so it needs no wider runs.
    """

    widened = None

    def __init__(self, subject: Subject, exact: Runner) -> None:
        super().__init__(subject, exact.function)
        self._exact = exact

    @property
    def derivative(self) -> Runner:
        return self._exact
