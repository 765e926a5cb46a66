import math
import os
import random
import re
import sys
import time

import pytest
import torch

from dt_log import JsonlWriter, TensorBoardWriter, Writer
from dt_log._core.writers.media import as_picture

from ...metric_files import events, read_jsonl, read_tensorboard
from ...programs import Program, python, script

KINDS = pytest.mark.parametrize(("kind", "read"), [(JsonlWriter, read_jsonl), (TensorBoardWriter, read_tensorboard)])


@KINDS
def test_each_step_appears_once(tmp_path, kind, read):
    path = tmp_path / "new [1]" / "metrics"
    with kind(path) as writer:
        for step in range(16):
            writer.write(step, {"x": step})
        assert len(read(path)["x"]) == 16  # nothing waits for close()
    for _ in range(2):
        with kind(path, start_step=10) as writer:
            for step in range(10, 13):
                writer.write(step, {"x": step, "y": torch.tensor(2**20, dtype=torch.bfloat16)})
    assert read(path) == {"x": [(step, step) for step in range(13)], "y": [(step, 2**20) for step in (10, 11, 12)]}
    with kind(path, start_step=11) as writer:  # the checkpoint came after its line, which is not written again
        writer.write(12, {"x": 0})
    assert read(path)["x"][-2:] == [(11, 11), (12, 0)]
    with kind(path) as writer:
        writer.write(0, {"x": 7})
    assert read(path)["x"] == [(0, 7), *((step, step) for step in range(1, 12)), (12, 0)]
    with pytest.raises(ValueError, match="closed"):
        writer.write(1, {"x": 1})


@KINDS
def test_other_ranks_write_nothing(tmp_path, monkeypatch, kind, read):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with kind(tmp_path / "metrics") as writer:
        writer.write(0, {"x": 1})
    assert not list(tmp_path.iterdir())


@KINDS
def test_a_full_disk_costs_one_warning(tmp_path, kind, read):
    source = f"""
        import resource, signal, sys, dt_log, pytest
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        writer = dt_log.{kind.__name__}(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, -1))
        for step in range(300):
            writer.write(step, {{"x": step}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        pytest.MonkeyPatch().setattr(sys.modules[dt_log.Writer.__module__], "RETRY_SECONDS", 0)
        writer.write(300, {{"x": 300}})
        writer.close()
        print("went on")
    """
    output = python(source, tmp_path / "metrics", seconds=30)
    assert output.count("Cannot write to") == 1, output
    assert "went on" in output, output
    logged = read(tmp_path / "metrics")["x"]
    assert logged[:20] + logged[-1:] == [(step, step) for step in [*range(20), 300]]


@KINDS
def test_with_no_start_step_only_what_is_logged_again_goes(tmp_path, kind, read, capsys):
    path = tmp_path / "metrics"

    def log(steps, offset=0.0, name="x"):
        with kind(path) as writer:
            for step in steps:
                writer.write(step, {name: step + offset, "perf/rate": random.random()} if name == "x" else {name: 1})
        return capsys.readouterr().err

    assert log(range(10)) + log([1, 2, 8], name="by epoch") + log([]) == ""
    before = read(path)
    assert (
        log(range(3, 6))
        == "dt-log: this restart has logged steps 3 to 5 again, and the values match the earlier run's exactly.\n"
    )
    assert read(path) == before
    assert "at step 6: 'x' was 6 and is now 6.5." in log([6, 7], 0.5)
    assert read(path)["x"] == [*before["x"][:6], (6, 6.5), (7, 7.5), (8, 8), (9, 9)]
    assert [step for step, _ in read(path)["perf/rate"]] == list(range(10))
    assert read(path)["by epoch"] == before["by epoch"]
    [line] = log([6, 7], 0.5 + 2**-16).splitlines()
    assert "up to rounding: 'x' differs by 2e-06 of its value at step 6" in line


def test_events_that_were_written_with_no_log(tmp_path, capsys):
    for steps in (range(6), range(3, 8)):
        with TensorBoardWriter(tmp_path) as writer:
            writer.text(0, "config", "the same at each start")
            for step in steps:
                writer.write(step, {"x": step / 3})
        (tmp_path / "tensorboard-points.jsonl").unlink()
    assert [step for step, _ in read_tensorboard(tmp_path)["x"]] == list(range(8))
    assert "match the earlier run's exactly" in capsys.readouterr().err  # although events hold only float32


ENDINGS = {
    "pass": ("finished", 0),
    "sys.exit(0)": ("finished", 0),
    "1 / 0": ("failed", 1),
    "sys.exit(3)": ("failed", 3),
    "sys.exit(75)": ("preempted", 75),
    "with writer: raise SystemExit(75)": ("preempted", 75),
    "with writer: 1 / 0": ("failed", 1),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_the_closing_hook_learns_how_the_program_ends(tmp_path, ending):
    source = f"""
        import sys, dt_log
        class Mine(dt_log.Writer):
            def open(self): return {{}}
            def finish(self, status): print("status:", status)
        writer = Mine(sys.argv[1])
        {ending}
    """
    status, code = ENDINGS[ending]
    assert re.findall("status: (.*)\n", python(source, tmp_path, status=code)) == [status]


def test_jsonl_is_valid_json_with_nan(tmp_path):
    JsonlWriter(tmp_path / "m").write(1, {"a": math.nan, "b": -math.inf, 'é"\n': 0.1})
    series = read_jsonl(tmp_path / "m")
    assert math.isnan(series.pop("a")[0][1])
    assert series == {"b": [(1, -math.inf)], 'é"\n': [(1, 0.1)]}


def test_jsonl_keeps_what_it_drops_and_refuses_other_files(tmp_path):
    path = tmp_path / "m.jsonl"
    path.write_bytes(b'\xef\xbb\xbf{"step": 1, "x": 1}\r\n\r\n{"step": 9, "x": 9}\r\n{"step": 10, "x')
    JsonlWriter(path, start_step=5).write(6, {"x": 6})
    assert read_jsonl(path) == {"x": [(1, 1), (6, 6)]}
    assert (tmp_path / "m.jsonl.dropped").read_text() == '{"step": 10, "x\n{"step": 9, "x": 9}\n'
    path.write_text("step,x\n1,2\n")
    with pytest.raises(ValueError, match="Line 1 of .* is not a JSON object"):
        JsonlWriter(path)
    assert path.read_text() == "step,x\n1,2\n"


def test_images_histograms_and_text(tmp_path):
    for start in (0, 5):
        with TensorBoardWriter(tmp_path, start_step=start) as writer:
            writer.image(5, "grid", torch.rand(5, 1, 4, 6, dtype=torch.bfloat16, requires_grad=True))
            writer.histogram(5, "weights", torch.tensor([1, 2**20, math.nan], dtype=torch.bfloat16))
            writer.text(5, "note", "hello")
    reader = events(tmp_path)
    assert [(image.step, image.height, image.width) for image in reader.Images("grid")] == [(5, 9, 20)]
    assert [(h.histogram_value.num, h.histogram_value.max) for h in reader.Histograms("weights")] == [(2, 2**20)]
    assert [event.tensor_proto.string_val for event in reader.Tensors("note/text_summary")] == [[b"hello"]]


def test_grid_layout():
    assert as_picture(torch.tensor([1, 2, 3]).view(3, 1, 1, 1)).tolist() == [[[1, 0, 2], [0, 0, 0], [3, 0, 0]]]
    assert as_picture(torch.tensor([[-1.0, 0.5, 2.0]])).tolist() == [[[0, 128, 255]]]
    with pytest.raises(ValueError, match=r"got \(8, 8, 3\)"):
        as_picture(torch.zeros(8, 8, 3))


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(ImportError, match=r"\[tensorboard\] extra"):
        TensorBoardWriter(tmp_path)


@KINDS
def test_a_live_runs_metrics_are_refused_and_a_killed_runs_are_not(tmp_path, kind, read):
    path = tmp_path / "metrics"
    source = f"""
        import sys, time, dt_log
        writer = dt_log.{kind.__name__}(sys.argv[1])
        for step in range(5):
            writer.write(step, {{"x": step}})
        print("running", flush=True)
        time.sleep(600)
    """
    with Program([sys.executable, script(tmp_path, source), path]) as job:
        job.wait_for(lambda: "running" in job.output)
        with pytest.raises(RuntimeError, match=rf"live job \(pid {job.process.pid} on .* another path"):
            kind(path, start_step=1)
        with kind(tmp_path / "evaluation") as writer:
            writer.write(1, {"x": 1})
        assert len(read(path)["x"]) == 5
    with kind(path, start_step=1) as writer:
        writer.write(2, {"x": 7})
    assert read(path)["x"] == [(0, 0), (1, 1), (2, 7)]


@KINDS
def test_a_restart_on_a_full_disk_drops_the_dead_runs_points_later(tmp_path, kind, read):
    with kind(tmp_path / "metrics") as writer:
        for step in range(6):
            writer.write(step, {"x": step})
    source = f"""
        import resource, signal, sys, dt_log, pytest
        import torch.utils.tensorboard
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        pytest.MonkeyPatch().setattr(sys.modules[dt_log.Writer.__module__], "RETRY_SECONDS", 0)
        resource.setrlimit(resource.RLIMIT_FSIZE, (10, -1))
        with pytest.warns(UserWarning, match="Cannot write to"):
            writer = dt_log.{kind.__name__}(sys.argv[1], start_step=1)
        writer.write(2, {{"x": -2}})
        resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))
        writer.write(3, {{"x": -3}})
        writer.close()
    """
    python(source, tmp_path / "metrics", seconds=60)
    assert read(tmp_path / "metrics")["x"] == [(0, 0), (1, 1), (3, -3)]
    assert not list(tmp_path.glob("*.tmp"))


@KINDS
def test_a_folder_that_is_not_utf8(tmp_path, kind, read):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    for start in (0, 1):
        with kind(folder / "metrics", start_step=start) as writer:
            writer.write(start + 1, {"x": start})
    assert read(folder.rename(tmp_path / "cafe") / "metrics") == {"x": [(1, 0), (2, 1)]}


def test_a_greek_name_in_an_ascii_locale(tmp_path):
    source = """
        import sys, dt_log
        meters = dt_log.MetricLogger()
        meters.add_writer(dt_log.JsonlWriter(sys.argv[1]))
        for _ in meters.track(range(1)):
            meters.update(**{chr(955): 2})
    """
    output = python(source, tmp_path / "m", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert "\\u03bb" in output
    assert read_jsonl(tmp_path / "m")["λ"] == [(1, 2)]


def test_a_power_cut_leaves_no_gap_in_the_jsonl(tmp_path, monkeypatch):
    """What has been synced is what survives one."""
    path, synced, fsync = tmp_path / "m", {}, os.fsync

    def note(descriptor):
        fsync(descriptor)
        synced[os.fstat(descriptor).st_ino] = os.fstat(descriptor).st_size

    monkeypatch.setattr(os, "fsync", note)
    with JsonlWriter(path) as writer:
        for step in range(3):
            writer.write(step, {"x": step})
            assert synced[path.stat().st_ino] == path.stat().st_size
    assert tmp_path.stat().st_ino in synced


class InADict(Writer):
    stored = None

    def open(self):
        return {name: max(series) for name, series in self.stored.items() if series}

    def record(self, step, values):
        for name, value in values.items():
            assert step not in self.stored.setdefault(name, {})
            self.stored[name][step] = value

    def drop(self, step, names):
        for name in names:
            self.stored[name] = {at: value for at, value in self.stored[name].items() if at < step}
        return True


def read_dict(path):
    return {name: list(series.items()) for name, series in InADict.stored.items()}


@pytest.mark.parametrize(("kind", "read"), [*KINDS.args[1], (InADict, read_dict)])
def test_a_writer_is_a_map_whatever_the_order_of_the_steps(tmp_path, monkeypatch, kind, read):
    monkeypatch.setattr("dt_log._core.writers.point_log._CHUNK_BYTES", 200)
    monkeypatch.setattr("dt_log._core.writers.view._MOST_RECORDED_AGAIN", 20)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(InADict, "stored", {})
    clock, starts = time.time, 0
    monkeypatch.setattr(time, "time", lambda: clock() + 2 * starts)  # or each start waits for a later event file name
    path, rng, expected = tmp_path / "m", random.Random(0), {}
    while (starts := starts + 1) < 25:
        start = rng.choice([None, None, rng.randrange(60)])
        if start is not None:
            expected = {key: value for key, value in expected.items() if key[1] <= start and start}
        with kind(path, start_step=start) as writer:
            step = rng.randrange(60) if start is None else start
            for _ in range(rng.randrange(20)):
                step = max(step + rng.choice([1, 1, 1, 3, 0, -9]), (start or 0) + 1)
                values = {name: rng.randrange(3) for name in rng.sample("abc", rng.randint(1, 3))}
                writer.write(step, values)
                expected |= {(name, step): value for name, value in values.items()}
        found = [((name, step), value) for name, series in read(path).items() for step, value in series]
        assert sorted(found) == sorted(expected.items())


@KINDS
def test_an_evaluator_scores_in_any_order_and_again(tmp_path, kind, read):
    for scores in ({200: 2, 300: 3}, {100: 1}, {200: 5}):
        with kind(tmp_path / "m") as writer:
            for step, score in scores.items():
                writer.write(step, {"acc": score})
            series = sorted(read(tmp_path / "m")["acc"])  # nothing waits for close()
    assert series == [(100, 1), (200, 5), (300, 3)]


def test_a_kill_while_a_line_is_replaced_loses_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr("dt_log._core.writers.point_log._CHUNK_BYTES", 50)

    def write_half_and_die(path):
        os.truncate(path, path.stat().st_size - 30)
        raise KeyboardInterrupt

    with JsonlWriter(path := tmp_path / "m") as writer, monkeypatch.context() as patched:
        for step in range(20):
            writer.write(step, {"x": step})
        patched.setattr("dt_log._core.writers.lines._finish_replacing", write_half_and_die)
        with pytest.raises(KeyboardInterrupt):
            writer.write(15, {"x": 0.5})
    JsonlWriter(path).close()
    assert read_jsonl(path)["x"] == [(step, 0.5 if step == 15 else step) for step in range(20)]


def test_a_restart_reads_no_event_unless_the_files_are_out_of_step(tmp_path, monkeypatch):
    with TensorBoardWriter(tmp_path) as writer:
        for step in range(5):
            writer.write(step, {"x": step})
    monkeypatch.setattr("dt_log._core.writers.event_files._records", lambda path: pytest.fail("read"))
    with TensorBoardWriter(tmp_path, start_step=2) as writer:
        writer.write(3, {"x": 7})
    assert read_tensorboard(tmp_path)["x"] == [(0, 0), (1, 1), (2, 2), (3, 7)]


def test_steps_that_another_tool_has_saved_as_floats(tmp_path):
    (tmp_path / "m").write_text('{"step":1.0,"x":1}\n{"step":2.0,"x":2}\n')
    JsonlWriter(tmp_path / "m", start_step=1).write(1, {"x": 5, "y": 5})
    assert read_jsonl(tmp_path / "m") == {"x": [(1, 1)], "y": [(1, 5)]}


def test_a_writer_that_cannot_drop_points_skips_them(tmp_path, monkeypatch):
    points = []

    class Appending(Writer):
        def open(self):
            return {"x": max(points, default=-1)}

        def record(self, step, values):
            points.append(step)

    for rank, start, stop in [(0, 0, 3), (0, 0, 5), (0, 2, 7), (1, 7, 9)]:
        monkeypatch.setenv("RANK", str(rank))
        monkeypatch.setenv("WORLD_SIZE", "2")
        writer = Appending(tmp_path, start_step=start)
        for step in range(start, stop):
            writer.write(step, {"x": 0})
    assert points == list(range(7))


@pytest.mark.parametrize("last_write", ["scalar", "image"])
def test_a_point_that_was_killed_between_the_log_and_the_event_file_is_written_again(tmp_path, last_write):
    def write(writer, step):
        if last_write == "image":
            writer.image(step, "x", torch.full((2, 2), step / 10))
        else:
            writer.write(step, {"x": step + 0.1})

    with TensorBoardWriter(tmp_path) as writer:
        write(writer, 1), write(writer, 2)
        [file] = tmp_path.glob("events.*")
        before_the_kill = file.read_bytes()
        write(writer, 3)
    file.write_bytes(before_the_kill)
    with TensorBoardWriter(tmp_path) as writer:
        for step in (2, 3, 4):
            write(writer, step)
    reader = events(tmp_path)
    assert [event.step for event in (reader.Images if last_write == "image" else reader.Scalars)("x")] == [1, 2, 3, 4]


def test_the_event_file_of_an_abandoned_job_does_not_hide_the_runs_points(tmp_path):
    with TensorBoardWriter(tmp_path / "run") as writer:
        for step in range(6):
            writer.write(step, {"x": step, "nan": math.nan, "huge": 1e300})
    with TensorBoardWriter(tmp_path / "abandoned", start_step=1) as writer:
        writer.write(2, {"x": -1})
    [own], [other] = (list((tmp_path / name).glob("events.*")) for name in ("run", "abandoned"))
    other.rename(f"{own}.later")  # as a mirror would bring it
    for step in (6, 7):
        with TensorBoardWriter(tmp_path / "run") as writer:
            writer.write(step, {"x": step})
            writer.text(step, "note", "hello")
    assert read_tensorboard(tmp_path / "run")["x"] == [(step, step) for step in range(8)]
    notes = events(tmp_path / "run").Tensors("note/text_summary")
    assert [note.step for note in notes] == [6, 7]  # so the second restart found nothing to hide


def test_deleted_events_come_back_from_the_log(tmp_path):
    with TensorBoardWriter(tmp_path) as writer:
        writer.write(1, {"x": 1})
    next(tmp_path.glob("events.*")).unlink()
    TensorBoardWriter(tmp_path).close()
    assert read_tensorboard(tmp_path) == {"x": [(1, 1)]}


def test_a_late_point_takes_nothing_from_a_store_that_is_older_than_its_log(tmp_path, monkeypatch):
    monkeypatch.setattr(InADict, "stored", {"x": {100: 1, 200: 2}})
    with InADict(tmp_path) as writer:
        writer.write(400, {"x": 4})
        writer.write(150, {"x": 5})
    assert InADict.stored == {"x": {100: 1, 150: 5, 200: 2, 400: 4}}


def test_a_restart_hides_nothing_of_a_summary_writer_in_the_same_folder(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with TensorBoardWriter(tmp_path) as writer, SummaryWriter(tmp_path) as other:
        for step in (1, 2):
            writer.write(step, {"x": step})
        other.add_scalar("theirs", 5, 1)
    TensorBoardWriter(tmp_path).close()
    assert read_tensorboard(tmp_path) == {"x": [(1, 1), (2, 2)], "theirs": [(1, 5)]}
