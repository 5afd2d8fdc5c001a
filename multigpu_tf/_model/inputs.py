"""Turns each kind of ``inputs`` into shards."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from multigpu_tf._data import columns as any_column
from multigpu_tf._data.columns import AnyTensor
from multigpu_tf._data.feed import Feed, supply_of
from multigpu_tf._data.host.arrays import refuse_masked
from multigpu_tf._data.host.jagged import arrays_of, is_ragged, is_sparse, read_ragged, read_sparse
from multigpu_tf._data.nesting import Nesting
from multigpu_tf._data.shards import Shards, cuts, same_rows
from multigpu_tf._tf import compat, roles
from multigpu_tf._tf import devices as device_names
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf._tf.devices import Devices


def as_shards(inputs: Any, devices: Devices) -> tuple[Shards, list[str]]:
    """The shards, and the device of each."""
    if isinstance(inputs, Feed):
        if devices is not None and _specs(device_names.resolve(devices)) != _specs(inputs.devices):
            raise ValueError(f"devices={devices!r}, but the feed serves {inputs.devices}")
        return supply_of(inputs).shards, inputs.devices
    if compat.is_dataset(inputs):
        raise TypeError(
            "inputs is a data set; pass its iterator's get_next(), or a StagedFeed on it"
        )
    if not isinstance(inputs, (Mapping, list, tuple)):
        raise TypeError(
            "inputs must be a dict of tensors, a list of one dict per tower, or a feed; "
            f"got {type(inputs).__name__}"
        )
    names = device_names.resolve(devices)
    if not _is_by_tower(inputs):
        nesting = Nesting(inputs)
        return split(nesting.leaves, nesting, names), names
    if devices is None and inputs and len(inputs) != len(names):
        names = device_names.resolve(len(inputs))
    if len(inputs) != len(names):
        raise ValueError(f"got {len(inputs)} shards for {len(names)} devices")
    for index, shard in enumerate(inputs):
        if not isinstance(shard, (Mapping, tuple)):
            raise ValueError(f"shard {index} must be a dict with at least one column")
    nestings = list(map(Nesting, inputs))
    with roles.building(roles.Role.INPUT), tf.device(device_names.host_of(names[0])):
        shards = _pad([_tensors(each.leaves, f"shard {i}") for i, each in enumerate(nestings)])
    return shards._replace(nesting=nestings[0]), names


def _is_by_tower(inputs: Any) -> bool:
    """A tuple is one nested batch, such as ``(features, labels)``, unless its dicts are alike."""
    if not isinstance(inputs, tuple):
        return isinstance(inputs, list)
    return all(isinstance(each, Mapping) and set(each) == set(inputs[0]) for each in inputs)


def _specs(devices: Sequence[str]) -> list[str]:
    return [device_names.canonical(device) for device in devices]


def _tensors(columns: Mapping[str, Any], what: str) -> dict[str, AnyTensor]:
    if not columns:
        raise ValueError(f"{what} must be a dict with at least one column")
    return {name: _tensor(f"column {name!r} of {what}", each) for name, each in columns.items()}


def _tensor(what: str, values: Any) -> AnyTensor:
    if any_column.is_composite(values):
        if values.shape.ndims is None:
            raise ValueError(
                f"{what} has an unknown rank; give its placeholder a shape, such as [None, None]"
            )
        return values
    if is_sparse(values) or is_ragged(values):
        held = read_sparse(what, values) if is_sparse(values) else read_ragged(what, values, 1)
        parts = list(map(tf.constant, arrays_of(held)))
        ragged_rank = 0 if is_sparse(values) else len(parts) - 1
        return any_column.Column(None, held.shape[1:], is_sparse(values), ragged_rank).assemble(
            parts
        )
    refuse_masked(what, values)
    tensor = tf.convert_to_tensor(values)
    if tensor.shape.ndims == 0:
        raise ValueError(f"{what} is a scalar; it needs one entry per row")
    return tensor


def _shares(sizes: Sequence[Any]) -> tuple[list[Any], Any]:
    if not any(map(tf.is_tensor, sizes)):
        if not sum(sizes):
            raise ValueError("the inputs have no rows")
        return [size / sum(sizes) for size in sizes], float(sum(sizes))
    counts = tf.cast(tf.stack(sizes), tf.float64)
    total = tf.reduce_sum(counts)
    return tf.unstack(tf.math.divide_no_nan(counts, total)), total


def split(columns: Mapping[str, Any], nesting: Nesting, devices: Sequence[str]) -> Shards:
    with roles.building(roles.Role.INPUT), tf.device(device_names.host_of(devices[0])):
        tensors = _tensors(columns, "inputs")
        edges, sizes = cuts(same_rows(tensors, "inputs"), len(devices))
        shards = [{n: any_column.cut(t, *each) for n, t in tensors.items()} for each in edges]
        return Shards(shards, *_shares(sizes), nesting=nesting)


def _pad(shards: list[dict[str, Tensor]]) -> Shards:
    """Gives each shard that turns out empty the batch's first row."""
    for index, shard in enumerate(shards):
        if set(shard) != set(shards[0]):
            raise ValueError(
                f"shard {index} has the columns {list(shard)}, but shard 0 has {list(shards[0])}"
            )
    sizes = [same_rows(shard, f"shard {index}") for index, shard in enumerate(shards)]
    first: dict[str, Tensor] = {}
    padded = []
    for shard, size in zip(shards, sizes):
        if len(shards) > 1 and (tf.is_tensor(size) or size == 0):
            first = first or {name: _first_row([s[name] for s in shards]) for name in shard}
            shard = {name: _or_else(tensor, first[name], size) for name, tensor in shard.items()}
        padded.append(shard)
    return Shards(padded, *_shares(sizes), is_balanced=False)


def _first_row(parts: Sequence[AnyTensor]) -> Any:
    """The first row of the first part that has one, flat, and its shape.

    Parts may differ beyond axis 0, as separately padded sequences do.
    """
    heads = [any_column.cut(part, 0, 1) for part in parts]
    if any_column.is_composite(heads[0]):
        return any_column.cut(any_column.concat(heads), 0, 1)
    shapes = tf.stack([tf.shape(head) for head in heads])
    shape = shapes[tf.reduce_sum(tf.cumprod(1 - shapes[:-1, 0]))]
    flat = tf.concat([tf.reshape(head, [-1]) for head in heads], 0)
    return flat[: tf.reduce_prod(shape)], shape


def _or_else(tensor: AnyTensor, spare: Any, rows: Any) -> AnyTensor:
    if any_column.is_composite(tensor):
        return any_column.cut(any_column.concat([tensor, spare]), 0, tf.maximum(rows, 1))
    flat, shape = spare
    empty = tf.equal(rows, 0)
    joined = tf.concat(
        [tf.reshape(tensor, [-1]), flat[: tf.size(flat) * tf.cast(empty, tf.int32)]], 0
    )
    result = tf.reshape(joined, tf.where(empty, shape, tf.shape(tensor)))
    if tensor.shape.ndims is not None:
        result.set_shape([None, *tensor.shape.as_list()[1:]])
    return result
