import subprocess
import sys

from .measure import interleave
from .report import compare


def _importing(name, first="sys"):
    source = f"import time, {first}; began = time.perf_counter(); import {name}; print(time.perf_counter() - began)"
    return lambda: float(subprocess.check_output([sys.executable, "-c", source]))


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
