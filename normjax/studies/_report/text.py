"""Tables as CSV and Markdown, in which a user's text stays text."""

import csv
import html
import io
import re
from pathlib import Path
from typing import Any


def show(key: str, value: Any) -> str:
    """A config's value, much as it is typed. A path is cut to its last two parts."""
    if isinstance(value, tuple | list):
        return f"[{', '.join(show(key, item) for item in value)}]"
    if isinstance(value, bool):
        return str(value).lower()
    if key in ("data.path", "model.factory") and value:
        return "/".join(Path(value).parts[-2:])
    return "-" if value is None else one_line(str(value))


def one_line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def escape(text: str) -> str:
    """For Markdown. An underscore within a word is no markup, nor are brackets without a link."""
    marks = r"[\\`*|~$#]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_])"
    return html.escape(re.sub(marks, r"\\\g<0>", one_line(text)), quote=False)


def markdown_table(columns: dict[str, list[str]]) -> str:
    """Of cells that are escaped already."""
    padded = []
    for name, cells in columns.items():
        heading = escape(name if "." in name else name.replace("_", " "))
        width = max(map(len, [heading, *cells]))
        padded.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*padded, strict=True))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def csv_table(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    names = dict.fromkeys(name for row in rows for name in row)
    writer = csv.DictWriter(text, list(names), lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: _csv_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, tuple):
        return show("", value)
    # A spreadsheet would run these as formulas.
    return f"'{value}" if isinstance(value, str) and re.match(r"\s*[-=+@]", value) else value
