"""The function under test, ready to run."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from normjax.verify._inputs.case import Case
from normjax.verify._numbers.judgement import Hint, Judgement
from normjax.verify._numbers.measures import Point
from normjax.verify._numbers.runnable import Mode
from normjax.verify._programs.runner import Runner
from normjax.verify._programs.versions import Versions
from normjax.verify._report import Verdict


@dataclasses.dataclass(frozen=True)
class Subject:
    case: Case
    point: Point
    versions: Versions
    outputs: np.ndarray  # the native ones, at the point
    modes: Sequence[Mode]  # that run
    broken_modes: Mapping[Mode, str]  # that should run and do not, each with the reason
    notes: Sequence[str]
    rng: np.random.Generator  # for every stage, in turn

    @property
    def native(self) -> Runner:
        return self.versions.native

    @property
    def leaves(self) -> range:
        return range(len(self.point))


@dataclasses.dataclass(frozen=True)
class Standing:
    """Where one leaf stands: a judgement for each mode that runs. Stages pass lists of these."""

    leaf: int
    by_mode: Mapping[Mode, Judgement]

    @property
    def first(self) -> Judgement:
        """The first mode's judgement. Reviews go by it, since the other mode follows from it."""
        return next(iter(self.by_mode.values()))

    def with_judgement(self, mode: Mode, judgement: Judgement) -> "Standing":
        return Standing(self.leaf, {**self.by_mode, mode: judgement})

    def ruled(self, verdict: Verdict, hint: Hint) -> "Standing":
        by_mode = {mode: each.ruled(verdict, hint) for mode, each in self.by_mode.items()}
        return Standing(self.leaf, by_mode)


def prepare(case: Case, asked: Sequence[Mode] | None, rng: np.random.Generator) -> Subject:
    """Finds which modes run, of those that were `asked` for or else of both."""
    point = [np.asarray(x).astype(np.float64) for x in case.arrays]
    native = Runner(case.function, case.arrays)
    if not native.packing.size:
        raise ValueError("There is nothing to check: fn returns no floating-point values.")

    modes: list[Mode] = []
    errors: dict[Mode, Exception] = {}
    both: list[Mode] = ["reverse", "forward"]
    for mode in asked or both:
        try:
            if native.contains("custom_lin", mode):
                raise TypeError("a custom_vjp or an explicit backward function has none")
            native.tried(point, [mode])
            modes.append(mode)
        except Exception as error:
            errors[mode] = error
    if not modes and "reverse" in errors:
        raise errors["reverse"]

    broken_modes, notes = {}, []
    for mode, problem in errors.items():
        reason = first_line(problem).rstrip(".")
        # Nobody expects forward mode of every function, or reverse mode of a while_loop.
        if asked is None and (mode == "forward" or native.contains("while")):
            notes.append(f"No {mode} mode: {reason}.")
        else:
            broken_modes[mode] = reason
    # Reverse mode gives the outputs too, which saves a compilation.
    outputs = native.values(point, "reverse" if "reverse" in modes else "values")
    versions = Versions(native, point, modes)
    return Subject(case, point, versions, outputs, modes, broken_modes, notes, rng)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
