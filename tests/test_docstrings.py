"""Each public docstring opens with a sentence, names its arguments, and has a working example."""

import doctest
import enum
import inspect
import re
import textwrap

import pytest
from flax import nnx

from tests.test_package import PUBLIC

FENCED_EXAMPLE = re.compile(r"^( *)```python\n(.*?)^\1```", re.DOTALL | re.MULTILINE)
ARGUMENT_SECTION = re.compile(r"^(?:Args|Attributes):\n((?: +.*\n|\n)+)", re.MULTILINE)
ENTRY = re.compile(r"^ {4}([\w*, ]+):", re.MULTILINE)
LINEN_PLUMBING = {"parent", "name"}  # every Linen module has these


def docstring(name):
    return inspect.cleandoc(PUBLIC[name].__doc__ or "") + "\n"


def arguments(value):
    if isinstance(value, enum.EnumMeta):
        return set(value.__members__)
    if inspect.isclass(value) and issubclass(value, Warning):
        return set()
    function = value.__init__ if inspect.isclass(value) and issubclass(value, nnx.Module) else value
    names = set(inspect.signature(function).parameters) - {"self"}
    return names - LINEN_PLUMBING if names >= LINEN_PLUMBING else names


@pytest.mark.parametrize("name", PUBLIC)
def test_it_opens_with_a_sentence(name):
    first, _, rest = docstring(name).partition("\n")
    assert re.fullmatch(r"[A-Z].*\.", first)
    assert rest.startswith("\n")


@pytest.mark.parametrize("name", PUBLIC)
def test_it_names_its_arguments(name):
    entries = ENTRY.findall("".join(ARGUMENT_SECTION.findall(docstring(name))))
    named = set(re.findall(r"\w+", " ".join(entries)))
    base = getattr(PUBLIC[name], "__base__", None)
    if base in PUBLIC.values() and f"`{base.__name__}`'s arguments" in docstring(name):
        named |= arguments(base)
    assert arguments(PUBLIC[name]) - named == set()


@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = FENCED_EXAMPLE.findall(docstring(name))
    for _, block in blocks:
        exec(textwrap.dedent(block), {"__name__": __name__})
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    for test in doctest.DocTestFinder().find(PUBLIC[name], name, globs={}):
        runner.run(test)
    assert runner.tries > 0 or blocks
    assert runner.failures == 0
