"""The ways to add up the towers' gradients."""

from __future__ import annotations

import logging
from typing import Any, ContextManager, Sequence

from multigpu_tf._reduce import packing, slices
from multigpu_tf._reduce.slices import Gradient
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Tensor, Variable, tf

METHODS = ("auto", "add_n", "concat", "packed", "nccl")
BUCKET_BYTES = 4 << 20

_log = logging.getLogger("multigpu_tf")


def home_of(variable: Variable) -> ContextManager[Any]:
    """Puts ops where the variable lives, if it has been given a place."""
    return tf.device(getattr(variable, "device", "") or "")


def sum_gradients(
    parts: Sequence[Sequence[Gradient]], variables: Sequence[Variable], method: str
) -> list[Gradient]:
    """Adds up ``parts[v][tower]`` over the towers, on each variable's device. None counts as 0."""
    sums: list[Gradient] = [None] * len(variables)
    dense: dict[int, list[Tensor]] = {}
    for index, variable in enumerate(variables):
        present = [part for part in parts[index] if part is not None]
        if present and all(map(slices.is_sparse, present)):
            with home_of(variable):
                sums[index] = slices.concat(present)
        elif present:
            dense[index] = [_dense(part, variable) for part in present]

    # Only gradients that take the same route can share a buffer.
    routes: dict[tuple[str, ...], list[int]] = {}
    for index, tensors in dense.items():
        home = getattr(variables[index], "device", "")
        routes.setdefault((home, *(tensor.device for tensor in tensors)), []).append(index)
    fell_back = False
    for (_, *sources), indices in routes.items():
        on_gpus = all(source and device_names.is_gpu(source) for source in sources)
        how = method
        if how == "nccl" and not (on_gpus and len(set(sources)) == len(sources)):
            how, fell_back = "auto", True
        limit = {"packed": BUCKET_BYTES, "nccl": BUCKET_BYTES, "auto": packing.SMALL_BYTES}.get(
            how, 0
        )
        if len(set(sources)) == 1 and (how == "auto" or len(sources) == 1):
            limit = 0
        for bucket in packing.buckets([dense[index][0] for index in indices], limit):
            members = [indices[position] for position in bucket]
            with home_of(variables[members[0]]):
                for index, total in zip(members, _sum_bucket([dense[i] for i in members], how)):
                    sums[index] = total
    if fell_back:
        _log.warning("method='nccl' needs each tower on a GPU of its own; using 'auto' instead.")
    return sums


def _dense(gradient: Gradient, variable: Variable) -> Tensor:
    with tf.device(gradient.device):
        return slices.to_dense(gradient, variable)


def _sum_bucket(bucket: Sequence[Sequence[Tensor]], method: str) -> list[Tensor]:
    if len(bucket) < (packing.FEWEST_WORTH_PACKING if method == "auto" else 2):
        return [_add(tensors, method) for tensors in bucket]
    buffers = []
    for tower in zip(*bucket):
        with tf.device(tower[0].device):
            buffers.append(packing.pack(tower))
    return packing.unpack(_add(buffers, method), [tensors[0] for tensors in bucket])


def _add(tensors: Sequence[Tensor], method: str) -> Tensor:
    if len(tensors) == 1:
        return tensors[0]
    if method == "nccl":
        return _nccl_sum(tensors)
    wide = [slices.widen(tensor) for tensor in tensors]
    if method == "concat":
        total = tf.reduce_sum(_on_tower_axis(wide), 0)
    else:
        total = tf.add_n(wide)
    return tf.cast(total, tensors[0].dtype)


def _on_tower_axis(tensors: Sequence[Tensor]) -> Tensor:
    shape = tensors[0].shape
    if shape.ndims and shape.is_fully_defined():
        # One reshape in place of an op per tower.
        return tf.reshape(tf.concat(tensors, 0), [len(tensors), *shape.as_list()])
    return tf.concat([tf.expand_dims(tensor, 0) for tensor in tensors], 0)


def _nccl_sum(tensors: Sequence[Tensor]) -> Tensor:
    """An all-reduce, of which the first tower's copy is used."""
    name = tf.get_default_graph().unique_name("nccl")
    copies = []
    for tensor in tensors:
        with tf.device(tensor.device):
            copies.append(
                tf.raw_ops.NcclAllReduce(
                    input=slices.widen(tensor),
                    reduction="sum",
                    num_devices=len(tensors),
                    shared_name=name,
                )
            )
    # NCCL hangs unless every copy runs.
    with tf.control_dependencies(copies):
        return tf.cast(tf.identity(copies[0]), tensors[0].dtype)
