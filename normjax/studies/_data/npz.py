"""Reading arrays from a NumPy archive."""

import zipfile
import zlib
from pathlib import Path

import numpy as np

from normjax.studies import _limits as limits
from normjax.studies._config import NpzData
from normjax.studies._data.dataset import Examples, Source, joined
from normjax.studies._errors import StudyError

_USUAL_CHANNELS = 4  # at most


def read_npz(data: NpzData) -> Source:
    path = Path(data.path)
    notices: list[str] = []
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            suffixes = ["_train", "_test"] if "x_train" in archive else [""]
            if any(name + suffix not in archive for name in "xy" for suffix in suffixes):
                raise StudyError(
                    f"{path} must hold arrays named x and y, or x_train, y_train, x_test and "
                    f"y_test, got {archive.files}."
                )
            assert archive.zip is not None
            size = sum(member.file_size for member in archive.zip.infolist())
            limits.check(f"The bytes in {path}", size, 4 * limits.DATA_VALUES, "Use a part of it.")
            groups = _read_groups(archive, data)
            parts = []
            for suffix in suffixes:
                x, y = archive["x" + suffix], archive["y" + suffix]
                part = _check_arrays(x, y, suffix, data)
                labelled = _labelled_rows(part.labels, suffix, data, notices)
                parts.append(part.take(labelled))
                if groups is not None:
                    groups = np.unique(groups[labelled], return_inverse=True)[1]
    except OSError as error:
        raise StudyError(f"Cannot read {path}: {error.strerror}.") from None
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        raise StudyError(
            f"{path} is not a .npz file of plain arrays ({error}). Write it with numpy.savez, from "
            "arrays of numbers or strings: pickled objects are never loaded."
        ) from None
    first, last = parts[0], parts[-1]
    if first.inputs.shape[1:] != last.inputs.shape[1:]:
        raise StudyError(
            f"{path}: x_train {first.inputs.shape} and x_test {last.inputs.shape} differ in shape."
        )
    if len({(y.dtype.kind == "U", y.shape[1:]) for _, y in parts}) > 1:
        raise StudyError(
            f"{path}: y_train and y_test must both be numbers or both be strings, of one width."
        )
    if _channels(first.inputs.shape, data.channels, notices) == "first":
        parts = [Examples(np.moveaxis(x, 1, -1), y) for x, y in parts]
    return joined(parts)._replace(notices=tuple(notices), groups=groups)


def _read_groups(archive: np.lib.npyio.NpzFile, data: NpzData) -> np.ndarray | None:
    if data.group is None:
        return None
    if data.group not in archive or "x_train" in archive:
        raise StudyError(
            f"data.group = {data.group!r} needs an array of that name beside undivided x and y, "
            f"and {data.path} holds {archive.files}."
        )
    groups, labels = archive[data.group], archive["y"]
    if groups.shape != labels.shape[:1]:
        raise StudyError(
            f"{data.path}: {data.group} needs one value for each label, got the shapes "
            f"{groups.shape} and {labels.shape}."
        )
    return groups


def _labelled_rows(
    y: np.ndarray, suffix: str, data: NpzData, notices: list[str]
) -> np.ndarray | slice:
    if y.dtype.kind != "f" or not np.isnan(y).any():
        return slice(None)
    missing = np.isnan(y).reshape(len(y), -1).any(axis=1)
    if missing.all():
        raise StudyError(f"{data.path}: no example has a label, as y{suffix} is NaN in every row.")
    notices.append(f"Left out the examples whose y{suffix} is NaN: {missing.sum()} of {len(y)}.")
    return ~missing


def _channels(shape: tuple[int, ...], given: str | None, notices: list[str]) -> str:
    if given == "first" and len(shape) < 4:
        raise StudyError(
            'data.channels = "first" needs x of shape [examples, channels, height, width], '
            f"got {shape}."
        )
    if given or len(shape) < 4 or shape[-1] <= _USUAL_CHANNELS:
        return given or "last"
    place = "first" if shape[1] <= _USUAL_CHANNELS < shape[2] else "last"
    count = shape[1 if place == "first" else -1]
    notices.append(
        f"x has shape {shape}, which is read with its channels {place}: {count} of them. "
        'Set data.channels to "first" or "last" to settle it.'
    )
    return place


def _check_arrays(x: np.ndarray, y: np.ndarray, suffix: str, data: NpzData) -> Examples:
    where = f"{data.path}: "
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    ranks = (1, 2) if data.task == "regression" and y.size else (1,)
    if x.ndim < 2 or y.ndim not in ranks or len(x) != len(y) or x.size == 0:
        raise StudyError(
            f"{where}x{suffix} needs shape [examples, ...] and y{suffix} shape [examples], one "
            f"class each and not one-hot, got {x.shape} and {y.shape}. For several numbers to "
            'predict, set data.task = "regression".'
        )
    limits.check(f"{where}the values in x{suffix}", x.size, limits.DATA_VALUES, "Use fewer.")
    if x.dtype.kind not in "biuf":
        raise StudyError(f"{where}x{suffix} must hold real numbers, got {x.dtype}.")
    if not np.isfinite(x).all():
        index = np.argwhere(~np.isfinite(x))[0].tolist()
        raise StudyError(f"{where}x{suffix}{index} is {x[tuple(index)]}. Fill it in or drop it.")
    if y.dtype.kind in "SU":
        y = y.astype(str)
    elif y.dtype.kind not in "biuf" or np.isinf(y).any():
        raise StudyError(f"{where}y{suffix} must hold finite real numbers or strings.")
    return Examples(x.astype(np.result_type(x, np.float32)), y)
