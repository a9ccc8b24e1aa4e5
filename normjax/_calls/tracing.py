"""Traces one call of a function. As with `jax.grad`, nothing is kept from one call to the next."""

import collections
import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from normjax._calls.hidden_state import hidden_states, is_keras_layer
from normjax._calls.nnx_objects import Crossing, Flattened, is_nnx_object
from normjax._calls.trees import Template
from normjax._jax.programs import Program


def trace(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    only_looking: bool = False,
) -> "Traced":
    """Traces `fn(*args, **kwargs)`. Pass `only_looking` if `finish` will not be called."""
    return Traced(fn, tuple(args), dict(kwargs), only_looking)


class Traced:
    """A call as a program of arrays alone.

    Attributes:
        program: What the call computes, with the new values of any state among its outputs.
        inputs: The arrays to run it on.
    """

    program: Program
    inputs: list[Any]

    def __init__(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        only_looking: bool,
    ) -> None:
        self._function, self._bound = _unbind(fn)
        self._given = (args, kwargs)
        self._arguments = Template((self._bound, args, kwargs), _is_argument)
        taken = self._arguments.taken
        self._hidden = hidden_states(taken, only_looking)
        objects = [each for each in taken if is_nnx_object(each)]
        self._crossing = Crossing(objects) if objects else None
        with self._crossing or contextlib.nullcontext(Flattened(None, None)) as split:
            self._graphdef = split.graphdef
            arrays = [each for each in taken if is_array(each)]
            self._inputs = Template((arrays, split.state), is_array)
            self.inputs = self._inputs.taken
            self.program = jax.make_jaxpr(self._call)(*self.inputs)

    def finish(self, outputs: Sequence[Any]) -> Any:
        """Updates whatever the function updated, and returns its result."""
        arrays, state = self._outputs.fill(outputs).value
        objects = []
        if self._crossing:
            objects = self._crossing.update(Flattened(self._new_graphdef, state))
        next_array, next_object = iter(arrays), iter(objects)
        leaves = [next(next_array if each else next_object) for each in self._results_are_arrays]
        result, contents, hidden_values = self._results.fill(leaves).value
        for edit, each in zip(self._edits, contents, strict=True):
            edit.apply(each)
        for hidden, values in zip(self._hidden, hidden_values, strict=True):
            hidden.write(values)
        return result

    @functools.cached_property
    def paths(self) -> list[list[KeyPath]]:
        """Where each input lies among the arguments, from a position or a keyword on."""
        return self._paths_in(self._given)

    @functools.cached_property
    def paths_in_fn(self) -> list[list[KeyPath]]:
        """Where each input lies in the model, if the function is a model or a method of one."""
        return self._paths_in(self._bound)

    def _paths_in(self, parts: Sequence[Any]) -> list[list[KeyPath]]:
        found = collections.defaultdict(list)
        for part in parts:
            for path, leaf in jax.tree.leaves_with_path(part):
                found[id(leaf)].append(path)
        return [found[id(each)] for each in self.inputs]

    def _call(self, *tracers: Any) -> list[Any]:
        inputs = self._inputs.fill(tracers)
        arrays, state = inputs.value
        objects = self._crossing.copies(Flattened(self._graphdef, state)) if self._crossing else []
        arguments = self._arguments.fill(_merged(self._arguments.taken, arrays, objects))
        bound, args, kwargs = arguments.value

        with contextlib.ExitStack() as stack:
            for hidden in self._hidden:
                stack.enter_context(hidden.set_aside())
            result = self._function(bound, *args, **kwargs)
            hidden_values = [hidden.read() for hidden in self._hidden]
        self._edits, contents = arguments.edits()

        # Without objects among the arguments, an NNX object among the results is just a pytree.
        takes = _is_result if self._crossing else _is_tracer
        self._results = Template((result, contents, hidden_values), takes, arguments.originals)
        results = self._results.release()
        self._results_are_arrays = [_is_tracer(each) for each in results]
        changes = Flattened(None, None)
        if self._crossing:
            changes = self._crossing.changes(list(filter(is_nnx_object, results)))
        self._new_graphdef = changes.graphdef
        arrays = list(filter(_is_tracer, results))
        self._outputs = Template((arrays, changes.state), _is_tracer, inputs.originals)
        return self._outputs.release()


def is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind not in "OSUMm"  # objects, text and dates
    return isinstance(value, jax.Array | jax.Ref | jax.ShapeDtypeStruct | jax.core.Tracer)


def is_model(value: object) -> bool:
    """Whether it holds arrays, as a model does and a plain function does not."""
    return bool(Template(value, _is_argument).taken)


def _unbind(fn: Callable[..., Any]) -> tuple[Callable[..., Any], list[Any]]:
    """What `fn` holds that has to enter the trace, and `fn` as a function of that list too."""
    if type(fn) is functools.partial:
        function, bound = _unbind(fn.func)
        given: dict[Any, Any] = dict(enumerate(fn.args)) | fn.keywords
        # It holds arguments by position, and keywords by name.
        entering = [key for key, value in given.items() if Template(value, _must_enter).taken]

        def call_partial(held: list[Any], /, *args: Any, **kwargs: Any) -> Any:
            values = given | dict(zip(entering, held[len(bound) :], strict=True))
            positional = [values.pop(position) for position in range(len(fn.args))]
            return function(held[: len(bound)], *positional, *args, **(values | kwargs))

        return call_partial, [*bound, *(given[key] for key in entering)]
    if inspect.ismethod(fn) and is_model(fn.__self__):
        return (lambda held, /, *a, **k: fn.__func__(held[0], *a, **k)), [fn.__self__]
    if is_model(fn):
        return (lambda held, /, *a, **k: held[0](*a, **k)), [fn]
    return (lambda held, /, *a, **k: fn(*a, **k)), []


def _merged(taken: Sequence[Any], arrays: Sequence[Any], objects: Sequence[Any]) -> list[Any]:
    """`taken`, with these in the places of its arrays and of its NNX objects."""
    next_array, next_object = iter(arrays), iter(objects)
    merged = []
    for each in taken:
        if is_nnx_object(each):
            merged.append(next(next_object))
        else:
            merged.append(next(next_array) if is_array(each) else each)
    return merged


def _must_enter(value: object) -> bool:
    """Whether a traced function could not simply close over it."""
    return is_nnx_object(value) or is_keras_layer(value) or isinstance(value, jax.ShapeDtypeStruct)


def _is_argument(value: object) -> bool:
    return is_array(value) or _must_enter(value)


def _is_tracer(value: object) -> bool:
    return isinstance(value, jax.core.Tracer)


def _is_result(value: object) -> bool:
    return _is_tracer(value) or is_nnx_object(value)
