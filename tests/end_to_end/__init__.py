"""Tests that need several packages.

Beside `state_dict()` with plain values, this is all that the packages assume of each other. Each line has tests here.

- `__dt_resizing__` on a class of dt-log or dt-rand tells dt-ckpt how its objects resume at another world size, and
  `__dt_merged_state__` how a meter or a stream continues from all ranks' states.
- `dt_any_world_size` on a weight's storage tells dt-ckpt that `accumulate` trains it.
- `dt_groups_2` and `dt_syncs` on `torch.distributed` hold the state of a group's syncs, and that all ranks have them.
  A group takes no attributes.
- A thread named `dt-checkpoint` tells dt-dist that a save or an upload is under way.
- `DT_CKPT_CHECK` in the environment tells dt-log that the script runs under the check.
- `.dt-run` in a run's folder tells dt-log the run's rollbacks, and where it has resumed.
- `.<log>.dt-branch` tells dt-ckpt the rollbacks that a log has followed. Mirrors and forks take it along.
- `sys.dt_preempted` tells dt-log that the loop was preempted, since it shares no object and no folder with dt-dist.
"""
