"""What a file of a kernel's arrays holds, under normjax's names and in the kernel's dtypes."""

from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from normjax.verify._commands import flags
from normjax.verify._commands.flags import UsageError
from normjax.verify._programs.traces import is_inexact
from normjax.verify._selftest.norms import DIFFERENTIATED, NORMS, OPERANDS, Options, Shape
from normjax.verify._selftest.results import UPDATED

Arrays = dict[str, np.ndarray]


def _all_spellings() -> dict[str, str]:
    aliases = {name: operand.aliases for name, operand in OPERANDS.items()}
    aliases |= {"y": ("output", "out"), "sum": (), "inv_std": ("rstd", "invstd")}
    aliases |= {"epsilon": ("eps",)}
    spellings = {"cotangent": "dy"}
    for name, others in aliases.items():
        for alias in (name, *others):
            spellings[alias] = name
            for gradient in (f"d{alias}", f"d_{alias}", f"grad_{alias}", f"{alias}_grad"):
                spellings[gradient] = f"d{name}"
    return spellings


SPELLINGS = _all_spellings()  # from what other libraries call an array to what normjax does


def renamed(arrays: Arrays, function: str) -> Arrays:
    keys: dict[str, str] = {}  # the file's, by normjax's name
    for key in arrays:
        name = key.lower()
        if name not in NORMS[function].options:  # local response norm's "beta" is no bias
            name = SPELLINGS.get(name, name)
        if name in keys:
            raise UsageError(f"{keys[name]} and {key} both stand for {name}. Keep one of them.")
        keys[name] = key
    return {name: arrays[key] for name, key in keys.items()}


class Contents:
    """One file's arrays. Raises unless all that is needed is there, in the right shapes.

    Attributes:
        operands: The inputs that the kernel had.
        varied: Those of them that have a gradient.
        checked: Those whose gradient is to be checked.
        results: What the formula returns, "y" first.
        unused: The arrays that the norm does not know.
    """

    def __init__(
        self, function: str, settings: Options, arrays: Arrays, wrt: Sequence[str] | None
    ) -> None:
        """`wrt` is empty for every gradient, and None for the values alone."""
        self.function = function
        self.settings = settings
        self.arrays = dict(arrays)
        self._norm = NORMS[function]
        self.operands = []
        for name in self._norm.operands:
            # A gradient in the file shows that the kernel had the operand.
            if name in self._norm.required or name in arrays or f"d{name}" in arrays:
                self.operands.append(name)
        self.varied = [name for name in self.operands if OPERANDS[name].differentiable]
        for name in wrt or ():
            if name not in self.varied:
                raise UsageError(f"--wrt must be among {', '.join(self.varied)}, got {name}.")
        self.checked = [] if wrt is None else list(wrt or self.varied)

        self.results = ["y"]
        shapes = self._operand_shapes()
        if not self._faults(self.operands, shapes):  # or the formula could not be traced
            results = self._result_shapes()
            self.results = sorted(results, key=lambda name: (name != "y", name))
            self._reshape_statistics(results)
            shapes |= results | self._other_shapes(shapes, results)
        self.unused = sorted(set(arrays) - set(shapes))
        self._require_all(shapes)

    def formula(self, varied: Mapping[str, Array | np.ndarray]) -> dict[str, Array]:
        given = {name: self.arrays[name] for name in self.operands}
        return self._norm.formula(**{**given, **varied}, **self.settings)

    def settle_dtypes(self, stated: str | None) -> list[str]:
        """Narrows arrays that were widened to be saved, and returns a note if it did."""
        main = [self.arrays[name] for name in ("x", "y", "dy", "dx") if name in self.arrays]
        if self.settings.get("round_before_scale"):  # x's dtype then limits every result
            main = main[:1]
        if stated not in (None, *flags.REAL_DTYPES):
            choices = ", ".join(flags.REAL_DTYPES)
            raise UsageError(f"--dtype must be one of {choices}, got {stated}.")
        dtype = stated or _narrower_dtype(main)
        if dtype is None:
            return []

        for name, array in self.arrays.items():
            is_fixed = name in self.operands and name not in self.varied
            if is_fixed or not _is_real(array.dtype):
                continue
            # A kernel may keep its smaller arrays, such as dscale, in a wider dtype than x.
            if array.shape == main[0].shape or _fits(array, dtype):
                self.arrays[name] = array.astype(jnp.dtype(dtype))
        reason = "as --dtype says" if stated else "which holds every value exactly (see --dtype)"
        return [f"Judged as {dtype}, {reason}."]

    def _operand_shapes(self) -> dict[str, Shape]:
        """The shapes that follow from x's: of the operands, their gradients, y and dy."""
        if "x" not in self.arrays:
            return {}
        x = self.arrays["x"].shape
        fewest_axes = 2 if "channel_axis" in self._norm.defaults else 1
        if 0 in x or len(x) < fewest_axes:
            raise UsageError(f"x has too few axes or elements for {self.function}: {x}.")

        shapes = {name: self._norm.shape_of(name, x, self.settings) for name in self._norm.operands}
        for name in shapes.keys() & self.arrays.keys():
            own = self.arrays[name].shape
            fits = len(own) == len(x) and all(a in (1, b) for a, b in zip(own, x, strict=True))
            if fits and OPERANDS[name].broadcasts:
                shapes[name] = own
        for name in self._norm.operands:
            if OPERANDS[name].differentiable:
                shapes[f"d{name}"] = shapes[name]
        return shapes | {"y": x, "dy": x}

    def _result_shapes(self) -> dict[str, Shape]:
        examples = {name: self.arrays[name].astype(float) for name in self.varied}
        with jax.enable_x64(True):
            results = jax.eval_shape(self.formula, examples)
        return {name: result.shape for name, result in results.items()}

    def _reshape_statistics(self, results: Mapping[str, Shape]) -> None:
        """Kernels keep them flat, or with axes of size 1."""
        for name in results.keys() & self.arrays.keys():
            if self.arrays[name].size == np.prod(results[name]) < self.arrays["x"].size:
                self.arrays[name] = self.arrays[name].reshape(results[name])

    def _other_shapes(
        self, operands: Mapping[str, Shape], results: Mapping[str, Shape]
    ) -> dict[str, Shape]:
        """Of the results' cotangents, and of the parameters after the stages' update."""
        shapes = {f"d{name}": results[name] for name in DIFFERENTIATED if name in results}
        if self.function == "stages":
            shapes |= {f"new_{name}": operands[name] for name in UPDATED if name in self.varied}
        return shapes

    def _require_all(self, shapes: Mapping[str, Shape]) -> None:
        needed = [*self.operands, "dy" if self.checked else "y"]
        needed += [f"d{name}" for name in self.checked]
        faults = self._faults(needed, shapes)
        if not faults:
            return
        known = dict.fromkeys([*self._norm.operands, *shapes])
        optional = [name for name in known if name not in needed]
        found = {name: array.shape for name, array in self.arrays.items()}
        axis = "--channel-axis" if "channel_axis" in self._norm.defaults else "--axis"
        raise ContentsError(
            f"{'; '.join(faults)}.\n"
            f"{self.function} needs: {_listed(needed, shapes)}\n"
            f"It can also use: {_listed(optional, shapes) or 'nothing'}\n"
            f"The file has: {_listed(found, found) or 'nothing'}\n"
            f"To check less, pass --wrt or --values-only. Shapes follow from x's, and from {axis}."
        )

    def _faults(self, needed: Sequence[str], shapes: Mapping[str, Shape]) -> list[str]:
        faults = [f"{name} is missing" for name in needed if name not in self.arrays]
        for name, array in self.arrays.items():
            if name in shapes and array.shape != shapes[name]:
                faults.append(f"{name} has shape {array.shape} in place of {shapes[name]}")
            elif name == "mask" and not np.isin(array, (0, 1)).all():
                faults.append("mask holds other values than 0 and 1")
            elif name in shapes and name != "mask" and not _is_real(array.dtype):
                fault = f"{name} is {array.dtype} in place of a real float"
                if array.dtype.kind in "iu":
                    fault += " (view its bits as the float that they are)"
                faults.append(fault)
        return faults


class ContentsError(UsageError):
    """Arrays are missing or have the wrong shapes. The message does not name the file."""


def _narrower_dtype(arrays: Sequence[np.ndarray]) -> str | None:
    """The narrowest dtype that holds all these values, if some array is wider than that."""
    for dtype in ("bfloat16", "float16", "float32"):
        if all(_fits(array, dtype) for array in arrays):
            is_narrower = any(array.itemsize > jnp.dtype(dtype).itemsize for array in arrays)
            return dtype if is_narrower else None
    return None


def _fits(array: np.ndarray, dtype: str) -> bool:
    with np.errstate(all="ignore"):
        narrowed = array.astype(jnp.dtype(dtype))
    return np.array_equal(narrowed.astype(float), array.astype(float), equal_nan=True)


def _is_real(dtype: np.dtype) -> bool:
    return is_inexact(dtype) and dtype.kind != "c"


def _listed(names: Iterable[str], shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{name} {shapes[name]}" if name in shapes else name for name in names)
