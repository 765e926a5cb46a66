"""Optional: ``dt-ckpt check``."""

from .._core.optional import require

require("_check/", "_checkpointer")
