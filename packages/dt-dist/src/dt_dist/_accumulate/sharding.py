"""A replica that is a group of ranks. Under FSDP2 their data differs, and under tensor parallelism it does not."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core.sync.sync import Sync
from .torch_internals import fsdp_groups, gathered_parameters, local_shard


def is_sharded(tensor: Tensor) -> bool:
    """Whether it is a DTensor. That class is slow to import."""
    return type(tensor) is not nn.Parameter and hasattr(tensor, "device_mesh")


def local(tensor: Any) -> Tensor:
    """This rank's part."""
    return local_shard(tensor) if is_sharded(tensor) else tensor


def local_gradient(parameter: Any) -> Tensor | None:
    """This rank's part of a sharded parameter's gradient, cut as the parameter is."""
    if (gradient := parameter.grad) is None:
        return None
    if gradient.placements != parameter.placements:  # such as a partial sum, under sequence parallelism
        gradient = gradient.redistribute(placements=parameter.placements)
    return local_shard(gradient)


def check_that_the_group_joins_replicas(parameters: list[Any], sync: Sync) -> None:
    """Its other members must hold the same shards as this rank, so none can be in a parameter's mesh."""
    for mesh in {parameter.device_mesh for parameter in parameters}:
        if len(set(mesh.mesh.flatten().tolist()).intersection(sync.ranks)) > 1:
            raise ValueError(
                "accumulate: the model is sharded over ranks of the group that it is to sum over. Make a mesh with the "
                'dimensions ("replicate", "shard"), shard the model over mesh["shard"] alone, and pass '
                'group=mesh["replicate"].get_group().'
            )


class Fsdp:
    """The FSDP2 modules among some layers, if there are any.

    Attributes:
        sync: The ranks of the replica over which FSDP2 averages each backward pass. Without it, only this rank.
    """

    def __init__(self, layers: list[nn.Module]) -> None:
        kinds = {kind for kind in set(map(type, layers)) if hasattr(kind, "set_requires_gradient_sync")}
        self._modules: list[Any] = [layer for layer in layers if type(layer) in kinds] if kinds else []
        for module in self._modules:
            module.reshard()  # a forward pass with no backward pass leaves the gathered parameters in place
        self._groups = [group for module in self._modules for group in fsdp_groups(module)]
        self.sync = Sync("accumulate", alone=True)
        if meshes := {group.mesh for group in self._groups}:
            if len(meshes) > 1 or (mesh := meshes.pop()).ndim > 1:
                raise ValueError(
                    'accumulate sums over the replicas itself. Pass each fully_shard the same mesh["shard"], of one '
                    'dimension, and pass accumulate group=mesh["replicate"].get_group().'
                )
            self.sync = Sync("accumulate", mesh.get_group())

    def check_that_it_averages(self, parameters: Iterator[tuple[str, Tensor]]) -> None:
        """A replica's ranks have different data, so a gradient that FSDP2 does not average would stay their own."""
        if not self.sync.is_alone:
            sharded = {id(parameter) for group in self._groups for parameter in group.parameters}
            for name, parameter in parameters:
                if parameter.requires_grad and id(parameter) not in sharded:
                    raise ValueError(
                        f"accumulate: {name} is trained but not sharded. Call fully_shard on its module too."
                    )

    @contextlib.contextmanager
    def weighing(self, factor: float) -> Iterator[None]:
        """Multiply the block's gradients before FSDP2 averages them with those of ranks that have other weights."""

        def weigh(gradient: Tensor) -> Tensor:
            return gradient * factor if factor else torch.zeros_like(gradient)

        with contextlib.ExitStack() as hooks:
            # Modules that were passed to fully_shard in one list have the same parameters.
            for parameter in {each for module in self._modules for each in gathered_parameters(module)}:
                hooks.callback(parameter.register_hook(weigh).remove)
            yield
