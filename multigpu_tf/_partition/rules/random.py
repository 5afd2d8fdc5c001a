"""Random numbers. Seeded ones depend on the seed, the step and their place, never on the towers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

from multigpu_tf._graph import noise, walk
from multigpu_tf._graph.compat import Tensor, tf
from multigpu_tf._partition import signature as signatures
from multigpu_tf._partition import sizes
from multigpu_tf._partition.layouts import COPIES, Split
from multigpu_tf._partition.nodes import Node, Plan
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, length_of, parse
from multigpu_tf._partition.signature import Signature, axes

if TYPE_CHECKING:
    from multigpu_tf._partition.building.site import Site

RULES = Table()

# These fill their output in order from a Philox counter, so a tower can draw its part alone.
_COUNTED = {
    kind: stateless
    for kind, stateless in [
        ("RandomUniform", "StatelessRandomUniformV2"),
        ("RandomStandardNormal", "StatelessRandomNormalV2"),
    ]
    if hasattr(tf.raw_ops, stateless)
}
_PHILOX, _AUTOMATIC = 1, 3
_SHAPED = "RandomUniform RandomStandardNormal TruncatedNormal RandomUniformInt"
# By type, the number of inputs that the op has of its own.
KEYED = {
    **dict.fromkeys(_SHAPED.split(), 1),
    **{"RandomUniformInt": 3, "Multinomial": 2, "RandomShuffle": 1},
    **(dict.fromkeys(["RandomGamma", "RandomPoissonV2"], 2) if _COUNTED else {}),
}


def is_keyed(node: Node) -> bool:
    return node.type in KEYED and walk.is_seeded(node.definition)


def _generated(node: Node) -> Signature | None:
    rank = length_of(node.inputs[0])
    if rank is None:
        return None
    return Signature([], [axes(rank)], shapes={0: axes(rank)}, generates=True)


@RULES.rule(" ".join(KEYED))
def _random(node: Node, rows: Rows) -> Signature | Plan | None:
    signature = _generated(node) if node.type in _SHAPED.split() else None
    if not is_keyed(node):
        return parse("bc->b.", mixed="c") if node.type == "Multinomial" else signature
    plan = signatures.plan(node, signature, rows) if signature else signatures.whole(node)
    if node.type == "Multinomial" and node.inputs[0].dims:
        plan = plan._replace(dims=[[node.inputs[0].dims[0], None]])
    layout = plan.gives[0]
    if not isinstance(layout, Split):
        return plan._replace(build=lambda site: [_draw_all(site)], why="it is drawn in one piece")
    if node.type in _COUNTED and _comes_first(layout, plan):
        return plan._replace(build=functools.partial(_draw_parts, layout))
    takes = signatures.whole(node).takes
    return plan._replace(takes=takes, build=lambda site: [site.cut(_draw_all(site), layout)])


@RULES.rule("StatelessRandomUniformV2 StatelessRandomNormalV2")
def _stateless(node: Node, rows: Rows) -> Plan | None:
    signature, algorithm = _generated(node), node.inputs[3]
    if signature is None:
        return None
    plan = signatures.plan(node, signature, rows)
    layout = plan.gives[0]
    is_philox = algorithm.integers in ([_PHILOX], [_AUTOMATIC]) or "Alg" in algorithm.node.type
    if not (isinstance(layout, Split) and is_philox and _comes_first(layout, plan)):
        return signatures.whole(node, dims=plan.dims)

    def build(site: Site) -> list[Any]:
        def part(tower: int) -> Tensor:
            counter = tf.bitcast(site.operand(2, tower), tf.int64)
            return _part(site, node.type, layout, tower, site.operand(1, tower), counter)

        return [site.each(part)]

    return plan._replace(takes=[COPIES] * 4, build=build)


def _comes_first(layout: Split, plan: Plan) -> bool:
    """Whether each tower's elements follow one another in the whole tensor."""
    return sizes.product([*(plan.dims[0] or [None])[: layout.axis], layout.outer]) == 1


def _key(site: Site, operand: Any) -> Tensor:
    """An int64 for this op and, in a loop, for this iteration."""
    node = site.node
    key = tf.constant(noise.mixed_seeds(node.attr("seed"), node.attr("seed2")) >> 2, tf.int64)
    for depth, index in enumerate(range(KEYED[node.type], len(node.inputs))):
        key += operand(index) * (1 << 20 * (depth % 3))
    return key


def _draw_all(site: Site) -> Tensor:
    node, dtype = site.node, site.node.outputs[0].dtype
    with site.once():
        key, given = _key(site, site.whole), list(map(site.whole, range(KEYED[node.type])))
        if node.type in _COUNTED:
            counter = tf.stack([tf.zeros_like(key), site.tick])
            return _counted(_COUNTED[node.type], given[0], dtype, _unsigned([key]), counter)
        seed = tf.stack([key, site.tick])
        if node.type == "RandomShuffle":
            return _shuffled(given[0], seed)
        if node.type in ("RandomGamma", "RandomPoissonV2"):
            shape = tf.concat([given[0], tf.shape(given[1], out_type=given[0].dtype)], 0)
            if node.type == "RandomGamma":
                return tf.raw_ops.StatelessRandomGammaV2(shape=shape, seed=seed, alpha=given[1])
            return tf.raw_ops.StatelessRandomPoisson(
                shape=shape, seed=seed, lam=given[1], dtype=dtype
            )
        return noise.stateless(node.type, given, dtype, seed)


def _shuffled(values: Tensor, seed: Tensor) -> Tensor:
    if values.shape.ndims == 0:
        return tf.identity(values)
    keys = tf.random.stateless_uniform(tf.shape(values)[:1], seed, dtype=tf.float64)
    return tf.gather(values, tf.argsort(keys))


def _draw_parts(layout: Split, site: Site) -> list[Any]:
    def part(tower: int) -> Tensor:
        key = _key(site, lambda index: site.operand(index, tower))
        counter = tf.stack([tf.zeros_like(key), site.tick])
        return _part(site, _COUNTED[site.node.type], layout, tower, _unsigned([key]), counter)

    return [site.each(part)]


def _part(site: Site, kind: str, layout: Split, tower: int, key: Tensor, counter: Tensor) -> Tensor:
    """One tower's rows of what a draw for the whole batch would give."""
    output = site.node.outputs[0]
    shape, per_count = site.shape(0, layout, tower), 2 if output.dtype == tf.float64 else 4
    behind = sizes.static((output.dims or ())[layout.axis + 1 :])
    known = sizes.product(behind)
    width = tf.reduce_prod(tf.cast(shape[layout.axis + 1 :], tf.int64)) if known is None else known
    first = tf.cast(site.start(layout, tower), tf.int64) * width
    counter = counter[:2] + tf.constant([1, 0], tf.int64) * (first // per_count)
    if sizes.over(sizes.product([layout.inner, known]), per_count) is not None:
        return _counted(kind, shape, output.dtype, key, counter)
    skipped = first % per_count
    count = tf.reduce_prod(tf.cast(shape, tf.int64)) + skipped
    return tf.reshape(_counted(kind, [count], output.dtype, key, counter)[skipped:], shape)


def _counted(kind: str, shape: Any, dtype: Any, key: Tensor, counter: Tensor) -> Tensor:
    draw = getattr(tf.raw_ops, kind)
    return draw(shape=shape, key=key, counter=_unsigned(counter), alg=_PHILOX, dtype=dtype)


def _unsigned(numbers: Any) -> Tensor:
    return tf.bitcast(tf.convert_to_tensor(numbers), tf.uint64)
