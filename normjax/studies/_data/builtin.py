"""The data of the shipped configs: digits, Fashion-MNIST and a text."""

import gzip
import math
import shutil
import struct
import subprocess
import zlib
from pathlib import Path

import numpy as np

from normjax.studies import _limits as limits
from normjax.studies._data.dataset import Examples, Source, joined
from normjax.studies._errors import StudyError, read_text

DEBIAN_FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def read_digits() -> Source:
    from sklearn.datasets import load_digits  # Takes a second, and only this needs it.

    digits = load_digits()
    return Source(Examples(digits.images.astype(np.float32) / 16, digits.target))


def read_fashion_mnist(path: str | None) -> Source:
    folder = Path(path or DEBIAN_FASHION_MNIST)
    return joined([_read_idx_pair(folder, prefix) for prefix in ("train", "t10k")])


def read_characters(path: str | None, context: int) -> Source:
    text = read_text(Path(path), limits.TEXT_BYTES) if path else _king_james_bible()
    return Source(_cut_text(text, context))


def _read_idx_pair(folder: Path, prefix: str) -> Examples:
    images = _read_idx(folder, f"{prefix}-images-idx3-ubyte", rank=3)
    labels = _read_idx(folder, f"{prefix}-labels-idx1-ubyte", rank=1)
    if len(images) != len(labels):
        raise StudyError(f"{folder} has {len(images)} {prefix} images but {len(labels)} labels.")
    return Examples(images.astype(np.float32) / 255, labels)


def _read_idx(folder: Path, name: str, rank: int) -> np.ndarray:
    path = folder / name
    if not path.is_file():
        path = folder / f"{name}.gz"
    if not path.is_file():
        raise StudyError(
            f"Fashion-MNIST is missing: there is no {name} or {name}.gz in {folder}. On Debian or "
            "Ubuntu, run `sudo apt-get install dataset-fashion-mnist`. Elsewhere, download the "
            "four IDX files from github.com/zalandoresearch/fashion-mnist and name their folder "
            "with --data."
        )
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            content = file.read(limits.TEXT_BYTES)  # More would fail the check of its size.
        magic, *shape = struct.unpack_from(f">{rank + 1}I", content)
    except (OSError, EOFError, zlib.error, struct.error) as error:
        raise StudyError(f"{path} is damaged ({error}). Download it again.") from None
    values = np.frombuffer(content, np.uint8, offset=4 * (rank + 1))
    if magic != 0x800 + rank or values.size != math.prod(shape):
        raise StudyError(f"{path} is not a whole IDX file of rank {rank}. Download it again.")
    return values.reshape(shape)


def _king_james_bible() -> str:
    if shutil.which("bible") is None:
        raise StudyError(
            "There is no text to train on. Name any UTF-8 text file with --data or, on Debian or "
            "Ubuntu, run `sudo apt-get install bible-kjv`."
        )
    command = ["bible", "-f", "Gen1:1-Rev22:21"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if result.returncode:
        raise StudyError(f"`{' '.join(command)}` failed: {result.stderr.strip()} Use --data.")
    return result.stdout


def _cut_text(text: str, context: int) -> Examples:
    """Pieces that share no character, each labelled with itself one character on."""
    count = len(text) // (context + 1)
    if count < 3:
        raise StudyError(f"{len(text)} characters are too few for data.context = {context}.")
    codes = np.frombuffer(text.encode("utf-32-le"), "<u4")
    pieces = codes[: count * (context + 1)].reshape(count, context + 1)
    return Examples(pieces[:, :-1], pieces[:, 1:])
