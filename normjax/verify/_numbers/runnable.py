"""All that a judge may know of a function."""

from typing import Literal, Protocol

import numpy as np

from normjax.verify._numbers.measures import Packing, Point

Mode = Literal["reverse", "forward"]
Run = Literal["values", Mode]  # a plain call, or one that also gives a derivative


class Runnable(Protocol):
    """A function at fixed dtypes. It takes and returns float64 NumPy arrays all the same.

    Its outputs are joined into one vector, and so are their cotangents and tangents.
    """

    dtypes: list[np.dtype]  # of the leaves
    output_dtypes: list[np.dtype]
    packing: Packing  # of the outputs

    def values(self, point: Point, run: Run = "values") -> np.ndarray:
        """The outputs of a plain call, or those that a mode gives along with its derivative."""

    def pull(self, point: Point, cotangent: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
        """Each leaf's flat gradient, and the outputs that reverse mode gives with them."""

    def push(self, point: Point, leaf: int, tangent: np.ndarray) -> np.ndarray:
        """The outputs' tangent, for a flat tangent of one leaf."""

    def epsilon(self, run: Run = "values") -> float:
        """The machine epsilon of the narrowest arithmetic that runs."""

    def is_transparent(self, run: Run = "values") -> bool:
        """Whether it consists of JAX's own array operations, and holds no kernel."""

    def round_input(self, leaf: int, array: np.ndarray) -> np.ndarray:
        """The array, as the leaf's dtype holds it."""

    def round_output(self, vector: np.ndarray) -> np.ndarray:
        """The vector, as the outputs' dtypes hold it."""
