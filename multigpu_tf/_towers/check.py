"""``check_towers``."""

from __future__ import annotations

import warnings
from typing import Any, Iterable, Mapping, Sequence

import numpy as np

from multigpu_tf._devices.config import session_config
from multigpu_tf._devices.names import Devices, resolve
from multigpu_tf._feeds.schema import Schema
from multigpu_tf._graph import walk
from multigpu_tf._graph.compat import Operation, Variable, tf
from multigpu_tf._jagged import arrays_of
from multigpu_tf._merging.peers import Peers
from multigpu_tf._merging.rules import MAX, MEAN, MIN, ROWS
from multigpu_tf._towers.inputs import split
from multigpu_tf._towers.model import Replicas
from multigpu_tf._towers.replicate import TowerFunction
from multigpu_tf._towers.whole_batch import WholeBatch, choose_model
from multigpu_tf._variables import slices
from multigpu_tf._variables.placement import Variables

_TOLERANCE = {2: 2e-2, 4: 1e-4, 8: 1e-8}  # by the byte size of the least precise float

_RANDOM = (
    "random numbers, such as dropout masks, are drawn per tower. That is harmless in training; "
    "to check the rest, switch them off or pass the noise as a column"
)
_BATCH_NORM = (
    "batch normalization, or another statistic of the batch, sees only one tower's rows. "
    "Pass whole_batch=True, or use sync_batch_norm or batch_mean"
)
_SUMMED = (
    "{} is a sum over rows, but scalars are merged as means. Use tf.reduce_mean, or wrap it in Sum"
)
_EXTREME = "{} is an extreme over rows, but scalars are merged as means. Wrap it in Min or Max"
_COMPARES = (
    "the model compares rows with each other (a contrastive or pairwise loss, say), and a tower "
    "sees only its own"
)
_NOT_A_MEAN = (
    "a scalar is not a plain mean over rows. If it compares rows with each other, a tower sees "
    "only its own; if it is a masked or weighted mean, return Mean(value, weight)"
)
_STATE = "UPDATE_OPS follow the rows of tower 0 alone. Pass whole_batch=True, or use batch_mean"
_WHOLE = "rounding, in a model that magnifies it, or an op whose result is not repeatable"
_NOT_ROWS = "{} does not have one entry per row, so concatenating is wrong. Wrap it in First or Sum"


def check_towers(
    tower_fn: TowerFunction,
    batch: Any,
    devices: Devices,
    *,
    dtypes: Mapping[str, Any] | None = None,
    tolerance: float | None = None,
    whole_batch: bool | None = None,
) -> None:
    """Checks that the towers give one device's outputs, gradients and updates on ``batch``.

    It builds a graph of its own, so ``tower_fn`` must not use tensors or layers of another. Every
    floating-point scalar output is treated as a loss. The trainable variables are nudged off their
    initial values, as zeros can hide a difference.

    >>> mg.check_towers(lambda shard: tf.reduce_sum(shard["x"]), data, devices=2)
    Traceback (most recent call last):
    AssertionError: 2 towers differ from one device in:...wrap it in Sum.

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
        model = choose_model(tower_fn, Variables(names), Peers(), whole_batch or False)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            one = model.build(split(inputs, schema.nesting, names[:1]), True)
        many = model.build(split(inputs, schema.nesting, names), True)
        # Only the towers' noise can be repeated, so a model with noise is compared to one tower.
        if isinstance(model, WholeBatch) and not _draws(model.original.ops):
            one = model.original
        own = {} if whole_batch else {name: merged.own for name, merged in many.local.items()}
        state = _updated([one, many])
        fetches = [_comparable(one), _comparable(many), own]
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
            expected, got, own = sess.run(fetches, feed_dict)
            for replicas, found in [(one, expected), (many, got)] if state else ():
                for name, variable in state.items():
                    sess.run(variable.initializer, {variable.initializer.inputs[1]: before[name]})
                sess.run(replicas.update_op, feed_dict)
                found.update({("", name): value for name, value in sess.run(state).items()})

    if tolerance is None:
        sizes = [
            tensor.dtype.size
            for op in _ops_behind(one, list(one.local))
            for tensor in op.outputs
            if tensor.dtype.is_floating and op.type != "Const"
        ]
        tolerance = _TOLERANCE[min(sizes, default=4)]
    differing = _differences(expected, got, tolerance)
    if differing:
        rows = len(next(iter(columns.values())))
        cause = (
            _WHOLE if whole_batch else _likely_cause(one, differing, expected, own, rows, tolerance)
        )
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


def _draws(ops: Iterable[Operation]) -> bool:
    types = walk.op_types(ops)
    return any("Random" in kind or kind in ("Multinomial", "TruncatedNormal") for kind in types)


def _ops_behind(one: Replicas, names: list[str]) -> set[Operation]:
    return walk.ancestors([one.local[n].own[0] for n in names], set(one.ops).__contains__)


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
            scales[name] = max(scales.get(name, 0.0), _largest(value))
    found = {}
    for key, value in expected.items():
        a, b = np.asarray(value), np.asarray(got.get(key, np.zeros_like(value)))
        if a.shape != b.shape:
            found[key] = f"shape {b.shape}, not {a.shape}"
        elif a.dtype.kind not in "fc":
            if not np.array_equal(a, b):
                found[key] = f"{np.sum(a != b)} of {a.size} values differ"
        else:
            scale = max(_largest(a), 0.1 * scales[key[0]] if key[1] else 0.0, 1e-2)
            if not np.allclose(a, b, rtol=0, atol=tolerance * scale, equal_nan=True):
                found[key] = (
                    f"{b}, not {a}" if a.ndim == 0 else f"by up to {np.max(abs(a - b)):.3g}"
                )
    return found


def _largest(array: Any) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))


def _likely_cause(
    one: Replicas,
    differing: Mapping[tuple[str, str], str],
    expected: Mapping[tuple[str, str], Any],
    own: Mapping[str, list[Any]],
    rows: int,
    tolerance: float,
) -> str:
    names = list(dict.fromkeys(name for name, _ in differing if name))
    if not names:
        return _STATE
    ops = _ops_behind(one, names)
    types = walk.op_types(ops)
    if _draws(ops):
        return _RANDOM
    for name in names:
        whole, parts = expected[name, ""], own[name][:rows]
        if one.local[name].rule is ROWS and len(whole) != rows:
            return _NOT_ROWS.format(repr(name))
        if one.local[name].rule is MEAN and (name, "") in differing:
            if np.isclose(sum(parts), whole, rtol=10 * tolerance, atol=0):
                return _SUMMED.format(repr(name))
            if np.isclose([min(parts), max(parts)], whole, rtol=tolerance, atol=0).any():
                return _EXTREME.format(repr(name))
    if any(kind.startswith("FusedBatchNorm") for kind in types) or _reuses_statistic(ops):
        return _BATCH_NORM
    if any(
        t.shape.ndims and t.shape.as_list()[:2] == [None, None] for op in ops for t in op.outputs
    ):
        return _COMPARES
    return _NOT_A_MEAN


def _reuses_statistic(ops: set[Operation]) -> bool:
    """Whether a mean over one tower's rows flows back into per-row values."""

    def per_row(tensor: Any) -> bool:
        return bool(tensor.shape.ndims) and tensor.shape.as_list()[0] is None

    means = {
        op
        for op in ops
        if op.type == "Mean" and per_row(op.inputs[0]) and not per_row(op.outputs[0])
    }
    per_row_ops = [op for op in ops if any(map(per_row, op.outputs))]
    return not means.isdisjoint(walk.ancestors(per_row_ops, ops.__contains__))
