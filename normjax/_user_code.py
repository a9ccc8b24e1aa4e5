"""Finds what a user names as `FILE.py:NAME` or `MODULE:NAME`, on a command line or in a config."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

# A file runs once for each content. So two names from one file share its classes, and an edited
# file is read again.
_modules: dict[tuple[Path, bytes], ModuleType] = {}


class NotFoundError(Exception):
    """The text names nothing. Whatever the user's own code raises is passed on as it is."""


class Found(NamedTuple):
    value: object
    module: ModuleType  # that holds it


def find(target: str) -> Found:
    """Runs or imports the code before the colon, and looks up the name, which may have dots."""
    place, _, name = target.rpartition(":")
    is_file = place.endswith(".py")
    is_module = all(part.isidentifier() for part in place.split("."))
    if not name or not (is_file or is_module):
        raise NotFoundError(f'a name must be "FILE.py:NAME" or "MODULE:NAME", but got {target!r}.')
    module = _run_file(place) if is_file else _import(place)

    value: object = module
    for part in name.split("."):
        if not hasattr(value, part):
            raise NotFoundError(f"{place} has no {name}. It has: {_functions_of(module)}.")
        value = getattr(value, part)
    return Found(value, module)


def _import(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module is there, but something that it imports is not
        raise NotFoundError(f"there is no module {name}. A file's name ends in .py.") from error


def _run_file(file: str) -> ModuleType:
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise NotFoundError(f"there is no file {file}.")
    source = path.read_bytes()
    if (path, source) in _modules:
        return _modules[path, source]

    module = ModuleType(f"_normjax_user_{len(_modules)}_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look classes up there
    # While the file runs, its neighbours come first, as when Python runs it. Afterwards they come
    # last, where its functions can still import them and they hide no library from us.
    folder = str(path.parent)
    if folder not in sys.path:
        sys.path.append(folder)
    sys.path.insert(0, folder)
    try:
        exec(compile(source, path, "exec"), vars(module))
    finally:
        sys.path.remove(folder)
    _modules[path, source] = module
    return module


def _functions_of(module: ModuleType) -> str:
    names = []
    for name, value in vars(module).items():
        if callable(value) and not name.startswith("_"):
            names.append(name)
    return ", ".join(names) or "none"
