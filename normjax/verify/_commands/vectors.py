"""`normjax vectors`: writes seeded inputs with their results in float64, as golden data."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

from normjax.verify._commands import files, flags
from normjax.verify._commands.flags import UsageError
from normjax.verify._selftest.command import function_name, seed
from normjax.verify._selftest.norms import (
    DIFFERENTIATED,
    NORMS,
    OPERANDS,
    Options,
    Variant,
    all_variants,
)
from normjax.verify._selftest.results import results_of

KINDS = ("normal", "far-from-zero", "outliers", "constant-rows", "odd-width", "mask")
# In standard deviations: as far as each dtype goes and still tells the elements apart.
_FAR = {"bfloat16": 32, "float16": 256, "float32": 1e4, "float64": 1e4}
_MOST_ELEMENTS = 2**24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def several(name: str, choices: list[str], **more: object) -> None:
        text = f"only these, of: {', '.join(choices)}"
        common = {"nargs": "+", "action": "extend", "metavar": "NAME", "help": text}
        parser.add_argument(name, choices=choices, **common, **more)  # type: ignore[arg-type]

    several("--function", list(NORMS), type=function_name)
    several("--kind", list(KINDS))
    text = "to add to those that the variants have, such as shortcut or modulation_scale"
    parser.add_argument("--operands", choices=list(OPERANDS), nargs="+", metavar="NAME", help=text)
    folder = "the folder to write to (default: vectors)"
    parser.add_argument("--output", "--out", "-o", type=Path, default="vectors", help=folder)
    parser.add_argument("--format", choices=("npz", "safetensors"), default="npz")
    dtype = "of the inputs (default: float32)"
    parser.add_argument("--dtype", choices=flags.REAL_DTYPES, default="float32", help=dtype)
    parser.add_argument("--shape", help="of x, such as 8,256")
    parser.add_argument("--seed", type=seed, default=0, help="of the inputs (default: 0)")
    parser.add_argument("--force", action="store_true", help="replace files that are there")
    flags.add_options(parser, "the norm's options, in place of its usual variants")


def run(options: argparse.Namespace) -> int:
    try:
        _write_all(options)
    except BrokenPipeError:
        raise
    except (UsageError, ValueError, OSError) as error:
        print(f"normjax vectors: {error}", file=sys.stderr)
        return 2
    return 0


def _write_all(options: argparse.Namespace) -> None:
    plan = dict(_plan(options))
    if not plan:
        raise UsageError("none of these functions takes a mask, so there is nothing to write.")
    for path in plan:
        if path.exists() and not options.force:
            raise UsageError(f"{path} is there already. Pass --force, or another --output.")
    for path, (variant, kind) in plan.items():
        arrays = _vector(variant, kind, options.dtype, np.random.default_rng(options.seed))
        stated = {"function": variant.function}
        for name, value in {**variant.norm.defaults, **variant.options}.items():
            if name not in OPERANDS and value is not None:
                stated[name] = value
        path.parent.mkdir(parents=True, exist_ok=True)
        files.write(path, arrays, stated)
        print(path, flush=True)


def _plan(options: argparse.Namespace) -> Iterator[tuple[Path, tuple[Variant, str]]]:
    """Each file to write, with its variant and its kind of input."""
    for variant in _variants(options):
        if options.shape:
            variant = dataclasses.replace(variant, shape=flags.shape(options.shape))
        variant = _with_operands(variant, options.operands or [])
        _check_shape(variant)
        for kind in options.kind or KINDS:
            if kind != "mask" or "mask" in variant.norm.operands:
                label = re.sub(r"\W+", "-", variant.label)
                name = ".".join(filter(None, (variant.function, label, kind, options.format)))
                yield options.output / name, (_shaped_for(kind, variant), kind)


def _variants(options: argparse.Namespace) -> list[Variant]:
    """Each function with the options that were given, or else in its usual variants and plain."""
    settings, functions = flags.given_options(options), options.function or list(NORMS)
    if settings and not options.function:
        raise UsageError(f"{flags.flag(next(iter(settings)))} needs --function.")
    variants = []
    for variant in all_variants():
        is_one_pass = not variant.options.get("stable", True)  # which has the same exact results
        if variant.function in functions and not is_one_pass:
            variants.append(variant)
    firsts = {variant.function: variant for variant in reversed(variants)}.values()
    if settings:
        return [_with_options(variant, settings) for variant in firsts]

    known = [(variant.function, _changed(variant)) for variant in variants]
    for first in firsts:
        if first.function != "stages":
            plain = _with_options(first, _required(first))
            if (plain.function, _changed(plain)) not in known:
                variants.append(plain)
    return variants


def _changed(variant: Variant) -> dict[str, object]:
    defaults = NORMS[variant.function].defaults
    return {name: value for name, value in variant.options.items() if value != defaults[name]}


def _required(variant: Variant) -> dict[str, object]:
    required = NORMS[variant.function].required
    return {name: value for name, value in variant.options.items() if name in required}


def _with_options(variant: Variant, settings: Options) -> Variant:
    flags.check_options(variant.function, settings)
    shape, norm = list(variant.shape), NORMS[variant.function]
    groups = settings.get("num_groups")
    if groups:
        (axis,) = norm.features(variant.shape, settings)
        shape[axis] = 5 * groups
    return dataclasses.replace(variant, label="", shape=tuple(shape), options=settings)


def _with_operands(variant: Variant, names: list[str]) -> Variant:
    for name in names:
        if name not in variant.norm.operands:
            raise UsageError(f"{variant.function} has no {name}. Choose with --function.")
    needed = ["gate"] if variant.options.get("gate_first") else []
    operands = dict.fromkeys([*variant.operands, *names, *needed])
    return dataclasses.replace(variant, operands=tuple(operands))


def _check_shape(variant: Variant) -> None:
    """Raises now what the formula would raise once some files are written."""
    norm, shape = NORMS[variant.function], variant.shape
    try:
        if np.prod(shape, dtype=float) > _MOST_ELEMENTS:
            raise ValueError(f"x may have at most {_MOST_ELEMENTS} elements.")
        if len(shape) < 2 and "channel_axis" in norm.defaults:
            raise ValueError("x needs an axis of samples and one of channels.")
        shapes = {name: variant.shape_of(name) for name in variant.operands}
        examples = {
            k: jax.ShapeDtypeStruct(v, np.float32) for k, v in shapes.items() if k != "mask"
        }
        jax.eval_shape(lambda given: norm.formula(**given, **variant.options), examples)
    except ValueError as error:
        title = f"{variant.function} ({variant.label})" if variant.label else variant.function
        raise UsageError(f"{title} at shape {shape}: {error}") from error


def _shaped_for(kind: str, variant: Variant) -> Variant:
    if kind == "mask":
        return _with_operands(variant, [kind])
    if kind != "odd-width":
        return variant
    features = NORMS[variant.function].features(variant.shape, variant.options)
    groups = variant.options.get("num_groups") or 1
    sizes = []
    for axis, size in enumerate(variant.shape):
        parts = groups if axis in features else 1
        sizes.append(parts * (size // parts | 1))  # each part has an odd size
    return dataclasses.replace(variant, shape=tuple(sizes))


def _vector(
    variant: Variant, kind: str, dtype: str, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    def rounded(values: np.ndarray) -> np.ndarray:
        return values if values.dtype == bool else values.astype(jnp.dtype(dtype)).astype(float)

    inputs = {name: variant.draw(name, rng) for name in variant.operands}
    x = inputs["x"]
    if kind == "far-from-zero":
        x += _FAR[dtype]
    elif kind == "outliers":
        where = rng.choice(x.size, max(1, x.size // 200), replace=False)
        x.flat[where] = rng.choice([-1e4, 1e4], where.size)
    elif kind == "constant-rows":  # two samples, one of them zeros; or a batch norm's channels
        is_batch = "batch" in (variant.function.split("_")[0], variant.options.get("norm_type"))
        axis = NORMS[variant.function].features(x.shape, variant.options)[0] if is_batch else 0
        for each in (inputs[name] for name in ("x", "residual") if name in inputs):
            rows = np.moveaxis(each, axis, 0)
            rows[:1], rows[1:2] = 1.5, 0
    inputs = {name: rounded(values) for name, values in inputs.items()}
    if "residual" in inputs:  # an exact sum is the same whether or not a kernel rounds it
        x = inputs["x"]
        residual = rounded(rounded(x + inputs["residual"]) - x)
        inputs["residual"] = np.where(rounded(x + residual) == x + residual, residual, 0)
    outputs = DIFFERENTIATED if "residual" in inputs else DIFFERENTIATED[:1]
    cotangents = {name: rounded(rng.normal(size=x.shape)) for name in outputs}

    fixed = {k: v for k, v in inputs.items() if v.dtype == bool}
    settings = variant.formula_options(dtype)
    with jax.enable_x64(True):
        results = jax.jit(
            lambda floats, us: results_of(variant.function, floats | fixed, settings, us)
        )({k: v for k, v in inputs.items() if k not in fixed}, cotangents)
    inputs |= {f"d{name}": cotangent for name, cotangent in cotangents.items()}
    narrow = {k: v if k in fixed else v.astype(jnp.dtype(dtype)) for k, v in inputs.items()}
    return narrow | {name: np.asarray(result) for name, result in results.items()}
