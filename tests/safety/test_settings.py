"""Settings act as they do in a plain loop, or in Keras's own ``fit``."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import every_way
from tests.keras.test_optimizers import CURRENT, KINDS, family
from tests.safety.runs import from_zero, program, saved, weight_of
from tests.support import column, devices, scalar, session, train_plainly, v1

ONE = column([1])


@pytest.mark.parametrize("kind", KINDS)
def test_a_learning_rate_that_is_assigned_takes_effect(graph, kind):
    optimizer = family(kind)[1].SGD(1.0)
    trainer = mg.Trainer(from_zero, optimizer, ONE, 1, devices(2))
    sess = session(2)  # not the default session
    trainer.fit(sess, ONE, 2, on_epoch=lambda _: setattr(optimizer, "learning_rate", 0.5))
    assert weight_of(sess) == -1.5
    optimizer.learning_rate = 0.25
    trainer.fit(sess, ONE, 2)
    assert weight_of(sess) == -2
    trainer.fit(sess, ONE, 2, on_epoch=lambda _: [optimizer.learning_rate.assign(0.75)])
    assert weight_of(sess) == -3
    optimizer.learning_rate = family(kind)[0].optimizers.schedules.ExponentialDecay(1.0, 1, 0.5)
    with pytest.raises(ValueError, match="learning_rate was replaced"):
        trainer.fit(sess, ONE)
    sess.close()


@pytest.mark.parametrize("kind", CURRENT)
def test_a_resume_keeps_the_rate_that_on_epoch_reached(tmp_path, kind):
    def halve(_):
        optimizer.learning_rate = optimizer.learning_rate / 2

    for epochs in (2, 3):
        with v1.Graph().as_default():
            optimizer = family(kind)[1].SGD(9.0, name="sgd")
            trainer = mg.Trainer(from_zero, optimizer, ONE, 1, devices(2))
            optimizer.learning_rate = 1.0
            with session(2) as sess:
                trainer.fit(sess, ONE, epochs, on_epoch=halve, checkpoint_dir=tmp_path, resume=True)
    assert saved(tmp_path) == -1.75


@pytest.mark.parametrize("kind", CURRENT)
def test_fit_ends_at_the_moving_average_also_after_a_resume(tmp_path, kind):
    def optimizer():
        return family(kind)[1].SGD(1.0, use_ema=True, ema_momentum=0.5, name="sgd")

    for steps in (0, 1, 2):
        with program(optimizer=optimizer) as (trainer, sess):
            trainer.fit(sess, column([1, 1]), max_steps=steps, checkpoint_dir=tmp_path, resume=True)
            # Keras 2 starts its average at the first weights, and Keras 3 after the first step.
            assert weight_of(sess) == {"2": [0, -0.5, -1.25], "3": [0, -1, -1.5]}[kind][steps]


def looked_up(batch):
    table = v1.get_variable("w", initializer=np.zeros(2), use_resource=True)
    return v1.reduce_mean(v1.gather(table, batch["id"]) * batch["x"])


def clipping(pairs):
    ((gradient, table),) = pairs
    values = v1.clip_by_value(gradient.values, -1, 1)
    return table.scatter_sub(v1.IndexedSlices(values, gradient.indices))


REPEATED = {"id": np.int32([0, 0]), "x": np.float64([8, 8])}


@pytest.mark.parametrize(
    "options", [{}, {"accumulate": 2, "batch_size": 1}, {"whole_batch": False}]
)
@pytest.mark.parametrize("kind", ["legacy", "function"])
def test_an_optimizer_sees_the_repeated_rows_of_a_sparse_gradient(kind, options):
    make = (
        (lambda: clipping) if kind == "function" else lambda: family(kind)[1].SGD(1.0, clipvalue=1)
    )
    expected = train_plainly(
        looked_up,
        None,
        [REPEATED],
        lambda loss: clipping(
            zip(v1.gradients(loss, v1.global_variables()), v1.global_variables())
        ),
    )
    with program(looked_up, example=REPEATED, optimizer=make, **{"batch_size": 2, **options}) as (
        trainer,
        sess,
    ):
        assert trainer.fit(sess, REPEATED)["grad_norm"] == [8]
        assert weight_of(sess).tolist() == expected["w"].tolist() == [-2, 0]


def totalled(batch):
    total = scalar("total", 0.0, trainable=False)
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, total.assign_add(v1.reduce_sum(batch["x"])))
    return {"loss": from_zero(batch), "mean": mg.Metric(v1.metrics.mean, batch["x"])}


@every_way
@pytest.mark.parametrize("towers", [1, 2])
def test_each_accumulated_batch_runs_its_updates_unless_the_update_is_skipped(way, towers):
    data = column([1, 2, 4, 8, 16, 32, np.nan, 64, np.nan, 1, 1, 1, 3])
    options = dict(batch_size=2, accumulate=2, skip_nonfinite=True, towers=towers, **way)
    with program(totalled, **options) as (trainer, sess):
        history = trainer.fit(sess, data, shuffle=False)
        assert mg.get_weights(sess) == {"w": -3.75 - 3, "total": 18}
    assert (history.skipped, history["mean"]) == (2, [pytest.approx(3.6)])
