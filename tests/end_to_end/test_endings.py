"""A job ends promptly, with its own status and its last checkpoint."""

import os
import signal
import sys

import pytest

import dt_ckpt

from ..programs import Program, run, script, torchrun, wait_until

SLOW_WRITES = """
    import os, pathlib, sys, time, torch.distributed as dist, dt_ckpt, dt_dist
    from dt_ckpt._checkpointer import saving

    out = pathlib.Path(sys.argv[1])

    def slow_dump(*args, dump=saving.dump, **options):
        (out / "writing").touch()
        time.sleep(1)
        dump(*args, **options)

    saving.dump = slow_dump
    dt_dist.init("gloo")
    ckpt = dt_ckpt.Checkpointer(out, {}, background=True)
    start = ckpt.resume()
"""
LOOP = """
    with {blocks}:
        print(f"running from step {{start}}", flush=True)
        while not preemption.should_stop():
            time.sleep(0.01)
        ckpt.save(start + 7)
        sys.exit(75)
"""
BLOCKS = ["ckpt, dt_dist.Preemption() as preemption", "dt_dist.Preemption() as preemption, ckpt"]


@pytest.mark.parametrize("blocks", BLOCKS)
def test_sigterm_during_the_save_that_sigusr1_asked_for(tmp_path, blocks):
    with Program([sys.executable, script(tmp_path, SLOW_WRITES + LOOP.format(blocks=blocks)), tmp_path]) as job:
        job.wait_for(lambda: "running" in job.output)
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for((tmp_path / "writing").exists)
        job.process.terminate()
        assert job.wait() == 75, job.output
    assert dt_ckpt.latest(tmp_path).step == 7


@pytest.mark.parametrize("signalled", [False, True], ids=["left alone", "sent SIGTERM"])
def test_the_ranks_of_a_killed_torchrun_end_and_free_the_folder(tmp_path, signalled):
    with Program([*torchrun(2), script(tmp_path, SLOW_WRITES + LOOP.format(blocks=BLOCKS[0])), tmp_path]) as job:
        job.wait_for(lambda: job.output.count("running") == 2)
        job.process.kill()
        job.process.wait()
        if signalled:
            for orphan in job.processes():
                os.kill(orphan.pid, signal.SIGTERM)
        wait_until(lambda: not job.processes(), 25)
    with dt_ckpt.Checkpointer(tmp_path, {}) as ckpt:
        assert ckpt.resume() == 0


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("1 / 0", 1),
        ("sys.exit(3)", 3),
        ("try: 1 / 0\n    finally: dt_dist.cleanup()", 1),
    ],
    ids=["exception", "exit", "cleanup in finally"],
)
def test_a_failed_rank_does_not_wait_for_a_teardown_that_blocks(tmp_path, ending, status):
    source = f"""
    dist.destroy_process_group = lambda: time.sleep(3600)  # as under nccl, while another rank's kernel waits
    ckpt.save(1)
    print("kept in the buffer")
    {ending}
    """
    output = run([sys.executable, script(tmp_path, SLOW_WRITES + source), tmp_path], status=status, seconds=60)
    assert "kept in the buffer" in output
    assert dt_ckpt.latest(tmp_path).step == 1


def test_a_clean_job_ends_silently(tmp_path):
    source = SLOW_WRITES + "\n    ckpt.save(1); dist.barrier()\n"
    assert run([sys.executable, "-Werror", script(tmp_path, source), tmp_path]) == ""
    assert dt_ckpt.latest(tmp_path).step == 1
