"""`normjax verify FILE.py:NAME`: checks a function of the user's."""

import argparse
import functools
import inspect
import sys
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from normjax import _user_code
from normjax.verify._api import check_gradients
from normjax.verify._commands import files, flags
from normjax.verify._commands.flags import UsageError
from normjax.verify._inputs import pytorch
from normjax.verify._inputs.leaves import Function, Value, parameters_of
from normjax.verify._report import Report
from normjax.verify._selftest.norms import NORMS, OPERANDS, OPTIONS, Options

_SHAPE = (8, 128)
_NAMES = {alias: name for name, each in OPERANDS.items() for alias in (name, *each.aliases)}
_ABOUT_INPUTS = ("arrays", "shape", "dtype", "function", *OPTIONS)
_ABOUT_THE_CHECK = ("reference", "backward", "wrt", "forward", "seed", "allow_surrogates")


def run(options: argparse.Namespace) -> Report:
    flags.refuse(options, ("implementation", "values_only"), "on a function of your own")
    target, module = _load(options.target)
    keywords = {
        "reference": options.reference and _load(options.reference)[0],
        "backward": options.backward and _load(options.backward)[0],
        "wrt": options.wrt,
        "mode": "both" if options.forward else None,
        "seed": options.seed,
        "allow_surrogates": options.allow_surrogates,
    }
    keywords = {name: value for name, value in keywords.items() if value}
    if callable(target) and parameters_of(target):
        return _check_function(target, module, options, keywords)
    flags.refuse(options, _ABOUT_INPUTS, f"since {options.target} brings its own inputs")
    recipe = target() if callable(target) else target
    if isinstance(recipe, Report):
        flags.refuse(options, _ABOUT_THE_CHECK, f"since {options.target} runs its own check")
        return recipe
    if not isinstance(recipe, tuple | list) or not recipe or not callable(recipe[0]):
        raise UsageError(
            f"{options.target} must be a function to check, or else be or return a report or a "
            f"tuple (fn, *args), but got {type(recipe).__name__}."
        )
    fn, *args = recipe
    if len(args) == 1 and isinstance(args[0], tuple) and _can_take(fn, args[0]):
        args = list(args[0])  # as (fn, (x, scale))
    return check_gradients(fn, *args, **keywords)


def _load(text: str) -> _user_code.Found:
    try:
        return _user_code.find(text)
    except _user_code.NotFoundError as error:
        raise UsageError(error) from error


def _can_take(fn: Function, args: tuple[Value, ...]) -> bool:
    try:
        inspect.Signature(parameters_of(fn)).bind(*args)
    except TypeError:
        return False
    return True


def _check_function(
    fn: Function, module: ModuleType, options: argparse.Namespace, keywords: dict[str, Value]
) -> Report:
    """Checks a function on arrays that are drawn, or read from a file, by its parameters' names."""
    function, settings = flags.one(options, "function"), flags.given_options(options)
    names, bound = _sort_parameters(fn, settings, options.target)
    if function:
        flags.refuse(options, ["reference"], "with --function")
        flags.check_options(function, settings)
        keywords["reference"] = _formula(function, names, settings)
    else:
        flags.refuse(options, set(settings) - set(bound.values()), f"on {options.target}")

    inputs = _read_inputs(names, options) if options.arrays else _draw_inputs(names, options)
    described = ", ".join(f"{name} {x.shape} in {x.dtype}" for name, x in inputs.items())
    print(f"Checking {options.target} on {described}.", file=sys.stderr, flush=True)
    args = [_in_the_framework_of(fn, module, x) for x in inputs.values()]
    if bound:
        fn = functools.partial(fn, **{name: settings[option] for name, option in bound.items()})
    return check_gradients(fn, *args, **keywords)


def _sort_parameters(
    fn: Function, settings: Options, target: str
) -> tuple[list[str], dict[str, str]]:
    """The parameters that take arrays, and those that take an option, with the option's name."""
    names, bound = [], {}
    for parameter in parameters_of(fn):
        option = "epsilon" if parameter.name == "eps" else parameter.name
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_needed = parameter.default is parameter.empty and not is_variadic
        is_affine = parameter.default is None and _NAMES.get(parameter.name) in ("scale", "bias")
        if option in settings:
            bound[parameter.name] = option
        elif is_needed and option in OPTIONS and option not in _NAMES:
            raise UsageError(f"{target} needs {flags.flag(option)}.")
        elif is_needed or is_affine:
            names.append(parameter.name)
    return names or ["x"], bound


def _in_the_framework_of(fn: Function, module: ModuleType, array: np.ndarray) -> Value:
    """A tensor for a PyTorch module, or if the function's file imports torch and not jax."""
    if pytorch.is_module(fn):
        weight = next(fn.parameters(), None)
        return pytorch.to_tensor(array, "cpu" if weight is None else weight.device)
    imported = set()
    for value in vars(module).values():
        if inspect.ismodule(value):
            imported.add(value.__name__.partition(".")[0])
    if "torch" in imported and "jax" not in imported:
        return pytorch.to_tensor(array, "cpu")
    return jnp.asarray(array)


def _formula(function: str, names: list[str], settings: Options) -> Function:
    norm = NORMS[function]
    operands = [_NAMES.get(name, name) for name in ["x", *names[1:]]]
    for name in operands:
        if name not in norm.operands:
            raise UsageError(f"{function} has no {name}. It has {', '.join(norm.operands)}.")
    return lambda *args: norm.outputs(**dict(zip(operands, args, strict=True)), **settings)


def _read_inputs(names: list[str], options: argparse.Namespace) -> dict[str, np.ndarray]:
    flags.refuse(options, ("shape", "dtype"), "with --arrays")
    arrays = files.read(options.arrays)
    missing = [name for name in names if name not in arrays]
    if missing:
        raise UsageError(
            f"{options.arrays} lacks {', '.join(missing)}. {options.target} needs "
            f"{', '.join(names)}, and the file has {', '.join(arrays) or 'nothing'}."
        )
    return {name: arrays[name] for name in names}


def _draw_inputs(names: list[str], options: argparse.Namespace) -> dict[str, np.ndarray]:
    shapes = {}
    for text in options.shape or ():  # "8,256" for the first argument, or "w=256,64"
        name, _, sizes = text.rpartition("=")
        shapes[name or names[0]] = flags.shape(sizes)
        if name and name not in names:
            raise UsageError(f"--shape names {name}, but the arguments are {', '.join(names)}.")
    first_shape = shapes.get(names[0], _SHAPE)
    dtype = jnp.dtype(flags.one(options, "dtype") or "float32")
    norm = NORMS[flags.one(options, "function") or "layer_norm"]
    settings = flags.given_options(options)
    rng = np.random.default_rng(options.seed)

    inputs = {}
    for name in names:
        operand = "x" if name == names[0] else _NAMES.get(name, "x")
        shape = shapes.get(name, norm.shape_of(operand, first_shape, settings))
        drawn = OPERANDS[operand].draw(rng, shape)
        if dtype.kind == "c" and OPERANDS[operand].differentiable:
            drawn = drawn + 1j * rng.normal(size=drawn.shape)
        inputs[name] = drawn if drawn.dtype == bool else drawn.astype(dtype)
    return inputs
