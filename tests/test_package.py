"""The public interface is a promise, and imports run one way."""

import ast
import enum
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import normjax

SOURCE = Path(normjax.__file__).parent
MODULES = [
    "normjax",
    *(f"normjax.{m}" for m in ("interop", "linen", "nnx", "optim", "studies", "verify")),
]
PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
    if name != "Activation"  # a type, with no signature or docstring
}
LEVELS = [
    *("_jax _user_code", "_problem", "_backends", "_core", "_ops", "_layers", "_calls _sites"),
    *("_rewrite _monitor", "_tools"),
    *("nnx linen", "optim interop verify", "studies"),
]


def signature(function):
    """Without annotations, and with `...` for defaults whose text varies between versions."""
    parameters = []
    for each in inspect.signature(function).parameters.values():
        plain = each.default is each.empty or isinstance(
            each.default, int | float | str | tuple | None
        )
        parameters.append(
            each.replace(annotation=each.empty, default=each.default if plain else ...)
        )
    return str(inspect.Signature(parameters)).replace("Ellipsis", "...")


def describe(name, value):
    if isinstance(value, enum.EnumMeta):
        yield f"{name}: {', '.join(value.__members__)}"
        return
    if inspect.isclass(value) and issubclass(value, Warning):
        yield f"{name}: {value.__base__.__name__}"
        return
    hidden = inspect.isclass(value) and signature(value) == "(*args, **kwargs)"  # by a metaclass
    yield f"{name}{signature(value.__init__ if hidden else value)}"
    for attribute, member in vars(value).items() if inspect.isclass(value) else ():
        if attribute == "__call__" or not attribute.startswith("_"):
            if inspect.isfunction(member):
                yield f"{name}.{attribute}{signature(member)}"
            elif isinstance(member, property) or type(member).__name__ == "cached_property":
                yield f"{name}.{attribute}"


def interface():
    return sorted(line for name, value in PUBLIC.items() for line in describe(name, value))


def test_names_and_signatures_are_the_pinned_ones():
    assert interface() == Path(__file__).with_name("public_api.txt").read_text().splitlines()


@pytest.mark.parametrize("name", [name for name in MODULES if name != "normjax.optim"])
def test_nothing_else_looks_public(name):
    module = importlib.import_module(name)
    found = {key for key in vars(module) if not key.startswith("_")}
    submodules = {each.rpartition(".")[2] for each in (*MODULES, "normjax.cli")}
    assert found - submodules == set(module.__all__)


def test_flax_and_optax_load_only_on_demand():
    script = (
        "import sys, normjax; assert not {'flax', 'optax', 'matplotlib'} & set(sys.modules); "
        "normjax.nnx.BatchNorm, normjax.interop.load_torch; assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def import_graph():
    paths = {
        re.sub(
            r"\.__init__$", "", ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)
        ): path
        for path in SOURCE.rglob("*.py")
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                full = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {each if each in paths else node.module for each in full}
    return {name: imported & set(paths) for name, imported in graph.items()}


def test_imports_run_one_way():
    graph = import_graph()
    graphlib.TopologicalSorter(graph).prepare()  # raises on a circle
    level = {f"normjax.{part}": i for i, parts in enumerate(LEVELS) for part in parts.split()}
    level |= {"normjax": level["normjax._rewrite"] + 0.5}

    def height(module):
        return level.get(".".join(module.split(".")[:2]), len(LEVELS))

    assert [(a, b) for a in graph for b in graph[a] if height(b) > height(a)] == []
