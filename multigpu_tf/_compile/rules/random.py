"""Random numbers. Seeded ones depend on the seed, the step and their place, never on the towers."""

from __future__ import annotations

import functools
import hashlib
from typing import TYPE_CHECKING, Any, Callable, Sequence

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.layouts import COPIES, Split
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes
from multigpu_tf._compile.rules.table import Table, length_of, parse
from multigpu_tf._tf import walk
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

# These fill their output in order from a Philox counter, so a tower can draw its part alone.
_COUNTED = {
    kind: stateless
    for kind, stateless in [
        ("RandomUniform", "StatelessRandomUniformV2"),
        ("RandomUniformInt", "StatelessRandomUniformIntV2"),
        ("RandomStandardNormal", "StatelessRandomNormalV2"),
        ("TruncatedNormal", "StatelessTruncatedNormalV2"),
    ]
    if hasattr(tf.raw_ops, stateless)
}
_PHILOX, _AUTOMATIC = 1, 3
_BYTES_PER_COUNT = 16
# TensorFlow sets aside this many counts for each truncated normal, as it may have to draw again.
_COUNTS_PER_TRUNCATED = 64
# By type, the number of inputs that the op has of its own. The first of these is a shape.
_SHAPED = {
    "RandomUniform": 1,
    "RandomStandardNormal": 1,
    "TruncatedNormal": 1,
    "RandomUniformInt": 3,
}
KEYED = {
    **_SHAPED,
    **{"Multinomial": 2, "RandomShuffle": 1},
    **(dict.fromkeys(["RandomGamma", "RandomPoissonV2"], 2) if _COUNTED else {}),
}

Operand = Callable[[int], Tensor]  # gives a node's input by its index


def is_keyed(node: Node) -> bool:
    return node.type in KEYED and walk.is_seeded(node.definition) and not node.is_drawn_once


def _generated(node: Node) -> Signature | None:
    rank = length_of(node.inputs[0])
    if rank is None:
        return None
    return Signature([], [axes(rank)], shapes={0: axes(rank)}, generates=True)


@RULES.rule(" ".join(KEYED))
def _random(node: Node, rows: Rows) -> Signature | Strategy | None:
    signature = _generated(node) if node.type in _SHAPED else None
    if not (is_keyed(node) or node.is_drawn_once):
        return parse("bc->b.", mixed="c") if node.type == "Multinomial" else signature
    strategy = signatures.plan(node, signature, rows) if signature else signatures.whole(node)
    if node.type == "Multinomial" and node.inputs[0].dims:
        strategy = strategy._replace(dims=[[node.inputs[0].dims[0], None]])
    layout = strategy.gives[0]
    if not isinstance(layout, Split):
        return strategy._replace(
            build=lambda builder: [_draw_once(builder)], why="it is drawn in one piece"
        )
    if node.type in _COUNTED and _comes_first(layout, strategy) and is_keyed(node):
        return strategy._replace(build=functools.partial(_draw_parts, layout))
    takes = signatures.whole(node).takes
    return strategy._replace(
        takes=takes, build=lambda builder: [builder.cut(_draw_once(builder), layout)]
    )


@RULES.rule(" ".join([*_COUNTED.values(), "StatelessRandomUniformFullIntV2"]))
def _stateless(node: Node, rows: Rows) -> Strategy | None:
    signature, algorithm = _generated(node), node.inputs[3]
    if signature is None:
        return None
    strategy = signatures.plan(node, signature, rows)
    layout = strategy.gives[0]
    is_philox = algorithm.integers in ([_PHILOX], [_AUTOMATIC]) or "Alg" in algorithm.node.type
    # XLA lays its numbers out in another order.
    is_in_order = is_philox and not node.must_compile
    if not (isinstance(layout, Split) and is_in_order and _comes_first(layout, strategy)):
        return signatures.whole(node, "it is drawn in one piece", dims=strategy.dims)

    def build(builder: OpBuilder) -> list[Any]:
        def part(tower: int) -> Tensor:
            key, counter, _, *bounds = (builder.operand(i, tower) for i in range(1, count))
            counter = tf.bitcast(counter, tf.int64)[:2]
            return _part(builder, node.type, layout, tower, key, counter, bounds)

        return [builder.each(part)]

    count = len(node.inputs)
    return strategy._replace(takes=[COPIES] * count, build=build)


def _comes_first(layout: Split, strategy: Strategy) -> bool:
    """Whether each tower's elements follow one another in the whole tensor."""
    return layout.is_contiguous and sizes.product((strategy.dims[0] or [None])[: layout.axis]) == 1


def _key(node: Node, operand: Operand) -> Tensor:
    """A vector of one int64 for this op and, in a loop, for this iteration."""
    digest = hashlib.sha256(b"%d %d" % (node.attr("seed"), node.attr("seed2"))).digest()
    key = tf.constant([int.from_bytes(digest[:8], "little", signed=True) >> 2], tf.int64)
    for depth, index in enumerate(range(KEYED[node.type], len(node.inputs))):
        key += operand(index) * (1 << 20 * (depth % 3))
    return key


def _first_count(builder: OpBuilder) -> Tensor:
    """This step's Philox counter. Its low half is left to count the elements."""
    return builder.tick * tf.constant([0, 1], tf.int64)


def draw(builder: OpBuilder, operand: Operand) -> Tensor:
    """All of a keyed node's noise, on the current device."""
    node, dtype = builder.node, builder.node.outputs[0].dtype
    key, given = _key(node, operand), list(map(operand, range(KEYED[node.type])))
    if node.type in _COUNTED:
        shape, *bounds = given
        return _counted(_COUNTED[node.type], shape, dtype, key, _first_count(builder), bounds)
    seed = tf.concat([key, [builder.tick]], 0)
    if node.type == "RandomShuffle":
        return _shuffled(given[0], seed)
    if node.type in ("RandomGamma", "RandomPoissonV2"):
        shape = tf.concat([given[0], tf.shape(given[1], out_type=given[0].dtype)], 0)
        if node.type == "RandomGamma":
            return tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=seed, alpha=given[1])
        return tf.raw_ops.StatelessRandomPoisson(shape=shape, seed=seed, lam=given[1], dtype=dtype)
    if node.type == "Multinomial":
        return tf.random.stateless_categorical(*given, seed, dtype)
    stateless = getattr(tf.raw_ops, "Stateless" + node.type.replace("Standard", ""))
    rest = dict(zip(["minval", "maxval"], given[1:])) or {"dtype": dtype}
    return stateless(shape=given[0], seed=seed, **rest)


def _draw_once(builder: OpBuilder) -> Tensor:
    if builder.node.is_drawn_once:
        return builder.twin()[0]
    with builder.once():
        return draw(builder, builder.whole)


def _shuffled(values: Tensor, seed: Tensor) -> Tensor:
    if values.shape.ndims == 0:
        return tf.identity(values)
    keys = tf.random.stateless_uniform(tf.shape(values)[:1], seed, dtype=tf.float64)
    return tf.gather(values, tf.argsort(keys))


def _draw_parts(layout: Split, builder: OpBuilder) -> list[Any]:
    node = builder.node

    def part(tower: int) -> Tensor:
        operand = functools.partial(builder.operand, tower=tower)
        key, bounds = _key(node, operand), list(map(operand, range(1, KEYED[node.type])))
        counter = _first_count(builder)
        return _part(builder, _COUNTED[node.type], layout, tower, key, counter, bounds)

    return [builder.each(part)]


def _part(
    builder: OpBuilder,
    kind: str,
    layout: Split,
    tower: int,
    key: Tensor,
    counter: Tensor,
    bounds: Sequence[Tensor],
) -> Tensor:
    """One tower's rows of what a draw for the whole batch would give."""
    output = builder.node.outputs[0]
    group = _BYTES_PER_COUNT // max(output.dtype.size, 4)  # elements that are drawn together
    stride = group * _COUNTS_PER_TRUNCATED if "Truncated" in kind else 1
    shape, start = builder.shape(0, layout, tower), builder.start(layout, tower)
    behind = sizes.product((output.dims or ())[layout.axis + 1 :])
    width = behind if isinstance(behind, int) else _elements(shape, layout.axis + 1, output)
    first = tf.cast(start, tf.int64) * tf.cast(width, tf.int64)
    counter += first // group * tf.constant([stride, 0], tf.int64)
    if sizes.over(sizes.product([layout.inner, behind]), group) is not None:
        return _counted(kind, shape, output.dtype, key, counter, bounds)
    skipped = start % group * (width % group) % group  # the part may start within a group
    count = _elements(shape, 0, output) + skipped
    return tf.reshape(_counted(kind, [count], output.dtype, key, counter, bounds)[skipped:], shape)


def _elements(shape: Tensor, axis: int, output: Value) -> Tensor:
    """From ``axis`` on. A GPU multiplies int32 scalars on the host, but reduces on the device."""
    lengths = tf.unstack(tf.cast(shape, tf.int32), output.rank)[axis:]
    return functools.reduce(tf.multiply, lengths)


def _counted(
    kind: str,
    shape: Tensor,
    dtype: tf.DType,
    key: Tensor,
    counter: Tensor,
    bounds: Sequence[Tensor],
) -> Tensor:
    key, counter = (tf.bitcast(each, tf.uint64) for each in (key, counter))
    rest = dict(zip(["minval", "maxval"], bounds)) or {"dtype": dtype}
    return getattr(tf.raw_ops, kind)(shape=shape, key=key, counter=counter, alg=_PHILOX, **rest)
