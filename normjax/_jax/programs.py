"""The one walker of traced programs: it lists, interprets and rebuilds their equations."""

import functools
import itertools
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

Program = Any  # a jaxpr, closed or not
Equation = Any

# The primitives that call other programs, as `name_of` names them.
# These run one body once, on their own operands, and give its results.
CALLS = frozenset({"jit", "call", "closed_call", "eval_jaxpr", "remat2", "remat3"})
# These do too, but bring rules of their author's for some transformation.
DERIVATIVE_RULES = frozenset({"custom_jvp_call", "custom_vjp_call"})
BATCHING_RULES = frozenset({"custom_vmap_call"})
LOOPS = frozenset({"scan", "while"})
# In these, a body sees other arrays than the operands, or runs some other number of times.
CONTROL = LOOPS | {"cond", "shard_map"}

# JAX is moving some primitives into classes, which all share one primitive's name.
_NAMES_OF_CLASSES = {"RematTraced": "remat3", "CheckpointName": "name"}


def interface(name: str) -> Any:
    """Looks `module:attribute` up at the time of use, so that only what needs it fails."""
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ImportError(
            f"This tool reads traced programs through {name}, which JAX {jax.__version__} lacks. "
            "Upgrade normjax, or use an older JAX. The norms and layers do not need this tool."
        ) from error


@functools.cache
def _core() -> Any:
    for name in ("Jaxpr", "Literal", "Primitive.get_bind_params"):
        interface(f"jax.extend.core:{name}")
    return interface("jax.extend.core")


def opened(program: Program) -> Any:
    return getattr(program, "jaxpr", program)


def is_literal(atom: Any) -> bool:
    return isinstance(atom, _core().Literal)


def _is_program(value: Any) -> bool:
    return isinstance(opened(value), _core().Jaxpr)


def name_of(equation: Equation) -> str:
    """The name of an equation's primitive."""
    class_name = type(equation.params.get("_prim")).__name__
    return _NAMES_OF_CLASSES.get(class_name, equation.primitive.name)


def parameters(equation: Equation) -> dict[str, Any]:
    """An equation's parameters, wherever this version of JAX keeps them."""
    if name_of(equation) == equation.primitive.name:
        return equation.params
    return equation.params["_prim"].params


def bodies(equation: Equation) -> list[Program]:
    """The programs that an equation calls."""
    own = parameters(equation)
    candidates = [*own.values(), *own.get("branches", ())]
    return [each for each in candidates if _is_program(each)]


def walk(program: Program, descend: Callable[[Equation], bool] = bool) -> Iterator[Equation]:
    """Every equation, each followed by those of its bodies if `descend` says so."""
    for equation in opened(program).eqns:
        yield equation
        for body in bodies(equation) if descend(equation) else ():
            yield from walk(body, descend)


def interpret(
    program: Program,
    inputs: Sequence[Any],
    step: Callable[[Equation, list[Any]], Sequence[Any]],
    constant: Callable[[Any, Any], Any] = lambda atom, value: value,
) -> list[Any]:
    """Runs on values of any kind, which `step(equation, operands)` and `constant` give."""
    jaxpr = opened(program)
    consts = itertools.zip_longest(jaxpr.constvars, getattr(program, "consts", ()))
    values = {variable: constant(variable, value) for variable, value in consts}
    values.update(zip(jaxpr.invars, inputs, strict=True))

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [constant(atom, atom.val) if is_literal(atom) else values[atom] for atom in atoms]

    for equation in jaxpr.eqns:
        values.update(zip(equation.outvars, step(equation, read(equation.invars)), strict=True))
    return read(jaxpr.outvars)


def bind(equation: Equation, inputs: Sequence[Any], **changes: Any) -> list[Any]:
    """Runs one equation, with `changes` to its parameters."""
    primitive = equation.primitive
    with equation.ctx.manager:
        outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params | changes))
    return list(outputs) if primitive.multiple_results else [outputs]


def enter(
    equation: Equation,
    inputs: Sequence[Any],
    run: Callable[[Program, Sequence[Any]], list[Any]],
    retype: Callable[[Any], Any] = lambda aval: aval,
    **changes: Any,
) -> list[Any]:
    """`bind`, with `run(body, inputs)` in place of each body, whose inputs `retype` may widen."""
    name, p = equation.primitive.name, equation.params
    # These two take no body with constants of its own, so their public forms must trace it.
    if name == "remat2" and not p["differentiated"]:
        remat = functools.partial(jax.checkpoint, prevent_cse=p["prevent_cse"], policy=p["policy"])
        return remat(lambda *xs: run(p["jaxpr"], xs))(*inputs)
    if name == "shard_map":
        same = {key: p[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
        mapped = jax.shard_map(axis_names=p["newly_manual_axes"], **same)
        return list(mapped(lambda *xs: tuple(run(p["jaxpr"], xs)))(*inputs))

    def trace(body: Program) -> Program:
        types = [retype(variable.aval) for variable in opened(body).invars]
        traced = jax.make_jaxpr(lambda *xs: run(body, xs))(*types)
        return traced if hasattr(body, "consts") else traced.jaxpr

    changes |= {key: trace(value) for key, value in p.items() if _is_program(value)}
    if "branches" in p:
        changes["branches"] = tuple(map(trace, p["branches"]))
    return bind(equation, inputs, **changes)
