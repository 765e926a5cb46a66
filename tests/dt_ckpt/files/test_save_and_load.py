import argparse
import collections
import contextlib
import datetime
import errno
import hashlib
import os
import pathlib
import pickle
import random
import types
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

import dt_ckpt
from dt_ckpt import CorruptCheckpointError
from dt_ckpt._torch_files.single_file import load_file
from dt_ckpt._torch_files.zip import reader as _zip

from ...disks import full_disk

WEIGHTS = {"a": torch.arange(1.0, 5.0), "b": torch.arange(5, 8)}


def equal(loaded, expected=WEIGHTS):
    return loaded.keys() == expected.keys() and all(torch.equal(loaded[key], expected[key]) for key in expected)


def rezip(path, compression=zipfile.ZIP_STORED, edit=lambda data: data):
    with zipfile.ZipFile(path) as source:
        members = {name: source.read(name) for name in source.namelist()}
    with zipfile.ZipFile(path, "w", compression) as target:
        target.writestr("archive/", "")
        for name, data in members.items():
            target.writestr(name, edit(data))


@pytest.fixture
def path(tmp_path):
    dt_ckpt.save(WEIGHTS, tmp_path / "w.pt")
    return tmp_path / "w.pt"


@pytest.mark.parametrize("bits_per_byte", [1, pytest.param(8, marks=pytest.mark.optin("chaos"))])
def test_every_flipped_bit_is_harmless_or_damage(path, bits_per_byte):
    original, damaged = path.read_bytes(), 0
    with open(path, "r+b", buffering=0) as file:
        for index, byte in enumerate(original):
            for bit in random.Random(index).sample(range(8), bits_per_byte):
                os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), index)
                try:
                    assert dt_ckpt.verify(path), (index, bit)
                except CorruptCheckpointError:
                    damaged += 1
                    with pytest.raises(CorruptCheckpointError):
                        dt_ckpt.load(path)
                else:
                    assert equal(dt_ckpt.load(path)), (index, bit)
            os.pwrite(file.fileno(), bytes([byte]), index)
    assert 0 < damaged < bits_per_byte * len(original)


def test_every_truncation_is_damage(path):
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        for check in (dt_ckpt.verify, dt_ckpt.load):
            with pytest.raises(CorruptCheckpointError, match="w.pt"):
                check(path)


def test_files_without_crcs_are_unverifiable_and_ours_always_have_them(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(WEIGHTS, path)
        assert dt_ckpt.verify(path) is False
        assert equal(dt_ckpt.load(path))
        dt_ckpt.save(WEIGHTS, path)
        assert dt_ckpt.verify(path) is True
        assert not torch.serialization.get_crc32_options()
    finally:
        torch.serialization.set_crc32_options(True)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_rezipped_file_loads_right_also_under_mmap(path, compression, monkeypatch):
    monkeypatch.setattr(_zip, "CHUNK", 7)
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # 64-bit fields, as in a file over 4 GiB
    rezip(path, compression)
    assert dt_ckpt.verify(path)
    assert equal(load_file(path, mmap=True))


def test_cuda_tagged_storages(path):
    rezip(path, edit=lambda data: data.replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:7"))
    assert b"cuda:7" in path.read_bytes()
    assert equal(dt_ckpt.load(path))
    assert dt_ckpt.load(path, map_location="meta")["a"].is_meta


def test_legacy_files(path):
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)
    assert dt_ckpt.verify(path) is False
    try:
        torch.load(path, weights_only=True)
        trust = False
    except pickle.UnpicklingError:  # the newest torch has no safe reader for this format
        trust = True
        with pytest.raises(pickle.UnpicklingError, match="trust=True"):
            dt_ckpt.load(path)
    assert equal(dt_ckpt.load(path, trust=trust))
    for size in reversed(range(path.stat().st_size)):
        os.truncate(path, size)
        with pytest.raises(CorruptCheckpointError):
            dt_ckpt.load(path, trust=trust)


def test_safetensors(tmp_path):
    path = tmp_path / "w\udcff.bin"
    path.write_bytes(safetensors.torch.save(WEIGHTS))
    assert dt_ckpt.verify(path) is False
    assert equal(dt_ckpt.load(path))
    assert equal(dt_ckpt.load(path := path.rename(tmp_path / "w.safetensors")))
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(CorruptCheckpointError, match="length"):
        dt_ckpt.verify(path)
    with pytest.raises(ValueError, match="would mislead"):
        dt_ckpt.save(WEIGHTS, path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\n<!DOCTYPE html>", "a web page"),
        (b"version https://git-lfs.github.com/spec/v1", "LFS pointer"),
        (b"", "empty"),
    ],
)
def test_impostors(path, content, message):
    path.write_bytes(content)
    with pytest.raises(CorruptCheckpointError, match=message):
        dt_ckpt.load(path)


HARMLESS = [
    argparse.Namespace(lr=0.1, out=pathlib.Path("a/b"), recent=collections.deque([1, (2, collections.deque())], 5)),
    types.SimpleNamespace(a=pathlib.PureWindowsPath("c:/x")),
    collections.defaultdict(list, a=[collections.defaultdict(int, b=1)]),
    *(range(1, 9, 2), b"", b"\xff", bytearray(b"a"), {1}, frozenset([2]), 1j, 2**100, slice(1, 2), torch.__version__),
    *(
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.timedelta(1),
        torch.float16,
        torch.Size([1]),
    ),
    *(np.ones(1, code)[0] for code in "?bBhHiIlLefdFD"),
    *(np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["é"]), np.zeros(0), np.random.RandomState(0).get_state()),
]


@pytest.mark.parametrize("value", HARMLESS, ids=lambda value: type(value).__name__)
@pytest.mark.parametrize("write", [torch.save, dt_ckpt.save])
def test_harmless_types(path, value, write):
    write({"value": value}, path)
    loaded = dt_ckpt.load(path)["value"]
    assert type(loaded) is type(value)
    assert repr(loaded) == repr(pickle.loads(pickle.dumps(value, 2)))


class Custom:
    def __init__(self, trace):
        self.trace = trace

    def __reduce__(self):
        return _touch, (self.trace,)


def _touch(path):
    pathlib.Path(path).touch()


def test_anything_else_is_refused_by_name_and_never_run(path):
    trace = path.with_name("ran")
    torch.save(Custom(str(trace)), path)
    with pytest.raises(pickle.UnpicklingError, match=r"test_save_and_load\._touch.*trust=True"):
        dt_ckpt.load(path)
    assert not trace.exists()
    dt_ckpt.load(path, trust=True)
    assert trace.exists()


def test_the_users_allow_list_is_used_and_kept(path):
    with torch.serialization.safe_globals([argparse.Namespace, collections.deque, _touch, np.ndarray]):
        before = set(torch.serialization.get_safe_globals())
        dt_ckpt.save([HARMLESS[0], np.ones(2), Custom(str(path.with_name("ran")))], path)
        assert dt_ckpt.load(path)[0] == HARMLESS[0]
        assert set(torch.serialization.get_safe_globals()) == before


@pytest.mark.parametrize(
    "value",
    [
        *(Custom("x"), lambda: 0, torch.nn.Linear(1, 1), np.array([None]), 2**3000, {Custom("x"): 1}),
        *(collections.defaultdict(lambda: 0), collections.namedtuple("Pair", "a")(1), {Custom("x")}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_save_refuses_what_load_would_and_names_the_key(path, value):
    with pytest.raises(TypeError, match=r"Cannot save 'outer\.0\.inner"):
        dt_ckpt.save({"outer": [{"inner": value}]}, path)
    assert equal(dt_ckpt.load(path))


def test_a_failed_write_names_the_path_and_leaves_the_old_file(path, monkeypatch):
    for size in (100, 5000, 400_100):
        with full_disk(size), pytest.raises(OSError, match="File too large.*/w.pt'"):
            dt_ckpt.save(torch.zeros(100_000), path)

    def no_space(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space.*/w.pt'"):
        dt_ckpt.save(0, path)
    assert os.listdir(path.parent) == ["w.pt"]
    assert equal(dt_ckpt.load(path))


def test_the_order_that_makes_it_durable(path, monkeypatch):
    calls, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda descriptor: calls.append(os.fstat(descriptor).st_ino))
    monkeypatch.setattr(os, "replace", lambda *names: (calls.append("rename"), replace(*names)))
    dt_ckpt.save(0, path)
    assert calls == [path.stat().st_ino, "rename", path.parent.stat().st_ino]


def test_links_and_permissions_are_kept(path):
    path.chmod(0o640)
    (link := path.with_name("link.pt")).symlink_to(path)
    dt_ckpt.save(1, link)
    assert link.is_symlink()
    assert dt_ckpt.load(path) == 1
    assert path.stat().st_mode & 0o777 == 0o640
    with pytest.raises(ValueError, match="is a folder"):
        dt_ckpt.save(1, path.parent)


@pytest.mark.parametrize("name", ["模型 [1]*{x}%s\n.pt", "\udcff", "x" * 255, "😀" * 63, "-"], ids=ascii)
def test_any_name(tmp_path, name):
    dt_ckpt.save(WEIGHTS, tmp_path / name / name)
    assert equal(dt_ckpt.load(tmp_path / name / name))
    state = {"x": 1}
    with dt_ckpt.Checkpointer(tmp_path / name, {"state": state}, keep_last=1) as ckpt:
        ckpt.save(1)
        ckpt.save(2)
        assert ckpt.resume() == 2
    assert [found.step for found in dt_ckpt.list_checkpoints(tmp_path / name, "step-*")] == [2]


def test_file_hash(path):
    assert dt_ckpt.file_hash(path) == hashlib.sha256(path.read_bytes()).hexdigest()
    assert dt_ckpt.file_hash(path, "SHA-1") == hashlib.sha1(path.read_bytes()).hexdigest()
    with pytest.raises(ValueError, match="Unknown hash algorithm 'crc'"):
        dt_ckpt.file_hash(path, "crc")


def test_every_truncation_of_a_legacy_file_is_damage(path):
    torch.save(WEIGHTS, path, _use_new_zipfile_serialization=False)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(CorruptCheckpointError):
            dt_ckpt.load(path, trust=True)


@pytest.mark.parametrize("positioned_reads", [True, False])
def test_damage_in_a_compressed_file(path, positioned_reads, monkeypatch):
    if not positioned_reads:  # as on Windows
        monkeypatch.delattr(os, "preadv")
    dt_ckpt.save(WEIGHTS, path)
    rezip(path, zipfile.ZIP_DEFLATED)
    assert dt_ckpt.verify(path)
    with open(path, "r+b") as file:
        entry = next(entry for entry in _zip.Archive(file, "").entries if "/data/" in entry.name)
        file.seek(entry.offset)
        file.write(b"\xff")
    with pytest.raises(CorruptCheckpointError, match="cannot be decompressed"):
        dt_ckpt.load(path)


@pytest.mark.parametrize("number", [errno.EINVAL, errno.EIO])
def test_a_folder_that_cannot_be_synced_is_an_error_only_if_the_disk_failed(path, number, monkeypatch):
    def fsync(descriptor):
        if os.path.isdir(descriptor):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match=path.name) if number == errno.EIO else contextlib.nullcontext():
        dt_ckpt.save(WEIGHTS, path)
    assert equal(dt_ckpt.load(path))
