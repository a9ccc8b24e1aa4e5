"""The table of norms behind `normjax verify`, `normjax verify --arrays` and `normjax vectors`.

A norm takes whatever its formula's signature names, and each such name is a row of `OPERANDS` or of
`OPTIONS`. So a new step is a parameter of `formulas.steps`, a row here, and a variant.
"""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal

import numpy as np

from normjax.verify._selftest import formulas

Shape = tuple[int, ...]
Options = Mapping[str, Any]
# x's shape, its features', one with the features of each sample, or one that the channels share.
Extent = Literal["x", "features", "per sample", "positions"]
DIFFERENTIATED = ("y", "sum")  # the results that the library returns, and that take a cotangent
LEARNING_RATE = 0.125  # for norm_param_update
STAGES = (
    "norm_statistics",
    "normalize",
    "norm_gradients",
    "norm_param_gradients",
    "norm_param_update",
)


@dataclasses.dataclass(frozen=True)
class Operand:
    extent: Extent  # of what is drawn
    draw: Callable[[np.random.Generator, Shape], np.ndarray] = lambda r, s: r.normal(0.5, 1, s)
    differentiable: bool = True
    aliases: tuple[str, ...] = ()  # what other libraries call it
    part_of: tuple[str, int] | None = None  # the library's argument, if that is a pair
    broadcasts: bool = False  # it may also have x's rank, with size 1 or x's along each axis


OPERANDS = {
    "x": Operand("x", aliases=("input",)),
    "residual": Operand("x"),
    "scale": Operand(
        "features",
        lambda r, s: r.normal(1, 0.25, s),
        aliases=("weight", "gamma", "w"),
        broadcasts=True,
    ),
    "bias": Operand("features", aliases=("beta", "b"), broadcasts=True),
    "modulation_scale": Operand(
        "per sample", lambda r, s: r.normal(0, 0.25, s), part_of=("modulation", 0), broadcasts=True
    ),
    "modulation_shift": Operand("per sample", part_of=("modulation", 1), broadcasts=True),
    "shortcut": Operand("x", broadcasts=True),
    "gate": Operand("x", broadcasts=True),
    "moving_mean": Operand(
        "features",
        lambda r, s: r.integers(16, size=s) / 16,
        False,
        ("running_mean",),
        ("moving", 0),
    ),
    "moving_var": Operand(
        "features", lambda r, s: r.integers(1, 21, s) / 8, False, ("running_var",), ("moving", 1)
    ),
    "mask": Operand("positions", lambda r, s: r.uniform(size=s) < 0.75, False, broadcasts=True),
}
# Each option's type, or its choices. A tuple stands for one axis or several.
OPTIONS: dict[str, type | list[str]] = {
    **dict.fromkeys(("epsilon", "momentum", "alpha", "beta", "kappa"), float),
    **dict.fromkeys(("axis", "channel_axis"), tuple),
    **dict.fromkeys(("num_groups", "size", "batch_axes"), int),
    **dict.fromkeys(("training", "zero_centered", "strided", "scaled", "stable"), bool),
    **dict.fromkeys(("unbiased", "unbiased_moving_var", "gate_first", "round_before_scale"), bool),
    "activation": ["relu", "silu", "gelu", *formulas.FUNCTIONS],
    "even": ["after", "before"],
    "norm_type": ["batch", "group", "instance", "layer"],
}


@dataclasses.dataclass(frozen=True)
class NormUnderTest:
    formula: Callable[..., formulas.Results]
    passes_to: tuple[Callable[..., Any], ...] = ()  # what takes the formula's `**rest`
    lacks: tuple[str, ...] = ()  # of their parameters

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Of every operand and option. Those that are `required` have `Parameter.empty`."""
        signatures = (inspect.signature(each) for each in (self.formula, *self.passes_to))
        return {
            p.name: p.default
            for signature in signatures
            for p in signature.parameters.values()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
            and p.name not in (*self.lacks, "x_dtype")
        }

    @property
    def required(self) -> list[str]:
        return [name for name, value in self.defaults.items() if value is inspect.Parameter.empty]

    @property
    def operands(self) -> list[str]:
        return [name for name in OPERANDS if name in self.defaults]

    @property
    def options(self) -> list[str]:
        return [name for name in self.defaults if name not in OPERANDS]

    def outputs(self, **arguments: Any) -> list[Any]:
        """The results that take a cotangent, in the library's order."""
        results = self.formula(**arguments)
        return [results[name] for name in DIFFERENTIATED if name in results]

    def features(self, x: Shape, options: Options) -> list[int]:
        name = "channel_axis" if "channel_axis" in self.defaults else "axis"
        axes = np.ravel(options.get(name, self.defaults.get(name, -1)))
        if not all(-len(x) <= axis < len(x) for axis in axes) or len({*axes % len(x)}) < len(axes):
            raise ValueError(f"{name} must name axes of x's shape {x}, but is {axes.tolist()}.")
        return sorted(map(int, axes % len(x)))

    def shape_of(
        self, operand: str, x: Shape, options: Options, extent: Extent | None = None
    ) -> Shape:
        extent, features = extent or OPERANDS[operand].extent, self.features(x, options)
        if extent == "features":
            return tuple(x[axis] for axis in features)
        if extent == "per sample":
            kept = [*range(options.get("batch_axes", 1)), *features]
            return tuple(n if axis in kept else 1 for axis, n in enumerate(x))
        is_shared = extent == "positions" and "channel_axis" in self.defaults
        return tuple(1 if is_shared and axis in features else n for axis, n in enumerate(x))


_STEPS, _UNCENTRED = (formulas.steps,), ("zero_centered",)
NORMS = {
    norm.formula.__name__: norm
    for norm in [
        NormUnderTest(formulas.batch_norm, _STEPS, _UNCENTRED),
        NormUnderTest(formulas.layer_norm, _STEPS),
        NormUnderTest(formulas.rms_norm, _STEPS, ("bias",)),
        NormUnderTest(formulas.add_layer_norm, (formulas.layer_norm, *_STEPS)),
        NormUnderTest(formulas.add_rms_norm, (formulas.rms_norm, *_STEPS), ("bias",)),
        NormUnderTest(formulas.mean_std_norm),
        NormUnderTest(formulas.l2_norm),
        NormUnderTest(formulas.group_norm, _STEPS, _UNCENTRED),
        NormUnderTest(formulas.instance_norm, _STEPS, _UNCENTRED),
        NormUnderTest(formulas.local_response_norm),
        NormUnderTest(formulas.stages),
    ]
}
# In the self-test alone.
LAYERS = {
    each.__name__: NormUnderTest(each)
    for each in (
        formulas.weight_norm,
        formulas.spectral_norm,
        formulas.batch_renorm,
        formulas.running_norm,
    )
}


@dataclasses.dataclass(frozen=True)
class Variant:
    """One call of a norm, which the self-test checks and `normjax vectors` writes."""

    function: str
    label: str
    shape: Shape  # of x
    operands: tuple[str, ...]
    options: Options = dataclasses.field(default_factory=dict)
    per_sample: tuple[str, ...] = ()  # parameters that are given x's rank

    @property
    def norm(self) -> NormUnderTest:
        return (NORMS | LAYERS)[self.function]

    def shape_of(self, operand: str) -> Shape:
        extent: Extent | None = "per sample" if operand in self.per_sample else None
        return self.norm.shape_of(operand, self.shape, self.options, extent)

    def draw(self, operand: str, rng: np.random.Generator) -> np.ndarray:
        return OPERANDS[operand].draw(rng, self.shape_of(operand))

    def rounds_in(self, dtype: str) -> bool:
        return bool(self.options.get("round_before_scale")) and dtype in ("float16", "bfloat16")

    def formula_options(self, dtype: str) -> Options:
        """For arrays that were widened from `dtype`."""
        return {**self.options, "x_dtype": dtype} if self.rounds_in(dtype) else self.options


# Sizes that fill some vector registers and leave a tail.
_ROWS, _LAST, _FIRST = (3, 5, 76), (3, 5, 7, 20), (3, 20, 5, 7)
_AFFINE = ("x", "scale", "bias")


def all_variants() -> Iterator[Variant]:
    moving = (*_AFFINE, "moving_mean", "moving_var")
    yield Variant("batch_norm", "training", _LAST, moving, {"training": True})
    options: dict[str, Any] = {"training": True, "channel_axis": 1, "activation": "relu"}
    yield Variant("batch_norm", "channels first, mask, relu", _FIRST, (*_AFFINE, "mask"), options)
    yield Variant("batch_norm", "inference", _LAST, moving, {"training": False})
    yield Variant("layer_norm", "", _ROWS, _AFFINE)
    yield Variant("rms_norm", "", _ROWS, ("x", "scale"))
    added = ("x", "residual", "scale")
    yield Variant("add_layer_norm", "", _ROWS, (*added, "bias"))
    yield Variant("add_rms_norm", "zero-centred", _ROWS, added, {"zero_centered": True})
    yield Variant("mean_std_norm", "", _ROWS, ("x",))
    yield Variant("l2_norm", "", _ROWS, ("x",))
    yield Variant("group_norm", "silu", _LAST, _AFFINE, {"num_groups": 4, "activation": "silu"})
    options = {"num_groups": 4, "channel_axis": 1, "strided": True}
    yield Variant("group_norm", "channels first, strided", _FIRST, _AFFINE, options)
    yield Variant("instance_norm", "gelu", _LAST, _AFFINE, {"activation": "gelu"})
    yield from _with_steps()
    windows: dict[str, dict[str, Any]] = {
        "cross-map": {"axis": (3,), "size": 5, "beta": 0.75},
        "in-map 1-D": {"axis": (2,), "size": 2, "beta": 1, "even": "after"},
        "in-map 2-D": {"axis": (1, 2), "size": 3, "beta": 0.6, "scaled": False},
    }
    for label, window in windows.items():  # an alpha far above the default makes the window matter
        options = {"alpha": 0.5, "kappa": 1.5, **window}
        yield Variant("local_response_norm", label, _LAST, ("x",), options)
    kinds = ("batch", "group", "strided group", "instance", "layer")
    for kind, unbiased, stable in itertools.product(kinds, (False, True), (True, False)):
        options = {"norm_type": kind.split()[-1], "num_groups": 4 if "group" in kind else None}
        options |= {"strided": "strided" in kind, "unbiased": unbiased, "stable": stable}
        label = kind + ", unbiased" * unbiased + ", one-pass" * (not stable)
        yield Variant("stages", label, _LAST, _AFFINE, options)
    yield from _of_layers()


def _with_steps() -> Iterator[Variant]:
    modulated = (*_AFFINE, "modulation_scale", "modulation_shift")
    yield Variant("layer_norm", "per sample, modulation", _ROWS, modulated, {}, ("scale", "bias"))
    options: dict[str, Any] = {"training": True, "activation": "relu"}
    yield Variant("batch_norm", "shortcut, relu", _LAST, (*_AFFINE, "shortcut"), options)
    gated = ("x", "scale", "gate")
    yield Variant("rms_norm", "rounded, gate", _ROWS, gated, {"round_before_scale": True})
    yield Variant("rms_norm", "gate first", _ROWS, gated, {"gate_first": True})
    options = {"num_groups": 4, "batch_axes": 0, "activation": "exact_gelu"}
    yield Variant("group_norm", "one image, exact gelu", _LAST[1:], (*_AFFINE, "gate"), options)


def _of_layers() -> Iterator[Variant]:
    epsilon, moving = {"epsilon": 1e-3}, ("moving_mean", "moving_var")
    yield Variant("weight_norm", "", _LAST, ("x", "scale"), epsilon)
    yield Variant("spectral_norm", "", _LAST, ("x",))
    limits = {"r_max": 1.25, "d_max": 0.25}  # which some channels reach, and some do not
    yield Variant("batch_renorm", "", _LAST, (*_AFFINE, *moving), limits | epsilon)
    yield Variant("running_norm", "", _LAST, ("x", *moving), {"count": 50, **epsilon})
