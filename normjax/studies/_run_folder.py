"""A run's folder: made once, never overwritten, and written by one process at a time."""

import contextlib
import dataclasses
import hashlib
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, Self

import filelock

from normjax.studies import _limits as limits
from normjax.studies._config import FactoryModel
from normjax.studies._data import Dataset, Datasets
from normjax.studies._errors import StudyError, read_text
from normjax.studies._files import new_folder, write_whole
from normjax.studies._sweep import Sweep, Trial, parse_config

FORMAT_VERSION = 3
_PACKAGES = ("normjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """A run on disk, which `RunFolder.open(path)` reads without training anything.

    Attributes:
        path: the folder.
        config: the run's config. `config.trials()` lists the trials, and `config.at(trial)` has
            the values of one of them.
        fingerprint: a hash of the data and its splits.
        versions: of Python and the packages, when the run started.

    Example:
        >>> from pathlib import Path
        >>> from normjax.studies import RunFolder
        >>> RunFolder.open(Path("runs/never-started"))
        Traceback (most recent call last):
        normjax.studies._errors.StudyError: runs/never-started has no run.json, so holds no run...
    """

    path: Path
    config: Sweep
    fingerprint: str
    versions: dict[str, str]

    @classmethod
    def create(
        cls, path: Path, config: Sweep, data: Dataset | Datasets, *, numbered: bool = False
    ) -> Self:
        """Makes `path`. If that exists and `numbered`, makes the first free `path-2`, `path-3`."""
        data = _by_section(config, data)
        folder = cls(
            new_folder(path, numbered), config, _fingerprint(data), current_versions(config)
        )
        folder.describe(data)
        return folder

    def describe(self, data: Datasets) -> None:
        """Writes `run.json`."""
        first = data[self.config.data]
        description = {
            "format_version": FORMAT_VERSION,
            "config": self.config.as_dict(),
            "data": {
                "fingerprint": self.fingerprint,
                "classes": first.classes,
                "features": first.features,
            },
            "versions": self.versions,
        }
        self.write("run.json", json.dumps(description, indent=2) + "\n")

    @classmethod
    def open(cls, path: Path, data_path: Path | None = None) -> Self:
        """Reads a run's description. `data_path` says where its data has moved to."""
        file = path / "run.json"
        if not file.is_file():
            raise StudyError(f"{path} has no run.json, so holds no run. Start one from a config.")
        try:
            saved = json.loads(read_text(file, limits.TEXT_BYTES))
            limits.check_document(saved, file)
            version = saved["format_version"]
            if version not in range(1, FORMAT_VERSION + 1):
                raise StudyError(
                    f"{file} has format version {version}, and this normjax reads up to version "
                    f"{FORMAT_VERSION}. Resume it with the version that wrote it."
                )
            if version == 1:
                _read_as_format_1_did(saved["config"]["data"])
            if version == 2:
                _read_as_format_2_did(saved["config"]["data"])
            if data_path is not None:
                saved["config"]["data"]["path"] = str(data_path.resolve())
            config = parse_config(saved["config"], source=file)
            return cls(path, config, saved["data"]["fingerprint"], dict(saved["versions"]))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise StudyError(f"{file} is damaged: {error!r}.") from None

    def check_data(self, data: Dataset | Datasets) -> None:
        """Raises an error unless the data and its splits are those that the run started with."""
        now = _fingerprint(_by_section(self.config, data))
        if now == self.fingerprint:
            return
        message = (
            f"The data has changed since {self.path} was started (fingerprint {self.fingerprint}, "
            f"now {now}). Name the original with --data, or start a new run."
        )
        splitter = self.versions.get("scikit-learn")
        if splitter not in (None, current_versions(self.config).get("scikit-learn")):
            message += f" If it has not, install scikit-learn {splitter}, which cut its splits."
        raise StudyError(message)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from running this folder, or raises an error if one does."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise StudyError(f"Another process is running {self.path}.") from None
        try:
            yield
        finally:
            lock.release()

    def checkpoints(self, trial: Trial) -> Path:
        """The folder of a trial's Orbax checkpoints."""
        return self.path / "checkpoints" / trial.name

    def write(self, name: str, content: str | bytes) -> None:
        """Writes a file in the folder, whole or not at all."""
        write_whole(self.path / name, content)


def _read_as_format_1_did(data: dict[str, Any]) -> None:
    """Its runs had classes, used every column, and took an array's last axis as channels."""
    settled: dict[str, Any] = {"csv": {"keep": ["*"]}, "npz": {"channels": "last"}}
    if data["kind"] in settled:
        data.update(settled[data["kind"]], task="classification")


def _read_as_format_2_did(data: dict[str, Any]) -> None:
    """Its runs took most whole numbers for classes, where a new run asks."""
    if data["kind"] in ("csv", "npz") and data.get("task") is None:
        data["task"] = "inferred"


def _by_section(config: Sweep, data: Dataset | Datasets) -> Datasets:
    return {config.data: data} if isinstance(data, Dataset) else data


def _fingerprint(data: Datasets) -> str:
    return "+".join(dict.fromkeys(each.fingerprint for each in data.values()))


def current_versions(config: Sweep) -> dict[str, str]:
    """Of Python and the packages, and a hash of each factory's file."""
    versions = {"python": platform.python_version()}
    packages = list(_PACKAGES)
    if any(variant.data.stratified for variant in config.variants):
        packages.append("scikit-learn")
    for package in packages:
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            versions[package] = "not installed"
    for model in (variant.model for variant in config.variants):
        if isinstance(model, FactoryModel):
            file = Path(model.factory.rpartition(":")[0])
            if file.suffix == ".py" and file.is_file():
                versions[file.name] = hashlib.sha256(file.read_bytes()).hexdigest()[:10]
    return versions
