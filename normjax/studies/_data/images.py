"""Reading a folder of images, with a subfolder for each class."""

import contextlib
import hashlib
import math
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from normjax.studies import _limits as limits
from normjax.studies._data.dataset import Examples, Source, joined
from normjax.studies._errors import StudyError
from normjax.studies._limits import brief

_FORMATS = ("BMP", "GIF", "JPEG", "PNG", "PPM", "TIFF", "WEBP")
_SPLIT_OF_FOLDER = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
_SIDEWAYS = (5, 6, 7, 8)  # values of the orientation tag
_LARGEST_KEPT = 128
_DEFAULT_SIZE = 64


def read_images(folder: Path, size: int | None) -> Source:
    """As [examples, height, width, channels], from 0 to 1, with one channel if all are grey."""
    if not folder.is_dir():
        raise StudyError(f"{folder} must be a folder, with a subfolder of images for each class.")
    notices: list[str] = []
    parts = [_list_files(root, notices) for root in _roots(folder, notices)]
    sizes = set()
    grey = True
    digest = hashlib.sha256()
    for files in parts:
        digest.update(f"{len(files)} {size}".encode())
        for path, label in files.items():
            with _opened(path) as image:
                sizes.add(_upright_size(image))
                grey &= image.mode != "P" and Image.getmodebase(image.mode) == "L"
            # Of the files: another version of Pillow may decode or resize to other pixels.
            digest.update(label.encode(errors="replace") + path.read_bytes())
    width, height = (size, size) if size else max(sizes)
    if not size and (len(sizes) > 1 or max(width, height) > _LARGEST_KEPT):
        width = height = _DEFAULT_SIZE
        notices.append(f"The images are scaled and cropped to {width} x {height}. See data.size.")
    shape = (height, width, 1 if grey else 3)
    values = sum(map(len, parts)) * math.prod(shape)
    limits.check("The values in the images", values, limits.DATA_VALUES, "Lower data.size.")
    examples = []
    for files in parts:
        pixels = np.stack([_pixels(path, shape) for path in files])
        examples.append(Examples(pixels, np.array(list(files.values()))))
    return joined(examples)._replace(notices=tuple(notices), fingerprint=digest.hexdigest()[:16])


def _is_hidden(path: Path) -> bool:
    return any(part.startswith((".", "__MACOSX")) for part in path.parts)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(p for p in folder.iterdir() if p.is_dir() and not _is_hidden(Path(p.name)))


def _roots(folder: Path, notices: list[str]) -> list[Path]:
    """The folder, or those of its splits, which must not be taken for classes."""
    subfolders = _subfolders(folder)
    named_as_splits = [path for path in subfolders if path.name.lower() in _SPLIT_OF_FOLDER]
    if len(named_as_splits) < 2:
        return [folder]
    splits = {_SPLIT_OF_FOLDER[path.name.lower()]: path for path in named_as_splits}
    if "train" not in splits or len(splits) < len(subfolders):
        raise StudyError(
            f"The subfolders of {folder}, {brief([path.name for path in subfolders])}, look like "
            "splits and not classes. Keep only train, and val or test or both, or set data.path "
            "to one of them."
        )
    if "test" not in splits:
        notices.append(
            f"There is no test folder, so {splits['validation'].name} is the test split, and the "
            f"validation split is held out of {splits['train'].name}."
        )
    return [splits[name] for name in ("train", "validation", "test") if name in splits]


def _list_files(root: Path, notices: list[str]) -> dict[Path, str]:
    """Each image with its class."""
    suffixes = {s for s, format in Image.registered_extensions().items() if format in _FORMATS}
    files: dict[Path, str] = {}
    others = [p for p in root.iterdir() if p.is_file() and not _is_hidden(Path(p.name))]
    for subfolder in _subfolders(root):
        label, before = unicodedata.normalize("NFC", subfolder.name), len(files)
        for path in sorted(subfolder.rglob("*")):
            if path.is_file() and not _is_hidden(path.relative_to(subfolder)):
                if path.suffix.lower() in suffixes:
                    files[path] = label
                else:
                    others.append(path)
        if len(files) == before:
            notices.append(f"Left out the folder {subfolder}, which holds no image.")
    if not files:
        raise StudyError(f"{root} needs a subfolder of images for each class, and has none.")
    if others:
        names = brief(sorted(str(path.relative_to(root)) for path in others))
        notices.append(f"Left out the files that are not images in a class's folder: {names}.")
    return files


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and scrambles a sideways one.
        with path.open("rb") as file, Image.open(file, formats=_FORMATS) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise StudyError(f"Cannot read the image {path}: {error}. Mend or remove it.") from None


def _upright_size(image: Image.Image) -> tuple[int, int]:
    if image.format == "TIFF":
        image.load()  # Pillow turns a TIFF upright as it loads it, and removes the tag.
    width, height = image.size
    if image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
        return height, width
    return width, height


def _pixels(path: Path, shape: tuple[int, int, int]) -> np.ndarray:
    with _opened(path) as stored:
        image, white = ImageOps.exif_transpose(stored), 255
        if image.mode.startswith(("I", "F")):  # Converting these to 8 bits would clip them.
            image, white = image.convert("F"), 1 if image.mode == "F" else 65535
        else:
            if image.has_transparency_data:  # What shows through has no colour of its own.
                paper = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(paper, image.convert("RGBA"))
            image = image.convert("L" if shape[2] == 1 else "RGB")
        if image.size != shape[1::-1]:
            image = ImageOps.fit(image, (shape[1], shape[0]))
        return np.broadcast_to(np.atleast_3d(np.asarray(image, np.float32) / white), shape)
