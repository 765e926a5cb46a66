"""Real libraries' pipelines: the bare loop, the one with dt, and one that is stopped again and again end alike."""

import io
import multiprocessing
import random
import tarfile
import warnings

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, random_split

import dt_ckpt
import dt_rand

OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "NO_ALBUMENTATIONS_UPDATE": "1"}
HEAVY = pytest.mark.optin("libraries")


class Images:
    def __init__(self, transform):
        self.transform, self.images = (
            transform,
            np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8),
        )

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(image=self.images[index])["image"].copy()


def albumentations(folder, workers):
    import albumentations as A

    transform = A.Compose([A.RandomCrop(4, 4), A.OneOf([A.HorizontalFlip(), A.GaussNoise()], p=1)], seed=1)
    return DataLoader(random_split(Images(transform), [8, 2])[0], 2, shuffle=True, **workers)


def masking_collator(folder, workers):
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(20))]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5, seed=3)
    rows = [{"input_ids": list(range(5, 15 + row))} for row in range(8)]
    return DataLoader(rows, 2, shuffle=True, collate_fn=collator, **workers)


def hugging_face_stream(folder, workers):
    import datasets

    stream = datasets.Dataset.from_dict({"id": list(range(12))}).to_iterable_dataset(num_shards=4)
    return DataLoader(stream.shuffle(seed=0, buffer_size=4).map(lambda row: {"noise": random.random()}), 3, **workers)


def webdataset(folder, workers, is_seeded=True):
    import webdataset as wds

    shards = [str(folder / f"{number}.tar") for number in range(4)]
    for number, shard in enumerate(shards):
        with tarfile.open(shard, "w") as archive:
            for row in range(3):
                archive.addfile(tarfile.TarInfo(f"{number}{row}.txt"), io.BytesIO())
    shuffle = wds.detshuffle(6, 6, seed=1) if is_seeded else wds.shuffle(12, 12)
    stages = [wds.SimpleShardList(shards), wds.split_by_worker, wds.tarfile_to_samples(), shuffle]
    return DataLoader(wds.DataPipeline(*stages, wds.to_tuple("__key__")), 3, **workers)


def _seen(make, folder, workers, stop, seed, with_dt=True):
    random.seed(0), np.random.seed(0), torch.manual_seed(0)
    loader, seen = make(folder.parent, workers), []
    if not with_dt:
        for epoch in range(3):
            getattr(loader.dataset, "set_epoch", int)(epoch)
            seen += [repr((batch, torch.rand(()))) for batch in loader] + ["validate"]
        return seen
    loader = dt_rand.ResumableLoader(loader, seed=seed)
    with dt_ckpt.Checkpointer(folder, {"loader": loader, "seen": seen}) as ckpt:
        ckpt.resume()
        for _ in range(loader.epoch, 3):
            for batch in loader:
                seen.append(repr((batch, torch.rand(()))))
                if len(seen) == stop:
                    return ckpt.save(stop)
            seen.append("validate")
            if len(seen) == stop:
                return ckpt.save(stop)
    return seen


def _compare(rank, make, folder):
    warnings.simplefilter("ignore")
    multiprocessing.current_process().name = "MainProcess"  # by which transformers tells a rank from a worker
    is_stream = make in (hugging_face_stream, webdataset)
    for number, workers in enumerate([{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": not is_stream}]):
        for seed in (None, 5):
            unbroken = _seen(make, folder / f"unbroken-{number}-{seed}", workers, None, seed)
            assert seed or unbroken == _seen(make, folder / "bare", workers, None, None, with_dt=False), workers
            for stop in [*range(1, len(unbroken)), None]:
                resumed = _seen(make, folder / f"resumed-{number}-{seed}", workers, stop, seed)
            assert resumed == unbroken, (workers, seed)


@HEAVY
@pytest.mark.parametrize("make", [albumentations, masking_collator, hugging_face_stream, webdataset])
def test_a_librarys_pipeline(ranks, tmp_path, make):
    ranks.over_gloo().run(1, _compare, make, tmp_path, env=lambda _: OFFLINE, deadline=280)


def _unseeded_webdataset(rank, folder):
    warnings.simplefilter("ignore")
    _seen(lambda *arguments: webdataset(*arguments, is_seeded=False), folder / "run", {}, 2, None)
    with pytest.raises(ValueError, match="is not what it was.*a shuffle or a generator that has no seed"):
        _seen(lambda *arguments: webdataset(*arguments, is_seeded=False), folder / "run", {}, None, None)


@HEAVY
def test_a_shuffle_with_no_seed_is_an_error(ranks, tmp_path):
    ranks.over_gloo().run(1, _unseeded_webdataset, tmp_path)


def _accelerate(rank, folder, stops):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)

    def train(out, stop=None):
        torch.manual_seed(0)
        net = torch.nn.Sequential(torch.nn.Linear(2, 4), torch.nn.Dropout(), torch.nn.Linear(4, 1))
        prepared = net, torch.optim.AdamW(net.parameters()), DataLoader(torch.randn(20, 2), 2, shuffle=True)
        model, optimizer, loader = accelerator.prepare(*prepared)
        step = accelerator.step = 0
        if out:
            loader = dt_rand.ResumableLoader(loader)
            ckpt = dt_ckpt.Checkpointer(out, {"model": model, "optimizer": optimizer, "loader": loader})
            step = ckpt.resume()
        for _ in range(loader.epoch if out else 0, 3):
            for batch in loader:
                with accelerator.accumulate(model):
                    accelerator.backward(model(batch).square().mean())
                    optimizer.step()
                    optimizer.zero_grad()
                step += accelerator.sync_gradients
                if step == stop:
                    return ckpt.save(step)
        return step, [parameter.tolist() for parameter in net.parameters()]

    bare = train(None)
    assert bare == train(folder / "unbroken")
    assert bare == [train(folder / "resumed", stop) for stop in [*stops, None]][-1]
    with pytest.raises(ValueError, match=r"ResumableLoader\(accelerator.prepare\(loader\)\)"):
        iter(accelerator.prepare(dt_rand.ResumableLoader(DataLoader(range(8)))))
    return bare[0]


def test_accelerates_prepared_loader_on_two_ranks_with_accumulation(ranks, tmp_path):
    assert ranks.over_gloo().run(2, _accelerate, tmp_path, range(1, 9), group=False) == [9, 9]
