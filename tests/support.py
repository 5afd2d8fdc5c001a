"""What the core tests share: devices, small models, and plain one-device training."""

import numpy as np
import tensorflow

import multigpu_tf as mg

v1 = tensorflow.compat.v1
IS_V1 = tensorflow.__version__.startswith("1.")
KERAS_3 = tuple(map(int, tensorflow.__version__.split(".")[:2])) >= (2, 16)
GPUS = len(v1.config.experimental.list_physical_devices("GPU"))


def devices(count):
    """Real GPUs, in turn, where there are any; else logical CPU devices."""
    return [f"/gpu:{i % GPUS}" if GPUS else f"/cpu:{i}" for i in range(count)]


def session(count, **config_fields):
    """A session on the default graph, with the variables initialized."""
    config = mg.session_config(devices(count))
    for name, value in config_fields.items():
        setattr(config, name, value)
    sess = v1.Session(config=config)
    sess.run(v1.global_variables_initializer())
    return sess


def scalar(name="w", value=1.0, **options):
    initial = v1.constant_initializer(value)
    return v1.get_variable(name, [], v1.float64, initial, use_resource=True, **options)


def weight(name, shape, dtype=np.float64):
    """A variable whose initial value depends on its name alone."""
    values = np.random.RandomState(sum(name.encode())).normal(0, 0.5, shape).astype(dtype)
    return v1.get_variable(name, shape, dtype, v1.constant_initializer(values), use_resource=True)


def linear(shard):
    """``mean(w * x)``, whose gradient is ``mean(x)``."""
    return v1.reduce_mean(scalar() * shard["x"])


def column(values):
    return {"x": np.asarray(values, np.float64)}


def sgd(rate=1.0):
    return v1.train.GradientDescentOptimizer(rate)


def table(rows, seed=0):
    rng = np.random.RandomState(seed)
    return {
        "x": rng.normal(size=(rows, 3)),
        "y": rng.normal(size=rows),
        "id": rng.randint(0, 9, (rows, 2)),
        "mask": (rng.uniform(size=(rows, 3)) < 0.6).astype(np.float64),
    }


def mlp(shard):
    hidden = v1.tanh(v1.matmul(shard["x"], weight("w1", [3, 4])) + weight("b1", [4]))
    prediction = v1.matmul(hidden, weight("w2", [4, 1]))[:, 0]
    return {"loss": v1.reduce_mean(v1.square(prediction - shard["y"])), "prediction": prediction}


def batches(data, batch_size, epochs=1, seed=None):
    """The documented order: unshuffled, or ``RandomState([epoch, seed])``'s permutation."""
    rows = len(next(iter(data.values())))
    for epoch in range(epochs):
        order = np.arange(rows)
        if seed is not None:
            order = np.random.RandomState([epoch, seed]).permutation(rows)
        for start in range(0, rows, batch_size):
            yield {name: values[order[start : start + batch_size]] for name, values in data.items()}


def placeholders(*steps):
    """For batches like these; a size in which they differ is left open."""

    def shape(name):
        sizes = zip(*(step[name].shape[1:] for step in steps))
        return [None, *(each[0] if len(set(each)) == 1 else None for each in sizes)]

    return {name: v1.placeholder(array.dtype, shape(name)) for name, array in steps[0].items()}


def train_plainly(loss_fn, optimizer, steps, minimize=None):
    """The weights after one-device training, with nothing of the library's."""
    steps = list(steps)
    with v1.Graph().as_default():
        inputs = placeholders(*steps)
        loss = loss_fn(inputs)
        loss = loss["loss"] if isinstance(loss, dict) else loss
        step = minimize(loss) if minimize else optimizer.minimize(loss)
        step = [step, v1.get_collection(v1.GraphKeys.UPDATE_OPS)]
        with v1.Session() as sess:
            sess.run(v1.global_variables_initializer())
            for batch in steps:
                sess.run(step, {inputs[name]: values for name, values in batch.items()})
            return sess.run({variable.op.name: variable for variable in v1.global_variables()})


def assert_same_weights(got, expected, tolerance=1e-9):
    assert sorted(got) == sorted(expected)
    for name in expected:
        np.testing.assert_allclose(got[name], expected[name], rtol=0, atol=tolerance, err_msg=name)
