"""Samplers and datasets that the run changes, and `seed_step`, under a Checkpointer."""

import collections
import random

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

import dt_ckpt
import dt_rand

from ..dt_ckpt.state import test_as_they_are

pytestmark = pytest.mark.cpu_only


def batches(folder, build, stop=None):
    """Three epochs, with a save after each batch."""
    dt_rand.seed_everything(0)
    state, end_epoch = build()
    loader, seen = state["loader"], []
    with dt_ckpt.Checkpointer(folder, state | {"seen": seen}, keep_last=1) as ckpt:
        step = ckpt.resume()
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append(batch.tolist())
                ckpt.save(step := step + 1)
                if step == stop:
                    return seen
            end_epoch()
    return seen


def assert_exact(folder, build):
    unbroken = batches(folder / "unbroken", build)
    for stop in range(1, len(unbroken), 2):
        batches(folder / "stopped", build, stop)
    assert batches(folder / "stopped", build) == unbroken


class Buckets:
    """It shuffles its lists in place, so each epoch's order depends on all before."""

    def __init__(self, container):
        self.buckets = container([list(range(start, start + 3)) for start in range(0, 9, 3)])

    def __iter__(self):
        if isinstance(self.buckets, list | collections.deque):
            random.shuffle(self.buckets)
        for bucket in self.buckets.values() if isinstance(self.buckets, dict) else self.buckets:
            random.shuffle(bucket)
            yield list(bucket)


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": collections.deque,
    "dict": lambda lists: dict(enumerate(lists)),
    "defaultdict": lambda lists: collections.defaultdict(list, enumerate(lists)),
    "list of arrays": lambda lists: list(map(np.array, lists)),
    "array": np.array,
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_a_sampler_that_shuffles_its_buckets_in_place(tmp_path, container):
    def build():
        loader = DataLoader(range(9), batch_sampler=Buckets(CONTAINERS[container]))
        return {"loader": dt_rand.ResumableLoader(loader)}, lambda: None

    assert_exact(tmp_path, build)


class LeastSeen:
    """Its dicts begin empty."""

    def __init__(self):
        self.counts, self.buckets = collections.Counter(), collections.defaultdict(list)

    def __iter__(self):
        for index in sorted(range(9), key=self.counts.__getitem__)[:4]:
            self.counts[index] += 1
            self.buckets[index % 2].append(index)
            random.shuffle(self.buckets[index % 2])
            yield list(self.buckets[index % 2])


def test_a_sampler_whose_dicts_gain_keys(tmp_path):
    def build():
        return {"loader": dt_rand.ResumableLoader(DataLoader(range(9), batch_sampler=LeastSeen()))}, lambda: None

    assert_exact(tmp_path, build)


class Reader(IterableDataset):
    def __init__(self, progress):
        self.progress, self.cache = progress, []

    def __iter__(self):
        self.cache[:] = self.cache or [{"text": "a row of the data"} for _ in range(8)]
        return iter(range(len(self.cache)))


@pytest.mark.parametrize("seed", [None, 0])
def test_a_replay_leaves_the_loops_own_dict_alone_and_stores_no_samples(tmp_path, seed):
    for stop in (3, 6):
        progress = {"step": 0, "losses": []}
        loader = dt_rand.ResumableLoader(DataLoader(Reader(progress)), seed=seed)
        with dt_ckpt.Checkpointer(tmp_path, {"progress": progress, "loader": loader}) as ckpt:
            for step, _ in zip(range(ckpt.resume(), stop), loader, strict=False):
                progress["step"] += 1
                progress["losses"].append(0.5)
                ckpt.save(step + 1)
    assert progress == {"step": 6, "losses": [0.5] * 6}
    assert b"a row" not in dt_ckpt.latest(tmp_path).path.read_bytes()


class Lessons(Dataset):
    level = 1

    def __len__(self):
        return 4 + 4 * self.level

    def __getitem__(self, index):
        return index + torch.rand(())


@pytest.mark.parametrize("order", [["loader", "data"], ["data", "loader"]], ids=" then ".join)
def test_a_dataset_that_grows_after_each_epoch(tmp_path, order):
    def build():
        data = Lessons()
        objects = {"data": data, "loader": dt_rand.ResumableLoader(DataLoader(data, 4, shuffle=True))}
        return {name: objects[name] for name in order}, lambda: setattr(data, "level", data.level + 1)

    assert_exact(tmp_path, build)


@pytest.mark.parametrize("options", [{}, {"with_index": True}, {"microbatches": 2}], ids=str)
def test_a_step_loader_notices_other_data_of_the_same_length(tmp_path, options):
    def train(data, stop, **more):
        loader = dt_rand.step_loader(data, 4, seed=0, **options, **more)
        with dt_ckpt.Checkpointer(tmp_path, {"loader": loader}) as ckpt:
            for step, _ in zip(range(ckpt.resume(), stop), loader, strict=False):
                ckpt.save(step + 1)
        return dt_ckpt.latest(tmp_path).step

    assert [train(torch.arange(16), stop) for stop in (2, 3)] == [2, 3]
    with pytest.raises(ValueError, match="verify=False"):
        train(torch.arange(100, 116), 4)
    assert train(torch.arange(100, 116), 4, verify=False) == 4
    assert train(torch.arange(100, 116), 5) == 5


def test_a_draw_between_a_save_and_the_next_seed_step(tmp_path):
    def build():
        def step_once(step):
            drawn = torch.rand(()).item(), random.random(), np.random.rand()
            dt_rand.seed_step(0, step)
            return drawn if step else None

        return {}, step_once

    test_as_they_are.assert_exact(tmp_path, build)


class Stream(IterableDataset):
    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def _stream_under_a_worker(rank, folder):
    def read(make_state, workers, stop):
        loader = DataLoader(stream := Stream(), num_workers=workers)
        state = make_state(stream, loader)
        with dt_ckpt.Checkpointer(folder / f"{workers} {list(state)}", state) as ckpt:
            for step, batch in zip(range(ckpt.resume(), stop), state.get("loader", loader), strict=False):
                ckpt.save(step + 1)
                last = batch.item()
        return last

    with pytest.raises(ValueError, match=r"Cannot save 'data'.*ResumableLoader.*num_workers=0"):
        read(lambda stream, loader: {"data": stream}, 1, 2)
    assert dt_ckpt.latest(folder / "1 ['data']") is None
    assert [read(lambda stream, loader: {"data": stream}, 0, stop) for stop in (2, 3)] == [2, 3]
    assert [read(lambda _, loader: {"loader": dt_rand.ResumableLoader(loader)}, 1, stop) for stop in (2, 3)] == [2, 3]


def test_a_stateful_dataset_whose_copies_are_read_by_workers(ranks, tmp_path):
    ranks.run(1, _stream_under_a_worker, tmp_path)
