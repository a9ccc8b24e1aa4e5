"""Compiles layers and training steps for an H100 and a TPU v5e, with neither present.

The figures are the compilers' counts, not timings. A ratio under 1 means that normjax costs less.
"""

import argparse
import dataclasses
import json
import os
import pickle
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from experiments.benchmarks import report, suites
from experiments.benchmarks.absent import devices, results
from experiments.benchmarks.absent.results import Counts, Job, Result
from experiments.benchmarks.rows import PASSES, TRAINING, Network, Row, wraps_flax

_ROOT = Path(__file__).parents[3]


def main(arguments: list[str] | None = None) -> int:
    options = _parse(arguments)
    if options.list:
        for device, jobs in options.jobs.items():
            print(*(f"{device}: {job.name}" for job in jobs), sep="\n")
        return 0
    for folder in filter(None, (options.cache, options.dump, options.json and options.json.parent)):
        folder.mkdir(parents=True, exist_ok=True)

    saved: dict[str, Any] = {}
    faults = []
    for device, jobs in options.jobs.items():
        if reason := devices.unavailable(device):
            print(f"## {device}\n\nSkipped: {reason}.\n")
            continue
        saved[device] = {"versions": devices.versions(device), "rows": {}}
        for job, result in _tabulated(device, jobs, options):
            saved[device]["rows"][job.name] = {
                name: each._asdict() if isinstance(each, Counts) else each
                for name, each in result.items()
            }
            if options.json:
                options.json.write_text(json.dumps(saved, indent=1))
            found = [f"{name}: {each}" for name, each in result.items() if isinstance(each, str)]
            if options.check:
                found += results.breaches(result, options.limits[device][job.name])
            faults += [f"{device}, {job.name}: {fault}" for fault in found]
    if not saved:
        faults.append("Nothing was measured.")
    for fault in faults:
        print(fault, file=sys.stderr)
    return int(bool(faults))


def _parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m experiments.benchmarks.absent", description=__doc__)
    parser.add_argument("--device", nargs="+", choices=devices.DEVICES, default=devices.DEVICES)
    suites.add_filters(parser, suites.ABSENT)
    parser.add_argument(
        "--network",
        nargs="+",
        type=_network,
        metavar="MODEL:SHAPE",
        help="these models instead of the parts, as in unet:8x64x64x128 or vit:8x65x768:pinned",
    )
    parser.add_argument("--blocks", type=int, help="of each whole model, instead of 6")
    parser.add_argument(
        "--contenders",
        nargs="+",
        type=_contender,
        default=results.CONTENDERS,
        help=f"any of {', '.join(results.CONTENDERS)}, or FILE.py:NAME, where NAME(loss) stands "
        "in for jax.grad(loss, has_aux=True) on a whole model of Flax's",
    )
    parser.add_argument("--no-kernels", action="store_true", help='omit implementation="gpu"')
    parser.add_argument("--json", type=Path, metavar="FILE", help="a new file for the counts")
    parser.add_argument(
        "--dump", type=Path, metavar="FOLDER", help="save each program, and its kernels' costs"
    )
    parser.add_argument(
        "--cache", type=Path, metavar="FOLDER", help="reuse the counts of unchanged programs"
    )
    parser.add_argument(
        "--check",
        nargs="?",
        type=Path,
        const=results.LIMITS,
        metavar="LIMITS",
        help="only the rows in limits.toml; exit with 1 if a ratio passes its limit",
    )
    options = parser.parse_args(arguments)
    if options.json and options.json.exists():
        parser.error(f"{options.json} exists already. Name a new file.")

    jobs = [
        Job(row, which)
        for row in _rows(options)
        for which in options.passes
        if which == TRAINING or not isinstance(row, Network)
    ]
    options.jobs = dict.fromkeys(options.device, jobs)
    if options.check:
        options.limits = results.read_limits(options.check)
        if unknown := _unknown_names(options.limits):
            parser.error(f"{options.check} names no device, row or count by {unknown}. See --list.")
        options.jobs = {
            device: [job for job in jobs if job.name in options.limits.get(device, {})]
            for device in options.device
        }
    options.jobs = {device: jobs for device, jobs in options.jobs.items() if jobs}
    if not options.jobs:
        parser.error("no row passes these filters. --list alone names every row.")
    return options


def _network(text: str) -> Network:
    found = re.fullmatch(r"(\w+):(\d+(?:x\d+)+)(:scanned|:pinned)?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected a form like unet:8x64x64x128, got {text!r}")
    shape = tuple(map(int, found[2].split("x")))
    return Network(found[1], shape, blocks=6, scanned=bool(found[3]), pinned=found[3] == ":pinned")


def _contender(text: str) -> str:
    if text in results.CONTENDERS:
        return text
    path, _, name = text.rpartition(":")
    if not Path(path).is_file():
        known = ", ".join(results.CONTENDERS)
        raise argparse.ArgumentTypeError(f"expected {known} or FILE.py:NAME, got {text!r}")
    return f"{Path(path).resolve()}:{name}"  # the process that compiles runs in another folder


def _rows(options: argparse.Namespace) -> list[Row | Network]:
    rows: list[Row | Network] = []
    if options.network:
        for dtype in options.dtype:
            rows += [dataclasses.replace(each, dtype=dtype) for each in options.network]
    else:
        for part in suites.chosen(suites.ABSENT, options).values():
            rows += part
    for index, row in enumerate(rows):
        if options.blocks and isinstance(row, Network):
            rows[index] = dataclasses.replace(row, blocks=options.blocks)
    return rows


def _contenders(device: str, job: Job, options: argparse.Namespace) -> list[str]:
    """Those that are compiled for a job. Flax comes first."""
    if options.check:
        limits = options.limits[device][job.name]
        return ["flax", *dict.fromkeys(results.contender_and_count(name)[0] for name in limits)]
    chosen = list(options.contenders)
    if device != devices.H100 or options.no_kernels:
        chosen = [each for each in chosen if each != "gpu"]
    if not isinstance(job.row, Network):
        chosen = [each for each in chosen if not wraps_flax(each)]
    return ["flax", *chosen]


def _unknown_names(limits: dict[str, results.Limits]) -> list[str]:
    rows = [row for suite in suites.ABSENT.values() for row in suite]
    jobs = [Job(row, which) for row in rows for which in PASSES]
    known = {job.name for job in jobs if job.which == TRAINING or not isinstance(job.row, Network)}
    unknown = limits.keys() - set(devices.DEVICES)
    for each in limits.values():
        unknown |= each.keys() - known
        for name in set().union(*each.values()):
            contender, count = results.contender_and_count(name)
            if contender not in results.CONTENDERS or count not in Counts._fields:
                unknown.add(name)
    return sorted(unknown)


def _tabulated(
    device: str, jobs: list[Job], options: argparse.Namespace
) -> Iterator[tuple[Job, Result]]:
    """Each job's result, printed as it comes from the process that compiles."""
    orders = {job: _contenders(device, job, options) for job in jobs}
    contenders = list(dict.fromkeys(each for order in orders.values() for each in order))
    versions = ", ".join(map(" ".join, devices.versions(device).items()))
    print(f"## {device}\n\nCost: {results.UNITS[device]}. MB: peak memory. With {versions}.")
    print("Under each contender: its cost / peak memory / temporary memory, over Flax's.\n")
    print(report.table(results.header(contenders), []), flush=True)

    code = "from experiments.benchmarks.absent import worker; worker.work()"
    folders = [each and each.resolve() for each in (options.cache, options.dump)]
    with subprocess.Popen(
        [*devices.launcher(device), sys.executable, "-c", code],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=_ROOT,
        env=os.environ | devices.ENVIRONMENT,
    ) as child:
        assert child.stdin and child.stdout
        pickle.dump((device, orders, *folders), child.stdin)
        child.stdin.close()
        found = []
        for job in jobs:
            try:
                result = pickle.load(child.stdout)
            except EOFError:
                sys.exit(f"The compiler for {device} ended, status {child.wait()}, at {job.name}.")
            print(report.line(results.cells(job, result, contenders)), flush=True)
            found.append(result)
            yield job, result
    if len(jobs) > 1 and all(isinstance(job.row, Network) for job in jobs):
        print(report.line(results.mean_cells(found, contenders)))
    print()


if __name__ == "__main__":
    sys.exit(main())
