"""Layer objects made outside the tower function remember their earlier calls."""

import pytest

import multigpu_tf as mg
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

from .page import KERAS_3

pytestmark = pytest.mark.usefixtures("graph")


@pytest.fixture
def layers():
    if KERAS_3:
        pytest.importorskip("tf_keras")
    return v1.layers


def check(make_tower, towers):
    data = table(23)
    expected = train_plainly(lambda shard: make_tower()(shard), sgd(0.1), batches(data, 7, 2))
    trainer = mg.Trainer(make_tower(), sgd(0.1), data, 7, devices(towers))
    with session(towers) as sess:
        history = trainer.fit(sess, data, 2, shuffle=False)
        assert_same_weights(mg.get_weights(sess), expected)
    assert history.path.startswith("the loop")


def dense(layers, units, name):
    initializer = v1.constant_initializer(0.3)
    return layers.Dense(
        units, kernel_initializer=initializer, kernel_regularizer=v1.nn.l2_loss, name=name
    )


def error(prediction, shard):
    loss = v1.reduce_mean(v1.square(prediction[:, 0] - shard["y"]))
    return loss + v1.losses.get_regularization_loss()


def test_each_regularizer_counts_once(layers):
    def make_tower():
        first, second = dense(layers, 3, "fc"), dense(layers, 1, "out_fc")
        return lambda shard: error(second(v1.tanh(first(shard["x"]))), shard)

    check(make_tower, 3)


def test_only_this_calls_updates_run(layers):
    def make_tower():
        norm, head = layers.BatchNormalization(momentum=0.5, name="bn"), dense(layers, 1, "head")
        return lambda shard: error(head(norm(shard["x"], training=True)), shard)

    check(make_tower, 1)
