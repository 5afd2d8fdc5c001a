"""``check_towers``."""

from __future__ import annotations

import re
from typing import Any, Collection, Mapping, Sequence

import numpy as np

from multigpu_tf._data.host.jagged import arrays_of
from multigpu_tf._data.schema import Schema
from multigpu_tf._model.inputs import split
from multigpu_tf._model.model import Model
from multigpu_tf._model.replicas import Replicas
from multigpu_tf._model.tracing import TowerFunction
from multigpu_tf._reduce import slices
from multigpu_tf._reduce.merging import MAX, MIN
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._tf import compat, walk
from multigpu_tf._tf.compat import Operation, Variable, tf
from multigpu_tf._tf.config import session_config
from multigpu_tf._tf.devices import Devices, is_gpu, resolve

_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-8}  # by the byte size of the least precise float

# Recent GPUs round the factors of float32 products to TF32, which has 10 bits.
_TF32_TOLERANCE = 1e-2
_ROUNDING = "rounding, in a model that magnifies it, or an op whose result is not repeatable"
_OWN_ROWS = (
    "with whole_batch=False each tower sees only its own rows, and draws its own noise. That shows "
    "in batch normalization, dropout, a loss that compares rows with each other, and a scalar that "
    "is not a plain mean. Leave the option out, or use sync_batch_norm, batch_mean, "
    "Mean(value, weight), Sum, Min or Max"
)


def check_towers(
    tower_fn: TowerFunction,
    batch: Any,
    devices: Devices,
    *,
    dtypes: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    whole_batch: bool | None = True,
) -> None:
    """Checks that the towers give one device's outputs, gradients and updates on ``batch``.

    It builds a graph of its own, so ``tower_fn`` must not use tensors or layers of another. Every
    floating-point scalar output is treated as a loss. The trainable variables are nudged off their
    initial values, as zeros can hide a difference.

    >>> def summed(shard):
    ...     return tf.reduce_sum(shard["x"])
    >>> mg.check_towers(summed, data, devices=2)
    >>> mg.check_towers(summed, data, devices=2, whole_batch=False)
    Traceback (most recent call last):
    AssertionError: 2 towers differ from one device in:...

    Args:
        tower_fn: as for ``Towers``.
        batch: a dict of arrays. A row count that the towers do not divide shows the most.
        devices: a count or a list of names.
        dtypes: by column, a dtype to use in place of the batch's.
        tolerance: the difference allowed, relative to a tensor's largest value. By default it
            follows the model's precision.
        whole_batch: as for ``Towers``.

    Raises:
        AssertionError: naming what differs, and the likely cause.
    """
    schema = Schema(batch, dtypes)
    columns = schema.cast(schema.check(batch))
    names = resolve(devices)
    with tf.Graph().as_default():
        tf.set_random_seed(0)
        parts = {name: column.placeholders() for name, column in schema.columns.items()}
        inputs = {name: column.assemble(parts[name]) for name, column in schema.columns.items()}
        model = Model(tower_fn, Variables(names), Peers(), whole_batch)
        one = model.build(split(inputs, schema.nesting, names[:1]), True)
        many = model.build(split(inputs, schema.nesting, names), True)
        state = _updated([one, many])
        fetches = [_comparable(one), _comparable(many)]
        nudges = [
            tf.assign_add(v, tf.random_normal(v.shape, stddev=0.01, dtype=v.dtype.base_dtype))
            for v in tf.trainable_variables()
            if v.dtype.is_floating
        ]
        with tf.Session(config=session_config(names)) as sess:
            sess.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            sess.run([tf.tables_initializer(), nudges])
            feed_dict = {
                t: a for name in parts for t, a in zip(parts[name], arrays_of(columns[name]))
            }
            before = sess.run(state)
            expected, got = sess.run(fetches, feed_dict)
            for replicas, found in [(one, expected), (many, got)] if state else ():
                for name, variable in state.items():
                    sess.run(variable.initializer, {variable.initializer.inputs[1]: before[name]})
                sess.run(replicas.update_op, feed_dict)
                found.update({("", name): value for name, value in sess.run(state).items()})

    differing = _differences(
        expected, got, _tolerance(one, names) if tolerance is None else tolerance
    )
    if differing:
        cause = _ROUNDING if model.is_whole else _OWN_ROWS
        listed = "\n".join(f"  {_label(key)}: {how}" for key, how in list(differing.items())[:20])
        raise AssertionError(
            f"{len(names)} towers differ from one device in:\n{listed}\nLikely cause: {cause}."
        )


def _comparable(towers: Replicas) -> dict[tuple[str, str], Any]:
    """By (output, variable or ""), each output and each gradient of a scalar."""
    found = {(name, ""): output.value for name, output in towers.local.items()}
    for name, output in towers.local.items():
        is_loss = output.value.shape.ndims == 0 and output.value.dtype.is_floating
        if not is_loss or output.rule in (MIN, MAX) or not tf.trainable_variables():
            continue
        try:
            (partial,) = towers.gradient([name], tf.trainable_variables(), None, "auto")
        except LookupError:  # a metric made of ops without a gradient
            continue
        for gradient, variable in zip(partial.gradients, partial.variables):
            if gradient is not None:
                found[name, variable.op.name] = slices.to_dense(gradient, variable)
    return found


def _updated(models: Sequence[Replicas]) -> dict[str, Variable]:
    written = walk.written_by_any(walk.ancestors([each.update_op for each in models]))
    return {v.op.name: v for v in tf.global_variables() + tf.local_variables() if v.op in written}


def _tolerance(one: Replicas, devices: Sequence[str]) -> float:
    needed = walk.ancestors([each.value for each in one.local.values()])
    return tolerance_for(needed.intersection(one.ops), devices)


def tolerance_for(ops: Collection[Operation], devices: Sequence[str]) -> float:
    """What rounding can explain in these ops' results, relative to their scale."""
    dtypes = [t.dtype for op in ops for t in op.outputs if op.type != "Const"]
    size = min((dtype.size for dtype in dtypes if dtype.is_floating), default=4)
    if size == 4 and any(map(is_gpu, devices)) and compat.uses_tf32():
        nodes = (node for op in ops for node in (op.node_def, *walk.inner_nodes(op)))
        if any(map(_is_float32_product, nodes)):
            return _TF32_TOLERANCE
    return _TOLERANCE[size]


def _is_float32_product(node: tf.NodeDef) -> bool:
    types = {attr.type for attr in node.attr.values()}
    is_product = re.search("MatMul|Conv|Einsum|RNN", node.op) is not None
    return is_product and tf.float32.as_datatype_enum in types


def _label(key: tuple[str, str]) -> str:
    if not key[0]:
        return f"the update of {key[1]!r}"
    return f"the gradient of {key[0]!r} for {key[1]!r}" if key[1] else f"output {key[0]!r}"


def _differences(
    expected: Mapping[Any, Any], got: Mapping[Any, Any], tolerance: float
) -> dict[tuple[str, str], str]:
    # A gradient that should be 0 is rounding noise, on the scale of the loss's other gradients.
    scales: dict[str, float] = {}
    for (name, variable), value in expected.items():
        if variable:
            scales[name] = max(scales.get(name, 0.0), largest(value))
    found = {}
    for key, value in expected.items():
        a, b = np.asarray(value), np.asarray(got.get(key, np.zeros_like(value)))
        if a.shape != b.shape:
            found[key] = f"shape {b.shape}, not {a.shape}"
        elif a.dtype.kind not in "fc":
            if not np.array_equal(a, b):
                found[key] = f"{np.sum(a != b)} of {a.size} values differ"
        else:
            scale = max(largest(a), 0.1 * scales[key[0]] if key[1] else 0.0, 1e-2)
            if not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
                found[key] = (
                    f"{b}, not {a}" if a.ndim == 0 else f"by up to {np.max(abs(a - b)):.3g}"
                )
    return found


def largest(array: Any) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))
