"""The memory that a study takes to read a CSV file, for each byte of it. Needs Linux.

`python -m experiments.csv_memory` writes files of the largest size that a study takes, and reads
each in a new process. The figure is that process's peak resident memory, less what it had after its
imports. It covers all the way to standardized splits.
"""

import argparse
import concurrent.futures
import importlib
import multiprocessing
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from normjax.studies._config import CsvData
from normjax.studies._data import load_data
from normjax.studies._limits import TEXT_BYTES

_RANDOM = np.random.RandomState(0)
_ROWS = 50_000  # written at a time


def _digits(rows: int, columns: int) -> bytes:
    characters = np.full((rows, 2 * columns), ord(","), np.uint8)
    characters[:, ::2] = ord("0") + _RANDOM.randint(0, 10, (rows, columns))
    characters[:, -1] = ord("\n")
    return characters.tobytes()


def _decimals() -> bytes:
    characters = np.frombuffer(b"0.000000," * 20 * _ROWS, np.uint8).reshape(_ROWS, 20, 9).copy()
    characters[..., 2:8] += _RANDOM.randint(0, 10, (_ROWS, 20, 6), np.uint8)
    characters[:, -1, -1] = ord("\n")
    return characters.tobytes()


def _mixed() -> bytes:
    rows = []
    for key, age, income, town in _RANDOM.randint(0, 10**9, (_ROWS, 4)).tolist():
        known_age = age % 80 if age % 10 else ""
        place = ("north", "south", "east", "west")[town % 4]
        rows.append(f"{key % 2},C-{key},{known_age},{income / 10**4:.2f},{place},{key % 3 > 0}\n")
    return "".join(rows).encode()


# The first column is the label.
FILES: dict[str, Callable[[], bytes]] = {
    "20 columns of decimals": _decimals,
    "identifiers, numbers with gaps, and categories": _mixed,
    "100 columns of single digits": lambda: _digits(_ROWS // 10, 100),
    "2 columns of single digits": lambda: _digits(_ROWS, 2),
}


def _status(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return 1024 * int(found[1])


def _peak_bytes(path: Path) -> int:
    importlib.import_module("normjax.studies._data.table")
    before = _status("VmRSS")
    load_data(CsvData(kind="csv", path=str(path), header=False, label="1"))
    return _status("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mebibytes", type=int, default=TEXT_BYTES // 2**20)
    size = parser.parse_args().mebibytes * 2**20

    print("| file | bytes of memory for each byte |\n|---|---|")
    spawn = multiprocessing.get_context("spawn")
    for name, more_rows in FILES.items():
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "table.csv")
            with path.open("wb") as file:
                while file.tell() < size:
                    file.write(more_rows())
            content = path.read_bytes()
            path.write_bytes(content[: content.rindex(b"\n", 0, size) + 1])
            del content
            with concurrent.futures.ProcessPoolExecutor(1, spawn) as pool:
                peak = pool.submit(_peak_bytes, path).result()
            print(f"| {name} | {peak / path.stat().st_size:.1f} |", flush=True)


if __name__ == "__main__":
    main()
