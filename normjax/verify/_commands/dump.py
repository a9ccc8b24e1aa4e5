"""`normjax verify --arrays`: holds a file of a kernel's arrays against a norm's formula."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from normjax.verify._arrays import check_arrays
from normjax.verify._commands import files, flags
from normjax.verify._commands.flags import UsageError
from normjax.verify._programs.traces import is_inexact
from normjax.verify._report import OUTPUT, Report
from normjax.verify._selftest.norms import DIFFERENTIATED, NORMS, OPERANDS, OPTIONS, Shape
from normjax.verify._selftest.results import UPDATED, results_of

Arrays = dict[str, np.ndarray]
_ALIASES = {
    **{name: operand.aliases for name, operand in OPERANDS.items()},
    "y": ("output", "out"),
    "inv_std": ("rstd", "invstd"),
    "epsilon": ("eps",),
}
_GRADIENTS = ("d{}", "d_{}", "grad_{}", "{}_grad")


def _spellings() -> Iterator[tuple[str, str]]:
    yield "cotangent", "dy"
    for name in {*_ALIASES, *DIFFERENTIATED}:
        for alias in (name, *_ALIASES.get(name, ())):
            yield alias, name
            yield from ((form.format(alias), f"d{name}") for form in _GRADIENTS)


def run(options: argparse.Namespace) -> Report:
    flags.refuse(options, ("implementation", "forward", "seed"), "with --arrays")
    arrays, notes = files.read(options.arrays), list[str]()
    stored = files.as_text(arrays.pop("function")) if "function" in arrays else None
    function = flags.one(options, "function") or stored
    if function not in NORMS:
        raise UsageError(f"--arrays needs --function, which is one of {', '.join(NORMS)}.")
    if stored not in (None, function):
        notes.append(f"--function {function} overrides the file's {stored}.")
    arrays = _renamed(arrays, function)
    settings = _settings(function, arrays, flags.given_options(options), notes)
    wrt = [dict(_spellings()).get(name, name) for name in options.wrt or ()]
    dump = _Dump(function, settings, arrays, None if options.values_only else wrt)
    dump.check_contents(str(options.arrays))
    notes += dump.settle_dtypes(flags.one(options, "dtype"))
    return dump.check(notes)


def _renamed(arrays: Arrays, function: str) -> Arrays:
    spellings, names = dict(_spellings()), dict[str, str]()
    for key in arrays:
        name = key.lower() if key.lower() in NORMS[function].options else None
        name = name or spellings.get(key.lower(), key.lower())
        if name in names:
            raise UsageError(f"{names[name]} and {key} both stand for {name}. Keep one of them.")
        names[name] = key
    return {name: arrays[key] for name, key in names.items()}


def _settings(
    function: str, arrays: Arrays, given: Mapping[str, Any], notes: list[str]
) -> dict[str, Any]:
    """The options, from the flags and from the file, which loses them."""
    names = [name for name in OPTIONS if name in arrays]
    stored = {name: flags.parse(name, files.as_text(arrays.pop(name))) for name in names}
    notes += [
        f"{flags.flag(name)} overrides the file's {name} of {stored[name]}."
        for name in stored
        if given.get(name, stored[name]) != stored[name]
    ]
    flags.check_options(function, settings := stored | dict(given))
    used = {name: NORMS[function].defaults[name] for name in NORMS[function].options} | settings
    notes.append(f"Against {function}({', '.join(f'{k}={v!r}' for k, v in used.items())}).")
    return settings


@dataclasses.dataclass
class _Dump:
    function: str
    settings: dict[str, Any]
    arrays: Arrays
    wrt: list[str] | None  # empty for every operand, and None for the values alone

    def __post_init__(self) -> None:
        self.norm = NORMS[self.function]
        # A gradient in the file shows that the kernel had the operand.
        self.operands = [
            name
            for name in self.norm.operands
            if name in self.norm.required or {name, f"d{name}"} & set(self.arrays)
        ]
        self.varied = [name for name in self.operands if OPERANDS[name].differentiable]
        if unknown := [name for name in self.wrt or () if name not in self.varied]:
            raise UsageError(f"--wrt must be among {', '.join(self.varied)}, got {unknown[0]}.")
        self.checked = [] if self.wrt is None else self.wrt or self.varied

    def _formula(self, *values: Any) -> dict[str, Any]:
        fixed = {name: self.arrays[name] for name in self.operands}
        given = fixed | dict(zip(self.varied, values, strict=True))
        return self.norm.formula(**given, **self.settings)

    def check_contents(self, path: str) -> None:
        """Raises unless every array that is needed is there, and every known one has its shape."""
        x = self.arrays.get("x")
        if x is not None and (not x.size or x.ndim < 1 + ("channel_axis" in self.norm.defaults)):
            raise UsageError(f"x has too few axes or elements for {self.function}: {x.shape}.")
        needed = [*self.operands, *(["dy"] if self.checked else ["y"])]
        needed += [f"d{name}" for name in self.checked]
        shapes: dict[str, Shape] = {} if x is None else self._operand_shapes(x.shape)
        faults = self._faults(self.operands, shapes)
        self.results: list[str] = ["y"]
        if not faults:
            with jax.enable_x64(True):
                examples = (self.arrays[name].astype(float) for name in self.varied)
                results = jax.eval_shape(self._formula, *examples)
            self.results = sorted(results, key=lambda name: (name != "y", name))
            shapes |= {name: each.shape for name, each in results.items()}
            for name, array in self.arrays.items():  # statistics are kept flat, or with axes of 1
                if name in results and array.size == results[name].size < self.arrays["x"].size:
                    self.arrays[name] = array.reshape(shapes[name])
            shapes |= {f"d{name}": shapes[name] for name in DIFFERENTIATED if name in results}
            if self.function == "stages":
                shapes |= {f"new_{name}": shapes[name] for name in UPDATED if name in self.varied}
        self.unused = sorted(set(self.arrays) - set(shapes))
        if faults := self._faults(needed, shapes):
            optional = [
                name
                for name in {**dict.fromkeys(self.norm.operands), **shapes}
                if name not in needed
            ]
            found = {name: array.shape for name, array in self.arrays.items()}
            raise UsageError(
                f"in {path}, {'; '.join(faults)}.\n"
                f"{self.function} needs: {_listed(needed, shapes)}\n"
                f"It can also use: {_listed(optional, shapes) or 'nothing'}\n"
                f"The file has: {_listed(list(found), found) or 'nothing'}\n"
                "To check less, pass --wrt or --values-only. Shapes follow from x's, and from "
                f"{'--channel-axis' if 'channel_axis' in self.norm.defaults else '--axis'}."
            )

    def _operand_shapes(self, x: Shape) -> dict[str, Shape]:
        shapes = {name: self.norm.shape_of(name, x, self.settings) for name in self.norm.operands}
        for name in self.operands:
            own = self.arrays[name].shape if name in self.arrays else ()
            fits = len(own) == len(x) and all(a in (1, b) for a, b in zip(own, x, strict=True))
            if fits and OPERANDS[name].broadcasts:
                shapes[name] = own
        gradients = {f"d{k}": v for k, v in shapes.items() if OPERANDS[k].differentiable}
        return shapes | gradients | {"y": x, "dy": x}

    def _faults(self, needed: list[str], shapes: Mapping[str, Shape]) -> list[str]:
        faults = [f"{name} is missing" for name in needed if name not in self.arrays]
        for name, array in self.arrays.items():
            if name in shapes and array.shape != shapes[name]:
                faults.append(f"{name} has shape {array.shape} in place of {shapes[name]}")
            elif name == "mask" and not np.isin(array, (0, 1)).all():
                faults.append("mask holds other values than 0 and 1")
            elif name in shapes and name != "mask" and not _is_real(array.dtype):
                advice = " (view its bits as the float that they are)" * (array.dtype.kind in "iu")
                faults.append(f"{name} is {array.dtype} in place of a real float{advice}")
        return faults

    def settle_dtypes(self, stated: str | None) -> list[str]:
        """Gives back the dtype that the kernel had to arrays that were widened to be saved."""
        main = [self.arrays[name] for name in ("x", "y", "dy", "dx") if name in self.arrays]
        if self.settings.get("round_before_scale"):  # x's dtype then limits every result
            main = main[:1]
        fitting = (name for name in ("bfloat16", "float16", "float32") if _fit(main, name))
        dtype = stated or next(fitting, None)
        if dtype not in (None, *flags.REAL_DTYPES):
            raise UsageError(f"--dtype must be one of {', '.join(flags.REAL_DTYPES)}, got {dtype}.")
        if dtype is None or (
            not stated and all(x.itemsize <= jnp.dtype(dtype).itemsize for x in main)
        ):
            return []
        for name, array in self.arrays.items():
            if name in self.operands and name not in self.varied:
                continue
            if _is_real(array.dtype) and (array.shape == main[0].shape or _fit([array], dtype)):
                self.arrays[name] = array.astype(jnp.dtype(dtype))
        reason = "as --dtype says" if stated else "which holds every value exactly (see --dtype)"
        return [f"Judged as {dtype}, {reason}."]

    def check(self, notes: list[str]) -> Report:
        arrays, results = self.arrays, self.results

        def reference(values: dict[str, Any]) -> list[Any]:
            computed = self._formula(*(values[name] for name in self.varied))
            return [computed[name] for name in results]

        values = {name: arrays[name] for name in self.varied}
        report = check_arrays(
            reference,
            values,
            output=[arrays.get(name) for name in results],
            cotangent=[
                arrays.get(f"d{name}") if name in DIFFERENTIATED else None for name in results
            ],
            gradients=({name: arrays[f"d{name}"] for name in self.checked},),
        )
        findings = _named(report, results)
        if updated := [
            f"new_{name}" for name in UPDATED if f"new_{name}" in set(arrays) - set(self.unused)
        ]:
            findings += _named(self._check_update(values, updated), updated)
        left = [f"d{name}" for name in self.varied if name not in self.checked]
        left += ["y"] * ("y" not in arrays)
        notes += [f"Not checked: {', '.join(left)}."] * bool(left)
        if self.settings.get("round_before_scale"):
            notes.append("The rounding before the scale is allowed for, but is too small to show.")
        notes += [f"Not known, and so ignored: {', '.join(self.unused)}."] * bool(self.unused)
        order = [*self.varied, *results, *updated]
        findings.sort(key=lambda each: order.index(each.argument))
        return dataclasses.replace(report, findings=tuple(findings), notes=tuple(notes))

    def _check_update(self, values: Arrays, names: list[str]) -> Report:
        if "dy" not in self.arrays:
            raise UsageError(f"{names[0]} can be checked only with dy.")

        def reference(values: dict[str, Any], dy: Any) -> list[Any]:
            results = results_of(self.function, values, self.settings, {"y": dy})
            return [results[name] for name in names]

        check = functools.partial(check_arrays, cotangent=None, gradients=None)
        return check(reference, values, self.arrays["dy"], output=[self.arrays[n] for n in names])


def _named(report: Report, results: list[str]) -> list[Any]:
    """The findings, under the names that the file has for operands and results."""
    return [
        dataclasses.replace(each, argument=results[each.output or 0], output=None)
        if each.argument == OUTPUT
        else dataclasses.replace(each, argument=each.argument.split("'")[1])
        for each in report.findings
    ]


def _is_real(dtype: np.dtype) -> bool:
    return is_inexact(dtype) and dtype.kind != "c"


def _fit(arrays: list[np.ndarray], dtype: str) -> bool:
    with np.errstate(all="ignore"):
        pairs = ((x.astype(jnp.dtype(dtype)).astype(float), x.astype(float)) for x in arrays)
        return all(np.array_equal(*pair, equal_nan=True) for pair in pairs)


def _listed(names: list[str], shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {shapes[name]}" if name in shapes else name for name in names)
