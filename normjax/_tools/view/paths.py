"""How a place in a model is spelled: `blocks.0.norm`, in every message, report and argument."""

from collections.abc import Collection, Iterable

Path = tuple[str, ...]


def dotted(path: Iterable[object]) -> str:
    """A path as text. Empty parts are left out, so the root's path is `""`."""
    parts = [str(part) for part in path]
    return ".".join(part for part in parts if part)


def layer_name(path: Iterable[object]) -> str:
    """A path as a message gives it."""
    text = dotted(path)
    return repr(text) if text else "the root module"


def is_at_or_below(path: Path, module: str) -> bool:
    """Whether `path` leads to `module` or through it. `module` may be spelled `a/b` as well."""
    wanted = module.strip("/").replace("/", ".")
    starts = [dotted(path[:length]) for length in range(len(path) + 1)]
    return wanted in [start.replace("/", ".") for start in starts]


def listing(names: Collection[str], most: int = 8) -> str:
    """The first few names, each in backticks, for a message."""
    if not names:
        return "none"
    shown = ", ".join(f"`{name}`" for name in list(names)[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
