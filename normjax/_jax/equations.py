"""What an equation says beyond its arithmetic: where it came from, and what a call stands for."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import jax

from normjax._jax.programs import Equation, Program, bodies, interface, opened, walk

# An equation, after the calls that it lies within, outermost first.
Trail = Sequence[Equation]

_LAYER_LIBRARIES = ("flax", "equinox", "haiku", "keras")
_NEEDED = {
    "jax.extend.core": ("Jaxpr", "Literal", "Primitive.get_bind_params", "JaxprEqn.source_info"),
    "jax.extend.source_info_util": ("user_context", "current_name_stack", "SourceInfo.name_stack"),
    "jax.core": ("Tracer", "ShapedArray.manual_axis_type"),
    "jax.lax": ("convert_element_type_p",),
}


@functools.cache
def require() -> SimpleNamespace:
    """The interfaces that reading and rebuilding a program take. Raises ImportError without one."""
    pairs = ((module, name) for module, names in _NEEDED.items() for name in names)
    return SimpleNamespace(**{name: interface(f"{module}:{name}") for module, name in pairs})


def as_at(trail: Trail) -> AbstractContextManager[None]:
    """What is traced within keeps the equation's source line and scopes, for profiles."""
    names = require().current_name_stack()
    for equation in trail:
        names += equation.source_info.name_stack
    traceback = _until_library(trail)[-1].source_info.traceback
    return require().user_context(traceback, name_stack=names)


def scope(trail: Trail) -> str:
    """The enclosing `jax.named_scope`s, which Linen, Haiku and Equinox name after their layers."""
    return "/".join(each.name for each in _names(trail) if type(each).__name__ == "Scope")


def is_differentiated(trail: Trail) -> bool:
    return not _transforms(trail).isdisjoint(("jvp", "transpose"))


def is_backward(trail: Trail) -> bool:
    """Whether it belongs to a backward pass, which includes what `jax.checkpoint` runs again."""
    return "transpose" in _transforms(trail)


def _transforms(trail: Trail) -> set[str]:
    return {each.name for each in _names(trail) if type(each).__name__ == "Transform"}


def _names(trail: Trail) -> list[Any]:
    return [each for equation in trail for each in equation.source_info.name_stack.stack]


def source_line(trail: Trail) -> str:
    """`file:line` of the innermost code that is not a library's of layers."""
    libraries = _library_folders()
    found = "unknown"
    for equation in _until_library(trail):
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            if not frame.file_name.startswith(libraries):
                found = f"{frame.file_name}:{frame.line_num}"
                break
    return found


def passes_through(trail: Trail, package: str) -> bool:
    """Whether code of this package, such as `flax.linen`, was running when it was traced."""
    folders = tuple(_folders([package]))
    return any(file.startswith(folders) for file in _files(trail))


def is_written_in(trail: Trail, package: str) -> bool:
    """Whether the innermost code that is not JAX's own belongs to this package."""
    of_jax = tuple(_folders(["jax"]))
    file = next((each for each in _files(trail) if not each.startswith(of_jax)), "")
    return file.startswith(tuple(_folders([package])))


def _files(trail: Trail) -> Iterator[str]:
    """That of each frame, innermost first."""
    for equation in reversed(_until_library(trail)):
        for frame in getattr(equation.source_info.traceback, "frames", ()):
            yield frame.file_name


def _until_library(trail: Trail) -> Trail:
    """JAX traces a library's jitted function once, so the lines inside tell of its first caller."""
    for depth, equation in enumerate(trail[:-1]):
        is_jit = equation.primitive.name == "jit"
        if is_jit and _is_defined_in(equation.params["jaxpr"], _library_folders()):
            return trail[: depth + 1]
    return trail


def _library_folders() -> tuple[str, ...]:
    return *_folders(_LAYER_LIBRARIES), *_own_folders(), contextlib.__file__


def is_from_jax_or_normjax(function: Program) -> bool:
    return _is_defined_in(function, _own_folders())


def _own_folders() -> tuple[str, ...]:
    """How the paths of JAX's files begin, and those of normjax's functions and layers."""
    (normjax,) = _folders(["normjax"])
    return *_folders(["jax"]), normjax + "_", normjax + "nnx", normjax + "linen"


def _folders(packages: Sequence[str]) -> list[str]:
    """Where these packages lie. A user's folder may have the same name as one of them."""
    files = [getattr(sys.modules.get(name), "__file__", None) for name in packages]
    return [os.path.dirname(file) + os.sep for file in files if file]


def _is_defined_in(function: Program, folders: tuple[str, ...]) -> bool:
    return _defined_at(function).partition(" at ")[2].startswith(folders)


def _defined_at(function: Any) -> str:
    return getattr(getattr(opened(function), "debug_info", None), "func_src_info", None) or ""


def is_plain_call(equation: Equation) -> bool:
    """Whether it is a `jit` that means no more than its body."""
    if equation.primitive.name != "jit":
        return False
    p = equation.params
    shardings = (*p.get("in_shardings", ()), *p.get("out_shardings", ()))
    layouts = (*p.get("in_layouts", ()), *p.get("out_layouts", ()))
    return (
        all(type(each).__name__ == "UnspecifiedValue" for each in shardings)
        and all(each is None for each in layouts)
        and not p.get("compiler_options_kvs")
    )


def is_relu(equation: Equation) -> bool:
    """Whether it is `jax.nn.relu` itself, and so has that function's derivative at 0."""
    return equation.primitive.name == "custom_jvp_call" and _fingerprint(equation) == _relu()


@functools.cache
def _relu() -> Any:
    return _fingerprint(jax.make_jaxpr(jax.nn.relu)(1.0).eqns[0])


def _fingerprint(call: Equation) -> Any:
    functions = [*bodies(call), call.params.get("jvp_jaxpr_fun")]
    inside = [each.primitive.name for body in bodies(call) for each in walk(body)]
    return [*map(_defined_at, functions)], [name for name in inside if name != "pvary"]
