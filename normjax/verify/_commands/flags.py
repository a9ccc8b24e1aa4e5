"""The norms' options, as flags and as text in a file."""

import argparse
import math
from collections.abc import Collection

from normjax.verify._selftest.norms import NORMS, OPTIONS, Options

REAL_DTYPES = ("float16", "bfloat16", "float32", "float64")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
Setting = bool | int | float | str | tuple[int, ...]


class UsageError(Exception):
    """The command cannot run as it was given. The message is all that the user needs."""


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_options(parser: argparse.ArgumentParser, title: str) -> None:
    group = parser.add_argument_group(title)
    for name, kind in OPTIONS.items():
        text = "for " + ", ".join(key for key, norm in NORMS.items() if name in norm.options)
        if kind is bool:
            group.add_argument(flag(name), action=argparse.BooleanOptionalAction, help=text)
        elif isinstance(kind, list):
            group.add_argument(flag(name), choices=kind, help=text)
        else:
            metavar = {tuple: "AXIS", int: "N"}.get(kind, "X")
            group.add_argument(
                flag(name), nargs="+" if kind is tuple else 1, metavar=metavar, help=text
            )


def given_options(options: argparse.Namespace) -> dict[str, Setting]:
    settings = {}
    for name in OPTIONS:
        value = getattr(options, name)
        if value is not None:
            settings[name] = parse(name, ",".join(value) if isinstance(value, list) else str(value))
    return settings


def parse(name: str, text: str) -> Setting:
    kind = OPTIONS[name]
    try:
        if isinstance(kind, list):
            rule = " or ".join(kind)
            return kind[kind.index(text.lower())]
        if kind is bool:
            rule = "true or false"
            return _BOOLEANS[text.lower()]
        if kind is tuple:
            rule = "one axis or several"
            axes = tuple(map(int, text.split(",")))
            return axes if len(axes) > 1 else axes[0]
        least = 1 if kind is int and name != "batch_axes" else 0
        rule = f"{'an integer' if kind is int else 'a number'}, {least} or more"
        value = float(text)  # a file may hold an integer as 4.0
        if math.isfinite(value) and value >= least and kind(value) == value:
            return kind(value)
    except (ValueError, KeyError):
        pass
    raise UsageError(f"{name} must be {rule}, but got {text!r}.")


def check_options(function: str, options: Options) -> None:
    if function not in NORMS:
        raise UsageError(f"--function must be one of {', '.join(NORMS)} here, but got {function}.")
    norm = NORMS[function]
    unknown = [flag(name) for name in options if name not in norm.options]
    if unknown:
        known = ", ".join(map(flag, norm.options))
        raise UsageError(f"{function} has no {', '.join(unknown)}. Its options are {known}.")
    missing = [flag(name) for name in norm.options if name in norm.required and name not in options]
    if missing:
        raise UsageError(f"{function} needs {', '.join(missing)}.")
    if isinstance(options.get("channel_axis"), tuple) and function != "batch_norm":
        raise UsageError(f"{function} takes one --channel-axis, but got {options['channel_axis']}.")


def refuse(options: argparse.Namespace, names: Collection[str], reason: str) -> None:
    """A flag that would do nothing is an error."""
    given = []
    for name in names:
        value = getattr(options, name)
        # A norm's option that is False or 0 was typed. For the other flags, that is the default.
        if value or (name in OPTIONS and value is not None):
            given.append(flag(name))
    if given:
        raise UsageError(f"{', '.join(given)} would have no effect {reason}.")


def one(options: argparse.Namespace, name: str) -> str | None:
    """The value of a flag that elsewhere takes several."""
    values = list(dict.fromkeys(getattr(options, name) or []))
    if len(values) > 1:
        raise UsageError(f"{flag(name)} takes one name here, but got {', '.join(values)}.")
    return values[0] if values else None


def shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("()[]").replace("x", ",").replace(",", " ").split()
    if not sizes or not all(size.isdecimal() and int(size) for size in sizes):
        raise UsageError(f"a shape must be positive sizes such as 8,256, but got {text!r}.")
    return tuple(map(int, sizes))
