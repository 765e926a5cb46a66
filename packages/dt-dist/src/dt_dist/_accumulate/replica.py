"""One rank's copy of the model during a step of ``accumulate``: its parameters, gradients and buffers."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from .._core.collectives.agreement import Fact, check_usable, summary
from .._core.tensor_checksum import checksum
from .buffers import Buffers
from .torch_internals import concatenate, own_parameters
from .tree_sum import buckets, gradient_dtype, sum_dtype


class Replica:
    """The models of one step. Those that synchronise themselves, such as DDP, are refused."""

    def __init__(self, models: list[nn.Module]) -> None:
        self._models = nn.ModuleList(models)
        layers = list(self._models.modules())
        for kind in set(map(type, layers)):
            if issubclass(kind, nn.parallel.DistributedDataParallel | nn.SyncBatchNorm) or any(
                base.__module__.startswith("torch.distributed.fsdp") for base in kind.__mro__
            ):
                raise TypeError(
                    f"accumulate averages the gradients itself, so the model cannot hold a {kind.__name__}. Use a "
                    "plain module, of which each rank has a whole copy."
                )
        by_id = {id(each): each for layer in layers for each in own_parameters(layer).values() if each is not None}
        self.parameters: list[Tensor] = list(by_id.values())
        self.buffers = Buffers(layers)
        tensors = [*self.parameters, *self.buffers.tensors]
        check_usable("accumulate", range(len(tensors)), tensors, written=False)
        self.buckets = list(buckets(self.parameters))
        kinds = [self.parameters[bucket[0]] for bucket in self.buckets]
        self.accelerators = {each.device.type: each.device for each in reversed(kinds) if not each.is_cpu}  # by type
        self._needs_conversion = any(each.is_complex() or sum_dtype(each) != gradient_dtype(each) for each in kinds)

    def _all_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in [*self._models.named_parameters(), *self._models.named_buffers()]:
            name = repr(name if len(self._models) > 1 else name.removeprefix("0."))
            yield name, tensor
            if tensor.grad is not None:
                yield f"the gradient of {name}", tensor.grad

    def checksum(self) -> int:
        """One checksum over the weights, the buffers, and any gradients that are there already."""
        gradients = [gradient for parameter in self.parameters if (gradient := parameter.grad) is not None]
        return checksum(_joined([*self.parameters, *self.buffers.tensors, *gradients]))

    def facts(self) -> list[Fact]:
        """A checksum for each tensor, to name one that differs between ranks."""
        return [
            Fact(name, f"{summary(each)} with checksum {checksum([each]):08x}") for name, each in self._all_tensors()
        ]

    def mark_the_weights(self) -> None:
        """Tell a ``Checkpointer`` that holds them that the run is the same at any world size.

        The mark is on their memory, which a state dict shares and which neither a copy nor a pickle takes along.
        """
        for parameter in self.parameters:
            vars(parameter.untyped_storage())["dt_any_world_size"] = True

    def take_gradients(self) -> list[Tensor | None]:
        """Return the parameters' gradients, and set them to None."""
        gradients = [parameter.grad for parameter in self.parameters]
        present = [gradient for gradient in gradients if gradient is not None]
        if any(gradient.is_sparse for gradient in present):
            raise TypeError("accumulate: a parameter has a sparse gradient. Remove sparse=True.")
        for parameter in self.parameters if present else ():
            parameter.grad = None
        # They are about to be added to in place, and autograd can give two parameters the same memory.
        share_memory = len({gradient.untyped_storage().data_ptr() for gradient in present}) < len(present)
        if share_memory or self._needs_conversion or any(gradient.requires_grad for gradient in present):
            pairs = zip(self.parameters, gradients, strict=True)
            return [None if grad is None else grad.detach().to(sum_dtype(each), copy=True) for each, grad in pairs]
        return gradients

    def put_back(self, gradients: list[Tensor | None]) -> None:
        """Return to the step's start."""
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = None if gradient is None else gradient.to(gradient_dtype(parameter))
        self.buffers.rewind()


def _joined(tensors: list[Tensor]) -> Iterator[Tensor]:
    """Each bucket as one vector, since a few large tensors are quicker to read than many small ones."""
    for bucket in buckets(tensors):
        with torch.no_grad():
            vector = concatenate([tensors[number] for number in bucket])
        yield vector
