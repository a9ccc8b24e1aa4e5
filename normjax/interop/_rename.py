"""The user's `rename`: from a path in the model to a name in PyTorch's state dict."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from normjax._tools.view.paths import dotted, listing

# A mapping's keys are patterns, or tuples of them.
Rename = Mapping[Any, str | None] | Callable[[str], str | None] | None

# A wrapper's attribute for its layer. In PyTorch the layer itself has that place.
WRAPPED = "layer_instance"


class TorchName(NamedTuple):
    """A module's prefix or a tensor's key. A fused tensor has `pieces`, and this is `piece`."""

    key: str
    piece: int = 0
    pieces: int = 1

    def child(self, name: str) -> "TorchName":
        if self.pieces > 1 and self.key.endswith("_"):  # as in `in_proj_weight`
            return self._replace(key=self.key + name)
        return self._replace(key=dotted((self.key, name)))


class _Rule(NamedTuple):
    """One entry of a mapping, or one pattern of an entry that fuses several."""

    pattern: str
    regex: re.Pattern[str]
    target: str | None
    piece: int
    pieces: int


def without_wrappers(path: str) -> str:
    return dotted(part for part in path.split(".") if part != WRAPPED)


class Renaming:
    """Applies a `rename`, and remembers which of its entries have matched something."""

    def __init__(self, rename: Rename, keeps_wrappers: bool) -> None:
        if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
            raise TypeError(
                f"`rename` must be a mapping or a function of a path, but is {rename!r}."
            )
        self._spelled = str if keeps_wrappers else without_wrappers
        self._function = None if isinstance(rename, Mapping) else rename
        self._rules: list[_Rule] = []
        self._used: set[str] = set()
        if isinstance(rename, Mapping):
            for patterns, target in rename.items():
                self._add_rules(patterns if isinstance(patterns, tuple) else (patterns,), target)

    def _add_rules(self, patterns: tuple[str, ...], target: str | None) -> None:
        for piece, pattern in enumerate(patterns):
            if not isinstance(pattern, str):
                raise TypeError(f"`rename` must have dotted paths as keys, but has {pattern!r}.")
            _check_target(target, pattern)
            if target is not None and target.count("*") not in (0, pattern.count("*")):
                raise ValueError(
                    f"`rename` maps `{pattern}` to `{target}`, but each `*` on the right stands "
                    "for one on the left. Give both sides as many."
                )
            regex = _regex(self._spelled(pattern))
            self._rules.append(_Rule(pattern, regex, target, piece, len(patterns)))

    def module(self, path: str) -> TorchName | None:
        """The name of a layer or of a loose variable, or None if it is to be left alone."""
        if self._function is None:
            return self._by_rules([self._spelled(path)])
        target = self._function(path)
        _check_target(target, path)
        return None if target is None else TorchName(self._spelled(target.removesuffix(".")))

    def tensor(self, path: str, flax_name: str, torch_name: str) -> TorchName | None:
        """The name of one of a layer's tensors, which a rule may call by either of its names."""
        if self._function is None:
            names = (torch_name, flax_name)
            return self._by_rules([dotted((self._spelled(path), name)) for name in names])
        prefix = self.module(path)
        return None if prefix is None else prefix.child(torch_name)

    def _by_rules(self, spellings: list[str]) -> TorchName | None:
        """The rule that leaves the least of the path wins, and then the most exact one."""
        usual = spellings[0]
        candidates = []
        for rule in self._rules:
            for path in spellings:
                match = rule.regex.match(path)
                if match is None:
                    continue
                rest = path[match.end() :].lstrip(".")
                if rest and path != usual:
                    continue  # the other spelling counts only where it is named in full
                self._used.add(rule.pattern)
                rank = (len(rest), rule.pattern.count("*"), -len(rule.pattern))
                candidates.append((rank, rule, match.groups(""), rest))
        if not candidates:
            return TorchName(usual)
        _, rule, stars, rest = min(candidates, key=lambda candidate: candidate[0])
        name = self._filled(rule, stars)
        return name.child(rest) if name is not None and rest else name

    def _filled(self, rule: _Rule, stars: tuple[str, ...]) -> TorchName | None:
        """A rule's target, with what each `*` matched."""
        if rule.target is None:
            return None
        target, parent = rule.target.removesuffix("."), TorchName("")
        if rule.pattern.startswith("*.") and target.startswith("*."):
            # This `*` is the module above, which has a name of its own. So rules combine.
            above = self._by_rules([stars[0]])
            if above is None:
                return None
            target, stars, parent = target[2:], stars[1:], above
        for star in stars:
            target = target.replace("*", star, 1)
        name = parent.child(self._spelled(target))
        return name._replace(piece=rule.piece, pieces=rule.pieces) if rule.pieces > 1 else name

    def accept_entries_for(self, path: str) -> None:
        """Lets a mapping name something in the model that needs no name."""
        self._by_rules([self._spelled(path)])

    def forget_matches(self) -> None:
        self._used.clear()

    def check_all_matched(self, paths: list[str]) -> None:
        for rule in self._rules:
            if rule.pattern not in self._used:
                raise unmatched("rename", rule.pattern, list(map(self._spelled, paths)))


def unmatched(argument: str, entry: str, paths: list[str]) -> ValueError:
    return ValueError(
        f"`{argument}` has `{entry}`, which matches nothing in the model. Its paths are "
        f"{listing(paths)}."
    )


def incomplete_fusion(key: str, found: int, pieces: int) -> ValueError:
    return ValueError(
        f"`rename` makes `{key}` of {pieces} tensors, but the model has only {found} of them. "
        "Build the layers alike, all with a bias or all without."
    )


def _check_target(target: object, path: str) -> None:
    if not isinstance(target, str | None):
        raise TypeError(f"`rename` must give a string or None, but gives {target!r} for `{path}`.")


def _regex(pattern: str) -> re.Pattern[str]:
    """Matches the start of a path, up to a dot or the end. Each `*` takes as little as it can."""
    if not pattern:
        return re.compile("")
    start = ""
    if pattern.startswith("*."):  # the module above may be the model itself
        start, pattern = r"(?:(.+?)\.)??", pattern[2:]
    body = "(.*?)".join(map(re.escape, pattern.split("*")))
    return re.compile(rf"{start}{body}(?=\.|$)")
