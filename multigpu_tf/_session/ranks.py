"""Keeps ranks that each run the whole program alike, and lets only rank 0 write."""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import Iterator, Sequence

from multigpu_tf._reduce.peers import Peers
from multigpu_tf._session.mirror import Edits
from multigpu_tf._tf import sessions, walk
from multigpu_tf._tf.compat import Operation, Session, Tensor, tf
from multigpu_tf._tf.sessions import FunctionDef

_WRITES_FILES = re.compile(
    r"Save(V2|Slices)?$|MergeV2Checkpoints|Write\w*Summary|ImportEvent|\w+Summary(File|Db)?Writer"
)


class AlikeOnAllRanks(Edits):
    """Seeds what has no seed, so that first weights, orders and actions agree."""

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank

    def node(self, node: tf.NodeDef, inputs: list[Tensor]) -> None:
        self._seed_attrs(node)
        if self._rank and _WRITES_FILES.match(node.op):
            node.CopyFrom(tf.NodeDef(name=node.name, op="NoOp"))
            inputs.clear()
        elif _is_shuffle(node) and not any(tf.get_static_value(t) != 0 for t in inputs[2:4]):
            # Drawn anew for each pass, as a fixed seed would repeat one order.
            low, high = tf.constant(1, tf.int64), tf.constant(1 << 62, tf.int64)
            seeds = {"seed": self._seed, "seed2": _number(node.name)}
            with tf.device(node.device):
                inputs[3] = tf.raw_ops.RandomUniformInt(
                    shape=tf.zeros([0], tf.int32), minval=low, maxval=high, **seeds
                )

    def function(self, definition: FunctionDef, ops: Sequence[Operation]) -> None:
        once = {op.get_attr("dataset_factory").name for op in ops if op.type == "OneShotIterator"}
        nodes = {node.name: node for node in definition.node_def}
        for node in nodes.values():
            self._seed_attrs(node)
            if _is_shuffle(node) and definition.signature.name in once:
                seeds = [nodes.get(name.partition(":")[0]) for name in node.input[2:4]]
                values = [
                    each.attr["value"].tensor for each in seeds if each and each.op == "Const"
                ]
                if len(values) == 2 and not any(map(tf.make_ndarray, values)):
                    values[1].CopyFrom(
                        tf.make_tensor_proto(self._seed + _number(node.name), tf.int64)
                    )

    def _seed_attrs(self, node: tf.NodeDef) -> None:
        if "seed2" in node.attr and not walk.is_seeded(node):
            node.attr["seed"].i, node.attr["seed2"].i = self._seed, _number(node.name)


def _is_shuffle(node: tf.NodeDef) -> bool:
    return node.op.startswith("Shuffle") and "Dataset" in node.op and len(node.input) > 3


def _number(name: str) -> int:
    return zlib.crc32(name.encode())


def same_batch_check(peers: Peers, tensors: Sequence[Tensor]) -> Operation:
    """An op that fails unless all ranks have the same values."""
    values = [tensor for tensor in tensors if tensor.dtype not in (tf.resource, tf.variant)]
    marks = [
        tf.fingerprint(tf.reshape(tf.io.serialize_tensor(t), [1]))
        if t.dtype == tf.string
        else tf.fingerprint(tf.reshape(t, [1, -1]))
        for t in values
    ]
    # The collective adds, so each rank's half-size mark is carried exactly.
    table = peers.table(tf.reshape(tf.bitcast(tf.concat(marks, 0)[:, :4], tf.int32), [len(marks)]))
    differs = tf.reduce_any(tf.not_equal(table, table[0]), 0)
    problem = (
        "the ranks' batches differ, but each must make the whole batch to take its part of it. "
        "Give them the same data, seed every source of randomness, and read with one thread. They "
        "differ in"
    )
    names = tf.boolean_mask([tensor.name for tensor in values], differs)
    return tf.raw_ops.Assert(condition=~tf.reduce_any(differs), data=[problem, names], summarize=8)


class _NoEvents:
    """Stands for the writer of an event file."""

    def __init__(self, logdir: str, *_: object, **__: object) -> None:
        self.get_logdir = lambda: str(logdir)
        self.add_event = self.flush = self.close = self.reopen = lambda *_: None


@contextlib.contextmanager
def only_leader_writing(peers: Peers) -> Iterator[None]:
    saver, restore = tf.train.Saver, tf.train.Saver.restore

    def named_only(
        self: tf.train.Saver,
        sess: Session,
        save_path: str,
        global_step: object = None,
        *_: object,
        **__: object,
    ) -> str:
        if hasattr(global_step, "dtype") and hasattr(global_step, "op"):
            global_step = sess.run(global_step)
        return str(save_path) if global_step is None else f"{save_path}-{global_step}"

    def once_written(self: tf.train.Saver, sess: Session, save_path: str) -> None:
        peers.gather(None)
        restore(self, sess, save_path)

    with contextlib.ExitStack() as patches:
        patches.enter_context(sessions.replaced(saver, "restore", once_written))
        if peers.rank:
            patches.enter_context(sessions.replaced(saver, "save", named_only))
            writers = sessions.module_of(tf.summary.FileWriter)
            patches.enter_context(sessions.replaced(writers, "EventFileWriter", _NoEvents))
        yield
