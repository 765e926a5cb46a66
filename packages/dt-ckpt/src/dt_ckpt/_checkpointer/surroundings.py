"""What a run's bits depend on beside its state. A checkpoint records it, and a resume says where it differs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._core.version import __version__

_ANY = "any"


def describe(world_size: int | None, replica_size: int, devices: Sequence[torch.device]) -> dict[str, str]:
    """This process's surroundings, by the names that the message uses. None stands for any world size."""
    device = f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    if devices:  # which hold the state. That CUDA has started says nothing, since any optimizer's step starts it.
        module: Any = getattr(torch, devices[0].type, None)
        device = module.get_device_name(devices[0]) if hasattr(module, "get_device_name") else devices[0].type
    return {
        "torch": "".join(torch.__version__),  # it is of a subclass of str, which would be pickled as one
        "dt-ckpt": __version__,
        "world size": _ANY if world_size is None else str(world_size),
        "ranks in a replica": str(replica_size) if world_size is None else _ANY,  # or the world size says it
        "threads": str(torch.get_num_threads()),
        "device": device,
    }


def allows_any_world_size(saved: Mapping[str, str]) -> bool:
    """Whether the loop that saved has used ``dt_dist.accumulate``."""
    return saved.get("world size") == _ANY


def compare(
    saved: Mapping[str, str], world_size: int, replica_size: int, devices: Sequence[torch.device]
) -> str | None:
    """One line about what differs, or None."""
    now = describe(None if allows_any_world_size(saved) else world_size, replica_size, devices)
    changes = [f"{name} {was} -> {now[name]}" for name, was in saved.items() if was not in (now.get(name, was), _ANY)]
    if not changes:
        return None
    return f"the environment has changed ({', '.join(changes)}), so the run may differ from an unbroken one."
