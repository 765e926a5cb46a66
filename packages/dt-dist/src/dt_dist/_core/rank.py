"""Which rank this process is, without importing torch. Several dt packages hold an identical copy of this file."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import NamedTuple

# SLURM numbers its batch, extern and interactive pseudo-steps from here up. Each of them is a single process.
_FIRST_PSEUDO_STEP = 0xFFFFFFF0


class _Variables(NamedTuple):
    """The names of one launcher's environment variables."""

    rank: str
    world_size: str
    local_rank: str
    local_world_size: str


_VARIABLES = {
    "env": _Variables("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": _Variables(
        "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"
    ),
    "pmi": _Variables("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # These two give no size.
    "pals": _Variables("PALS_RANKID", "WORLD_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "pmix": _Variables("PMIX_RANK", "WORLD_SIZE", "PMIX_LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "slurm": _Variables("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "LOCAL_WORLD_SIZE"),
}


class RankInfo(NamedTuple):
    """A process's ranks and the job's size. The local fields are None where the launcher does not give them."""

    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_world_size: int | None = None
    launcher: str = "none"


def _number(env: Mapping[str, str], name: str) -> int | None:
    text = env.get(name, "").strip()
    if text in ("", "-1"):  # scripts write -1 for "not distributed"
        return None
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise RuntimeError(f"{name}={text!r} in the environment is not a whole number. Correct it or unset it.")
    return int(text)


def _read(env: Mapping[str, str], launcher: str) -> RankInfo | None:
    """The ranks that this launcher's variables give, or None if they are not set."""
    names = _VARIABLES[launcher]
    rank, size = _number(env, names.rank), _number(env, names.world_size)
    if rank is None and size in (None, 1):
        return None
    if rank is None:
        raise _half_set(env, given=names.world_size, missing=names.rank)
    if size is None:
        raise _half_set(env, given=names.rank, missing=names.world_size)
    if rank >= size:
        raise RuntimeError(f"{names.rank}={rank} must be below {names.world_size}={size}. Ranks count from 0.")
    local_rank = _number(env, names.local_rank)
    if local_rank is None:
        local_rank = _number(env, "LOCAL_RANK")
    return RankInfo(rank, size, local_rank, _number(env, names.local_world_size), launcher)


def _half_set(env: Mapping[str, str], given: str, missing: str) -> RuntimeError:
    return RuntimeError(f"{given}={env[given]} is set but {missing} is not. Set both, or neither for one process.")


def from_environment(env: Mapping[str, str]) -> RankInfo:
    """Read the launcher's variables: RANK and WORLD_SIZE, Open MPI, PMI, a SLURM step, then PALS and PMIx."""
    if _number(env, "RANK") is not None:
        return _read(env, "env") or RankInfo()
    rank_info = _from_launcher(env)
    size = _number(env, "WORLD_SIZE")  # job scripts often export it for all tasks
    if size in (None, 1) or (rank_info is not None and size == rank_info.world_size):
        return rank_info or RankInfo()
    if rank_info is None:
        raise _half_set(env, given="WORLD_SIZE", missing="RANK")
    raise RuntimeError(
        f"WORLD_SIZE={size} is set but RANK is not, and {rank_info.launcher} has started {rank_info.world_size} "
        "rank(s). Make the two agree, or unset WORLD_SIZE."
    )


def _from_launcher(env: Mapping[str, str]) -> RankInfo | None:
    if rank_info := _read(env, "openmpi"):
        return rank_info
    step = _number(env, "SLURM_STEP_ID")
    in_step = step is not None and step < _FIRST_PSEUDO_STEP and "SLURM_STEP_NUM_TASKS" in env
    slurm = _read(env, "slurm") if in_step else None
    pmi = _read(env, "pmi")
    if pmi and slurm and (pmi.rank, pmi.world_size) == (slurm.rank, slurm.world_size):
        return slurm  # srun --mpi=pmi2 sets both, and only SLURM names the hosts
    return pmi or slurm or _without_size(env, "pals") or _without_size(env, "pmix")


def _without_size(env: Mapping[str, str], launcher: str) -> RankInfo | None:
    """Read a launcher that leaves the size to the user. Without a size, only rank 0 can be a single process."""
    names = _VARIABLES[launcher]
    rank = _number(env, names.rank)
    if rank is None:
        return None
    if _number(env, names.world_size) is not None:
        return _read(env, launcher)
    if rank == 0 and _number(env, names.local_world_size) in (None, 1):
        return None
    raise RuntimeError(
        f"{names.rank}={rank} is set, but this launcher does not say how many ranks there are. Export WORLD_SIZE, or "
        "RANK=0 and WORLD_SIZE=1 for processes that each run alone."
    )


def live_distributed() -> ModuleType | None:
    """``torch.distributed`` if the program has imported it and made a group, else None."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and hasattr(dist, "is_initialized") and dist.is_initialized():
        return dist
    return None


def current() -> RankInfo:
    """The ranks in the live group, whoever made it, or else those that the launcher gave."""
    dist = live_distributed()
    if dist is None:
        return from_environment(os.environ)
    rank, size = dist.get_rank(), dist.get_world_size()
    try:
        launched = from_environment(os.environ)
    except RuntimeError:  # the group settles what a half-set environment leaves open
        launched = RankInfo()
    if (launched.rank, launched.world_size) == (rank, size):
        return launched
    return RankInfo(rank, size, _number(os.environ, "LOCAL_RANK"), _number(os.environ, "LOCAL_WORLD_SIZE"), "external")


def rank() -> int:
    """This process's rank among all processes."""
    dist = live_distributed()
    return int(dist.get_rank()) if dist else current().rank


def world_size() -> int:
    """The number of processes."""
    dist = live_distributed()
    return int(dist.get_world_size()) if dist else current().world_size
