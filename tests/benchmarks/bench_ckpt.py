import ctypes
import itertools
import multiprocessing
import os
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from lightning_fabric import Fabric
from PIL import Image

import dt_ckpt
import dt_dist

from .measure import backend_for, extra_memory, interleave
from .report import bound, compare


def _saves(folder, state):
    steps, accelerator, fabric = itertools.count(), Accelerator(), Fabric(devices=1)
    background = dt_ckpt.Checkpointer(folder / "background", {"model": state}, keep_last=1, background=True)
    blocking = dt_ckpt.Checkpointer(folder / "blocking", {"model": state})
    host = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def stall(start, finish):
        began = time.perf_counter()
        handle = start()
        elapsed = time.perf_counter() - began
        finish(handle)
        return elapsed

    def durably(write):
        write(folder / "plain.pt")
        with open(folder / "plain.pt") as file:
            os.fsync(file.fileno())

    def write_bytes(path):
        with open(path, "wb") as file:
            file.writelines(tensor.numpy() for tensor in host.values())

    def clear():  # deleting the last round's files, and their write-back, is charged to no case
        for path in [*folder.glob("*.pt"), *folder.glob("blocking/*.pt")]:
            path.unlink()
        shutil.rmtree(folder / "dcp", ignore_errors=True)
        os.sync()

    cases = {
        "background": lambda: stall(lambda: background.save(next(steps)), lambda _: background.wait()),
        "blocking": lambda: blocking.save(next(steps)),
        "`torch.save`": lambda: torch.save(state, folder / "plain.pt"),
        "`torch.save` and fsync": lambda: durably(lambda path: torch.save(state, path)),
        "Accelerate (safetensors) and fsync": lambda: durably(lambda path: accelerator.save(state, path, True)),
        "safetensors and fsync": lambda: durably(lambda path: safetensors.torch.save_file(state, path)),
        "Fabric and fsync": lambda: durably(lambda path: fabric.save(path, {"model": state})),
        "the bare bytes and fsync": lambda: durably(write_bytes),
        "`dcp.async_save`": lambda: stall(
            lambda: dcp.async_save(state, checkpoint_id=folder / "dcp"), lambda f: f.result()
        ),
        "a memory copy": lambda: [host[name].copy_(tensor) for name, tensor in state.items()],
    }
    with background, blocking:
        return interleave(cases, 11, before=clear)


def _stalls_on_ranks(folder):
    """Each rank checksums all of its state, and rank 0 copies it too."""
    torch.manual_seed(0)
    state = {f"layer{index}": torch.randn(2**20).to(dt_dist.device()) for index in range(128)}
    host, steps = {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}, itertools.count()

    def copy():
        for name, tensor in state.items() if dt_dist.rank() == 0 else ():
            host[name].copy_(tensor)

    def settle():
        ckpt.wait()
        os.sync()
        dt_dist.barrier()

    with dt_ckpt.Checkpointer(folder / "ranks", {"model": state}, keep_last=1, background=True) as ckpt:
        return interleave({"ours": lambda: ckpt.save(next(steps)), "a memory copy": copy}, 15, before=settle)


def _small_tensors(folder):
    model, steps = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2500))), itertools.count()

    def by_hand():
        with open(folder / "small.pt", "wb") as file:
            torch.save(model.state_dict(), file)
            file.flush()
            os.fsync(file.fileno())

    with dt_ckpt.Checkpointer(folder / "small", {"model": model}, keep_last=1) as ckpt:
        return interleave({"ours": lambda: ckpt.save(next(steps)), "`torch.save` and fsync": by_hand}, 15)


def _save_memory(folder, state, background):
    with dt_ckpt.Checkpointer(
        folder / f"memory-{background}", {"model": state}, keep_last=1, background=background
    ) as ckpt:
        return extra_memory(lambda: [(ckpt.save(step), ckpt.wait()) for step in range(3)])


def _loads(path):
    """Times with glibc handing out fresh memory, and with it keeping freed memory. Left alone, it does either."""
    libc, fabric = ctypes.CDLL("libc.so.6"), Fabric(devices=1)

    def read_bytes():
        with open(path, "rb", buffering=0) as file:
            return [file.readinto(part := torch.empty(2**20).numpy()) and part for _ in range(128)]

    cases = {
        "ours": lambda: dt_ckpt.load(path),
        "`torch.load`": lambda: torch.load(path, "cpu"),
        "Fabric": lambda: fabric.load(path),
        "reading the bytes": read_bytes,
    }
    fresh = interleave(cases, 15, before=lambda: libc.malloc_trim(0))
    libc.mallopt(-1, 2**31 - 1)  # M_TRIM_THRESHOLD
    libc.mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    return fresh, interleave(cases, 15)


def rows():
    state = {f"layer{index}": torch.randn(2**20, device=dt_dist.device()) for index in range(128)}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        yield bound("Blocking saves of 512 MiB, extra memory", _save_memory(folder, state, False), 32, "MiB")
        yield bound("Background saves of 512 MiB, extra memory", _save_memory(folder, state, True), 544, "MiB")
        times = _saves(folder, state)
        yield compare(
            "Background save of 512 MiB, the loop's stall",
            times,
            hand=["`torch.save`"],
            peers=["`dcp.async_save`"],
            limit=["a memory copy"],
            faster={"`dcp.async_save`": 1},
            within={"a memory copy": 1.15},
            ours="background",
        )
        yield compare(
            "The same on 2 ranks, which compare their states",
            dt_dist.spawn(_stalls_on_ranks, 2, folder, backend=backend_for(2))[0],
            limit=["a memory copy"],
            within={"a memory copy": 1.15},
        )
        yield compare(
            "Blocking save of a module of 5,000 small tensors",
            _small_tensors(folder),
            hand=["`torch.save` and fsync"],
            within={"`torch.save` and fsync": 1.5},
        )
        yield compare(
            "Blocking save of 512 MiB",
            times,
            hand=["`torch.save` and fsync"],
            peers=["safetensors and fsync", "Accelerate (safetensors) and fsync", "Fabric and fsync"],
            limit=["the bare bytes and fsync"],
            within={"`torch.save` and fsync": 1.1, "safetensors and fsync": 1.15},
            ours="blocking",
        )
        dt_ckpt.save(state, path := folder / "w.pt")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # it changes the allocator
            loads = apart.submit(_loads, path).result()
        for memory, times in zip(("fresh memory", "memory used before"), loads, strict=True):
            yield compare(
                f"Verified load of 512 MiB into {memory}",
                times,
                hand=["`torch.load`"],
                peers=["Fabric"],
                limit=["reading the bytes"],
                within={"`torch.load`": 1.1},
            )

        dt_ckpt.save([torch.ones(4500 << 20, dtype=torch.uint8), torch.ones(1)], path)
        yield bound(
            "`verify` of 4.4 GiB, extra memory", extra_memory(lambda: dt_ckpt.verify(path) or 1 / 0), 200, "MiB"
        )
        (folder / "images").mkdir()
        Image.effect_noise((256, 256), 50).convert("RGB").save(folder / "one.png")
        for index in range(5000):
            os.link(folder / "one.png", folder / "images" / f"{index}.png")
        memory = extra_memory(lambda: dt_ckpt.pack_images(folder / "images"))
        yield bound("`pack_images` of 938 MiB, extra memory", memory, 200, "MiB")

        for count in (10_000, 100_000):
            (folder / str(count)).mkdir()
            for step in range(count):
                (folder / str(count) / f"model_{step}.pt").touch()
        cases = {
            "ours": lambda: dt_ckpt.latest(folder / "100000"),
            "10,000 files": lambda: dt_ckpt.latest(folder / "10000"),
        }
        yield compare(
            "`latest` among 100,000 files", interleave(cases, 7), limit=["10,000 files"], within={"10,000 files": 12}
        )
