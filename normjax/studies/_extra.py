"""The packages that the studies need, and the core of normjax does not."""

import importlib.util

_EVERY_STUDY_NEEDS = ("filelock", "matplotlib", "orbax", "PIL", "pydantic", "sklearn", "tqdm")
_PACKAGE_OF_MODULE = {"orbax": "orbax-checkpoint", "PIL": "pillow", "sklearn": "scikit-learn"}


class MissingExtra(ImportError):
    """Its message says what to install."""


def require(*also: str) -> None:
    """Checks for the modules that every study needs, and for these too."""
    missing = []
    for module in (*_EVERY_STUDY_NEEDS, *also):
        if not _is_present(module):
            missing.append(_PACKAGE_OF_MODULE.get(module, module))
    if missing:
        raise MissingExtra(
            "The training studies need the extra normjax[experiments]. In normjax's source folder, "
            f"run `pip install '.[experiments]'`, or anywhere `pip install {' '.join(missing)}`."
        )


def _is_present(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False
