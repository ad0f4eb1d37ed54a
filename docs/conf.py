"""Sphinx's settings, for `make docs`.

The site's source folder is the repository's root. Pages are plain Markdown with relative links, so the same files work
on a code host.
"""

import es

project = "Seedwise"
release = es.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["*.md", "docs/**", "examples/README.md", "experiments/study/tables.md"]
exclude_patterns = [".*", "build", "runs"]
myst_heading_anchors = 3

default_role = "code"  # Docstrings put code in single backticks.
autoclass_content = "both"
autodoc_default_options = {"undoc-members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Seedwise {release}"
html_copy_source = False
html_show_copyright = False

# The sidebar. The build fails if a page is missing from it.
SIDEBAR = {
    "Start": ["docs/tutorial", "examples/README", "docs/fit", "docs/learning", "docs/data"],
    "Library": ["docs/library", "docs/compiling", "docs/unrolls", "docs/activity", "docs/extending"],
    "Black-box search": ["docs/optimizers", "docs/tuning", "docs/programs", "docs/fronts", "docs/evaluator"],
    "Control and language": [
        "docs/control",
        "docs/simulators",
        "docs/language",
        "docs/prompts",
        "docs/dialogues",
        "docs/adapters",
        "docs/models",
    ],
    "Command line": ["docs/commands", "docs/tasks", "docs/methods", "docs/sweeps"],
    "Several workers": ["docs/mpi", "docs/scaling", "docs/recovery", "docs/swarm"],
    "Backprop": ["docs/baseline", "docs/ppo", "docs/learned"],
    "Results": ["docs/results", "docs/results/*", "docs/study", "experiments/study/tables"],
    "API reference": ["docs/api", "docs/api/*"],
    "Project": ["docs/formats", "docs/architecture", "CONTRIBUTING", "CHANGELOG"],
}


def add_sidebar(app, page, source):
    """Appends Sphinx's tables of contents to the README as it is read, since a code host would show them as code."""
    if page == root_doc:
        for caption, pages in SIDEBAR.items():
            lines = ["", "```{toctree}", ":hidden:", ":glob:", f":caption: {caption}", "", *pages, "```", ""]
            source[0] += "\n".join(lines)


def setup(app):
    app.connect("source-read", add_sidebar)
