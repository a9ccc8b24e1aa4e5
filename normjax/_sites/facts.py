"""What is known of the symbols: which axes each varies along, and so what its mean is."""

import dataclasses
import math
from collections.abc import Iterable

from jax import lax

from normjax._sites.alignments import Shape
from normjax._sites.masks import Mask
from normjax._sites.polynomials import Opaque, Polynomial, Symbol, symbol
from normjax._sites.symbols import MASK, Devices, Divisor, Mean, OneHot, X


@dataclasses.dataclass(frozen=True)
class Facts:
    shape: Shape  # x's, with groups split
    mask: Mask | None = None

    def mean(self, polynomial: Polynomial, axes: frozenset[int], devices: Devices) -> Polynomial:
        """Term by term. Factors that are the same throughout the set move outside the mean."""
        terms = []
        for monomial, coefficient in polynomial.terms.items():
            varying = frozenset(pair for pair in monomial if self._varies(pair[0], axes, devices))
            if not varying:
                terms.append((monomial, coefficient))
                continue
            mean = Mean(varying, axes & self._axes_of(name for name, _ in varying), devices)
            (inner, power), *others = varying
            if isinstance(inner, Mean) and power == 1 and not others:  # a mean taken in stages
                mean = Mean(inner.of, inner.axes | mean.axes, inner.devices | devices)
            outside = Polynomial([(monomial - varying, coefficient)])
            terms += (outside * symbol(mean)).terms.items()
        return Polynomial(terms)

    def simplified(self, polynomial: Polynomial) -> Polynomial:
        """A boolean mask is its own square."""
        if self.mask is None or not self.mask.is_boolean:
            return polynomial
        terms = []
        for monomial, coefficient in polynomial.terms.items():
            powers = dict(monomial)
            if powers.get(MASK, 0) > 1:
                powers[MASK] = 1
            terms.append((frozenset(powers.items()), coefficient))
        return Polynomial(terms)

    def as_divisor(self, polynomial: Polynomial) -> Divisor | None:
        """The polynomial as a count of the mask, if it is one."""
        if len(polynomial.symbols) != 1:
            return None
        (name,) = polynomial.symbols
        size = polynomial.multiple_of(symbol(name))
        if isinstance(name, Divisor) and size == 1:
            return name
        if isinstance(name, Mean) and name.of == {(MASK, 1)} and size and size > 0:
            return Divisor(name, size)
        return None

    def smallest_count(self, polynomial: Polynomial) -> float | None:
        """What a count of a boolean mask is where one element is valid."""
        if self.mask is None or not self.mask.is_boolean:
            return None
        if polynomial.symbols == {MASK}:  # the mask keeps or drops whole sets
            return polynomial.multiple_of(symbol(MASK))
        divisor = self.as_divisor(polynomial)
        if divisor is None or divisor != Divisor(divisor.mean, divisor.size):
            return None
        elements = math.prod(self.shape[axis] for axis in divisor.mean.axes)
        for names, groups in divisor.mean.devices:
            elements *= lax.axis_size(names) if groups is None else len(groups[0])
        return divisor.size / elements

    def _varies(self, name: Symbol, axes: frozenset[int], devices: Devices) -> bool:
        if isinstance(name, OneHot):
            return False
        if isinstance(name, Divisor):
            name = name.mean
        pooled = name.devices if isinstance(name, Mean) else frozenset()
        return bool(self._axes_of([name]) & axes or devices - pooled)

    def _axes_of(self, names: Iterable[Symbol]) -> frozenset[int]:
        """Those of x's axes that any of the symbols varies along."""
        axes: set[int] = set()
        for name in names:
            if isinstance(name, Divisor):
                name = name.mean
            if isinstance(name, Mean):
                axes |= self._axes_of(inner for inner, _ in name.of) - name.axes
            elif name == MASK and self.mask is not None:
                axes |= set(self.mask.axes)
            elif name == X:
                axes |= {axis for axis, size in enumerate(self.shape) if size != 1}
            else:
                raise Opaque
        return frozenset(axes)
