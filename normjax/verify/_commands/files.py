"""Reads and writes named arrays, as .npz or .safetensors."""

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from normjax.verify._commands.flags import UsageError

_HOW = "Save the arrays by name, with numpy.savez or as a .safetensors file."


def read(path: Path) -> dict[str, np.ndarray]:
    """The arrays in native byte order. Metadata comes as arrays of text."""
    if not path.is_file():
        raise UsageError(f"{path} is {'a folder' if path.is_dir() else 'not there'}. {_HOW}")
    arrays = _read_safetensors(path) if path.suffix.lower() == ".safetensors" else _read_npz(path)
    return {name: _native(array) for name, array in arrays.items()}


def _native(array: np.ndarray) -> np.ndarray:
    if array.dtype == np.dtype("V2"):  # what numpy.savez makes of bfloat16
        return array.view(jnp.bfloat16)
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with np.lib.npyio.NpzFile(path, allow_pickle=False) as file:  # type: ignore[arg-type]
            for name in file:
                try:
                    arrays[name] = file[name]
                except ValueError as error:
                    raise UsageError(
                        f"{name} in {path} cannot be read ({error}). Pickled objects, such as None "
                        "or a dict, are refused: save plain arrays, and leave out what is absent."
                    ) from error
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise UsageError(f"{path} is not a complete .npz file ({error}). {_HOW}") from error
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise UsageError(f"{path} holds other things than arrays, as torch.save's files do. {_HOW}")
    return arrays


def _read_safetensors(path: Path) -> dict[str, np.ndarray]:
    library = _safetensors()
    try:
        with library.safe_open(path, framework="numpy") as file:
            metadata = {name: np.array(text) for name, text in (file.metadata() or {}).items()}
            return metadata | {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (library.SafetensorError, OSError, TypeError, AttributeError) as error:
        raise UsageError(f"{path} cannot be read as safetensors ({error}). {_HOW}") from error


def write(path: Path, arrays: Mapping[str, np.ndarray], settings: Mapping[str, ArrayLike]) -> None:
    if path.suffix == ".safetensors":
        metadata = {name: as_text(np.array(value)) for name, value in settings.items()}
        contiguous = {name: np.array(array, order="C") for name, array in arrays.items()}
        path.write_bytes(_safetensors().numpy.save(contiguous, metadata))
    else:  # NumPy's format lacks bfloat16, whose values float32 holds exactly
        wide = {
            k: x.astype(np.float32) if x.dtype == jnp.bfloat16 else x for k, x in arrays.items()
        }
        np.savez(path, allow_pickle=False, **wide, **settings)


def as_text(array: np.ndarray) -> str:
    return ",".join(
        (array if array.dtype.kind in "SUbiu" else array.astype(float)).astype(str).flat
    )


def _safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise UsageError("This format needs a package: `pip install safetensors`.") from error
    return safetensors
