"""Optional: ``Checkpointer``."""

from .._core.optional import require

require("_checkpointer/", "_torch_files")
