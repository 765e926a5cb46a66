"""Sphinx's settings, for `nox -s docs`."""

project = "dt"
html_title = "dt"
html_theme = "furo"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["wrap.css"]
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
autodoc_default_options = {"members": True}
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
maximum_signature_line_length = 100
napoleon_use_ivar = True
