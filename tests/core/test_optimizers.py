"""Optimizers that users write or wrap, and their schedules."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import assert_ran_as_asked, every_way, looping_ways, no_warning, train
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


def by_constructor(variable):
    return v1.Variable(v1.zeros_like(variable), False, name=f"{variable.op.name}/momentum")


def by_constructor_from_a_function(variable):
    name = f"{variable.op.name}/momentum"
    return v1.Variable(lambda: v1.zeros(variable.shape, v1.float64), False, name=name)


def by_get_variable(variable):
    name, zeros = f"{variable.op.name}/momentum", v1.zeros_initializer()
    return v1.get_variable(name, variable.shape, v1.float64, zeros, trainable=False)


class Momentum(v1.train.Optimizer):
    """Like BERT's optimizer, it makes its state in ``apply_gradients`` and ignores the step."""

    def __init__(self, rate, make_state=by_get_variable):
        super().__init__(False, "Momentum")
        self.rate, self.make_state = rate, make_state

    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        updates = []
        for gradient, variable in grads_and_vars:
            momentum = self.make_state(variable)
            velocity = 0.5 * momentum + gradient
            updates += [momentum.assign(velocity), variable.assign_sub(self.rate * velocity)]
        return v1.group(updates)


class IgnoresTheStep(v1.train.GradientDescentOptimizer):
    def apply_gradients(self, grads_and_vars, global_step=None, name=None):
        return super().apply_gradients(grads_and_vars)


def new_step(use_resource=True):
    keys = [v1.GraphKeys.GLOBAL_VARIABLES, v1.GraphKeys.GLOBAL_STEP]
    options = dict(name="global_step", dtype=v1.int64, use_resource=use_resource)
    return v1.Variable(0, trainable=False, collections=keys, **options)


def exponential(step):
    return v1.train.exponential_decay(v1.constant(0.1, v1.float64), step, 1, 0.5)


def piecewise(step):
    return v1.train.piecewise_constant(step, [1, 3], list(np.float64([0.1, 0.02, 0.05])))


def warm_up(step):
    decayed = v1.train.polynomial_decay(v1.constant(0.1, v1.float64), step, 8, 0.0)
    is_early = v1.cast(v1.cast(step, v1.int32) < 3, v1.float64)
    return is_early * 0.1 * v1.cast(step, v1.float64) / 3 + (1 - is_early) * decayed


@every_way
@pytest.mark.parametrize("make_state", [by_constructor, by_constructor_from_a_function])
def test_state_made_by_the_optimizer_lasts_into_the_short_batch(make_state, way):
    def tower(shard):
        return v1.reduce_mean(scalar("w", 0.0) * shard["x"])

    weights, history = train(tower, Momentum(1.0, make_state), column([1, 1, 1]), 2, **way)
    assert weights.pop("w") == -2.5
    assert list(weights.values()) == [1.5]
    assert_ran_as_asked(history, way)


@every_way
@pytest.mark.parametrize("make_state", [by_constructor, by_get_variable])
def test_state_made_by_the_optimizer_has_one_devices_names_and_values(make_state, way):
    data = table(7)
    expected = train_plainly(mlp, Momentum(0.1, make_state), batches(data, 3))
    weights, history = train(mlp, Momentum(0.1, make_state), data, 3, **way)
    assert_same_weights(weights, expected)
    assert_ran_as_asked(history, way)


@pytest.mark.parametrize("make_state", [by_constructor, by_get_variable])
def test_state_made_by_the_optimizer_works_with_accumulation(make_state):
    data = table(11)
    expected = train_plainly(mlp, Momentum(0.1, make_state), batches(data, 4))
    weights, history = train(mlp, Momentum(0.1, make_state), data, 2, accumulate=2)
    assert_same_weights(weights, expected)
    assert history.path.startswith("the loop")


@every_way
def test_apply_gradients_and_after_update_are_called_once(way):
    class Counted(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, *args, **kwargs):
            calls.append("apply_gradients")
            return super().apply_gradients(*args, **kwargs)

    def track():
        calls.append("after_update")
        return total.assign_add(v1.trainable_variables("w")[0])

    calls, total = [], scalar("total", 0.0, trainable=False)
    weights, _ = train(linear, Counted(1.0), column(np.ones(5)), 2, after_update=track, **way)
    assert weights == {"w": -2, "total": 0 - 1 - 2}
    assert calls == ["apply_gradients", "after_update"]


def test_after_update_may_make_state_of_its_own():
    def track():
        (w,) = v1.trainable_variables()
        return by_get_variable(w).assign_add(w)

    weights, history = train(linear, sgd(), column(np.ones(5)), 2, after_update=track)
    assert weights == {"w": -2, "w/momentum": 0 - 1 - 2}
    assert history.path.startswith("the loop")


@every_way
@pytest.mark.parametrize("use_resource", [True, False])
def test_the_step_advances_under_an_optimizer_that_ignores_it(use_resource, way):
    step = new_step(use_resource)
    optimizer = IgnoresTheStep(lambda: v1.cast(step, v1.float64))
    weights, _ = train(linear, optimizer, column(np.ones(5)), 2, global_step=step, **way)
    assert weights == {"global_step": 3, "w": 1 - 0 - 1 - 2}


@pytest.mark.parametrize("ignores", ["a", "b", "ab"])
def test_the_step_advances_once_under_several_optimizers(ignores):
    def tower(shard):
        return v1.reduce_mean((scalar("a") + scalar("b")) * shard["x"])

    optimizers = [("loss", IgnoresTheStep(1.0) if n in ignores else sgd(), n) for n in "ab"]
    weights, _ = train(tower, optimizers, column(np.ones(5)), 2, global_step=new_step())
    assert weights == {"global_step": 3, "a": -2, "b": -2}


@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("form", ["tensor", "function"])
def test_a_schedule_on_a_step_that_nothing_advances_warns(form, use_resource):
    step = new_step(use_resource)
    rate = exponential(step) if form == "tensor" else lambda: exponential(step)
    with pytest.warns(UserWarning, match="global_step"):
        train(linear, sgd(rate), column(np.ones(5)), 2)


@pytest.mark.parametrize("by", ["global_step", "after_update"])
def test_a_schedule_on_a_step_that_advances_does_not_warn(by):
    step = new_step()
    options = {by: step if by == "global_step" else lambda: step.assign_add(1)}
    with no_warning("global_step"):
        weights, _ = train(linear, sgd(exponential(step)), column(np.ones(5)), 2, **options)
    assert weights["w"] == pytest.approx(1 - 0.1 - 0.05 - 0.025)


def test_a_step_that_no_schedule_reads_does_not_warn():
    new_step()
    with no_warning("global_step"):
        train(linear, sgd(), column(np.ones(5)), 2)


@looping_ways
@pytest.mark.parametrize("use_resource", [True, False])
@pytest.mark.parametrize("schedule", [exponential, piecewise, warm_up])
def test_a_rate_computed_from_the_step_keeps_the_loop(schedule, use_resource, way):
    def minimize(loss):
        step = new_step(use_resource)
        return sgd(schedule(step)).minimize(loss, step)

    data, step = table(17), new_step(use_resource)
    expected = train_plainly(mlp, None, batches(data, 3), minimize)
    weights, history = train(mlp, sgd(schedule(step)), data, 3, global_step=step, **way)
    assert_same_weights(weights, expected)
    assert_ran_as_asked(history, way)


@looping_ways
def test_a_value_fed_for_a_scheduled_rate_is_used(way):
    step, data = new_step(), column(np.ones(5))
    rate = exponential(step)
    trainer = mg.Trainer(linear, sgd(rate), data, 2, devices(2), global_step=step, **way)
    with session(2) as sess:
        fed = trainer.fit(sess, data, feed_dict={rate: 2.0})
        assert mg.get_weights(sess)["w"] == -5
        unfed = trainer.fit(sess, data)
        assert mg.get_weights(sess)["w"] == pytest.approx(-5 - 0.1 * (1 / 8 + 1 / 16 + 1 / 32))
    assert fed.path.startswith("single steps") and unfed.path.startswith("the loop")


@pytest.mark.parametrize("skip_nonfinite", [False, True])
@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_a_loss_scaling_wrapper_sees_its_overflows(feed, skip_nonfinite):
    def tower(shard):
        w = v1.get_variable("w", [], v1.float32, v1.ones_initializer(), use_resource=True)
        return v1.reduce_mean(v1.cast(v1.cast(w, v1.float16) * shard["x"], v1.float32))

    wrapper = v1.train.experimental.MixedPrecisionLossScaleOptimizer(sgd(0.01), "dynamic")
    data = {"x": np.full(12, 8, np.float16)}
    weights, _ = train(tower, wrapper, data, 2, feed=feed, skip_nonfinite=skip_nonfinite)
    # One device overflows three times and applies three steps. A shard's smaller gradient may
    # fit into float16 one step sooner.
    (scale,) = [value for name, value in weights.items() if "current_loss_scale" in name]
    assert (scale, round(float(weights["w"]), 4)) in [(2**12, 0.76), (2**13, 0.68)]


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_a_run_that_skips_every_step_warns(feed):
    data = column(np.full(240, np.nan))
    with pytest.warns(UserWarning, match="skipped"):
        weights, history = train(linear, sgd(), data, 2, feed=feed, skip_nonfinite=True)
    assert (weights["w"], history.steps, history.skipped) == (1, 0, 120)


def test_a_run_that_skips_one_step_does_not_warn():
    with no_warning("skipped"):
        weights, _ = train(linear, sgd(), column([np.nan, *np.ones(9)]), 2, skip_nonfinite=True)
    assert weights["w"] == -3


def recomputed(layer, _):
    return v1.recompute_grad(layer)


def with_own_gradient(layer, w):
    @v1.custom_gradient
    def wrapped(x):
        y = layer(x)

        def gradient(dy, variables=None):
            inner = dy * (1 - y * y)
            return v1.matmul(inner, w, transpose_b=True), [v1.matmul(x, inner, transpose_a=True)]

        return y, gradient

    return wrapped


@every_way
@pytest.mark.parametrize("wrap", [recomputed, with_own_gradient])
def test_a_custom_gradient_over_a_variable(wrap, way):
    def tower(shard, wrap=wrap):
        w = weight("w", [3, 3])
        layer = wrap(lambda x: v1.tanh(v1.matmul(x, w)), w)
        return mlp({**shard, "x": layer(shard["x"])})

    data = table(7)
    expected = train_plainly(lambda s: tower(s, lambda f, _: f), sgd(0.1), batches(data, 3))
    with v1.variable_scope(v1.get_variable_scope(), use_resource=True):
        weights, history = train(tower, sgd(0.1), data, 3, **way)
    assert_same_weights(weights, expected)
    assert_ran_as_asked(history, way)


def test_a_custom_gradient_that_captures_resident_rows_in_a_users_own_loop():
    def tower(shard):
        @v1.custom_gradient
        def halved(w):
            return v1.reduce_mean(w * shard["x"]), lambda slope: slope / 2

        return halved(scalar() * 1)

    feed = mg.ResidentFeed(column([1]), 2, devices(2))
    ((gradient, _),) = mg.Towers(tower, feed).gradients()
    with session(2) as sess:
        assert list(feed.steps(sess, gradient, column([1, 3]))) == [0.5]
