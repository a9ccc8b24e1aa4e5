"""`python -m experiments.checker_study`: prints the tables of docs/evidence/checker.md."""

import argparse
import collections
import functools
import importlib.util
import itertools
import tempfile
from collections.abc import Callable, Sequence

import jax
import numpy as np

from experiments.checker_study import checkers, kernels
from experiments.checker_study.checkers import Outcome
from experiments.checker_study.hard_checks import HARD_CHECKS
from experiments.checker_study.rules import RULES, Rule, layer_norm
from normjax.verify import Report

Checker = Callable[[Rule, str | None, str, int], Outcome]


def alarms(checker: Checker, rule: Rule, bug: str | None, dtype: str, inputs: int) -> str:
    outcomes = [checker(rule, bug, dtype, seed) for seed in range(inputs)]
    misplaced = outcomes.count(Outcome.MISPLACED)
    return f"{outcomes.count(Outcome.ALARM)}" + f" (+{misplaced} vague)" * bool(misplaced)


def show(cells: Sequence[str], *, header: bool = False) -> None:
    print("| " + " | ".join(cells) + " |" + ("\n" + "|---" * len(cells) + "|") * header, flush=True)


def layer_norm_table(inputs: int) -> None:
    print(f"Layer norm: alarms in {inputs} random inputs, normjax / check_grads\n")
    bugs = list(layer_norm(8, 16).bugs)
    show(["", "correct code", *bugs], header=True)
    for dtype, width in [("float32", 16), ("float32", 256), ("bfloat16", 256)]:
        rule, both = layer_norm(8, width), (checkers.with_normjax, checkers.with_check_grads)
        cells = [
            " / ".join(alarms(checker, rule, bug, dtype, inputs) for checker in both)
            for bug in (None, *bugs)
        ]
        show([f"{dtype}, 8x{width}", *cells])


def planted_table(inputs: int) -> None:
    columns: list[tuple[str, Checker, Sequence[str]]] = [
        ("normjax", checkers.with_normjax, ("float32", "bfloat16")),
        ("normjax, opaque", checkers.with_normjax_opaque, ("float32",)),
        ("check_grads", checkers.with_check_grads, ("float64", "float32", "bfloat16")),
    ]
    if importlib.util.find_spec("torch"):
        columns.append(("gradcheck", checkers.with_gradcheck, ("float64", "float32")))
    _rules_table(columns, inputs)


def outside_table(inputs: int) -> None:
    columns: list[tuple[str, Checker, Sequence[str]]] = [
        ("arrays", checkers.with_normjax_arrays, ("float32", "bfloat16"))
    ]
    if importlib.util.find_spec("torch"):
        columns.append(("PyTorch", checkers.with_normjax_torch, ("float32", "bfloat16")))
    _rules_table(columns, inputs)


def _rules_table(columns: Sequence[tuple[str, Checker, Sequence[str]]], inputs: int) -> None:
    print(f"Planted bugs: alarms in {inputs} random inputs\n")
    show(
        ["function", "bug", *(f"{name}: {' / '.join(ds)}" for name, _, ds in columns)], header=True
    )
    for rule in RULES:
        for bug in (None, *rule.bugs):
            cells = [
                " / ".join(alarms(checker, rule, bug, dtype, inputs) for dtype in dtypes)
                for _, checker, dtypes in columns
            ]
            show([rule.name, bug or "**none**", *cells])


def hard_table(inputs: int, only: str = "") -> None:
    print(f"Hard functions: {inputs} random inputs in each dtype\n")
    show(
        ["kind", "faulty runs", "missed", "wrong cause", "right runs", "false alarms"], header=True
    )
    chosen, mistakes = [check for check in HARD_CHECKS if only in check.kind], []
    for kind, checks in itertools.groupby(chosen, lambda check: check.kind):
        outcomes: dict[bool, list[Outcome]] = {True: [], False: []}
        for check in checks:
            for dtype, seed in itertools.product(check.dtypes, range(inputs)):
                outcome = check.run(dtype, seed)
                outcomes[check.is_right].append(outcome)
                if outcome != (Outcome.QUIET if check.is_right else Outcome.ALARM):
                    mistakes.append(f"{check.name}, {dtype}, seed {seed}: {outcome.name.lower()}")
        faulty, right = outcomes[False], outcomes[True]
        counts = len(faulty), faulty.count(Outcome.QUIET), faulty.count(Outcome.MISPLACED)
        show([kind, *map(str, (*counts, len(right), len(right) - right.count(Outcome.QUIET)))])
    print("", *mistakes, sep="\n")


def kernels_table(inputs: int, only: str = "") -> None:
    print(f"Held-out kernels: {inputs} random inputs\n")
    chosen = list(kernels.other_kernels())
    if importlib.util.find_spec("torch"):
        chosen = [*kernels.pytorch_kernels(), *chosen]
    chosen = [kernel for kernel in chosen if only in kernel.kind]
    counts: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    details = []
    for kernel, seed in itertools.product(chosen, range(inputs)):
        report = kernel.check(np.random.default_rng(seed))
        column = _column_for(kernel, report)
        counts[kernel.kind][column] += 1
        counts[kernel.kind]["contradictions"] += _contradictions(report)
        if column not in ("wrong: failed", "right: passed"):
            details.append(f"{kernel.kind}: {kernel.name}, seed {seed}: {column}")

    columns = [f"wrong: {each}" for each in ("failed", "inconclusive", "other cause", "passed")]
    columns += [f"right: {each}" for each in ("passed", "inconclusive", "failed")]
    columns.append("contradictions")
    show(["kind", *columns], header=True)
    for kind, count in counts.items():
        show([kind, *(str(count[column]) for column in columns)])
    print("", *details, sep="\n")


def _column_for(kernel: kernels.Kernel, report: Report) -> str:
    verdict = "failed" if report.failed else "inconclusive"
    if report.ok:
        verdict = "passed"
    elif not kernel.is_right and kernel.words not in str(report):
        verdict = "other cause"
    return f"{'right' if kernel.is_right else 'wrong'}: {verdict}"


def _contradictions(report: Report) -> int:
    """Rows that pass with an error above their resolution, or fail with none."""
    count = 0
    for each in report.findings:
        if each.error is not None and each.resolution is not None:
            count += each.verdict == ("pass" if each.error > each.resolution else "fail")
    return count


def errors_table(inputs: int) -> None:
    print(f"The error shown without a reference, over that with one: {inputs} random inputs\n")
    ratios = []
    for rule in RULES:
        for bug, seed in itertools.product(rule.bugs, range(inputs)):
            ratios += checkers.error_ratios(rule, bug, seed)
    show(["wrong gradients", "least", "median", "greatest"], header=True)
    show([str(len(ratios)), *(f"{each:.2f}" for each in np.quantile(ratios, [0, 0.5, 1]))])


def main() -> None:
    tables: dict[str, tuple[Callable[..., None], int]] = {
        "layer-norm": (layer_norm_table, 20),
        "planted": (planted_table, 5),
        "hard": (hard_table, 3),
        "outside": (outside_table, 1),
        "kernels": (kernels_table, 2),
        "errors": (errors_table, 1),
    }
    parser = argparse.ArgumentParser(prog="python -m experiments.checker_study")
    parser.add_argument("table", choices=tables)
    parser.add_argument("--inputs", type=int, help="random inputs for each cell")
    parser.add_argument(
        "--kind", default="", help="of the hard or the kernels table: only this row"
    )
    options = parser.parse_args()
    run, inputs = tables[options.table]
    if run in (hard_table, kernels_table):
        run = functools.partial(run, only=options.kind)
    with tempfile.TemporaryDirectory() as cache:  # each input would compile the same programs
        jax.config.update("jax_compilation_cache_dir", cache)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        run(options.inputs or inputs)


if __name__ == "__main__":
    main()
