"""Applies a transformation of functions to a model, so that the result is still a model.

A plain function in a model's place would hide its parameters from the model around it, which would
then never train them. So the result is an instance of a subclass whose call is transformed.
"""

import dataclasses
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax

from normjax._calls.tracing import is_model
from normjax._jax.programs import interface

# It must be hashable and picklable, and is called as `transformation(fn, *args, **kwargs)`.
Transformation = Callable[..., Any]

_NNX, _LINEN, _EQUINOX, _KERAS = (
    ("flax.nnx", "Pytree"),
    ("flax.linen", "Module"),
    ("equinox", "Module"),
    ("keras", "Layer"),
)


def transformed(fn: Any, transformation: Transformation) -> Any:
    """`fn`, a function, a model or a class of models, with each call going through this."""
    kind = fn if inspect.isclass(fn) else type(fn)
    is_method = hasattr(kind, "__func__") or hasattr(fn, "__func__")
    if not is_method and any(_is_a(kind, each) for each in (_NNX, _LINEN, _EQUINOX, _KERAS)):
        base, earlier = vars(kind).get("_transformed_from", (kind, ()))
        subclass = _subclass(base, (*earlier, transformation))
        return subclass if fn is kind else _with_attributes_of(fn, subclass)
    if is_model(fn):
        return jax.tree_util.Partial(transformation, fn)
    return _transformed_function(fn, transformation)


def _transformed_function(fn: Callable[..., Any], transformation: Transformation) -> Any:
    @functools.wraps(fn, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if inspect.ismethod(fn) and _is_bound_linen_module(fn.__self__):
            return _lifted(fn.__func__, transformation)(fn.__self__, *args, **kwargs)
        if args and _is_bound_linen_module(args[0]):
            return _lifted(fn, transformation)(*args, **kwargs)
        return transformation(fn, *args, **kwargs)

    return wrapper


def _is_a(kind: type, framework: tuple[str, str]) -> bool:
    """A framework that the user has not imported has no instances, so it is not imported here."""
    module, name = framework
    return issubclass(kind, getattr(sys.modules.get(module), name, ()))


@functools.cache
def _subclass(base: type, transformations: tuple[Transformation, ...]) -> type:
    name = "call" if _is_a(base, _KERAS) else "__call__"
    method = getattr(base, name)
    for transformation in transformations:
        method = _transformed_function(method, transformation)

    def reduce(self: Any, protocol: int) -> tuple[Any, ...]:
        # Pickle would look the subclass up by its name, and find the base.
        return _unpickled, (base, transformations, dict(vars(self)))

    members: dict[str, Any] = {name: method, "_transformed_from": (base, transformations)}
    # Linen names parameters after the class.
    members |= {each: getattr(base, each) for each in ("__module__", "__qualname__", "__doc__")}
    members["__reduce_ex__"] = reduce
    if _is_a(base, _LINEN):
        # The base's method already opens the module's scope, and records its result.
        nowrap = sys.modules["flax.linen"].nowrap
        members |= {name: nowrap(method), "__reduce_ex__": nowrap(reduce)}
    if _is_a(base, _EQUINOX):
        members["__hash__"] = object.__hash__  # `jax.jit` hashes what it is given
    return type(base)(base.__name__, (base,), members)


def _with_attributes_of(model: Any, subclass: type) -> Any:
    instance: Any = object.__new__(subclass)
    if _is_a(subclass, _LINEN):
        vars(instance).update(vars(model))
        # A submodule keeps the name and scope that it has been given, but makes its own children.
        vars(instance)["_state"] = dataclasses.replace(
            model._state, children={}, autoname_cursor={}
        )
    else:
        # One dict for both, so that `model.eval()` or a new parameter reaches either.
        object.__setattr__(instance, "__dict__", vars(model))
    return instance


def _unpickled(
    base: type, transformations: tuple[Transformation, ...], attributes: dict[str, Any]
) -> Any:
    """Pickles name this function."""
    instance: Any = object.__new__(_subclass(base, transformations))
    vars(instance).update(attributes)
    return instance


def _is_bound_linen_module(value: Any) -> bool:
    return _is_a(type(value), _LINEN) and value.scope is not None


def _lifted(method: Callable[..., Any], transformation: Transformation) -> Callable[..., Any]:
    """A Linen method, transformed with its module's variables and keys as arguments and results."""

    def on_scope(fn: Callable[..., Any]) -> Any:
        def packed(to_scope: Any, from_scope: Any, *groups_and_args: Any, **kwargs: Any) -> Any:
            @functools.wraps(method)
            def pure(variables: Any, rngs: Any, /, *args: Any, **kwargs: Any) -> Any:
                scope = to_scope(variables, rngs)
                result = fn(scope, *args, **kwargs)
                return result, from_scope(scope)

            return transformation(pure, *groups_and_args, **kwargs)

        everything = (True,)
        pack = interface("flax.core.lift:pack")
        return pack(packed, everything, everything, everything, enable_kwargs=True)

    return interface("flax.linen.transforms:decorator_lift_transform")(on_scope, method)
