import os

import pytest

import dt_dist
from dt_dist._core import rank as _rank
from dt_dist._core.launch import launchers as _launchers
from dt_dist._core.rank import RankInfo

from ...programs import ROOT, run, script

STEP = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "5",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "8",
    "SLURM_STEP_NODELIST": "gpu-[3-4]",
}
PALS = {"PALS_RANKID": "5", "PALS_LOCAL_RANKID": "1", "PALS_LOCAL_SIZE": "4"}
OMPI = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_LOCAL_RANK": "1"}


@pytest.mark.parametrize(
    ("env", "place"),
    [
        ({}, RankInfo()),
        ({"WORLD_SIZE": "1"}, RankInfo()),
        ({"RANK": "", "WORLD_SIZE": "", "LOCAL_RANK": "-1"}, RankInfo()),
        ({"RANK": " 3\r", "WORLD_SIZE": "4", **STEP, "SLURM_PROCID": "0"}, RankInfo(3, 4, None, None, "env")),
        ({**STEP, **OMPI}, RankInfo(1, 2, 1, None, "openmpi")),
        ({**STEP, "PMI_RANK": "0", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0"}, RankInfo(0, 2, 0, None, "pmi")),
        ({**STEP, "PMI_RANK": "5", "PMI_SIZE": "8"}, RankInfo(5, 8, 1, None, "slurm")),
        (STEP, RankInfo(5, 8, 1, None, "slurm")),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, RankInfo()),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0"}, RankInfo()),
        ({**STEP, "WORLD_SIZE": "8"}, RankInfo(5, 8, 1, None, "slurm")),
        ({**OMPI, "WORLD_SIZE": "2", "PMIX_RANK": "1"}, RankInfo(1, 2, 1, None, "openmpi")),
        ({**STEP, "PMIX_RANK": "5"}, RankInfo(5, 8, 1, None, "slurm")),
        ({**PALS, "WORLD_SIZE": "8"}, RankInfo(5, 8, 1, 4, "pals")),
        ({"PMIX_RANK": "1", "WORLD_SIZE": "2"}, RankInfo(1, 2, None, None, "pmix")),
        ({**PALS, "RANK": "0", "WORLD_SIZE": "1"}, RankInfo(0, 1, None, None, "env")),
    ],
)
def test_places(env, place):
    assert _rank.from_environment(env) == place


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"WORLD_SIZE": "2"}, "WORLD_SIZE=2 is set but RANK is not"),
        ({**STEP, "WORLD_SIZE": "4"}, "slurm has started 8 rank.* Make the two agree"),
        (PALS, "PALS_RANKID=5 is set, but .* Export WORLD_SIZE"),
        ({**PALS, "PALS_RANKID": "0"}, "PALS_RANKID=0 is set"),
        ({"PMIX_RANK": "1"}, "PMIX_RANK=1 is set"),
        ({"RANK": "0"}, "RANK=0 is set but WORLD_SIZE is not"),
        ({"RANK": "2", "WORLD_SIZE": "2"}, "must be below"),
        ({"RANK": "one", "WORLD_SIZE": "2"}, "RANK='one'"),
        ({"RANK": "0", "WORLD_SIZE": "2"}, "MASTER_ADDR is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost"}, "MASTER_PORT is not set"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "localhost", "MASTER_PORT": "99999"}, "not a port"),
        ({**OMPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "mpirun -x MASTER_ADDR="),
        ({**STEP, "SLURM_STEP_NODELIST": "n[1"}, r"Cannot read SLURM_STEP_NODELIST='n\[1'"),
    ],
)
def test_a_broken_launch_raises(env, message, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RuntimeError, match=message):
        dt_dist.init()


@pytest.mark.parametrize(
    ("nodelist", "host"),
    [
        ("gpu-a-[007-009,012]", "gpu-a-007"),
        ("x,y[01,03]", "x"),
        ("r[1-2]n[03-04]", "r1n03"),
        ("n[1,3].lab,m", "n1.lab"),
    ],
)
def test_node_lists(nodelist, host):
    assert _launchers.first_host(nodelist) == host


def test_derived_ports_differ_between_jobs_and_steps():
    envs = [{**STEP, "SLURM_JOB_ID": str(job), "SLURM_STEP_ID": str(step)} for job in range(100) for step in range(20)]
    envs += [{**OMPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_NAMESPACE": name} for name in "ab"]
    addresses = {_launchers.address(_rank.from_environment(env), env, 1) for env in envs}
    assert len(addresses) == len(envs)
    assert {address.host for address in addresses} == {"gpu-3", "127.0.0.1"}
    given = {**STEP, "MASTER_ADDR": "head", "MASTER_PORT": "1234"}
    assert _launchers.address(_rank.from_environment(given), given, 1) == ("head", 1234, False)


def test_tasks_per_node():
    envs = [{"SLURM_STEP_TASKS_PER_NODE": "8(x2),1,16(x10)", "SLURM_NODEID": str(node)} for node in (0, 1, 2, 12, 13)]
    assert list(map(_launchers.slurm_tasks_here, envs)) == [8, 8, 1, 16, None]


def test_gpu_choice():
    assert _launchers.gpu_index(3, 1, "slurm") == 0
    assert _launchers.gpu_index(3, 4, "slurm") == 3
    for gpus in (1, 2):
        with pytest.raises(RuntimeError, match=f"Local rank 3 needs its own GPU, but {gpus} are visible"):
            _launchers.gpu_index(3, gpus, "torchrun")


@pytest.mark.parametrize(
    ("array", "job"), [({}, "70"), ({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "3"}, "70_3")]
)
def test_the_batch_script_requeues_only_its_own_task(tmp_path, array, job):
    for name, body in {"srun": "exit 75", "scontrol": 'echo "$@"'}.items():
        script(tmp_path, f"#!/bin/sh\n{body}\n", name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "70", **array}
    assert run(["bash", ROOT / "docs/examples/requeue.sbatch"], status=75, env=env) == f"requeue {job}\n"
