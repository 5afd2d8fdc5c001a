"""Works out this process's place in the job from its launcher's variables."""

from __future__ import annotations

import dataclasses
import os
import re
import zlib
from typing import NamedTuple

from multigpu_tf._checks import whole_number
from multigpu_tf._graph.compat import tf

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral range, so that no outgoing connection holds them.
_JOB_PORTS = range(20000, 30000)


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclasses.dataclass(frozen=True)
class Place:
    """What a launcher says about one process."""

    rank: int = 0
    size: int = 1
    # None: count the lower ranks on the same host.
    local_rank: int | None = None
    # Where rank 0 meets the others.
    address: Address | None = None
    # Where this rank's server must listen. None: on any free port.
    own_address: Address | None = None
    # Keeps two jobs apart that happen on the same port.
    job: str = ""
    # The launcher shows each process its own GPUs only.
    owns_gpus: bool = False


def find_place(address: str | None, rank: int | None, size: int | None) -> Place:
    """The place that the arguments give, or else the launcher's, or else a group of one."""
    if (rank is None) != (size is None):
        raise ValueError("give both rank and size, or neither")
    if rank is not None:
        place = Place(whole_number("rank", rank, 0), whole_number("size", size))
    else:
        # Innermost first: torchrun and mpirun inherit the variables of a SLURM job around them.
        found = _tf_config() or _torchrun() or _open_mpi() or _slurm()
        if found is None and address is not None:
            raise ValueError("address needs rank and size too, as no launcher has set them")
        place = found or Place()
    if address is not None:
        place = dataclasses.replace(place, address=parse_address(address))
    if place.rank >= place.size:
        raise ValueError(f"rank {place.rank} does not fit in a group of size {place.size}")
    if place.size > 1 and place.address is None:
        raise ValueError(
            "rank 0's address is unknown: pass address='host:port', or set MASTER_ADDR and "
            "MASTER_PORT for every rank (with mpirun, by -x)"
        )
    return place


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d+)", text) if isinstance(text, str) else None
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError(f"an address is 'host:port', with a port from 1 to 65535, got {text!r}")
    return Address(match[1].strip("[]"), int(match[2]))


def first_host(node_list: str) -> str:
    """The first name in a SLURM node list: ``n01`` for ``n[01-03,07],gpu9``."""
    entry = re.match(r"([^,\[\]]|\[\d[\d,-]*\])+(?=,|$)", node_list)
    if entry is None:
        raise ValueError(f"cannot read the SLURM node list {node_list!r}")
    return re.sub(r"\[(\d+)[\d,-]*\]", r"\1", entry[0])


def _tf_config() -> Place | None:
    if os.environ.get("TF_CONFIG", "").strip() in ("", "{}"):
        return None
    try:
        resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
        cluster = resolver.cluster_spec()
        task = (resolver.task_type, resolver.task_id or 0)
    except (ValueError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot read TF_CONFIG: {error}") from error
    tasks = [
        (job, index)
        for job in ("chief", "master", "worker")
        if job in cluster.jobs
        for index in cluster.task_indices(job)
    ]
    if not tasks:
        return None
    if task not in tasks:
        raise ValueError(f"TF_CONFIG's task {task} is not among its chief and workers")
    return Place(
        rank=tasks.index(task),
        size=len(tasks),
        address=parse_address(cluster.task_address(*tasks[0])),
        own_address=parse_address(cluster.task_address(*task)),
    )


def _torchrun() -> Place | None:
    if not ("RANK" in os.environ and "WORLD_SIZE" in os.environ):
        return None
    size = _required("WORLD_SIZE")
    address = None
    if "MASTER_PORT" in os.environ:
        address = _master(one_host=_number("LOCAL_WORLD_SIZE") == size)
    if address and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store is listening on MASTER_PORT.
        address = address._replace(port=address.port + 1)
    return Place(
        rank=_required("RANK"),
        size=size,
        local_rank=_number("LOCAL_RANK"),
        address=address,
        job=os.environ.get("TORCHELASTIC_RUN_ID", ""),
    )


def _open_mpi() -> Place | None:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return None
    size = _required("OMPI_COMM_WORLD_SIZE")
    job = os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid", "")
    one_host = _number("OMPI_COMM_WORLD_LOCAL_SIZE") == size
    return Place(
        rank=_required("OMPI_COMM_WORLD_RANK"),
        size=size,
        local_rank=_number("OMPI_COMM_WORLD_LOCAL_RANK"),
        address=_master(one_host, job, os.environ.get("SLURM_JOB_NODELIST")),
        job=job,
    )


def _slurm() -> Place | None:
    # TensorFlow's SLURM resolver gives every task a fixed port and insists on knowing the GPUs.
    size = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if "SLURM_PROCID" not in os.environ or size is None:
        return None
    job = f"{os.environ.get('SLURM_JOB_ID', '')}.{os.environ.get('SLURM_STEP_ID', '')}"
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    bound = os.environ.get("SLURM_GPU_BIND") or os.environ.get("SLURM_GPUS_PER_TASK", "none")
    return Place(
        rank=_required("SLURM_PROCID"),
        size=size,
        local_rank=_number("SLURM_LOCALID"),
        address=_master(nodes is not None and nodes == first_host(nodes), job, nodes),
        job=job,
        owns_gpus=not bound.endswith("none"),
    )


def _master(one_host: bool, job: str = "", slurm_nodes: str | None = None) -> Address | None:
    host = LOOPBACK if one_host else os.environ.get("MASTER_ADDR")
    if not host and slurm_nodes:
        host = first_host(slurm_nodes)
    if not host:
        return None
    port = _number("MASTER_PORT")
    if port is None:
        port = _JOB_PORTS[zlib.crc32(job.encode()) % len(_JOB_PORTS)]
    return parse_address(str(Address(host.strip("[]"), port)))


def _number(name: str) -> int | None:
    text = os.environ.get(name)
    if text is not None and not text.strip().isdecimal():
        raise ValueError(f"the variable {name} must be a whole number, got {text!r}")
    return None if text is None else int(text)


def _required(name: str) -> int:
    value = _number(name)
    if value is None:
        raise ValueError(f"the launcher has not set {name}")
    return value
