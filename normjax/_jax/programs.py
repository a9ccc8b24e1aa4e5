"""The one walker of traced programs: it lists, interprets and rebuilds their equations."""

import functools
import itertools
import pkgutil
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax

Program = Any  # a jaxpr, closed or not
Equation = Any
T = TypeVar("T")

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
    for name in ("Jaxpr", "jaxpr_as_fun", "Literal", "Primitive.get_bind_params"):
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


def run(program: Program, inputs: Sequence[Any]) -> list[Any]:
    """Runs a program as it is. Its equations keep their source lines and scopes."""
    closed = program if hasattr(program, "consts") else _core().ClosedJaxpr(program, ())
    return _core().jaxpr_as_fun(closed)(*inputs)


def enter(
    equation: Equation,
    inputs: Sequence[Any],
    run: Callable[[Program, Sequence[Any]], list[Any]],
    retype: Callable[[Any], Any] = lambda aval: aval,
    **changes: Any,
) -> list[Any]:
    """`bind`, with `run(body, inputs)` in place of each body, whose inputs `retype` may widen."""
    # In its public form, a checkpoint's body may close over tracers.
    is_checkpoint = name_of(equation) == "remat2" and not equation.params["differentiated"]
    if is_checkpoint or name_of(equation) in _TRACED_IN_PLACE:
        (body,) = bodies(equation)
        with equation.ctx.manager:
            return list(_in_public_form(equation, lambda *xs: tuple(run(body, xs)))(*inputs))

    def new_body(body: Program) -> Program:
        return traced_like(body, lambda *xs: run(body, xs), retype)

    return bind_with_bodies(equation, inputs, new_body, **changes)


def bind_with_bodies(
    equation: Equation,
    inputs: Sequence[Any],
    new_body: Callable[[Program], Program],
    **changes: Any,
) -> list[Any]:
    """`bind`, with `new_body(body)` in place of each body."""
    if name_of(equation) in _TRACED_IN_PLACE:
        return enter(equation, inputs, lambda body, xs: run(new_body(body), xs))
    for key, value in equation.params.items():
        if _is_program(value):
            changes[key] = new_body(value)
        elif key == "branches":
            changes[key] = tuple(new_body(branch) for branch in value)
    return bind(equation, inputs, **changes)


def traced_like(
    body: Program,
    function: Callable[..., Sequence[Any]],
    retype: Callable[[Any], Any] = lambda aval: aval,
) -> Program:
    """A function of a body's inputs, as a program that can take that body's place."""
    types = [retype(variable.aval) for variable in opened(body).invars]
    traced = jax.make_jaxpr(function)(*types)
    if traced.consts and not getattr(body, "consts", ()):
        # Most primitives refuse a body with constants of its own. A `jit` inside may have them.
        with_constants = traced
        traced = jax.make_jaxpr(jax.jit(lambda *xs: run(with_constants, xs)))(*types)
    return traced if hasattr(body, "consts") else traced.jaxpr


# One's body can be traced only within it, and the other keeps its body in no parameter.
_TRACED_IN_PLACE = ("shard_map", "remat3")


def _in_public_form(equation: Equation, body: Callable[..., Any]) -> Callable[..., Any]:
    own = parameters(equation)
    if name_of(equation) != "shard_map":
        return jax.checkpoint(body, prevent_cse=own.get("prevent_cse", True), policy=own["policy"])
    options = {key: own[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return jax.shard_map(body, axis_names=own["newly_manual_axes"], **options)


def cached_by_program(function: Callable[..., T]) -> Callable[..., T]:
    """Keeps results for as long as the first argument lives. They must not refer to it."""
    caches: weakref.WeakKeyDictionary[Program, dict[Any, T]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def cached(program: Program, *key: Hashable) -> T:
        cache = caches.setdefault(program, {})
        if key not in cache:
            cache[key] = function(program, *key)
        return cache[key]

    return cached
