"""Reads NumPy arrays out of a PyTorch state dict or safetensors files, and writes such files."""

import contextlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

StateDict = Mapping[str, Any] | str | os.PathLike[str]
_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"


class Tensors(NamedTuple):
    """All the keys, and a way to read one tensor without loading the others."""

    keys: list[str]
    read: Callable[[str], np.ndarray]


@contextlib.contextmanager
def open_tensors(source: StateDict) -> Iterator[Tensors]:
    if isinstance(source, Mapping):
        yield Tensors([str(key) for key in source], lambda key: _as_numpy(source[key]))
    elif isinstance(source, str | os.PathLike):
        with contextlib.ExitStack() as stack:
            files = _open_files(Path(source).expanduser(), stack)
            yield Tensors(list(files), lambda key: _read_from(files[key], key))
    else:
        raise TypeError(
            "`state_dict` must be a mapping of names to tensors or the path of a safetensors file, "
            f"but is a {type(source).__name__}. For a PyTorch module, pass `module.state_dict()`."
        )


def _read_from(file: Any, key: str) -> np.ndarray:
    dtype = file.get_slice(key).get_dtype()
    if dtype.startswith(("F8", "F6", "F4")):
        raise ValueError(
            f"`{key}` is stored as float{dtype[1]} ({dtype}), which cannot be loaded: such weights "
            "are quantized, and mean nothing without the scales that go with them. Load the "
            "model's unquantized checkpoint, or dequantize it in PyTorch and pass the state dict."
        )
    return file.get_tensor(key)


def _open_files(path: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    """For each key, the open file that holds it."""
    if path.is_dir():
        path = _checkpoint_in(path)
    if path.suffix != ".json":
        return _open_one(path, stack)
    try:
        names = json.loads(path.read_bytes())["weight_map"]
        shards = {key: path.parent / name for key, name in names.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{path} is not the index of a sharded checkpoint, which maps keys to files under "
            f"`weight_map` ({error!r})."
        ) from error
    files = {shard: _open_one(shard, stack) for shard in dict.fromkeys(shards.values())}
    for key, shard in shards.items():
        if key not in files[shard]:
            raise ValueError(
                f"{path} puts `{key}` in {shard.name}, which lacks it. Fetch both again."
            )
    return {key: files[shard][key] for key, shard in shards.items()}


def _checkpoint_in(folder: Path) -> Path:
    usual = [folder / name for name in (_INDEX, _FILE) if (folder / name).exists()]
    found = usual or [*folder.glob("*.safetensors.index.json")] or [*folder.glob("*.safetensors")]
    if len(found) != 1:
        names = ", ".join(sorted(each.name for each in found)) or "no safetensors"
        raise IsADirectoryError(
            f"{folder} is a folder that holds {names}. Pass one .safetensors file, or the "
            ".index.json of a sharded one."
        )
    return found[0]


def _safetensors() -> Any:
    try:
        import safetensors.numpy
    except ImportError as error:
        raise ImportError("Files need safetensors: `pip install safetensors`.") from error
    return safetensors


def _open_one(path: Path, stack: contextlib.ExitStack) -> dict[str, Any]:
    safetensors = _safetensors()
    if not path.exists():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        file = stack.enter_context(safetensors.safe_open(path, framework="numpy"))
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a complete safetensors file ({error}). If `torch.save` wrote it, pass "
            "`torch.load(path)` instead; if it was downloaded, fetch it again."
        ) from error
    return dict.fromkeys(file.keys(), file)


def _as_numpy(tensor: Any) -> np.ndarray:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        # PyTorch cannot hand bfloat16 to NumPy; widening is exact.
        narrow = tensor.is_floating_point() and tensor.element_size() < 4
        tensor = (tensor.float() if narrow else tensor).numpy()
    return np.asarray(tensor)


def save_safetensors(
    state_dict: Mapping[str, Any],
    folder: str | os.PathLike[str],
    *,
    max_shard_bytes: int = 5 * 10**9,
) -> Path:
    """Writes a state dict as Hugging Face lays it out, and returns the path to load.

    Args:
        state_dict: A mapping of names to tensors, such as the first item of an export.
        folder: It is made if need be. One that already holds a checkpoint is refused.
        max_shard_bytes: Above this size there are numbered shards and their index, in place of
            `model.safetensors`. A larger tensor gets a shard of its own.

    Example:
        >>> import tempfile, numpy as np, normjax.interop
        >>> state_dict = {"weight": np.ones(4), "bias": np.zeros(4)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     print(normjax.interop.save_safetensors(state_dict, folder, max_shard_bytes=32).name)
        model.safetensors.index.json
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(
            f"`state_dict` must be a mapping of names to tensors, but is a "
            f"{type(state_dict).__name__}. Of an export's result, pass the first item."
        )
    folder, save_file = Path(folder).expanduser(), _safetensors().numpy.save_file
    if old := sorted(folder.glob("model*.safetensors*")):
        raise FileExistsError(f"{old[0]} exists. Choose another folder, or remove that checkpoint.")
    arrays = {key: np.asarray(_as_numpy(tensor), order="C") for key, tensor in state_dict.items()}
    shards: list[dict[str, np.ndarray]] = [{}]
    size = 0
    for key, array in arrays.items():
        if shards[-1] and size + array.nbytes > max_shard_bytes:
            shards, size = [*shards, {}], 0
        shards[-1][key], size = array, size + array.nbytes
    count = len(shards)
    numbered = [f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)]
    files = dict(zip(numbered if count > 1 else [_FILE], shards, strict=True))
    index = {
        "metadata": {"total_size": sum(array.nbytes for array in arrays.values())},
        "weight_map": {key: name for name, shard in files.items() for key in shard},
    }
    folder.mkdir(parents=True, exist_ok=True)
    # Moved into place once all are written, the index last, so a failure leaves no half checkpoint.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        for name, shard in files.items():
            save_file(shard, Path(scratch, name), metadata={"format": "pt"})
        Path(scratch, _INDEX).write_text(json.dumps(index, indent=2))
        for name in files:  # safetensors ignores the umask, and makes files that no one else reads
            shutil.copymode(Path(scratch, _INDEX), Path(scratch, name))
        for name in [*files, _INDEX] if count > 1 else files:
            Path(scratch, name).rename(folder / name)
    return folder / name
