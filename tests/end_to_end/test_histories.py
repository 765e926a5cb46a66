"""Random histories of one run and its mirror, against a model of what the user meant.

The state is a string with a letter for each step. A rollback continues with the next letter of the alphabet, as a
mended program would give other weights. So of two histories that have forked, the user means the later letter.
"""

import itertools
import os
import random
import shutil
import signal
import time
import traceback
import warnings
import zlib

import pytest

import dt_ckpt
import dt_log
from dt_ckpt._mirror import uploads

from ..dt_ckpt.mirror.jobs import before_each_operation, manifest
from ..dt_log.writers.test_trackers import killer, nothing_leaves_the_machine  # noqa: F401
from ..metric_files import read_jsonl, read_tensorboard
from ..ranks import patch

pytestmark = pytest.mark.cpu_only

REFUSED = 3


def value_of(letters):
    return zlib.crc32(letters.encode()) % 10_000


def job(root, folder, mirror, rng, *, number, back=None, letter=None, steps, ending="close"):
    clock = time.time
    patch(time, "time", lambda: clock() + 2 * number)  # or each start would wait a second for a later event file name
    patch(uploads, "_PAUSES", ())
    state, kill = {"letters": ""}, killer()

    def open_writers():
        mlflow = dt_log.MlflowWriter(folder, tracking_uri=(root / "mlruns").as_uri())
        return [dt_log.JsonlWriter(folder / "metrics.jsonl"), dt_log.TensorBoardWriter(folder), mlflow]

    writers = open_writers() if rng.random() < 0.5 else None
    ckpt = dt_ckpt.Checkpointer(folder, {"state": state}, mirror=mirror, keep_last=2, keep_every=6)
    try:
        start = ckpt.resume(back)
    except ValueError:
        os._exit(REFUSED)
    (root / "resumed").write_text(state["letters"])
    writers, left = writers or open_writers(), itertools.count(rng.randrange(25), -1)

    def interfere(*_):
        if ending == "outage":
            raise ConnectionError
        if ending == "killed in an upload" and next(left) == 0:
            kill()

    before_each_operation(patch, interfere)
    for step in range(start + 1, start + steps + 1):
        state["letters"] += letter or state["letters"][-1:] or "a"
        for writer in writers:
            writer.write(step, {"x": value_of(state["letters"])})
        if step % 2 == 0:
            ckpt.save(step)
    if ending != "close":
        time.sleep(rng.random() / 50)
        kill()
    for each in [*writers, ckpt]:
        each.close()


def in_a_child(work):
    if (pid := os.fork()) == 0:
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    assert status in (0, REFUSED, -signal.SIGKILL)
    return status


def look(root, folder, mirror):
    """The newest letters on the disk and in the mirror, and the checkpoints that keep_every wants in each."""

    def write():  # in a child, since s3fs does not survive a fork
        newest = manifest(mirror)
        on_disk = dt_ckpt.latest(folder)
        letters = [
            dt_ckpt.load(at)["state"]["letters"] if at else ""
            for at in (on_disk and on_disk.path, newest.checkpoints and mirror)
        ]
        kept = {entry.checksum for entry in newest.checkpoints + newest.set_aside if entry.step % 6 == 0}
        (root / "seen").write_text(" ".join([*letters, *kept]))

    in_a_child(write)
    on_disk, in_mirror, *kept = (root / "seen").read_text().split(" ")
    files = [path for path in root.glob("disk*/**/*step-*.pt") if int(path.stem[-8:]) % 6 == 0]
    return on_disk, in_mirror, {*kept, *(zlib.crc32(path.read_bytes()) for path in files)}


def play(root, mirror, seed):
    rng, letters = random.Random(seed), iter("bcdefghijklmnopqrstuvwxyz")
    disks, has_own_work, refusals = [root / "disk0"], set(), 0
    root.mkdir()
    in_a_child(lambda: job(root, disks[0], mirror, rng, number=0, steps=4))
    in_a_child(lambda: job(root, root / "another run", None, rng, number=0, steps=2, letter="z", ending="killed"))
    for number in range(1, 13):
        is_last = number == 12
        if (move := rng.random()) < 0.2:
            disks.append(root / f"disk{number}")  # the old one is as good as wiped, until the job returns to it
        elif move < 0.4:
            disks.append(rng.choice(disks))
        folder = disks[-1]
        on_disk, in_mirror, kept = look(root, folder, mirror)
        uses_mirror = is_last or not on_disk or rng.random() < 0.8
        options = {"number": number, "steps": 70 if is_last else rng.randrange(8)}
        if not is_last:
            options["ending"] = rng.choice(["close", "close", "killed", "killed in an upload", "outage"])
        steps = [found.step for found in dt_ckpt.list_checkpoints(folder)][:-1]
        if steps and not is_last and rng.random() < 0.35 and (not uses_mirror or on_disk.startswith(in_mirror)):
            options |= {"back": rng.choice(steps), "letter": next(letters)}

        def start(folder=folder, mirror=mirror if uses_mirror else None, options=options):
            return in_a_child(lambda: job(root, folder, mirror, random.Random(rng.getstate()[1][-1]), **options))

        print(seed, folder.name, on_disk, in_mirror, uses_mirror, options, flush=True)
        if start() == REFUSED:
            assert folder in has_own_work
            assert look(root, folder, mirror) == (on_disk, in_mirror, kept)
            disks[:] = [disk for disk in disks if disk != folder] + [folder := root / f"disk{number}-moved"]
            on_disk, refusals = "", refusals + 1
            options.pop("back", None), options.pop("letter", None)
            assert start(folder) != REFUSED
        resumed = (root / "resumed").read_text()
        if "back" in options:
            assert resumed == on_disk[: options["back"]]
        elif not uses_mirror:
            assert resumed == on_disk
        elif on_disk.startswith(in_mirror):  # the steps that only the disk has may be run again
            assert resumed in (on_disk, in_mirror)
        else:
            assert resumed == max(on_disk, in_mirror, key=lambda each: (each[-1:], len(each)))
        if "back" in options or not uses_mirror:
            has_own_work.add(folder)
        assert kept <= look(root, folder, mirror)[2]
    assert in_a_child(lambda: job(root, root / "another run", mirror, rng, number=13, steps=2)) == REFUSED

    in_mirror = look(root, folder, mirror)[1]
    expected = [(step, value_of(in_mirror[:step])) for step in range(1, len(in_mirror) + 1)]
    in_a_child(lambda: job(root, root / "last disk", mirror, rng, number=14, steps=0))
    assert read_jsonl(root / "last disk/metrics.jsonl")["x"] == expected
    assert read_tensorboard(root / "last disk")["x"] == expected
    assert read_mlflow(root) == expected
    shutil.rmtree(root)
    return refusals


def read_mlflow(root):
    from mlflow import MlflowClient

    from dt_log._trackers.journal import Journal

    journal, client = Journal(root / "last disk/mlflow-journal.jsonl"), MlflowClient((root / "mlruns").as_uri())
    journal.load()
    [run] = client.search_runs(["0"], f"tags.`dt.id` = '{journal.identity.run_id}'")
    return sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "x"))


def _play(rank, root, mirror, seeds):
    warnings.simplefilter("ignore")
    import mlflow

    mlflow.MlflowClient((root / "warm").as_uri())
    for seed in seeds:
        play(root / str(seed), f"{mirror}-{seed}", seed)


@pytest.mark.parametrize("seeds", [range(2), pytest.param(range(2, 20), marks=pytest.mark.optin("chaos"))], ids=str)
@pytest.mark.timeout(1800)
def test_each_start_resumes_the_right_history_or_raises(ranks, tmp_path, mirror, seeds):
    ranks.over_gloo().run(1, _play, tmp_path, mirror, seeds, group=False, deadline=90 * len(seeds))
