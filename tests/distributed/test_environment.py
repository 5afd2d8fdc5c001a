"""Reading each launcher's variables, and sharing out GPUs."""

import json

import pytest

from multigpu_tf.distributed._environment import Place, find_place, first_host
from multigpu_tf.distributed._gpus import gpus_wanted, own_gpus
from multigpu_tf.distributed._ray import gpus_per_worker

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


def test_slurm_may_have_bound_the_gpus(place):
    assert not place(**SLURM).owns_gpus
    assert place(**SLURM, SLURM_GPUS_PER_TASK="2").owns_gpus
    assert not place(**SLURM, SLURM_GPUS_PER_TASK="2", SLURM_GPU_BIND="none").owns_gpus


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
    assert place(**TORCHRUN, TORCHELASTIC_USE_AGENT_STORE="True").address == ("head", 29501)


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
