"""Resuming into an existing model, from one file and from FSDP2's shards."""

import ctypes
import itertools
import os
import re
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import dt_ckpt
import dt_dist

from .measure import backend_for, extra_memory, interleave
from .report import Row, bound, compare

# Whether the cache is cold, and whether there is an optimizer.
CASES = [(False, True), (True, True), (False, False)]


def _label(cold, with_optimizer):
    return ("GPT-2 with AdamW" if with_optimizer else "GPT-2's weights") + (", cold cache" if cold else "")


def _gpt2(width=768):
    """The 148 tensors of GPT-2 small, with its head tied to its embedding: 475 MiB."""
    nn = torch.nn

    def block():
        attention = [nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)]
        return nn.Sequential(*attention, nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width))

    blocks = [block() for _ in range(12)]
    model = nn.Sequential(nn.Embedding(50257, width), nn.Embedding(1024, width), *blocks, nn.LayerNorm(width))
    model.append(nn.Linear(width, 50257, bias=False))
    model[-1].weight = model[0].weight
    return model


def _build(with_optimizer, sharded=False):
    model = _gpt2().to(dt_dist.device())
    if sharded:
        fully_shard(model, mesh=init_device_mesh(dt_dist.device().type, (dist.get_world_size(),)))
    if not with_optimizer:
        return {"model": model}
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        moments = {"exp_avg": torch.ones_like(parameter), "exp_avg_sq": torch.ones_like(parameter)}
        optimizer.state[parameter] = {"step": torch.ones(()), **moments}
    return {"model": model, "optimizer": optimizer}


def _prepare(folder, cold, state=None):
    """As in a new process, the optimizer has no moments yet, and no freed memory is at hand."""
    if state and "optimizer" in state:
        state["optimizer"].state.clear()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    for path in folder.rglob("*") if cold else ():
        if path.is_file():
            with open(path, "rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if dist.is_initialized():
        dist.barrier()


def _resume(folder, state):
    with dt_ckpt.Checkpointer(folder / "dt", state) as ckpt:
        assert ckpt.resume() == 1


def _bytes_from_disk():
    return int(re.search(r"read_bytes: (\d+)", Path("/proc/self/io").read_text())[1])


def _file_rows(folder, cold, with_optimizer):
    state = _build(with_optimizer)
    model, optimizer = state["model"], state.get("optimizer")
    with dt_ckpt.Checkpointer(folder / "dt", state) as ckpt:
        ckpt.save(1)
    path = dt_ckpt.latest(folder / "dt").path
    shutil.copy(path, folder / "copy.pt")
    safetensors.torch.save_model(model, folder / "model")
    if optimizer:
        rows = optimizer.state_dict()["state"]
        moments = {f"{index}.{key}": value for index, row in rows.items() for key, value in row.items()}
        safetensors.torch.save_file(moments, folder / "moments")
        del moments, rows

    def from_safetensors():
        safetensors.torch.load_model(model, folder / "model")
        if optimizer:  # cloned, or they would stay unread in the mapped file
            rows = {}
            for name, moment in safetensors.torch.load_file(folder / "moments").items():
                index, key = name.split(".")
                rows.setdefault(int(index), {})[key] = moment.clone()
            optimizer.load_state_dict(optimizer.state_dict() | {"state": rows})

    def from_torch():
        content = torch.load(folder / "copy.pt", "cpu")
        for name, value in state.items():
            value.load_state_dict(content[name])

    cases = {"ours": lambda: _resume(folder, state), "safetensors": from_safetensors, "`torch.load`": from_torch}
    _prepare(folder, cold=True)  # so that all files come into the cache in the same way
    yield compare(
        f"`resume` from one file, {_label(cold, with_optimizer)}",
        interleave(cases, 7, before=lambda: _prepare(folder, cold, state)),
        hand=["`torch.load`"],
        peers=["safetensors"],
        within={"safetensors": 2},
        faster={"`torch.load`": 3},
    )
    if cold:
        _prepare(folder, cold)
        before = _bytes_from_disk()
        _resume(folder, state)
        yield bound(
            "The same, bytes from the disk", (_bytes_from_disk() - before) / path.stat().st_size, 1.1, "x the file"
        )
    elif not with_optimizer:
        yield bound("The same, extra memory", extra_memory(lambda: _resume(folder, state)), 47.5, "MiB")


def _sharded_times(folder, cold, with_optimizer):
    warnings.simplefilter("ignore")
    state = _build(with_optimizer, sharded=True)
    model, optimizers = state["model"], [state["optimizer"]] if with_optimizer else []
    steps = itertools.count(1)

    def dcp_state():
        return dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))

    def dcp_load():
        dcp.load(loaded := dcp_state(), checkpoint_id=folder / "dcp")
        set_state_dict(model, optimizers, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
        dist.barrier()

    def in_place():
        """The least that Distributed Checkpoint can do: the moments get memory, and no state dict is set."""
        for optimizer in optimizers:
            for parameter in model.parameters():
                moments = {key: torch.empty_like(parameter) for key in ("exp_avg", "exp_avg_sq")}
                optimizer.state[parameter] = {"step": torch.zeros(()), **moments}
        dcp.load(bare_state(), checkpoint_id=folder / "bare")
        dist.barrier()

    def bare_state():
        return {"model": model.state_dict(), "moments": [optimizer.state_dict()["state"] for optimizer in optimizers]}

    def clear():
        dist.barrier()
        if dist.get_rank() == 0:
            for path in [*folder.glob("saves/step-*"), *folder.glob("saves/dcp")]:
                shutil.rmtree(path)
            os.sync()
        dist.barrier()

    saves = None
    if not cold:
        with dt_ckpt.Checkpointer(folder / "saves", state) as ckpt:
            cases = {
                "ours": lambda: ckpt.save(next(steps)),
                "`dcp.save`": lambda: dcp.save(dcp_state(), checkpoint_id=folder / "saves/dcp"),
            }
            saves = interleave(cases, 5, before=clear)
    with dt_ckpt.Checkpointer(folder / "dt", state) as ckpt:
        ckpt.save(1)
    dcp.save(dcp_state(), checkpoint_id=folder / "dcp")
    dcp.save(bare_state(), checkpoint_id=folder / "bare")
    cases = {"ours": lambda: _resume(folder, state), "`dcp.load`": dcp_load, "`dcp.load` in place": in_place}
    return saves, interleave(cases, 7, before=lambda: _prepare(folder, cold, state))


def _files_opened_by_the_first_save(folder):
    with dt_ckpt.Checkpointer(folder, {}) as ckpt:
        for step in range(1000):
            ckpt.save(2 * step)
        ckpt.save(1999)
    with dt_ckpt.Checkpointer(folder, {}, keep_last=1, keep_every=2) as ckpt:
        step, opened = ckpt.resume(), set()
        sys.addaudithook(lambda event, args: opened.add(str(args[0])) if event == "open" else None)
        ckpt.save(step + 1)
        return sum(path.endswith(".pt") for path in list(opened))


def rows():
    for cold, with_optimizer in CASES:
        with tempfile.TemporaryDirectory() as name:
            yield from _file_rows(Path(name), cold, with_optimizer)
    for cold, with_optimizer in CASES:
        label = _label(cold, with_optimizer)
        with tempfile.TemporaryDirectory() as name:
            saves, loads = dt_dist.spawn(_sharded_times, 2, Path(name), cold, with_optimizer, backend=backend_for(2))[0]
        yield compare(
            f"`resume` of FSDP2 on 2 ranks, {label}",
            loads,
            peers=["`dcp.load`"],
            limit=["`dcp.load` in place"],
            within={"`dcp.load` in place": 1.3},
        )
        if saves:
            title = f"Blocking save of FSDP2 on 2 ranks, {label}"
            yield compare(title, saves, peers=["`dcp.save`"], within={"`dcp.save`": 1.1})
    with tempfile.TemporaryDirectory() as name:
        count = _files_opened_by_the_first_save(Path(name))
    target = "1: the one to prune"
    yield Row(
        "First save after a restart, of 1,000 kept checkpoints: files opened", str(count), target=target, met=count <= 1
    )
