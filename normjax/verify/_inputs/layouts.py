"""The ways in which a PyTorch tensor can lie in memory, which a kernel may misread.

Each layout has a buffer of at least a contiguous tensor's size, filled with known values. A kernel
that ignores the strides then reads wrong numbers, but no memory that is not its own.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str  # completes "the tensor is ..."
    _arrange: Callable[[Tensor], Tensor]

    def copy(self, x: Tensor) -> Tensor:
        """A copy in this layout, which autograd can differentiate."""
        return self._arrange(x) if x.ndim else x.clone()

    def made_contiguous(self) -> Layout:
        """A contiguous layout with the same values as this one."""
        return Layout("contiguous", lambda x: self._arrange(x).contiguous())


def _transposed(x: Tensor) -> Tensor:
    backwards = tuple(reversed(range(x.ndim)))
    return x.permute(backwards).contiguous().clone().permute(backwards)


def _part_of_each_row(x: Tensor) -> Tensor:
    wider = sys.modules["torch"].cat([x, x.new_zeros(x.shape)], -1)
    return wider[..., : x.shape[-1]]


def _every_second(x: Tensor) -> Tensor:
    return sys.modules["torch"].stack([x, x.new_zeros(x.shape)], -1)[..., 0]


def _first_everywhere(x: Tensor) -> Tensor:
    return x.clone().as_strided(x.shape, (0,) * x.ndim)


CONTIGUOUS = Layout("contiguous", lambda x: x.clone())
# These keep a tensor's values.
STRIDED = (
    Layout("transposed", _transposed),
    Layout("a slice of wider rows, as in t[..., :n]", _part_of_each_row),
    Layout("strided, as in t[..., ::2]", _every_second),
)
BROADCAST = Layout("expanded with a stride of 0, as after y.sum()", _first_everywhere)
