"""What a launcher's environment means: the launcher, the store's address, and which GPU is whose. No I/O."""

from __future__ import annotations

import re
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from ..rank import RankInfo

# Derived ports stay below 32768, where Linux starts to hand out ports for outgoing connections.
_FIRST_PORT = 20_000
_PORTS = 12_007  # prime, so that SLURM jobs with nearby ids never share a port
_MPI_JOB_VARIABLES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "PMI_KVSNAME", "PALS_APID")
_HOST_PATTERN = r"""
    (?:
        [\w.-]                                                          # a character of the name, or
      | \[ [0-9]+ (?: -[0-9]+ )? (?: , [0-9]+ (?: -[0-9]+ )? )* \]      # numbers, such as [007-009,012]
    )+
"""
_HOST_LIST = re.compile(rf"{_HOST_PATTERN} (?: , {_HOST_PATTERN} )*", re.VERBOSE)
_NUMBERS_IN_BRACKETS = re.compile(r"\[(?P<first>[0-9]+)[^\]]*\]")
_TASKS_ON_NODES = re.compile(r"(?P<tasks>[0-9]+)(?:\(x(?P<nodes>[0-9]+)\))?")  # 2(x3): two tasks on each of three nodes


class Address(NamedTuple):
    """Where the store is, and whether the launcher already serves it there."""

    host: str
    port: int
    served: bool


def launcher_name(rank_info: RankInfo, env: Mapping[str, str]) -> str:
    """Name the launcher: none, torchrun, spawn, env, openmpi, pmi, slurm, pals, pmix or external."""
    if rank_info.launcher == "env" and "DT_DIST_SPAWN" in env:
        return "spawn"
    if rank_info.launcher == "env" and "TORCHELASTIC_RUN_ID" in env:
        return "torchrun"
    return rank_info.launcher


def idle_slurm_tasks(rank_info: RankInfo, env: Mapping[str, str]) -> bool:
    """Whether SLURM reserved several tasks and the script was started without a launcher."""
    return rank_info.launcher == "none" and env.get("SLURM_NTASKS", "1").strip() not in ("", "1")


def first_host(nodelist: str) -> str:
    """The first name in a SLURM host list such as ``gpu-[007-009,012],login``."""
    if not _HOST_LIST.fullmatch(nodelist):
        raise RuntimeError(f"Cannot read SLURM_STEP_NODELIST={nodelist!r}. Set MASTER_ADDR to rank 0's host.")
    return _NUMBERS_IN_BRACKETS.sub(r"\g<first>", nodelist).split(",")[0]


def slurm_tasks_here(env: Mapping[str, str]) -> int | None:
    """This node's entry in a list such as ``2(x3),1``."""
    node = int(env.get("SLURM_NODEID") or 0)
    nodes_so_far = 0
    for entry in _TASKS_ON_NODES.finditer(env.get("SLURM_STEP_TASKS_PER_NODE", "")):
        nodes_so_far += int(entry["nodes"] or 1)
        if node < nodes_so_far:
            return int(entry["tasks"])
    return None


def address(rank_info: RankInfo, env: Mapping[str, str], parent_pid: int) -> Address:
    """The store's address. MASTER_ADDR and MASTER_PORT win over what is derived."""
    host = env.get("MASTER_ADDR", "").strip() or _default_host(rank_info, env)
    text = env.get("MASTER_PORT", "").strip()
    if text and not (re.fullmatch("[0-9]{1,5}", text) and 0 < int(text) < 65536):
        raise RuntimeError(f"MASTER_PORT={text!r} is not a port. Set it to a number from 1 to 65535.")
    served = rank_info.launcher == "env" and (
        env.get("TORCHELASTIC_USE_AGENT_STORE") == "True" or "DT_DIST_SPAWN" in env
    )
    return Address(host, int(text) if text else _default_port(rank_info, env, parent_pid), served)


def _default_host(rank_info: RankInfo, env: Mapping[str, str]) -> str:
    if rank_info.launcher == "slurm":
        one_node = env.get("SLURM_STEP_NUM_NODES") == "1"
        return "127.0.0.1" if one_node else first_host(env.get("SLURM_STEP_NODELIST", ""))
    if rank_info.local_world_size == rank_info.world_size:
        return "127.0.0.1"
    raise _unset("MASTER_ADDR", rank_info)


def _default_port(rank_info: RankInfo, env: Mapping[str, str], parent_pid: int) -> int:
    if rank_info.launcher == "slurm":
        return _FIRST_PORT + (int(env.get("SLURM_JOB_ID", 0)) * 101 + int(env["SLURM_STEP_ID"])) % _PORTS
    job = next((env[name] for name in _MPI_JOB_VARIABLES if name in env), None)
    if job is None and rank_info.local_world_size == rank_info.world_size:
        job = str(parent_pid)  # MPICH names no job, but one proxy starts all of a host's ranks
    if job is None or rank_info.launcher == "env":
        raise _unset("MASTER_PORT", rank_info)
    return _FIRST_PORT + zlib.crc32(job.encode()) % _PORTS


def _unset(name: str, rank_info: RankInfo) -> RuntimeError:
    how = {"openmpi": " (mpirun -x MASTER_ADDR=... -x MASTER_PORT=...)", "pmi": " (mpiexec -genv NAME VALUE)"}
    return RuntimeError(
        f"This is rank {rank_info.rank} of {rank_info.world_size}, but {name} is not set. On all ranks, set "
        f"MASTER_ADDR to rank 0's host and MASTER_PORT to a free port there{how.get(rank_info.launcher, '')}."
    )


def gpu_index(local_rank: int, gpus: int, launcher: str) -> int:
    """The GPU for a local rank, out of ``gpus`` visible ones."""
    if local_rank < gpus:
        return local_rank
    if gpus == 1 and launcher not in ("torchrun", "spawn"):  # the scheduler shows each task only its own GPU
        return 0
    raise RuntimeError(
        f"Local rank {local_rank} needs its own GPU, but {gpus} are visible. "
        f"Start at most {gpus} ranks per host, or pass backend='gloo' to run on the CPU."
    )
