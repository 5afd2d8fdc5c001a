"""Device state that belongs to the library, not to the model."""

from __future__ import annotations

from typing import Any

from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Graph, Operation, Tensor, tf


def all_cells(graph: Graph) -> dict[Operation, None]:
    return compat.notes(graph, "cells")


class Cell:
    """A value kept between runs that is in no collection and no checkpoint.

    Its first assignment creates it, so it needs no initializer, and each may change its shape.
    """

    def __init__(self, name: str, dtype: Any, shape: Any) -> None:
        self.dtype = dtype
        self.shape = tf.TensorShape(shape)
        with tf.init_scope():
            self.handle = tf.raw_ops.VarHandleOp(
                dtype=dtype,
                shape=self.shape,
                shared_name=tf.get_default_graph().unique_name(name + "_cell"),
                name=name,
            )
        all_cells(self.handle.graph)[self.handle.op] = None

    def read(self) -> Tensor:
        with tf.device(self.handle.device):
            value = tf.raw_ops.ReadVariableOp(resource=self.handle, dtype=self.dtype)
        value.set_shape(self.shape)
        return value

    def assign(self, value: Tensor) -> Operation:
        with tf.device(self.handle.device):
            return tf.raw_ops.AssignVariableOp(resource=self.handle, value=value)

    def free(self) -> Operation:
        with tf.device(self.handle.device):
            return tf.raw_ops.DestroyResourceOp(resource=self.handle, ignore_lookup_error=True)
