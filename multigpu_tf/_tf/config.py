"""Session settings, and where ops land under them."""

from __future__ import annotations

from typing import Any, Mapping

from multigpu_tf._checks import whole_number
from multigpu_tf._tf import compat
from multigpu_tf._tf import threads as op_threads
from multigpu_tf._tf.compat import Session, tf
from multigpu_tf._tf.devices import Devices, is_gpu, parse, resolve


def session_config(devices: Devices = None, *, threads: int | None = None) -> Any:
    """A ``ConfigProto`` for a session that has these devices.

    It creates logical CPU devices as needed, lets GPU memory grow on demand, and allows soft
    placement, which embeddings and summaries need. For a server's session, clear its
    ``session_inter_op_thread_pool``.

    >>> mg.session_config(["/cpu:0", "/cpu:1"]).device_count["CPU"]
    2

    Args:
        devices: a count (up to 256), a list of names, or None for every GPU.
        threads: the CPU threads that share the work of one op. By default all cores; or 1 if CPU
            towers already fill them, or the default graph's towers have only small ops. If
            TensorFlow has already run something in this process, its earlier number may hold.

    Raises:
        ValueError: a named device does not exist on this machine.
    """
    names = resolve(devices)
    cpus = 1
    for name in names:
        spec = parse(name)
        if spec.device_type == "CPU":
            cpus = max(cpus, spec.device_index + 1)
        elif spec.device_index >= compat.device_count(spec.device_type):
            raise ValueError(
                f"device {name!r} does not exist: found "
                f"{compat.device_count(spec.device_type)} {spec.device_type} device(s)"
            )
    config = tf.ConfigProto(device_count={"CPU": cpus}, allow_soft_placement=True)
    config.gpu_options.allow_growth = True
    # A session with a config of its own would also take the GPUs that the program has hidden.
    present = tf.config.experimental.list_physical_devices("GPU")
    visible = tf.config.experimental.get_visible_devices("GPU")
    if visible != present:
        config.gpu_options.visible_device_list = ",".join(str(present.index(g)) for g in visible)
        config.device_count["GPU"] = compat.device_count("GPU")
    # It would also join the parts of a GPU that the program has split.
    parts = [tf.config.experimental.get_virtual_device_configuration(gpu) or [] for gpu in visible]
    for logical in parts if any(parts) else ():
        config.gpu_options.experimental.virtual_devices.add(
            memory_limit_mb=[part.memory_limit for part in logical]
        )
    if threads is not None:
        config.intra_op_parallelism_threads = whole_number("threads", threads, 1, 4096)
    is_on_cpus = threads is None and not any(map(is_gpu, names))
    if threads == 1 or (is_on_cpus and op_threads.one_is_best(cpus, tf.get_default_graph())):
        op_threads.use_one(config)
    op_threads.add_pools(config)
    return config


def trace_options() -> Any:
    return tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE, output_partition_graphs=True)


def placement(
    sess: Session, fetches: Any, feed_dict: Mapping[Any, Any] | None = None
) -> dict[str, list[str]]:
    """Runs one traced step, and says where its ops ran.

    The step is real: a training op changes the variables. Ops that TensorFlow folded away are not
    listed.

    >>> list(mg.placement(sess, tf.strings.as_string(1)))
    ['/job:localhost/replica:0/task:0/device:CPU:0']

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
