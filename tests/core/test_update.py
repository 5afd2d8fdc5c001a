"""Accumulation, loss scaling and steps that are not finite."""

import functools

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._train.step import scaling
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
)

pytestmark = pytest.mark.usefixtures("graph")


@pytest.fixture(params=["staged", "resident", "single steps", "jit on one device", "jit on two"])
def make(request):
    def trainer(tower, optimizer, data, batch_size, **options):
        options.update({"jit": True} if "jit" in request.param else {})
        options.update({"feed": request.param} if " " not in request.param else {})
        count = 1 if "one" in request.param else 2
        built = mg.Trainer(tower, optimizer, data, batch_size, devices(count), **options)
        if request.param == "single steps":
            built.fit = functools.partial(built.fit, feed_dict=lambda _: {})
        return built

    return trainer


def test_a_short_batch_weighs_less(make):
    data = column([1, 2, 3, 4, 5])
    trainer = make(linear, sgd(), data, 2, accumulate=3)
    with session(2) as sess:
        history = trainer.fit(sess, data, shuffle=False)
        assert (history.steps, history["grad_norm"]) == (1, pytest.approx([3]))
        assert mg.get_weights(sess)["w"] == pytest.approx(-2)


def test_accumulating_a_stream_and_losses_with_different_weights():
    def parts(shard):
        w, x = scalar(), shard["x"]
        return v1.square(w - x[:, 0]), v1.square(w * x - 1), 0.1 * w * shard["y"]

    def tower(shard):
        plain, masked, summed = parts(shard)
        return {
            "a": v1.reduce_mean(plain),
            "b": mg.Mean(masked, shard["mask"]),
            "c": mg.Sum(summed),
        }

    def whole(shard):
        plain, masked, summed = parts(shard)
        masked = v1.reduce_sum(masked * shard["mask"]) / v1.reduce_sum(shard["mask"])
        return v1.reduce_mean(plain) + masked + v1.reduce_sum(summed)

    data = table(23)
    expected = train_plainly(whole, sgd(0.1), batches(data, 9, 2))
    trainer = mg.Trainer(
        tower, [(["a", "b", "c"], sgd(0.1), None)], data, 3, devices(2), accumulate=3
    )
    with session(2) as sess:
        assert trainer.fit(sess, list(batches(data, 3)), 2).steps == 6
        assert_same_weights(mg.get_weights(sess), expected)


def test_an_interrupted_update_leaves_nothing_accumulated():
    def broken():
        yield from (column([100]), column([100]))
        raise KeyError

    trainer = mg.Trainer(linear, sgd(), column([0]), 1, devices(2), accumulate=3)
    with session(2) as sess:
        with pytest.raises(KeyError):
            trainer.fit(sess, broken)
        trainer.fit(sess, column([1, 1, 1]))
        assert mg.get_weights(sess)["w"] == 0


def test_clipping_sees_the_unscaled_gradient(make):
    data = column([0.5, 0.5])
    trainer = make(linear, sgd(), data, 2, loss_scale=1024, clip_norm=1)
    with session(2) as sess:
        trainer.fit(sess, data)
        assert mg.get_weights(sess)["w"] == 0.5


def half_model(gain):
    """Float16 arithmetic on a float32 variable; the gradient is ``gain * mean(x)``."""

    def tower(shard):
        w = v1.get_variable("w", [], v1.float32, v1.zeros_initializer())
        return v1.reduce_mean(v1.cast(v1.cast(w, v1.float16) * shard["x"], v1.float32)) * gain

    return tower


@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize("loss_scale, moved", [(None, 0), (2.0**15, 2), ("dynamic", 2)])
def test_scaling_rescues_a_tiny_half_precision_gradient(feed, loss_scale, moved):
    data = {"x": np.ones(4, np.float16)}
    trainer = mg.Trainer(
        half_model(2.0**-27), sgd(2.0**27), data, 2, devices(2), feed=feed, loss_scale=loss_scale
    )
    with session(2) as sess:
        trainer.fit(sess, data)
        assert mg.get_weights(sess)["w"] == -moved


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_the_dynamic_scale_backs_off_and_grows(feed, monkeypatch):
    monkeypatch.setattr(scaling, "GROWTH_PERIOD", 4)
    data = {"x": np.ones(10, np.float16)}
    trainer = mg.Trainer(
        half_model(8.0), sgd(), data, 1, devices(1), feed=feed, loss_scale="dynamic"
    )
    with session(1) as sess:
        # 8 times 2**15, 2**14 and 2**13 overflow. Four good steps later 2**13 is tried again.
        history = trainer.fit(sess, data)
        assert (history.steps, history.skipped) == (6, 4)
        assert mg.get_weights(sess)["w"] == -48


@pytest.mark.parametrize("bad", ["loss", "gradient"])
def test_the_dynamic_scale_never_reaches_zero(make, bad):
    def tower(shard):  # at x = 0 the loss is finite and its gradient is not
        return v1.reduce_mean(v1.sqrt(scalar() * shard["x"]))

    data = column([np.nan if bad == "loss" else 0] * 200 + [4])
    trainer = make(tower, sgd(), data, 1, loss_scale="dynamic", skip_nonfinite=True)
    with session(2) as sess:
        history = trainer.fit(sess, data, shuffle=False)
        assert (history.skipped, history.steps, history["loss"]) == (200, 1, [2])
        assert mg.get_weights(sess)["w"] == pytest.approx(0, abs=1e-12)


def with_step(loss):
    return v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_bad_step_changes_nothing(make, value, accumulate):
    data = table(40)
    data["y"][17] = value
    steps = list(batches(data, 4 * accumulate))
    bad = 17 // (4 * accumulate)
    step = v1.train.get_or_create_global_step()
    options = dict(global_step=step, accumulate=accumulate, skip_nonfinite=np.isinf(value))
    trainer = make(mlp, v1.train.AdamOptimizer(0.1), data, 4, **options)
    with session(2) as sess:
        if options["skip_nonfinite"]:
            history = trainer.fit(sess, data, shuffle=False)
            assert (history.skipped, history.steps) == (1, len(steps) - 1)
            assert np.isfinite(history["loss"] + history["grad_norm"]).all()
            del steps[bad]
        else:
            with pytest.raises(FloatingPointError, match=f"^step {bad + 1} .*the loss is nan"):
                trainer.fit(sess, data, shuffle=False)
            del steps[bad:]
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, None, steps, with_step))


def test_a_bad_gradient_under_a_good_loss_is_caught(make):
    data = column([1, 0])
    trainer = make(lambda s: v1.reduce_mean(v1.sqrt(scalar() * s["x"])), sgd(), data, 1)
    with session(2) as sess:
        with pytest.raises(FloatingPointError, match="step 2 .*gradient"):
            trainer.fit(sess, data, shuffle=False)
        assert mg.get_weights(sess)["w"] == 0.5
