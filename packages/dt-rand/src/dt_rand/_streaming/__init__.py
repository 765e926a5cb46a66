"""Optional: ``Stream``, which gives ``step_loader`` data that can only be read in order.

A *shard* is whatever the user's ``read`` takes. The shards are permuted for each epoch, and that endless sequence is
dealt to the *lanes* in turn. A lane reads its shards one after another, and gives an equal part of each step. What it
gives depends on nothing outside it, so any rank or worker can read it. A *bookmark* says where a lane is.
"""

from .._core.optional import require

require("_streaming/", "_loaders")
