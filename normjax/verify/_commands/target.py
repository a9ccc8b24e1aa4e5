"""`normjax verify FILE.py:NAME`: checks a function of the user's."""

import argparse
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

import jax.numpy as jnp
import numpy as np

from normjax import _user_code
from normjax.verify._api import check_gradients
from normjax.verify._commands import files, flags
from normjax.verify._commands.flags import UsageError
from normjax.verify._inputs import pytorch
from normjax.verify._inputs.leaves import parameters_of
from normjax.verify._report import Report
from normjax.verify._selftest.norms import NORMS, OPERANDS, OPTIONS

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


def _can_take(fn: Callable[..., Any], args: tuple[Any, ...]) -> bool:
    try:
        inspect.Signature(parameters_of(fn)).bind(*args)
    except TypeError:
        return False
    return True


def _check_function(
    fn: Callable[..., Any],
    module: ModuleType,
    options: argparse.Namespace,
    keywords: dict[str, Any],
) -> Report:
    """Checks a function on arrays that are drawn, or read from a file, by its parameters' names."""
    function, settings = flags.one(options, "function"), flags.given_options(options)
    names, bound = [], {}
    for p in parameters_of(fn):
        option = "epsilon" if p.name == "eps" else p.name
        is_needed = p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        if option in settings:
            bound[p.name] = option
        elif is_needed and option in OPTIONS and option not in _NAMES:
            raise UsageError(f"{options.target} needs {flags.flag(option)}.")
        elif is_needed or (p.default is None and _NAMES.get(p.name) in ("scale", "bias")):
            names.append(p.name)
    if function:
        flags.refuse(options, ["reference"], "with --function")
        flags.check_options(function, settings)
        keywords["reference"] = _formula(function, names or ["x"], settings)
    else:
        flags.refuse(options, set(settings) - set(bound.values()), f"on {options.target}")
    args = _inputs(names or ["x"], options, settings)
    described = ", ".join(f"{name} {x.shape} in {x.dtype}" for name, x in args.items())
    print(f"Checking {options.target} on {described}.", file=sys.stderr, flush=True)
    imported = {
        each.__name__.split(".")[0] for each in vars(module).values() if inspect.ismodule(each)
    }
    convert: Any = jnp.asarray
    if pytorch.is_module(fn) or ("torch" in imported and "jax" not in imported):
        weights = [*fn.parameters()] if pytorch.is_module(fn) else []  # type: ignore[attr-defined]
        convert = functools.partial(
            pytorch.to_tensor, device=weights[0].device if weights else "cpu"
        )
    if bound:
        fn = functools.partial(fn, **{name: settings[option] for name, option in bound.items()})
    return check_gradients(fn, *map(convert, args.values()), **keywords)


def _formula(function: str, names: list[str], settings: Mapping[str, Any]) -> Callable[..., Any]:
    norm = NORMS[function]
    operands = [_NAMES.get(name, name) for name in ["x", *names[1:]]]
    if unknown := [name for name in operands if name not in norm.operands]:
        raise UsageError(f"{function} has no {unknown[0]}. It has {', '.join(norm.operands)}.")
    return lambda *args: norm.outputs(**dict(zip(operands, args, strict=True)), **settings)


def _inputs(
    names: list[str], options: argparse.Namespace, settings: Mapping[str, Any]
) -> dict[str, np.ndarray]:
    if options.arrays:
        flags.refuse(options, ("shape", "dtype"), "with --arrays")
        arrays = files.read(options.arrays)
        if missing := [name for name in names if name not in arrays]:
            raise UsageError(
                f"{options.arrays} lacks {', '.join(missing)}. {options.target} needs "
                f"{', '.join(names)}, and the file has {', '.join(arrays) or 'nothing'}."
            )
        return {name: arrays[name] for name in names}
    parts = (text.rpartition("=") for text in options.shape or ())
    shapes = {name or names[0]: flags.shape(sizes) for name, _, sizes in parts}
    if unknown := [name for name in shapes if name not in names]:
        raise UsageError(f"--shape names {unknown[0]}, but the arguments are {', '.join(names)}.")
    x, dtype = shapes.get(names[0], _SHAPE), jnp.dtype(flags.one(options, "dtype") or "float32")
    norm, rng = (
        NORMS[flags.one(options, "function") or "layer_norm"],
        np.random.default_rng(options.seed),
    )
    inputs = {}
    for name in names:
        operand = "x" if name == names[0] else _NAMES.get(name, "x")
        drawn = OPERANDS[operand].draw(rng, shapes.get(name, norm.shape_of(operand, x, settings)))
        if dtype.kind == "c" and OPERANDS[operand].differentiable:
            drawn = drawn + 1j * rng.normal(size=drawn.shape)
        inputs[name] = drawn if drawn.dtype == bool else drawn.astype(dtype)
    return inputs
