"""`normjax info`: the versions, the devices, and which implementations can run here."""

import argparse
import importlib.metadata
import platform
import re

import jax

from normjax._backends import registry
from normjax._backends.cpu import library
from normjax.verify._report import table

NEWEST_TESTED = {"jax": "0.12.1", "flax": "0.12.12"}


def version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "(not installed)"


def _release(text: str) -> list[int]:
    """A version's first three numbers, which a nightly build or a rebuild shares."""
    return [int(number) for number in re.findall(r"\d+", text)[:3]]


def _described(package: str) -> str:
    installed, tested = version(package), NEWEST_TESTED.get(package)
    if tested and _release(installed) > _release(tested):
        return f"{installed} (newer than {tested}, the newest tested: run `normjax verify`)"
    return installed


def run(options: argparse.Namespace) -> int:
    devices = jax.devices()
    rows = [(name, _described(name)) for name in ("normjax", "jax", "jaxlib", "flax", "optax")]
    rows += [
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("devices", f"{len(devices)} x {devices[0].device_kind}"),
    ]
    implementations = []
    for name, reason in registry.availability().items():
        detail = f" ({library.instruction_sets()[0]})" if name == "cpu" and reason is None else ""
        implementations.append(
            (name, f"not available: {reason}" if reason else f"available{detail}")
        )
    print(*table(rows), "", "Implementations:", *table(implementations), sep="\n")
    return 0
