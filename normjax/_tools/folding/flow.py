"""Reads from a traced program which layer feeds which, and what else uses their values.

Layers announce their calls with `mark`. Whatever this module does not understand counts as a use
of its operands, so an unknown operation can prevent a fold but cannot make a wrong one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from normjax._jax import programs
from normjax._jax.marks import MARK
from normjax._jax.programs import Equation, Program

_IDENTITIES = {"name", "sharding_constraint", "copy"}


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


class LayerCall(NamedTuple):
    """One place in the program where a layer is called."""

    mark: Marked
    value: Source  # of a norm's input, or of a linear layer's output
    variables: list[Source]
    facts: dict[str, Any]  # what the layer told `mark`


class Flow:
    """What `program(watched) -> (watched afterwards, results)` does with its layers.

    A call counts as that of the layer that `owners` gives for its first variable, if it gives one.
    """

    def __init__(
        self, program: Callable[..., object], watched: list[Any], owners: Mapping[int, str] = {}
    ) -> None:
        self._owners = owners
        self.calls: list[LayerCall] = []
        self.touched: set[int] = set()  # variables that are overwritten, or read outside a mark
        self.consumers: dict[str, str] = {}  # for each layer, a reader of its output but a mark
        self.operations: list[object] = []  # each with its result types; none from inside a layer
        self._scans = 0
        sources: list[Source] = [Stored(index) for index in range(len(watched))]
        outputs = self._follow(jax.make_jaxpr(program)(watched), sources)
        for before, after in zip(sources, outputs, strict=False):
            self._merge([before, after], "a variable")
        self._use(outputs[len(watched) :], "the model's result or state")

    def calls_of(self, layer: str) -> list[LayerCall]:
        return [call for call in self.calls if call.mark.layer == layer]

    def _use(self, sources: Sequence[Source], consumer: str) -> str:
        """Records that `consumer` reads these values, and gives the source of its results."""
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
        return programs.interpret(program, inputs, self._equation, lambda *_: "the model's input")

    def _equation(self, equation: Equation, operands: list[Source]) -> list[Source]:
        name, params = programs.name_of(equation), programs.parameters(equation)
        types = [(_shape(each), getattr(each.aval, "dtype", None)) for each in equation.outvars]
        if name in _IDENTITIES:
            if name == "name":
                self.operations.append((name, types))
            return operands
        if name == MARK:
            marked = self._record(params, *operands)
            self.operations.append((marked.layer, types))
            return [marked]
        if name == "jit" and params["name"] == "normjax_fold_layer":
            return [self._use(operands, "another layer")] * len(equation.outvars)
        if name in programs.CALLS or name == "shard_map":
            return self._call(equation, operands)
        if name == "scan":
            return self._scan(equation, operands)
        if name == "while":
            return self._while(params, operands)
        if name == "cond":
            return self._cond(equation, operands)

        # Anything else uses its operands. Layers inside it are met, but nothing folds across it.
        for body in programs.bodies(equation):
            inputs = [f"`{name}`"] * len(programs.opened(body).invars)
            self._use(self._follow(body, inputs), f"`{name}`")
        self.operations.append((name, types))
        return [self._use(operands, f"`{name}`")] * len(equation.outvars)

    def _record(self, params: dict[str, Any], value: Source, *variables: Source) -> Marked:
        layer = params["layer"]
        if variables and isinstance(variables[0], Stored):
            layer = self._owners.get(variables[0].variable, layer)
        all_scans = {source.scans if isinstance(source, Stored) else None for source in variables}
        is_regular = len(all_scans) == 1 and None not in params["stacks"]
        scans = all_scans.pop() if is_regular else None
        marked = Marked(layer, params["axes"], params["stacks"], scans)
        self.calls.append(LayerCall(marked, value, list(variables), params))

        # A layer's output may serve as another's weights, and weights as a layer's input.
        self._use([source for source in variables if not isinstance(source, Stored)], "a layer")
        if isinstance(value, Stored):
            self._use([value], "a layer")
        return marked

    def _call(self, equation: Equation, operands: list[Source]) -> list[Source]:
        body = programs.opened(programs.bodies(equation)[0])
        name = f"`{programs.name_of(equation)}`"

        def cross(
            sources: list[Source], outer: Sequence[Any], inner: Sequence[Any]
        ) -> list[Source]:
            crossed = []
            for source, outside, inside in zip(sources, outer, inner, strict=True):
                # Only shard_map changes shapes, and a shard is not the value itself.
                is_whole = _shape(outside) == _shape(inside)
                crossed.append(source if is_whole else self._use([source], name))
            return crossed

        results = self._follow(body, cross(operands, equation.invars, body.invars))
        return cross(results, equation.outvars, body.outvars)

    def _scan(self, equation: Equation, operands: list[Source]) -> list[Source]:
        body = programs.opened(programs.bodies(equation)[0])
        self._scans += 1
        scan = self._scans
        # Operands are constants, carry, then what is sliced; results are carry, then what is
        # stacked. The shapes tell them apart in every version of JAX.
        unsliced = _count_of_same_shape(equation.invars, body.invars)
        carried = _count_of_same_shape(equation.outvars, body.outvars)

        inputs = operands[:unsliced]
        for source in operands[unsliced:]:
            if isinstance(source, Stored):
                inputs.append(Stored(source.variable, (*source.scans, scan)))
            else:
                inputs.append(self._use([source], "`scan`"))
        results = self._follow(body, inputs)

        carry = zip(operands[unsliced - carried : unsliced], results[:carried], strict=True)
        outputs = [self._merge(pair, "`scan`") for pair in carry]
        for source in results[carried:]:
            if isinstance(source, Stored) and source.scans[-1:] == (scan,):
                outputs.append(Stored(source.variable, source.scans[:-1]))  # whole again
            else:
                outputs.append(self._use([source], "`scan`"))
        return outputs

    def _while(self, params: dict[str, Any], operands: list[Source]) -> list[Source]:
        # Operands are the test's constants, the body's constants, then the carry.
        for_test = operands[: params["cond_nconsts"]]
        for_body = operands[params["cond_nconsts"] :]
        carry = for_body[params["body_nconsts"] :]
        self._use(self._follow(params["cond_jaxpr"], for_test + carry), "`while`")
        results = self._follow(params["body_jaxpr"], for_body)
        return [self._merge(pair, "`while`") for pair in zip(carry, results, strict=True)]

    def _cond(self, equation: Equation, operands: list[Source]) -> list[Source]:
        index, *inputs = operands
        self._use([index], "`cond`")
        branches = [self._follow(branch, inputs) for branch in programs.bodies(equation)]
        return [self._merge(options, "`cond`") for options in zip(*branches, strict=True)]


def _shape(atom: Any) -> tuple[int, ...]:
    return getattr(atom.aval, "shape", ())


def _count_of_same_shape(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(_shape(a) == _shape(b) for a, b in zip(outer, inner, strict=True))
