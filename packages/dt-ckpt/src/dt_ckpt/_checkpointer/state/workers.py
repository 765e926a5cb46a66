"""Refuses a dataset whose position is in a loader's workers, while the state holds this process's idle copy."""

from __future__ import annotations

import multiprocessing
from collections.abc import Mapping

from torch.utils.data import IterableDataset

from ..._torch_files.trees import KeyPath
from ..torch_internals import datasets_in_workers
from .handlers.functions import parts_of
from .saved import name_of


def refuse_idle_copies(stateful: Mapping[KeyPath, object]) -> None:
    """``stateful`` are the objects that have a state dict. A loader among them answers for its own dataset."""
    streams = {path: value for path, value in stateful.items() if issubclass(type(value), IterableDataset)}
    if not streams or not multiprocessing.active_children():
        return
    in_workers = {id(part) for dataset in datasets_in_workers() for part in parts_of(dataset).values()}
    loaders = [value for path, value in stateful.items() if path not in streams]
    in_loaders = {id(part) for loader in loaders for part in parts_of(loader, into_resources=True).values()}
    for path, stream in streams.items():
        if id(stream) in in_workers - in_loaders:
            raise ValueError(
                f"Cannot save {name_of(path)!r}: a DataLoader's workers read their own copies of this dataset, so its "
                "state_dict() does not know their position. Put dt_rand.ResumableLoader(loader) into the state in its "
                "place, or pass num_workers=0."
            )
