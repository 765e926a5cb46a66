import subprocess
import sys
import tempfile
import textwrap

from ..packaging.jobs import JOBS
from ..programs import ROOT
from .measure import interleave
from .report import Row, compare

MOST_LINES = dict(zip(JOBS, [900, 2400, 2600, 2600, 8500], strict=True))


def _importing(name, first="sys"):
    source = f"import time, {first}; began = time.perf_counter(); import {name}; print(time.perf_counter() - began)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", source]))


def _lines_loaded(job):
    source = [
        f"import sys, pathlib, {job.package}; sys.path.append({str(ROOT)!r})",
        textwrap.dedent(job.program),
        "from tests.packaging.jobs import loaded_files",
        f"print(sum(pathlib.Path(file).read_text().count('\\n') for file in loaded_files({job.package})))",
    ]
    with tempfile.TemporaryDirectory() as folder:
        return int(subprocess.check_output([sys.executable, "-c", "\n".join(source)], cwd=folder).split()[-1])


def rows():
    ours = {name: _importing(name) for name in ("dt_cli_parse", "dt_log", "dt_ckpt")}
    ours |= {name: _importing(name, "torch") for name in ("dt_dist", "dt_rand")}
    peers = {"Accelerate": _importing("accelerate", "torch"), "Fabric": _importing("lightning_fabric", "torch")}
    times = interleave({**ours, **peers, "`import torch`": _importing("torch")}, 5)
    for name in ours:
        after = name in ("dt_dist", "dt_rand")
        yield compare(
            f"`import {name}`{', after torch' if after else ''}",
            times,
            peers=list(peers) if after else (),
            limit=["`import torch`"],
            within={"`import torch`": 0.04 if name == "dt_log" else 0.05},
            ours=name,
        )
    for name, job in JOBS.items():
        lines, most = _lines_loaded(job), MOST_LINES[name]
        yield Row(f"Source loaded for {name}", f"{lines:,} lines", target=f"{most:,} lines", met=lines <= most)
