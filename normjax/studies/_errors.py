"""The error that a user can mend, and reading a text file so that its faults raise it."""

from pathlib import Path


class StudyError(Exception):
    """A fault in a config, data file or run folder. It is shown without a traceback."""


def read_text(path: Path, limit: int) -> str:
    """Reads up to `limit` bytes of UTF-8, with or without a byte-order mark, any line ending."""
    too_large = StudyError(f"{path} is larger than the limit of {limit / 2**20:g} MiB.")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open(encoding="utf-8-sig") as file:
            text = file.read() if path.is_file() else file.read(limit + 1)  # A pipe has no size.
    except OSError as error:
        raise StudyError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StudyError(f"{path}, line {line}: not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > limit:
        raise too_large
    if "\0" in text:
        raise StudyError(f"{path} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text
