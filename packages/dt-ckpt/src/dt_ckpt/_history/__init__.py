"""Optional: ``dt-ckpt rollback`` and ``dt-ckpt fork``."""

from .._core.optional import require

require("_history/", "_checkpointer")
