import shutil
import sys

import torch

import dt_ckpt
import dt_log
import dt_rand

from ..programs import run, script
from .projects import NAMES, source

TWO_COPIES = """
    import builtins, sys
    sys.modules.update(dict.fromkeys(["dt_ckpt", "dt_dist", "dt_log", "dt_rand"]))  # hides the installed ones
    import torch
    from one import dt_ckpt as ckpt1, dt_dist as dist1, dt_log as log1, dt_rand as rand1
    from two import dt_ckpt as ckpt2, dt_dist as dist2, dt_log as log2, dt_rand as rand2

    def main():
        for dist in (dist1, dist2, dist1):
            with dist.Preemption() as preemption:
                assert not preemption.should_stop()
            assert dist.all_gather_object(dist.rank()) == [0, 1]
        meters = log1.MetricLogger()
        meters.update(x=dist2.rank())
        assert torch.equal(rand1.KeyedNoise(0).randn([1]), rand2.KeyedNoise(0).randn([1]))
        means = meters.reduce()
        for step, ckpt in enumerate((ckpt1, ckpt2)):
            with ckpt.Checkpointer("run", {"meters": meters, "rng": rand2.GlobalRNG()}) as checkpointer:
                checkpointer.resume()
                checkpointer.save(step + 1)
        return means

    if __name__ == "__main__":
        real = builtins.print, sys.stdout
        with log1.capture("one"), log2.capture("two"):
            switches = [log1.route_print(), log2.route_print(), log1.Tee("tee1"), log2.Tee("tee2")]
            log1.print0(dist1.spawn(main, 2, backend="gloo", timeout=90))
            for switch in switches:
                switch.close()
        assert sys.stdout is real[1]
        print("plain")
"""


def test_two_copies_in_one_process_and_their_files_under_the_installed_one(tmp_path):
    for copy in ("one", "two"):
        for name in NAMES:
            shutil.copytree(source(name), tmp_path / copy / name)
    line, plain = run([sys.executable, script(tmp_path, TWO_COPIES)], cwd=tmp_path).splitlines()
    assert line.count("script.py:") == 1
    assert line.endswith(": [{'x': 0.5}, {'x': 0.5}]")
    assert plain == "plain"
    for log in ("one/rank0.log", "two/rank0.log", "tee1", "tee2"):
        assert (tmp_path / log).read_text() == line + "\n"
    assert "step-00000002.pt" in run([sys.executable, "-m", "one.dt_ckpt", "ls", "run"], cwd=tmp_path)
    assert "all-reduce: correct" in run([sys.executable, "-m", "two.dt_dist", "doctor"], cwd=tmp_path)
    meters = dt_log.MetricLogger()
    assert dt_ckpt.Checkpointer(tmp_path / "run", {"meters": meters, "rng": dt_rand.GlobalRNG()}).resume() == 2
    assert meters.meters["x"].count == 2  # one from each rank
    assert torch.load(tmp_path / "run/step-00000002.pt", weights_only=True)["step"] == 2
