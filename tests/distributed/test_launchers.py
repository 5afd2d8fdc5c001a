"""Ranks under the real launchers. SLURM and torchrun are slow, and run by scripts/launchers."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.doc_examples import ROOT

SLOW = pytest.mark.skipif(
    not os.environ.get("MULTIGPU_TF_ALL_LAUNCHERS"), reason="scripts/launchers runs it"
)


def needs(program, slow=False):
    if slow and SLOW.args[0]:
        return SLOW
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


OPEN_MPI = (
    "mpirun.openmpi -n 2 --oversubscribe --allow-run-as-root --bind-to none "
    "--mca oob_tcp_if_include lo"
)
MPICH = "mpirun.mpich -n 2"
TORCHRUN = "torchrun --no-python --master-addr=127.0.0.1"
open_mpi, mpich = needs("mpirun.openmpi"), needs("mpirun.mpich")
slurm, torchrun = needs("sbatch", slow=True), needs("torchrun", slow=True)


def run(*jobs):
    """Runs each (launcher's command, folder), all at once."""
    processes = []
    try:
        for launcher, folder in jobs:
            folder.mkdir(exist_ok=True)
            task = [sys.executable, "-m", "tests.distributed.task", str(folder)]
            command = [*launcher.split(), *task]
            if launcher.startswith("sbatch"):
                options, _, inner = launcher.partition(":")
                script = " ".join([inner, *map(shlex.quote, task)])
                command = [*options.split(), "--wait", f"--output={folder}/log", "--wrap", script]
            processes.append(subprocess.Popen(command, cwd=ROOT, stdin=subprocess.DEVNULL))
        assert [process.wait(240) for process in processes] == [0] * len(jobs)
    finally:
        for process in processes:
            process.terminate()


def reports(folder, size=2):
    """By rank, once they are seen to come from one group, and to answer no stranger."""
    found = [json.loads(path.read_text()) for path in folder.glob("*.json")]
    found.sort(key=lambda report: report["rank"])
    assert [(report["rank"], report["size"], report["folders"]) for report in found] == [
        (rank, size, [str(folder)] * size) for rank in range(size)
    ]
    assert not any(report["is_open"] for report in found)
    return found


@pytest.mark.parametrize(
    "launcher, local_ranks",
    [
        pytest.param(OPEN_MPI, [0, 1], marks=open_mpi, id="Open MPI"),
        pytest.param(MPICH, [0, 1], marks=mpich, id="MPICH"),
        pytest.param(
            "torchrun --no-python --standalone --nproc-per-node=2", [0, 1], marks=torchrun
        ),
        pytest.param("srun -N2 -n2", [0, 0], marks=slurm),
        pytest.param("srun -N2 -n3 --mpi=pmi2", [0, 1, 0], marks=slurm),
        pytest.param("sbatch -n2:", [0], marks=slurm),
        pytest.param("sbatch -n2 --export=ALL,MASTER_ADDR=node1:", [0], marks=slurm),
        pytest.param("sbatch -N2 -n2: mpirun.mpich", [0, 0], marks=[slurm, mpich]),
        pytest.param(f"sbatch -N1 -n2: {OPEN_MPI}", [0, 1], marks=[slurm, open_mpi]),
    ],
)
def test_a_launchers_processes_make_one_group(launcher, local_ranks, tmp_path):
    run((launcher, tmp_path))
    assert [report["local_rank"] for report in reports(tmp_path, len(local_ranks))] == local_ranks


@slurm
@pytest.mark.parametrize(
    "launcher",
    [
        "srun -N1 -n2 --gpus-per-task=2",
        "sbatch -N1 -n2 --gpus-per-task=2: srun",
        "sbatch -N1 -n2 --gpus-per-task=2: srun --gpu-bind=none",
        "sbatch -N1 -n2 --gpus=4 --gpu-bind=closest: srun",
        # Numbered from 0 for each task, as where control groups hide the other GPUs.
        "srun -N1 -n2 --gpus-per-task=2 env CUDA_VISIBLE_DEVICES=0,1",
    ],
)
def test_two_tasks_take_two_of_four_gpus_each(launcher, tmp_path):
    run((launcher, tmp_path))
    first, second = reports(tmp_path)
    assert first["gpus"] == ["0", "1"]
    assert second["gpus"] == (["0", "1"] if "CUDA" in launcher else ["2", "3"])
    assert first["gpu_towers"] == second["gpu_towers"] in (0, 2)


@torchrun
def test_torchrun_with_two_agents(tmp_path):
    run(*[(f"{TORCHRUN} --nnodes=2 --node-rank={node}", tmp_path) for node in (0, 1)])
    assert [report["local_rank"] for report in reports(tmp_path)] == [0, 0]


@pytest.mark.parametrize(
    "launchers",
    [
        pytest.param(
            [f"{TORCHRUN} --nproc-per-node=2 --master-port={port}" for port in (29500, 29501)],
            marks=torchrun,
            id="torchrun",
        ),
        pytest.param([MPICH] * 2, marks=needs("mpirun.mpich", slow=True), id="MPICH"),
        pytest.param(["srun -N1 -n2"] * 2, marks=slurm, id="SLURM"),
    ],
)
def test_neighbouring_jobs_both_run(launchers, tmp_path):
    folders = [tmp_path / "a", tmp_path / "b"]
    run(*zip(launchers, folders))
    for folder in folders:
        reports(folder)
