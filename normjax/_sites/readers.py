"""Finds the products that read a norm's result, and the cheap operations on the way to them.

    y = norm(x)
    h = gelu(y * (1 + scale))       elementwise, and its other operands are small
    return h @ first, h @ second    the products

Autodiff keeps y, h and more for these lines. All of it can be made again from x, at the cost of one
pass, unless something else keeps it anyway.
"""

from normjax._jax import programs
from normjax._sites.elementwise import ARITHMETIC
from normjax._sites.graph import BROADCAST, CAST, PRODUCTS, Graph, Node, Value, reading_nodes
from normjax._sites.sites import Readers, Site

_MOVING = ("transpose", "pvary", "reshard", "sharding_constraint")
_ELEMENTWISE = {*ARITHMETIC, CAST, "max", "min", "clamp", "abs", "select_n", "gt", "ge", "lt", "le"}
_ELEMENTWISE |= {"exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "ne"}
# A derivative of these needs no operand's values.
_LINEAR = ("add", "add_any", "sub", "neg", "reduce_sum", "slice", "concatenate", "pad", BROADCAST)
_MOST_VALUES = 48  # between a norm and its products


def products_reading(site: Site) -> list[Node]:
    found = {node for value in _made_from_y(site) for node in reading_nodes(value)}
    return sorted((node for node in found if node.name in PRODUCTS), key=lambda node: node.index)


def take_readers(graph: Graph, sites: list[Site]) -> None:
    """Lets each site compute its products too, if making y again for them would free it."""
    for site in sites:
        site.readers = _readers(graph, site)
        if site.readers is not None:
            for value in (*site.gives, *site.readers.outputs):
                graph.replace(value, site)


def _readers(graph: Graph, site: Site) -> Readers | None:
    products = products_reading(site)
    if not products or any(node.outputs[0].replacement for node in products):
        return None
    if site.steps[-1:] == ["shortcut"]:  # the shortcut would have to be kept in y's place
        return None
    if site.y.awaits_sum or any(node.outputs[0].awaits_sum for node in products):
        return None  # `jax.linear_transpose` refuses such results

    made = _made_from_y(site)
    nodes = set(products)
    operands: list[Value] = []
    waiting = list(dict.fromkeys(each for node in products for each in node.operands))
    for value in waiting:
        if value is site.y:
            continue
        if value.node and (value in made or value.operation == BROADCAST):
            nodes.add(value.node)
            waiting += [each for each in dict.fromkeys(value.operands) if each not in waiting]
        else:
            operands.append(value)

    for value in made:
        if value is site.y or value.node in nodes:
            for reader in value.readers:
                if reader not in nodes and not _lets_go(reader, value, site):
                    return None
    readers = Readers(sorted(nodes, key=lambda node: node.index), operands)
    return None if graph.reaches(operands, {*site.gives, *readers.outputs}) else readers


def _made_from_y(site: Site) -> list[Value]:
    """y, and what can be made from it in the same pass."""
    made = [site.y]
    for value in made:
        for node in reading_nodes(value):
            is_new = len(node.outputs) == 1 and node.outputs[0] not in made
            if is_new and len(made) < _MOST_VALUES and _is_cheap(node, made):
                made.append(node.outputs[0])
    return made


def _is_cheap(node: Node, made: list[Value]) -> bool:
    result = node.outputs[0]
    if _is_rearranged(result):
        return True
    inside = [each for body in programs.bodies(node.equation) for each in programs.walk(body)]
    names = {each.primitive.name for each in inside} - {"jit", BROADCAST, "pvary"}
    is_activation = result.operation == "custom_jvp_call" and names <= _ELEMENTWISE
    if not (result.operation in _ELEMENTWISE or is_activation) or result.size != made[0].size:
        return False
    return all(each in made or _is_small(each, result) for each in node.operands)


def _is_rearranged(value: Value) -> bool:
    return value.operation in _MOVING or value.is_reshaped or value.is_cast


def _is_small(operand: Value, result: Value) -> bool:
    """Whether keeping it costs little. Dropout's mask is kept in any case."""
    while operand.operation == BROADCAST:
        operand = operand.operands[0]
    return operand.size < result.size or operand.dtype == bool


def _lets_go(reader: object, value: Value, site: Site) -> bool:
    """Whether another reader leaves nothing kept. The program's caller may keep anything."""
    source = value
    while source is not site.y and _is_rearranged(source):
        source = source.operands[0]
    if source is not site.y:  # it would be computed twice, and the other copy would keep y
        return False
    if isinstance(reader, Site):
        return _only_adds(reader, value)
    if not isinstance(reader, Node) or len(reader.outputs) != 1:
        return False
    result = reader.outputs[0]
    if _is_rearranged(result):
        return all(_lets_go(each, result, site) for each in result.readers)
    return reader.name in _LINEAR


def _only_adds(site: Site, value: Value) -> bool:
    """Whether a norm reads the value as a term of a sum, and so keeps the sum at most."""
    names = {name for name in site.operands if name != "moments" and value in site.inputs_of(name)}
    if "residual" in site.operands:
        names -= {"x", "residual"}
    if site.steps[-1:] == ["shortcut"]:
        names -= {"shortcut"}
    return not names
