"""The results as tables and a plot."""

import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from experiments.benchmarks import report, suites
from experiments.benchmarks.cpu.models import CONTENDERS, Figures
from experiments.benchmarks.report import cell, ratio, table, times
from experiments.benchmarks.rows import FORWARD, TRAINING

Result = dict[str, Any]  # of `layers.measure`
_PEERS = {"flax": "Flax", "eager": "eager PyTorch", "best": "PyTorch's best"}
_PASSES = {TRAINING: "training", FORWARD: "inference"}
_SUMMARY_HEADER = ["rows", "mode", "geometric mean", "behind", "worst row"]
_LARGE = 16 * 10**6


def text(results: dict[str, Any]) -> str:
    timed = {name: rows for name, rows in results.items() if name in suites.CPU}
    tables: dict[str, str] = {}
    if timed:
        tables |= {"Summary": _summary(timed), "Memory": _memory(timed)}
        tables["Short rows, within a program"] = _in_a_program(timed)
    for part in ("models", "deep-models"):
        figures = results.get(part, {})
        steps = {name: each for name, each in figures.items() if "temporary" in each}
        others = {name: each for name, each in figures.items() if name not in steps}
        if steps:
            tables[f"Training steps, speed over Flax's: {part}"] = _speeds(steps)
            tables[f"Training steps, temporaries over Flax's: {part}"] = _temporaries(steps)
        if others:
            tables["Compiling and eager calls, speed over Flax's"] = _speeds(others)
    if "scaling" in results:
        tables["Scaling"] = _scaling(results["scaling"])
    return report.sections(tables | {f"Rows: {name}": _rows(rows) for name, rows in timed.items()})


def _seconds(row: Result, which: str, contender: str) -> float | None:
    seconds = row.get(which, {})
    if contender == "best" and "compiled" in seconds:
        return min(seconds["eager"], seconds["compiled"])
    return seconds.get(contender)


def _gain(row: Result, which: str, peer: str, ours: str = "normjax") -> float | None:
    return ratio(_seconds(row, which, peer), _seconds(row, which, ours))


def _rows(rows: Sequence[Result]) -> str:
    def cells(row: Result, which: str) -> list[str]:
        milliseconds = ratio(_seconds(row, which, "normjax"), 1e-3)
        return [cell(milliseconds, ".3f"), *(times(_gain(row, which, peer)) for peer in _PEERS)]

    def over_limit(row: Result) -> float | None:
        if TRAINING not in row or row["bytes"] < _LARGE:
            return None
        return row[TRAINING]["normjax"] / (row[TRAINING]["five-streams"] * row["streams"] / 5)

    peers = _PEERS.values()
    return table(
        ["row", "training, ms", *peers, "over limit", "inference, ms", *peers],
        (
            [row["name"], *cells(row, TRAINING), times(over_limit(row)), *cells(row, FORWARD)]
            for row in rows
        ),
    )


def _summary(timed: dict[str, list[Result]]) -> str:
    lines = [
        _summary_line(f"{suite}, against {name}", rows, which, peer, "normjax")
        for suite, rows in timed.items()
        for which in _PASSES
        for peer, name in _PEERS.items()
    ]
    label = "XLA alone against Flax's two-pass variance"
    lines += [
        _summary_line(f"{suite}, {label}", rows, which, "flax-two-pass", "xla")
        for suite, rows in timed.items()
        for which in _PASSES
    ]
    return table(_SUMMARY_HEADER, filter(None, lines))


def _summary_line(label: str, rows: list[Result], which: str, peer: str, ours: str) -> list[str]:
    """Empty if no row has both times."""
    gains = {row["name"]: gain for row in rows if (gain := _gain(row, which, peer, ours))}
    if not gains:
        return []
    worst = min(gains, key=gains.__getitem__)
    floor = 0.8 if ours == "xla" else 1
    behind = f"{sum(gain < floor for gain in gains.values())} of {len(gains)} under {floor}x"
    mean = statistics.geometric_mean(gains.values())
    return [label, _PASSES[which], times(mean), behind, f"{times(gains[worst])}, {worst}"]


def _memory(timed: dict[str, list[Result]]) -> str:
    def worst(rows: list[Result], key: str) -> str:
        sizes = {row["name"]: row["memory"][key] for row in rows if "memory" in row}
        name = max(sizes, key=sizes.__getitem__, default=None)
        return f"{sizes[name]:.3f}x, {name}" if name else cell(None)

    return table(
        ["rows", "most kept for the backward pass", "largest temporaries"],
        ([name, worst(rows, "kept"), worst(rows, "temporary")] for name, rows in timed.items()),
    )


def _in_a_program(timed: dict[str, list[Result]]) -> str:
    """The short rows again, without JAX's dispatch. PyTorch's times are those of single calls."""
    ours = "normjax, in a program"
    peers = {"flax, in a program": "Flax", "eager": _PEERS["eager"], "best": _PEERS["best"]}
    lines = [
        _summary_line(f"{suite}, against {name}", rows, which, peer, ours)
        for suite, rows in timed.items()
        for which in _PASSES
        for peer, name in peers.items()
    ]
    return table(_SUMMARY_HEADER, filter(None, lines))


def _speeds(steps: dict[str, Figures]) -> str:
    """Flax's time, and how many times as fast each other contender is."""
    gains = {
        name: {key: each["seconds"]["flax"] / time for key, time in each["seconds"].items()}
        for name, each in steps.items()
    }
    return _beside_flax(
        "ms", {n: 1e3 * each["seconds"]["flax"] for n, each in steps.items()}, gains
    )


def _temporaries(steps: dict[str, Figures]) -> str:
    """Flax's temporary memory, and each other contender's over that."""
    sizes = {name: each["temporary"] for name, each in steps.items()}
    shares = {
        name: {key: size / each["flax"] for key, size in each.items()}
        for name, each in sizes.items()
    }
    return _beside_flax("MB", {name: each["flax"] / 1e6 for name, each in sizes.items()}, shares)


def _beside_flax(unit: str, flax: dict[str, float], ratios: dict[str, dict[str, float]]) -> str:
    """A line for each name, and then the geometric means, of the contenders that any line has."""
    others = [
        key for key in CONTENDERS if key != "flax" and any(key in each for each in ratios.values())
    ]
    lines = [
        [name, cell(flax[name], ".4g"), *(times(each.get(key)) for key in others)]
        for name, each in ratios.items()
    ]
    if len(lines) > 1 and all(key in each for each in ratios.values() for key in others):
        means = (statistics.geometric_mean(each[key] for each in ratios.values()) for key in others)
        lines.append(["geometric mean", "", *map(times, means)])
    return table(["", f"Flax, {unit}", *(CONTENDERS[key] for key in others)], lines)


def _scaling(results: dict[str, dict[str, float]]) -> str:
    rows = ([name, times(each["time"]), times(each["memory"])] for name, each in results.items())
    return table(["ten times the rows of", "time", "memory"], rows)


def plot(rows: Sequence[Result], path: Path) -> None:
    """Each contender's training speed, beside that of only streaming the same bytes."""
    rows = [row for row in rows if not row["name"].startswith("response")]
    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    torch = "best" if any("compiled" in row[TRAINING] for row in rows) else "eager"
    styles = {
        "five-streams": ("five plain streams (the limit)", "_", "black"),
        "normjax": ("normjax", "o", "tab:blue"),
        torch: (_PEERS[torch], "s", "tab:orange"),
        "flax": ("Flax", "^", "tab:green"),
    }
    for key, (label, marker, color) in styles.items():
        points = [(row["bytes"], time) for row in rows if (time := _seconds(row, TRAINING, key))]
        speeds = [5 * size / time / 1e9 for size, time in points]
        sizes = [size / 1e6 for size, _ in points]
        area = 160 if marker == "_" else 18
        axes.scatter(sizes, speeds, area, color, marker=marker, label=label, alpha=0.7)
    axes.set(xscale="log", yscale="log", title="Forward plus backward, one point for each row")
    axes.set(xlabel="size of x, MB", ylabel="five times x's bytes over the time, GB/s")
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=110)
