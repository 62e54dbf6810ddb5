"""The manual as a site: sphinx-build -W docs site."""

from pygments.lexers.special import TextLexer
from sphinx.highlighting import lexers

import exprmix

project = "exprmix"
release = exprmix.__version__

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False

myst_heading_anchors = 3
# Straight quotes keep obs["state"] fit to copy.
smartquotes_action = "D"
lexers["csv"] = TextLexer()

default_role = "literal"
autodoc_typehints = "none"
napoleon_google_docstring = False
napoleon_use_ivar = True
napoleon_use_rtype = False
napoleon_custom_sections = ["Writes"]
