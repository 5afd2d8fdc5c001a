"""With no option set, towers compute what one device would."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.core.ways import needs_xla, no_warning
from tests.partition.test_whole_batch import normalized
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
both_ways = pytest.mark.parametrize("whole_batch", [True, False])


def one_step(tower, data, towers=2, **options):
    with no_warning("differ"):
        trainer = mg.Trainer(tower, sgd(), data, len(data["x"]), devices(towers), **options)
    with session(towers) as sess:
        trainer.fit(sess, data, shuffle=False)
        return mg.get_weights(sess)


def outputs_of(tower, batch, **options):
    towers = mg.Towers(tower, batch, devices(2), **options)
    with session(2) as sess:
        return sess.run(towers.outputs)


def test_segments_that_span_towers():
    def tower(batch):
        return v1.reduce_mean(v1.square(v1.segment_sum(scalar() * batch["x"], batch["id"])))

    assert one_step(tower, {**column([1, 1, 1, 2]), "id": np.int32([0, 0, 0, 1])}) == {"w": -12}


def test_the_mean_over_the_tokens_of_ragged_rows():
    rows = v1.ragged.constant([[1.0], [2.0], [3.0, 3.0, 3.0], [4.0]])
    mean = outputs_of(lambda batch: v1.reduce_mean(batch["x"].flat_values), {"x": rows})
    assert mean["loss"] == pytest.approx(16 / 6)


def test_a_summed_loss_after_a_squeeze():
    def tower(batch):
        return v1.reduce_sum(v1.squeeze(scalar(value=0.0) * batch["x"]))

    assert one_step(tower, column([1, 2, 3, 4])) == {"w": -10}


def test_stateless_noise_is_one_devices():
    def tower(batch):
        return {"noise": v1.random.stateless_uniform(v1.shape(batch["x"]), [1, 2])}

    noise = outputs_of(tower, {"x": np.ones((2, 8))})["noise"]
    with session(1) as sess:
        np.testing.assert_array_equal(noise, sess.run(v1.random.stateless_uniform([2, 8], [1, 2])))


def test_collections_hold_the_towers_ops_on_the_whole_batch():
    def tower(batch):
        mean = v1.reduce_mean(batch["x"] * scalar())
        v1.summary.scalar("mean", mean)
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, scalar("last", trainable=False).assign(mean))
        traced.append(mean.op)
        return mean

    traced = []
    mg.Towers(tower, column([1, 2, 4, 9]), devices(2))
    fetches = [v1.summary.merge_all(), *v1.get_collection(v1.GraphKeys.UPDATE_OPS)]
    assert traced[0] not in walk.ancestors(fetches)
    with session(2) as sess:
        assert v1.Summary.FromString(sess.run(fetches)[0]).value[0].simple_value == 4
        assert mg.get_weights(sess)["last"] == 4


@both_ways
def test_a_variable_takes_its_dtype_from_its_initial_value(whole_batch):
    def tower(batch):
        mg.is_training()
        return v1.reduce_mean(v1.get_variable("w", initializer=np.float64(0)) * batch["x"])

    assert one_step(tower, column([1, 3]), whole_batch=whole_batch) == {"w": -2}


@both_ways
@pytest.mark.parametrize("towers", [1, 2])
def test_a_loss_of_one_element(towers, whole_batch):
    def tower(batch):
        return v1.reduce_mean(scalar(value=0.0) * batch["x"], keepdims=True)

    assert one_step(tower, column([1, 2, 6]), towers, whole_batch=whole_batch) == {"w": -3}


@needs_xla
@both_ways
def test_a_compiled_layer_reads_a_variable(whole_batch):
    w = scalar(value=0.0)
    layer = v1.function(lambda x: w * x, jit_compile=True, autograph=False)
    weights = one_step(
        lambda b: v1.reduce_mean(layer(b["x"])), column([1, 3]), whole_batch=whole_batch
    )
    assert weights == {"w": -2}


def test_the_function_is_called_once_until_a_towers_own_outputs_are_wanted():
    indices = []

    def tower(batch):
        indices.append(mg.tower_index())
        return {"spread": v1.reduce_max(batch["x"]) - v1.reduce_min(batch["x"])}

    towers = mg.Towers(tower, column([1, 2, 4, 9, 12]), devices(2))
    assert indices == [0]
    with session(2) as sess:
        assert sess.run([towers.outputs, *towers]) == [{"spread": n} for n in (11, 3, 3)]
    assert towers.shares == [0.6, 0.4] and indices == [0, 0, 1]


@pytest.mark.parametrize("is_static", [True, False])
def test_batches_that_are_padded_differently_need_whole_batch_false(is_static):
    arrays = [np.ones((2, 3)), np.ones((2, 5))]
    fed = {v1.placeholder(v1.float64, a.shape if is_static else [None, None]): a for a in arrays}

    def run(**options):
        towers = mg.Towers(lambda s: mg.Sum(s["x"]), [{"x": t} for t in fed], devices(2), **options)
        with session(2) as sess:
            return sess.run(towers.outputs["loss"], fed)

    with pytest.raises((ValueError, v1.errors.InvalidArgumentError), match="whole_batch=False"):
        run()
    assert run(whole_batch=False) == 16


def own_gradients(towers, loss=lambda own: own["loss"]):
    return [sgd().compute_gradients(loss(own), colocate_gradients_with_ops=True) for own in towers]


@pytest.mark.parametrize("is_weighted", [True, False])
@pytest.mark.parametrize("tower", [mlp, normalized])
def test_the_average_of_the_towers_own_gradients_is_one_devices(tower, is_weighted):
    data = table(11)
    feed = mg.StagedFeed(data, 5, devices(3))
    towers = mg.Towers(tower, feed)
    pairs = mg.average_gradients(own_gradients(towers), towers.shares if is_weighted else None)
    fetches = [sgd(0.1).apply_gradients(pairs), towers.update_op, towers.outputs["loss"]]
    alone = walk.ancestors(
        [gradient.values if hasattr(gradient, "values") else gradient for gradient, _ in pairs]
    )
    assert {
        op for op in walk.ancestors(fetches) if op.type == "MatMul"
    } <= alone  # one forward pass
    with session(3) as sess:
        list(feed.steps(sess, fetches, data, shuffle=False))
        assert_same_weights(mg.get_weights(sess), train_plainly(tower, sgd(0.1), batches(data, 5)))


def clipped(towers):
    return [[(v1.minimum(g, 3), v) for g, v in pairs] for pairs in own_gradients(towers)]


@pytest.mark.parametrize(
    "gradients, weights, expected",
    [
        (clipped, None, (2 + 3) / 2),
        (own_gradients, [3, 1], (3 * 2 + 6) / 4),
        (lambda towers: own_gradients(towers, lambda own: own["loss"] * 2), None, 8),
        (
            lambda towers: own_gradients(
                towers, lambda own: own["loss"] + v1.trainable_variables()[0]
            ),
            None,
            5,
        ),
        (lambda towers: own_gradients([towers[1], towers[1]]), None, 6),
        (lambda towers: own_gradients(towers)[:1], None, 2),
    ],
)
def test_gradients_that_the_program_changed_are_averaged_as_given(gradients, weights, expected):
    towers = mg.Towers(linear, column([1, 3, 5, 7]), devices(2))
    ((average, _),) = mg.average_gradients(gradients(towers), weights)
    with session(2) as sess:
        assert sess.run(average) == expected


def test_a_table_with_two_lookups_and_a_product_gets_one_devices_gradient():
    def tower(batch):
        tied, looked_up = weight("tied", [9, 3]), weight("looked_up", [9, 3])
        hidden = v1.gather(tied, batch["id"][:, 0]) + v1.gather(looked_up, batch["id"][:, 1])
        hidden *= v1.reduce_sum(v1.gather(looked_up, batch["id"]), 1)
        decay = v1.nn.l2_loss(tied) + v1.reduce_sum(v1.gather(looked_up, [0, 0, 2]))
        return v1.reduce_mean(v1.square(v1.matmul(hidden, tied, transpose_b=True))) + decay

    data = table(5)
    assert_same_weights(one_step(tower, data, 3), train_plainly(tower, sgd(), [data]))
