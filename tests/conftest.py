import contextlib
import importlib.util
import os
import re
import signal
import sys

import pytest

from .played_cuda import is_playing
from .played_cuda.build import play
from .programs import ROOT
from .ranks import LAUNCHER_PREFIXES, Ranks
from .s3 import s3_server

# The nccl suite runs with whatever a GPU machine has: without these, and without dt being installed.
OPTIONAL = "PIL accelerate click datasets hypothesis omegaconf mlflow psutil pydantic pytz safetensors scipy sklearn "
OPTIONAL += "gymnasium tensorboard torchdata torchmetrics tqdm typer requests wandb"
MISSING = {name for name in OPTIONAL.split() if importlib.util.find_spec(name) is None}

with contextlib.suppress(ImportError):
    from hypothesis import HealthCheck, settings

    settings.register_profile(
        "dt", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
    )
    settings.load_profile("dt")


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--backend", choices=["gloo", "nccl"], default="gloo", help="nccl runs the distributed tests only")
    parser.addoption("--played", action="store_true", help="with nccl, use the GPUs that tests/played_cuda plays")
    parser.addoption("--one-gpu", action="store_true", help="on gloo, rehearse what nccl would run with one GPU")
    parser.addoption("--optin", action="append", default=[], help="also run the tests with this optin marker")
    if not pluginmanager.hasplugin("timeout"):
        parser.addini("timeout", "for pytest-timeout")


def is_gpu_suite(config):
    return config.getoption("--backend") == "nccl" or config.getoption("--one-gpu")


def pytest_configure(config):
    os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's idle threads spin, on the cores that other tests need
    signal.signal(signal.SIGINT, signal.default_int_handler)  # after a shell's `&`, children would inherit "ignore"
    config.addinivalue_line("markers", "timeout(seconds): for pytest-timeout")
    if config.getoption("--backend") == "gloo":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or a plain init() would choose nccl
    elif config.getoption("--played"):
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        play()
    sources = [path for path in ROOT.glob("packages/dt-*/src/dt_*") if importlib.util.find_spec(path.name) is None]
    if is_gpu_suite(config) and sources:
        folders = [str(path.parent) for path in sources]
        sys.path[:0] = folders
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))


def suits_the_backend(item):
    if item.get_closest_marker("played"):
        return is_playing()
    return not item.get_closest_marker("cpu_only" if item.config.getoption("--backend") == "nccl" else "gpus")


def pytest_terminal_summary(terminalreporter):
    if is_playing():
        terminalreporter.write_line("CUDA and nccl were played on the CPU. Nothing ran on a real GPU.")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    chosen = []
    for item in items:
        if "ranks" in getattr(item, "fixturenames", ()):
            item.add_marker("distributed")
        elif is_gpu_suite(config):
            continue
        marker = item.get_closest_marker("optin")
        if suits_the_backend(item) and (marker is None or marker.args[0] in config.getoption("--optin")):
            chosen.append(item)
    items[:] = chosen


def skip_if_a_package_is_missing(report, node):
    if report.failed and is_gpu_suite(node.config):
        for name in MISSING.intersection(re.findall(r"No module named '(\w+)", report.longreprtext)):
            report.outcome, report.longrepr = "skipped", (str(node.path), 1, f"Skipped: needs {name}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skip_if_a_package_is_missing((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skip_if_a_package_is_missing((yield), item)


@pytest.fixture(autouse=True)
def no_launcher(monkeypatch):
    """The tests themselves may run inside a cluster job."""
    for name in list(os.environ):
        if name.startswith(LAUNCHER_PREFIXES):
            monkeypatch.delenv(name)


@pytest.fixture(autouse=True)
def no_marks_of_earlier_tests():
    """The packages leave each other notes on the sys module, which last as long as the process."""
    for name in [name for name in vars(sys) if name.startswith("dt_")]:
        delattr(sys, name)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("minio")) as env:
        yield env


@pytest.fixture(params=["path", pytest.param("s3", marks=pytest.mark.optin("servers"))])
def mirror(request, tmp_path, monkeypatch):
    """The address of an unused mirror."""
    if request.param == "path":
        return str(tmp_path / "mirror")
    for name, value in request.getfixturevalue("minio").items():
        monkeypatch.setenv(name, value)
    return f"s3://runs/{os.urandom(4).hex()} [1]"


@pytest.fixture
def ranks(request, tmp_path_factory):
    return Ranks(request.config.getoption("--backend"), tmp_path_factory, one_gpu=request.config.getoption("--one-gpu"))
