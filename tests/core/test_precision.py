"""``precision`` and ``jit="auto"``."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import needs_xla
from tests.support import (
    IS_V1,
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
DATA = {name: values.astype(np.float32) for name, values in table(23).items()}


def model(product=v1.matmul):
    def tower(shard):
        hidden = v1.tanh(product(shard["x"], weight("w1", [3, 8], np.float32)))
        prediction = product(hidden, weight("w2", [8, 1], np.float32))
        loss = v1.reduce_mean(v1.square(prediction[:, 0] - shard["y"]))
        return {"loss": loss, "prediction": prediction}

    return tower


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("whole_batch", [True, False])
def test_products_are_those_of_a_model_cast_by_hand(precision, whole_batch):
    def by_hand(a, b):
        return v1.cast(v1.matmul(v1.cast(a, precision), v1.cast(b, precision)), v1.float32)

    expected = train_plainly(model(by_hand), sgd(0.1), batches(DATA, 7))
    full = train_plainly(model(), sgd(0.1), batches(DATA, 7))
    trainer = mg.Trainer(
        model(),
        sgd(0.1),
        DATA,
        7,
        devices(1),
        precision=precision,
        loss_scale=1,
        whole_batch=whole_batch,
    )
    with session(1) as sess:
        trainer.fit(sess, DATA, shuffle=False)
        weights, prediction = mg.get_weights(sess), trainer.evaluate(sess, DATA)["prediction"]
    assert_same_weights(weights, expected, 1e-6)
    assert np.abs(weights["w1"] - full["w1"]).max() > 1e-5 and weights["w1"].dtype == np.float32
    rounded = prediction.astype(v1.as_dtype(precision).as_numpy_dtype).astype(np.float32)
    np.testing.assert_array_equal(prediction, rounded)


def test_float16_brings_a_dynamic_scale():
    data = {**DATA, "y": DATA["y"] * 100}
    trainer = mg.Trainer(model(), sgd(1e-4), data, 2, devices(2), precision="float16")
    with session(2) as sess:
        history = trainer.fit(sess, data, 3)
    assert history.skipped > 0 and history.steps > history.skipped


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 has no bfloat16 convolution")
def test_convolutions_are_lowered(graph):
    def tower(shard):
        image = v1.reshape(shard["x"], [-1, 3, 1, 1])
        hidden = v1.nn.conv2d(image, weight("k", [2, 1, 1, 2], np.float32), [1] * 4, "VALID")
        square = v1.function(lambda x: v1.matmul(x, x, transpose_b=True), autograph=False)
        return v1.reduce_mean(square(hidden[:, :, 0, :]))

    def train(**options):
        with v1.Graph().as_default():
            trainer = mg.Trainer(tower, sgd(0.1), DATA, 7, devices(2), **options)
            with session(2) as sess:
                trainer.fit(sess, DATA, shuffle=False)
                return mg.get_weights(sess)["k"]

    assert 1e-6 < np.abs(train() - train(precision="bfloat16")).max() < 0.02


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"jit": "always"}])
def test_an_unknown_choice_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mg.Trainer(model(), sgd(), DATA, 7, devices(1), **options)


@needs_xla
@pytest.mark.parametrize("feed_dict", [None, lambda _: {}], ids=["loop", "single steps"])
def test_the_trial_of_jit_auto_is_real_training(feed_dict):
    data = table(23)
    trainer = mg.Trainer(mlp, sgd(0.01), data, 7, devices(1), jit="auto")
    with session(1) as sess:
        assert "still being timed" in trainer.fit(sess, data, seed=1, feed_dict=feed_dict).path
        assert "times as fast" in trainer.fit(sess, data, 40, seed=2, feed_dict=feed_dict).path
        steps = [*batches(data, 7, 1, 1), *batches(data, 7, 40, 2)]
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, sgd(0.01), steps))
