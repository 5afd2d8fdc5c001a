"""Reads and sets what outlives a run: variables, iterators and mutable tables, given their ops."""

from __future__ import annotations

from typing import Iterable, NamedTuple

from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf
from multigpu_tf._tf.devices import host_of

_ITERATORS = ("Iterator", "IteratorV2", "OneShotIterator", "IteratorFromStringHandleV2")
_TABLES = ("MutableHashTableV2", "MutableHashTableOfTensorsV2", "MutableDenseHashTableV2")
_COUNTING = ("CountUpTo", "ResourceCountUpTo", "Rng", "StatefulUniform", "StatefulStandard")
_IGNORE_EXTERNAL_STATE = 1


class Accessor(NamedTuple):
    """``load`` sets the state to what is fed for ``inputs``, which are like ``values``."""

    values: list[Tensor]
    inputs: list[Tensor]
    load: Operation


def changed_by(ops: Iterable[Operation]) -> set[Operation]:
    """The state that running ``ops`` may change, an optimizer's slots included."""
    found = set()
    for op in ops:
        if op.type in _ITERATORS or op.type in _TABLES:
            found.add(op)
        elif walk.is_writer(op.type) or op.type.startswith(_COUNTING):
            handles = [
                t for t in op.inputs if t.dtype == tf.resource or t.dtype != t.dtype.base_dtype
            ]
            found.update(filter(None, map(walk.variable_behind, handles)))
        else:
            found.update(walk.written_by(op))
    return found


def accessor(op: Operation) -> Accessor:
    """For an op that ``changed_by`` gives."""
    handle = op.outputs[0]
    if op.type in _ITERATORS:
        return iterator_accessor(handle)
    if op.type in _TABLES:
        types = {"Tkeys": op.get_attr("key_dtype"), "Tvalues": op.get_attr("value_dtype")}
        values = list(tf.raw_ops.LookupTableExportV2(table_handle=handle, **types))
        keys, entries = (tf.placeholder(value.dtype) for value in values)
        load = tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=entries)
        return Accessor(values, [keys, entries], load)
    value = read(op)
    given = tf.placeholder(value.dtype, value.shape)
    return Accessor([value], [given], assign(op, given))


def iterator_accessor(handle: Tensor) -> Accessor:
    # A random op in the pipeline is such state, and is no reason to save nothing.
    options = {} if compat.IS_V1 else {"external_state_policy": _IGNORE_EXTERNAL_STATE}
    with tf.device(host_of(handle.device or "/cpu:0")):
        state = tf.raw_ops.SerializeIterator(resource_handle=handle, **options)
        text = tf.placeholder(tf.string, [])
        load = tf.raw_ops.DeserializeIterator(
            resource_handle=handle, serialized=tf.io.parse_tensor(text, tf.variant)
        )
        return Accessor([tf.io.serialize_tensor(state)], [text], load)


def read(variable: Operation) -> Tensor:
    """A value that later assignments leave alone."""
    handle = variable.outputs[0]
    with tf.device(None), tf.device(variable.device):
        if variable.type != "VarHandleOp":
            return tf.raw_ops.DeepCopy(x=handle)
        value = tf.raw_ops.ReadVariableOp(resource=handle, dtype=variable.get_attr("dtype"))
        value.set_shape(tf.TensorShape(variable.get_attr("shape")))
        return value


def assign(variable: Operation, value: Tensor) -> Operation:
    with tf.device(None), tf.device(variable.device):
        if variable.type != "VarHandleOp":
            return tf.assign(variable.outputs[0], value).op
        return tf.raw_ops.AssignVariableOp(resource=variable.outputs[0], value=value)
