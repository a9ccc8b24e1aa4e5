"""Takes the operations around a norm into it, as its steps."""

import dataclasses
from typing import Any

import numpy as np

from normjax._problem import steps
from normjax._sites import alignment
from normjax._sites.activations import activation_of, gate_of
from normjax._sites.algebra import unbroadcast
from normjax._sites.graph import Graph, Node, Value, before
from normjax._sites.polynomials import Opaque, Polynomial, number, symbol
from normjax._sites.sites import Given, Placed, Site, in_order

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
    # Under shard_map, every result varies along each axis that any operand does.
    varying = [each.aval.manual_axis_type.varying for each in (site.x, *site.inputs)]
    if not values or frozenset().union(*varying) != varying[0]:
        return False
    if graph.reaches(site.inputs, values):
        return False
    site.gives |= values
    for value in values:
        graph.replace(value, site)
    return True


def _absorb_before(graph: Graph, site: Site) -> None:
    x = before(site.x, lambda each: each.is_reshaped)
    if x.operation not in ("add", "mul") or {"residual", "gate_before"} & site.operands.keys():
        return
    sizes = [unbroadcast(each, x.shape)[0].size for each in x.operands]
    if sizes != [x.size] * 2 or max(site.y.dtype.itemsize, site.problem.dtype.itemsize) > max(
        x.dtype.itemsize, 4
    ):
        return
    before_it = site.operands
    if x.operation == "add":
        first, second = (in_order(each, site.shape) for each in x.operands)
        site.operands = before_it | {"x": first, "residual": second}
        if not _offer(graph, site, {x: Given("total", alignment.whole(site.shape))}):
            site.operands = before_it
    elif len(x.readers) == len(site.x.readers) == 1 and not {"mask", "gate"} & site.operands.keys():
        for data, other in (x.operands, x.operands[::-1]):
            if gate := gate_of(other):
                arrays = {"x": data, "gate_before": gate.z}
                site.operands = before_it | {k: in_order(v, site.shape) for k, v in arrays.items()}


@dataclasses.dataclass
class _Tail:
    """Follows a norm's result for as long as each value has one reader, which can be a step."""

    graph: Graph
    site: Site
    taken: set[Node]

    def extend(self) -> None:
        self.value, self.view = self.site.y, self.site.gives[self.site.y].view
        self.passed: list[Node] = []
        # The dtype that the program has rounded the value to since the last step, on purpose.
        own_result = not self.site.hand_written and self.value.dtype.itemsize < 4
        self.rounded: np.dtype | None = self.value.dtype if own_result else None
        try:
            while self._advance():
                pass
        except (Opaque, alignment.Split):
            pass

    def _advance(self) -> bool:
        if found := activation_of(self.value):
            return self._step("activation", found.name, found.result, found.nodes)
        node = self.value.readers[0] if len(self.value.readers) == 1 else None
        if not isinstance(node, Node) or node in self.taken or len(node.outputs) != 1:
            return False
        result = node.outputs[0]
        if result.operation in ("add", "mul") and result.shape == self.value.shape:
            (other,) = (each for each in node.operands if each is not self.value)
            return (self._add if node.name == "add" else self._multiply)(node, other)
        if result.is_cast:
            return self._cast(node)
        if result.operation == "transpose":
            self.view = alignment.transposed(
                self.view, self.value.shape, node.params["permutation"]
            )
        elif not (result.is_reshaped or result.operation == "pvary"):
            return False
        self.value = result
        self.passed.append(node)
        return True

    def _cast(self, node: Node) -> bool:
        result, source = node.outputs[0], self.value.dtype
        if result.is_widened:
            if result.dtype != source:
                if result.dtype.itemsize > 4:
                    return False
                self.rounded = self.rounded or source
            self.value = result
            self.passed.append(node)
            return True
        if self.rounded is not None or source.itemsize < 4:
            return False
        self.rounded = result.dtype
        self._commit(result, [node])
        return True

    def _multiply(self, node: Node, other: Value) -> bool:
        result = node.outputs[0]
        if self._is_full(other) and (gate := gate_of(other)):
            return self._step("gate", self._operand(gate.z), result, [node, *gate.nodes])
        source = unbroadcast(other, result.shape)[0]
        ones = [each.constant == 1 for each in source.operands]
        factor = self._operand(other)
        per_sample = 0 in self._axes(factor) and len(self.site.shape) > 1
        modulates = source.operation == "add" and any(ones)
        if modulates and (per_sample or not self._can_follow("scale")):
            offset, (placed,) = source.operands[ones[0]], factor.symbols
            if offset.size == source.size and (self._is_full(other) or self._suits(factor)):
                operand = symbol(Placed(offset, placed.axes))
                return self._step("modulation_scale", operand, result, [node])
        return not self._is_full(other) and self._step("scale", factor, result, [node])

    def _add(self, node: Node, other: Value) -> bool:
        term, result = self._operand(other), node.outputs[0]
        if self._is_full(other):
            pairs = self.site.steps[-1:] == ["modulation_scale"]
            pairs = pairs and self.site.axes_of("modulation_scale") == self._axes(term)
            name = "modulation_shift" if pairs else "shortcut"
        elif self._suits(term):
            name = "bias" if self._can_follow("bias") else "modulation_shift"
        else:
            return False
        return self._step(name, term, result, [node])

    def _operand(self, other: Value) -> Polynomial:
        if other.constant is not None:
            return number(other.constant)
        source, view = unbroadcast(other, self.value.shape)
        return symbol(Placed(source, alignment.along_x(self.view | view, source)))

    def _axes(self, operand: Polynomial) -> set[int]:
        return {axis for each in operand.symbols for axis in each.axes}

    def _is_full(self, other: Value) -> bool:
        """Whether it has a value for each element, and so is data rather than a parameter."""
        one_set = all(n == 1 or a in self.site.problem.axes for a, n in enumerate(self.site.shape))
        if one_set and self._can_follow("bias") and not gate_of(other):
            return False
        return unbroadcast(other, self.value.shape)[0].size == self.value.size

    def _suits(self, operand: Polynomial) -> bool:
        """Whether it varies only as the scale does, and by sample. Kernels are slow otherwise."""
        own = self.site.axes_of("scale") | self.site.axes_of("bias")
        return not own or self._axes(operand) <= {0, *own}

    def _can_follow(self, name: str) -> bool:
        return not set(self.site.steps) & set(_ORDER[_ORDER.index(name) :])

    def _step(self, name: str, setting: Any, result: Value, nodes: list[Node]) -> bool:
        site = self.site
        if not self._can_follow(name) or self.taken.intersection(nodes) or result.replacement:
            return False
        if name == "gate" and "gate_before" in site.operands:  # back ends take one gate
            return False
        if name in ("shortcut", "gate") and "mask" in site.operands:  # they would lose their NaNs
            return False
        others = site.gives.keys() - {site.y}
        arrays = [] if name == "activation" else [each.value for each in setting.symbols]
        if others and self.graph.reaches(arrays, others):
            return False
        commutes = name == "activation" and setting == "relu" and result.dtype == self.rounded
        if self.rounded is not None and not commutes:
            if not self._can_follow("rounding"):
                return False
            site.problem, self.rounded = site.problem.but(rounding=self.rounded), None
        if name == "activation":
            site.problem = site.problem.but(activation=setting)
        else:
            site.operands = site.operands | {name: setting}
        self._commit(result, nodes)
        return True

    def _commit(self, result: Value, nodes: list[Node]) -> None:
        site = self.site
        del site.gives[site.y]
        site.y.replacement = None
        site.y = self.value = result
        site.gives[result] = Given("y", self.view)
        for value in site.gives:
            self.graph.replace(value, site)
        self.taken.update(self.passed, nodes)
