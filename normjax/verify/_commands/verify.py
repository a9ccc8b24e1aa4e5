"""`normjax verify`: of normjax itself, of a function in a file, or of files of arrays."""

import argparse
import contextlib
import sys
import traceback
from pathlib import Path

import jax

from normjax.verify._api import GradientError
from normjax.verify._commands import dump, flags, folder, target
from normjax.verify._commands.flags import UsageError
from normjax.verify._report import Report
from normjax.verify._selftest import command as self_test
from normjax.verify._selftest.norms import OPTIONS

_FOR_A_FUNCTION = ("reference", "backward", "shape", "allow_surrogates")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "a function of yours to check. Without it or --arrays, normjax's own are checked"
    parser.add_argument("target", nargs="?", metavar="FILE.py:NAME", help=text)
    self_test.add_arguments(parser)
    add = parser.add_argument_group("for your own function or arrays").add_argument
    text = (
        "an .npz or .safetensors file of a kernel's x, y, dy, dx, ..., or a folder of such files; "
        "or a file of NAME's arguments"
    )
    add("--arrays", type=Path, metavar="PATH", help=text)
    add("--wrt", nargs="+", metavar="NAME", help="only these arguments' gradients")
    add("--values-only", action="store_true", help="the file holds no backward pass")
    add("--reference", metavar="FILE.py:NAME", help="a trusted function to compare with")
    add("--backward", metavar="FILE.py:NAME", help="a backward pass, in place of NAME's own")
    add("--shape", nargs="+", action="extend", help="of the arguments, as in 8,256 w=256,64")
    add("--allow-surrogates", action="store_true", help="accept straight-through gradients")
    flags.add_options(parser, "the norm's options, for --function with arrays or a function")


def run(options: argparse.Namespace) -> int:
    try:
        if options.target:
            report = _check_target(options)
        elif options.arrays:
            flags.refuse(options, _FOR_A_FUNCTION, "without FILE.py:NAME")
            flags.refuse(options, ("implementation", "forward", "seed"), "with --arrays")
            if options.arrays.is_dir():
                return folder.run(options)
            report = dump.check_file(options.arrays, options).report
        else:
            others = (*_FOR_A_FUNCTION, "wrt", "values_only", *OPTIONS)
            flags.refuse(options, others, "without FILE.py:NAME or --arrays")
            return self_test.run(options)
    except UsageError as error:
        print(f"normjax verify: {error}", file=sys.stderr)
        return 2
    if report is None:
        return 1
    print(report.to_json().rstrip() if options.json else report)
    return 0 if report.ok else 1


def _check_target(options: argparse.Namespace) -> Report | None:
    """None if the user's code ran a check of its own, and asserted that it passes."""
    wide = jax.enable_x64(True) if options.dtype == ["float64"] else contextlib.nullcontext()
    try:
        with wide, contextlib.redirect_stdout(sys.stderr):  # what it prints is no part of the JSON
            return target.run(options)
    except UsageError:
        raise
    except (Exception, SystemExit) as error:  # a sys.exit(0) in the file must not pass for a check
        traceback.print_exc()
        if _is_a_failed_check(error):
            return None
        raise UsageError(
            f"{options.target} could not be checked. For other inputs, pass --shape or --arrays, "
            "or name a function without parameters that returns (fn, *args)."
        ) from error


def _is_a_failed_check(error: BaseException) -> bool:
    """Whether it comes from `assert_gradients`, or from `assert report.ok, report`."""
    holds_a_report = any(isinstance(each, Report) for each in error.args)
    return isinstance(error, GradientError) or holds_a_report
