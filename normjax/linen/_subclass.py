"""Makes a Linen module run under a context, such as an interceptor's, however it is entered."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeVar

from flax import linen as nn

Model = TypeVar("Model", bound=nn.Module)
Context = Callable[[], AbstractContextManager[Any]]


def running_under(model: Model, context: Context) -> Model:
    """A module with the attributes, methods and automatic name of `model`, which is untouched."""
    # A model that already runs under some contexts gets one more, not a subclass of a subclass.
    base, contexts = vars(type(model)).get("_made_from", (type(model), ()))
    others = [each for each in contexts if each != context]
    result: Model = _empty(base, (context, *others))
    # A shallow copy keeps the name and scope that a submodule has already been given.
    vars(result).update(vars(model))
    vars(result)["_state"] = dataclasses.replace(model._state, children={}, autoname_cursor={})
    return result


def _empty(base: type, contexts: tuple[Context, ...]) -> Any:
    """An instance with no attributes yet. Pickles name this function."""
    return object.__new__(_subclass(base, contexts))


@functools.cache
def _subclass(base: type, contexts: tuple[Context, ...]) -> type:
    def enter(method: Callable[..., Any]) -> Callable[..., Any]:
        @nn.nowrap
        @functools.wraps(method)
        def entered(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as stack:
                for context in contexts:
                    stack.enter_context(context())
                return method(*args, **kwargs)

        return entered

    # `apply` and `init` take any function as `method`. A submodule is entered by its own methods.
    members: dict[str, Any] = {}
    for name, member in inspect.getmembers_static(base, inspect.isfunction):
        is_module_method = name != "setup" and hasattr(member, "method_handler_wrapped")
        if is_module_method or name in ("apply", "init_with_output"):
            members[name] = enter(member)
    members["__reduce_ex__"] = nn.nowrap(lambda self, _: (_empty, (base, contexts), vars(self)))
    members["_made_from"] = base, contexts  # a pickle could not name a subclass of this one
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base.__name__, (base,), members)
