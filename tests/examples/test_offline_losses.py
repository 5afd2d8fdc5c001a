"""The offline example's losses, against NumPy and across tower counts."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples.offline._algorithms import Cloning, ConservativeQ, Marwil
from multigpu_tf.examples.offline._learner import schedule
from multigpu_tf.examples.offline._networks import Spec
from multigpu_tf.examples.offline._records import Run
from multigpu_tf.examples.offline._spaces import Spaces

v1 = tf.compat.v1

MEAN, STD = np.array([1.0, 0, -1]), np.array([2.0, 1, 0.5])
DISCRETE = Spec(Spaces(3, None, 4, 0), (8,), MEAN, STD, reward_size=2.0, gamma=0.9, seed=0)
CONTINUOUS = DISCRETE._replace(spaces=Spaces(3, None, 2, None, (-1, -1), (1, 1)))
ALGORITHMS = {
    "bc, discrete": Cloning(DISCRETE),
    "bc, continuous": Cloning(CONTINUOUS),
    "marwil, discrete": Marwil(DISCRETE, beta=2.0),
    "marwil, continuous": Marwil(CONTINUOUS, beta=2.0),
    "cql": ConservativeQ(CONTINUOUS, penalty_weight=3.0),
}


def random_batch(algorithm, rows=11):
    rng = np.random.default_rng(1)
    batch = {}
    for name, column in algorithm.example().items():
        low, high = (0, 4) if column.dtype == np.int32 else (-1, 1)
        batch[name] = rng.uniform(low, high, (rows, *column.shape[1:])).astype(column.dtype)
    if "advantages" in batch:
        batch["advantages"][0] = 9  # Reaches the cap on the weights.
    return batch


def outputs_and_weights(algorithm, batch):
    with tf.Graph().as_default(), v1.Session(config=mg.session_config(3)) as sess:
        towers = mg.Towers(algorithm.tower, {k: tf.constant(v) for k, v in batch.items()}, 3)
        sess.run(v1.global_variables_initializer())
        rng = np.random.default_rng(2)  # So that targets differ from critics, and biases from 0.
        start = mg.get_weights(sess)
        mg.set_weights(
            sess, {k: w + np.float32(0.1 * rng.normal(size=w.shape)) for k, w in start.items()}
        )
        return sess.run(towers.outputs), by_name(sess)


def by_name(sess):
    return {variable.op.name: sess.run(variable) for variable in v1.global_variables()}


def network(weights, name, obs, actions=None):
    x = (obs - MEAN) / STD
    x = x if actions is None else np.hstack([x, actions])
    hidden = np.maximum(x @ weights[f"{name}/w0"] + weights[f"{name}/b0"], 0)
    return hidden @ weights[f"{name}/w1"] + weights[f"{name}/b1"]


def mean_and_std(weights, obs):
    mean, spread = np.hsplit(network(weights, "policy", obs), 2)
    return mean, np.exp(3 * np.tanh(spread / 3) - 1)


def normal_density(x, mean, std):
    return np.exp(-0.5 * ((x - mean) / std) ** 2) / (std * np.sqrt(2 * np.pi))


@pytest.mark.parametrize("name", ALGORITHMS)
def test_three_towers_equal_one(name):
    mg.check_towers(ALGORITHMS[name].tower, random_batch(ALGORITHMS[name]), 3)


@pytest.mark.parametrize("name", [name for name in ALGORITHMS if name != "cql"])
def test_imitation_losses(name):
    batch = random_batch(ALGORITHMS[name])
    outputs, weights = outputs_and_weights(ALGORITHMS[name], batch)
    if "discrete" in name:
        odds = np.exp(network(weights, "policy", batch["obs"]))
        likelihood = odds[np.arange(len(odds)), batch["actions"]] / odds.sum(1)
    else:
        likelihood = normal_density(batch["actions"], *mean_and_std(weights, batch["obs"])).prod(1)
    row_weights = 1
    if "marwil" in name:
        advantages = batch["advantages"]
        row_weights = np.minimum(np.exp(2 * advantages / np.sqrt(np.mean(advantages**2))), 20)
        errors = network(weights, "value", batch["obs"])[:, 0] - batch["returns"] / 20
        assert outputs["value_loss"] == pytest.approx(np.mean(errors**2), rel=1e-4)
    assert outputs["loss"] == pytest.approx(np.mean(-row_weights * np.log(likelihood)), rel=1e-4)


def test_cql_losses():
    batch = random_batch(ALGORITHMS["cql"])
    outputs, weights = outputs_and_weights(ALGORITHMS["cql"], batch)
    obs, next_obs = batch["obs"], batch["next_obs"]

    def sample(obs, noise):
        mean, std = mean_and_std(weights, obs)
        raw = mean + std * noise
        return np.tanh(raw), (normal_density(raw, mean, std) * np.cosh(raw) ** 2).prod(1)

    def twins(scope, obs, actions):
        names = (f"{scope}/first", f"{scope}/second")
        return np.array([network(weights, name, obs, actions)[:, 0] for name in names])

    now = [sample(obs, batch["noise"][:, k]) for k in range(4)]
    later = [sample(next_obs, batch["next_noise"][:, k]) for k in range(4)]
    uniform = [(batch["uniform_actions"][:, k], 1 / 4) for k in range(4)]
    next_value = twins("target", next_obs, later[0][0]).min(0)
    targets = batch["rewards"] / 2 + batch["discounts"] * next_value
    recorded = twins("critic", obs, batch["actions"])
    integral = np.mean([np.exp(twins("critic", obs, a)) / p for a, p in now + later + uniform], 0)
    critic_loss = ((recorded - targets) ** 2 + 3 * (np.log(integral) - recorded)).mean(1).sum()
    log_temperature, entropy = weights["temperature/log"], -np.log(now[0][1])
    value = twins("critic", obs, now[0][0]).min(0)
    expected = {
        "critic_loss": critic_loss,
        "actor_loss": -np.mean(value + np.exp(log_temperature) * entropy),
        "temperature_loss": log_temperature * (entropy.mean() + 2),
        "temperature": np.exp(log_temperature),
    }
    assert outputs == pytest.approx(expected, rel=1e-4)


def test_target_critics_start_as_copies_and_follow_each_update():
    cql = ALGORITHMS["cql"]
    batch = random_batch(cql)
    with tf.Graph().as_default(), v1.Session(config=mg.session_config(2)) as sess:
        steps = [
            (loss, v1.train.GradientDescentOptimizer(0.1), s) for loss, s in cql.losses.items()
        ]
        trainer = mg.Trainer(
            cql.tower, steps, batch, 11, 2, feed="staged", after_update=cql.after_update
        )
        sess.run(v1.global_variables_initializer())
        before = by_name(sess)
        trainer.fit(sess, [batch])
        after = by_name(sess)
    assert not np.allclose(before["critic/first/w0"], before["critic/second/w0"])
    for name in ("policy/w0", "critic/first/w0", "critic/second/w0", "temperature/log"):
        assert not np.allclose(before[name], after[name])
    targets = [name for name in after if name.startswith("target/")]
    assert len(targets) == 8
    for target in targets:
        critic = target.replace("target/", "critic/")
        np.testing.assert_array_equal(before[target], before[critic])
        expected = 0.99 * before[critic] + 0.01 * after[critic]
        np.testing.assert_allclose(after[target], expected, atol=1e-6)


def test_a_worker_computes_advantages_from_plain_values():
    marwil = ALGORITHMS["marwil, discrete"]
    batch = random_batch(marwil, rows=2)
    with tf.Graph().as_default(), v1.Session() as sess:
        outputs = marwil.tower({name: tf.constant(column) for name, column in batch.items()})
        v1.train.AdamOptimizer().minimize(outputs["value_loss"])  # Its slots must stay behind.
        sess.run(v1.global_variables_initializer())
        sess.run(v1.trainable_variables("value/b1")[0].assign([0.5]))
        weights, sent = by_name(sess), pickle.dumps(marwil.preparer(sess))
    assert b"tensorflow" not in sent
    obs, last_obs = batch["obs"]
    run = Run(obs[None], batch["actions"][:1], np.array([3.0]), last_obs, False, True, "")
    rows = pickle.loads(sent)([run])
    value, next_value = 20 * network(weights, "value", batch["obs"])[:, 0]
    assert rows["advantages"] == pytest.approx([3 + 0.9 * next_value - value], abs=1e-4)


def test_sampled_actions_follow_the_policy():
    rng = np.random.default_rng(0)
    logits = np.tile(np.log([0.1, 0.2, 0.3, 0.4]), (20000, 1))
    discrete, continuous = ALGORITHMS["bc, discrete"], ALGORITHMS["bc, continuous"]
    shares = np.bincount(discrete.act(logits, rng)) / len(logits)
    np.testing.assert_allclose(shares, [0.1, 0.2, 0.3, 0.4], atol=0.02)
    assert (discrete.act(logits, None) == 3).all()
    outputs = np.tile([1, -1, np.log(0.5), np.log(0.1)], (20000, 1))
    np.testing.assert_allclose(continuous.act(outputs, rng).std(0), [0.5, 0.1], rtol=0.05)
    np.testing.assert_allclose(ALGORITHMS["cql"].act(outputs[:1], None), np.tanh([[1, -1]]))


@pytest.mark.parametrize("rows, expected", [(10, (10, 100)), (1000, (10, 10)), (10**7, (1, 1))])
def test_training_takes_whole_passes(rows, expected):
    assert schedule(rows, batch_size=100, steps=1000, iterations=10) == expected
