"""Jobs, their counts, and the table and the limits that they are held to."""

import statistics
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from experiments.benchmarks import report
from experiments.benchmarks.absent.devices import H100, V5E
from experiments.benchmarks.rows import Network, Row

LIMITS = Path(__file__).with_name("limits.toml")
UNITS = {H100: "bytes moved, in multiples of x's", V5E: "thousands of estimated cycles"}
# As `networks` names them.
CONTENDERS = ("normjax", "gpu", "rewritten", "recomputed", "checkpointed", "monitored")
_SHOWN = ("cost", "memory", "temporary")


class Job(NamedTuple):
    row: Row | Network
    which: str  # pass

    @property
    def name(self) -> str:
        return f"{self.row.name}, {self.which}"


class Counts(NamedTuple):
    kernels: int
    cost: float  # in the device's `UNITS`
    memory: int  # bytes at the peak: arguments, results and temporaries
    temporary: int
    collectives: int


Result = dict[str, Counts | str]  # for each contender; text says why it has no counts
Limits = dict[str, dict[str, float]]  # for each job's name, the largest ratio of some counts


def ratio(result: Result, count: str, contender: str = "normjax") -> float | None:
    ours, flax = result.get(contender), result["flax"]
    if isinstance(ours, Counts) and isinstance(flax, Counts):
        return report.ratio(getattr(ours, count), getattr(flax, count))
    return None


def header(contenders: list[str]) -> list[str]:
    return ["row", "Flax: kernels / cost / MB", *contenders[1:], "collectives"]


def cells(job: Job, result: Result, contenders: list[str]) -> list[str]:
    """A line of the table: Flax's counts, then each other contender's ratios to them."""
    flax = result["flax"]
    line = [job.name, "failed"]
    if isinstance(flax, Counts):
        line[1] = f"{flax.kernels} / {flax.cost:.2f} / {flax.memory / 1e6:.0f}"
    for contender in contenders[1:]:
        if contender not in result:
            line.append("-")
        elif isinstance(result[contender], str):
            line.append("failed")
        else:
            line.append(_ratios_cell(ratio(result, count, contender) for count in _SHOWN))
    collectives = [each.collectives for each in result.values() if isinstance(each, Counts)]
    return [*line, " / ".join(map(str, collectives)) if any(collectives) else ""]


def mean_cells(results: list[Result], contenders: list[str]) -> list[str]:
    """The table's last line. A contender has a mean only if it has every ratio."""

    def mean(count: str, contender: str) -> float | None:
        ratios = [ratio(result, count, contender) or 0 for result in results]
        return statistics.geometric_mean(ratios) if all(ratios) else None

    means = [_ratios_cell(mean(count, each) for count in _SHOWN) for each in contenders[1:]]
    return ["geometric mean", "", *means, ""]


def _ratios_cell(ratios: Iterable[float | None]) -> str:
    return " / ".join(report.cell(each, ".3f") for each in ratios)


def read_limits(path: Path = LIMITS) -> dict[str, Limits]:
    return tomllib.loads(path.read_text())


def contender_and_count(limit: str) -> tuple[str, str]:
    """What a limit's name means: "rewritten_cost", or "cost" alone for normjax's layers."""
    contender, _, count = limit.rpartition("_")
    return contender or "normjax", count


def breaches(result: Result, limits: dict[str, float]) -> list[str]:
    messages = []
    for name, limit in limits.items():
        contender, count = contender_and_count(name)
        found = ratio(result, count, contender)
        if found is None:
            messages.append(f"{name} has no ratio to Flax's")
        elif found > limit:
            messages.append(f"{name} is {found:.3f} times Flax's, and the limit is {limit}")
    return messages
