"""The keys under which a state dict may hold a weight: as it is, or taken apart by a norm."""

from collections.abc import Container
from typing import Literal, NamedTuple

Method = Literal["plain", "weight_norm", "spectral_norm"]
# How an export writes wrappers: as `torch.nn.utils.parametrizations` does, as the older functions
# of `torch.nn.utils` do, or as plain layers.
WeightNorms = Literal["parametrizations", "legacy", "baked"]

# By each tensor's role, its key after the module's prefix. `{}` is the weight's name.
_KEYS: dict[tuple[Method, WeightNorms], dict[str, str]] = {
    ("plain", "baked"): {"weight": "{}"},
    ("weight_norm", "legacy"): {"weight": "{}_v", "g": "{}_g"},
    ("weight_norm", "parametrizations"): {
        "weight": "parametrizations.{}.original1",
        "g": "parametrizations.{}.original0",
    },
    ("spectral_norm", "legacy"): {"weight": "{}_orig", "u": "{}_u", "v": "{}_v"},
    ("spectral_norm", "parametrizations"): {
        "weight": "parametrizations.{}.original",
        "u": "parametrizations.{}.0._u",
        "v": "parametrizations.{}.0._v",
    },
}


class Spelling(NamedTuple):
    """The keys of one weight, by their roles."""

    method: Method
    keys: dict[str, str]


def spell(key: str, method: Method, style: WeightNorms) -> Spelling:
    """The keys that take the place of a plain weight's `key`."""
    module, dot, name = key.rpartition(".")
    keys = {role: module + dot + form.format(name) for role, form in _KEYS[method, style].items()}
    return Spelling(method, keys)


def find_spelling(key: str, present: Container[str]) -> Spelling | None:
    """How a state dict holds the tensor whose plain name is `key`, if it does."""
    for method, style in _KEYS:
        wanted = spell(key, method, style).keys
        found = {role: each for role, each in wanted.items() if each in present}
        if found.keys() >= wanted.keys() - {"v"}:  # the oldest spectral norm kept no v
            return Spelling(method, found)
    return None
