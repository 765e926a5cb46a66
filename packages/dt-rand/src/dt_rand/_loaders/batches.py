"""What both loaders use to have a ``DataLoader`` fetch whole batches that they seed and collate themselves."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader


class MapDataset(Protocol):
    """A dataset that takes an index."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: Any, /) -> object: ...


class BatchRequest:
    """Asks ``BatchDataset`` for a whole batch, where any other key asks for a sample."""


class BatchDataset:
    """A dataset whose item for a ``BatchRequest`` is a batch. Other items and attributes are the user's dataset's.

    That includes setting them, which is what a ``worker_init_fn`` does to ``get_worker_info().dataset``.
    """

    __getitems__ = None

    def __init__(self, dataset: MapDataset, make: Callable[[MapDataset, Any], object]) -> None:
        vars(self).update(_dt_dataset=dataset, _dt_make=make)  # past __setattr__, which hands everything on

    def __getitem__(self, key: object) -> object:
        if isinstance(key, BatchRequest):
            return self._dt_make(self._dt_dataset, key)
        return self._dt_dataset[key]

    def __len__(self) -> int:
        return len(self._dt_dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_dt_")):  # pickle asks before there is a dataset
            raise AttributeError(name)
        return getattr(self._dt_dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._dt_dataset, name, value)


def cpu_as_default_device() -> contextlib.AbstractContextManager[object]:
    """Under ``set_default_device("cuda")``, torch's loader and samplers would draw on the GPU from a CPU generator."""
    default_device = torch.empty(0).device  # in torch 2.6, get_default_device() misses a `with torch.device(...)`
    if default_device.type == "cpu":  # such a block slows each call, and forked workers stay in it
        return contextlib.nullcontext()
    return torch.device("cpu")


class CpuLoader(DataLoader[Any]):
    """A ``DataLoader`` that starts under any default device."""

    def __iter__(self) -> Any:
        with cpu_as_default_device():
            return super().__iter__()


def fetch_samples(dataset: MapDataset, indices: list[int]) -> list[object]:
    """All at once, if the dataset can."""
    fetch_many: Callable[[list[int]], list[object]] | None = getattr(dataset, "__getitems__", None)
    if fetch_many:
        return fetch_many(indices)
    return [dataset[index] for index in indices]


def unchanged(batch: object) -> object:
    """The ``collate_fn`` for batches that are collated already."""
    return batch
