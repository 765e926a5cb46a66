"""Every check of the project. `nox` runs the default ones, and `nox -l` lists all."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "virtualenv"
nox.options.error_on_missing_interpreters = True  # or `pythons` would pass without them

TORCH = os.environ.get("DT_TORCH", "torch==2.13.0")  # any requirement, such as torch==2.11.0
SHARED = Path(".nox/shared").absolute()
PYTHON = str(SHARED / ("Scripts" if os.name == "nt" else "bin") / "python")
PROJECT = nox.project.load_toml("pyproject.toml")
EXTRAS = "examples,safetensors"
SUITES = ["dt_cli_parse", "dt_rand", "dt_log", "dt_dist", "dt_ckpt", "end_to_end"]
# `suite` runs these on gloo, and quicker tests cover their CUDA paths.
SLOW_WHEN_PLAYED = [
    "dt_ckpt/state/test_programs.py",
    "end_to_end/test_check.py",
    "end_to_end/test_data_examples.py",
    "end_to_end/test_example.py",
    "end_to_end/test_syncs.py::test_a_slow_write_is_no_timeout",
    "packaging/test_docs.py",
]

# `suite` runs the gloo tests and the packaging ones in one go, which starts the ranks' fork server only once.
nox.options.sessions = ["lint", "types", "build", "docs", "suite", "gpus"]

_installed: set[tuple[str, ...]] = set()


def group(*names: str) -> tuple[str, ...]:
    return nox.project.dependency_groups(PROJECT, *names)


def shared(session: nox.Session, *requirements: str) -> None:
    """Sessions that need torch share one environment, so that it is installed once. dt is installed, not linked."""
    if not SHARED.exists():
        session.run(sys.executable, "-m", "virtualenv", str(SHARED), silent=True)
    if requirements not in _installed:
        session.run(PYTHON, "-m", "pip", "install", "--no-compile", TORCH, f".[{EXTRAS}]", *requirements, silent=True)
        # pip would compile on one core, and the libraries' own tests too. A few files are for newer Pythons, and fail.
        compile_all = ["-m", "compileall", "-qq", "-j0", "-x", "/tests/", str(SHARED)]
        session.run(PYTHON, *compile_all, silent=True, success_codes=[0, 1])
        _installed.add(requirements)


def pytest(session: nox.Session, *args: str, python: str = PYTHON) -> None:
    # Thousands of ranks import the tests, so their bytecode is kept also where the environment says otherwise.
    session.run(python, "-m", "pytest", "-q", *args, *session.posargs, env={"PYTHONDONTWRITEBYTECODE": None})


@functools.cache
def has_gpu() -> bool:
    return subprocess.call([PYTHON, "-c", "import torch; raise SystemExit(not torch.cuda.is_available())"]) == 0


@nox.session(reuse_venv=True)
def lint(session: nox.Session) -> None:
    """ruff's checks and formatting."""
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")


@nox.session(python=False)
def types(session: nox.Session) -> None:
    """Strict mypy on the source and the examples."""
    shared(session, *group("test", "types", "docs"))
    session.run(PYTHON, "-m", "mypy")


@nox.session(reuse_venv=True)
def build(session: nox.Session) -> None:
    """An sdist and a wheel of each of the six projects."""
    session.install(*group("build"))
    shutil.rmtree("dist", ignore_errors=True)
    session.run("hatch", "build", "--all", silent=True)
    if len(built := sorted(os.listdir("dist"))) != 12:
        session.error(f"expected six sdists and six wheels, got {built}")


@nox.session(python=False)
@nox.parametrize(
    ("package", "backend"),
    [
        nox.param(package, backend, id=f"{package}-{backend}", tags=[backend])
        for backend in ("gloo", "nccl")
        for package in SUITES
        if (package, backend) != ("dt_cli_parse", "nccl")  # it has no distributed tests
    ],
)
def tests(session: nox.Session, package: str, backend: str) -> None:
    """One package's tests on one backend."""
    shared(session, *group("test", "types", "docs"))
    if backend == "gloo":
        pytest(session, f"tests/{package}", "-n2")
    elif has_gpu():
        pytest(session, f"tests/{package}", "--backend=nccl")
    else:
        session.error("nccl needs a GPU and a CUDA build of torch, and torch sees no GPU here. See `nox -s played`.")


@nox.session(python=False)
def gpus(session: nox.Session) -> None:
    """The nccl tests on this machine's GPUs. Where there is none, the session `played` runs in its place."""
    shared(session, *group("test", "types", "docs"))
    if not has_gpu():
        session.notify("played")
        session.skip("there is no GPU")
    pytest(session, "tests", "--backend=nccl")


@nox.session(python=False, default=False)
def played(session: nox.Session) -> None:
    """The nccl tests, with CUDA and nccl played on the CPU by tests/played_cuda."""
    if shutil.which(os.environ.get("CXX", "c++")) is None:
        session.skip("left out: the played CUDA needs a C++ compiler, such as g++")
    shared(session, *group("test", "types", "docs"))
    if subprocess.call([PYTHON, "-c", "import torch; raise SystemExit(torch.backends.cuda.is_built())"]) != 0:
        session.skip("left out: the played CUDA needs torch's CPU build")
    session.run(PYTHON, "-m", "tests.played_cuda.build")
    left_out = [f"--deselect=tests/{test}" for test in SLOW_WHEN_PLAYED]
    pytest(session, "tests", "--backend=nccl", "--played", "-n2", "--dist=worksteal", *left_out)


@nox.session(python=False)
def suite(session: nox.Session) -> None:
    """All tests on gloo, and the packaging ones."""
    shared(session, *group("test", "types", "docs"))
    pytest(session, "tests", "-n2", "--dist=worksteal")


@nox.session(python=False)
def packaging(session: nox.Session) -> None:
    """Installing, vendoring, stored formats, and the code in the docs."""
    shared(session, *group("test", "types", "docs"))
    pytest(session, "tests/packaging", "-n2")


@nox.session(python=False)
def docs(session: nox.Session) -> None:
    """The manual as a site, in build/docs. Any warning is an error."""
    shared(session, *group("test", "types", "docs"))
    session.run(PYTHON, "-m", "sphinx", "-q", "-W", "--keep-going", "-E", "docs", "build/docs")


@nox.session(python=False, default=False)
def common(session: nox.Session) -> None:
    """Copy the files in packages/common and packages/sync over their copies in the packages."""
    for copy in Path("packages").glob("dt-*/src/**/sync"):
        shutil.copytree("packages/sync", copy, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
        session.log(f"wrote {copy}")
    for original in Path("packages/common").glob("*.py"):
        for copy in Path("packages").glob(f"dt-*/src/**/{original.name}"):
            shutil.copyfile(original, copy)
            session.log(f"wrote {copy}")


@nox.session(python=False, default=False)
def demo(session: nox.Session) -> None:
    """Train, kill, resume, and compare the weights."""
    shared(session, "psutil")
    session.run(PYTHON, "-m", "tests.end_to_end.demo")


@nox.session(python=False, default=False)
def chaos(session: nox.Session) -> None:
    """200 random kills, 1,000 damaged checkpoints, 4,000 random states, and 30 launches that must exit cleanly."""
    shared(session, *group("test"))
    pytest(session, "--optin=chaos", "-m", "optin", "-rP")


@nox.session(python=False, default=False)
def launchers(session: nox.Session) -> None:
    """Real SLURM, Open MPI and MPICH. Needs root and the Debian packages in docs/contributing.md."""
    shared(session, *group("test"))
    pytest(session, "--optin=launchers", "-m", "optin")


@nox.session(python=False, default=False)
def servers(session: nox.Session) -> None:
    """Real nginx, MinIO and MLflow servers on loopback, and models from the Hugging Face Hub."""
    shared(session, *group("test", "servers"))
    pytest(session, "--optin=servers", "-m", "optin")


@nox.session(python=False, default=False)
def libraries(session: nox.Session) -> None:
    """Resuming and checking programs that use transformers, Lightning, Opacus and other large libraries."""
    shared(session, *group("test", "libraries"))
    pytest(session, "--optin=libraries", "-m", "optin", "-n2")


@nox.session(python=False, default=False)
def bench(session: nox.Session) -> None:
    """The benchmarks, as Markdown tables. Name some to run only those: nox -s bench -- dist rand."""
    shared(session, *group("test", "bench"))
    session.run(PYTHON, "-m", "tests.benchmarks", *session.posargs)


@nox.session(python=False, default=False)
def coverage(session: nox.Session) -> None:
    """Branch coverage of the packages' tests, subprocesses included."""
    shared(session, *group("test"))
    session.run(PYTHON, "-m", "coverage", "erase")
    session.run(PYTHON, "-m", "coverage", "run", "-m", "pytest", "-q", "-n2", *(f"tests/{name}" for name in SUITES))
    session.run(PYTHON, "-m", "coverage", "combine", "-q")
    session.run(PYTHON, "-m", "coverage", "report")


@nox.session(python=["3.10", "3.11", "3.12", "3.13"], default=False)
def pythons(session: nox.Session) -> None:
    """The two packages that need no torch, with none installed."""
    tools = ["pytest", "pytest-timeout", "hypothesis", "psutil", "typer", "click", "rich", "hydra-core"]
    session.install("packages/dt-log", "packages/dt-cli-parse", *tools)
    files = [f"tests/dt_log/{name}" for name in ("capture", "console", "test_without_torch.py")]
    pytest(session, "tests/dt_cli_parse", *files, "-k", "not torch_compile and not loader", python="python")


@nox.session(default=False, reuse_venv=True)
@nox.parametrize(
    ("python", "versions"), [nox.param("3.10", "oldest", id="oldest"), nox.param("3.15", "newest", id="newest")]
)
def torches(session: nox.Session, versions: str) -> None:
    """All packages with the lowest declared Python and dependencies, or with the newest that torch has a build for."""
    declared = [*PROJECT["project"]["dependencies"]]
    for extra in ("tensorboard", "safetensors"):
        declared += PROJECT["project"]["optional-dependencies"][extra]
    if versions == "oldest":
        wanted = [requirement.replace(">=", "==") for requirement in declared]
        wanted.append("pyarrow<21")  # the newest refuse NumPy 1 when they are imported, which scikit-learn does
    else:
        wanted = ["-U", *declared]
    session.install(*wanted, f".[{EXTRAS}]", *group("test"))
    pytest(session, "-n2", "--dist=worksteal", *(f"tests/{name}" for name in SUITES[1:]), python="python")
