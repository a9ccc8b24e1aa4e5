"""Finds the products that keep a norm's result for their backward pass, and whether any need to."""

import dataclasses

from normjax._sites.graph import BROADCAST, PRODUCTS, Graph, Node, Value, reading_nodes
from normjax._sites.sites import Site

# A derivative of these needs no operand's values.
_LINEAR = ("add", "add_any", "sub", "neg", "reduce_sum", "slice", "concatenate", "pad", BROADCAST)


@dataclasses.dataclass(eq=False, repr=False)
class Readers:
    """The products that read a site's y, as one producer of all their results."""

    site: Site
    nodes: list[Node]  # in order: the products, and the reshapes and casts that lead to them
    weights: list[Value]  # each product's other operand

    @property
    def products(self) -> list[Node]:
        return [node for node in self.nodes if node.name in PRODUCTS]

    @property
    def outputs(self) -> list[Value]:
        return [node.outputs[0] for node in self.products]

    @property
    def inputs(self) -> list[Value]:
        return [self.site.y, *self.weights]

    @property
    def index(self) -> int:
        return self.products[0].index

    @property
    def bytes_kept(self) -> int:
        """What the products keep of y. Its reshapes share its memory, but a cast has its own."""
        forms = [each for node in self.products for each in node.operands]
        dtypes = {each.dtype for each in forms if each not in self.weights}
        return sum(self.site.y.size * dtype.itemsize for dtype in dtypes)


def products_reading(site: Site) -> list[Node]:
    found = {node for form in _forms(site) for node in reading_nodes(form) if node.name in PRODUCTS}
    return sorted(found, key=lambda node: node.index)


def group_readers(graph: Graph, sites: list[Site]) -> dict[Site, Readers]:
    """Each site's products, if they alone keep its y. The groups take their nodes' places."""
    groups = {}
    for site in sites:
        readers = _readers(graph, site)
        if readers is not None:
            for value in readers.outputs:
                graph.replace(value, readers)
            groups[site] = readers
    return groups


def _readers(graph: Graph, site: Site) -> Readers | None:
    forms, products = _forms(site), products_reading(site)
    if site.steps[-1:] == ["shortcut"]:  # the shortcut would have to be kept in y's place
        return None
    if not products or any(_is_kept_otherwise(form) for form in forms):
        return None
    weights = [each for node in products for each in node.operands if each not in forms]
    if len(weights) != len(products):  # y is multiplied by itself
        return None
    outputs = [node.outputs[0] for node in products]
    if any(each.replacement for each in outputs) or graph.reaches(weights, outputs):
        return None

    nodes = set(products)
    for product in products:
        (form,) = (each for each in product.operands if each in forms)
        while form is not site.y and form.node is not None:
            nodes.add(form.node)
            form = form.operands[0]
    return Readers(site, sorted(nodes, key=lambda node: node.index), weights)


def _forms(site: Site) -> list[Value]:
    """y, and its reshapes and casts."""
    forms = [site.y]
    for form in forms:
        forms += [node.outputs[0] for node in reading_nodes(form) if _is_form_of_operand(node)]
    return forms


def _is_kept_otherwise(form: Value) -> bool:
    """Whether a reader that is no product may keep it. The program's caller may."""
    for reader in form.readers:
        if isinstance(reader, Node):
            lets_go = reader.name in (*PRODUCTS, *_LINEAR) or _is_form_of_operand(reader)
        else:
            lets_go = isinstance(reader, Site) and _only_adds(reader, form)
        if not lets_go:
            return True
    return False


def _is_form_of_operand(node: Node) -> bool:
    """Whether its one result holds the elements of its one operand."""
    if len(node.outputs) != 1 or len(node.operands) != 1:
        return False
    result = node.outputs[0]
    moves = result.operation in ("transpose", "pvary", "reshard", "sharding_constraint")
    return moves or result.is_reshaped or result.is_cast


def _only_adds(site: Site, value: Value) -> bool:
    """Whether a norm reads the value as a term of a sum, and so keeps the sum at most."""
    names = {name for name in site.operands if name != "moments" and value in site.inputs_of(name)}
    if "residual" in site.operands:
        names -= {"x", "residual"}
    if site.steps[-1:] == ["shortcut"]:
        names -= {"shortcut"}
    return not names
