"""Optional: checkpoints of DTensors, as under FSDP2."""

from .._core.optional import require

require("_sharded/", "_torch_files")
