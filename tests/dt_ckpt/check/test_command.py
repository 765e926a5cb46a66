import json
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import pytest

import dt_ckpt

from ...programs import Program, mostly_long, python, run, script, torchrun
from .test_any_script import plain_script

CHECK = [sys.executable, "-m", "dt_ckpt", "check"]
START = "import sys, time, torch, dt_ckpt; print('last words'); ckpt = dt_ckpt.Checkpointer(sys.argv[1], {}); "
STEP = "import sys, torch; print('last words'); step = torch.optim.SGD([torch.ones(1)]).step; "


@pytest.fixture
def scratch():
    with tempfile.TemporaryDirectory() as folder:  # tmp_path is too long for the socket of a loader's worker
        yield {"TMPDIR": folder}
        assert not list(Path(folder).glob("dt-check-*"))


@pytest.mark.optin("chaos")
def test_a_vendored_copy_under_torchrun_with_compile_and_workers(tmp_path, scratch):
    shutil.copytree(Path(dt_ckpt.__file__).parent, tmp_path / "third_party" / "dt_ckpt")
    source = """
        import sys, torch, torch.distributed as dist
        from third_party import dt_ckpt

        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model = torch.compile(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1)), backend="eager")
        optimizer, bias, data = torch.optim.SGD(model.parameters(), lr=0.01), 0, torch.rand(99, 2)
        with dt_ckpt.Checkpointer(sys.argv[1], {"model": model}, background=True) as ckpt:
            start = ckpt.resume()
            loader = torch.utils.data.DataLoader(data[start:], num_workers=1, generator=torch.Generator())
            for step, batch in enumerate(loader, start):
                model(batch + bias).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
                bias += dist.get_rank()
                if step % 2:
                    ckpt.save(step + 1)
    """
    command = [*torchrun(2), script(tmp_path, source, "train.py"), "{out}/a b; touch injected"]
    output = run([*CHECK, "--json", "--saves=2", "--", *command], status=1, seconds=280, env=scratch, cwd=tmp_path)
    found = json.loads(output[output.index("{\n") :])
    assert "dt-ckpt check: resuming from step 2" in output
    assert (found["verdict"], found["step"]) == ("diverges", 4)
    assert (found["suspects"][0]["name"], found["suspects"][0]["ranks"]) == ("bias", [1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["third_party", "train.py"]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("print('last words'); 1 / 0", [], "It exited with status 1"),
        ("import time; print('last words'); time.sleep(600)", ["--timeout=2"], "No optimizer step was seen"),
        (STEP + "step(); step()", [], "No file was saved under {out} in 2 steps"),
        (START.replace("sys.argv[1]", "'mine'") + "ckpt.resume()", [], "mine, which is not under {out}"),
    ],
    ids=["crashes", "takes no step", "never saves", "ignores out"],
)
def test_a_script_that_cannot_be_checked(tmp_path, scratch, source, options, message):
    output = run([*CHECK, *options, "--", sys.executable, "-c", source, "{out}"], status=2, env=scratch, cwd=tmp_path)
    assert message in output
    assert "  | last words" in output
    assert not list(tmp_path.iterdir())


def test_a_script_that_crashes_on_resume_is_not_exact(scratch):
    source = START + "assert ckpt.resume() == 0, 'no way'; ckpt.save(1); ckpt.save(2)"
    output = run([*CHECK, "--", sys.executable, "-c", source, "{out}"], status=1, env=scratch)
    assert "From step 1, it does not continue" in output
    assert "AssertionError: no way" in output


@pytest.mark.parametrize(("words", "message"), [(["true"], "has no {out}"), (["./absent", "{out}"], "./absent")])
def test_usage(scratch, words, message):
    assert message in run([*CHECK, "--", *words], status=2, env=scratch)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_no_process(tmp_path, scratch, number):
    source = """if True:
        import os, pathlib, signal, sys, time
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        if os.fork() == 0:
            os.setsid()
            pathlib.Path(sys.argv[1]).touch()
        time.sleep(600)
    """
    with Program([*CHECK, "--", sys.executable, "-c", source, tmp_path / "up", "{out}"], env=scratch) as job:
        job.wait_for((tmp_path / "up").exists)
        job.process.send_signal(number)
        assert job.wait() == 130
        assert not job.processes()


def test_under_nohup_it_outlives_the_terminal(tmp_path, scratch):
    source = """if True:
        import os, signal, sys
        os.kill(os.getppid(), signal.SIGHUP)
        sys.exit("got to the end")
    """
    assert "got to the end" in run(
        ["nohup", *CHECK, "--", sys.executable, "-c", source, "{out}"], env=scratch, status=2
    )


@pytest.mark.parametrize("size", mostly_long([1, 2], [1]))
def test_a_script_with_no_dt_with_the_users_sitecustomize(tmp_path, scratch, size):
    script(tmp_path, "import builtins; builtins.MINE = True", "sitecustomize.py")
    source = plain_script(setup="assert MINE; seen = 0", after="seen += RANK == SIZE - 1; batch_scale = 1 + seen")
    command = [*(torchrun(2) if size == 2 else [sys.executable]), script(tmp_path, source, "train.py"), "{out}"]
    env = {**scratch, "PYTHONPATH": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    options = ["--json", "--resume-with=resume 'two words'", "--resume-at=4", "--ignore=batch_scale"]
    output = run([*CHECK, *options, "--", *command], status=1, seconds=280, env=env, cwd=tmp_path)
    found = json.loads(output[output.index("{\n") :])
    assert "The check needs about" in output
    assert (found["verdict"], found["resumed_at"]) == ("diverges", [4])
    assert (found["suspects"][0]["name"], found["suspects"][0]["ranks"]) == ("seen", [size - 1])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["sitecustomize.py", "train.py"]


def test_a_normal_run_imports_none_of_it():
    assert (
        python("import sys, dt_ckpt; dt_ckpt.Checkpointer; print([n for n in sys.modules if 'ckpt._check.' in n])")
        == "[]\n"
    )
