"""What `find_norms` returns."""

import dataclasses
import os
from collections.abc import Hashable, Sequence

from jax.tree_util import KeyPath

from normjax._jax import equations
from normjax._rewrite.rebuild import Rebuilder, Trail
from normjax._sites.sites import Site

_STEP_NAMES = {
    "gate_before": "gate_first",
    "rounding": "round_before_scale",
    "modulation_scale": "modulation",
    "modulation_shift": "modulation",
}


@dataclasses.dataclass(frozen=True)
class Found:
    """A norm that `rewrite` runs as normjax's."""

    source: str  # file:line
    scope: str  # the enclosing `jax.named_scope`s
    kind: str  # "layer", "rms", "group", "instance" or "batch"
    shape: tuple[int, ...]  # x's, with groups split
    axes: tuple[int, ...]
    axis_names: tuple[Hashable, ...]
    epsilon: float | None  # None if it is traced
    steps: tuple[str, ...]
    hand_written: bool  # or else it is a call of normjax's
    # The key paths of the arguments that are its scale and bias, from a position or keyword on.
    weights: tuple[KeyPath, ...]

    def __str__(self) -> str:
        epsilon = "traced" if self.epsilon is None else f"{self.epsilon:.3g}"
        return (
            f"{_place(self.source, self.scope)}: {self.kind} norm over axes "
            f"{(*self.axes, *self.axis_names)} of {self.shape}, epsilon {epsilon}"
            f"{', with ' * bool(self.steps)}{', '.join(self.steps)}"
        )


@dataclasses.dataclass(frozen=True)
class Skipped:
    """Something that resembles a norm, and that `rewrite` leaves alone."""

    source: str
    scope: str
    reason: str

    def __str__(self) -> str:
        return f"{_place(self.source, self.scope)}: {self.reason}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """One entry for each site. A loop's body has its sites once, however often it runs."""

    found: tuple[Found, ...]
    skipped: tuple[Skipped, ...]

    def __repr__(self) -> str:
        lines = [f"Found {len(self.found)} norm{'s' * (len(self.found) != 1)}."]
        lines += [f"  {each}" for each in self.found]
        if self.skipped:
            lines += [f"Left {len(self.skipped)} alone.", *(f"  {each}" for each in self.skipped)]
        return "\n".join(lines)


def report(rebuilt: Rebuilder, paths: Sequence[Sequence[KeyPath]]) -> Report:
    """`paths` says where each of the program's inputs lies among the arguments."""
    skipped = (
        Skipped(equations.source_line(trail), equations.scope(trail), reason)
        for trail, reason in rebuilt.skipped
    )
    found = (
        _found(trail, site, tuple(path for each in sorted(inputs) for path in paths[each]))
        for trail, site, inputs in rebuilt.found
    )
    return Report(tuple(found), tuple(skipped))


def _found(trail: Trail, site: Site, weights: tuple[KeyPath, ...]) -> Found:
    epsilon = site.operands["epsilon"]
    steps = (site.problem.activation if s == "activation" else s for s in site.steps)
    return Found(
        equations.source_line(trail),
        equations.scope(trail),
        _kind(site),
        site.shape,
        site.problem.axes,
        site.problem.axis_names,
        epsilon.constant if site.hand_written else site.inputs_of("epsilon")[0].constant,
        tuple(dict.fromkeys(_STEP_NAMES.get(name, name) for name in steps if name)),
        site.hand_written,
        weights,
    )


def _kind(site: Site) -> str:
    """The usual name for these axes. Only the axes decide what is computed."""
    problem, rank = site.problem, len(site.shape)
    if not problem.center:
        return "l2" if problem.unit_length else "rms"
    axes, features = set(problem.axes), site.axes_of("scale") | site.axes_of("bias")
    last = axes == set(range(rank - len(axes), rank))
    if features & axes and features - axes - {0}:
        return "group"
    if problem.channel_axis is not None and not (last and features and features <= axes):
        return "group"
    if features & axes or (last and not features):
        return "layer"
    if 0 in axes or problem.axis_names:
        return "batch"
    return "instance" if rank > 2 else "layer"


def _place(source: str, scope: str) -> str:
    return source.removeprefix(os.getcwd() + os.sep) + f" ({scope})" * bool(scope)
