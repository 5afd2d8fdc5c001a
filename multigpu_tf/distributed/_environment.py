"""Works out this process's place in the job from its launcher's variables."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import re
import zlib
from pathlib import Path
from typing import NamedTuple

from multigpu_tf._checks import whole_number
from multigpu_tf._tf.compat import tf
from multigpu_tf.distributed import _slurm

_log = logging.getLogger("multigpu_tf")

LOOPBACK = "127.0.0.1"
# Below Linux's ephemeral range, so that no outgoing connection holds them, and below
# torchrun's usual ports.
_JOB_PORTS = range(20000, 29000)
_SPARE_PORTS = 7
_OTHER_RANK_VARIABLES = ("PMI_RANK", "PMI_ID", "PMIX_RANK", "MV2_COMM_WORLD_RANK", "PALS_RANKID")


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
    # How many of the next ports rank 0 may take instead, if the address is of our own choosing.
    spare_ports: int = 0

    def addresses(self) -> list[Address]:
        if self.address is None:
            return []
        host, port = self.address
        return [Address(host, port + step) for step in range(1 + self.spare_ports)]


def find_place(address: str | None, rank: int | None, size: int | None) -> Place:
    """The place that the arguments give, or else the launcher's, or else a group of one."""
    if (rank is None) != (size is None):
        raise ValueError("give both rank and size, or neither")
    if rank is not None:
        place = Place(whole_number("rank", rank, 0), whole_number("size", size))
    else:
        # Innermost first: torchrun and mpirun inherit the variables of a SLURM job around them.
        found = _tf_config() or _torchrun() or _open_mpi() or _mpich() or _srun(bool(address))
        if found is None and address is not None:
            raise ValueError("address needs rank and size too, as no launcher has set them")
        if found is None:
            _warn_of_unknown_launcher()
        place = found or Place()
    if address is not None:
        place = dataclasses.replace(place, address=parse_address(address), spare_ports=0)
    if place.rank >= place.size:
        raise ValueError(f"rank {place.rank} does not fit in a group of size {place.size}")
    if place.size > 1 and place.address is None:
        raise ValueError(
            "rank 0's address is unknown: pass address='host:port', or set MASTER_ADDR and "
            "MASTER_PORT for every rank (by -x with Open MPI, by -genv with MPICH)"
        )
    return place


def parse_address(text: str) -> Address:
    match = re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):(\d+)", text) if isinstance(text, str) else None
    if match is None or not 0 < int(match[2]) < 65536:
        raise ValueError(f"an address is 'host:port', with a port from 1 to 65535, got {text!r}")
    return Address(match[1].strip("[]"), int(match[2]))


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
    size, job = _required("WORLD_SIZE"), os.environ.get("TORCHELASTIC_RUN_ID", "")
    place = Place(_required("RANK"), size, _number("LOCAL_RANK"), job=job)
    port = _number("MASTER_PORT")
    if port is None:
        return place
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        # torchrun's own store holds that port, which tells apart jobs that all have the id "none".
        place, port = dataclasses.replace(place, job=f"{job}:{port}"), None
    return _with_address(place, _number("LOCAL_WORLD_SIZE") == size, port)


def _open_mpi() -> Place | None:
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        return None
    place = Place(
        rank=_required("OMPI_COMM_WORLD_RANK"),
        size=_required("OMPI_COMM_WORLD_SIZE"),
        local_rank=_number("OMPI_COMM_WORLD_LOCAL_RANK"),
        job=os.environ.get("PMIX_NAMESPACE") or os.environ.get("OMPI_MCA_ess_base_jobid", ""),
    )
    one_host = _number("OMPI_COMM_WORLD_LOCAL_SIZE") == place.size
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    return _with_address(place, one_host, _number("MASTER_PORT"), nodes)


def _mpich() -> Place | None:
    if not ("PMI_RANK" in os.environ and "PMI_SIZE" in os.environ):
        return None
    rank, size, local_size = _required("PMI_RANK"), _required("PMI_SIZE"), "MPI_LOCALNRANKS"
    if local_size not in os.environ and _number("SLURM_STEP_NUM_TASKS") == size:
        return None  # `srun --mpi=pmi2` sets them too, and SLURM's own variables say more
    job = _hydra_job() or os.environ.get("PMI_JOBID") or os.environ.get("SLURM_JOB_ID", "")
    place = Place(rank, size, _number("MPI_LOCALRANKID"), job=job)
    nodes = os.environ.get("SLURM_JOB_NODELIST")
    return _with_address(place, _number(local_size) == size, _number("MASTER_PORT"), nodes)


def _hydra_job() -> str | None:
    """MPICH sets no job id, but the proxy above each rank has ``mpirun``'s address in its line."""
    process = os.getppid()
    with contextlib.suppress(OSError):
        while process:
            line = Path(f"/proc/{process}/cmdline").read_bytes()
            match = re.match(rb"[^\0]*hydra_pmi_proxy\0--control-port\0([^\0]+)", line)
            if match:
                return os.fsdecode(match[1])
            process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return None


def _srun(has_address: bool) -> Place | None:
    # TensorFlow's SLURM resolver gives every task a fixed port and insists on knowing the GPUs.
    size = _number("SLURM_STEP_NUM_TASKS") or _number("SLURM_NTASKS")
    if "SLURM_PROCID" not in os.environ or size is None:
        return None
    if _slurm.is_shell(has_address or "MASTER_ADDR" in os.environ):
        if size > 1:
            _log.warning("This process runs alone: start it with srun to use all %d tasks.", size)
        return Place()
    place = Place(
        rank=_required("SLURM_PROCID"),
        size=size,
        local_rank=_number("SLURM_LOCALID"),
        job=_slurm.step_name(),
        owns_gpus=_slurm.task_owns_gpus(),
    )
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    one_host = nodes is not None and nodes == _slurm.first_host(nodes)
    return _with_address(place, one_host, _number("MASTER_PORT"), nodes)


def _warn_of_unknown_launcher() -> None:
    for name in filter(os.environ.__contains__, _OTHER_RANK_VARIABLES):
        _log.warning(
            "%s is set, but no launcher has given the job's size, so this process runs alone. "
            "Pass address, rank and size to join().",
            name,
        )
        return


def _with_address(
    place: Place, one_host: bool, port: int | None, slurm_nodes: str | None = None
) -> Place:
    """Without a port, one follows from the job's id."""
    host = LOOPBACK if one_host else os.environ.get("MASTER_ADDR")
    if not host and slurm_nodes:
        host = _slurm.first_host(slurm_nodes)
    if not host:
        return place
    # Jobs without an id must not listen side by side: each would take the other's ranks.
    spare = _SPARE_PORTS if port is None and place.job else 0
    if port is None:
        port = _JOB_PORTS[zlib.crc32(place.job.encode()) % len(_JOB_PORTS)]
    address = parse_address(str(Address(host.strip("[]"), port)))
    return dataclasses.replace(place, address=address, spare_ports=spare)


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
