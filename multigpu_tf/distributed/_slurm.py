"""What SLURM's variables mean."""

from __future__ import annotations

import os
import re
from pathlib import Path

# Higher numbers stand for a batch script, an interactive shell and the like.
_LAST_ORDINARY_STEP = 0xFFFFFFF0


def first_host(node_list: str) -> str:
    """The first name in a SLURM node list: ``n01`` for ``n[01-03,07],gpu9``."""
    entry = re.match(r"([^,\[\]]|\[\d[\d,-]*\])+(?=,|$)", node_list)
    if entry is None:
        raise ValueError(f"cannot read the SLURM node list {node_list!r}")
    return re.sub(r"\[(\d+)[\d,-]*\]", r"\1", entry[0])


def step_name() -> str:
    return ".".join(filter(None, [os.environ.get("SLURM_JOB_ID"), _step_id()]))


def is_shell(has_address: bool) -> bool:
    """Whether this is a job's own shell, which has task 0's variables but starts no other task."""
    step = _step_id()
    if step is not None:
        return not step.isdecimal() or int(step) > _LAST_ORDINARY_STEP or _is_in_terminal()
    # With an address, the variables may be another launcher's imitation. sbatch marks its own.
    is_batch = os.environ.get("ENVIRONMENT") == "BATCH"
    return "SLURM_JOB_ID" in os.environ and (is_batch or not has_address)


def _is_in_terminal() -> bool:
    """Whether task 0 of ``srun --pty`` is a shell to type in. The other tasks' end at once."""
    if "SLURM_PTY_PORT" not in os.environ or os.environ.get("SLURM_PROCID") != "0":
        return False
    try:
        line = Path(f"/proc/{os.environ.get('SLURM_TASK_PID')}/cmdline").read_bytes()
    except OSError:
        return True
    program, *arguments = line.rstrip(b"\0").split(b"\0")
    return program.endswith(b"sh") and all(each.startswith(b"-") for each in arguments)


def task_owns_gpus() -> bool:
    """Whether the GPUs that this task sees were given to it alone."""
    binding = os.environ.get("SLURM_GPU_BIND") or _find(r"gres[/:]gpu:([^+]*)", "SLURM_TRES_BIND")
    kind, _, argument = re.sub("^verbose,", "", binding).partition(":")
    if kind in ("single", "map_gpu", "mask_gpu"):
        return True
    if kind == "per_task":
        counts = re.findall(r"\d+", argument)
    elif kind:
        # "closest" shows a task all the GPUs beside its cores, which its neighbours see too.
        return False
    else:
        # As in "cpu=4,gres/gpu:a100=2", "gres:gpu:2", and "a100:2".
        counts = re.findall(
            r"gres[/:]gpu(?::[^,:=]+)?[:=](\d+)(?=,|$)", os.environ.get("SLURM_TRES_PER_TASK", "")
        ) or re.findall(r"(\d+)(?=,|$)", os.environ.get("SLURM_GPUS_PER_TASK", ""))
    # The variables may be the job's, while this step was started without the binding.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    seen = len(visible.split(",")) if visible else int(_find(r"(\d+)", "SLURM_GPUS_ON_NODE") or 1)
    return seen <= sum(map(int, counts))


def _step_id() -> str | None:
    return os.environ.get("SLURM_STEP_ID") or os.environ.get("SLURM_STEPID")


def _find(pattern: str, variable: str) -> str:
    match = re.search(pattern, os.environ.get(variable, ""))
    return match[1] if match else ""
