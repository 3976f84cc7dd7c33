"""The site that `make docs` builds. The README is its front page, and its tables the menu."""

import re
from pathlib import Path

from psfit import __version__

project, release = "psfit", __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme, html_show_copyright = "furo", False
myst_heading_anchors = 3
default_role = "py:obj"
autodoc_member_order = "bysource"
autodoc_mock_imports = ["torch", "torch_pruning"]
autodoc_typehints = "none"
napoleon_google_docstring = napoleon_use_param = False
napoleon_custom_sections = [("Attributes", "params_style")]


def front_page(app, name, source):
    if name == "index":
        readme = (Path(app.srcdir).parent / "README.md").read_text(encoding="utf-8")
        text = re.sub(r"\]\((?!#|https?:)", "](../", readme).replace("](../docs/", "](")
        for caption, table in re.findall(r"^### (.+)\n\n((?:\|.*\n)+)", readme, re.MULTILINE):
            menu = re.findall(r"^\| \[(.+?)\]\(docs/(.+?)\.md\)", table, re.MULTILINE)
            entries = "\n".join(f"{title} <{page}>" for title, page in menu)
            text += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"
        source[0] = text


def is_scikit_learns(app, kind, name, member, skip, options):
    """Its docstrings link into its own site."""
    return (getattr(member, "__module__", None) or "").startswith("sklearn") or None


def without_type(app, kind, name, member, options, lines):
    """Napoleon takes the words before an attribute's first colon for its type."""
    if kind in ("attribute", "property") and lines and ":" in lines[0]:
        lines[0] = f": {lines[0]}"


def setup(app):
    app.connect("autodoc-process-docstring", without_type, priority=0)
    app.connect("autodoc-skip-member", is_scikit_learns)
    app.connect("source-read", front_page)
