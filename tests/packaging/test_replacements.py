"""Each ready replacement in docs/migrating.md, alone, has what its repository takes from the file that it replaces."""

import argparse
import os
import re
import runpy

import pytest
import torch

from ..programs import ROOT
from .test_docs import blocks

pytestmark = pytest.mark.cpu_only

# In the order of the page.
NAMES = {
    "hertz-dev": "load_ckpt init_dist local0 rank0 print0 print0once printonce tqdm0",
    "VAR": """initialize initialized get_rank get_local_rank get_world_size get_device is_master is_local_master barrier
        finalize allreduce allgather allgather_diff_shape broadcast dist_fmt_vals master_only local_master_only
        for_visualize new_group set_gpu_id init_distributed_mode auto_resume time_str echo os_system SyncPrint
        DistLogger TensorboardLogger SmoothedValue MetricLogger create_npz_from_sample_folder
        glob_with_latest_modified_first""",
    "MaskDiT": """os dist mprint get_latest_ckpt get_ckpt_paths Logger sample str2bool parse_str_none parse_int_list
        parse_float_none init_processes ddp_sync cleanup StackedRandomGenerator mean_flat""",
    "audio2photoreal": """fixseed prGreen prRed setup setup_dist cleanup cleanexit dev load_state_dict broadcast_tensors
        load_model_wo_clip find_free_port freeze_joints sync_params to_numpy to_torch Timer TimerError""",
    "DETR, MAE and DeiT": """SmoothedValue MetricLogger get_rank get_world_size is_main_process init_distributed_mode
        is_dist_avail_and_initialized save_on_master reduce_dict all_gather all_reduce_mean get_sha""",
}


@pytest.fixture
def files(tmp_path):
    paths = {}
    for number, (name, block) in enumerate(zip(NAMES, blocks(ROOT / "docs/migrating.md"), strict=True)):
        paths[name] = str(tmp_path / f"utils{number}.py")
        (tmp_path / f"utils{number}.py").write_text(block)
    return paths


@pytest.mark.parametrize("repository", NAMES)
def test_the_names_are_there(files, repository):
    utils = runpy.run_path(files[repository])
    assert set(NAMES[repository].split()) <= utils.keys()
    assert (utils.get("os", os), utils.get("dist", torch.distributed)) == (os, torch.distributed)


def _load(path):
    utils = {"__file__": path, "__name__": "utils"}
    with open(path) as file:
        exec(file.read(), utils)
    return argparse.Namespace(**utils)


def _var(rank, path, folder):
    misc = _load(path)
    misc.init_distributed_mode(local_out_path=str(folder), timeout=1)
    print("everywhere", force=True, clean=True, flush=True)
    return misc.get_world_size()


def test_var_starts_its_group_and_its_logs(ranks, files, tmp_path):
    assert ranks.run(2, _var, files["VAR"], tmp_path, group=False) == [2, 2]
    assert (tmp_path / "stdout.txt").read_text() == "everywhere\n"


def _mae(rank, path):
    misc = _load(path)
    misc.get_sha.__globals__["TIME_STAMPS"] = True
    misc.init_distributed_mode(args := argparse.Namespace(dist_url="env://"))
    print(misc.get_sha())
    print("everywhere", force=True)
    logger = misc.MetricLogger()
    for step in logger.log_every(range(25), 100):
        logger.update(loss=step + 2 * rank)
        logger.meters["acc1"].update(args.rank, n=2)
    logger.synchronize_between_processes()
    return len(logger.loss.deque), logger.loss.global_avg, logger.acc1.global_avg, str(logger).count("\t")


def test_a_loop_in_maes_style(ranks, files):
    outcomes = ranks.outcomes(2, _mae, files["DETR, MAE and DeiT"], group=False)
    assert [outcome.value for outcome in outcomes] == [(20, 13, 0.5, 1)] * 2, outcomes
    assert "sha: " in outcomes[0].output
    assert "[ 0/25]" in outcomes[0].output
    assert re.fullmatch(r"\[\d\d:\d\d:\d\d[.\d]*\] everywhere\n", outcomes[1].output)
