"""Stores that are full, or lack something. Their errors are injected."""

import errno
import os
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from dt_ckpt._mirror.stores import FolderStore, open_store

from ...ranks import patch
from ..run.test_crashes import Filled
from .jobs import Job, leftovers, steps_in


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("dt_ckpt._mirror.uploads._PAUSES", (0, 0))


def refuse(number):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_mirror_that_was_full_recovers(tmp_path, monkeypatch):
    room, copy = [2], shutil.copyfile

    def copy_if_there_is_room(source, target):
        copy(source, target)
        if len(os.listdir(target.parent)) > room[0]:
            refuse(errno.ENOSPC)()

    monkeypatch.setattr(shutil, "copyfile", copy_if_there_is_room)
    with Job(tmp_path / "a", tmp_path / "m", keep_last=1) as job:
        job.save(1)
        room[0] = 1
        with pytest.raises(OSError, match="No space"):
            job.save(2)
        room[0] = 2
        job.save(3)
    assert (steps_in(tmp_path / "m"), leftovers(tmp_path / "m")) == ([3], set())


def test_a_bucket_that_forbids_deletes_gets_one_copy(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(FolderStore, "delete", refuse(errno.EACCES))
    Job(tmp_path / "a", tmp_path / "m", keep_last=1).save(1, 2, 3).ckpt.close()
    assert (steps_in(tmp_path / "m"), len(os.listdir(tmp_path / "m/data"))) == ([3], 3)
    [line] = capsys.readouterr().err.splitlines()
    assert "does not allow deleting" in line


def test_a_dropped_connection_is_made_again(tmp_path):
    connections = []

    class Fragile(MemoryFileSystem):
        def __init__(self, **options):
            super().__init__(**options)
            connections.append(self)

        def ls(self, *args, **options):
            if self not in connections[-1:] or hasattr(self, "is_dropped"):
                raise OSError("Socket is closed")
            return super().ls(*args, **options)

    fsspec.register_implementation("fragile", Fragile, clobber=True)
    with Job(tmp_path / "a", f"fragile://{tmp_path.name}") as job:
        job.save(1)
        connections[-1].is_dropped = True
        job.save(2)
    assert len(connections) == 2


def test_a_store_that_answers_a_conditional_write_with_not_implemented(tmp_path, monkeypatch):
    pipe_file = MemoryFileSystem.pipe_file

    def write(self, path, data, mode="overwrite"):
        return refuse(errno.ENOSYS)() if mode == "create" else pipe_file(self, path, data)

    monkeypatch.setattr(MemoryFileSystem, "pipe_file", write)
    Job(tmp_path / "a", address := f"memory://{tmp_path.name}").save(1).ckpt.close()
    assert steps_in(address) == [1]
    with pytest.raises(OSError, match="FileExistsError"):
        open_store(address).create("manifests/00000001.json", b"")


@pytest.mark.parametrize("mounted", ["a", "m"])
def test_a_mounted_bucket_with_no_rename_is_refused_at_the_start(tmp_path, monkeypatch, mounted):
    for name in ("link", "rename"):
        real = getattr(os, name)
        monkeypatch.setattr(
            os,
            name,
            lambda a, b, real=real: (refuse(errno.ENOSYS) if f"{tmp_path}/{mounted}/" in str(a) else real)(a, b),
        )
    monkeypatch.setattr(Path, "rename", lambda a, b: os.rename(a, b))  # Python 3.10 has bound the real one
    with Job(tmp_path / "a", tmp_path / "m") as job, pytest.raises(OSError, match="mirror='s3://bucket/run'"):
        job.resume()


def _without_folder_renames(rank, folder):
    rename = os.rename
    patch(os, "rename", lambda a, b: refuse(errno.EMFILE)() if os.path.isdir(a) else rename(a, b))
    patch(Path, "rename", lambda a, b: os.rename(a, b))
    with Filled(False).checkpointer(folder / "plain") as ckpt:
        ckpt.save(ckpt.resume())
    with pytest.raises(OSError, match="mirror='gs://bucket/run'"):
        Filled(True).checkpointer(folder / "sharded").resume()


def test_a_mounted_bucket_that_cannot_rename_folders_takes_no_sharded_run(ranks, tmp_path):
    ranks.run(1, _without_folder_renames, tmp_path)
