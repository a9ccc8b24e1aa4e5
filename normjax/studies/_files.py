"""Writing so that neither a crash nor a second run loses a file."""

import contextlib
import itertools
import os
from pathlib import Path

from normjax.studies._errors import StudyError


def write_whole(path: Path, content: str | bytes) -> None:
    """Writes a file whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content.encode(errors="replace") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def sync(path: Path) -> None:
    """Waits until a file's content, or a folder's list of names, is on the disk."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder.
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def new_folder(path: Path, numbered: bool) -> Path:
    """Makes `path`. If that exists and `numbered`, makes the first free `path-2`, `path-3`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    others = (path.with_name(f"{path.name}-{n}") for n in itertools.count(2))
    for candidate in itertools.chain([path], others if numbered else []):
        with contextlib.suppress(FileExistsError):
            candidate.mkdir()
            return candidate
    message = f"{path} exists, and is never overwritten. Name a new folder."
    if (path / "run.json").exists():
        message += " To resume the run in it, give the folder in place of a config."
    raise StudyError(message)
