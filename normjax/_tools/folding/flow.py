"""Reads from a traced program which layer feeds which, and what else uses their values.

Layers announce their calls with `mark`. Whatever this module does not understand counts as a use
of its operands, so an unknown operation can prevent a fold but cannot make a wrong one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from normjax._jax.marks import MARK
from normjax._jax.programs import Equation, Program, bodies, interpret, opened

_IDENTITIES = {"name", "sharding_constraint", "copy"}
_CALLS = {"jit", "closed_call", "remat2", "shard_map"}


def opaque(compute: Callable[[], jax.Array]) -> jax.Array:
    """Traces a layer's own arithmetic, which `Flow` does not look into."""

    def normjax_fold_layer() -> jax.Array:
        y = compute()
        return y + jnp.zeros_like(y)  # `vmap`'s axis moves to the front, with or without a bias

    # The name puts the result's type among the operations, which a fold must leave as they are.
    return checkpoint_name(jax.jit(normjax_fold_layer)(), "normjax_fold_result")


class Stored(NamedTuple):
    """The value of a watched variable, sliced by each of `scans` in turn."""

    variable: int
    scans: tuple[int, ...] = ()


class Marked(NamedTuple):
    """The value that left a mark of `layer`, and how the layer's variables line up with it."""

    layer: str
    axes: tuple[int, ...]  # those of its features
    stacks: tuple[int | None, ...]  # those along which `vmap` has stacked the layer
    scans: tuple[int, ...] | None  # None if the variables are not used as stored, or oddly stacked


# Where a value comes from: one of the above, or the name of the operation that made it.
Source = Stored | Marked | str


class Call(NamedTuple):
    """One place in the program where a layer is called."""

    mark: Marked
    value: Source
    variables: list[Source]
    facts: dict[str, Any]


class Flow:
    """What `program(watched) -> (watched afterwards, results)` does with its layers.

    A call counts as that of the layer that `owners` gives for its first variable, if it gives one.
    """

    def __init__(self, program: Any, watched: list[Any], owners: Mapping[int, str] = {}) -> None:
        self._owners = owners
        self.calls: list[Call] = []
        self.touched: set[int] = set()  # variables that are overwritten, or read outside a mark
        self.consumers: dict[str, str] = {}  # for each layer, a reader of its output but a mark
        self.operations: list[Any] = []  # each with its result types; none from inside a layer
        self._scans = 0
        sources: list[Source] = [Stored(index) for index in range(len(watched))]
        outputs = self._follow(jax.make_jaxpr(program)(watched), sources)
        for before, after in zip(sources, outputs, strict=False):
            self._merge([before, after], "a variable")
        self._use(outputs[len(watched) :], "the model's result or state")

    def _use(self, sources: Sequence[Source], consumer: str) -> str:
        for source in sources:
            if isinstance(source, Stored):
                self.touched.add(source.variable)
            elif isinstance(source, Marked):
                self.consumers.setdefault(source.layer, consumer)
        return consumer

    def _merge(self, sources: Sequence[Source], consumer: str) -> Source:
        """The source of a value that is any one of `sources`."""
        return sources[0] if len(set(sources)) == 1 else self._use(sources, consumer)

    def _follow(self, program: Program, inputs: Sequence[Source]) -> list[Source]:
        return interpret(program, inputs, self._step, lambda *_: "the model's input")

    def _step(self, equation: Equation, operands: list[Source]) -> list[Source]:
        name, params = equation.primitive.name, equation.params
        types = [(_shape(v), getattr(v.aval, "dtype", None)) for v in equation.outvars]
        if name in _IDENTITIES:
            if name == "name":
                self.operations.append((name, types))
            return operands
        if name == "jit" and params["name"] == "normjax_fold_layer":
            return [self._use(operands, "another layer")] * len(equation.outvars)
        if name in _CALLS:
            return self._call(equation, operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "cond":
            self._use(operands[:1], "`cond`")
            branches = [self._follow(branch, operands[1:]) for branch in bodies(equation)]
            return [self._merge(options, "`cond`") for options in zip(*branches, strict=True)]
        for body in bodies(equation):
            self._use(self._follow(body, [f"`{name}`"] * len(opened(body).invars)), f"`{name}`")
        if name == MARK:
            marked = self._record(params, *operands)
            self.operations.append((marked.layer, types))
            return [marked]
        self.operations.append((name, types))
        return [self._use(operands, f"`{name}`")] * len(equation.outvars)

    def _record(self, params: dict[str, Any], value: Source, *variables: Source) -> Marked:
        scans = {source.scans if isinstance(source, Stored) else None for source in variables}
        regular = len(scans) == 1 and None not in params["stacks"]
        first = variables[0].variable if variables and isinstance(variables[0], Stored) else -1
        layer = self._owners.get(first, params["layer"])
        marked = Marked(layer, params["axes"], params["stacks"], scans.pop() if regular else None)
        self.calls.append(Call(marked, value, list(variables), params))
        # A layer's output may serve as another's weights, and weights as a layer's input.
        self._use([source for source in variables if not isinstance(source, Stored)], "a layer")
        self._use([value] if isinstance(value, Stored) else [], "a layer")
        return marked

    def _call(self, equation: Equation, operands: list[Source]) -> list[Source]:
        body, name = opened(bodies(equation)[0]), f"`{equation.primitive.name}`"

        def cross(sources: list[Source], outer: Any, inner: Any) -> list[Source]:
            # Only shard_map changes shapes, and a shard is not the value itself.
            triples = zip(sources, outer, inner, strict=True)
            return [s if _shape(a) == _shape(b) else self._use([s], name) for s, a, b in triples]

        results = self._follow(body, cross(operands, equation.invars, body.invars))
        return cross(results, equation.outvars, body.outvars)

    def _scan(self, equation: Equation, operands: list[Source]) -> list[Source]:
        body = opened(bodies(equation)[0])
        scan = self._scans = self._scans + 1
        # Operands are constants, carry, then what is sliced; results are carry, then what is
        # stacked. The ranks tell them apart in every version of JAX.
        whole, carried = (
            sum(_shape(a) == _shape(b) for a, b in zip(outer, inner, strict=True))
            for outer, inner in ((equation.invars, body.invars), (equation.outvars, body.outvars))
        )
        slices = [
            Stored(source.variable, (*source.scans, scan))
            if isinstance(source, Stored)
            else self._use([source], "`scan`")
            for source in operands[whole:]
        ]
        results = self._follow(body, operands[:whole] + slices)
        carry = zip(operands[whole - carried : whole], results, strict=False)
        stacks = [
            Stored(source.variable, source.scans[:-1])
            if isinstance(source, Stored) and source.scans[-1:] == (scan,)
            else self._use([source], "`scan`")
            for source in results[carried:]
        ]
        return [self._merge(pair, "`scan`") for pair in carry] + stacks

    def _while(self, params: dict[str, Any], operands: list[Source]) -> list[Source]:
        tested, constant = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        carry = operands[constant:]
        self._use(self._follow(params["cond_jaxpr"], operands[:tested] + carry), "`while`")
        results = self._follow(params["body_jaxpr"], operands[tested:])
        return [self._merge(pair, "`while`") for pair in zip(carry, results, strict=True)]


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())
