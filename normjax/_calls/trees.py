"""Takes the arrays out of Python values and puts others in, disturbing nothing else.

`jax.tree.flatten` sorts a dict's keys, rebuilds every node, and hides what a function does to a
list that it was given. A function that must stay the same function can notice all three.
"""

import collections
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class _Taken(NamedTuple):
    position: int


class _Kept(NamedTuple):
    value: object


@dataclasses.dataclass(eq=False)
class _Branch:
    original: Any
    children: list["_Taken | _Kept | _Branch"]
    assemble: Callable[[list[Any]], Any]


class Edit(NamedTuple):
    """What a function did to its copy of a list, of a dict, or of an object's attributes."""

    original: list[Any] | dict[Any, Any]
    removed: list[Any]  # a dict's keys

    def apply(self, contents: Any) -> None:
        """`contents` is the whole new list, or the dict's new and changed entries."""
        if isinstance(self.original, list):
            self.original[:] = contents
            return
        for key in self.removed:
            self.original.pop(key, None)
        self.original.update(contents)


class Template:
    """A value, less the leaves for which `takes` is true. Those are in `taken`.

    Anything whose id is in `originals` is a copy, and gives way to what it is a copy of.
    """

    def __init__(
        self,
        value: object,
        takes: Callable[[Any], bool],
        originals: Mapping[int, object] | None = None,
    ) -> None:
        self.taken: list[Any] = []
        self._takes = takes
        self._originals = originals or {}
        self._branches: dict[int, _Branch] = {}  # by id, so that what is shared stays so
        self._root = self._take_apart(value)

    def fill(self, leaves: Sequence[Any]) -> "Filled":
        return Filled(self._root, self.taken, leaves)

    def release(self) -> list[Any]:
        """Gives up what was taken, and what held it. JAX's leak checker objects to kept tracers."""
        for branch in self._branches.values():
            branch.original = None
        taken, self.taken = self.taken, [None] * len(self.taken)
        return taken

    def _take_apart(self, value: Any) -> _Taken | _Kept | _Branch:
        if id(value) in self._originals:
            return _Kept(self._originals[id(value)])
        if id(value) in self._branches:
            return self._branches[id(value)]
        if self._takes(value):
            self.taken.append(value)
            return _Taken(len(self.taken) - 1)
        if type(value) in (dict, collections.defaultdict):  # the two that JAX sorts
            keys = list(value)
            make: Callable[..., Any] = dict
            if type(value) is not dict:
                make = functools.partial(collections.defaultdict, value.default_factory)
            children = [self._take_apart(each) for each in value.values()]
            return self._branch(value, children, lambda new: make(zip(keys, new, strict=True)))
        leaves, structure = jax.tree.flatten(value, is_leaf=lambda each: each is not value)
        if len(leaves) == 1 and leaves[0] is value:
            return _Kept(value)
        children = [self._take_apart(each) for each in leaves]
        pairs = zip(children, leaves, strict=True)
        untouched = all(isinstance(child, _Kept) and child.value is leaf for child, leaf in pairs)
        # Even an empty list is copied, since the function may put its tracers there.
        if untouched and not isinstance(value, list | dict):
            return _Kept(value)
        return self._branch(value, children, functools.partial(jax.tree.unflatten, structure))

    def _branch(self, value: Any, children: list[Any], assemble: Callable[..., Any]) -> _Branch:
        self._branches[id(value)] = _Branch(value, children, assemble)
        return self._branches[id(value)]


class Filled:
    """A template with new leaves in it, as `value`. It can tell later what was done to it."""

    def __init__(
        self, root: _Taken | _Kept | _Branch, taken: Sequence[Any], leaves: Sequence[Any]
    ) -> None:
        self.originals = {id(new): old for new, old in zip(leaves, taken, strict=True)}
        self._leaves = leaves
        self._copies: dict[_Branch, Any] = {}
        self._mutable: list[tuple[Any, Any, Any]] = []  # original, copy, the copy as it began
        self.value = self._assemble(root)

    def edits(self) -> tuple[list[Edit], list[Any]]:
        """What has been changed in place, and the contents to apply each edit with."""
        edits: list[Edit] = []
        contents: list[Any] = []
        for original, now, before in self._mutable:
            if isinstance(now, list):
                if list(map(id, now)) != list(map(id, before)):
                    edits.append(Edit(original, []))
                    contents.append(list(now))
                continue
            removed = [key for key in before if key not in now]
            changed = {k: v for k, v in now.items() if k not in before or before[k] is not v}
            if removed or changed:
                edits.append(Edit(original, removed))
                contents.append(changed)
        return edits, contents

    def _assemble(self, part: _Taken | _Kept | _Branch) -> Any:
        if isinstance(part, _Taken):
            return self._leaves[part.position]
        if isinstance(part, _Kept):
            return part.value
        original = part.original
        if part in self._copies:
            return self._copies[part]
        made = part.assemble([self._assemble(child) for child in part.children])
        self._copies[part] = made
        self.originals[id(made)] = original
        if isinstance(original, list | dict):
            self._mutable.append((original, made, copy.copy(made)))
        elif hasattr(original, "__dict__") and hasattr(made, "__dict__"):
            self._mutable.append((vars(original), vars(made), dict(vars(made))))
        return made
