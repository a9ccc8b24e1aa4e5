"""What `find_norms` returns."""

import dataclasses
import os
from collections.abc import Hashable, Sequence

from jax.tree_util import KeyPath
from rich import filesize

from normjax._jax import equations
from normjax._rewrite.rebuild import Notes, RewrittenSite
from normjax._sites.sites import Site

_STEP_NAMES = {
    "gate_before": "gate_first",
    "jax_relu": "relu",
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
    readers: tuple[str, ...] = ()  # file:line of each product or convolution that reads its result
    bytes_saved: int = 0  # by `recompute=True`, each time that it runs

    def __str__(self) -> str:
        epsilon = "traced" if self.epsilon is None else f"{self.epsilon:.3g}"
        text = (
            f"{_place(self.source, self.scope)}: {self.kind} norm over axes "
            f"{(*self.axes, *self.axis_names)} of {self.shape}, epsilon {epsilon}"
        )
        if self.steps:
            text += f", with {', '.join(self.steps)}"
        if self.readers:
            saved = filesize.decimal(self.bytes_saved) if self.bytes_saved else "nothing"
            text += f"; read by {_count(len(self.readers), 'product')}, recompute saves {saved}"
        return text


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
        lines = [f"Found {_count(len(self.found), 'norm')}."]
        lines += [f"  {each}" for each in self.found]
        if self.skipped:
            lines += [f"Left {len(self.skipped)} alone.", *(f"  {each}" for each in self.skipped)]
        return "\n".join(lines)


def report(notes: Notes, paths: Sequence[Sequence[KeyPath]]) -> Report:
    """`paths` says where each of the program's inputs lies among the arguments."""
    skipped = []
    for trail, reason in notes.skipped:
        skipped.append(Skipped(equations.source_line(trail), equations.scope(trail), reason))
    return Report(tuple(_found(each, paths) for each in notes.found), tuple(skipped))


def _found(finding: RewrittenSite, paths: Sequence[Sequence[KeyPath]]) -> Found:
    site = finding.site
    trail = (*finding.calls, *site.node.trail)
    steps = []
    for step in site.steps:
        name = str(site.problem.activation) if step == "activation" else step
        steps.append(_STEP_NAMES.get(name, name))
    epsilon = site.operands["epsilon"] if site.hand_written else site.inputs_of("epsilon")[0]
    readers = [(*finding.calls, *node.trail) for node in finding.products]
    return Found(
        source=equations.source_line(trail),
        scope=equations.scope(trail),
        kind=_kind(site),
        shape=site.shape,
        axes=site.problem.axes,
        axis_names=site.problem.axis_names,
        epsilon=epsilon.constant,
        steps=tuple(dict.fromkeys(steps)),
        hand_written=site.hand_written,
        weights=tuple(path for each in sorted(finding.weights) for path in paths[each]),
        readers=tuple(equations.source_line(each) for each in readers),
        bytes_saved=site.readers.bytes_kept if site.readers else 0,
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


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"
