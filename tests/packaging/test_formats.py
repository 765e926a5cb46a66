"""What a release stored must open in every later one. The fixtures are never rewritten; a new version adds its own."""

import collections
import pickle
import random
import shutil
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch

import dt_ckpt
import dt_dist
import dt_log
import dt_rand
from dt_log._trackers.journal import Journal

from ..metric_files import read_jsonl
from ..programs import ROOT, python
from ..server import Server
from . import released_runs

pytestmark = pytest.mark.cpu_only


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(ROOT / "tests/fixtures/v1", tmp_path / "v1")


def test_a_checkpoint_file_with_every_state_dict(v1):
    model, meters, stacked = torch.nn.Linear(2, 1), dt_log.MetricLogger(), dt_rand.StackedRandomGenerator("cpu", [0])
    own = {"meters": meters, "rng": dt_rand.GlobalRNG(), "stacked": stacked}
    with dt_ckpt.Checkpointer(v1 / "file", {"model": model}, per_rank=own, config={"optim": {"lr": 0.5}}) as ckpt:
        assert ckpt.resume() == ckpt.best.step == 3
    assert model.weight.tolist() == [[1, 2]]
    assert model.bias.tolist() == [3]
    assert random.random() == random.Random(7).random()
    assert np.random.rand() == np.random.RandomState(7).rand()
    assert torch.rand(()) == stacked.rand((1,)) == torch.rand((), generator=torch.Generator().manual_seed(7))
    meters.add_writer(dt_log.JsonlWriter(v1 / "metrics.jsonl", start_step=3))
    list(meters.track([], start=3))
    assert meters.reduce() == {"loss": 1.0}
    assert read_jsonl(v1 / "metrics.jsonl")["loss"] == [(2, 0.5), (3, 2.0)]


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_sharded_checkpoint(tmp_path, version):
    state, folder = {}, shutil.copytree(ROOT / "tests/fixtures" / version / "sharded", tmp_path / "run")
    assert dt_ckpt.Checkpointer(folder, {"state": state}).resume() == 3
    assert state["tensor"].tolist() == [0, 1, 2, 3, 4]
    assert state["note"] == "kept"


def test_a_checkpoint_with_a_layout(v1):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    ema = {name: parameter.detach() for name, parameter in model.named_parameters()}  # apart when it was saved
    replay, generator = collections.deque(maxlen=4), torch.Generator()
    loop = {"replay": replay, "generator": generator, "ema": ema, "first": None, "again": None}
    with dt_ckpt.Checkpointer(v1 / "layout", {"model": model, "optimizer": optimizer, "loop": loop}) as ckpt:
        assert ckpt.resume() == 3
    assert model.weight.tolist() == [[1, 2]]
    assert ema["weight"].tolist() == [[10, 20]]
    assert optimizer.state[model.bias]["momentum_buffer"].tolist() == [4]
    assert list(replay) == [(1, "a"), (2, "b")]
    assert torch.rand((), generator=generator) == torch.rand((), generator=torch.Generator().manual_seed(7))
    assert loop["first"] == [5]
    assert loop["first"] is loop["again"]


def test_pickled_meters(v1):
    stored = torch.load(v1 / "pickles/dt_log.pt", weights_only=False)  # its loggers hold tensors that were never read
    for loaded in (stored, pickle.loads(pickle.dumps(stored))):
        assert str(loaded["compat logger"]) == "lr: 0.25 | loss: 285.5000 (150.4967) | other: 0.5000 (0.5000)"
        assert str(loaded["logger"]) == "loss 285.5000 (150.4967)  other 0.5000 (0.5000)  lr 0.2500 (0.2500)"
        assert isinstance(loaded["timer"], dt_log.Timer)
        meter = loaded["compat meter"]
        meter.update(torch.tensor(8.0))
        assert list(meter.deque) == [3, 6, 8]
        assert meter.global_avg == 4


def test_pickled_records(v1):
    checkpoint = pickle.loads((v1 / "pickles/dt_ckpt.pickle").read_bytes())
    assert isinstance(checkpoint, dt_ckpt.Checkpoint)
    assert checkpoint == (3, PurePosixPath("run/step-00000003.pt"))
    world = pickle.loads((v1 / "pickles/dt_dist.pickle").read_bytes())
    assert world == dt_dist.World(1, 1, 2, 2, torch.device("cpu"), "gloo", "torchrun")


def test_objects_that_0_3_has_pickled_open_before_anything_is_imported():
    source = """
        import pathlib, pickle, sys
        stored = pickle.loads(pathlib.Path(sys.argv[1]).read_bytes())
        import dt_rand
        assert stored["noise"].rand([5]) == dt_rand.KeyedNoise(1, "a").rand([5])
        assert stored["mixture"].counts(2, 4) == {"a": 8}
        assert stored["meters"].reduce() == {"loss": 2}
        print(*(type(value).__name__ for value in stored.values()))
    """
    names = "Checkpoint World MetricLogger Timer KeyedNoise StackedRandomGenerator GlobalRNG Mixture"
    assert python(source, ROOT / "tests/fixtures/v2/pickles/objects.pickle").split() == names.split()


def test_a_download_cache(v1, monkeypatch):
    monkeypatch.setenv("DT_CKPT_CACHE", str(v1 / "cache"))
    monkeypatch.setattr("dt_ckpt._download.download._fetch", None)
    assert dt_ckpt.download("http://127.0.0.1:9999/w.pt").read_bytes() == b"0123456789"
    assert (
        dt_ckpt.download("http://127.0.0.1:1/w.pt", hash="781e5e245d69b566979b86e28d23f2c7").read_bytes()
        == b"0123456789"
    )


def test_an_unfinished_download(v1, monkeypatch):
    monkeypatch.setattr("dt_ckpt._download.spans.LEAST_REQUEST", 1)
    with Server(b"0123456789") as proxy:  # the journal belongs to a URL with a fixed port
        monkeypatch.setenv("http_proxy", proxy.url.removesuffix("/w.pt"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert dt_ckpt.download("http://127.0.0.1:9999/w.pt", v1 / "partial/w.pt").read_bytes() == b"0123456789"
    assert proxy.sent == 1 + 4


def test_a_mirror_of_version_1_continues_also_on_a_disk_that_it_has_left(v1):
    for disk, start in [("a", 3), ("a", 4), ("b", 5), ("a", 6)]:
        model = torch.nn.Linear(2, 1)
        with dt_ckpt.Checkpointer(v1 / disk, {"model": model}, mirror=v1 / "mirror") as ckpt:
            assert ckpt.resume() == start
            ckpt.save(start + 1)
        assert model.weight.tolist() == [[1, 2]]
    assert dt_ckpt.load(v1 / "mirror/step-00000003.pt")["step"] == 3


def test_a_mirror_of_version_1_and_another_runs_folder(v1):
    with pytest.raises(ValueError, match="different runs"):
        dt_ckpt.Checkpointer(v1 / "layout", {}, mirror=v1 / "mirror").resume()


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_mirror_with_small_files(tmp_path, version):
    mirror, tensor = shutil.copytree(ROOT / "tests/fixtures" / version / "mirror", tmp_path / "mirror"), torch.zeros(1)
    with dt_ckpt.Checkpointer(tmp_path / "run", {"w": tensor}, mirror=mirror) as ckpt:
        assert ckpt.resume() == tensor.item() == 3
    assert read_jsonl(tmp_path / "run/metrics.jsonl") == {"loss": [(3, 2.0)]}


def test_a_rollback_that_the_log_has_yet_to_follow(tmp_path):
    folder = shutil.copytree(ROOT / "tests/fixtures/v3/rolled-back", tmp_path / "run")
    assert len(read_jsonl(folder / "metrics.jsonl")["loss"]) == 2
    with dt_ckpt.Checkpointer(folder, {"w": torch.zeros(1)}) as ckpt, dt_log.JsonlWriter(folder / "metrics.jsonl"):
        assert read_jsonl(folder / "metrics.jsonl") == {"loss": [(3, 2.0)]}
        assert ckpt.resume() == 3


def test_a_trackers_journal(v1):
    journal = Journal(v1 / "mlflow-journal.jsonl")
    journal.load()
    assert (journal.identity.id, journal.last_start) == ("first", 2)
    assert [journal.points.at(step, {"loss": None}) for step in (2, 3)] == [{"loss": 0.5}, {"loss": 2.0}]


RUNS = sorted(f"{path.parent.name}/{path.name}" for path in ROOT.glob("tests/fixtures/runs/*/*"))


@pytest.mark.parametrize("run", RUNS)
def test_a_released_run_continues_to_the_bits_of_an_unbroken_one(ranks, tmp_path, run):
    folder = shutil.copytree(ROOT / "tests/fixtures/runs" / run, tmp_path / "run")
    program, ranks = getattr(released_runs, run.partition("/")[2]), ranks.over_gloo()
    for start, stop in [(3, 5), (5, 7)]:  # the second time from a checkpoint of this release
        unbroken = ranks.run(2, program, tmp_path / f"unbroken-{stop}", stop)
        assert ranks.run(2, program, folder, stop) == [(start, *result[1:]) for result in unbroken]
