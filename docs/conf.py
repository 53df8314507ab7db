"""Sphinx settings. The build needs no network."""

from importlib import metadata

project = "adae"
author = copyright = "The adae developers"
release = metadata.version("adae")

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates", "jupyter_execute", "**/.ipynb_checkpoints"]
html_theme = "furo"
html_title = f"adae {release}"

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_typehints = "none"
napoleon_google_docstring = False
# Our "Returns" sections are prose, which napoleon would otherwise read as a list of types.
napoleon_custom_sections = ["Returns"]

# `tutorials` in this folder is a link to the notebooks, which are stored without outputs.
nb_execution_mode = "force"
nb_execution_in_temp = True
nb_execution_raise_on_error = True
nb_execution_show_tb = True
nb_execution_timeout = 300
nb_merge_streams = True
# Progress bars.
nb_output_stderr = "remove"
