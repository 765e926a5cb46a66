"""Each call in which ranks sync names a rank that is stuck, dead or elsewhere, in a group that other code made."""

import importlib
import os
import re
import shutil
import signal
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import dt_ckpt
import dt_dist
import dt_log
from dt_ckpt._checkpointer import saving
from dt_ckpt._checkpointer.sync import requests, sync, timeouts

from ..programs import run, script, torchrun, wait_until
from ..ranks import device, patch

CALLS = {
    "save": "save",
    "resume": "resume",
    "wait": "wait",
    "reduce": "reduce",
    "track": "track",
}


class Job:
    """A run between two steps, on a machine without dt_dist."""

    def __init__(self, folder, log=dt_log):
        sys.modules["dt_dist"] = None
        self.meters = log.MetricLogger()
        self.ckpt = dt_ckpt.Checkpointer(folder, {"x": torch.ones(1)}, background=True)
        self.ckpt.save(1)
        wait_until(lambda: "dt-checkpoint" not in [thread.name for thread in threading.enumerate()])
        self.resume, self.wait, self.reduce = self.ckpt.resume, self.ckpt.wait, self.meters.reduce
        dist.barrier()

    def save(self):
        self.ckpt.save(2)

    def track(self):
        list(self.meters.track(range(1), sync=True))

    def error_of(self, call):
        with pytest.raises(RuntimeError) as caught:
            getattr(self, call)()
        return str(caught.value)


def set_timeout(seconds):
    setter = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout  # public since torch 2.14
    setter(timedelta(seconds=seconds))


def _stuck(rank, folder, call):
    job = Job(folder)
    set_timeout(1)
    return job.error_of(call) if rank != 1 else None


@pytest.mark.parametrize("call", CALLS)
def test_a_stuck_rank(ranks, tmp_path, call):
    for error in ranks.run(3, _stuck, tmp_path, call)[::2]:
        assert re.match(rf"{re.escape(CALLS[call])}.*: rank 1 \(on .+\) did not arrive within \d+ s", error)


def _dead(rank, folder, call):
    job = Job(folder)
    if rank == 1:
        time.sleep(0.2)  # until the others have left the barrier
        os.kill(os.getpid(), signal.SIGKILL)
    return job.error_of(call)


@pytest.mark.parametrize("call", CALLS)
def test_a_dead_rank(ranks, tmp_path, call):
    for outcome in ranks.outcomes(3, _dead, tmp_path, call, group_timeout=600)[::2]:
        assert re.match(rf"{re.escape(CALLS[call])}.*: rank 1 \(on .+\) died or exited", outcome.value or ""), outcome


def _elsewhere(rank, folder, call, vendored):
    log = dt_log
    if vendored:
        sys.path.insert(0, str(folder))
        log = importlib.import_module("third_party.dt_log")
    errors = {}
    for other in sorted(CALLS.keys() - {call}):
        job = Job(folder / other, log)
        errors[other] = job.error_of(other if rank == 2 else call)
    job.save()  # the group still works
    job.ckpt.close()
    return errors


@pytest.mark.parametrize(("call", "vendored"), [*((call, False) for call in CALLS), ("save", True), ("track", True)])
def test_a_rank_in_any_other_call(ranks, tmp_path, call, vendored):
    if vendored:
        shutil.copytree(Path(dt_log.__file__).parent, tmp_path / "third_party" / "dt_log")
    for errors in ranks.run(3, _elsewhere, tmp_path, call, vendored):
        assert len(errors) == len(CALLS) - 1
        for other, error in errors.items():
            assert re.search(
                rf"{re.escape(CALLS[call])}\S* on ranks 0-1 but {re.escape(CALLS[other])}\S* on rank 2", error
            )


def _saves_alone(rank, folder):
    patch(timeouts, "NOTICE_SECONDS", 0.5)
    job = Job(folder)
    if rank == 2:
        wait_until(lambda: "has waited" in (folder / "seen").read_text() if (folder / "seen").exists() else False)
        time.sleep(2.5)
    elif rank == 0:
        report = timeouts.report_the_wait
        patch(timeouts, "report_the_wait", lambda *args: (report(*args), (folder / "seen").write_text("has waited")))
    job.save()
    job.ckpt.close()


def test_a_long_wait_is_reported_once(ranks, tmp_path):
    output = "".join(outcome.output + outcome.error for outcome in ranks.outcomes(3, _saves_alone, tmp_path))
    [line] = [line for line in output.splitlines() if "rank 2" in line or "ranks 1-2" in line]
    assert re.match(r"dt: save has waited \d+ s for .*2 \(on .+\)\. All ranks must make this call.*if rank == 0", line)


def _frozen_host(rank, folder, call):
    patch(requests, "LEAST_TIMEOUT", 1)
    patch(requests, "NOTICE_SECONDS", 0.5)
    job, pids = Job(folder), [None, None]
    dist.all_gather_object(pids, os.getpid())
    set_timeout(2)
    if rank == 1:
        os.kill(pids[0], signal.SIGSTOP)
        try:
            return job.error_of(call)
        finally:
            os.kill(pids[0], signal.SIGCONT)


@pytest.mark.parametrize("call", ["save", "reduce"])
def test_a_frozen_store_host(ranks, tmp_path, call):
    _, outcome = ranks.over_gloo().outcomes(2, _frozen_host, tmp_path, call)
    assert re.match(rf"{call}: rank 0 \(on 127.0.0.1\), which serves the store, does not answer", outcome.value)
    assert outcome.output.count("Still waiting") == 1


def _host_that_stalls(rank):
    dt_dist.barrier()
    dist.all_gather_object(pids := [None, None], os.getpid())
    if rank == 0:
        return dt_dist.barrier(timeout=60)
    os.kill(pids[0], signal.SIGSTOP)
    threading.Timer(5.5, os.kill, (pids[0], signal.SIGCONT)).start()
    return dt_dist.barrier(timeout=2)


def test_a_short_timeout_outlasts_a_lost_dns_packet_at_the_store(ranks):
    assert ranks.over_gloo().run(2, _host_that_stalls) == [None, None]


def _slow_write(rank, folder, background):
    dump = saving.dump
    patch(saving, "dump", lambda *args, **options: (time.sleep(5), dump(*args, **options)))
    patch(timeouts, "LEAST_SILENCE", 0)
    patch(timeouts, "NOTICE_SECONDS", 2)
    patch(timeouts, "report_the_wait", None)  # work is not reported
    dist.barrier()
    set_timeout(2.5)
    with dt_ckpt.Checkpointer(folder, {}, background=background) as ckpt:
        ckpt.save(1)
    return dt_ckpt.latest(folder).step


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
def test_a_slow_write_is_no_timeout(ranks, tmp_path, background):
    assert ranks.run(3, _slow_write, tmp_path, background) == [1, 1, 1]


def _interrupted(rank, folder):
    job = Job(folder)
    if rank == 0:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            job.save()
    elif rank == 1:
        assert "rank 0 was interrupted while it waited for" in job.error_of("save")


def test_ctrl_c_ends_the_wait_on_all(ranks, tmp_path):
    ranks.run(3, _interrupted, tmp_path, group_timeout=600)


def _count(rank, folder, sharded, background):
    table = torch.ones(6, device=device())
    if sharded:
        table = distribute_tensor(table, init_device_mesh(device().type, (dist.get_world_size(),)), [Shard(0)])
    ckpt = dt_ckpt.Checkpointer(folder, {"table": table}, per_rank={"own": [rank]}, background=background)
    store = sync.Sync("").state.connection.store
    written, append = [], dist.PrefixStore.append
    patch(dist.PrefixStore, "append", lambda self, key, text: (written.append(text), append(self, key, text))[1])
    store.check(["dt"])  # a write gets no answer, so without this a rank's registration could arrive after the count
    dist.all_reduce(torch.zeros(1, device=device()))  # the backend may use the store to connect
    keys = store.num_keys()
    dist.barrier()
    ckpt.save(1)
    ckpt.wait()
    ckpt.resume()
    dist.barrier()
    assert store.num_keys() == keys
    return tuple(sum(f'"call": "{call}"' in text for text in written) for call in ("save", "resume"))


@pytest.mark.parametrize("background", [False, True], ids=["blocking", "background"])
@pytest.mark.parametrize("sharded", [False, True], ids=["file", "sharded"])
def test_saving_and_resuming_take_few_syncs_and_leave_no_keys(ranks, tmp_path, sharded, background):
    [(saves, resumes)] = set(ranks.run(ranks.fit(3), _count, tmp_path, sharded, background))
    assert 0 < saves <= 5
    assert 0 < resumes <= 6


def _mpi(rank, folder):
    patch(dist, "get_backend", lambda group=None: "mpi")
    patch(sync.groups, "group_store", None)
    patch(sync.groups.socket, "gethostname", lambda: "127.0.0.1")
    with dt_ckpt.Checkpointer(folder, {}, per_rank={"own": (own := [rank])}) as ckpt:
        ckpt.save(1)
        own.clear()
        return ckpt.resume(), own


def test_a_backend_without_a_store_gets_one(ranks, tmp_path):
    assert ranks.run(2, _mpi, tmp_path) == [(1, [0]), (1, [1])]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="needs TORCH_GLOO_LAZY_INIT")
def test_torchrun_restarts_a_script_that_makes_its_own_group(tmp_path):
    source = """
        import os, sys, torch.distributed as dist, dt_ckpt, dt_log, dt_rand
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        dist.init_process_group("gloo")
        dt_rand.seed_everything(None)
        with dt_ckpt.Checkpointer(sys.argv[1], {}) as ckpt:
            for step in range(ckpt.resume(), 3):
                if (attempt, step, dist.get_rank()) == ("0", 1, 1):
                    os._exit(3)
                ckpt.save(step + 1)
        print(f"attempt {attempt} ended")
        dist.destroy_process_group()
    """
    env = {"TORCH_GLOO_LAZY_INIT": "1"}  # or gloo itself may read the dead ranks' addresses from the store
    output = run([*torchrun(2, "--max-restarts=1"), script(tmp_path, source), tmp_path], env=env)
    assert output.count("attempt 1 ended") == 2
    assert dt_ckpt.latest(tmp_path).step == 3


def _only_rank_0_has_a_checkpointer(rank, folder):
    if rank == 0:
        assert dt_ckpt.Checkpointer(folder, {}, read_only=True).best is None
    meters = dt_log.MetricLogger()
    meters.update(x=rank)
    return meters.reduce()


def test_meters_use_the_sync_only_once_all_ranks_have_it(ranks, tmp_path):
    assert ranks.run(2, _only_rank_0_has_a_checkpointer, tmp_path, group_timeout=10) == [{"x": 0.5}] * 2


def _late_for_the_roll_call(rank, folder):
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    ckpt = dt_ckpt.Checkpointer(folder, {})
    set_timeout(1)
    if rank != 2:
        with pytest.raises(RuntimeError, match="resume: rank 2 did not arrive"):
            ckpt.resume()
        (folder.parent / f"{rank} gave up").touch()
    wait_until(lambda: len(list(folder.parent.glob("* gave up"))) == 2)
    set_timeout(60)
    ckpt.save(ckpt.resume() + 1)
    return ckpt.resume()


def test_the_first_call_under_torchrun_names_a_late_rank_and_can_be_repeated(ranks, tmp_path):
    assert ranks.run(3, _late_for_the_roll_call, tmp_path / "run") == [1, 1, 1]
