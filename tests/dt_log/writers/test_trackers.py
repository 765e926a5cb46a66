"""MLflow is read through its own client, and W&B's offline files through its own message types."""

import collections
import json
import os
import random
import signal
import socket
import struct
import sys
import threading
import time
import warnings

import pytest

import dt_log
from dt_log._trackers import mlflow as mlflow_writer
from dt_log._trackers import tracked

from ...programs import Program, is_listening, python
from ...ranks import free_port, patch

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")]


@pytest.fixture(autouse=True)
def nothing_leaves_the_machine(tmp_path, monkeypatch):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true"}
    settings |= {"WANDB_BASE_URL": "http://127.0.0.1:1", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    settings |= {f"WANDB_{name}_DIR": str(tmp_path / "wandb-home") for name in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(params=["files", pytest.param("server", marks=pytest.mark.optin("servers"))])
def uri(request, tmp_path):
    if request.param == "files":
        yield (tmp_path / "mlruns").as_uri()
        return
    port = free_port()
    options = [f"--backend-store-uri=sqlite:///{tmp_path}/db", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    env = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with Program([sys.executable, "-m", "mlflow", "server", *options], cwd=tmp_path, env=env) as server:
        server.wait_for(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}"


def read_mlflow(uri):
    """Each run's series, oldest run first."""
    from mlflow import MlflowClient

    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("Default").experiment_id], order_by=["start_time"])
    return [
        {
            name: sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, name))
            for name in run.data.metrics
        }
        for run in runs
    ]


def log(folder, uri, start, stop, offset=0, **options):
    with dt_log.MlflowWriter(folder, start_step=start, tracking_uri=uri, **options) as writer:
        for step in range(start + 1, stop + 1):
            writer.write(step, {"x": step + offset, "perf/rate": random.random()})


def series(steps, offset=0):
    return [(step, step + offset) for step in steps]


def killer():
    """A function that kills this process between two calls to MLflow. Unlike a server, its file store could be torn."""
    lock = threading.Lock()

    def locked(method):
        def call(*args):
            with lock:
                return method(*args)

        return call

    for name in ("connect", "send", "finish"):
        patch(mlflow_writer._Run, name, locked(getattr(mlflow_writer._Run, name)))
    return locked(lambda: os.kill(os.getpid(), signal.SIGKILL))


def _killed(rank, folder, uri, start, stop):
    warnings.filterwarnings("ignore", category=DeprecationWarning)
    warnings.filterwarnings("ignore", category=FutureWarning)
    kill, writer = killer(), dt_log.MlflowWriter(folder, start_step=start, tracking_uri=uri)
    for step in range(start, stop + 1):
        writer.write(step, {"x": step})
        writer.write(step, {"acc@1": -step})
    kill()


def test_mlflow_has_one_run_with_each_step_once_after_kills(ranks, tmp_path, uri):
    for start, stop in [(0, 7), (0, 25), (20, 22)]:
        [outcome] = ranks.over_gloo().outcomes(1, _killed, tmp_path / "run", uri, start, stop, group=False)
        assert outcome.status == -signal.SIGKILL, outcome
    log(tmp_path / "run", uri, 20, 30)
    [run] = read_mlflow(uri)
    assert run["x"] == series(range(31))
    assert run["acc_at_1"] == [(step, -step) for step in range(26)]


def test_going_back_begins_a_new_run_with_the_shared_past(tmp_path, uri):
    log(tmp_path, uri, 0, 6)
    log(tmp_path, uri, 6, 6)
    with pytest.warns(UserWarning, match="rolled back to step 3, so MLflow gets a new run"):
        log(tmp_path, uri, 3, 5, offset=100)
    assert [run["x"] for run in read_mlflow(uri)] == [series(range(1, 7)), series([1, 2, 3]) + series([4, 5], 100)]


def test_a_fresh_start_with_other_values_is_a_new_run(tmp_path, uri):
    log(tmp_path, uri, 0, 1)
    with pytest.warns(UserWarning, match="Step 1 differs from the folder's earlier run"):
        log(tmp_path, uri, 0, 2, offset=100)
    assert [run["x"] for run in read_mlflow(uri)] == [series([1]), series([1, 2], 100)]


def test_a_resume_that_is_not_exact_stays_one_run_and_says_so(tmp_path, uri, capsys):
    log(tmp_path, uri, 0, 4)
    log(tmp_path, uri, 2, 5, offset=0.5)
    assert capsys.readouterr().err.count("differs from the earlier run at step 3") == 1
    assert [run["x"] for run in read_mlflow(uri)] == [[*series(range(1, 5)), (5, 5.5)]]


def test_an_id_finds_the_run_when_the_folder_is_lost(tmp_path, uri):
    log(tmp_path / "a", uri, 0, 4, id="spot 1")
    log(tmp_path / "b", uri, 2, 6, id="spot 1")
    assert [run["x"] for run in read_mlflow(uri)] == [series(range(1, 7))]


def test_another_id_names_the_new_run(tmp_path, uri):
    log(tmp_path / "a", uri, 0, 6, id="first")
    with pytest.warns(UserWarning, match="gets a new run, second"):
        log(tmp_path / "a", uri, 2, 4, offset=100, id="second")
    log(tmp_path / "b", uri, 4, 5, offset=100, id="second")
    assert [run["x"] for run in read_mlflow(uri)] == [series(range(1, 7)), series([1, 2]) + series([3, 4, 5], 100)]


def test_an_evaluator_scores_in_any_order(tmp_path, uri):
    for steps in ([200, 300], [100], [250, 400, 100]):
        with dt_log.MlflowWriter(tmp_path, tracking_uri=uri) as writer:
            for step in steps:
                writer.write(step, {"p<1": step, "p>1": 2})
    [run] = read_mlflow(uri)
    assert run["p_3c_1"] == series([100, 200, 250, 300, 400])
    assert len(run["p_3e_1"]) == 5


def test_what_a_tracker_missed_while_it_was_down_is_sent_later(tmp_path, uri):
    with socket.socket() as down, pytest.warns(UserWarning, match="Cannot send to MLflow|may lack some points"):
        down.bind(("127.0.0.1", 0))  # held, so that no server can have it, and not listening
        log(tmp_path, f"http://127.0.0.1:{down.getsockname()[1]}", 0, 4)
    with open(tmp_path / "mlflow-journal.jsonl", "a") as file:
        file.write('{"step": 5, "ti')
    log(tmp_path, uri, 4, 5)
    assert [run["x"] for run in read_mlflow(uri)] == [series(range(1, 6))]


def test_a_tracker_that_hangs_and_then_fails_holds_up_nothing_and_gets_no_duplicate(tmp_path, uri, monkeypatch):
    send, loop_has_ended, calls = mlflow_writer._Run.send, threading.Event(), []

    def send_and_lose_the_answer(self, points):
        send(self, [point._replace(time=len(calls)) for point in points])  # or MLflow would merge duplicates
        calls.append(loop_has_ended.wait(60))
        if len(calls) == 1:
            raise TimeoutError("no answer")

    monkeypatch.setattr(mlflow_writer._Run, "send", send_and_lose_the_answer)
    with pytest.warns(UserWarning, match="no answer"), dt_log.MlflowWriter(tmp_path, tracking_uri=uri) as writer:
        for step in range(5):
            writer.write(step, {"x": step})
        loop_has_ended.set()
    assert all(calls)
    assert [run["x"] for run in read_mlflow(uri)] == [series(range(5))]


def test_the_resume_check_reaches_no_tracker(tmp_path, monkeypatch):
    monkeypatch.setenv("DT_CKPT_CHECK", "[]")
    monkeypatch.setattr(tracked, "Sender", None)
    log(tmp_path / "run", uri := (tmp_path / "mlruns").as_uri(), 0, 2)
    assert read_mlflow(uri) == []


CONVENTIONS = """
    import sys, mlflow, pytest, dt_log

    with pytest.raises(ValueError, match="Pass tracking_uri="):
        dt_log.MlflowWriter(sys.argv[1], tracking_uri="nonsense://")
    mlflow.set_tracking_uri(sys.argv[2])
    experiment = mlflow.set_experiment("mine")
    with mlflow.start_run(), dt_log.MlflowWriter(sys.argv[1] + "/active") as writer:
        writer.write(1, {"x": 1})
    dt_log.MlflowWriter(sys.argv[1] + "/own").write(1, {"x": 2})
    1 / 0
"""


def test_mlflows_conventions_and_a_crash(tmp_path, uri):
    from mlflow import MlflowClient

    assert "ZeroDivisionError" in python(CONVENTIONS, tmp_path, uri, status=1)
    client = MlflowClient(uri)
    runs = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert sorted((run.data.metrics["x"], run.info.status) for run in runs) == [(1, "FINISHED"), (2, "FAILED")]


def test_a_long_history_is_sent_as_long_as_the_tracker_takes_it(tmp_path, uri, monkeypatch):
    send = mlflow_writer._Run.send
    monkeypatch.setattr("dt_log._trackers.sender._BATCH_LINES", 1)
    monkeypatch.setattr("dt_log._trackers.sender._CLOSE_SECONDS", 2)
    monkeypatch.setattr(mlflow_writer._Run, "send", lambda *args: time.sleep(0.1) or send(*args))
    log(tmp_path, uri, 0, 25)
    assert read_mlflow(uri)[0]["x"] == series(range(1, 26))


def read_wandb(path):
    """The file is a LevelDB log. These are shorter than one of its blocks, so no record is split."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, position, found = path.read_bytes(), 7, collections.defaultdict(list)
    assert len(data) < 32768
    while position < len(data):
        (length,) = struct.unpack_from("<4xH", data, position)
        record = Record.FromString(data[position + 7 : position + 7 + length])
        position += 7 + length
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for name in row.keys() & {"x", "y"}:
            found[name].append((row["step"], row[name]))
        if record.HasField("run"):
            found["id"] = record.run.run_id
        if record.HasField("exit"):
            found["status"] = record.exit.exit_code
    return found


WANDB = """
    import pathlib, sys, wandb, dt_log

    folder, init, summary = pathlib.Path(sys.argv[1]), wandb.init, {}

    def init_as_the_server_would(**options):
        assert options["resume"] == "allow"
        run = init(**options)
        run.summary.update(summary)
        return run

    def log(name, start, stop):
        (folder / name).mkdir()
        writer = dt_log.WandbWriter(folder, start_step=start, project="test", dir=folder / name)
        for step in range(start, stop):
            writer.write(step, {"x": step})
            writer.write(step, {"y": -step})
        return writer

    log("first", 0, 4).close()
    log("offline", 2, 6).close()
    summary["dt/last_steps"] = '{"x": 5, "y": 4}'
    wandb.init = init_as_the_server_would
    log("online", 5, 8)  # and exit closes it
    sys.exit(75)
"""


def test_wandb(tmp_path):
    python(WANDB, tmp_path, status=75)
    first, offline, online = (
        read_wandb(next(tmp_path.glob(f"{name}/wandb/offline-*/*.wandb"))) for name in ("first", "offline", "online")
    )
    assert first["id"] == offline["id"] == online["id"]
    assert (first["status"], online["status"]) == (0, 75)
    assert first["x"] == series(range(4))
    assert offline["x"] == series(range(6))  # offline, each start's folder has the whole history
    assert online["x"] == series([6, 7])
    assert online["y"] == [(step, -step) for step in (5, 6, 7)]


def test_two_runs_of_a_sweep_in_one_folder(tmp_path):
    source = """
        import os, sys, wandb, dt_log

        for number in (1, 2):
            os.environ.update(WANDB_SWEEP_ID="sweep", WANDB_RUN_ID=f"trial{number}")  # as an agent does
            with dt_log.WandbWriter(sys.argv[1], id="ignored") as writer:
                writer.write(number, {"x": number})
            wandb.teardown()
    """
    python(source, tmp_path)
    runs = sorted((run["id"], run["x"]) for run in map(read_wandb, tmp_path.glob("wandb/offline-*/*.wandb")))
    assert runs == [("trial1", [(1, 1)]), ("trial2", [(2, 2)])]


def test_a_sweep_in_one_process_whose_writers_are_never_closed(tmp_path):
    source = """
        import sys, dt_log

        for number in (1, 2):
            writer = dt_log.WandbWriter(f"{sys.argv[1]}/{number}")
            for step in (5, number):
                writer.write(step, {"x": number})
    """
    python(source, tmp_path)
    runs = [read_wandb(path) for path in sorted(tmp_path.glob("*/wandb/offline-*/*.wandb"))]
    assert [run["x"] for run in runs] == [[(5, 1), (1, 1)], [(5, 2), (2, 2)]]


def test_mistaken_arguments_fail_at_once(tmp_path):
    with pytest.raises(TypeError, match="projekt"):
        dt_log.WandbWriter(tmp_path, projekt="x")
    with pytest.raises(ValueError, match="Leave out resume="):
        dt_log.WandbWriter(tmp_path, resume="must")
    with pytest.raises(ValueError, match="id may hold"):
        dt_log.MlflowWriter(tmp_path, id="x' or '1")
