"""One rank's copy of the model, or its shard of one, during a step of ``accumulate``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._core.collectives.agreement import Fact, check_usable, summary
from .._core.sync.sync import Sync
from .._core.tensor_checksum import checksum
from . import sharding
from .torch_internals import concatenate, multiply_each, own_parameters, sharded_like
from .tree_sum import buckets, gradient_dtype, sum_dtype

_TURNS = 8  # the steps over which all weights are compared once


class Replica:
    """The models of one step. Those that synchronise the replicas themselves, such as DDP, are refused.

    Attributes:
        layers: All their modules, by name.
        shards: This rank's part of each of the ``parameters``, which without sharding is all of it.
    """

    def __init__(self, models: list[nn.Module], sync: Sync) -> None:
        self._models = models[0] if len(models) == 1 else nn.ModuleList(models)
        self.layers = dict(self._models.named_modules())
        layers = list(self.layers.values())
        for kind in set(map(type, layers)):
            is_fsdp1 = kind.__name__ == "FullyShardedDataParallel"
            if is_fsdp1 or issubclass(kind, nn.parallel.DistributedDataParallel | nn.SyncBatchNorm):
                raise TypeError(
                    f"accumulate averages the gradients itself, so the model cannot hold a {kind.__name__}. Use a "
                    "plain module, or one that fully_shard has sharded over a part of the ranks."
                )
        self.fsdp = sharding.Fsdp(layers)
        by_id = {id(each): each for layer in layers for each in own_parameters(layer).values() if each is not None}
        self.parameters: list[Tensor] = list(by_id.values())
        self._sharded = [number for number, each in enumerate(self.parameters) if sharding.is_sharded(each)]
        self.is_sharded = bool(self._sharded)
        self.shards = list(map(sharding.local, self.parameters)) if self.is_sharded else self.parameters
        sharding.check_that_the_group_joins_replicas([self.parameters[number] for number in self._sharded], sync)
        self.fsdp.check_that_it_averages(self._models.named_parameters())
        check_usable("accumulate", range(len(self.shards)), self.shards, written=False)
        self.buckets = list(buckets(self.shards))
        kinds = [self.shards[bucket[0]] for bucket in self.buckets]
        self.accelerators = {each.device.type: each.device for each in reversed(kinds) if not each.is_cpu}  # by type
        self._needs_conversion = any(each.is_complex() or sum_dtype(each) != gradient_dtype(each) for each in kinds)

    def checksum(self, others: list[Tensor], step: int | None) -> int:
        """One over ``others``, and over the weights and any gradients whose turn it is at this step, or else all."""
        turns = 1 if step is None else max(1, min(_TURNS, len(self.buckets)))
        due = [number for bucket in self.buckets[(step or 0) % turns :: turns] for number in bucket]
        gradients = [
            sharding.local(gradient) for number in due if (gradient := self.parameters[number].grad) is not None
        ]
        return checksum(_joined([*(self.shards[number] for number in due), *others, *gradients]))

    def facts(self) -> list[Fact]:
        """A checksum for each tensor, to name one that differs between ranks."""
        tensors = {}
        for name, tensor in [*self._models.named_parameters(), *self._models.named_buffers()]:
            tensors[repr(name)] = tensor
            if tensor.grad is not None:
                tensors[f"the gradient of {name!r}"] = tensor.grad
        dense = {name: sharding.local(each) for name, each in tensors.items() if each.layout == torch.strided}
        return [Fact(name, f"{summary(each)} with checksum {checksum([each]):08x}") for name, each in dense.items()]

    def mark_the_weights(self) -> None:
        """Tell a ``Checkpointer`` that holds them that the run is the same at any world size.

        The mark is on their memory, which a state dict shares and which neither a copy nor a pickle takes along.
        """
        for parameter in self.parameters:
            vars(sharding.local(parameter).untyped_storage())["dt_any_world_size"] = True

    def weighing(self, factor: float | None) -> contextlib.AbstractContextManager[None]:
        """The block in which a microbatch runs. Where FSDP2 mixes its gradients with others, they are weighed in it."""
        is_needed = factor is not None and not self.fsdp.sync.is_alone
        return self.fsdp.weighing(factor or 0.0) if is_needed else contextlib.nullcontext()

    def take_gradients(self, factor: float | None = None) -> list[Tensor | None]:
        """Return this rank's part of the gradients, weighed unless ``weighing`` has done it, and set them to None."""
        gradients = [parameter.grad for parameter in self.parameters]
        for number in self._sharded:
            gradients[number] = sharding.local_gradient(self.parameters[number])
        present = [gradient for gradient in gradients if gradient is not None]
        if any(gradient.is_sparse for gradient in present):
            raise TypeError("accumulate: a parameter has a sparse gradient. Remove sparse=True.")
        for parameter in self.parameters if present else ():
            parameter.grad = None
        # They are about to be added to in place, and autograd can give two parameters the same memory.
        share_memory = len({gradient.untyped_storage().data_ptr() for gradient in present}) < len(present)
        if share_memory or self._needs_conversion or any(gradient.requires_grad for gradient in present):
            pairs = zip(self.shards, gradients, strict=True)
            gradients = [None if grad is None else grad.detach().to(sum_dtype(each), copy=True) for each, grad in pairs]
        if factor is None or not present or not self.fsdp.sync.is_alone:
            return gradients
        if factor == 0:  # they may be NaN
            return [None] * len(gradients)
        multiply_each([gradient for gradient in gradients if gradient is not None], factor)
        return gradients

    def put_gradients(self, gradients: list[Tensor | None]) -> None:
        """The inverse of ``take_gradients``."""
        for parameter, shard, gradient in zip(self.parameters, self.shards, gradients, strict=True):
            if gradient is not None:
                gradient = gradient.to(gradient_dtype(shard))
            parameter.grad = gradient if gradient is None or shard is parameter else sharded_like(parameter, gradient)


def _joined(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Each bucket as one vector, since a few large tensors are quicker to read than many small ones."""
    for bucket in buckets(tensors):
        with torch.no_grad():
            vector = concatenate([tensors[number] for number in bucket])
        yield vector
