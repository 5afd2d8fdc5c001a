"""Which devices the towers use, and where ops land."""

from __future__ import annotations

import numbers
import os
import warnings
from typing import Any, Mapping, Optional, Sequence, Union

from multigpu_tf import _compat
from multigpu_tf._checks import whole_number
from multigpu_tf._compat import Session, tf

Devices = Optional[Union[int, Sequence[str]]]


def parse(device: str) -> Any:
    """A device name as a ``DeviceSpec`` with an upper-case type and an index."""
    try:
        spec = tf.DeviceSpec.from_string(device)
    except (ValueError, AttributeError, TypeError):
        spec = None
    if spec is None or not spec.device_type:
        raise ValueError(f"{device!r} is not a device name such as '/gpu:0' or '/cpu:1'")
    spec.device_type = spec.device_type.upper()
    spec.device_index = spec.device_index or 0
    return spec


def canonical(device: str) -> str:
    """The one spelling by which device names can be compared."""
    return parse(device).to_string()


def is_gpu(device: str) -> bool:
    # Not through `parse`: a device function may give a tensor no more than a job.
    return (tf.DeviceSpec.from_string(device).device_type or "").upper() == "GPU"


def host_of(device: str) -> str:
    """The first CPU of the process that has ``device``."""
    spec = parse(device)
    spec.device_type, spec.device_index = "CPU", 0
    return spec.to_string()


def count_with_host(devices: Sequence[str]) -> int:
    return len({canonical(device) for device in [*devices, host_of(devices[0])]})


def resolve(devices: Devices, group: Any = None) -> list[str]:
    """One device name per tower."""
    if group is not None and (devices is None or devices == len(group.devices)):
        return list(group.devices)
    if group is not None and isinstance(devices, numbers.Number):
        raise ValueError(f"devices={devices}, but the group has {len(group.devices)} on this rank")
    if devices is None:
        return [f"/gpu:{index}" for index in range(_compat.device_count("GPU"))] or ["/cpu:0"]
    if isinstance(devices, numbers.Number):
        count, gpus = whole_number("devices", devices), _compat.device_count("GPU")
        if gpus == 0:
            warnings.warn(f"No GPU found: using {count} logical CPU device(s).", stacklevel=3)
        elif count > gpus:
            raise ValueError(f"devices={count}, but there is no /gpu:{gpus}: found {gpus} GPU(s)")
        return [f"/{'gpu' if gpus else 'cpu'}:{index}" for index in range(count)]
    if isinstance(devices, (str, int)):
        raise ValueError(f"devices is a count or a list of names; write [{devices!r}]")
    names = list(devices)
    if not names:
        raise ValueError("devices is empty; name at least one")
    for name in names:
        parse(name)
    return names


def require_in_session(sess: Session, devices: Sequence[str]) -> None:
    """Raises if a device is absent, which soft placement would hide."""
    present = [parse(device.name) for device in sess.list_devices()]
    for name in devices:
        wanted = parse(name)
        if not any(
            all(
                getattr(wanted, field) in (None, getattr(spec, field))
                for field in ("job", "replica", "task", "device_type", "device_index")
            )
            for spec in present
        ):
            found = ", ".join(f"{spec.device_type}:{spec.device_index}" for spec in present)
            raise ValueError(
                f"device {name!r} is not in this session, which has {found}. "
                "Create the session with config=multigpu_tf.session_config(devices)."
            )


def session_config(devices: Devices = None, *, threads: int | None = None) -> Any:
    """A ``ConfigProto`` for a session that has these devices.

    It creates logical CPU devices as needed, lets GPU memory grow on demand, and allows soft
    placement, which embeddings and summaries need.

    Args:
        devices: a count, a list of names, or None for every GPU.
        threads: the CPU threads that share the work of one op. By default all cores, or 1 if CPU
            towers already fill them. Small models run faster with 1. TensorFlow takes this number
            from a process's first session.

    Raises:
        ValueError: a named device does not exist on this machine.
    """
    names = resolve(devices)
    cpus = 1
    for name in names:
        spec = parse(name)
        if spec.device_type == "CPU":
            cpus = max(cpus, spec.device_index + 1)
        elif spec.device_index >= _compat.device_count(spec.device_type):
            raise ValueError(
                f"device {name!r} does not exist: found "
                f"{_compat.device_count(spec.device_type)} {spec.device_type} device(s)"
            )
    config = tf.ConfigProto(device_count={"CPU": cpus}, allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    # A session with a config of its own would also take the GPUs that the program has hidden.
    present = tf.config.experimental.list_physical_devices("GPU")
    visible = tf.config.experimental.get_visible_devices("GPU")
    if visible != present:
        config.gpu_options.visible_device_list = ",".join(str(present.index(g)) for g in visible)
        config.device_count["GPU"] = _compat.device_count("GPU")
    if threads is not None:
        config.intra_op_parallelism_threads = whole_number("threads", threads)
    elif not any(map(is_gpu, names)) and cpus >= len(usable_cores()):
        config.intra_op_parallelism_threads = 1
    # Runs use the first pool. Feeds try the second for steps too short to gain from threads.
    config.session_inter_op_thread_pool.add()
    config.session_inter_op_thread_pool.add(num_threads=1)
    return config


def usable_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def trace_options() -> Any:
    return tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)


def placement(
    sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None = None
) -> dict[str, list[str]]:
    """Runs one traced step, and says where its ops ran.

    The step is real: a training op changes the variables. Ops that TensorFlow folded away are not
    listed.

    Returns:
        ``{full device name: [op names]}``.
    """
    metadata = tf.RunMetadata()
    sess.run(fetches, feed_dict, options=trace_options(), run_metadata=metadata)
    ops: dict[str, list[str]] = {}
    for partition in metadata.partition_graphs:
        for node in partition.node:
            if not node.op.startswith(("_Send", "_Recv", "_Host", "_Arg", "_Retval")):
                ops.setdefault(node.device, []).append(node.name)
    return ops
