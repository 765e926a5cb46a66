import builtins
import contextlib
import inspect
import io
import logging
import pickle
import re
import sys
import threading
from datetime import timedelta, timezone

import pytest
import tqdm

import dt_log
from dt_log._core.console import printing as _printing

from ...programs import python, run, script

STAMP = r"\[\d\d-\d\d \d\d:\d\d:\d\d\]"


@pytest.fixture
def second_node(monkeypatch):
    for name, value in {"RANK": "2", "WORLD_SIZE": "4", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)


def test_print0(second_node, capsys):
    dt_log.print0("a")
    dt_log.print0("b", local=True, end="")
    dt_log.print0("c", force=True)
    assert capsys.readouterr().out == "bc\n"


def test_print_once_forgets_the_oldest(capsys, monkeypatch):
    monkeypatch.setattr(_printing, "_REMEMBERED", 2)
    monkeypatch.setattr(_printing, "_seen", type(_printing._seen)())
    for text in "aabacab":
        dt_log.print_once(text, end="")
    dt_log.print_once([1], key="k", end="")
    dt_log.print_once([2], key="k", end="")
    assert capsys.readouterr().out == "abcb[1]"


def test_tqdm0_is_brief_off_a_terminal():
    file = io.StringIO()
    bar = dt_log.tqdm0(range(1000), "name", None, True, file)
    for index in bar:
        bar.set_postfix(loss=index)
        bar.set_description("name")
    assert isinstance(bar, tqdm.tqdm)
    assert file.getvalue().count("\r") == 2
    assert "1000/1000" in file.getvalue()
    assert "loss=999" in file.getvalue()


def test_tqdm0_is_silent_on_other_ranks(second_node, capsys):
    assert list(dt_log.tqdm0(range(2), disable=False)) == [0, 1]
    assert capsys.readouterr().err == ""


def test_the_prefix_names_the_users_line(capsys):
    def helper():
        print("deep", deeper=1)

    with dt_log.route_print():
        line = sys._getframe().f_lineno
        print("a", 1, sep="-", end="")
        print("{b}")
        helper()
        dt_log.print0("zero")
        list(dt_log.MetricLogger().track([0]))
        print("bare", clean=True)
        print()
    lines = re.sub(f"{STAMP} test_printing.py:", "", capsys.readouterr().out).splitlines()
    assert lines[:3] == [f"{line + 1}: a-1{{b}}", f"{line + 3}: deep", f"{line + 4}: zero"]
    assert lines[3].startswith(f"{line + 5}: step 1/1")
    assert lines[4:] == ["bare", ""]


def test_routing_nests_and_leaves_files_alone(second_node, capsys):
    original, file = print, io.StringIO()
    outer = dt_log.route_print(prefix=False)
    print("silent")
    print("silent", file=sys.stderr)
    print("file", file=file)
    print("forced", force=True)
    dt_log.print0("local", local=True)
    with dt_log.route_print(local=True, prefix=False):
        outer.close()
        print("inner")
    assert builtins.print is original
    assert (*capsys.readouterr(), file.getvalue()) == ("forced\nlocal\ninner\n", "", "file\n")


def test_routed_print_can_be_inspected_pickled_and_threaded(capsys):
    original = print
    with dt_log.route_print():
        assert print.__name__ == "print"
        assert print.__module__ == "builtins"
        assert inspect.unwrap(print) == original
        assert pickle.loads(pickle.dumps([print, original, len])) == [print, print, len]
        threads = [threading.Thread(target=lambda: [print("a", "b") for _ in range(500)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(re.findall(rf"(?m)^{STAMP} \S+ a b$", capsys.readouterr().out)) == 2000


@pytest.mark.parametrize("first", ["pass", "import torch._dynamo"])
def test_torch_compile(first):
    source = f"""
        import dt_log, torch
        {first}
        dt_log.route_print()
        @torch.compile(backend="eager")
        def double(x):
            print("inside")
            return x * 2
        print(double(torch.ones(1)).item())
    """
    # torch 2.6 numbers a compiled frame by its first line
    assert re.fullmatch(f"{STAMP} <string>:[57]: inside\n{STAMP} <string>:9: 2.0\n", python(source))


def test_logging(second_node, capsys):
    root, log = logging.getLogger(), logging.getLogger("lib")
    before = root.level, list(root.handlers)
    dt_log.configure_logging()
    with dt_log.configure_logging("debug"):
        log.info("hidden")
        log.warning("100%s", "%")
    with dt_log.configure_logging(local=True):
        log.info("shown")
    with pytest.raises(ValueError, match="LOUD"):
        dt_log.configure_logging("loud")
    assert (root.level, root.handlers) == before
    assert re.sub(STAMP, "", capsys.readouterr().err) == " [rank 2] WARNING lib: 100%\n [rank 2] INFO lib: shown\n"


def test_time_zones():
    assert dt_log.time_str("%z", "asia/shanghai") == "+0800"
    assert dt_log.time_str("%z", timezone(timedelta(hours=-3))) == "-0300"
    assert python("import dt_log; print(dt_log.time_str('%z'))", env={"TZ": "XXX-5"}) == "+0500\n"
    with pytest.raises(ValueError, match="Unknown time zone 'Mars'"):
        dt_log.route_print(tz="Mars")


def test_timer(monkeypatch):
    monkeypatch.setattr("time.perf_counter", iter([1.0, 3.5]).__next__)
    with dt_log.Timer(sync=True) as timer, pytest.raises(dt_log.TimerError, match="already running"):
        timer.start()
    monkeypatch.undo()
    assert timer.elapsed == 2.5
    with pytest.raises(dt_log.TimerError, match="not running"):
        timer.stop()


def test_tracebacks_show_on_every_rank():
    source = """
        import traceback, dt_log
        dt_log.route_print()
        traceback.print_exception(KeyError("caught"))
        raise KeyError("uncaught")
    """
    lines = python(source, env={"RANK": "1", "WORLD_SIZE": "2"}, status=1).splitlines()
    assert lines[0] == "KeyError: 'caught'"
    assert lines[-1] == "KeyError: 'uncaught'"


def test_redirected_output_is_the_users_own_but_a_tee_is_not(second_node, tmp_path):
    with dt_log.route_print():
        with contextlib.redirect_stdout(io.StringIO()) as buffer:
            print("kept")
        with dt_log.Tee(tmp_path / "log"):
            print("silent")
    assert buffer.getvalue() == "kept\n"
    assert (tmp_path / "log").read_text() == ""


@pytest.mark.parametrize("rank", [0, 1])
def test_logging_under_hydra(tmp_path, rank):
    source = """
        import logging, hydra, dt_log

        @hydra.main(version_base=None)
        def main(config):
            with dt_log.configure_logging():
                logging.getLogger("mine").info("during")
            logging.getLogger("mine").info("after")

        main()
    """
    env = {"RANK": str(rank), "WORLD_SIZE": "2"}
    output = run([sys.executable, script(tmp_path, source), f"hydra.run.dir={tmp_path}"], env=env)
    assert output.count("during") == 1 - rank
    assert output.count("after") == 1
    assert "during" in (tmp_path / "script.log").read_text()


@pytest.mark.parametrize("wrapper", ["handlers.MemoryHandler(1, target=console)", "handlers.QueueHandler(records)"])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_handler_that_wraps_the_consoles_is_replaced_too(wrapper, rank):
    source = f"""
        import logging, queue, dt_log
        from logging import handlers
        console, records = logging.StreamHandler(), queue.Queue()
        listener = handlers.QueueListener(records, console)
        listener.start()
        logging.root.addHandler({wrapper})
        dt_log.configure_logging()
        logging.info("hello")
        listener.stop()
    """
    assert python(source, env={"RANK": str(rank), "WORLD_SIZE": "2"}).count("hello") == 1 - rank
