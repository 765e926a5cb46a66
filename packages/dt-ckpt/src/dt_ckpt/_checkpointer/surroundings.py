"""What a run's bits depend on beside its state. A checkpoint records it, and a resume says where it differs."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from .._core.version import __version__
from .state.rng import accelerator_in_use

_ANY = "any"


def describe(world_size: int | None) -> dict[str, str]:
    """This process's surroundings, by the names that the message uses. None stands for any world size."""
    device = f"CPU ({torch.backends.cpu.get_cpu_capability()})"
    if accelerator := accelerator_in_use():
        module = getattr(torch, accelerator)
        device = module.get_device_name() if hasattr(module, "get_device_name") else accelerator
    return {
        "torch": "".join(torch.__version__),  # it is of a subclass of str, which would be pickled as one
        "dt-ckpt": __version__,
        "world size": _ANY if world_size is None else str(world_size),
        "threads": str(torch.get_num_threads()),
        "device": device,
    }


def allows_any_world_size(saved: Mapping[str, str]) -> bool:
    """Whether the loop that saved has used ``dt_dist.accumulate``."""
    return saved.get("world size") == _ANY


def compare(saved: Mapping[str, str], world_size: int) -> str | None:
    """One line about what differs, or None."""
    now = describe(world_size)
    changes = [f"{name} {was} -> {now[name]}" for name, was in saved.items() if was not in (now.get(name, was), _ANY)]
    if not changes:
        return None
    return f"the environment has changed ({', '.join(changes)}), so the run may differ from an unbroken one."
