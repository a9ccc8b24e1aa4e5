"""The module under which released pickles look for a `FoldReport`."""

from normjax._tools.folding.plan import FoldReport

__all__ = ["FoldReport"]
