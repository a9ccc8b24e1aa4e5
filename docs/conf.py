"""The site's settings. `make docs` builds it, and any warning fails the build."""

import functools
import inspect
import re
import sys
import textwrap
from pathlib import Path

from docutils.nodes import Node
from sphinx.application import Sphinx
from sphinx.domains.python import PyClasslike
from sphinx.environment import BuildEnvironment
from sphinx.util import logging
from sphinx.util.inspect import stringify_signature

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT))  # the reference is read from the source, so it needs no kernels

project = html_title = "normjax"
extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "sphinx.ext.napoleon",
    "sphinx.ext.viewcode",
    "sphinx_copybutton",
]

myst_heading_anchors = 4  # so that links to headings work here as they do in the repository
highlight_language = "text"
smartquotes_action = "D"  # dashes only: "relu" in a docstring is code
default_role = "py:obj"  # `layer_norm` in a docstring links to that function

templates_path = ["_templates"]
autodoc_typehints = "none"  # the aliases would be spelled out, and each argument is described
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
napoleon_numpy_docstring = False
napoleon_use_param = False  # keeps "scale, bias: ..." as one entry
napoleon_custom_sections = [("Attributes", "params_style")]  # and does so here too
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_show_copyright = False
html_copy_source = False
copybutton_exclude = ".linenos, .gp, .go"  # prompts and output

FENCED_BLOCK = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.DOTALL | re.MULTILINE)
OPAQUE_DEFAULT = re.compile(r"=<[^<>]*(<[^<>]*>[^<>]*)*>")


class PublicClass(PyClasslike):
    """Keeps a class's private path out of the index, where one that two modules export clashes."""

    def run(self) -> list[Node]:
        self.options.pop("canonical", None)
        return super().run()


def translate_fences(app: Sphinx, *event: object) -> None:
    """Lets a docstring hold Markdown's code blocks, which reStructuredText lacks."""

    def directive(block: re.Match[str]) -> str:
        margin, language, code = block.groups()
        return f"\n{margin}.. code-block:: {language}\n\n{textwrap.indent(code, '   ')}"

    lines = event[-1]
    assert isinstance(lines, list)
    lines[:] = FENCED_BLOCK.sub(directive, "\n".join(lines)).split("\n")


def tidy_signature(
    app: Sphinx, kind: str, name: str, value: object, *event: str | None
) -> tuple[str | None, str | None]:
    """Shows an NNX layer's own arguments, and a default such as `<function zeros>` as `...`."""
    signature, returns = event[-2:]
    if kind == "class" and signature == "(*args, **kwargs)":  # that of NNX's metaclass
        own = inspect.signature(functools.partial(value.__init__, "self"))
        signature = stringify_signature(own, show_annotation=False, show_return_annotation=False)
    return signature and OPAQUE_DEFAULT.sub("=...", signature), returns


def skip_fields(app: Sphinx, kind: str, name: str, member: object, *rest: object) -> bool | None:
    """Lists only a class's methods and properties, since its docstring describes its fields."""
    listed = inspect.isfunction(member) or isinstance(member, property | functools.cached_property)
    return None if listed or kind != "class" else True


def require_every_public_name(app: Sphinx, environment: BuildEnvironment) -> None:
    documented = environment.domains["py"].data["objects"]
    for line in (ROOT / "tests" / "public_api.txt").read_text().splitlines():
        name = re.split(r"[(:]", line)[0]
        if name not in documented:
            logging.getLogger(__name__).warning(f"{name} is public, but no page in docs/api has it")


def setup(app: Sphinx) -> None:
    app.add_directive_to_domain("py", "class", PublicClass, override=True)
    app.connect("autodoc-process-docstring", translate_fences, priority=100)  # before napoleon
    app.connect("autodoc-process-signature", tidy_signature)
    app.connect("autodoc-skip-member", skip_fields)
    app.connect("env-check-consistency", require_every_public_name)
