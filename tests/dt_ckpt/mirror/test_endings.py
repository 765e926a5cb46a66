"""Jobs that are killed, or exit, while they upload."""

import itertools
import os
import signal
import sys
import time

import pytest
import torch

from ...programs import python
from ...ranks import free_port, patch
from ..run.test_crashes import FORMATS, Filled
from .jobs import before_each_operation, leftovers, steps_in

pytestmark = pytest.mark.cpu_only


def _check_then_crash(rank, root, mirror, sharded, count):
    state = Filled(sharded)
    if count:
        with state.checkpointer(root / f"after{count}", keep_last=1, mirror=f"{mirror}-{count - 1}") as ckpt:
            (root / f"{count - 1}.found").write_text(repr((ckpt.resume(), state.get())))
            ckpt.save(9)
        assert not leftovers(f"{mirror}-{count - 1}")
    with state.checkpointer(root / str(count), keep_last=1, mirror=f"{mirror}-{count}") as ckpt:
        for step in (1, 2, 3):
            if step == 3:
                left = itertools.count(count, -1)
                before_each_operation(patch, lambda *_, left=left: next(left) or os.kill(os.getpid(), signal.SIGKILL))
            state.set(step)
            ckpt.save(step)
            ckpt.wait()


@FORMATS
def test_a_kill_at_every_remote_operation(ranks, tmp_path, mirror, sharded):
    for count in itertools.count():
        [outcome] = ranks.outcomes(1, _check_then_crash, tmp_path, mirror, sharded, count)
        assert not outcome.error, outcome.error
        if outcome.status == 0:
            break
    found = [(tmp_path / f"{number}.found").read_text() for number in range(count)]
    assert [key for key, _ in itertools.groupby(found)] == ["(2, 2)", "(3, 3)"]


def _preempted(rank, folder, mirror, background):
    before_each_operation(patch, lambda name, *_: name == "upload" and time.sleep(0.5))
    with pytest.raises(SystemExit), Filled(False).checkpointer(folder, mirror=mirror, background=background) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        list(torch.utils.data.DataLoader(range(2), num_workers=1))  # forks during the upload
        sys.exit(75)
    return steps_in(mirror)


@pytest.mark.parametrize("background", [False, True])
def test_no_rank_leaves_before_the_upload_has_ended(ranks, tmp_path, mirror, background):
    assert ranks.over_gloo().run(2, _preempted, tmp_path / "a", mirror, background) == [[1], [1]]


def _fenced(rank, folder, mirror):
    from dt_ckpt._mirror.protocol import Mirror
    from dt_ckpt._mirror.stores import open_store

    ckpt = Filled(False).checkpointer(folder, mirror=mirror)
    ckpt.resume()
    if rank == 0:
        Mirror(open_store(mirror)).claim()
    ckpt.save(1)
    for call in (ckpt.wait, lambda: ckpt.save(2)):
        with pytest.raises(RuntimeError, match="A newer job"):
            call()


def test_all_ranks_learn_that_they_are_fenced_off(ranks, tmp_path, mirror):
    ranks.over_gloo().run(2, _fenced, tmp_path / "a", mirror)


def test_a_script_that_never_closes_still_uploads(tmp_path, mirror):
    source = "import sys, dt_ckpt; dt_ckpt.Checkpointer(sys.argv[1], {}, background=True, mirror=sys.argv[2]).save(1)"
    assert python(source, tmp_path / "a", mirror) == ""
    assert steps_in(mirror) == [1]


@pytest.mark.parametrize("mishap", ["os.rename(mirror, mirror + '-away')", "Mirror(open_store(mirror)).claim()"])
def test_a_last_save_that_misses_the_mirror_fails_a_script_that_never_closes(tmp_path, mishap):
    source = f"""
        import os, sys, dt_ckpt
        from dt_ckpt._mirror import uploads
        from dt_ckpt._mirror.protocol import Mirror
        from dt_ckpt._mirror.stores import open_store

        uploads._PAUSES, mirror = (), sys.argv[1] + "/mirror"
        ckpt = dt_ckpt.Checkpointer(sys.argv[1] + "/run", {{}}, mirror=mirror)
        ckpt.resume()
        {mishap}
        ckpt.save(1)
    """
    assert "the last checkpoint is not in the mirror" in python(source, tmp_path, status=1)


@pytest.mark.optin("servers")
@pytest.mark.parametrize("mistake", ["secret", "bucket", "endpoint"])
def test_s3_mistakes_fail_at_the_start(tmp_path, minio, mistake):
    env = {**minio, "AWS_MAX_ATTEMPTS": "1"}
    if mistake == "secret":
        env["AWS_SECRET_ACCESS_KEY"] = "hunter2"
    if mistake == "endpoint":
        env["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{free_port()}"
    address = "s3://absent/run" if mistake == "bucket" else "s3://runs/run"
    source = "import sys, dt_ckpt; dt_ckpt.Checkpointer(sys.argv[1], {}, mirror=sys.argv[2]).resume()"
    output = python(source, tmp_path, address, env=env, status=1)
    assert f"OSError: Cannot use the mirror {address}" in output
    assert "hunter2" not in output
