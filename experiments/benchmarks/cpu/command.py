"""Times normjax on a CPU, against Flax and PyTorch. Leave the machine idle meanwhile."""

import argparse
import functools
import importlib.util
import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments.benchmarks import suites
from experiments.benchmarks.rows import TRAINING

_ENVIRONMENT = {
    # With these, glibc keeps freed memory. Otherwise page faults swamp the timings of large arrays.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "8000000000",
    "MALLOC_ARENA_MAX": "1",
    "JAX_PLATFORMS": "cpu",
    "JAX_ENABLE_COMPILATION_CACHE": "false",  # compiling is timed too
}
_PARTS = [*suites.CPU, "models", "deep-models", "scaling"]

Tasks = dict[str, Callable[[], Any]]


def main() -> None:
    options = _parse()
    if not _ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | _ENVIRONMENT)

    from tqdm import tqdm

    from experiments.benchmarks.cpu import results

    parts = _tasks(options)
    if not parts:
        sys.exit("No row passes these filters. --list alone names every row.")
    if options.list:
        print(*(f"{part}: {name}" for part, tasks in parts.items() for name in tasks), sep="\n")
        return
    print(setting := _setting(options), file=sys.stderr)
    options.output.mkdir(parents=True)
    found: dict[str, Any] = {}
    for part, tasks in parts.items():
        measured = {}
        for name, task in tqdm(tasks.items(), part):
            measured[name] = task()
            found[part] = list(measured.values()) if part in suites.CPU else measured
            # After every row, so that a run that is cut short keeps what it has.
            (options.output / "results.json").write_text(json.dumps(found, indent=1))
            (options.output / "results.md").write_text(f"{setting}\n\n{results.text(found)}\n")
    if "grid" in found and TRAINING in options.passes:
        results.plot(found["grid"], options.output / "bandwidth.png")
    print(f"{results.text(found)}\n\nSaved in {options.output}")


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.benchmarks", description=__doc__)
    suites.add_filters(parser, _PARTS)
    parser.add_argument(
        "--every", type=int, choices=range(1, 100), default=1, metavar="N", help="every Nth row"
    )
    parser.add_argument(
        "--torch",
        choices=["best", "eager", "none"],
        default="best" if importlib.util.find_spec("torch") else "none",
        help="best adds torch.compile, whose compiling takes most of a run's time",
    )
    default = Path("runs", time.strftime("benchmark-%Y%m%d-%H%M%S"))
    parser.add_argument("--output", type=Path, default=default, help="a new folder for the results")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists already. Name a new folder.")
    return options


def _tasks(options: argparse.Namespace) -> dict[str, Tasks]:
    """For each part, what passes the filters, by name."""
    from experiments.benchmarks.cpu import layers, models

    torch = {"best": ["eager", "compiled"], "eager": ["eager"], "none": []}[options.torch]
    parts: dict[str, Tasks] = {}
    for part, rows in suites.chosen(suites.CPU, options).items():
        contenders = ["normjax", "flax", *["xla", "flax-two-pass"] * (part == "grid"), *torch]
        parts[part] = {
            row.name: functools.partial(layers.measure, row, options.passes, contenders)
            for row in rows[:: options.every]
        }
    if "float32" in options.dtype:
        in_training = TRAINING in options.passes
        whole: dict[str, Tasks] = {"models": {}, "deep-models": {}, "scaling": {}}
        networks = {"models": suites.CPU_NETWORKS, "deep-models": suites.CPU_DEEP_NETWORKS}
        for part in networks if in_training else ():
            for network in networks[part]:
                whole[part][network.name] = functools.partial(models.training_step, network)
        whole["models"]["compiling 50 norms"] = models.compile_time
        for layer in ("LayerNorm", "BatchNorm"):
            whole["models"][f"eager {layer}, 32x64"] = functools.partial(models.eager_call, layer)
        for row in suites.CPU_SCALING * in_training:
            whole["scaling"][row.name] = functools.partial(layers.scaling, row)
        for part in (part for part in whole if part in options.parts):
            parts[part] = {n: task for n, task in whole[part].items() if options.match.search(n)}
    return {part: parts[part] for part in options.parts if parts.get(part)}


def _setting(options: argparse.Namespace) -> str:
    """What the figures depend on. PyTorch obeys OMP_NUM_THREADS, and JAX does not."""
    import jax

    from normjax._backends.cpu import library

    kernels = next(iter(library.instruction_sets()), "none")
    text = f"JAX {jax.__version__} on {os.cpu_count()} cores. normjax's kernels: {kernels}."
    if options.torch == "none":
        return f'{text} PyTorch is left out; it comes with `pip install ".[torch]"`.'
    import torch

    return f"{text} PyTorch {torch.__version__}, threads: {torch.get_num_threads()}."
