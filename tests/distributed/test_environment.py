"""Reading each launcher's variables, and sharing out GPUs."""

import json
import subprocess

import pytest

from multigpu_tf.distributed import _gpus
from multigpu_tf.distributed._environment import Place, find_place
from multigpu_tf.distributed._gpus import gpus_wanted, own_gpus
from multigpu_tf.distributed._ray import gpus_per_worker
from multigpu_tf.distributed._slurm import first_host

SLURM = dict(
    SLURM_PROCID="5",
    SLURM_LOCALID="1",
    SLURM_NTASKS="8",
    SLURM_JOB_NODELIST="n[01-03,07]",
    SLURM_JOB_ID="4711",
    SLURM_STEP_ID="0",
)
TORCHRUN = dict(RANK="3", WORLD_SIZE="4", LOCAL_RANK="1", MASTER_ADDR="head", MASTER_PORT="29500")
OPEN_MPI = dict(
    OMPI_COMM_WORLD_RANK="2",
    OMPI_COMM_WORLD_SIZE="6",
    OMPI_COMM_WORLD_LOCAL_RANK="0",
    OMPI_COMM_WORLD_LOCAL_SIZE="2",
)
MPICH = dict(PMI_RANK="1", PMI_SIZE="2", MPI_LOCALRANKID="1", MPI_LOCALNRANKS="2")
BATCH_SHELL = dict(SLURM_PROCID="0", SLURM_NTASKS="2", SLURM_JOB_ID="9", SLURM_JOB_NODELIST="n1")


def tf_config(kind, index):
    cluster = {"worker": ["b:2", "[fd00::3]:3"], "chief": ["a:1"], "ps": ["p:9"]}
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})


@pytest.fixture
def place(monkeypatch):
    def place(address=None, rank=None, size=None, **variables):
        with monkeypatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(name, value)
            return find_place(address, rank, size)

    return place


def test_no_launcher_means_a_group_of_one(place):
    assert place() == place(TF_CONFIG="{}") == place(RANK="3") == Place(rank=0, size=1)


def test_the_local_rank_is_not_used_as_the_global_one(place):
    found = place(**SLURM)
    assert (found.rank, found.local_rank, found.size, found.address.host) == (5, 1, 8, "n01")


def test_a_slurm_step_outranks_its_job(place):
    found = place(**SLURM, SLURM_STEP_NUM_TASKS="6", SLURM_STEP_NODELIST="n[03,07]")
    assert (found.size, found.address.host) == (6, "n03")


def test_slurm_ports(place):
    port = place(**SLURM).address.port
    assert place(**{**SLURM, "SLURM_PROCID": "0"}).address.port == port
    assert place(**{**SLURM, "SLURM_STEP_ID": "1"}).address.port != port
    assert place(**SLURM, MASTER_ADDR="fast", MASTER_PORT="7").address == ("fast", 7)


@pytest.mark.parametrize(
    "variables",
    [
        {},
        dict(MASTER_ADDR="n1", ENVIRONMENT="BATCH"),
        dict(SLURM_STEP_ID="4294967290"),
        dict(SLURM_STEP_ID="-6"),
    ],
)
def test_a_jobs_own_shell_is_not_a_task(place, variables, caplog):
    assert place(**BATCH_SHELL, **variables) == Place()
    assert "start it with srun" in caplog.text


@pytest.mark.parametrize(
    "command, is_alone", [("sh -i", True), ("sh -c read", False), ("cat", False), ("", True)]
)
def test_the_terminal_of_srun_pty_is_a_group_of_one(place, command, is_alone):
    variables = {**SLURM, "SLURM_PROCID": "0", "SLURM_PTY_PORT": "4000"}
    with subprocess.Popen(command.split() or "true", stdin=subprocess.PIPE) as task:
        if command:
            variables["SLURM_TASK_PID"] = str(task.pid)
        assert (place(**variables).size == 1) is is_alone


def test_a_task_is_not_taken_for_a_shell(place):
    for variables in (
        dict(SLURM_STEP_ID="0", ENVIRONMENT="BATCH"),
        dict(SLURM_STEPID="3"),
        dict(MASTER_ADDR="n1"),
        dict(address="n1:5"),
    ):
        assert place(**BATCH_SHELL, **variables).size == 2


@pytest.mark.parametrize(
    "settings, seen, owns",
    [
        ("", "0,1", False),
        ("GPUS_PER_TASK=2", "0,1", True),
        ("GPUS_PER_TASK=a100:2", "0,1", True),
        ("GPUS_PER_TASK=2", "0,1,2,3", False),
        ("GPUS_PER_TASK=2", "", True),
        ("GPUS_PER_TASK=2 GPUS_ON_NODE=4", "", False),
        ("GPUS_PER_TASK=2 GPU_BIND=none", "0,1", False),
        ("TRES_PER_TASK=gres:gpu:2", "0,1", True),
        ("TRES_PER_TASK=cpu:4,gres/gpu:2", "0,1", True),
        ("TRES_PER_TASK=gres/gpu:2080=1,gres/gpu:a100=1,cpu=8", "0,1", True),
        ("TRES_PER_TASK=gres/gpu:2080=1", "0,1", False),
        ("TRES_PER_TASK=cpu=4", "0,1", False),
        ("TRES_PER_TASK=gres/gpu=2 TRES_BIND=gres/gpu:none", "0,1", False),
        ("TRES_BIND=gres/nic:none+gres/gpu:verbose,per_task:2", "0,1", True),
        ("GPU_BIND=closest", "0,1,2,3", False),
        ("GPU_BIND=verbose,closest", "0,1,2,3", False),
        ("GPU_BIND=single:1", "0", True),
        ("GPU_BIND=map_gpu:0,1", "0", True),
    ],
)
def test_slurm_may_have_bound_the_gpus(place, settings, seen, owns):
    variables = dict(f"SLURM_{setting}".split("=", 1) for setting in settings.split())
    assert place(**SLURM, **variables, CUDA_VISIBLE_DEVICES=seen).owns_gpus == owns


def test_gpus_numbered_from_0_are_told_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr(_gpus, "_DEVICE_FILES", str(tmp_path / "nvidia[0-9]*"))
    (tmp_path / "nvidia0").touch()
    views = [_gpus.view()]
    (tmp_path / "nvidia0").rename(tmp_path / "nvidia1")
    views.append(_gpus.view())
    monkeypatch.setenv("SLURM_STEP_GPUS", "3")
    assert views[0] != views[1] != _gpus.view() == _gpus.view()


@pytest.mark.parametrize(
    "nodes, first",
    [
        ("solo", "solo"),
        ("a,b[1-2]", "a"),
        ("n[07,01-03],gpu9", "n07"),
        ("rack[1-2]-n[008-011].lab", "rack1-n008.lab"),
    ],
)
def test_node_lists(nodes, first):
    assert first_host(nodes) == first


def test_torchrun(place):
    found = place(**TORCHRUN, **SLURM)
    assert (found.rank, found.size, found.local_rank, found.address) == (3, 4, 1, ("head", 29500))


def test_torchrun_jobs_keep_off_each_others_ports(place):
    agent = dict(TORCHRUN, TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RUN_ID="none")
    jobs = [place(**{**agent, "MASTER_PORT": str(port)}) for port in range(29400, 29600)]
    assert len({job.job for job in jobs}) == len(jobs)
    for job in jobs:
        assert job.spare_ports and all(port < 29400 for _, port in job.addresses())


def test_only_a_port_that_follows_from_a_job_id_has_spares(place):
    assert len(place(**SLURM).addresses()) > 1
    for found in (place("h:1", **SLURM), place(**SLURM, MASTER_PORT="7"), place(**MPICH)):
        assert found.addresses() == [found.address]


def test_mpich(place):
    found = place(**MPICH)
    assert (found.rank, found.size, found.local_rank, found.address.host) == (1, 2, 1, "127.0.0.1")
    assert place(PMI_RANK="1", PMI_SIZE="2", MASTER_ADDR="head").address.host == "head"
    found = place(**{**MPICH, "MPI_LOCALNRANKS": "1"}, **SLURM, SLURM_STEP_NUM_TASKS="2")
    assert (found.rank, found.size, found.address.host) == (1, 2, "n01")


def test_srun_with_pmi_is_still_slurm(place):
    step = dict(SLURM, SLURM_STEP_NUM_TASKS="8", SLURM_GPUS_PER_TASK="1")
    assert place(**step, PMI_RANK="5", PMI_SIZE="8") == place(**step)


@pytest.mark.parametrize("name", ["PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_RANK"])
def test_an_unknown_launcher_draws_a_warning(place, name, caplog):
    assert place() == Place() and not caplog.text
    assert place(**{name: "1"}) == Place() and f"{name} is set" in caplog.text


def test_open_mpi(place):
    found = place(**OPEN_MPI, **SLURM)
    assert (found.rank, found.size, found.local_rank, found.address.host) == (2, 6, 0, "n01")
    assert place("head:5", **OPEN_MPI).address == ("head", 5)


def test_a_job_on_one_host_meets_on_loopback(place):
    for variables in (
        {**SLURM, "SLURM_JOB_NODELIST": "n01"},
        {**TORCHRUN, "LOCAL_WORLD_SIZE": "4"},
        {**OPEN_MPI, "OMPI_COMM_WORLD_LOCAL_SIZE": "6"},
    ):
        assert place(**variables).address.host == "127.0.0.1"


def test_tf_config_puts_the_chief_first(place):
    assert place(TF_CONFIG=tf_config("chief", 0)).rank == 0
    found = place(TF_CONFIG=tf_config("worker", 1))
    assert (found.rank, found.size) == (2, 3)
    assert (str(found.address), str(found.own_address)) == ("a:1", "[fd00::3]:3")


def test_arguments_outrank_the_launcher(place):
    assert place("h:1", 1, 2, **SLURM) == Place(rank=1, size=2, address=("h", 1))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(rank=0), "both rank and size"),
        (dict(rank=2, size=2, address="h:1"), "rank 2 does not fit"),
        (dict(rank=-1, size=2, address="h:1"), "rank must be"),
        (dict(rank=0, size=2), "address is unknown"),
        (dict(address="h:1"), "needs rank and size"),
        (dict(rank=0, size=2, address="h"), "'host:port'"),
        (dict(rank=0, size=2, address="h:70000"), "'host:port'"),
        (OPEN_MPI, "MASTER_ADDR"),
        (dict(PMI_RANK="0", PMI_SIZE="2"), "MASTER_ADDR"),
        ({**TORCHRUN, "RANK": "one"}, "RANK must be a whole number"),
        ({**SLURM, "SLURM_JOB_NODELIST": "n[01"}, "node list"),
        (dict(TF_CONFIG="{"), "cannot read TF_CONFIG"),
        (dict(TF_CONFIG=tf_config("ps", 0)), "not among its chief and workers"),
    ],
)
def test_bad_settings(place, arguments, message):
    with pytest.raises(ValueError, match=message):
        place(**arguments)


def test_each_rank_takes_its_own_gpus():
    assert [list(own_gpus(8, [2, 2, 3], n)) for n in range(3)] == [[0, 1], [2, 3], [4, 5, 6]]
    assert [list(own_gpus(5, [None, None], n)) for n in range(2)] == [[0, 1], [2, 3]]
    assert list(own_gpus(0, [2, 2], 1)) == []
    with pytest.raises(ValueError, match="need 4 GPUs, but it has 3"):
        own_gpus(3, [2, 2], 0)
    wanted = [gpus_wanted(devices) for devices in (None, 3, ["/gpu:1"], ["/cpu:1"])]
    assert wanted == [None, 3, 2, 0]


def test_gpus_are_reserved_only_where_the_cluster_has_them():
    assert gpus_per_worker([0, 0], 2, workers=4, fixed=True) == 0
    assert gpus_per_worker([0, 8], 2, workers=4, fixed=True) == 2
    assert gpus_per_worker([8], 0, workers=4, fixed=True) == 0
    assert gpus_per_worker([0, 8, 8], None, workers=3, fixed=False) == 4
    assert gpus_per_worker([8], 4, workers=3, fixed=False) == 4
    with pytest.raises(ValueError, match="need 12 GPUs, but this machine has 8"):
        gpus_per_worker([8], 4, workers=3, fixed=True)
