"""Runs the checker on normjax's own functions, for `normjax verify`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import normjax
from normjax._backends.registry import DeclinedError
from normjax.verify._inputs.case import Case, make_case
from normjax.verify._inputs.leaves import Function, Value
from normjax.verify._numbers.measures import largest_error
from normjax.verify._numbers.runnable import Mode
from normjax.verify._pipeline.stages import check_without_reviews
from normjax.verify._pipeline.subject import prepare
from normjax.verify._pipeline.truth import SharedReference
from normjax.verify._programs.replay import FLOAT64
from normjax.verify._programs.runner import Runner
from normjax.verify._selftest import formulas, layers
from normjax.verify._selftest.norms import LAYERS, LEARNING_RATE, OPERANDS, Variant

# What the library promises: one unit in the last place in half precision.
LIMITS = {
    "float16": 2.0**-10,
    "bfloat16": 2.0**-7,
    "float32": 1e-5,
    "float64": 1e-10,
    "complex64": 1e-5,
}
# Of the outputs, under round_before_scale. Without that rounding, about a quarter differ.
_LEAST_EQUAL = 0.95
# A variant's formula in float64, compiled once: under "real", or a dtype that needs its own.
_Exact = dict[str, Runner]


@dataclasses.dataclass(frozen=True)
class Row:
    function: str
    variant: str
    dtype: str
    implementation: str
    verdict: str  # "pass", "fail", or "declined" by the implementation
    gradient_error: float | None = None
    output_error: float | None = None
    update_error: float | None = None  # of norm_param_update against optax.sgd
    limit: float | None = None
    detail: str = ""


@dataclasses.dataclass(frozen=True)
class Selection:
    variants: Sequence[Variant]
    dtypes: Sequence[str] | None  # None: all, but for most of the stages' combinations
    implementations: Sequence[str]
    forward: bool = False
    seed: int = 0


def run_suite(selection: Selection) -> Iterator[Row]:
    for variant in selection.variants:
        exact: _Exact = {}
        for dtype in selection.dtypes or _default_dtypes(variant):
            if dtype == "complex64" and _is_real_alone(variant):
                continue
            xla_alone = variant.function in ("stages", *layers.OF_WEIGHTS) or dtype == "complex64"
            for implementation in selection.implementations:
                if implementation == "xla" or not xla_alone:
                    yield _run_row(variant, dtype, implementation, selection, exact)


def _is_real_alone(variant: Variant) -> bool:
    if variant.function in LAYERS:
        return variant.function not in layers.OF_WEIGHTS
    return bool({"activation", "size", "gate"} & {*variant.options, *variant.operands})


def _default_dtypes(variant: Variant) -> Sequence[str]:
    """Every combination of the stages runs in float64, and one with every option in the rest."""
    has_all = variant.function != "stages" or variant.label == "strided group, unbiased"
    return list(LIMITS) if has_all else ["float64"]


def _run_row(
    variant: Variant, dtype: str, implementation: str, selection: Selection, exact: _Exact
) -> Row:
    row = Row(variant.function, variant.label, dtype, implementation, "fail", limit=LIMITS[dtype])
    wide = jax.enable_x64(True) if dtype == "float64" else contextlib.nullcontext()
    try:
        with wide, np.errstate(all="ignore"):
            return _measure(variant, row, selection, exact)
    except DeclinedError as error:
        return dataclasses.replace(row, verdict="declined", detail=str(error.reason))
    except Exception as error:  # one broken kernel must not hide the other rows
        return dataclasses.replace(row, detail=f"{type(error).__name__}: {error}")


def _measure(variant: Variant, row: Row, selection: Selection, exact: _Exact) -> Row:
    rng = np.random.default_rng(selection.seed)
    case, args = _make_case(variant, row, rng)
    assert case.reference is not None
    is_complex, rounds = row.dtype == "complex64", variant.rounds_in(row.dtype)
    key = row.dtype if is_complex or rounds else "real"
    if key not in exact:
        exact[key] = Runner(case.reference, case.arrays, [FLOAT64] * len(args))

    modes: list[Mode] = ["reverse"]
    if selection.forward and row.function != "stages":
        modes.append("forward")
    subject = prepare(case, modes, rng)
    report = check_without_reviews(subject, SharedReference(subject, exact[key]))
    errors = [each.error or 0.0 for each in report.findings if each.mode != "agreement"]
    row = dataclasses.replace(row, gradient_error=max(errors), output_error=report.output_error)
    if row.function == "stages" and not is_complex:
        update_error = _update_error(_spec_of(variant), args, exact[key], rng)
        row = dataclasses.replace(row, update_error=update_error)

    if rounds:
        rounded = subject.native.round_output(exact[key].values(subject.point, "reverse"))
        equal = np.mean(subject.outputs == rounded)
        if equal < _LEAST_EQUAL:
            detail = f"Only {equal:.0%} of the outputs are those of round_before_scale.\n{report}"
            return dataclasses.replace(row, detail=detail)
    measured = (row.gradient_error, row.output_error, row.update_error)
    if report.ok and all((error or 0.0) <= LIMITS[row.dtype] for error in measured):
        return dataclasses.replace(row, verdict="pass")
    return dataclasses.replace(row, detail=f"An error is above the limit.\n{report}")


def _make_case(
    variant: Variant, row: Row, rng: np.random.Generator
) -> tuple[Case, list[np.ndarray]]:
    """The library's function with its formula for a reference, and the arguments for both."""
    names, fixed = [], {}
    for name in variant.operands:
        if OPERANDS[name].differentiable:
            names.append(name)
        else:
            drawn = variant.draw(name, rng)
            fixed[name] = drawn if drawn.dtype == bool else drawn.astype(np.float32)

    def positional(function: Function, **options: object) -> Function:
        return lambda *args: function(**dict(zip(names, args, strict=True)), **fixed, **options)

    def draw() -> list[np.ndarray]:
        return [_rounded(variant.draw(name, rng), row.dtype, rng) for name in names]

    if variant.rounds_in(row.dtype):
        args = _clear_of_ties(draw, positional(variant.norm.formula, **variant.options), row.dtype)
    else:
        args = draw()
    formula = positional(variant.norm.outputs, **variant.formula_options(row.dtype))
    if row.function == "stages":
        spec = _spec_of(variant)
        fn = positional(lambda **arrays: _forward(spec, **arrays)[0])
        case = make_case(fn, args, formula, functools.partial(_backward, spec))
    else:
        function = functools.partial(_by_library, row.function)
        fn = positional(function, implementation=row.implementation, **variant.options)
        case = make_case(fn, args, formula)
    return dataclasses.replace(case, names=names), args


def _spec_of(variant: Variant) -> normjax.NormSpec:
    options = dict(variant.options)
    return normjax.NormSpec(normjax.NormType(options.pop("norm_type")), **options)


def _clear_of_ties(
    draw: Callable[[], list[np.ndarray]], formula: Callable[..., formulas.Results], dtype: str
) -> list[np.ndarray]:
    """Arguments whose whitened values round one way, whatever float32's error in them is."""
    whiten = jax.jit(lambda *args: formula(*args)["whitened"])
    while True:
        args = draw()
        with jax.enable_x64(True):
            whitened = np.asarray(whiten(*(x.astype(np.float64) for x in args)))
        sides = ((whitened * (1 + step)).astype(jnp.dtype(dtype)) for step in (-(2**-21), 2**-21))
        if np.array_equal(*sides):
            return args


def _by_library(function: str, **arguments: Value) -> Value:
    for name in arguments.keys() & OPERANDS.keys():
        part_of = OPERANDS[name].part_of
        if part_of:
            pair = list(arguments.get(part_of[0], (None, None)))
            pair[part_of[1]] = arguments.pop(name)
            arguments[part_of[0]] = tuple(pair)
    if arguments.get("activation") in formulas.FUNCTIONS:
        arguments["activation"] = formulas.FUNCTIONS[arguments["activation"]]
    results = (layers.CALLS.get(function) or getattr(normjax, function))(**arguments)
    return results[0] if function == "batch_norm" else results


def _forward(
    spec: normjax.NormSpec, x: Array, scale: Array, bias: Array
) -> tuple[Array, Array, Array]:
    statistics = normjax.norm_statistics(x, spec)
    return *normjax.normalize(x, statistics, scale, bias, spec), statistics.inv_std


def _backward(
    spec: normjax.NormSpec, dy: Array, x: Array, scale: Array, bias: Array
) -> tuple[Array, ...]:
    _, whitened, inv_std = _forward(spec, x, scale, bias)
    dx = normjax.norm_gradients(whitened, dy, inv_std, scale, spec)
    return dx, *normjax.norm_param_gradients(whitened, dy, spec)


def _rounded(values: np.ndarray, dtype: str, rng: np.random.Generator) -> np.ndarray:
    if dtype == "complex64":
        values = values + 0.5j * rng.normal(size=values.shape)
    if jnp.dtype(dtype).itemsize == 2:  # so that x + residual is exact, as it is in the formula
        values = np.round(16 * values) / 16
    return values.astype(jnp.dtype(dtype))


def _update_error(
    spec: normjax.NormSpec, args: Sequence[np.ndarray], exact: Runner, rng: np.random.Generator
) -> float:
    """How far `norm_param_update` lands from a step of `optax.sgd` on the formula's gradient."""
    import optax

    @jax.jit
    def update(x: Array, scale: Array, bias: Array, dy: Array) -> tuple[Array | None, ...]:
        whitened = _forward(spec, x, scale, bias)[1]
        return normjax.norm_param_update(whitened, dy, LEARNING_RATE, scale, bias, spec)

    dy = rng.normal(size=args[0].shape).astype(args[0].dtype)
    actual = np.asarray(jax.device_get(update(*args, dy))).astype(np.float64)
    point = [x.astype(np.float64) for x in args]
    gradients = exact.pull(point, dy.astype(np.float64).ravel())[0]
    with jax.enable_x64(True):
        optimizer = optax.sgd(LEARNING_RATE)
        steps, _ = optimizer.update(gradients[1:], optimizer.init(point[1:]))
        return largest_error(actual, np.asarray(optax.apply_updates(point[1:], steps)))
