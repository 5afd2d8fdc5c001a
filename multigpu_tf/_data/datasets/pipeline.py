"""What the graph of a data set says: its shuffles, what it reads, and what tells it apart."""

from __future__ import annotations

import contextlib
import hashlib
import re
from typing import Callable, Iterator, Sequence

import numpy as np

from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

Evaluate = Callable[[Sequence[Tensor]], Sequence[np.ndarray]]

_FILES_LOOKED_AT, _FILE_HEAD = 16, 1 << 16
_SEEDED = re.compile("Shuffle|(Experimental)?RandomDataset")
_VARIES = re.compile("PyFunc|Iterator|Queue|Reader|SeedGenerator|Dummy|Anonymous|Timestamp")
_IS_MESSAGE = re.compile("(?i)assert|check|valid|print")
_ONLY_SPEED = re.compile("Prefetch|Options|Optimize|Model|Thread|Parallelism")


class Pipeline:
    """Attributes:
    variables: those that it reads, in its functions too.
    takes_feeds: whether a placeholder leads to it.
    calls_python: whether a function of the program's runs in it.
    shuffles_inside: whether one of its functions shuffles, where no seed can be fed.
    draws: the random tensors that it is made from, which each pass draws anew.
    passes: how many have been begun.
    """

    def __init__(self, dataset: tf.data.Dataset) -> None:
        ops = sorted(walk.ancestors([compat.dataset_handle(dataset)]), key=compat.op_number)
        self._stages = [op for op in ops if "Dataset" in op.type]
        self._shuffles = [op for op in self._stages if _SEEDED.match(op.type)]
        self._ops = set(ops)
        self.variables = {op for op in ops if op.type in walk.VARIABLE_OPS}
        drawn = [op for op in ops if compat.is_stateful(op) and "seed2" in op.node_def.attr]
        self.draws = [t for op in drawn if not compat.control_context(op) for t in op.outputs]
        self.passes = 0
        self.takes_feeds = any(op.type.startswith("Placeholder") for op in ops)
        inner = {node.op for op in self._stages for node in compat.function_nodes(op)}
        self.calls_python = any("PyFunc" in kind for kind in inner)
        self.shuffles_inside = any(re.match(r"Shuffle\w*Dataset", kind) for kind in inner)

    def has(self, tensor: Tensor) -> bool:
        return tensor.op in self._ops

    def seeds(
        self, seed: int, epoch: int, earlier: int, evaluate: Evaluate
    ) -> dict[Tensor, np.ndarray]:
        """What to feed, so that ``seed`` and ``epoch`` decide each shuffle's order.

        In a graph, a shuffle starts its sequence again whenever its iterator does. One with a
        seed of its own also goes by the ``earlier`` passes, those of other calls.
        """
        found, self.passes = {}, earlier + epoch + 1
        for index, op in enumerate(self._shuffles):
            first, second = _argument(op, "seed"), _argument(op, "seed2")
            turn = epoch if _reshuffles(op) else 0
            if _is_zero(first) and _is_zero(second):
                found[second] = _mixed(seed, index, turn)
            elif earlier + epoch and _reshuffles(op) and not _is_split(op):
                found[second] = _mixed(int(evaluate([second])[0]), earlier + epoch)
        return found

    def describe(self, evaluate: Evaluate) -> list[str]:
        """For each stage that decides the batches, its type and a digest of its arguments."""
        stages = [op for op in self._stages if not _ONLY_SPEED.search(op.type)]
        arguments = [list(_settled_arguments(op)) for op in stages]
        values = iter(evaluate([tensor for each in arguments for tensor in each]))
        lines = []
        for op, own in zip(stages, arguments):
            digest = hashlib.sha256()
            for _ in own:
                for piece in _pieces(np.asarray(next(values))):
                    digest.update(piece)
            digest.update(b"".join(sorted(map(_essence, compat.function_nodes(op)))))
            lines.append(f"{re.sub('Parallel|Dataset.*', '', op.type)} {digest.hexdigest()[:8]}")
        return lines


def _argument(op: Operation, name: str) -> Tensor:
    return op.inputs[[each.name for each in op.op_def.input_arg].index(name)]


def _is_zero(tensor: Tensor) -> bool:
    return tensor.op.type == "Const" and not tf.make_ndarray(tensor.op.get_attr("value"))


def _reshuffles(op: Operation) -> bool:
    attrs = op.node_def.attr
    return "reshuffle_each_iteration" not in attrs or attrs["reshuffle_each_iteration"].b


def _is_split(shuffle: Operation) -> bool:
    """Whether ``take`` and ``skip`` cut it in two. A new order would mix held-out rows in."""
    users = [shuffle]
    for op in users:
        users += [
            each for each in op.outputs[0].consumers() if "Dataset" in each.type and each.outputs
        ]
    return any(op.type == "SkipDataset" for op in users)


def _mixed(*numbers: int) -> np.ndarray:
    digest = hashlib.sha256(repr(numbers).encode()).digest()
    return np.array(int.from_bytes(digest[:7], "little") + 1, np.int64)


def _settled_arguments(op: Operation) -> Iterator[Tensor]:
    """Those that bear on the result, and are the same in each run of the program."""
    tensors = iter(op.inputs)
    for argument in op.op_def.input_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(op.get_attr(argument.type_list_attr))
        is_buffer = re.search("buffer", argument.name) and not op.type.startswith("Shuffle")
        for tensor in [next(tensors) for _ in range(count)]:
            is_value = tensor.dtype not in (tf.variant, tf.resource)
            if is_value and not is_buffer and not re.match("num_parallel|prefetch", argument.name):
                if not any(map(_may_vary, walk.ancestors([tensor]))):
                    yield tensor
                elif tensor.op.type in ("Identity", "RandomShuffle"):  # as of a list of files
                    yield from (
                        t for t in tensor.op.inputs if not any(map(_may_vary, walk.ancestors([t])))
                    )


def _may_vary(op: Operation) -> bool:
    """Global variables count, as they are compared before a checkpoint restores them."""
    if op.type in walk.VARIABLE_OPS:
        return any(op is each.op for each in op.graph.get_collection(tf.GraphKeys.GLOBAL_VARIABLES))
    return compat.is_stateful(op) and ("seed2" in op.node_def.attr or bool(_VARIES.search(op.type)))


def _pieces(value: np.ndarray) -> Iterator[bytes]:
    """A value's bytes and, for a few of the files that it names, their sizes and first bytes."""
    yield repr(value.shape).encode()
    if value.dtype.kind not in "OS":
        yield value.tobytes()
        return
    texts = list(map(tf.compat.as_bytes, value.ravel().tolist()))
    yield b"\0".join(texts)
    for path in texts[:: len(texts) // _FILES_LOOKED_AT + 1]:
        with contextlib.suppress(tf.errors.OpError, ValueError):  # most text names no file
            # Rows may hold web addresses, which the pipeline never opens.
            if not path.startswith(b"http") and tf.io.gfile.stat(path).length:
                with tf.io.gfile.GFile(path.decode(), "rb") as file:
                    yield b"%d %s" % (file.size(), file.read(_FILE_HEAD))


def _essence(node: tf.NodeDef) -> bytes:
    """Less what changes between runs of a program: the counts in names, and messages with names."""
    wiring = [re.sub(r"(?<!^args)_\d+", "", name) for name in node.input]
    is_value = node.op == "Const" and not _IS_MESSAGE.search(node.name)
    value = node.attr["value"].SerializeToString() if is_value else b""
    keys = (
        [*node.attr["dense_keys"].list.s, *node.attr["sparse_keys"].list.s]
        if "dense_keys" in node.attr
        else []
    )
    return repr([node.op, wiring, keys]).encode() + value
