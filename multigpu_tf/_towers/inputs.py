"""Turns each kind of ``inputs`` into shards."""

from __future__ import annotations

from typing import Any, Mapping, Sequence

from multigpu_tf._columns import refuse_masked
from multigpu_tf._devices import names as device_names
from multigpu_tf._devices.names import Devices
from multigpu_tf._feeds.feed import Feed, supply_of
from multigpu_tf._feeds.shards import Shards
from multigpu_tf._graph import roles
from multigpu_tf._graph.compat import Tensor, tf


def as_shards(inputs: Any, devices: Devices) -> tuple[Shards, list[str]]:
    """The shards, and the device of each."""
    if isinstance(inputs, Feed):
        if devices is not None and _specs(device_names.resolve(devices)) != _specs(inputs.devices):
            raise ValueError(f"devices={devices!r}, but the feed serves {inputs.devices}")
        return supply_of(inputs).shards, inputs.devices
    names = device_names.resolve(devices)
    with roles.building(roles.Role.INPUT), tf.device(device_names.host_of(names[0])):
        if isinstance(inputs, Mapping):
            return _split(_tensors(inputs, "inputs"), len(names)), names
        if not isinstance(inputs, (list, tuple)):
            raise TypeError(
                "inputs must be a dict of tensors, a list of one dict per tower, or a feed; "
                f"got {type(inputs).__name__}"
            )
        if devices is None and inputs and len(inputs) != len(names):
            names = device_names.resolve(len(inputs))
        if len(inputs) != len(names):
            raise ValueError(f"got {len(inputs)} shards for {len(names)} devices")
        return _pad([_tensors(shard, f"shard {i}") for i, shard in enumerate(inputs)]), names


def _specs(devices: Sequence[str]) -> list[str]:
    return [device_names.canonical(device) for device in devices]


def _tensors(columns: Any, what: str) -> dict[str, Tensor]:
    if not isinstance(columns, Mapping) or not columns:
        raise ValueError(f"{what} must be a dict with at least one column")
    tensors, lengths = {}, {}
    for name, column in columns.items():
        if isinstance(column, (tf.SparseTensor, tf.RaggedTensor)):
            raise ValueError(f"column {name!r} of {what} is not dense; pad it to a dense tensor")
        refuse_masked(f"column {name!r} of {what}", column)
        tensors[name] = tensor = tf.convert_to_tensor(column)
        if tensor.shape.ndims == 0:
            raise ValueError(f"column {name!r} of {what} is a scalar; it needs one entry per row")
        if _static_rows(tensor) is not None:
            lengths[name] = _static_rows(tensor)
    if len(set(lengths.values())) > 1:
        raise ValueError(f"the columns of {what} differ in their number of rows: {lengths}")
    return tensors


def _static_rows(tensor: Tensor) -> int | None:
    return None if tensor.shape.ndims is None else tensor.shape.as_list()[0]


def _rows(columns: Mapping[str, Tensor]) -> Any:
    """The row count: a Python int if it is static, else a tensor that checks all columns."""
    static = [_static_rows(tensor) for tensor in columns.values()]
    if None not in static:
        return static[0]
    (first, rows), *others = [(name, tf.shape(tensor)[0]) for name, tensor in columns.items()]
    checks = [
        tf.Assert(
            tf.equal(length, rows), [f"columns {name!r} and {first!r} have rows:", length, rows]
        )
        for name, length in others
    ]
    with tf.control_dependencies(checks):
        return tf.identity(rows)


def _shares(sizes: Sequence[Any]) -> tuple[list[Any], Any]:
    if not any(map(tf.is_tensor, sizes)):
        if not sum(sizes):
            raise ValueError("the inputs have no rows")
        return [size / sum(sizes) for size in sizes], float(sum(sizes))
    counts = tf.cast(tf.stack(sizes), tf.float64)
    total = tf.reduce_sum(counts)
    return tf.unstack(tf.math.divide_no_nan(counts, total)), total


def _split(columns: dict[str, Tensor], towers: int) -> Shards:
    rows = _rows(columns)
    smaller, larger = (tf.minimum, tf.maximum) if tf.is_tensor(rows) else (min, max)
    size, extra = rows // towers, rows % towers
    edges = [index * size + smaller(index, extra) for index in range(towers + 1)]
    sizes = [stop - start for start, stop in zip(edges, edges[1:])]
    shards = []
    for start, count in zip(edges, sizes):
        start = start * smaller(count, 1)  # an empty shard takes row 0
        stop = start + larger(count, 1)
        shards.append({name: tensor[start:stop] for name, tensor in columns.items()})
    return Shards(shards, *_shares(sizes))


def _pad(shards: list[dict[str, Tensor]]) -> Shards:
    """Gives each shard that turns out empty the batch's first row."""
    for index, shard in enumerate(shards):
        if set(shard) != set(shards[0]):
            raise ValueError(
                f"shard {index} has the columns {list(shard)}, but shard 0 has {list(shards[0])}"
            )
    sizes = [_rows(shard) for shard in shards]
    first: dict[str, Tensor] = {}
    padded = []
    for shard, size in zip(shards, sizes):
        if len(shards) > 1 and (tf.is_tensor(size) or size == 0):
            first = first or {name: _first_row([s[name] for s in shards]) for name in shard}
            shard = {name: _or_else(tensor, first[name], size) for name, tensor in shard.items()}
        padded.append(shard)
    return Shards(padded, *_shares(sizes), is_balanced=False)


def _first_row(parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The first row of the first part that has one, flat, and its shape.

    Parts may differ beyond axis 0, as separately padded sequences do.
    """
    heads = [part[:1] for part in parts]
    shapes = tf.stack([tf.shape(head) for head in heads])
    shape = shapes[tf.reduce_sum(tf.cumprod(1 - shapes[:-1, 0]))]
    flat = tf.concat([tf.reshape(head, [-1]) for head in heads], 0)
    return flat[: tf.reduce_prod(shape)], shape


def _or_else(tensor: Tensor, spare: tuple[Tensor, Tensor], rows: Any) -> Tensor:
    flat, shape = spare
    empty = tf.equal(rows, 0)
    joined = tf.concat(
        [tf.reshape(tensor, [-1]), flat[: tf.size(flat) * tf.cast(empty, tf.int32)]], 0
    )
    result = tf.reshape(joined, tf.where(empty, shape, tf.shape(tensor)))
    if tensor.shape.ndims is not None:
        result.set_shape([None, *tensor.shape.as_list()[1:]])
    return result
