"""Costs at 16 and at 512 ranks, with Llama-7B's shapes."""

import concurrent.futures
import multiprocessing
import shutil
import tempfile
import time
from pathlib import Path

from ..played_cuda.build import play
from .measure import MIB, extra_memory, interleave
from .report import Row, compare, duration

FEW, MANY = 16, 512


def _accumulate():
    from . import llama

    times = interleave({"ours": llama.exchange_of_gradients(MANY), "16 ranks": llama.exchange_of_gradients(FEW)}, 15)
    yield compare(
        "`accumulate` on 512 ranks: host time of a step's exchange", times, limit=["16 ranks"], within={"16 ranks": 3}
    )
    few, many = map(llama.store_bytes_of_a_step, (FEW, MANY))
    name = "The same, with frozen parameters: store bytes for each rank"
    yield Row(
        name, f"{many:.0f}", limit=f"16 ranks: {few:.0f}", target="within 1.1x of 16 ranks", met=many <= 1.1 * few
    )


def _seal(ranks):
    from dt_ckpt._sharded.dcp_index import read_index
    from dt_ckpt._sharded.writer import seal

    from . import llama

    def timed(action, *args):
        began = time.perf_counter()
        action(*args)
        return time.perf_counter() - began

    with tempfile.TemporaryDirectory() as scratch:
        (first := Path(scratch, "first")).mkdir()
        llama.write_receipts(first, ranks, llama.SHAPES)
        second, known = shutil.copytree(first, Path(scratch, "second")), {}
        at_first, later = (timed(seal, folder, {}, list(range(ranks)), known) for folder in (first, second))
        name = f"Sharded save on {ranks} ranks: rank 0's seal, from the second save on"
        limit = f"the first, {duration(at_first)}: **{at_first / later:.3g}x faster**"
        yield Row(name, duration(later), limit=limit, target="10x faster than the first", met=at_first >= 10 * later)
        yield Row("The same: reading the index, on each rank of a resume", duration(timed(read_index, second)))


def _zero(ranks):
    from . import llama

    moved = llama.bytes_moved_by_a_zero_save(ranks)
    name = f"ZeRO save on {ranks} ranks: bytes moved"
    yield Row(name, f"{moved:.3g}x the state", target="within 1.1x of the state", met=moved <= 1.1)


def _host_memory_of_a_resume(is_played):
    """In MiB: the peak, the largest tensor, and all moments. No rank of DDP reads anything that another does not."""
    if is_played:
        play()
    import torch

    import dt_ckpt

    from . import llama

    with tempfile.TemporaryDirectory() as folder:
        state = llama.one_layer("cuda")
        with dt_ckpt.Checkpointer(folder, state) as ckpt:
            for parameter in state["model"]:
                parameter.grad = torch.ones_like(parameter)
            state["optimizer"].step()
            state["optimizer"].zero_grad()
            ckpt.save(1)
        fresh = llama.one_layer("cuda")
        with dt_ckpt.Checkpointer(folder, fresh) as ckpt:
            before = torch.cuda.memory_allocated()
            peak = extra_memory(ckpt.resume)
    moments = (torch.cuda.memory_allocated() - before) / MIB
    return peak - moments * is_played, max(each.nbytes for each in fresh["model"]) / MIB, moments


def _resume():
    import torch

    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        peak, largest, moments = pool.submit(_host_memory_of_a_resume, not torch.cuda.is_available()).result()
    yield Row(
        f"Resume of one layer onto a {'' if torch.cuda.is_available() else 'played '}GPU: host memory on each rank",
        f"{peak:.0f} MiB",
        limit=f"the largest tensor: {largest:.0f} MiB<br>all moments: {moments:.0f} MiB",
        target="within 1.05x of the largest tensor",
        met=peak <= 1.05 * largest,
    )


def rows():
    yield from _accumulate()
    for ranks in (FEW, MANY):
        yield from _zero(ranks)
    yield from _resume()
    for ranks in (FEW, MANY):
        yield from _seal(ranks)
