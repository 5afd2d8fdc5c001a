"""Lets ``tf.gradients`` through a result of the towers.

The result is tied to the variables and placeholders behind it. Differentiating it differentiates
the user's own graph, and spreads that backward pass over the towers like any other request. The
gradients are tied in turn, so any order of derivative works.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, Callable, Sequence

from multigpu_tf._compile.emit.values import on
from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._reduce.slices import Gradient, is_sparse
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

# Is told of later gradients: the originals, what stands for them, and the op count before those.
Note = Callable[[Sequence[Tensor], Sequence[Tensor], int], None]


def differentiable(
    partition: Partition,
    originals: Sequence[Any],
    results: Sequence[Any],
    home: str,
    inputs: Sequence[Tensor] = (),
    note: Note = lambda *_: None,
) -> list[Any]:
    """``results``, of which the real and complex tensors are tied, also to ``inputs``."""
    tied = list(results)
    chosen = [
        index
        for index, (original, result) in enumerate(zip(originals, results))
        if result is not original and tf.is_tensor(result) and _has_gradient(result)
    ]
    ties = _Ties(partition, home, inputs, [originals[index] for index in chosen], note)
    with compat.outside_scopes(partition.graph), tf.name_scope("mg_result"):
        for index in chosen:
            tied[index] = ties.tie(originals[index], results[index])
    return tied


def _has_gradient(value: Tensor | Variable) -> bool:
    return value.dtype.is_floating or value.dtype.is_complex


def _joined(tensors: Sequence[Tensor], kind: str, note: Any) -> Tensor:
    """The first tensor, in an op whose gradient function is given ``note``."""
    with tf.get_default_graph().gradient_override_map({"IdentityN": kind}):
        joined = tf.raw_ops.IdentityN(input=list(tensors))[0]
    joined.op.multigpu_note = note
    return joined


def _note(op: Operation) -> Any:
    if not hasattr(op, "multigpu_note"):
        raise LookupError(
            f"{op.name!r} can be differentiated only in the graph that it was made in"
        )
    return op.multigpu_note


class _Ties:
    """Ties the results that stand for ``originals`` to their sources: variables, placeholders and
    ``inputs``. What lies behind an input gets its gradient through that input.
    """

    def __init__(
        self,
        partition: Partition,
        home: str,
        inputs: Sequence[Tensor],
        originals: Sequence[Tensor],
        note: Note,
    ) -> None:
        self._partition, self._home, self._inputs, self._note = partition, home, inputs, note
        variables = [*tf.global_variables(), *tf.trainable_variables(), *tf.local_variables()]
        self._variables = {each.op: each for each in variables if _has_gradient(each)}
        stops = {tensor.op for tensor in inputs}
        behind = walk.in_order(walk.ancestors(originals, lambda op: op not in stops))
        fed = [*inputs, *(op.outputs[0] for op in behind if op.type == "Placeholder")]
        self._sources = [
            *(op.outputs[0] for op in behind if op in self._variables),
            *filter(_has_gradient, fed),
        ]
        self._bits = {source.name: 1 << index for index, source in enumerate(self._sources)}
        self._reached: dict[Operation, int] = {}  # the bits of the sources behind each op
        while self._propagate(behind):  # again for each back edge of a loop that brings news
            pass
        self._tokens: dict[str, Tensor] = {}
        self._hubs: dict[int, Tensor] = {}
        self._found: dict[frozenset[Operation], dict[str, Gradient]] = {}

    def _behind(self, tensor: Tensor) -> int:
        return self._bits.get(tensor.name, 0) | self._reached.get(tensor.op, 0)

    def _propagate(self, ordered: Sequence[Operation]) -> bool:
        is_stale = False
        for op in ordered:
            bits = functools.reduce(operator.or_, map(self._behind, op.inputs), 0)
            is_stale |= op.type.endswith("NextIteration") and bits != self._reached.get(op, 0)
            self._reached[op] = bits
        return is_stale

    def tie(self, original: Tensor, result: Tensor) -> Tensor:
        bits = self._behind(original)
        if not bits:
            return result
        if bits not in self._hubs:
            self._hubs[bits] = self._hub([t for i, t in enumerate(self._sources) if bits >> i & 1])
        is_own = original.name in self._partition.own_rows
        with on(result.device or self._home):
            # tf.gradients does not follow integers, so it never enters the towers' own ops.
            value = tf.bitcast(tf.bitcast(result, tf.uint8), result.dtype.base_dtype)
            note = None if is_own else original
            # Grappler drops the unused input of an IdentityN, and so the hub, unless it is fetched.
            tied = tf.identity(_joined([value, self._hubs[bits]], "MultigpuResult", note))
        tied.set_shape(result.shape if is_own else original.shape)
        self._partition.accept([tied])
        return tied

    def _hub(self, sources: Sequence[Tensor]) -> Tensor:
        """A zero that depends on all of ``sources``, with one transfer from each device."""
        by_device: dict[str, list[Tensor]] = {}
        for source in sources:
            if source.name not in self._tokens:
                with on(source.device):
                    self._tokens[source.name] = _joined(
                        [tf.zeros([]), source], "MultigpuSource", self
                    )
            by_device.setdefault(source.device, []).append(self._tokens[source.name])
        sums = []
        for device, tokens in by_device.items():
            with on(device):
                sums.append(tf.add_n(tokens))
        with on(self._home):
            return tf.add_n(sums)

    def gradient(self, source: Tensor, signal: Tensor) -> Gradient:
        """``signal`` is a sum of stand-ins, one for each result that is being differentiated."""
        marks = [
            op for op in walk.ancestors([signal], _passes_signal) if hasattr(op, "multigpu_seed")
        ]
        found = self._found.setdefault(frozenset(marks), {})
        if source.name not in found:
            results, seeds = zip(*(op.multigpu_seed for op in sorted(marks, key=compat.op_number)))
            # Variables are usually wanted all at once, and other sources seldom.
            trained = [v for v in tf.trainable_variables() if v.op.outputs[0].name in self._tokens]
            is_trained = any(variable.op is source.op for variable in trained)
            wanted: list[Variable] = (
                trained if is_trained else [self._variables.get(source.op, source)]
            )
            names = [v.op.outputs[0].name for v in trained] if is_trained else [source.name]
            gate = not all(map(compat.is_resource_variable, trained))
            found.update(zip(names, self._backward(results, seeds, wanted, gate)))
        return found[source.name]

    def _backward(
        self,
        results: Sequence[Tensor],
        seeds: Sequence[Gradient],
        wanted: list[Variable],
        gate: bool,
    ) -> list[Gradient]:
        with compat.outside_scopes(self._partition.graph):
            # A second derivative reaches what lies behind a seed through that seed.
            own = [tf.identity(tf.convert_to_tensor(seed)) for seed in seeds]
            plain = tf.gradients(
                list(results), wanted, own, gate_gradients=gate, stop_gradients=list(self._inputs)
            )
        count = compat.op_count(self._partition.graph)
        spread = self._partition.gradients(plain, wanted, "auto", together=False)
        originals, values = (list(map(_values, each)) for each in (plain, spread))
        tied = differentiable(
            self._partition, originals, values, self._home, [*self._inputs, *own], self._note
        )
        found = [
            tf.IndexedSlices(value, *map(_passed_on, [each.indices, each.dense_shape]))
            if is_sparse(each)
            else value
            for each, value in zip(spread, tied)
        ]
        self._note(_tensors(plain), _tensors(found), count)
        return found


def _tensors(gradients: Sequence[Gradient]) -> list[Tensor]:
    return [t for t in tf.nest.flatten(gradients, expand_composites=True) if t is not None]


def _passed_on(tensor: Tensor | None) -> Tensor | None:
    with tf.device(getattr(tensor, "device", None)):
        return None if tensor is None else tf.identity(tensor)


def _values(gradient: Gradient) -> Tensor | None:
    return gradient.values if is_sparse(gradient) else gradient


def _passes_signal(op: Operation) -> bool:
    return op.type in ("AddN", "Identity") or hasattr(op, "multigpu_seed")


@tf.RegisterGradient("MultigpuResult")
def _result_gradient(op: Operation, gradient: Tensor, _: Tensor) -> list[Tensor | None]:
    if _note(op) is None:
        raise ValueError(
            "a rank has only its own rows of this result, so it cannot be differentiated. Build "
            "the loss with the model, and pass that on to be spread."
        )
    mark = tf.zeros([])
    mark.op.multigpu_seed = _note(op), gradient
    return [None, mark]


@tf.RegisterGradient("MultigpuSource")
def _source_gradient(op: Operation, signal: Tensor, _: Tensor) -> list[Gradient]:
    return [None, _note(op).gradient(op.inputs[1], signal)]
