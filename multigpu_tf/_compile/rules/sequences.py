"""Kernels that take whole sequences: cuDNN's RNNs, and the CTC loss."""

from __future__ import annotations

import secrets
from typing import TYPE_CHECKING, Any

from multigpu_tf._compile import ir
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, Layout, Split
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.rules.padding import is_empty, padded_inputs, padding
from multigpu_tf._compile.rules.table import Table, parse
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

_RNN_ATTRS = ("rnn_mode", "input_mode", "direction", "num_proj", "time_major")


def _plan_rnn(node: Node, rows: Rows, inputs: str, outputs: str) -> Strategy:
    """In the equation, ``{y}`` is the sequence of outputs, and ``{h}`` and ``{c}`` are states."""
    steps, layers = ("tb", "lb") if node.attr("time_major", True) else ("bt", "bl")
    state = node.inputs[1].dims
    if layers == "bl" and not (state and state[1] == 1):
        # cuDNN reads a state layer by layer, whatever its shape says.
        return signatures.whole(node, "its states are not stored row by row")
    equation = f"{{x}},{{h}},{{c}},p{',b' * node.type.endswith('V3')}{inputs}->{outputs}".format(
        x=steps + "x",
        y=steps + "y",
        h=layers + "h",
        c=layers + "c" if node.attr("rnn_mode", "lstm") == "lstm" else "-",
    )
    signature = parse(equation, summed="b", mixed="tlxyhcp", is_product=True)
    return signatures.plan(node, signature, rows)


def _has_dropout(node: Node) -> bool:
    return node.attr("dropout", 0) > 0 and node.attr("is_training", True)


@RULES.rule("CudnnRNN CudnnRNNV2 CudnnRNNV3")
def _rnn(node: Node, rows: Rows) -> Strategy:
    """The outputs after the states are reserve spaces, which only the backward kernel can read.

    They cannot be joined or cut. As ``PARTIAL`` values, each tower's stays on that tower.
    """
    spaces = node.outputs[3:]
    strategy = _plan_rnn(node, rows, "", "{y},{h},{c}" + ",-" * len(spaces))
    keeps_spaces = not node.frame and all(map(_is_only_passed_back, spaces))
    if not strategy.on_towers:
        return strategy
    if _has_dropout(node) and (walk.is_seeded(node.definition) or not keeps_spaces):
        return signatures.whole(node, "its dropout is drawn in one piece", dims=strategy.dims)

    def build(builder: OpBuilder) -> list[Any]:
        # With one seed, all towers would drop the same units.
        seeds = ["seed"] if _has_dropout(node) else []
        results = padding(_rnn_operands, lambda _: {n: secrets.randbits(31) for n in seeds})(
            builder
        )
        if not keeps_spaces:
            results[3:] = [builder.each(lambda t, each=each: each[t][:0]) for each in results[3:]]  # type: ignore[misc]
        return results

    kept: list[Layout] = [PARTIAL if keeps_spaces else COPIES] * len(spaces)
    return strategy._replace(gives=[*strategy.gives[:3], *kept], build=build)


def _is_only_passed_back(space: Value) -> bool:
    return all(
        all(map(_is_only_passed_back, user.outputs))
        if user.type in ("Identity", "Switch")
        else user.type.startswith("CudnnRNNBackprop")
        for user in space.users
    )


@RULES.rule("CudnnRNNBackprop CudnnRNNBackpropV2 CudnnRNNBackpropV3")
def _rnn_gradient(node: Node, rows: Rows) -> Strategy:
    """Where a loop or a branch stores the reserve spaces, each tower computes its own again."""
    strategy = _plan_rnn(node, rows, ",{y},{h},{c}" * 2, "{x},{h},{c},p")
    first = 11 if node.type.endswith("V3") else 10
    forward, has_spaces = ir.source_of(node.inputs[first]), node.inputs[first].layout is PARTIAL
    is_whole = forward.type.startswith("CudnnRNN") and not forward.strategy.on_towers
    if not strategy.on_towers:
        return strategy
    if is_whole or (_has_dropout(node) and not has_spaces):
        return signatures.whole(node, "its forward pass runs on one device", dims=strategy.dims)
    cut = forward.strategy.gives[0] if has_spaces else None

    def like_forward(layout: Any) -> Any:
        is_cut = isinstance(layout, Split) and isinstance(cut, Split)
        return cut.at(layout.axis) if is_cut else layout  # type: ignore[union-attr]

    def operands(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
        given = _rnn_operands(builder, tower)
        if not has_spaces:
            names = ["input", "input_h", "input_c", "params", "sequence_lengths"][: first - 6]
            arguments = {name: given[index] for index, name in enumerate(names)}
            attrs = {name: node.attr(name) for name in _RNN_ATTRS if name in node.definition.attr}
            run = getattr(tf.raw_ops, node.type.replace("Backprop", ""))
            given.update(enumerate(run(**arguments, **attrs)[3:], first))
        return given

    return strategy._replace(
        takes=[*map(like_forward, strategy.takes[:first]), *[None] * len(node.inputs[first:])],
        gives=list(map(like_forward, strategy.gives)),
        build=padding(operands),
    )


def _rnn_operands(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
    given = padded_inputs(builder, tower)
    if builder.node.type.endswith("V3"):
        given[4] += is_empty(builder.operand(4, tower))
    return given


@RULES.rule("CTCLoss CTCLossV2")
def _ctc_loss(node: Node, rows: Rows) -> Strategy:
    """The labels are sparse, so each tower is given all, and picks those of its rows."""
    strategy = signatures.plan(node, parse("tbc,-,-,b->b,tbc", mixed="tc"), rows)
    layout = strategy.gives[0]
    if not isinstance(layout, Split) or not layout.is_contiguous:
        why = strategy.why or "its rows are interleaved"
        return signatures.whole(node, why, dims=strategy.dims)

    def operands(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
        given, lengths = padded_inputs(builder, tower), builder.operand(3, tower)
        indices = given[1] - tf.cast(builder.start(layout, tower), tf.int64) * [1, 0]
        is_own = (indices[:, 0] >= 0) & (indices[:, 0] < tf.size(lengths, out_type=tf.int64))
        own, extra = tf.where_v2(is_own)[:, 0], is_empty(lengths)
        # A row of padding gets one step and one label. The blank is first in V2, and last in V1.
        label = int(node.type == "CTCLossV2")
        given[1] = tf.pad(tf.gather(indices, own), [[0, extra], [0, 0]])
        given[2] = tf.pad(tf.gather(given[2], own), [[0, extra]], constant_values=label)
        given[3] += extra
        return given

    return strategy._replace(build=padding(operands))
