"""The largest input that a study takes. Each limit is far above real use."""

import reprlib
from typing import Any

from normjax.studies._errors import StudyError

CONFIG_BYTES = 2**20
NESTING = 16
INTEGER = 2**63 - 1
TITLE_CHARACTERS = 1000
TRIALS = 10_000
DATA_VARIANTS = 16
FOLDS = 100
STEPS = 10**9
EVALUATIONS = 100_000
WIDTH = 2**20
LAYERS = 1000
PARAMETERS = 10**9
TEXT_BYTES = 2**28
DATA_VALUES = 2**31


def check(what: str, count: int, limit: int, fix: str) -> None:
    if count > limit:
        raise StudyError(f"{what}: {count:,} is over the limit of {limit:,}. {fix}")


def too_deep(source: object) -> StudyError:
    return StudyError(f"{source} nests lists or tables deeper than the limit of {NESTING}.")


def too_long(source: object) -> StudyError:
    return StudyError(f"{source} has an integer beyond the limit of ±{INTEGER:,}.")


def check_document(value: Any, source: object, depth: int = 0) -> None:
    """Refuses parsed TOML or JSON that Python could not even print."""
    if isinstance(value, int) and abs(value) > INTEGER:
        raise too_long(source)
    if isinstance(value, dict | list):
        if depth >= NESTING:
            raise too_deep(source)
        for item in value.values() if isinstance(value, dict) else value:
            check_document(item, source, depth + 1)


_brief = reprlib.Repr()
_brief.maxstring = _brief.maxother = 80
_brief.maxlist = _brief.maxtuple = 12
brief = _brief.repr  # for messages, which quote input of any size
