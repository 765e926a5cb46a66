import os
import time

import pytest

import dt_dist

from ...ranks import patch


def _slow_leader(rank):
    patch(dt_dist._core.sync.timeouts, "LEAST_SILENCE", 0)
    return dt_dist.run_on_main(lambda: time.sleep(8) or f"from {rank}")


def test_the_leader_may_work_past_the_group_timeout(ranks):
    assert ranks.run(3, _slow_leader, group_timeout=5) == ["from 0"] * 3


def _leaders(rank, folder):
    with pytest.raises(FileNotFoundError, match="rank 0 raised.*absent" if rank else "absent"):
        dt_dist.run_on_main(open, folder / "absent")
    with pytest.raises(RuntimeError, match="barrier needs all ranks, so it cannot be inside run_on_main"):
        dt_dist.run_on_main(dt_dist.barrier)
    for culprit in (0, 2):
        with (
            pytest.raises(ValueError, match="broken" if rank == culprit else f"rank {culprit} raised"),
            dt_dist.main_first(),
        ):
            assert culprit or rank == 0
            if rank == culprit:
                raise ValueError("broken")
    with dt_dist.main_first():
        if rank == 0:
            time.sleep(0.3)
            (folder / "cache").write_text("ready")
        assert (folder / "cache").read_text() == "ready"
    os.environ["LOCAL_RANK"] = str(rank % 2)
    return dt_dist.run_on_main(lambda: rank, local=True)


def test_leaders_results_and_exceptions_reach_all(ranks, tmp_path):
    assert ranks.run(3, _leaders, tmp_path) == [0, 0, 2]
