"""A mirror on MinIO over loopback, which must be on the path."""

import itertools
import os
import shutil
import tempfile
import time
from pathlib import Path

import fsspec
import torch

import dt_ckpt

from ..s3 import s3_server
from .measure import extra_memory, interleave
from .report import Row, bound, compare


def _state(mib):
    return {"model": torch.nn.ParameterList(torch.randn(2**20) for _ in range(mib // 4))}


def _timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def _transfer_rows(folder):
    state, steps, s3 = _state(512), itertools.count(1), fsspec.filesystem("s3")
    options = {"keep_last": 1, "background": True}
    mirrored = dt_ckpt.Checkpointer(folder / "a", state, mirror="s3://runs/a", **options)
    plain = dt_ckpt.Checkpointer(folder / "b", state, **options)

    (folder / "a").mkdir()
    (folder / "a/rank0.log").write_bytes(os.urandom(100_000_000))

    def stall(ckpt):
        with open(folder / "a/rank0.log", "a") as log:
            log.write("one more line\n" * 100)
        elapsed = _timed(lambda: ckpt.save(next(steps)))
        ckpt.wait()
        return elapsed

    with mirrored, plain:
        times = interleave({"ours": lambda: stall(mirrored), "no mirror": lambda: stall(plain)}, 9, before=os.sync)
    (folder / "a/rank0.log").unlink()
    title = "Background save of 512 MiB with a mirror and a log of 100 MB, the loop's stall"
    yield compare(title, times, limit=["no mirror"], within={"no mirror": 1.1})

    def upload():
        ckpt.save(next(steps))
        return _timed(ckpt.wait)

    def bare_upload():
        plain.save(next(steps))
        return _timed(lambda: s3.put_file(str(dt_ckpt.latest(folder / "b").path), "runs/bare"))

    plain = dt_ckpt.Checkpointer(folder / "b", state, keep_last=1)
    with dt_ckpt.Checkpointer(folder / "a", state, mirror="s3://runs/a", keep_last=1) as ckpt, plain:
        times = interleave({"ours": upload, "`put_file`": bare_upload}, 7, before=os.sync)
    yield compare("Upload of 512 MiB, with commit and pruning", times, limit=["`put_file`"], within={"`put_file`": 1.3})

    def wipe():
        shutil.rmtree(folder / "a", ignore_errors=True)
        (folder / "bare").unlink(missing_ok=True)
        os.sync()

    def restore():
        with dt_ckpt.Checkpointer(folder / "a", state, mirror="s3://runs/a") as ckpt:
            assert ckpt.resume()

    cases = {"ours": restore, "`get_file`": lambda: s3.get_file("runs/bare", str(folder / "bare"))}
    times = interleave(cases, 7, before=wipe)
    yield compare("`resume` of 512 MiB on an empty disk", times, limit=["`get_file`"], within={"`get_file`": 1.3})


def _memory(folder, mib):
    state = _state(mib)

    def there_and_back():
        for name in ("here", "there"):
            with dt_ckpt.Checkpointer(folder / f"{name}{mib}", state, mirror=f"s3://runs/{mib}") as ckpt:
                if ckpt.resume() == 0:
                    ckpt.save(1)

    return extra_memory(there_and_back)


def rows():
    if not shutil.which("minio"):
        yield Row("A mirror on S3", "not run: minio is not installed")
        return
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "minio").mkdir()
        with s3_server(Path(name) / "minio") as env:
            os.environ.update(env)
            yield from _transfer_rows(Path(name))
            yield bound("Upload and restore of 2 GiB, extra memory", _memory(Path(name), 2048), 400, "MiB")
