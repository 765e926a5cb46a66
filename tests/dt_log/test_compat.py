import argparse
import copy
import pickle
import re
import subprocess
import sys

import pytest
import torch
import tqdm

from dt_log import compat as c
from dt_log.compat import _shell

from ..metric_files import events, read_tensorboard


def _printing(rank):
    c.print0("a")
    c.mprint("b")
    for _ in range(2):
        c.printonce("c", id="once")
        c.print0once("d")
    c.prGreen("e")
    sys.stdout.flush()


def test_printing_by_rank(ranks):
    assert [outcome.output.split() for outcome in ranks.outcomes(2, _printing)] == [list("abcde"), list("ce")]
    assert issubclass(c.tqdm0, tqdm.tqdm)


def test_colour_echo_and_timer(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.delenv("NO_COLOR", raising=False)
    c.prRed("a")
    monkeypatch.setenv("NO_COLOR", "1")
    c.prRed("b")
    c.echo('$(true) "; x')
    timer = c.Timer()
    timer.start()
    timer.stop(iter=10)
    with pytest.raises(c.TimerError):
        timer.stop()
    expected = r'\x1b\[91ma\x1b\[0m\nb\n\[.*\] test_compat.py:\d+: \$\(true\) "; x\nElapsed time: .* per second\n'
    assert re.fullmatch(expected, capsys.readouterr().out)
    assert c.time_str("%z", tz="Asia/Shanghai") == "+0800"


def _distributed_mode(rank, folder, only_master):
    c.init_distributed_mode(None)
    c.init_distributed_mode(local_out_path=folder / str(rank), only_sync_master=only_master, timeout=30)
    print("out", flush=True)
    print("err", file=sys.stderr)
    installed = isinstance(sys.stdout, c.SyncPrint) and isinstance(sys.stderr, c.SyncPrint)
    if installed:
        sys.stdout.close()
        assert not isinstance(sys.stdout, c.SyncPrint)
    return installed


@pytest.mark.parametrize("only_master", [False, True])
def test_init_distributed_mode(ranks, tmp_path, only_master):
    for _ in range(2):
        outcomes = ranks.outcomes(3, _distributed_mode, tmp_path, only_master, env=lambda r: {"LOCAL_RANK": str(r % 2)})
    assert [(o.value, "out" in o.output) for o in outcomes] == [(True, True), (False, False), (not only_master, True)]
    for name in ("out", "err"):
        line = rf"\[.*\] test_compat.py:\d+: {name}\n"
        assert re.fullmatch(rf"{line}\n=+ RESTART .*\n{line}", (tmp_path / "0" / f"std{name}.txt").read_text())
    assert "no process group" in ranks.outcomes(2, _distributed_mode, tmp_path, False, group=False)[0].error


def test_logger_nests_and_merges_the_streams(tmp_path, capsys):
    before = sys.stdout, sys.stderr
    with c.Logger(file_name=str(tmp_path / "log.txt"), file_mode="a", should_flush=True):
        print("a", file=sys.stderr)
        with c.Logger() as inner:
            assert sys.stdout is sys.stderr is inner
            print("b")
    assert (sys.stdout, sys.stderr) == before
    assert (*capsys.readouterr(), (tmp_path / "log.txt").read_text()) == ("a\nb\n", "", "a\nb\n")


def test_tensorboard_logger(tmp_path):
    board = c.DistLogger(c.TensorboardLogger(log_dir=tmp_path, filename_suffix="_x"), verbose=True)
    board.update(head="start", step=-1, a=torch.tensor(2**20, dtype=torch.bfloat16), skipped=None)
    for _ in range(1000):
        board.update(b=board.step)
        board.log_tensor_as_distri("weights", torch.arange(3))
        board.log_image("image", torch.zeros(3, 2, 2))
        board.set_step()
    board.set_step(7)
    board.flush()
    board.close()
    assert read_tensorboard(tmp_path) == {"start/a": [(-1, 2**20)], "scalar/b": [(0, 0), (499, 499), (999, 999)]}
    assert len(events(tmp_path).Images("image")) == 3
    assert len(events(tmp_path).Histograms("weights")) == 3
    assert board.step == 7
    for silent in (c.DistLogger(None, True), c.DistLogger(board, False)):
        assert not copy.deepcopy(silent).writer.add_text("a", "b").anything()


def _synchronize(rank):
    logger, meter = c.MetricLogger(delimiter=" | "), c.SmoothedValue(window_size=2, fmt="{value:.1f}")
    logger.update(**[{"loss": 1, "acc": 100, "none": None}, {"acc": 50, "loss": 3, "extra": 7}][rank])
    meter.update(rank, n=rank + 2)
    for _ in range(2):
        logger.synchronize_between_processes()
        meter.synchronize_between_processes()
        assert logger.loss.global_avg == 2
        assert logger.acc.global_avg == 75
        assert logger.extra.global_avg == 7
        assert meter.count == 5
        assert meter.total == 3
        assert list(meter.deque) == [rank]
    logger.meters["loss"].update(5)
    logger.synchronize_between_processes()
    return str(copy.deepcopy(pickle.loads(pickle.dumps(logger))))


def test_synchronize(ranks):
    assert ranks.run(2, _synchronize)[1] == "acc: 50.0000 (75.0000) | loss: 4.0000 (3.5000) | extra: 7.0000 (7.0000)"


def test_time_preds():
    meter = c.SmoothedValue()
    assert meter.time_preds(5)[:2] == (0, "0:00:00")
    meter.update(61)
    seconds, clock, moment = meter.time_preds(60)
    assert seconds == 3660
    assert clock == "1:01:00"
    assert bool(re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d", moment))


class Prefetcher:
    def __init__(self):
        self.items = iter("abc")
        self.preload = None

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.items)


def test_log_every_by_lines(capsys):
    logger, items = c.MetricLogger(), iter(range(1000))
    assert logger.log_iters == set()
    assert list(logger.log_every(30, 100, items, 5, "{x}")) == list(zip(range(30, 100), range(70), strict=True))
    assert next(items) == 70
    assert logger.log_iters == {0, 24, 30, 49, 74, 99}
    assert logger.iter_time.count == 70
    assert logger.data_time.count == 70
    output = capsys.readouterr().out
    assert re.findall(r"\{x\}  \[ (\d+)/100\]", output) == ["30", "49", "74", "99"]
    assert "{x} Total time: " in output
    for source in (list("abc"), Prefetcher()):
        assert list(logger.log_every(start_it=1, max_iters=2, itrt=source, print_freq=1)) == list(enumerate("abc"))
    assert list(logger.log_every(1, 2, 2, 1)) == [(0, 0), (1, 1)]


def test_log_every_by_steps(capsys):
    logger = c.MetricLogger()
    logger.add_meter("lr", c.SmoothedValue(window_size=1, fmt="{value:.6f}"))
    for item in logger.log_every(torch.arange(6), 4, header="Epoch: [0]"):
        logger.update(lr=item)
    assert re.findall(r"\[(\d)/6\].*lr: (\d)", capsys.readouterr().out) == [(i, i) for i in "045"]
    assert list(logger.log_every([], 1)) == []
    assert list(logger.log_every(iter("a"), print_freq=1)) == ["a"]


def test_shell(tmp_path, monkeypatch):
    assert c.os_system("exit 3") == 3
    assert c.os_system_get_stdout("echo a | tr a b") == "b\n"
    assert c.os_system_get_stdout_stderr("echo a; echo b >&2") == ("a\n", "b\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(_shell, "_TIMEOUT", 0.5)
    with pytest.raises(subprocess.TimeoutExpired):
        c.os_system_get_stdout_stderr("echo try >> tries; sleep 600 | cat")
    assert (tmp_path / "tries").read_text() == "try\n" * 3


def test_what_the_classic_meters_allow():
    meter = c.SmoothedValue(fmt="{value:3d} {count:d} {avg:.1f}")
    meter.update(7)
    meter.update(8)
    assert str(meter) == "  8 2 7.5"
    meter.count, meter.total = 10, 50
    meter.update(16)
    assert (meter.count, meter.total, meter.global_avg) == (11, 66, 6)


def test_printing_once_takes_prints_keywords(capsys):
    for function in (c.printonce, c.print0once) * 2:
        function(function.__name__, 1, sep="-", flush=True)
    assert capsys.readouterr().out == "printonce-1\nprint0once-1\n"


def test_the_other_init_distributed_mode_is_named():
    before = print, sys.stdout
    with pytest.raises(TypeError, match="use dt_dist.compat.init_distributed_mode"):
        c.init_distributed_mode(argparse.Namespace())
    assert (print, sys.stdout) == before
