"""``keras_call``."""

from __future__ import annotations

import weakref
from typing import Any

from multigpu_tf._keras.keras_2 import Keras2Calls
from multigpu_tf._keras.keras_3 import Keras3Calls
from multigpu_tf._model import context
from multigpu_tf._model.context import Tower
from multigpu_tf._tf import compat, keras_objects
from multigpu_tf._tf.compat import Operation, tf

# By tower: its anchor, which is new if the tower function is repeated, and its calls so far.
_calls: weakref.WeakKeyDictionary[Tower, tuple[Operation, Keras2Calls, Keras3Calls]] = (
    weakref.WeakKeyDictionary()
)


def keras_call(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Inside a tower function, calls a Keras 2 or 3 layer or model as Keras's ``fit`` would.

    ``training`` follows ``is_training()``, unless you pass it. The model's state updates join
    ``UPDATE_OPS``, and its losses the regularization collection, which you add to the loss. Each
    step gets a new dropout mask.

    >>> dense = tf.keras.layers.Dense(1, kernel_initializer="ones", kernel_regularizer="l2")
    >>> def tower(shard):
    ...     error = tf.reduce_mean(mg.keras_call(dense, shard["x"][:, None]))
    ...     return error + v1.losses.get_regularization_loss()
    >>> towers = mg.Towers(tower, data, devices=2)
    >>> sess.run(v1.global_variables_initializer())
    >>> print(round(float(sess.run(towers.outputs["loss"])), 2))
    3.01

    Args:
        model: a layer or model that was created in this graph. It need not be built.
        *args: for the model.
        **kwargs: for the model.

    Returns:
        What the model returns.

    Raises:
        ValueError: the model belongs to another graph, or has updates or losses and is called
            inside ``tf.cond``, a loop or a ``tf.function``.
    """
    if not keras_objects.derives_from(type(model), "Layer"):
        raise TypeError(f"keras_call needs a Keras layer or model, got {model!r}")
    tower = context.current()
    if tower is None:
        raise RuntimeError("keras_call works only inside a tower function")
    weights = map(keras_objects.op_of, model.weights if model.built else ())
    if any(op is None or op.graph is not tower.graph for op in weights):
        raise ValueError(
            f"the Keras model {model.name!r} has variables that belong to another graph, or to "
            "eager execution. Create it inside this graph's `with` block"
        )
    if kwargs.get("training") is None:
        kwargs["training"] = context.is_training()
    if tower not in _calls or _calls[tower][0] is not tower.anchor:
        _calls[tower] = (
            tower.anchor,
            Keras2Calls(tower.withheld),
            Keras3Calls(tower.index, tower.rank, tower.training),
        )
    _, keras_2, keras_3 = _calls[tower]
    calls = keras_3 if keras_objects.is_keras_3(model) else keras_2
    outputs, updates, losses = calls.call(model, args, kwargs)
    here = tf.no_op()
    is_nested = here.graph is not tower.graph or (
        compat.control_context(here) is not compat.control_context(tower.anchor)
    )
    if is_nested and (updates or losses):
        raise ValueError(
            f"the Keras model {model.name!r} has updates or losses, which cannot leave tf.cond, "
            "tf.while_loop or tf.function. Use keras_call outside those"
        )
    keras_objects.note_call(tower.graph, model)
    for update in updates:
        tf.add_to_collection(tf.GraphKeys.UPDATE_OPS, update)
    for loss in losses:
        loss = loss if loss.shape.ndims == 0 else tf.reduce_sum(loss)
        # Under a mixed policy, activity losses come in half precision and the others do not.
        loss = tf.cast(loss, tf.float32) if loss.dtype.size < 4 else loss
        tower.penalties.append(loss)
        tf.add_to_collection(tf.GraphKeys.REGULARIZATION_LOSSES, loss)
    return outputs
