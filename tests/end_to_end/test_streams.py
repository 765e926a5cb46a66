"""The recipes of docs/streams.md with their real libraries, and a stream whose workers are preempted."""

import importlib.metadata
import importlib.util
import itertools
import json
import os
import random
import re
import signal
import sys

import pytest

import dt_ckpt
import dt_rand

from ..programs import ROOT, Program, script
from .test_data_libraries import OFFLINE

pytestmark = pytest.mark.cpu_only

FILES, RECORDS = 4, 12


def _parquet_files(folder):
    import pyarrow as pa
    import pyarrow.parquet as pq

    files = [folder / f"{number}.parquet" for number in range(FILES)]
    for number, file in enumerate(files):
        pq.write_table(pa.table({"json": range(number * RECORDS, (number + 1) * RECORDS)}), file, row_group_size=6)
    return {"files": files}


def _tar_files(folder):
    import webdataset as wds

    files = [folder / f"{number}.tar" for number in range(FILES)]
    for number, file in enumerate(files):
        with wds.TarWriter(str(file)) as tar:
            for record in range(number * RECORDS, (number + 1) * RECORDS):
                tar.write({"__key__": str(record), "json": json.dumps(record).encode()})
    return {"files": files}


def _streaming_dataset(folder):
    import datasets

    files = [folder / f"{number}.jsonl" for number in range(FILES)]
    for number, file in enumerate(files):
        file.write_text("".join(f'{{"json": {number * RECORDS + record}}}\n' for record in range(RECORDS)))
    options = {"split": "train", "streaming": True, "cache_dir": str(folder / "cache")}
    return {"dataset": datasets.load_dataset("json", data_files=list(map(str, files)), **options)}


def _follow(rank, recipe, make_data, folder):
    names = {"random": random, **make_data(folder)}
    exec(re.findall(r"(?ms)^```py\n(.*?)^```", (ROOT / "docs/streams.md").read_text())[recipe], names)

    def loader(**options):
        stream = dt_rand.Stream(names["shards"], names["read"], lanes=2)
        return dt_rand.step_loader(stream, 4, seed=0, collate_fn=lambda rows: [row["json"] for row in rows], **options)

    stopped, resumed = loader(num_workers=2), loader(num_workers=2)
    batches = list(itertools.islice(stopped, 5))
    resumed.load_state_dict(stopped.state_dict())
    return list(itertools.islice(loader(), 24)), batches + list(itertools.islice(resumed, 19))


@pytest.mark.parametrize(
    ("recipe", "make_data", "library"),
    [
        (0, _parquet_files, "pyarrow"),
        pytest.param(1, _tar_files, "webdataset", marks=pytest.mark.optin("libraries")),
        (2, _streaming_dataset, "datasets"),
    ],
)
def test_a_recipe_shuffles_reads_everything_and_resumes_with_workers(ranks, tmp_path, recipe, make_data, library):
    if not importlib.util.find_spec(library):
        pytest.skip(f"{library} is not installed")
    if library == "datasets" and int(importlib.metadata.version(library).split(".")[0]) < 3:
        pytest.skip("the lowest requests brings a datasets whose streams cannot be sharded")
    [(unbroken, resumed)] = ranks.run(1, _follow, recipe, make_data, tmp_path, group=False, env=lambda _: OFFLINE)
    assert resumed == unbroken
    epochs = [list(itertools.chain(*unbroken[first : first + 12])) for first in (0, 12)]
    assert [sorted(epoch) for epoch in epochs] == [list(range(FILES * RECORDS))] * 2
    assert any(first > second for batch in unbroken for first, second in [batch[:2]])


PREEMPTED = """
    import pathlib, sys, time, dt_ckpt, dt_dist, dt_rand

    out = pathlib.Path(sys.argv[1])
    stream = dt_rand.Stream([10**8, 10**9], range, lanes=2)
    loader = dt_rand.step_loader(stream, 2, seed=0, num_workers=2, worker_init_fn=dt_dist.shield_worker)
    if __name__ == "__main__":  # from Python 3.14 on, the workers import this file
        with dt_ckpt.Checkpointer(out, {"loader": loader}) as ckpt, dt_dist.Preemption() as preemption:
            steps_left = 20  # more than the workers have read ahead
            for step, batch in enumerate(loader, ckpt.resume()):
                assert batch.tolist() == [step, step]
                (out / "running").touch()
                steps_left -= preemption.should_stop()
                if not steps_left:
                    ckpt.save(step + 1)
                    break
"""


def test_the_workers_outlive_a_signal_to_the_whole_job(tmp_path):
    with Program([sys.executable, script(tmp_path, PREEMPTED), tmp_path / "run"]) as job:
        job.wait_for((tmp_path / "run" / "running").exists)
        os.killpg(job.process.pid, signal.SIGTERM)
        assert job.wait(25) == 0, job.output
        job.assert_nothing_left()
    saved = dt_ckpt.load(tmp_path / "run")
    assert saved["loader"]["step"] == dt_ckpt.latest(tmp_path / "run").step >= 20
