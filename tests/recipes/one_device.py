"""The oracle: the names that the recipes use, in plain one-device TensorFlow.

A recipe run with this module as `mg` is an ordinary `feed_dict` program that takes the rows in
order. It shares no training code with multigpu_tf.
"""

import tensorflow as tf

from multigpu_tf import to_sequences  # noqa: F401  (prepares data only)

v1 = tf.compat.v1


def session_config(devices):
    return None


def is_training():
    return True


def Mean(values, weights):
    return tf.reduce_sum(values * weights) / tf.reduce_sum(weights)


def sync_batch_norm(x, name, training=True):
    with v1.variable_scope(name):
        beta, moving_mean, gamma, moving_variance = (
            v1.get_variable(key, initializer=tf.fill([int(x.shape[1])], start), trainable=trained)
            for key, start, trained in [
                ("beta", 0.0, True),
                ("moving_mean", 0.0, False),
                ("gamma", 1.0, True),
                ("moving_variance", 1.0, False),
            ]
        )
    if not training:
        return tf.nn.batch_normalization(x, moving_mean, moving_variance, beta, gamma, 1e-3)
    mean, variance = tf.nn.moments(x, [0])
    for moving, value in [(moving_mean, mean), (moving_variance, variance)]:
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, moving.assign_add(0.01 * (value - moving)))
    return tf.nn.batch_normalization(x, mean, variance, beta, gamma, 1e-3)


class Trainer:
    def __init__(
        self,
        tower,
        optimizer,
        example,
        batch_size,
        devices,
        dtypes=None,
        var_list=None,
        global_step=None,
        after_update=None,
        loss_scale=None,  # Changes nothing but rounding.
        whole_batch=True,  # Nor does this, on one device.
    ):
        self._batch_size = batch_size
        self._inputs = {
            name: v1.placeholder((dtypes or {}).get(name, column.dtype), (None, *column.shape[1:]))
            for name, column in example.items()
        }
        outputs = tower(self._inputs)
        loss = outputs["loss"] if isinstance(outputs, dict) else outputs
        update = optimizer.minimize(loss, var_list=v1.trainable_variables(var_list))
        # One run each, so that their order is beyond doubt.
        self._runs = [v1.get_collection(v1.GraphKeys.UPDATE_OPS), update]
        if global_step is not None:
            self._runs.append(global_step.assign_add(1))
        if after_update is not None:
            self._runs.append(after_update())

    def fit(self, sess, data, epochs):
        for _ in range(epochs):
            for start in range(0, len(data["y"]), self._batch_size):
                rows = slice(start, start + self._batch_size)
                feed = {tensor: data[name][rows] for name, tensor in self._inputs.items()}
                for fetches in self._runs:
                    sess.run(fetches, feed)
