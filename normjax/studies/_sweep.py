"""The trials that a config stands for: one for each combination of its lists."""

import copy
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from pydantic import PrivateAttr

from normjax.studies import _limits as limits
from normjax.studies._config import Config
from normjax.studies._validation import invalid, validate

# Every trial is named by these. Any other key that is swept makes variants of the config.
AXES = {
    "model.norm": "norm",
    "train.batch_size": "batch_size",
    "train.warmup_steps": "warmup_steps",
    "train.learning_rate": "learning_rate",
    "train.seed": "seed",
}
# The value of these is a list already, so only a list of lists sweeps them.
_LISTS = (
    *("data.ignore", "data.keep", "data.categories", "data.names"),
    *("model.widths", "train.measure", "train.extended_from"),
)
_OPTIONS = "model.options."

Variant = tuple[tuple[str, Any], ...]


class Trial(NamedTuple):
    """One point of the sweep. `variant` has the other swept keys, each with its value."""

    norm: str
    batch_size: int
    warmup_steps: int
    learning_rate: float
    seed: int
    variant: Variant = ()
    fold: int | None = None

    @property
    def setting(self) -> Self:
        """What it shares with the trials that differ from it only in seed and fold."""
        return self._replace(seed=0, fold=None)

    @property
    def training_seed(self) -> int:
        """Draws the weights and the batches. Folds draw apart, so their spread has that chance."""
        if self.fold is None:
            return self.seed
        return int(np.random.RandomState([self.seed, self.fold]).randint(2**31))

    @property
    def name(self) -> str:
        """Also the name of its folder, so a value that no file name could hold is a hash."""
        name = "{}_b{}_w{}_lr{}_s{}".format(*self[:5])
        if self.fold is not None:
            name += f"_f{self.fold}"
        rest = "".join(f"_{key}={_word(value)}" for key, value in self.variant)
        if re.fullmatch(r"[\w.=+-]{0,150}", rest):
            return name + rest
        return f"{name}_{_hash(rest)}"

    @property
    def values(self) -> dict[str, Any]:
        """By the names of the tables' columns, without the seed and the fold."""
        return dict(zip(self._fields[:4], self, strict=False)) | dict(self.variant)


def _word(value: Any) -> str:
    if isinstance(value, tuple) and all(type(item) is int for item in value):
        return "x".join(map(str, value))
    text = str(value).lower() if isinstance(value, bool) else str(value)
    return text if re.fullmatch(r"[a-z0-9.+-]{1,24}", text) else _hash(repr(value))


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]


class Sweep(Config):
    """A whole config. Its `data`, `model` and `train` are those of its first variant."""

    _variants: dict[Variant, Config] = PrivateAttr()

    @property
    def variants(self) -> list[Config]:
        return list(self._variants.values())

    def trials(self) -> list[Trial]:
        train = self.train
        axes = (train.batch_size, train.warmup_steps, train.learning_rate, train.seed)
        trials = []
        for norm, variant in itertools.product(self.model.norm, self._variants):
            count = self._variants[variant].data.folds
            folds = range(count) if count else [None]
            for size, warmup, rate, seed, fold in itertools.product(*axes, folds):
                trials.append(Trial(norm, size, warmup, rate, seed, variant, fold))
        return trials

    def at(self, trial: Trial) -> Config:
        """The config with the trial's value for each key of its `variant`, and at its fold."""
        config = self._variants[trial.variant]
        if not trial.fold:
            return config
        return config.model_copy(update={"data": config.data.in_fold(trial.fold)})

    @property
    def axes(self) -> dict[str, tuple[Any, ...]]:
        """The values of the five axes and of every other swept key, by dotted name."""
        keys = dotted(self.model_dump())
        axes = {key: keys[key] for key in AXES}
        variants = [dict(variant) for variant in self._variants]
        for key in variants[0]:
            axes[key] = tuple(dict.fromkeys(variant[key] for variant in variants))
        return axes

    def as_dict(self) -> dict[str, Any]:
        """What `parse_config` reads as this, with every default that the variants share."""
        first, *others = (dotted(config.model_dump()) for config in self.variants)
        shared = {}
        for key, value in first.items():
            if all(key in other and other[key] == value for other in others):
                # An option's list goes in a list of its own, or it would be read as a sweep.
                is_list_option = key.startswith(_OPTIONS) and isinstance(value, tuple)
                shared[key] = (value,) if is_list_option else value
        raw: dict[str, Any] = {}
        for key, value in (shared | self.axes).items():
            put(raw, key, _as_lists(value))
        return raw


def parse_config(raw: dict[str, Any], source: object = "The config") -> Sweep:
    """Validates every combination of a config's lists."""
    limits.check_document(raw, source)
    keys = dotted(raw)
    lists = dict(sorted(_lists(keys)))
    sizes = [len(v) for key, v in keys.items() if key in AXES and isinstance(v, list) and v]
    trials = math.prod(sizes + [len(values) for values in lists.values()])
    limits.check(f"The trials of {source}", min(trials, limits.INTEGER), limits.TRIALS, "Split it.")
    swept = [key for key, values in lists.items() if len(values) > 1]
    variants, point = {}, copy.deepcopy(raw)
    for values in itertools.product(*lists.values()):
        for key, value in zip(lists, values, strict=True):
            put(point, key, value)
        config = validate(point, source)
        resolved = dotted(config.model_dump())
        variants[tuple((key, resolved[key]) for key in swept)] = config
    for index, key in enumerate(swept):
        if len({variant[index] for variant in variants}) < len(lists[key]):
            raise invalid(source, f"{key}: needs no repeats, got {limits.brief(lists[key])}")
    trains = [config.train for config in variants.values()]
    if any(t.momentum for t in trains) and all(t.optimizer != "sgd" for t in trains):
        raise invalid(source, 'train.momentum needs train.optimizer = "sgd"')
    folds = sum(config.data.folds or 1 for config in variants.values())
    limits.check(f"The trials of {source}", math.prod(sizes) * folds, limits.TRIALS, "Split it.")
    sweep = Sweep.model_construct(**dict(next(iter(variants.values()))))
    sweep._variants = variants
    return sweep


def _lists(keys: dict[str, Any]) -> Iterator[tuple[str, list[Any]]]:
    """The keys besides the five axes that are given a list of values to sweep."""
    for key, value in keys.items():
        is_list = "." in key and key not in AXES and isinstance(value, list) and value
        if is_list and (key not in _LISTS or all(isinstance(item, list) for item in value)):
            yield key, value


def _as_lists(value: Any) -> Any:
    return [_as_lists(item) for item in value] if isinstance(value, tuple) else value


def dotted(table: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested tables as one, under names such as `train.steps`."""
    keys: dict[str, Any] = {}
    for key, value in table.items():
        if "." not in key:  # A quoted key with a dot is no path. Validation names it.
            name = prefix + key
            keys |= dotted(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return keys


def put(table: dict[str, Any], key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        table = table.setdefault(section, {})
    table[name] = value
