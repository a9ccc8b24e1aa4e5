"""Decides whether a root is a norm's: first what is under it, then what it divides."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from normjax._problem.problems import Norm
from normjax._sites import alignments, masks, probing, reasons, roots
from normjax._sites.algebra import PICKS, SUMS, Interpreter, MaskFound
from normjax._sites.elementwise import ARITHMETIC
from normjax._sites.facts import Facts
from normjax._sites.graph import Node, Value, reading_nodes
from normjax._sites.masks import Mask
from normjax._sites.polynomials import Base, Opaque, Polynomial, Symbol, number, symbol
from normjax._sites.reasons import NearMiss
from normjax._sites.sites import Given, Padding, Placed, Site, in_order
from normjax._sites.symbols import MASK, Meaning, X
from normjax._sites.variances import Variance, as_variance

_FARTHEST = 32  # values between a root and its norm's result


def recognize(root: Node) -> list[Site]:
    """A site for each result of the root's norm. Raises `NearMiss` if there is none."""
    nothing = reasons.NO_SQUARES if roots.has_sum(root) else reasons.NO_STATISTIC
    misses = [NearMiss(nothing, reasons.NOTHING_READ)]
    counted = roots.counted(root)
    for squared in roots.squared(root):
        for x in roots.choices_of_x(squared, counted):
            try:
                return _with_x(root, x, counted)
            except NearMiss as miss:
                if miss.reason == reasons.STOPPED:
                    raise
                misses.append(miss)
    raise max(misses, key=lambda miss: miss.progress)


def check_shape(x: Value) -> None:
    if not x.is_static:
        raise NearMiss("x's shape is symbolic")
    if x.size == 0:
        raise NearMiss("x is empty")


def _with_x(root: Node, x: Value, counted: frozenset[Value]) -> list[Site]:
    """Reads the root, and starts again whenever that shows groups of channels or a mask."""
    check_shape(x)
    facts = Facts(x.shape)
    splits: list[int] = []
    while True:
        interpreter = Interpreter(x, facts, counted)
        try:
            if facts.mask is None and x.operation == "mul":
                _look_for_mask_in_x(interpreter)
            return _Match(root, interpreter, splits[0] if len(splits) == 1 else None).sites()
        except MaskFound as found:
            facts = Facts(facts.shape, found.mask)
        except alignments.AxisSplit as split:
            shape, axis, inner = facts.shape, split.axis, split.inner_size
            facts = Facts((*shape[:axis], shape[axis] // inner, inner, *shape[axis + 1 :]))
            splits.append(axis)
        except Opaque:
            raise reasons.blocked(interpreter, reasons.NO_VARIANCE, reasons.SQUARES_FOUND) from None


def _look_for_mask_in_x(interpreter: Interpreter) -> None:
    """Where x is already 0 in its padding, the statistics may use no more than the mask's count."""
    for factor in interpreter.x.operands:
        if masks.origin(factor) in interpreter.counted:
            own = alignments.of_itself(interpreter.facts.shape)
            raise MaskFound(masks.mask_in(factor, interpreter.x.shape, own))


class _Match:
    """A root that is of a variance plus an epsilon. Raises `Opaque` or `NearMiss` if it is not."""

    def __init__(self, root: Node, interpreter: Interpreter, split_axis: int | None) -> None:
        self.root, self.interpreter, self.split_axis = root, interpreter, split_axis
        self.mask = interpreter.facts.mask
        meaning = interpreter.meaning(root.outputs[0])
        interpreter.looks_for_mask = False  # one that comes after the statistics is only a factor
        bases = [s for s in meaning.polynomial.symbols if isinstance(s, Base)] if meaning else []
        variance = as_variance(bases[0].polynomial, interpreter.facts) if len(bases) == 1 else None
        if variance is None:
            raise Opaque
        self.base: Base = bases[0]
        self.variance: Variance = variance

        self.epsilon = variance.rest * (1 / variance.factor)
        if any(each.size != 1 for each in self.epsilon.symbols):
            reason = "what is added to the variance is not one number"
            raise reasons.blocked(interpreter, reason, reasons.VARIANCE_READ)
        if (self.epsilon.constant or 0) < 0:
            raise NearMiss("epsilon is negative", reasons.VARIANCE_READ)

    def sites(self) -> list[Site]:
        """Follows the root's readers to each first value that is the normalized x."""
        sites = []
        values = [self.root.outputs[0]]
        for value in values:
            meaning = self.interpreter.meaning(value)
            if meaning is None:
                continue
            site = self._site(value, meaning)
            if site is not None:
                sites.append(site)
            elif len(values) < _FARTHEST:
                for reader in reading_nodes(value):
                    values += [each for each in reader.outputs if each not in values]
        if not sites:
            raise reasons.without_result(self.interpreter, self.variance)
        self._check_counts()
        if not all(self._shares_mesh(each) for site in sites for each in (site.y, *site.inputs)):
            raise NearMiss(reasons.TWO_MESHES, reasons.SURE)
        sites[0].statistics = dict(self._statistics())
        return sites

    def _shares_mesh(self, value: Value) -> bool:
        """A site is traced under its root's mesh. Within `auto_axes` that has other axis types."""
        own, of_root = (each.aval.sharding.mesh for each in (value, self.root.outputs[0]))
        return own.empty or of_root.empty or own.explicit_axes == of_root.explicit_axes

    def _site(self, y: Value, meaning: Meaning) -> Site | None:
        """The site, if y is `(x - mean) * rsqrt(var + epsilon) * scale + bias`."""
        if y.size != self.interpreter.x.size:
            return None
        x = symbol(X)
        affine = self._scale_and_bias(meaning.polynomial, x)
        if affine is None and self.mask is not None and self.variance.weighting is None:
            x *= symbol(MASK)  # the model has put zeros in the padding
            affine = self._scale_and_bias(meaning.polynomial, x)
        if affine is None:
            return None
        scale, bias = affine
        if not math.isclose(self.variance.factor, 1, rel_tol=1e-12):
            scale = self._made_up(scale, y)
            if not scale.terms:
                return None

        arrays: dict[Symbol, Polynomial] = {
            X: in_order(self.interpreter.x, self.interpreter.facts.shape)
        }
        for each in (scale.symbols | bias.symbols) - {MASK}:
            arrays[each] = symbol(Placed(each, alignments.axes_of_x_in(meaning.alignment, each)))
        for each in self.epsilon.symbols:
            arrays[each] = symbol(Placed(each, ()))
        operands = {"x": symbol(X), "epsilon": self.epsilon}
        if scale != number(1):
            operands["scale"] = scale
        if bias != number(0):
            operands["bias"] = bias
        if self.mask is not None:
            arrays[MASK] = _placed(self.mask)
            operands["mask"] = symbol(MASK)

        return Site(
            self.root,
            self.interpreter.facts.shape,
            self._problem(),
            {name: each.substituted(arrays) for name, each in operands.items()},
            y,
            {y: Given("y", alignments.with_x(meaning.alignment))},
            padding=self._padding(y, is_zeroed=MASK in x.symbols | scale.symbols),
        )

    def _scale_and_bias(self, y: Polynomial, x: Polynomial) -> tuple[Polynomial, Polynomial] | None:
        inverse_root = symbol(self.base, -0.5)
        (leading,) = (x * inverse_root).terms
        scale = y.cofactor(leading)
        normalized = (x - self.variance.mean) * inverse_root
        bias = y - self.interpreter.facts.simplified(normalized * scale)
        for part in (scale, bias):
            if not all(each == MASK or isinstance(each, Value) for each in part.symbols):
                return None
        return (scale, bias) if scale.terms else None

    def _made_up(self, scale: Polynomial, y: Value) -> Polynomial:
        """The scale, less the constant that makes up for a sum in a mean's place. Else 0.

        That is `sqrt(n)` in `x * sqrt(n) * rsqrt(sum(x * x))`. Any error in it stays in the scale.
        """
        (_, constant), *others = scale.terms.items()
        ratio = constant / math.sqrt(self.variance.factor)
        if others or constant == 1 or abs(ratio - 1) > 2 * float(jnp.finfo(y.dtype).eps):
            return number(0)
        is_rounding = abs(ratio - 1) <= np.finfo(jnp.promote_types(y.dtype, np.float32)).eps
        return scale * ((1 if is_rounding else ratio) / constant)

    def _problem(self) -> Norm:
        shape, over = self.interpreter.facts.shape, self.variance.over
        devices = sorted(over.devices, key=repr)
        groups = [groups for _, groups in devices if groups is not None]
        if groups and len(devices) > 1:
            reason = "statistics are pooled over several kinds of groups of devices"
            raise NearMiss(reason, reasons.SURE)
        axes = set(over.axes)
        # Axes of size 1 make no difference, except to the reader of a report.
        for value, meaning in self.interpreter.meanings.items():
            if meaning and value.operation == "reduce_sum" and value.operands[0].shape == shape:
                axes |= {int(axis) for axis in value.params["axes"] if shape[axis] == 1}
        split = self.split_axis
        forms_groups = split is not None and (split in axes) != (split + 1 in axes)
        return Norm(
            tuple(sorted(axes)),
            np.dtype(self.root.outputs[0].dtype),
            center=self.variance.center,
            axis_names=tuple(name for names, _ in devices for name in names),
            axis_index_groups=groups[0] if groups else None,
            channel_axis=split if forms_groups else None,
            as_written=True,
            epsilon_may_differ=bool(devices and self.epsilon.symbols),
        )

    def _padding(self, y: Value, is_zeroed: bool) -> Padding | None:
        """What it takes to treat the padding as the model does.

        `is_zeroed` says that y is the same with zeros in x's padding.
        """
        if self.mask is None:
            return None
        odd = NearMiss(reasons.ODD_PADDING, reasons.SURE)
        weighting = self.variance.weighting
        if weighting is not None:
            if self.interpreter.selects:
                raise odd
            if self.mask.is_boolean and weighting.square_power:
                weighting = weighting._replace(square_power=2)  # the same, with both factors masked
            weighting = weighting._replace(floored=self.interpreter.floors_variance)
            is_zeroed &= self.mask.is_boolean
            return Padding(zeroed_by="product" if is_zeroed else None, weighting=weighting)

        causes = probing.causes_of_nan(self.interpreter, self.root, self.root.operands[0])
        if causes is None or causes != probing.causes_of_nan(self.interpreter, self.root, y):
            raise odd
        over = self.variance.over
        drops_whole_sets = not over.devices and not over.axes & set(self.mask.axes)
        if drops_whole_sets and "empty set" not in causes:
            raise odd  # the mask cancels out of the polynomials, so they say nothing of these sets
        if is_zeroed and probing.clears_padding(self.interpreter, self.root, y):
            return Padding(causes, zeroed_by="where")
        return Padding(causes, zeroed_by="product" if is_zeroed else None)

    def _check_counts(self) -> None:
        """A floor was passed over as if its count were never 0. That holds for the set's alone."""
        over = self.variance.over
        share = (
            self.interpreter.facts.mean(symbol(MASK), over.axes, over.devices)
            if self.mask
            else None
        )
        for count in self.interpreter.assumed_nonzero:
            if self.variance.weighting or share is None or not count.multiple_of(share):
                raise NearMiss(reasons.ODD_PADDING, reasons.SURE)

    def _statistics(self) -> Iterator[tuple[Value, Given]]:
        """The values that are the mean or the variance.

        A multiple of one is left to the model: its sum of integers is exact, and n means are not.
        """
        statistics = {"mean": self.variance.mean, "var": self.variance.var}
        for value, meaning in self.interpreter.meanings.items():
            if meaning is None or value.operation not in (*ARITHMETIC, *SUMS, *PICKS):
                continue
            if not self._shares_mesh(value):
                continue
            alignment = {}
            for axis, stride in alignments.with_x(meaning.alignment).items():
                if axis.number not in self.variance.over.axes:
                    alignment[axis] = stride
            for name, statistic in statistics.items():
                if not statistic.terms or meaning.polynomial != statistic:
                    continue
                causes: frozenset[probing.Cause] | None = frozenset()
                if self.mask is not None and self.variance.weighting is None:
                    causes = probing.causes_of_nan(self.interpreter, self.root, value)
                if causes is not None:
                    yield value, Given(name, alignment, causes)


def _placed(mask: Mask) -> Polynomial:
    array = symbol(Placed(mask.value, mask.axes))
    return number(1) - array if mask.inverted else array
