"""Seeded noise depends on the seed, the step and the row's place, and never on the towers."""

import concurrent.futures

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.oracle import (
    F64,
    assert_close,
    assert_same,
    control_flow,
    feeds_for,
    normal,
    parallel,
    session,
)
from tests.support import IS_V1, assert_same_weights, devices, sgd, table, v1, weight

pytestmark = pytest.mark.usefixtures("graph")


def in_loop(version):
    def noise(x):
        with control_flow(version):
            return v1.map_fn(lambda _: v1.nn.dropout(x, rate=0.5), v1.zeros([3], F64))

    return noise


NOISES = {
    "dropout": lambda x: v1.nn.dropout(x, rate=0.5),
    "float32": lambda x: v1.random.uniform(v1.shape(x)) * v1.cast(x, v1.float32),
    "normal": lambda x: x + v1.random.normal(v1.shape(x), dtype=F64),
    "truncated": lambda x: x + v1.random.truncated_normal(v1.shape(x), dtype=F64),
    "integers": lambda x: v1.random.uniform(v1.shape(x), 0, 99, v1.int32),
    "time-major": lambda x: v1.nn.dropout(v1.transpose(x), rate=0.5),
    "one for all rows": lambda x: x * v1.random.normal([15], dtype=F64),
    "choices": lambda x: v1.random.categorical(x, 9),
    "shuffle": lambda x: v1.random.shuffle(x),
    "v1 loop": in_loop(1),
    "v2 loop": in_loop(2),
    "call": v1.function(lambda x: v1.nn.dropout(x, rate=0.5, seed=3), autograph=False),
}


def draws(towers, seed=1):
    with v1.Graph().as_default():
        v1.set_random_seed(seed)
        x = v1.placeholder(F64, [None, 15])
        drawn = parallel({name: noise(x) for name, noise in NOISES.items()}, [x], towers)
        with session(towers) as sess:
            return [sess.run(drawn, {x: normal(rows, 15)}) for rows in (7, 7, 2)]


def test_seeded_noise_is_the_same_on_any_towers_and_new_in_each_step():
    one, other_seed = draws(1), draws(1, seed=2)
    for towers in (3, 4):
        for name, expected, got in ((n, a[n], b[n]) for a, b in zip(one, draws(towers)) for n in a):
            assert_close(got, expected, what=name)
    for name in NOISES:
        assert not np.array_equal(one[0][name], one[1][name]), name
        assert name == "call" or not np.array_equal(one[0][name], other_seed[0][name]), name
    for name in ("v1 loop", "v2 loop"):
        assert len({mask.tobytes() for mask in one[0][name]}) == 3


@pytest.mark.parametrize("seed", [None, 1])
def test_noise_keeps_its_distribution(seed):
    v1.set_random_seed(seed)
    x = v1.placeholder(F64, [None, 501])
    noises = [NOISES[name](x) for name in ("dropout", "normal")] + [NOISES["dropout"](x)]
    noises = parallel(noises, [x])
    with session() as sess:
        kept, noisy, other = sess.run(noises, {x: np.ones((60, 501))})
    assert (
        abs(kept.mean() - 1) < 0.03 and abs(noisy.mean() - 1) < 0.03 and abs(noisy.std() - 1) < 0.03
    )
    # No row repeats another, on one tower or on two, and no op another op.
    rows = np.concatenate([kept, noisy, other])
    assert abs(np.corrcoef(rows) - np.eye(180)).max() < 0.3


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 cannot advance a generator")
def test_each_tower_draws_only_its_part(graph):
    x = v1.placeholder(F64, [6, 4])
    version = graph.version
    parallel(v1.nn.dropout(x, rate=0.5, seed=1), [x])
    new = [op for op in graph.get_operations()[version:] if op.type.startswith("StatelessRandom")]
    assert [op.outputs[0].shape.as_list() for op in new] == [[2, 4]] * 3


def stateless_draws():
    import tensorflow as tf

    def uniform(dtype, low=0, high=None):
        return lambda x: tf.random.stateless_uniform(tf.shape(x), [1, 2], low, high, dtype)

    def of(draw, dtype):
        return lambda x: draw(tf.shape(x), [3, 4], dtype=dtype)

    floats = [tf.float16, tf.float32, F64]
    normals = [tf.random.stateless_normal, tf.random.stateless_truncated_normal]
    return [
        lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, [5, 6]),
        lambda x: tf.nn.experimental.stateless_dropout(x, 0.5, [5, 6], "philox"),
        *map(uniform, floats),
        *(uniform(dtype, -5, 99) for dtype in (tf.int32, tf.int64)),
        *(uniform(dtype, None) for dtype in (tf.int32, tf.int64)),
        *(of(draw, dtype) for draw in normals for dtype in floats),
    ]


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 cannot advance a generator")
@pytest.mark.parametrize("shape", [[None, 5], [None, None, 3], [7, 2, 4]], ids=str)
def test_stateless_draws_are_one_devices_and_stay_on_the_towers(shape):
    x = v1.placeholder(F64, shape)
    drawn = [v1.cast(draw(x), F64) * x for draw in stateless_draws()]
    lengths = [[n or open_ for n in shape] for open_ in (7, 2)]
    assert_same(drawn, [x], [{x: normal(*each)} for each in lengths])
    assert mg.plan(drawn, [x], devices(3)).on_one_device == []


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 has no generator objects")
def test_a_generator_and_other_stateless_draws_give_one_devices_values():
    import tensorflow as tf

    x, generator = v1.placeholder(F64, [None, 5]), tf.random.Generator.from_seed(1)
    drawn = [
        x + generator.normal(tf.shape(x), dtype=F64),
        tf.nn.experimental.stateless_dropout(tf.transpose(x), 0.5, [5, 6]),
        tf.random.stateless_categorical(x, 3, [1, 2]),
        tf.raw_ops.StatelessRandomUniform(shape=tf.shape(x), seed=[1, 2]),
    ]
    assert_same(drawn, [x], feeds_for([x]))


@pytest.mark.parametrize("has_step", [False, True])
def test_threads_never_draw_the_same(has_step):
    if has_step:
        v1.train.get_or_create_global_step()
    x = v1.placeholder(F64, [None])
    drawn = parallel(v1.reduce_sum(x + v1.random.normal(v1.shape(x), dtype=F64, seed=1)), [x])
    with session() as sess, concurrent.futures.ThreadPoolExecutor(4) as pool:
        values = list(pool.map(lambda _: sess.run(drawn, {x: np.zeros(4)}), range(1000)))
    assert len(set(values)) == 1000


def noisy_loss(x):
    hidden = v1.nn.dropout(v1.matmul(x, v1.get_variable("w", [3, 8], F64)), rate=0.5)
    return v1.reduce_mean(v1.square(v1.matmul(hidden, v1.get_variable("v", [8, 1], F64)) - 1))


def test_a_restored_global_step_brings_back_its_noise(tmp_path):
    def run(towers, steps, restore=False):
        with v1.Graph().as_default():
            v1.set_random_seed(1)
            x = v1.placeholder(F64, [None, 3])
            step = sgd(0.1).minimize(noisy_loss(x), v1.train.get_or_create_global_step())
            step, saver = parallel(step, [x], towers), v1.train.Saver()
            with session(towers) as sess:
                if restore:
                    saver.restore(sess, str(tmp_path / "model"))
                for _ in range(steps):
                    sess.run(step, {x: normal(7, 3)})
                saver.save(sess, str(tmp_path / "model"))
                return mg.get_weights(sess)

    unbroken = run(1, 5)
    run(3, 2)
    assert_same_weights(run(2, 3, restore=True), unbroken)


@pytest.mark.parametrize("in_new_session", [False, True])
def test_runs_that_only_read_leave_the_steps_noise_alone(tmp_path, in_new_session):
    v1.set_random_seed(1)
    x = v1.placeholder(F64, [None, 3])
    loss, feed, path = noisy_loss(x), {x: normal(7, 3)}, str(tmp_path / "model")
    step = sgd(0.1).minimize(loss, v1.train.get_or_create_global_step())
    (step, loss), saver = parallel([step, loss], [x]), v1.train.Saver()
    with session() as sess, session() as other:
        sess.run(step, feed)
        saver.save(sess, path)
        losses = [sess.run(loss, feed), sess.run(loss, feed), sess.run([loss, step], feed)[0]]
        assert len(set(losses)) == 3
        unbroken, resumed = mg.get_weights(sess), other if in_new_session else sess
        saver.restore(resumed, path)
        resumed.run(step, feed)
        assert_same_weights(mg.get_weights(resumed), unbroken)


def test_a_trainer_reaches_the_same_weights_on_any_towers_and_after_a_resume(tmp_path):
    def run(towers, jit=False, feed="auto", **options):
        with v1.Graph().as_default():
            v1.set_random_seed(1)
            data = table(29)
            trainer = mg.Trainer(
                lambda batch: noisy_loss(batch["x"]),
                sgd(0.1),
                data,
                8,
                devices(towers),
                whole_batch=True,
                jit=jit,
                feed=feed,
            )
            with session(towers) as sess:
                assert trainer.fit(sess, data, 2, seed=0, **options).path.startswith("the loop")
                return mg.get_weights(sess)

    unbroken = run(1)
    assert_same_weights(run(3, jit=not IS_V1), unbroken)
    run(3, feed="staged", max_steps=3, checkpoint_dir=tmp_path)
    assert_same_weights(run(2, checkpoint_dir=tmp_path, resume=True), unbroken)


@pytest.mark.parametrize("whole_batch", [False, True])
def test_first_weights_do_not_depend_on_the_towers(whole_batch):
    def first(towers):
        with v1.Graph().as_default():
            v1.set_random_seed(1)
            data = {"x": normal(7, 3)}
            mg.Towers(
                lambda b: noisy_loss(b["x"]) * weight("u", []),
                data,
                devices(towers),
                whole_batch=whole_batch,
            )
            with session(towers) as sess:
                return mg.get_weights(sess)

    assert_same_weights(first(3), first(1), 0)


def test_two_calls_draw_a_shared_op_alike_in_one_run_and_anew_in_the_next():
    v1.set_random_seed(1)
    x = v1.placeholder(F64, [None])
    total = v1.reduce_sum(x + v1.random.normal(v1.shape(x), dtype=F64))
    both, feed = [parallel(total, [x]), parallel(total, [x])], {x: np.zeros(4)}
    with session() as sess:
        assert len({sess.run(each, feed) for each in both * 2}) == 4
        assert len(set(sess.run(both, feed))) == 1
