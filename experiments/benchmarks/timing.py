"""The timing loop of every benchmark."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Call = Callable[[], Any]  # returns once its work is done


def in_turns(
    calls: Mapping[str, Call], rounds: int, burst: float = 0, long: float = math.inf
) -> dict[str, list[float]]:
    """For each contender and round, the median seconds of the calls that fill `burst` seconds.

    Contenders take turns, so a slow spell of the machine falls on all of them. Calls of over
    `long` seconds vary little, and get three rounds.
    """
    found: dict[str, list[float]] = {name: [] for name in calls}
    for index in range(rounds):
        for name, call in calls.items():
            best = min(found[name], default=math.inf)
            if index >= 3 and best > long:
                continue
            if burst:
                time.sleep(0.003)  # lets the last contender's threads stop spinning
            if index == 0 or best < burst:
                call()  # compiles, or warms caches and threads
            times: list[float] = []
            while not times or sum(times) < burst:
                start = time.perf_counter()
                call()
                times.append(time.perf_counter() - start)
            found[name].append(statistics.median_low(times))
    return found


def best_burst(calls: Mapping[str, Call]) -> dict[str, float]:
    """Seconds for short calls on a CPU: the best of five bursts."""
    found = in_turns(calls, rounds=5, burst=0.012, long=0.048)
    return {name: min(each) for name, each in found.items()}


def lower_quartile(calls: Mapping[str, Call]) -> dict[str, float]:
    """Seconds for long calls that differ by a few percent: the lower quartile of 60."""
    found = in_turns(calls, rounds=60)
    return {name: statistics.quantiles(each)[0] for name, each in found.items()}


def queued(start: Callable[[], Any], wait: Callable[[Any], Any], rounds: int) -> float:
    """Seconds for work that a device queues: the median of rounds that each queue 10 ms of it.

    With no rounds, the time of a single run.
    """

    def seconds(runs: int, rounds: int) -> float:
        def call() -> None:
            for _ in range(runs):
                results = start()
            wait(results)

        return statistics.median(in_turns({"": call}, rounds)[""]) / runs

    once = seconds(1, 1)
    return seconds(max(round(0.01 / once), 2), rounds) if rounds else once
