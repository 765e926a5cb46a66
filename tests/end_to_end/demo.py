"""The demo: train on two ranks, again with a SIGKILL, finish that on two and on one, and check a script."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from ..programs import ROOT, Program, torchrun

EXAMPLE = ROOT / "docs" / "examples" / "train_digits.py"
FORGETFUL = EXAMPLE.with_name("train_without_dt.py")


def train(out, steps, kill_after=None, ranks=2):
    """Shows the run's output as it comes, and returns the weights' hash."""
    flags = [
        f"--out={out}",
        f"--steps={steps}",
        f"--save-every={steps // 5}",
        f"--log-every={steps // 10}",
        "--backend=gloo",
    ]
    with Program([*torchrun(ranks), EXAMPLE, *flags]) as job:
        shown = 0

        def over():
            nonlocal shown
            ended, output = job.process.poll() is not None, job.output
            print(output[shown:], end="", flush=True)
            shown = len(output)
            return ended or f"step {kill_after}/" in output

        job.wait_for(over, seconds=600)
        if kill_after and job.process.poll() is None:
            job.kill()
            print("*** SIGKILL to torchrun and both ranks ***")
            return None
        if job.wait() or kill_after:
            raise SystemExit(f"The run ended with status {job.wait()}.")
        job.assert_nothing_left()
        return re.search(r"weights sha256: (\w+)", job.output)[1]


def kill_and_resume(folder, steps=1000):
    unbroken, killed, moved = (folder / name for name in ("unbroken", "killed", "moved"))
    for earlier in (unbroken, killed, moved):
        shutil.rmtree(earlier, ignore_errors=True)
    print("1. An unbroken run on 2 ranks")
    hashes = {"unbroken": train(unbroken, steps)}
    print("\n2. The same command, killed mid-epoch")
    train(killed, steps, kill_after=steps // 2)
    shutil.copytree(killed, moved)
    print("\n3. The same command again")
    hashes["resumed on 2 ranks"] = train(killed, steps)
    print("\n4. A copy of the killed run, finished on 1 rank")
    hashes["resumed on 1 rank"] = train(moved, steps, ranks=1)
    print("", *(f"{name:>18}: {digest}" for name, digest in hashes.items()), sep="\n")
    are_equal = len(set(hashes.values())) == 1
    print("The weights are the same, bit for bit." if are_equal else "The weights DIFFER.")
    return int(not are_equal)


def main(folder):
    status = kill_and_resume(folder)
    print("\n5. dt-ckpt check, on a script with no dt in it", flush=True)
    check = [sys.executable, "-m", "dt_ckpt", "check", "--resume-with=--resume", "--"]
    found_it = subprocess.call([*check, sys.executable, FORGETFUL, "--out={out}"]) == 1
    tensorboard = Path(sys.executable).with_name("tensorboard")
    print(f"\nThe digits: {folder / 'killed' / 'samples.png'}\nThe curves: {tensorboard} --logdir {folder}")
    return status or int(not found_it)


if __name__ == "__main__":
    sys.exit(main(Path("runs/demo")))
