"""The changelog's upgrade steps for 0.4.0, as a user follows them. Some are followed in their package's own tests."""

import hashlib
import json
import re
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

import dt_ckpt
import dt_dist
import dt_log
import dt_rand

from ..programs import ROOT

HERE = "packaging/test_upgrade_steps.py"
# Some words of each break, and the test that follows its step.
FOLLOWED_BY = {
    "that calls `seed_step`": f"{HERE}::test_a_fixed_batch_is_drawn_above_resume",
    "without a seed": f"{HERE}::test_a_random_value_is_kept_in_a_dict",
    "count as built until": f"{HERE}::test_a_buffer_is_filled_after_resume",
    "resumes trained objects": f"{HERE}::test_a_rollback_uses_the_checkpointer_that_has_trained",
    "memory-mapped": f"{HERE}::test_a_copy_of_a_mapped_array_is_listed",
    "`Dataset`'s array": f"{HERE}::test_a_datasets_array_is_listed",
    "lives in C": f"{HERE}::test_state_in_c_is_left_as_built",
    "looked up in the module": f"{HERE}::test_a_moved_class_is_imported_into_its_old_module",
    "of transformers": "dt_ckpt/state/test_changing_a_run.py::test_the_arguments_of_a_schedules_partial_are_settings",
    "workers read it": "end_to_end/test_data_in_the_state.py::_stream_under_a_worker",
    "cannot be made again": "end_to_end/test_data_in_the_state.py::test_a_step_loader_notices_other_data",
    "another length": f"{HERE}::test_another_length_is_caught_around_the_loop",
    "are collectives like": f"{HERE}::test_a_second_thread_reduces_over_its_own_group",
    "A mix-up": "end_to_end/test_syncs.py::test_a_rank_in_any_other_call",
    "NCCL_ALGO": "dt_rand/test_seeding.py::_deterministic_after_the_group",
    "your own layers": f"{HERE}::test_first_gives_the_old_result",
    "not listed": "dt_dist/test_accumulate_merging.py::test_a_module_that_changes_has_to_be_listed",
    "logged again": f"{HERE}::test_start_step_drops_the_later_points",
    "event files": f"{HERE}::test_tensorboard_is_cleared",
    "follows only": f"{HERE}::test_a_writer_follows_a_rollback",
    "was copied": "dt_ckpt/run/test_rollback_and_fork.py::test_a_folder_that_has_moved_is_the_same_run",
    "more private": f"{HERE}::test_a_file_is_mirrored_after_chmod",
    "next newer": "dt_ckpt/run/test_checkpointer.py::test_a_reader_goes_on_when_its_checkpoint_is_pruned",
    "contradicts": "dt_rand/test_loader.py::test_skip_leaves_out_batches_and_changes_no_earlier_one",
    "ends an earlier capture": f"{HERE}::test_a_capture_in_a_block_continues",
    "can be left out": "packaging/test_cores.py::test_what_a_checkpointer_needs_only_sometimes",
}


def test_each_step_has_a_test():
    release = (ROOT / "CHANGELOG.md").read_text().partition("## 0.4.0")[2].partition("## 0.3.0")[0]
    rows = re.findall(r"(?m)^\| (.*) \| (.*) \|$", release)
    breaks = [change for change, step in rows if step not in ("Upgrade step", "None.")]
    assert len(breaks) == len(FOLLOWED_BY)
    assert [change for change in breaks if not any(words in change for words in FOLLOWED_BY)] == []
    for file, name in (test.split("::") for test in FOLLOWED_BY.values()):
        assert f"def {name}" in (ROOT / "tests" / file).read_text()


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


@pytest.mark.parametrize("is_moved", [True, False], ids=["moved", "global_rng=False"])
def test_a_fixed_batch_is_drawn_above_resume(tmp_path, is_moved):
    def start():
        dt_rand.seed_everything(0)
        above = torch.rand(3) if is_moved else None
        with dt_ckpt.Checkpointer(tmp_path, {}, global_rng=is_moved) as ckpt:
            step = ckpt.resume()
            validation = above if is_moved else torch.rand(3)
            dt_rand.seed_step(0, step)
            ckpt.save(step + 1)
        return validation

    assert torch.equal(start(), start())


def test_a_random_value_is_kept_in_a_dict(tmp_path):
    for drawn in ("first", "second"):
        with dt_ckpt.Checkpointer(tmp_path, {"run": (run := {"id": drawn})}) as ckpt:
            ckpt.save(ckpt.resume() + 1)
        assert run["id"] == "first"


def test_a_buffer_is_filled_after_resume(tmp_path):
    for _ in range(2):
        with dt_ckpt.Checkpointer(tmp_path, {"buffer": (buffer := Holder(items=[]))}) as ckpt:
            if (step := ckpt.resume()) == 0:
                buffer.items += [1, 2, 3]
            ckpt.save(step + 1)
        assert buffer.items == [1, 2, 3]


def test_a_rollback_uses_the_checkpointer_that_has_trained(tmp_path):
    with dt_ckpt.Checkpointer(tmp_path, {"trainer": (trainer := Holder(phase="warm-up"))}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        trainer.phase = "decay"
        ckpt.save(2)
        ckpt.resume(1)
    assert trainer.phase == "warm-up"


def test_a_copy_of_a_mapped_array_is_listed(tmp_path):
    mapped = np.memmap(tmp_path / "buffer", np.int8, "w+", shape=4)
    with dt_ckpt.Checkpointer(tmp_path / "run", {"buffer": (copy := np.array(mapped))}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        copy[:] = mapped[:] = 7
    with dt_ckpt.Checkpointer(tmp_path / "run", {"buffer": (copy := np.array(mapped))}) as ckpt:
        ckpt.resume()
    assert copy.tolist() == [0] * 4


class Labels(Dataset):
    def __init__(self):
        self.labels = np.zeros(4)


def test_a_datasets_array_is_listed(tmp_path):
    data = Labels()
    with dt_ckpt.Checkpointer(tmp_path, {"data": data, "labels": data.labels}) as ckpt:
        ckpt.save(ckpt.resume() + 1)
        data.labels[:] = 7
        ckpt.save(2)
        ckpt.resume(1)
    assert data.labels.tolist() == [0] * 4


def test_state_in_c_is_left_as_built(tmp_path):
    for start in range(2):
        model = torch.nn.Linear(1, 1)
        model.seen = seen = hashlib.sha256()
        with dt_ckpt.Checkpointer(tmp_path, {"model": model}) as ckpt:
            assert ckpt.resume(keep_settings=["model.seen"]) == start
            assert model.seen is seen
            seen.update(b"a batch")
            ckpt.save(start + 1)


def test_a_moved_class_is_imported_into_its_old_module(tmp_path, monkeypatch):
    def module_with_the_class(name):
        monkeypatch.setitem(sys.modules, name, module := types.ModuleType(name))
        module.__file__ = str(tmp_path / f"{name}.py")
        exec("class Episode:\n    pass", vars(module))
        return module

    old, new = module_with_the_class("agent"), module_with_the_class("episodes")
    with dt_ckpt.Checkpointer(tmp_path / "run", {"episodes": (episodes := [])}) as ckpt:
        ckpt.resume()
        episodes.append(old.Episode())
        episodes[0].reward = 3
        ckpt.save(1)
    old.Episode = new.Episode
    with dt_ckpt.Checkpointer(tmp_path / "run", {"episodes": (episodes := [])}) as ckpt:
        ckpt.resume()
    assert [(type(each), each.reward) for each in episodes] == [(new.Episode, 3)]


def test_another_length_is_caught_around_the_loop():
    first, second = (dt_rand.ResumableLoader(DataLoader(range(length), 2)) for length in (6, 8))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match=r"len\(dataset\) was 6"):
        list(second)


def _reduce_beside_a_collective(rank):
    meters, group, means, total = dt_log.MetricLogger(), dist.new_group(), {}, torch.ones(1)
    meters.update(loss=float(rank))
    thread = threading.Thread(target=lambda: means.update(meters.reduce(group=group)))
    if rank == 0:  # the two calls come in another order on each rank
        thread.start()
    dist.all_reduce(total)
    if rank == 1:
        thread.start()
    thread.join()
    return means, total.item()


def test_a_second_thread_reduces_over_its_own_group(ranks):
    assert ranks.over_gloo().run(2, _reduce_beside_a_collective) == [({"loss": 0.5}, 2)] * 2


class Remembers(torch.nn.Linear):
    def forward(self, x):
        self.last = x.item()
        return super().forward(x)


def test_first_gives_the_old_result():
    model = Remembers(1, 1)
    for x in dt_dist.accumulate(model, list(torch.tensor([[3.0], [4.0]])), seed=0, step=0, merge={"*": "first"}):
        model(x).backward()
    assert model.last == 3


def _log(writer, steps):
    with writer:
        for step in steps:
            writer.write(step, {"loss": 1.0})


def _steps_in(path):
    return [json.loads(line)["step"] for line in path.read_text().splitlines()]


def test_start_step_drops_the_later_points(tmp_path):
    _log(dt_log.JsonlWriter(path := tmp_path / "metrics.jsonl"), [1, 2, 3, 4])
    _log(dt_log.JsonlWriter(path, start_step=1), [2])
    assert _steps_in(path) == [1, 2]


@pytest.mark.parametrize("start_step", [None, 0], ids=["deleted", "start_step=0"])
def test_tensorboard_is_cleared(tmp_path, start_step):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _log(dt_log.TensorBoardWriter(tmp_path), [1, 2, 3])
    for file in tmp_path.glob("events.*"):
        file.unlink()
    if start_step is None:
        (tmp_path / "tensorboard-points.jsonl").unlink()
    _log(dt_log.TensorBoardWriter(tmp_path, start_step=start_step), [1])
    assert [event.step for event in events.EventAccumulator(str(tmp_path)).Reload().Scalars("loss")] == [1]


@pytest.mark.parametrize("folder", ["run", "elsewhere"])
def test_a_writer_follows_a_rollback(tmp_path, folder):
    path = tmp_path / folder / "metrics.jsonl"
    for wanted, total in [(None, 4), (1, 2)]:
        with dt_ckpt.Checkpointer(tmp_path / "run", {}) as ckpt:
            start = ckpt.resume(wanted)
            with dt_log.JsonlWriter(path, start_step=None if folder == "run" else start) as writer:
                for step in range(start + 1, total + 1):
                    writer.write(step, {"loss": 1.0})
                    ckpt.save(step)
    assert _steps_in(path) == [1, 2]


def test_a_file_is_mirrored_after_chmod(tmp_path):
    for step, mode in enumerate([0o600, 0o644]):
        with dt_ckpt.Checkpointer(tmp_path / "run", {}, mirror=tmp_path / "mirror") as ckpt:
            ckpt.resume()
            (notes := tmp_path / "run/notes.md").write_text("notes")
            notes.chmod(mode)
            ckpt.save(step + 1)
        with dt_ckpt.Checkpointer(tmp_path / str(step), {}, mirror=tmp_path / "mirror", read_only=True) as ckpt:
            assert ckpt.resume() == step + 1
        assert any(file.read_bytes() == b"notes" for file in (tmp_path / "mirror/data").iterdir()) == (mode == 0o644)


def _two_captures(rank, folder):
    with dt_log.capture(folder / "sweep"), dt_log.capture(folder / "run"):
        print("in both", flush=True)


def test_a_capture_in_a_block_continues(ranks, tmp_path):
    ranks.over_gloo().run(1, _two_captures, tmp_path)
    assert ["in both" in log.read_text() for log in tmp_path.glob("*/rank0.log")] == [True, True]
