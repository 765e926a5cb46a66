"""When and from what the global RNGs are seeded."""

from __future__ import annotations

import contextlib
import itertools
import os
import secrets
from collections.abc import Iterator

import torch

from . import global_rng
from . import rank as _rank
from .checks import whole_number
from .derive import derive_words
from .torch_internals import group_store, is_in_bad_fork

_seeds_drawn = itertools.count()


def _shared_seed() -> int:
    """Agree on the seed of whichever rank arrives first. No rank waits, and no device is needed."""
    dist, seed = _rank.live_distributed(), secrets.randbits(63)
    if _rank.world_size() == 1:
        return seed
    if dist is None:
        raise RuntimeError(
            f"seed_everything(None): {_rank.world_size()} ranks were launched but there is no process group. Make it "
            "first, or pass a seed."
        )
    if dist.get_backend() == "mpi":  # it has no store
        dist.broadcast_object_list(seeds := [seed])
        return seeds[0]
    key = f"dt/seed/{next(_seeds_drawn)}"
    return int(group_store(dist.group.WORLD).compare_set(key, "", str(seed)))


def _turn_nvls_off() -> None:
    """From Hopper on, NCCL may have the switch add in any order. It reads this variable as the group is made."""
    dist = _rank.live_distributed()
    is_settled = "NCCL_NVLS_ENABLE" in os.environ or os.environ.get("NCCL_ALGO", "").lower() in ("ring", "tree")
    is_too_late = dist is not None and dist.get_world_size() > 1 and "nccl" in dist.get_backend_config()
    if is_too_late and not is_settled and torch.cuda.get_device_capability() >= (9, 0):
        raise RuntimeError(
            "seed_everything(deterministic=True) comes too late for NCCL, whose sums can vary on this GPU. Call it "
            "before the process group is made, or export NCCL_NVLS_ENABLE=0."
        )
    os.environ.setdefault("NCCL_NVLS_ENABLE", "0")  # NCCL_ALGO=^NVLS would leave NVLSTree on, which runs across nodes


def seed_everything(seed: int | None = None, *, per_rank: bool = False, deterministic: bool = False) -> int:
    """Seed Python, NumPy, torch and the accelerators, each from its own hash of ``seed``, and return ``seed``.

    Args:
        seed: Any integer. None draws one that all ranks share; then all ranks must call.
        per_rank: Give each rank RNG states of its own.
        deterministic: Also make torch use deterministic kernels. Call it before the first CUDA operation, and before
            the process group is made.
    """
    if seed is None:
        seed = _shared_seed()
    seed = whole_number("seed", seed)
    keys: list[int | str] = ["everything"]
    if per_rank:
        keys.append(_rank.rank())
    words = derive_words(seed, *keys)
    if deterministic:
        _turn_nvls_off()
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.backends.cudnn.benchmark = False
        torch.use_deterministic_algorithms(True)
    torch.manual_seed(words[global_rng.DEVICE_WORD])  # reaches every device, also one that is selected later
    global_rng.reseed_cpu(words, 0)
    return seed


def seed_step(seed: int, step: int, *, rank: int | None = None) -> None:
    """Reseed the global RNGs from (seed, step, rank). Call it first in each step.

    Under tensor parallelism, pass the data-parallel ``rank``, so that ranks which hold one replica draw alike.

    >>> seed_step(0, 7); first = torch.rand(1)
    >>> seed_step(0, 7); bool(torch.rand(1) == first)
    True
    """
    step = whole_number("step", step, 0)
    rank = _rank.rank() if rank is None else whole_number("rank", rank, 0)
    global_rng.reseed(derive_words(seed, "step", rank, step >> 32), step)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """A block with its own seed, the same on every rank. The outer RNG states continue as if it had not run."""
    words = derive_words(seed, "block")
    accelerator = global_rng.accelerator()
    in_worker = torch.utils.data.get_worker_info() is not None
    if accelerator is None or in_worker or is_in_bad_fork(accelerator):  # a forked process cannot use the device
        with global_rng.rngs_kept():
            global_rng.reseed_cpu(words, 0)
            yield
    else:
        with global_rng.rngs_kept(accelerator):
            global_rng.reseed(words, 0)
            yield


def seed_worker(worker_id: int) -> None:
    """A ``worker_init_fn`` for your own ``DataLoader``: separate seeds for each library, worker and rank."""
    global_rng.reseed_cpu(derive_words(torch.initial_seed(), "worker", _rank.rank(), worker_id), 0)
