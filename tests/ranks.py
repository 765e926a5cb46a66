"""Runs a function on real ranks, with a deadline, independently of dt_dist.

Ranks are forked from a server that has imported torch, so a launch takes a tenth of a second instead of several.
"""

import contextlib
import importlib
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta

import pytest

LAUNCHER_PREFIXES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD", "MASTER_", "TORCHELASTIC_")
LAUNCHER_PREFIXES += ("SLURM_", "OMPI_", "PMI_", "PMIX_", "PALS_")
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    ["pytest", "hypothesis", "sklearn.datasets"]
    + [f"torch.{name}" for name in ("_dynamo", "distributed.checkpoint", "distributed.fsdp", "utils.tensorboard")]
    + ["dt_ckpt._checkpointer.checkpointer", "dt_dist", "dt_log", "dt_rand", "tests.frozen"]  # those that are installed
)


@dataclass
class Outcome:
    value: object = None
    error: str = ""  # the traceback, if the function raised
    status: int = 0
    output: str = ""


def free_port():
    """A port that nothing else will pick: below the range for outgoing connections, in this test process's block."""
    block = 10_000 + 20 * (os.getpid() % 499)
    for port in range(block, block + 20):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(("", port))
            return port
    raise RuntimeError("no free port")


def device():
    """Where a rank keeps its tensors on the backend under test."""
    import torch
    import torch.distributed as dist

    on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def patch(target, name, value):
    """`monkeypatch.setattr` for the rest of a rank's life. Like that, it fails if the name is gone."""
    pytest.MonkeyPatch().setattr(target, name, value)


def zero(*args, **options):
    """A ZeroRedundancyOptimizer. To import that class gives torch's own deprecation warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.distributed.optim import ZeroRedundancyOptimizer
    return ZeroRedundancyOptimizer(*args, **options)


def needs_fsdp(ranks):
    import torch

    if ranks.backend == "gloo" and torch.__version__ < "2.7":
        pytest.skip("FSDP2 does not run on the CPU in this torch")


def send_even_if_alone():
    """A single rank would return early from every call. With this, its payloads go through the backend."""
    for module in ("dt_ckpt._checkpointer.sync.sync", "dt_dist._core.sync.sync"):
        with contextlib.suppress(ImportError):
            sync = importlib.import_module(module)
            patch(sync.Sync, "is_alone", property(lambda self: self.group is None))


def _rank_main(fn, args, rank, size, backend, group_timeout, env, folder, always_send):
    os.setsid()
    os.environ.clear()
    os.environ.update(env, OMP_NUM_THREADS="1")
    log = os.open(folder / f"{rank}.out", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    multiprocessing.set_start_method("fork", force=True)
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    warnings.simplefilter("error")
    warnings.filterwarnings(
        "ignore", "This DataLoader will create|.*is multi-threaded, use of fork|TypedStorage is deprecated"
    )
    warnings.filterwarnings("ignore", "DTensor random operators may not have complete support")  # torch 2.6
    outcome = Outcome()
    try:
        if always_send:
            send_even_if_alone()
        if backend:
            gpu = torch.device("cuda", rank) if backend == "nccl" else None
            if gpu is not None:
                torch.cuda.set_device(gpu)
            timeout = timedelta(seconds=group_timeout)
            dist.init_process_group(backend, rank=rank, world_size=size, timeout=timeout, device_id=gpu)
        outcome.value = fn(rank, *args)
    except BaseException:
        outcome.error = traceback.format_exc()
        (folder / "failed").touch()
    sys.stdout.flush()
    sys.stderr.flush()
    if coverage := "coverage" in sys.modules and sys.modules["coverage"].Coverage.current():
        coverage.save()  # this process will be killed
    (folder / f"{rank}.tmp").write_bytes(pickle.dumps(outcome))
    os.rename(folder / f"{rank}.tmp", folder / f"{rank}.result")
    while True:  # stay, so that a rank which finishes early does not look like a dead one
        signal.pause()  # it returns after any signal, such as that of a loader's worker which has ended


class Ranks:
    def __init__(self, backend, folders, one_gpu=False):
        self.backend = backend
        self._folders = folders
        self._on_gpus = backend == "nccl" or one_gpu

    def over_gloo(self):
        """Any number of ranks, which may share a GPU."""
        return Ranks("gloo", self._folders)

    def fit(self, size, at_least=1):
        """`size` on gloo. On nccl, as many of them as there are GPUs."""
        if not self._on_gpus:
            return size
        import torch

        gpus = torch.cuda.device_count() if self.backend == "nccl" else 1
        if gpus == 0:
            pytest.fail("the nccl backend needs a GPU, and torch sees none")
        if gpus < at_least:
            pytest.skip(f"needs {at_least} GPUs, found {gpus}")
        return min(size, gpus)

    def outcomes(self, size, fn, *args, group=True, group_timeout=60, deadline=90, env=None, until_first=False):
        """Run `fn(rank, *args)` on exactly `size` ranks and report how each one ended.

        With `until_first`, the first rank to raise or die ends the others, as a launcher would.
        """
        self.fit(size, at_least=size)
        folder = self._folders.mktemp("ranks")
        shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": str(size)}
        processes = []
        try:
            for rank in range(size):
                own = {**shared, "RANK": str(rank), "LOCAL_RANK": str(rank), "LOCAL_WORLD_SIZE": str(size)}
                own = {k: v for k, v in {**own, **(env(rank) if env else {})}.items() if v is not None}
                backend = self.backend if group else None
                settings = (rank, size, backend, group_timeout, own, folder, self._on_gpus)
                processes.append(CONTEXT.Process(target=_rank_main, args=(fn, args, *settings)))
                processes[-1].start()
            end = time.monotonic() + deadline
            while busy := [
                r for r, p in enumerate(processes) if p.is_alive() and not (folder / f"{r}.result").exists()
            ]:
                if until_first and ((folder / "failed").exists() or not all(p.is_alive() for p in processes)):
                    time.sleep(0.1)
                    break
                if time.monotonic() > end:
                    output = "\n".join(path.read_text(errors="replace") for path in sorted(folder.glob("*.out")))
                    pytest.fail(f"ranks {busy} still ran after {deadline} s\n{output}")
                time.sleep(0.01)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
        outcomes = []
        for rank, process in enumerate(processes):
            result = folder / f"{rank}.result"
            outcome = pickle.loads(result.read_bytes()) if result.exists() else Outcome(status=process.exitcode)
            outcome.output = (folder / f"{rank}.out").read_text(errors="replace")
            outcomes.append(outcome)
        return outcomes

    def run(self, size, fn, *args, **options):
        """Each rank's result. Fails the test if a rank raised or died."""
        outcomes = self.outcomes(size, fn, *args, until_first=True, **options)
        failures = [
            f"rank {r}, status {o.status}:\n{o.error}{o.output}" for r, o in enumerate(outcomes) if o.error or o.status
        ]
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
        return [outcome.value for outcome in outcomes]
