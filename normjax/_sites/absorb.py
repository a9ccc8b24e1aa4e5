"""Takes the operations around a norm into it, as its steps.

The matcher stops at the first value that is a normalized x. Take this block:

    h = x + update                  becomes the residual, and the norm gives h to its other readers
    y = rms(h)                      the site, as it was found
    y = y.astype(bfloat16)          is remembered, and becomes "rounding" if another step follows
    y = y * weight                  becomes the scale
    y = silu(y)                     becomes the activation
    return y @ kernel, h            a product is no step, so the site ends before it

Each step moves the site's result one value on. That is allowed while the value has no other reader,
and while the steps come in the order of `steps.AFTER`. The operations that were passed over are
then read by nothing, and are not run.
"""

from collections.abc import Iterable

import numpy as np

from normjax._problem import steps
from normjax._problem.problems import FusedActivation
from normjax._sites import alignments
from normjax._sites.activations import activation_of, gate_of
from normjax._sites.elementwise import unbroadcast
from normjax._sites.graph import PRODUCTS, Graph, Node, Value, before
from normjax._sites.polynomials import Opaque, Polynomial, number, symbol
from normjax._sites.sites import Given, Padding, Placed, Site, in_order

_ORDER = list(steps.AFTER)


def absorb(graph: Graph, sites: list[Site]) -> None:
    """Puts the sites into the graph, each with as many of its neighbours as it can take."""
    for site in sites:
        for value in site.gives:
            graph.replace(value, site)
    graph.refresh()
    taken: set[Node] = set()
    for site in sites:
        _Tail(graph, site, taken).extend()
    for site in sites:
        _offer(graph, site, dict(site.statistics))
    graph.refresh()
    for site in sites:
        _absorb_before(graph, site)


def _offer(graph: Graph, site: Site, values: dict[Value, Given]) -> bool:
    """Lets the site give these values too, unless it needs one of them itself."""
    values = {value: given for value, given in values.items() if value.replacement is None}
    if not values or _vary_more_than_x(site, site.inputs) or graph.reaches(site.inputs, values):
        return False
    site.gives |= values
    for value in values:
        graph.replace(value, site)
    return True


def _vary_more_than_x(site: Site, operands: Iterable[Value]) -> bool:
    """Under `shard_map`, all of a norm's results vary along each axis that any operand does."""
    varying = site.x.aval.manual_axis_type.varying
    return any(not each.aval.manual_axis_type.varying <= varying for each in operands)


def _absorb_before(graph: Graph, site: Site) -> None:
    """Takes the sum or product that x is."""
    x = before(site.x, lambda each: each.is_reshaped)
    has_step = site.operands.keys() & {"residual", *steps.BEFORE}
    if x.operation not in ("add", "mul") or has_step or _reads_padding(site.padding):
        return
    # Back ends add in x's dtype, or in float32 if that is wider.
    if max(site.y.dtype.itemsize, site.problem.dtype.itemsize) > max(x.dtype.itemsize, 4):
        return
    both_full = all(unbroadcast(each, x.shape)[0].size == x.size for each in x.operands)
    is_only_reader = len(x.readers) == len(site.x.readers) == 1 and "mask" not in site.operands
    if x.operation == "add" and both_full:
        _absorb_residual(graph, site, x)
    elif x.operation == "add" and is_only_reader:
        _absorb_input_bias(site, x)
    elif both_full and is_only_reader and "gate" not in site.operands:  # back ends take one gate
        _absorb_gate_before(site, x)


def _reads_padding(padding: Padding | None) -> bool:
    """Whether x is read before the norm, to treat its padding as the model does."""
    if padding is None:
        return False
    return bool(padding.weighting or padding.zeroed_by or "NaN in padding" in padding.nan_from)


def _absorb_residual(graph: Graph, site: Site, total: Value) -> None:
    without = site.operands
    first, second = (in_order(each, site.shape) for each in total.operands)
    site.operands = without | {"x": first, "residual": second}
    if not _offer(graph, site, {total: Given("total", alignments.of_itself(site.shape))}):
        site.operands = without


def _absorb_input_bias(site: Site, total: Value) -> None:
    """The bias of a dense or convolutional layer, which XLA adds in a pass of its own on a CPU."""
    for data, other in (total.operands, total.operands[::-1]):
        is_product = before(data, lambda each: each.is_reshaped).operation in PRODUCTS
        if not is_product or data.shape != total.shape or other.constant is not None:
            continue
        bias, alignment = unbroadcast(other, total.shape)
        try:
            axes = alignments.axes_of_x_in(alignments.of_itself(site.shape) | alignment, bias)
        except (Opaque, alignments.AxisSplit):
            return
        if set(axes) == site.axes_of("scale") | site.axes_of("bias"):
            step = {"x": in_order(data, site.shape), "input_bias": symbol(Placed(bias, axes))}
            site.operands = site.operands | step
        return


def _absorb_gate_before(site: Site, product: Value) -> None:
    for data, other in (product.operands, product.operands[::-1]):
        gate = gate_of(other)
        if gate is not None:
            step = {"x": in_order(data, site.shape), "gate_before": in_order(gate.z, site.shape)}
            site.operands = site.operands | step
            return


class _Tail:
    """Follows a norm's result for as long as each value has one reader, which can be a step.

    Attributes:
        value: How far it has got. That is the site's y, or a reshaped or widened form of it.
        passed: The reshapes and casts on the way from y to `value`.
        rounded: The dtype that the model has rounded the value to since the last step, on purpose.
        taken: The nodes that are already steps, of this site or of another.
    """

    def __init__(self, graph: Graph, site: Site, taken: set[Node]) -> None:
        self.graph, self.site, self.taken = graph, site, taken
        self.value, self.alignment = site.y, site.gives[site.y].alignment
        self.passed: list[Node] = []
        is_rounded = not site.hand_written and site.y.dtype.itemsize < 4
        self.rounded: np.dtype | None = site.y.dtype if is_rounded else None

    def extend(self) -> None:
        try:
            while self._advance():
                pass
        except (Opaque, alignments.AxisSplit):
            pass  # an operand does not line up with x's axes, so the site ends before it

    def _advance(self) -> bool:
        """Moves past the value's reader, if it can."""
        activated = activation_of(self.value)
        if activated is not None:
            return self._activate(activated.name, activated.result, activated.nodes)
        node = self.value.readers[0] if len(self.value.readers) == 1 else None
        if not isinstance(node, Node) or node in self.taken or len(node.outputs) != 1:
            return False
        result = node.outputs[0]
        if result.operation in ("add", "mul") and result.shape == self.value.shape:
            (other,) = (each for each in node.operands if each is not self.value)
            return self._add(node, other) if node.name == "add" else self._multiply(node, other)
        if result.operation == "dot_general":
            return self._scale_by_einsum(node)
        if result.is_cast:
            return self._cast(node)
        if result.operation == "transpose":
            order = node.params["permutation"]
            self.alignment = alignments.transposed(self.alignment, self.value.shape, order)
        elif not (result.is_reshaped or result.operation == "pvary"):
            return False
        self._pass(node)
        return True

    def _pass(self, node: Node) -> None:
        self.value = node.outputs[0]
        self.passed.append(node)

    def _cast(self, node: Node) -> bool:
        result, dtype = node.outputs[0], self.value.dtype
        if not result.is_widened:
            if self.rounded is not None or dtype.itemsize < 4:
                return False
            self.rounded = result.dtype
            self._move_result(result, [node])
            return True
        if result.dtype != dtype:
            if result.dtype.itemsize > 4:
                return False
            self.rounded = self.rounded or dtype
        self._pass(node)
        return True

    def _multiply(self, node: Node, other: Value) -> bool:
        result, is_full = node.outputs[0], self._is_full(other)
        gate = gate_of(other) if is_full else None
        if gate is not None:
            return self._take("gate", self._operand(gate.z), result, [node, *gate.nodes])
        factor = self._operand(other)
        offset = _less_one(factor)
        # `1 + weight` is a scale. It is a modulation if it differs by sample, or follows a scale.
        by_sample = 0 in _axes(factor) and len(self.site.shape) > 1
        modulates = offset is not None and (by_sample or not self._can_follow("scale"))
        if offset is not None and modulates and (is_full or self._suits(factor)):
            return self._take("modulation_scale", offset, result, [node])
        return not is_full and self._take("scale", factor, result, [node])

    def _scale_by_einsum(self, node: Node) -> bool:
        """As in `einsum("btd,d->btd", y, weight)`: a product that sums over nothing."""
        (summed, _), shared = node.params["dimension_numbers"]
        side = node.operands.index(self.value)
        weight, result = node.operands[1 - side], node.outputs[0]
        is_factor = not summed and len(shared[1 - side]) == len(weight.shape)
        if not is_factor or weight.size == result.size:
            return False
        if result.dtype != self.value.dtype:
            if result.dtype != np.float32 or self.value.dtype.itemsize > 4:
                return False
            self.rounded = self.rounded or self.value.dtype
        # The result has the shared dimensions first.
        rest = [each for each in range(len(result.shape)) if each not in shared[side]]
        alignment = alignments.transposed(self.alignment, self.value.shape, [*shared[side], *rest])
        dimensions = [list(shared[1 - side]).index(each) for each in range(len(weight.shape))]
        own = alignments.of_itself(weight.shape, weight)
        own = alignments.moved(own, weight.shape, result.shape, dimensions)
        scale = symbol(Placed(weight, alignments.axes_of_x_in(alignment | own, weight)))
        self.alignment = alignment  # if the step is refused, the search ends and this is not used
        return self._take("scale", scale, result, [node])

    def _add(self, node: Node, other: Value) -> bool:
        term = self._operand(other)
        if self._is_full(other):
            follows_modulation = self.site.steps[-1:] == ["modulation_scale"]
            is_pair = follows_modulation and self.site.axes_of("modulation_scale") == _axes(term)
            name = "modulation_shift" if is_pair else "shortcut"
        elif self._suits(term):
            name = "bias" if self._can_follow("bias") else "modulation_shift"
        else:
            return False
        return self._take(name, term, node.outputs[0], [node])

    def _operand(self, other: Value) -> Polynomial:
        if other.constant is not None:
            return number(other.constant)
        source, alignment = unbroadcast(other, self.value.shape)
        return symbol(Placed(source, alignments.axes_of_x_in(self.alignment | alignment, source)))

    def _is_full(self, other: Value) -> bool:
        """Whether it has a value for each element, and so is data rather than a parameter."""
        shape, axes = self.site.shape, self.site.problem.axes
        is_one_set = all(size == 1 or axis in axes for axis, size in enumerate(shape))
        if is_one_set and self._can_follow("bias") and not gate_of(other):
            return False  # as in Equinox, whose layers see one sample
        return unbroadcast(other, self.value.shape)[0].size == self.value.size

    def _suits(self, operand: Polynomial) -> bool:
        """Whether it varies only as the scale does, and by sample. Kernels are slow otherwise."""
        features = self.site.axes_of("scale") | self.site.axes_of("bias")
        return not features or _axes(operand) <= {0, *features}

    def _can_follow(self, name: str) -> bool:
        """Whether the site has neither this step nor one that comes after it."""
        return not set(self.site.steps) & set(_ORDER[_ORDER.index(name) :])

    def _take(self, name: str, operand: Polynomial, result: Value, nodes: list[Node]) -> bool:
        """Makes the nodes a step with this operand, if the site allows."""
        site = self.site
        if name == "gate" and "gate_before" in site.operands:  # back ends take one gate
            return False
        if name in ("shortcut", "gate") and "mask" in site.operands:  # they would lose their NaNs
            return False
        arrays = [each.value for each in operand.symbols]
        other_results = site.gives.keys() - {site.y}
        if other_results and self.graph.reaches(arrays, other_results):
            return False
        if other_results and _vary_more_than_x(site, arrays):
            return False
        if not self._is_free(name, result, nodes) or not self._keep_rounding():
            return False
        site.operands = site.operands | {name: operand}
        self._move_result(result, nodes)
        return True

    def _activate(self, name: FusedActivation, result: Value, nodes: list[Node]) -> bool:
        commutes_with_rounding = name == "jax_relu" and result.dtype == self.rounded
        if not self._is_free("activation", result, nodes):
            return False
        if not commutes_with_rounding and not self._keep_rounding():
            return False
        self.site.problem = self.site.problem.but(activation=name)
        self._move_result(result, nodes)
        return True

    def _is_free(self, name: str, result: Value, nodes: list[Node]) -> bool:
        is_taken = self.taken.intersection(nodes) or result.replacement
        return self._can_follow(name) and not is_taken

    def _keep_rounding(self) -> bool:
        """Before another step, the model's rounding must become a step too. False if it cannot."""
        if self.rounded is not None:
            if not self._can_follow("rounding"):
                return False
            self.site.problem = self.site.problem.but(rounding=self.rounded)
            self.rounded = None
        return True

    def _move_result(self, result: Value, nodes: list[Node]) -> None:
        site = self.site
        del site.gives[site.y]
        site.y.replacement = None
        site.y = self.value = result
        site.gives[result] = Given("y", self.alignment)
        for value in site.gives:
            self.graph.replace(value, site)
        self.taken.update(self.passed, nodes)


def _axes(operand: Polynomial) -> set[int]:
    return {axis for each in operand.symbols for axis in each.axes}


def _less_one(factor: Polynomial) -> Polynomial | None:
    """`a`, if the factor is an array that was computed as `1 + a`."""
    for placed in factor.symbols:
        total = placed.value
        if total.operation == "add":
            for one, offset in (total.operands, total.operands[::-1]):
                if one.constant == 1 and offset.size == total.size:
                    return symbol(Placed(offset, placed.axes))
    return None
