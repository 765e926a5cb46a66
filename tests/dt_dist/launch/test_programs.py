import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

import dt_dist
from dt_dist._commands import cli as _cli

from ...programs import Program, run, script, torchrun
from ...ranks import free_port

HELLO = Path(__file__).with_name("hello.py")
DOCTOR = ["-m", "dt_dist", "doctor", "--backend=gloo"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ([sys.executable, HELLO], "none: sum 1, places [(0, 1)]"),
        ([sys.executable, HELLO, "--spawn"], "spawn: sum 3, places [(0, 2), (1, 2)]"),
        ([*torchrun(2), HELLO], "torchrun: sum 3, places [(0, 2), (1, 2)]"),
        ([sys.executable, *DOCTOR], "all-reduce: correct"),
        ([*torchrun(2), *DOCTOR], "all-reduce: correct\nlatency: "),
    ],
)
def test_launchers(command, expected):
    output = run(command)
    assert expected in output
    assert "Warning" not in output


@pytest.mark.parametrize(
    ("target", "expected"), [([HELLO], "torchrun: sum 6, places [(0, 2), (1, 2), (0, 1)]"), (DOCTOR, "world size 3")]
)
def test_two_torchrun_agents(target, expected):
    agent = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free_port()}"]
    with (
        Program([*agent, "--node-rank=0", "--nproc-per-node=2", *target]) as first,
        Program([*agent, "--node-rank=1", "--nproc-per-node=1", *target]) as second,
    ):
        assert first.wait() == 0, first.output + second.output
        assert second.wait() == 0, first.output + second.output
        assert expected in first.output


def test_torchrun_restarts_on_the_same_store(tmp_path):
    source = """
        import os, dt_dist
        dt_dist.init("gloo", timeout=60)
        dt_dist.barrier()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and dt_dist.rank() == 1:
            os._exit(3)
        print(f"second try {dt_dist.all_gather_object(dt_dist.rank())}")
    """
    assert "second try [0, 1]" in run([*torchrun(2, "--max-restarts=1"), script(tmp_path, source)])


def _own_copy(tensor):
    return tensor.add_(dt_dist.rank()), _cli.main(["doctor"])


def test_spawn_returns_results_and_runs_the_doctor(ranks, capfd):
    size = ranks.fit(2)
    results = dt_dist.spawn(_own_copy, size, torch.zeros(1), timeout=90, backend=ranks.backend)
    assert [(tensor.item(), status) for tensor, status in results] == [(rank, 0) for rank in range(size)]
    assert f"launcher spawn, backend {ranks.backend}" in capfd.readouterr().out


def _fail(how):
    if dt_dist.rank() == 1:
        if how == "raise":
            raise ZeroDivisionError
        os.kill(os.getpid(), how)
    torch.distributed.barrier()


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "(?s)rank 1 raised.*in _fail.*ZeroDivisionError"),
        (signal.SIGKILL, "rank 1 was killed by SIGKILL"),
        pytest.param(40, "rank 1 was killed by signal 40", marks=pytest.mark.optin("chaos")),
    ],
)
def test_spawn_names_the_first_failure(how, message):
    with pytest.raises(dt_dist.RankError, match=message):
        dt_dist.spawn(_fail, 2, how, timeout=90, backend="gloo")
    assert not multiprocessing.active_children()


def test_spawn_has_a_deadline():
    with pytest.raises(dt_dist.RankError, match="ranks 0-1 did not finish"):
        dt_dist.spawn(time.sleep, 2, 600, timeout=0.5, backend="gloo")
    assert not multiprocessing.active_children()


def test_spawned_ranks_end_with_their_parent(tmp_path):
    source = """
        import time, dt_dist
        def main():
            print("running", flush=True)
            time.sleep(600)
        if __name__ == "__main__":
            dt_dist.spawn(main, 1, backend="gloo")
    """
    with Program([sys.executable, script(tmp_path, source)]) as job:
        job.wait_for(lambda: "running" in job.output)
        job.process.kill()
        job.assert_nothing_left()


FSDP_JOB = """
    import torch, dt_dist
    from torch.distributed.fsdp import fully_shard
    world = dt_dist.init("gloo")
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (world.world_size,))
    model = fully_shard(torch.nn.Sequential(torch.nn.Linear(9, 9), torch.nn.Linear(9, 1)), mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        model(torch.ones(2, 9)).sum().backward()
        optimizer.step()
    model[0].weight.full_tensor()
"""


@pytest.mark.optin("chaos")
@pytest.mark.parametrize("launch", range(30))
def test_an_fsdp_script_without_cleanup_exits_with_status_0(tmp_path, launch):
    assert "terminate called" not in run([*torchrun(3), script(tmp_path, FSDP_JOB)])


def test_spawn_passes_a_signal_on_and_keeps_the_ranks_output(tmp_path):
    source = """
        import time, dt_dist
        def main():
            with dt_dist.Preemption() as preemption:
                print("running")
                while not preemption.should_stop():
                    time.sleep(0.01)
            return "saved"
        if __name__ == "__main__":
            print(dt_dist.spawn(main, 2, backend="gloo"))
    """
    with Program([sys.executable, script(tmp_path, source)]) as job:
        job.wait_for(lambda: job.output.count("running") == 2)
        job.process.terminate()
        assert job.wait() == 0
        assert job.output.splitlines()[-1] == "['saved', 'saved']"
