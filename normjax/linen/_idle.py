"""Notices when a converted Linen model has run and `convert` has changed nothing in it.

A Linen model's layers exist only while it runs, so `convert` itself cannot know.
"""

import contextlib
import contextvars
from collections.abc import Iterator

from flax import linen as nn

from normjax._tools.hand_written import warn_of_nothing_converted
from normjax._tools.view.kinds import kind_of
from normjax.linen._tracing import entries

# The modules that have run so far. It is None again as soon as one was converted.
_UNCONVERTED: contextvars.ContextVar[list[nn.Module] | None] = contextvars.ContextVar(
    "unconverted", default=None
)
_WATCHING = contextvars.ContextVar("watching", default=False)


def note_call(module: nn.Module, is_converted: bool) -> None:
    modules = _UNCONVERTED.get()
    if is_converted:
        _UNCONVERTED.set(None)
    elif modules is not None and module.scope is not None:
        modules.append(module)


@contextlib.contextmanager
def warning_if_idle() -> Iterator[None]:
    """Wraps the methods of a converted model. Pickles name this function."""
    if _WATCHING.get():  # `apply` and the method that it calls both enter
        yield
        return
    watching, unconverted = _WATCHING.set(True), _UNCONVERTED.set([])
    try:
        yield
        modules = _UNCONVERTED.get()
    finally:
        _WATCHING.reset(watching)
        _UNCONVERTED.reset(unconverted)
    if modules and _are_all_of_the_model(modules):
        kinds = [kind_of(module) for module in modules]
        warn_of_nothing_converted(has_ours=any(k and k.role != "weights" for k in kinds))


def _are_all_of_the_model(modules: list[nn.Module]) -> bool:
    """False if some module with variables did not run, or ran from the cache of `nn.jit`."""
    root = min(modules, key=lambda module: len(module.path))
    owners = {(*root.path, *key[1:-1]) for key in entries(root.variables)}
    return owners <= {module.path for module in modules}
