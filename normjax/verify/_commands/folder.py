"""`normjax verify --arrays FOLDER`: checks every file of arrays in it, and prints one table."""

import argparse
import collections
import json
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from normjax.verify._commands.dump import CheckedFile, check_file
from normjax.verify._commands.flags import UsageError
from normjax.verify._report import Finding, Report, number
from normjax.verify._selftest.norms import NORMS

_SUFFIXES = (".npz", ".safetensors")
_HEADER = ("file", "function", "verdict", "error", "resolution", "in")
_FAILED, _INCONCLUSIVE, _NOT_CHECKED = "FAIL", "inconclusive", "not checked"
_MOST_NAMES = 3  # of the files that share a note


class _Row(NamedTuple):
    name: str  # of the file, within the folder
    checked: CheckedFile | None
    reason: str = ""  # why it could not be checked

    @property
    def verdict(self) -> str:
        if self.checked is None:
            return _NOT_CHECKED
        if self.checked.report.failed:
            return _FAILED
        return "pass" if self.checked.report.ok else _INCONCLUSIVE


def run(options: argparse.Namespace) -> int:
    folder: Path = options.arrays
    names = []
    for path in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith(".") for part in path.relative_to(folder).parts)
        if path.suffix.lower() in _SUFFIXES and not path.is_dir() and not is_hidden:
            names.append(str(path.relative_to(folder)))
    if not names:
        raise UsageError(f"the folder {folder} holds no .npz or .safetensors file.")

    # The widths are known beforehand, so that each row can be printed as soon as it is checked.
    widths = (max(map(len, ["file", *names])), max(map(len, NORMS)), len(_INCONCLUSIVE), 7, 10, 0)

    def show(cells: Sequence[str]) -> None:
        if not options.json:
            print("  ".join(map(str.ljust, cells, widths)).rstrip(), flush=True)

    show(_HEADER)
    rows = []
    for name in names:
        try:
            rows.append(_Row(name, check_file(folder / name, options)))
        except UsageError as error:  # one bad file must not hide the others
            rows.append(_Row(name, None, str(error)))
        show(_cells(rows[-1]))
    print(_as_json(rows) if options.json else "\n".join(["", *_remarks(rows), _count(rows)]))

    verdicts = {row.verdict for row in rows}
    if verdicts & {_FAILED, _INCONCLUSIVE}:
        return 1
    return 2 if _NOT_CHECKED in verdicts else 0


def _cells(row: _Row) -> tuple[str, ...]:
    if row.checked is None:
        return (row.name, "", row.verdict)
    worst = _worst(row.checked.report)
    figures = number(worst.error), number(worst.resolution)
    return (row.name, row.checked.function, row.verdict, *figures, _array_of(worst))


def _worst(report: Report) -> Finding:
    """The largest error among the findings that decide the verdict."""
    severity = {"pass": 0, "inconclusive": 1, "fail": 2}
    return max(report.findings, key=lambda each: (severity[each.verdict], each.error or 0))


def _array_of(finding: Finding) -> str:
    return finding.argument if finding.mode == "values" else f"d{finding.argument}"


def _remarks(rows: Sequence[_Row]) -> list[str]:
    """What is wrong in each file, and then the notes, each once."""
    remarks = []
    noted: dict[str, list[str]] = collections.defaultdict(list)
    for row in rows:
        if row.checked is None:
            remarks.append(f"{row.name}: {row.reason}")
            continue
        for finding in row.checked.report.findings:
            if finding.verdict != "pass":
                state = "wrong" if finding.verdict == "fail" else finding.verdict
                ending = f": {finding.hint}" if finding.hint else "."
                remarks.append(f"{row.name}: {_array_of(finding)} is {state}{ending}")
        for note in row.checked.report.notes:
            if note != row.checked.against or not row.checked.report.ok:
                noted[note].append(row.name)
    for note, names in noted.items():
        where = ", ".join(names) if len(names) <= _MOST_NAMES else f"{len(names)} files"
        remarks.append(f"{where}: {note}")
    return remarks


def _count(rows: Sequence[_Row]) -> str:
    counts = collections.Counter(row.verdict for row in rows)
    parts = [f"{counts['pass']} passed", f"{counts[_FAILED]} failed"]
    parts += [f"{counts[each]} {each}" for each in (_INCONCLUSIVE, _NOT_CHECKED) if counts[each]]
    return f"{', '.join(parts)}."


def _as_json(rows: Sequence[_Row]) -> str:
    results = []
    for row in rows:
        if row.checked is None:
            results.append({"file": row.name, "ok": False, "not_checked": row.reason})
        else:
            report = row.checked.report.to_dict()
            results.append({"file": row.name, "function": row.checked.function, **report})
    return json.dumps({"ok": all(each["ok"] for each in results), "results": results}, indent=2)
