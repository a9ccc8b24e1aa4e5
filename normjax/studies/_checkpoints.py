"""One trial's Orbax checkpoint. Its state and record are committed together, by one rename."""

import contextlib
import dataclasses
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import orbax.checkpoint as ocp
from pydantic import TypeAdapter

from normjax.studies._errors import StudyError
from normjax.studies._files import sync
from normjax.studies._record import Record

_RECORD = TypeAdapter(Record)


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._orbax = ocp.Checkpointer(ocp.CompositeCheckpointHandler())

    def _whole(self) -> list[Path]:
        # Orbax gives a checkpoint its plain number for a name only once it is whole.
        whole = [path for path in self._folder.glob("*") if path.name.isdecimal()]
        return sorted(whole, key=lambda path: int(path.name))

    def save(self, state: Any, record: Record) -> None:
        """Writes a new checkpoint, and only once it is on the disk removes the others."""
        path = self._folder / str(record.step)
        self._folder.mkdir(parents=True, exist_ok=True)
        items = ocp.args.Composite(
            state=ocp.args.StandardSave(by_name(jax.device_get(state))),
            record=ocp.args.JsonSave(dataclasses.asdict(record)),
        )
        self._orbax.save(path, items)
        for written in (*path.rglob("*"), path, *path.parents[:3]):
            sync(written)
        for other in self._folder.glob("[0-9]*"):
            if other != path and other.is_dir():
                shutil.rmtree(other)

    def record(self) -> Record | None:
        if not self._whole():
            return None
        with self._reading() as latest:
            saved = self._orbax.restore(latest, ocp.args.Composite(record=ocp.args.JsonRestore()))
            record = _RECORD.validate_python(saved["record"])
            for row in record.rows:
                row["step"] = int(row["step"])
            if record.step != int(latest.name):
                raise ValueError(f"its record ends at step {record.step}")
            return record

    def state(self, like: Any) -> Any:
        names = by_name(like)
        if not self._whole():
            raise StudyError(f"There is no checkpoint in {self._folder}. Resume the run first.")
        with self._reading() as latest:
            item = ocp.args.Composite(state=ocp.args.StandardRestore(names))
            arrays = self._orbax.restore(latest, item)["state"]
            for name, array in names.items():
                if arrays[name].shape != array.shape:
                    raise ValueError(f"{name} has shape {arrays[name].shape}, now {array.shape}")
        return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in names])

    @contextlib.contextmanager
    def _reading(self) -> Iterator[Path]:
        *earlier, latest = self._whole()
        try:
            yield latest
        except Exception as error:  # Orbax raises a bare Exception for unreadable arrays.
            start = f"step {earlier[-1].name}" if earlier else "its start"
            raise StudyError(
                f"The checkpoint in {self._folder} cannot be read: {str(error)[:300]}\n"
                f"Move {latest} away and resume, to train this trial again from {start}."
            ) from error


def by_name(state: Any) -> dict[str, Any]:
    """Arrays under names such as `variables.params.head.kernel`, free of any library's classes."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(state)
    }
