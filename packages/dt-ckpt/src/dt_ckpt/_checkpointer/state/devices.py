"""Which device a tensor goes to that the restore has to reconstruct.

It goes to the kind of device that it was saved from: to the one that this rank's modules are on, or else the current
one, or the CPU if there is none. A checkpoint of a run that used only the CPU follows the live tensor at the same path.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from ..._torch_files.trees import KeyPath, is_sharded
from ..torch_internals import own_buffers, own_parameters
from .saved import SavedState

CPU = torch.device("cpu")


def choose_device(saved: str | None, live: torch.device | None, moved: Mapping[str, torch.device]) -> torch.device:
    """The device for one tensor. A checkpoint holds only device types: its ranks may have had other GPUs than these.

    Args:
        saved: The type that it was saved from, or None if the checkpoint does not say.
        live: The device of the tensor that is at its path now, if there is one.
        moved: For each accelerator type that the saved modules were on, the device that they are on now.
    """
    if saved is None:
        return live or CPU
    if live is not None and live.type == saved:
        return live
    if saved in moved:
        return moved[saved]
    with contextlib.suppress(RuntimeError):  # this torch has no such device
        if torch.get_device_module(torch.device(saved)).is_available():
            return torch.device(saved)  # with no index, it is this rank's current one
    return CPU


def device_of(module: nn.Module) -> torch.device:
    """The device of a module's first tensor, or the CPU if it has none."""
    tensors = (
        itertools.chain(own_parameters(layer).values(), own_buffers(layer).values()) for layer in module.modules()
    )
    return next((tensor.device for tensor in itertools.chain.from_iterable(tensors) if tensor is not None), CPU)


class Devices:
    """Applies ``choose_device`` to the tensors of one checkpoint."""

    def __init__(self, saved: SavedState, built_at: Callable[[KeyPath], object]) -> None:
        self._records = saved.layout.records
        self._held_twice = {record["alias_of"] for record in self._records.values() if "alias_of" in record}
        on_accelerator = {path: record for path, record in self._records.items() if "device" in record}
        self._are_recorded = bool(on_accelerator)
        self._moved: dict[str, torch.device] = {}
        for record in on_accelerator.values():
            if "origin" in record and isinstance(module := built_at(record["origin"]), nn.Module):
                self._moved.setdefault(record["device"], device_of(module))

    def saved_type(self, path: KeyPath) -> str | None:
        """The device type that a tensor was saved from. None if the run used only the CPU, which says nothing."""
        return self._records.get(path, {}).get("device", "cpu") if self._are_recorded else None

    def _is_a_moment(self, path: KeyPath) -> bool:
        """Its optimizer moves it to its parameter, if it is this rank's at all, unless something else holds it too."""
        is_an_optimizers = path[-3:-2] == ("state",) and "dtypes" in self._records.get(path[:-3], ())
        return is_an_optimizers and path not in self._held_twice

    def place(self, stored: Tensor, path: KeyPath, live: object) -> Tensor:
        """A stored tensor on its device. ``live`` is what stands at its path now."""
        if is_sharded(stored) or not stored.is_cpu or self._is_a_moment(path):
            return stored
        device = choose_device(self.saved_type(path), live.device if isinstance(live, Tensor) else None, self._moved)
        if device == stored.device:
            return stored
        moved = stored.detach().to(device)
        if isinstance(stored, nn.Parameter):
            return nn.Parameter(moved, stored.requires_grad)
        return moved.requires_grad_(stored.requires_grad)
