import itertools
import multiprocessing
import os
import re
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch.distributed as dist

import dt_dist

from ...programs import Program, script, torchrun, wait_until


def _loop(rank, number, lockstep):
    before = signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)
    with dt_dist.Preemption(time_limit=0.5 if number is None and rank == 0 else None) as preemption:
        for step in itertools.count():
            dist.barrier() if lockstep else time.sleep(0.001 * (rank + 1))
            if number and (rank, step) == (dist.get_world_size() - 1, 20):
                os.kill(os.getpid(), number)
            if preemption.should_stop():
                break
        assert preemption.should_stop()
    assert (signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGUSR1)) == before
    return step


@pytest.mark.parametrize("lockstep", [True, False])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, None])
def test_all_ranks_stop_at_the_same_step(ranks, number, lockstep):
    [step] = set(ranks.run(ranks.fit(3), _loop, number, lockstep))
    if number and lockstep:
        assert step in (20, 21)


def _late_signal(rank):
    with dt_dist.Preemption() as preemption:
        if rank == 1:
            dist.barrier()
            os.kill(os.getpid(), signal.SIGTERM)
        answers = [preemption.should_stop() for _ in range(3)]
    if rank == 0:
        dist.barrier()
    return answers


def test_a_signal_after_another_rank_has_finished(ranks):
    assert ranks.run(2, _late_signal) == [[False] * 3] * 2


def _peer_dies(rank, victim):
    with dt_dist.Preemption() as preemption:
        pids = dt_dist.all_gather_object(os.getpid())
        dt_dist.barrier()
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        wait_until(lambda: not psutil.pid_exists(pids[victim]))
        os.kill(os.getpid(), signal.SIGTERM)
        while not preemption.should_stop():
            time.sleep(0.01)


@pytest.mark.parametrize(("victim", "message"), [(2, "rank 2 .*did not answer the request"), (0, "the store is gone")])
def test_a_signal_after_a_rank_has_died(ranks, victim, message):
    outcomes = ranks.outcomes(3, _peer_dies, victim, group_timeout=600)
    assert [bool(re.search(message, outcome.error)) for outcome in outcomes] == [rank != victim for rank in range(3)]


def _forked_child(rank):
    with dt_dist.Preemption(), dt_dist.Preemption():
        ready = multiprocessing.Event()
        child = multiprocessing.Process(target=lambda: (ready.set(), sum(itertools.count())))
        child.start()
        ready.wait()
        time.sleep(0.2)  # until it is in C code, which runs no signal handler of Python's
        child.terminate()
        child.join(10)
        status = child.exitcode
        child.kill()
    return status


def test_forked_children_can_still_be_terminated(ranks):
    assert ranks.run(1, _forked_child) == [-signal.SIGTERM]


def test_misuse():
    with pytest.raises(RuntimeError, match="needs an open block"):
        dt_dist.Preemption().should_stop()
    with pytest.raises(ValueError, match="time_limit must be a positive"):
        dt_dist.Preemption(time_limit="1h")


LOADER_JOB = """
    import pathlib, sys, time, torch, dt_dist

    if __name__ == "__main__":
        out = pathlib.Path(sys.argv[1])
        world = dt_dist.init("gloo")
        batches = iter(torch.utils.data.DataLoader(
            range(10**7), num_workers=2, worker_init_fn=dt_dist.shield_worker, multiprocessing_context=sys.argv[2]
        ))
        with dt_dist.Preemption() as preemption:
            for step, batch in enumerate(batches):
                dt_dist.all_reduce(batch)
                if step == 10:
                    (out / f"running{world.rank}").touch()
                if preemption.should_stop():
                    break
            time.sleep(0.5)  # the save
            assert [next(batches).item() for _ in range(20)][-1] == step + 20
            (out / f"saved{world.rank}").write_text(str(step))
"""


@pytest.mark.parametrize(("size", "context"), [(2, "fork"), (1, "spawn"), (1, "forkserver")])
def test_sigterm_to_everything_with_loader_workers(tmp_path, size, context):
    launcher = torchrun(size) if size > 1 else [sys.executable]
    with Program([*launcher, script(tmp_path, LOADER_JOB), tmp_path, context]) as job:
        job.wait_for(lambda: len(list(tmp_path.glob("running*"))) == size)
        os.killpg(job.process.pid, signal.SIGTERM)
        status = job.wait(25)  # under torchrun's 30 s, after which it kills
        assert size > 1 or status == 0, job.output
        steps = [path.read_text() for path in tmp_path.glob("saved*")]
        assert len(steps) == size, job.output
        assert len(set(steps)) == 1, job.output
        job.assert_nothing_left()


def _under_submitit(rank):
    events = []
    signal.signal(signal.SIGUSR2, lambda *args: events.append("requeued"))
    with dt_dist.Preemption(signals=[signal.SIGUSR2, signal.SIGTERM]) as preemption:
        signal.raise_signal(signal.SIGUSR2)
        wait_until(preemption.should_stop)
        events.append("saved")
    signal.raise_signal(signal.SIGUSR2)
    return events


def test_the_recipe_for_submitit(ranks):
    assert ranks.run(1, _under_submitit) == [["saved", "requeued"]]


def test_a_time_limit_works_in_a_thread():
    def loop(**options):
        with dt_dist.Preemption(**options) as preemption:
            wait_until(preemption.should_stop)
        return "stopped"

    with ThreadPoolExecutor() as pool:
        assert pool.submit(loop, time_limit=0.05).result() == "stopped"
        with pytest.raises(ValueError, match="needs a time_limit"):
            pool.submit(loop).result()
