"""What loading a checkpoint reports. Pickles name this module."""

import dataclasses

from normjax._tools.view.model import Setting
from normjax._tools.view.paths import listing


@dataclasses.dataclass(frozen=True)
class LoadReport:
    """What loading a whole checkpoint found.

    Attributes:
        loaded: The keys that were read.
        missing: The keys that the model needs and the checkpoint lacks.
        unused: The checkpoint's keys that nothing read, `num_batches_tracked` aside.
        settings: By the path of each norm, the attributes that had to change to match PyTorch's.

    Example:
        >>> from normjax.interop import LoadReport
        >>> print(LoadReport(["fc.weight"], missing=[], unused=["head.weight"], settings={}))
        1 tensors loaded
          missing: none
          unused: `head.weight`
    """

    loaded: list[str]
    missing: list[str]
    unused: list[str]
    settings: dict[str, dict[str, Setting]]

    def __str__(self) -> str:
        lines = [f"{len(self.loaded)} tensors loaded"]
        lines += [f"  missing: {listing(self.missing)}", f"  unused: {listing(self.unused)}"]
        lines += [f"  {line}" for line in describe_settings(self.settings)]
        if self.settings:
            lines.append("  No variable holds these settings. To save them, see `norm_settings`.")
        return "\n".join(lines)


def describe_settings(settings: dict[str, dict[str, Setting]]) -> list[str]:
    """One line for each group of layers that have the same settings."""
    paths: dict[str, list[str]] = {}
    for path, own in settings.items():
        text = ", ".join(f"{name}={value}" for name, value in own.items())
        paths.setdefault(text, []).append(path)
    return [f"{text} for {listing(group, 3)}" for text, group in paths.items()]
