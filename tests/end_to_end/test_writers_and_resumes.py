"""What writers learn from a Checkpointer in the same process."""

import pytest

import dt_ckpt
import dt_log

from ..dt_log.writers.test_trackers import nothing_leaves_the_machine, read_mlflow  # noqa: F401
from ..metric_files import read_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def train(ckpt, writers, steps, value):
    for step in steps:
        for writer in writers:
            writer.write(step, {"x": value})
        ckpt.save(step)


@pytest.mark.parametrize("start_step", [None, 0])
def test_a_rollback_with_the_writers_open(tmp_path, start_step):
    uri = (tmp_path / "mlruns").as_uri()
    with dt_ckpt.Checkpointer(tmp_path, {}) as ckpt:
        ckpt.resume()
        with (
            dt_log.JsonlWriter(tmp_path / "m.jsonl", start_step=start_step) as file,
            dt_log.MlflowWriter(tmp_path, start_step=start_step, tracking_uri=uri) as tracker,
        ):
            train(ckpt, [file, tracker], range(1, 5), 9)
            ckpt.resume(2)
            with pytest.warns(UserWarning, match="rolled back to step 2"):
                train(ckpt, [file, tracker], range(3, 6), 0)
    expected = list(enumerate([9, 9, 0, 0, 0], 1))
    assert read_jsonl(tmp_path / "m.jsonl")["x"] == read_mlflow(uri)[1]["x"] == expected


def test_a_writer_follows_its_own_run_and_a_baseline_replaces_nothing(tmp_path):
    uri = (tmp_path / "mlruns").as_uri()
    for stop in (2, 4):
        with dt_ckpt.Checkpointer(tmp_path, {}) as ckpt, dt_ckpt.Checkpointer(tmp_path / "best", {}) as other:
            start = ckpt.resume()
            other.resume()
            with (
                dt_log.JsonlWriter(tmp_path / "m.jsonl") as file,
                dt_log.MlflowWriter(tmp_path, tracking_uri=uri) as tracker,
            ):
                file.write(0, {"x": start})
                train(ckpt, [file, tracker], range(start + 1, stop + 1), 1)
    assert read_jsonl(tmp_path / "m.jsonl")["x"] == list(enumerate([0, 1, 1, 1, 1]))
    assert [len(run["x"]) for run in read_mlflow(uri)] == [4]


def test_a_rollback_that_never_saves_costs_no_metrics(tmp_path):
    def start(back, steps, value):
        with dt_ckpt.Checkpointer(tmp_path, {}) as ckpt, dt_log.JsonlWriter(tmp_path / "m.jsonl") as file:
            ckpt.resume(back)
            train(ckpt, [file], steps, value) if back is None else file.write(back + 1, {"x": value})

    start(None, range(1, 5), 1)
    start(1, [], 9)
    start(None, [5], 1)
    assert read_jsonl(tmp_path / "m.jsonl")["x"] == [(step, 1) for step in range(1, 6)]
