"""Builds the played CUDA for this Python's torch, unless that has been done: `python -m tests.played_cuda.build`."""

import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

from . import is_playing

HERE = Path(__file__).parent
STARTUP = HERE / "startup"
COMPILER = os.environ.get("CXX", "c++")


def build():
    """The library's path."""
    torch = Path(importlib.util.find_spec("torch").origin).parent
    sources = sorted((HERE / "native").iterdir())
    recipe = [str(torch), importlib.metadata.version("torch"), *(source.read_text() for source in sources)]
    name = hashlib.sha256("\0".join(recipe).encode()).hexdigest()[:16]
    library = HERE.parent.parent / "build" / "played_cuda" / f"{name}.so"
    if not library.exists():
        shutil.rmtree(library.parent, ignore_errors=True)
        library.parent.mkdir(parents=True)
        # The files are compiled as one, since reading torch's headers takes most of the time.
        whole = "".join(f'#include "{source.name}"\n' for source in sources if source.suffix == ".cpp")
        command = [
            COMPILER,
            "-std=c++20",
            "-O1",
            "-shared",
            "-fPIC",
            "-x",
            "c++",
            "-",
            "-o",
            library.with_suffix(".part"),
        ]
        command += ["-I", HERE / "native", "-isystem", torch / "include"]
        command += ["-L", torch / "lib", "-lc10", "-ltorch_cpu", "-Xlinker", "-rpath", "-Xlinker", torch / "lib"]
        subprocess.run(command, input=whole, text=True, check=True)
        library.with_suffix(".part").rename(library)
    return library


def play():
    """From now on, torch has played GPUs in this process and in every Python that it starts."""
    if is_playing():
        return
    assert "torch" not in sys.modules, "torch has already asked whether there is CUDA"
    os.environ["DT_PLAYED_CUDA"] = str(build())
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(STARTUP), os.environ.get("PYTHONPATH")]))
    runpy.run_path(str(STARTUP / "sitecustomize.py"))


if __name__ == "__main__":
    print(build())
