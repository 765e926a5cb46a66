"""Optional: the ``dt-ckpt`` command."""

from .._core.optional import require

require("_commands/", "_torch_files")
