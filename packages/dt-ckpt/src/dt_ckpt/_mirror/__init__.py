"""Optional: ``mirror=``, and loading from a mirror or a URL."""

from .._core.optional import require

require("_mirror/", "_torch_files")
