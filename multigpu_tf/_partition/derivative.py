"""Lets ``tf.gradients`` through a result of the towers.

The result is tied to the variables and placeholders behind it. Differentiating it differentiates
the user's own graph, and spreads that backward pass over the towers like any other request.
"""

from __future__ import annotations

from typing import Any, Sequence

from multigpu_tf._graph import compat, walk
from multigpu_tf._graph.compat import Operation, Tensor, Variable, tf
from multigpu_tf._partition.building.values import on
from multigpu_tf._partition.partition import Partition
from multigpu_tf._variables.slices import Gradient


def differentiable(
    partition: Partition,
    originals: Sequence[Any],
    results: Sequence[Any],
    home: str,
    inputs: Sequence[Tensor] = (),
) -> list[Any]:
    """``results``, of which those that are floating-point tensors are tied, also to ``inputs``."""
    ties = _Ties(partition, home, inputs)
    with compat.outside_scopes(partition.graph), tf.name_scope("mg_result"):
        return [
            ties.tie(original, result)
            if result is not original and tf.is_tensor(result) and result.dtype.is_floating
            else result
            for original, result in zip(originals, results)
        ]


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
    def __init__(self, partition: Partition, home: str, inputs: Sequence[Tensor]) -> None:
        self._partition, self._home = partition, home
        self._variables = {
            variable.op: variable
            for variable in [
                *tf.global_variables(),
                *tf.trainable_variables(),
                *tf.local_variables(),
            ]
            if variable.dtype.is_floating
        }
        self._inputs = inputs
        self._tokens: dict[str, Tensor] = {}
        self._hubs: dict[frozenset[str], Tensor] = {}
        self._found: dict[frozenset[Operation], dict[str, Gradient]] = {}

    def tie(self, original: Tensor, result: Tensor) -> Tensor:
        # What lies behind an input gets its gradient through that input.
        stops = {tensor.op for tensor in self._inputs}
        behind = walk.ancestors([original], lambda op: op not in stops)
        reached = {original.name, *(tensor.name for op in behind for tensor in op.inputs)}
        sources = [
            op.outputs[0] for op in behind if op in self._variables or op.type == "Placeholder"
        ]
        sources += [tensor for tensor in self._inputs if tensor.name in reached]
        named = {t.name: t for t in sources if t.op in self._variables or t.dtype.is_floating}
        if not named:
            return result
        if frozenset(named) not in self._hubs:
            self._hubs[frozenset(named)] = self._hub([named[name] for name in sorted(named)])
        is_own = original.name in self._partition.own_rows
        with on(result.device or self._home):
            # tf.gradients does not follow integers, so it never enters the towers' own ops.
            value = tf.bitcast(tf.bitcast(result, tf.uint8), result.dtype.base_dtype)
            tied = _joined(
                [value, self._hubs[frozenset(named)]],
                "MultigpuResult",
                None if is_own else original,
            )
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
            with compat.outside_scopes(self._partition.graph):
                gate = not all(map(compat.is_resource_variable, trained))
                plain = tf.gradients(
                    list(results),
                    wanted,
                    list(seeds),
                    gate_gradients=gate,
                    stop_gradients=list(self._inputs),
                )
            names = [v.op.outputs[0].name for v in trained] if is_trained else [source.name]
            found.update(
                zip(names, self._partition.gradients(plain, wanted, "auto", together=False))
            )
        return found[source.name]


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
