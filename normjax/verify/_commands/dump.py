"""`normjax verify --arrays FILE`: holds a kernel's arrays against a norm's formula."""

import argparse
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jax import Array

from normjax.verify._arrays import check_arrays
from normjax.verify._commands import files, flags
from normjax.verify._commands.contents import SPELLINGS, Arrays, Contents, ContentsError, renamed
from normjax.verify._commands.flags import UsageError
from normjax.verify._report import OUTPUT, Finding, Report
from normjax.verify._selftest.norms import DIFFERENTIATED, NORMS, OPTIONS, Options
from normjax.verify._selftest.results import UPDATED, results_of


class CheckedFile(NamedTuple):
    function: str
    against: str  # the report's note that gives the formula's options
    report: Report


def check_file(path: Path, options: argparse.Namespace) -> CheckedFile:
    try:
        return _check_file(path, options)
    except ContentsError as error:
        raise UsageError(f"in {path}, {error}") from error
    except ValueError as error:  # the formula's, for options that do not fit the arrays
        raise UsageError(error) from error


def _check_file(path: Path, options: argparse.Namespace) -> CheckedFile:
    arrays = files.read(path)
    stored = files.as_text(arrays.pop("function")) if "function" in arrays else None
    function = flags.one(options, "function") or stored
    if function is None or function not in NORMS:
        raise UsageError(f"--arrays needs --function, which is one of {', '.join(NORMS)}.")
    notes = []
    if stored not in (None, function):
        notes.append(f"--function {function} overrides the file's {stored}.")

    arrays = renamed(arrays, function)
    settings, overrides = _take_settings(arrays, flags.given_options(options))
    flags.check_options(function, settings)
    against = _describe_formula(function, settings)
    wrt = [SPELLINGS.get(name, name) for name in options.wrt or ()]
    contents = Contents(function, settings, arrays, None if options.values_only else wrt)
    notes += [*overrides, against, *contents.settle_dtypes(flags.one(options, "dtype"))]

    report = _check(contents)
    notes += _left_out(contents)
    return CheckedFile(function, against, dataclasses.replace(report, notes=tuple(notes)))


def _take_settings(arrays: Arrays, given: Options) -> tuple[Options, list[str]]:
    """The options from the flags and from `arrays`, which loses them; and notes on overrides."""
    stored, notes = {}, []
    for name in OPTIONS:
        if name in arrays:
            stored[name] = flags.parse(name, files.as_text(arrays.pop(name)))
            if name in given and given[name] != stored[name]:
                notes.append(f"{flags.flag(name)} overrides the file's {name} of {stored[name]}.")
    return {**stored, **given}, notes


def _describe_formula(function: str, settings: Options) -> str:
    norm = NORMS[function]
    used = [f"{name}={settings.get(name, norm.defaults[name])!r}" for name in norm.options]
    return f"Against {function}({', '.join(used)})."


def _check(contents: Contents) -> Report:
    arrays, results = contents.arrays, contents.results
    inputs = {name: arrays[name] for name in contents.varied}

    def reference(values: dict[str, Array]) -> list[Array]:
        computed = contents.formula(values)
        return [computed[name] for name in results]

    cotangents = [arrays.get(f"d{name}") if name in DIFFERENTIATED else None for name in results]
    report = check_arrays(
        reference,
        inputs,
        output=[arrays.get(name) for name in results],
        cotangent=cotangents,
        gradients=({name: arrays[f"d{name}"] for name in contents.checked},),
    )
    findings = _by_the_file_s_names(report, results)

    updated = [f"new_{name}" for name in UPDATED]
    updated = [name for name in updated if name in arrays and name not in contents.unused]
    if updated:
        findings += _by_the_file_s_names(_check_update(contents, inputs, updated), updated)
    order = [*contents.varied, *results, *updated]
    findings.sort(key=lambda each: order.index(each.argument))
    return dataclasses.replace(report, findings=tuple(findings))


def _check_update(contents: Contents, inputs: Arrays, names: Sequence[str]) -> Report:
    """Checks the parameters that the stages' `norm_param_update` gave."""
    if "dy" not in contents.arrays:
        raise UsageError(f"{names[0]} can be checked only with dy.")

    def reference(values: dict[str, Array], dy: np.ndarray) -> list[Array]:
        results = results_of(contents.function, values, contents.settings, {"y": dy})
        return [results[name] for name in names]

    dy, outputs = contents.arrays["dy"], [contents.arrays[name] for name in names]
    return check_arrays(reference, inputs, dy, output=outputs, cotangent=None, gradients=None)


def _by_the_file_s_names(report: Report, results: Sequence[str]) -> list[Finding]:
    """The report knows them as "output" number 0 and as "values['x']"."""
    findings = []
    for finding in report.findings:
        if finding.argument == OUTPUT:
            name = results[finding.output or 0]
        else:
            name = finding.argument.removeprefix("values['").removesuffix("']")
        findings.append(dataclasses.replace(finding, argument=name, output=None))
    return findings


def _left_out(contents: Contents) -> list[str]:
    notes = []
    unchecked = [f"d{name}" for name in contents.varied if name not in contents.checked]
    if "y" not in contents.arrays:
        unchecked.append("y")
    if unchecked:
        notes.append(f"Not checked: {', '.join(unchecked)}.")
    if contents.settings.get("round_before_scale"):
        notes.append("The rounding before the scale is allowed for, but is too small to show.")
    if contents.unused:
        notes.append(f"Not known, and so ignored: {', '.join(contents.unused)}.")
    return notes
