"""PPO's networks, loss and update, against NumPy."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg

gym = pytest.importorskip("gymnasium", minversion="1.1")

from multigpu_tf.examples.ppo.__main__ import build_parser  # noqa: E402
from multigpu_tf.examples.ppo._learner import Learner, example_batch, ppo_loss  # noqa: E402
from multigpu_tf.examples.ppo._policy import STATE_SIZE, Policy  # noqa: E402

v1 = tf.compat.v1
VECTORS = gym.spaces.Box(-1, 1, (3,))
IMAGES = gym.spaces.Box(0, 255, (12, 10, 2), np.uint8)


def random_batch(policy, space, rows=7):
    rng = np.random.default_rng(0)
    batch = {
        name: rng.normal(0, 0.5, (rows, *column.shape[1:])).astype(np.float32)
        for name, column in example_batch(policy, space, sequence_length=4).items()
    }
    if space is IMAGES:
        batch["obs"] = rng.integers(256, size=batch["obs"].shape, dtype=np.uint8)
    for index, options in enumerate(policy.choices):
        batch["actions"][..., index] = rng.integers(options, size=batch["returns"].shape)
    if policy.recurrent:
        batch["seq_lens"] = np.array([4, 4, 3, 1, 1, 2, 4], np.int32)
    return batch


def tower(policy):
    return functools.partial(ppo_loss, policy=policy, clip=0.2, entropy_weight=0.1, kl_weight=0.3)


def evaluate(build):
    with tf.Graph().as_default(), v1.Session(config=mg.session_config(3)) as sess:
        fetches = build()
        sess.run(v1.global_variables_initializer())
        return sess.run(fetches)


@pytest.mark.parametrize(
    "policy, space",
    [
        (Policy([3], 0), VECTORS),
        (Policy([], 2), VECTORS),
        (Policy([2, 3], 1, recurrent=True), VECTORS),
        (Policy([3], 0), IMAGES),
        (Policy([3], 0, recurrent=True), IMAGES),
    ],
    ids=["discrete", "continuous", "recurrent", "images", "recurrent-images"],
)
def test_the_loss_is_the_same_on_one_tower_and_on_three(policy, space):
    mg.check_towers(tower(policy), random_batch(policy, space), 3)


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_loss_is_ppos_over_the_real_steps(recurrent):
    policy = Policy([3], 1, recurrent)
    batch = random_batch(policy, VECTORS)

    def build():
        inputs = {name: tf.constant(column) for name, column in batch.items()}
        outputs = mg.Towers(tower(policy), inputs, 3).outputs
        with v1.variable_scope(v1.get_variable_scope(), reuse=True):
            return outputs, policy.network(inputs["obs"], inputs.get("state"))

    outputs, network = evaluate(build)
    real = np.arange(4) < batch["seq_lens"][:, None] if recurrent else np.ones(7, bool)
    actions, advantages = batch["actions"][real], batch["advantages"][real]
    grid, width = np.linspace(-30, 30, 60001, retstep=True)

    def describe(params):
        """The choice's probabilities, the Gaussian's log density on the grid, and p(action)."""
        p = np.exp(params[:, :3]) / np.exp(params[:, :3]).sum(1, keepdims=True)
        mean, std = params[:, 3:4], np.exp(params[:, 4:])
        log_density = -(((grid - mean) / std) ** 2) / 2 - np.log(std * np.sqrt(2 * np.pi))
        density = [np.exp(np.interp(a, grid, row)) for a, row in zip(actions[:, 1], log_density)]
        return p, log_density, p[np.arange(len(p)), actions[:, 0].astype(int)] * density

    old_p, old_log, old_taken = describe(batch["params"][real])
    p, log, taken = describe(network["params"][real])
    kl = (old_p * np.log(old_p / p)).sum(1) + (np.exp(old_log) * (old_log - log)).sum(1) * width
    entropy = -(p * np.log(p)).sum(1) - (np.exp(log) * log).sum(1) * width
    ratio, advantages = taken / old_taken, (advantages - advantages.mean()) / advantages.std()
    gain = np.minimum(ratio * advantages, np.clip(ratio, 0.8, 1.2) * advantages)
    assert (gain < ratio * advantages).any()
    errors = (network["values"] - batch["returns"])[real]
    loss = -gain + 0.5 * errors**2 - 0.1 * entropy + 0.3 * kl
    expected = {"loss": loss.mean(), "kl": kl.mean(), "entropy": entropy.mean()}
    assert outputs == pytest.approx(expected, rel=1e-4)


def test_the_lstm_gives_the_same_step_by_step_as_on_a_sequence():
    policy = Policy([2], 0, recurrent=True)
    obs = random_batch(policy, VECTORS)["obs"]

    def build():
        with v1.variable_scope("", reuse=v1.AUTO_REUSE):
            state = empty = tf.zeros([len(obs), STATE_SIZE])
            for step in range(4):
                last = policy.network(tf.constant(obs[:, step, None]), state)
                state = last["state"]
            forgetful = policy.network(tf.constant(obs[:, 3:]), empty)
            return policy.network(tf.constant(obs), empty), last, forgetful

    whole, last, forgetful = evaluate(build)
    np.testing.assert_allclose(last["values"], whole["values"][:, 3:], atol=1e-5)
    np.testing.assert_allclose(last["params"], whole["params"][:, 3:], atol=1e-6)
    assert np.abs(forgetful["values"] - last["values"]).max() > 1e-2


def test_samples_follow_the_distribution():
    params = np.tile(np.float32([*np.log([0.2, 0.5, 0.3]), 2.0, np.log(0.5)]), (20000, 1))
    policy = Policy([3], 1)
    choice, real = policy.sample(params, np.random.default_rng(0)).T
    assert np.bincount(choice.astype(int)) / 20000 == pytest.approx([0.2, 0.5, 0.3], abs=0.015)
    assert (real.mean(), real.std()) == pytest.approx((2, 0.5), abs=0.015)
    assert policy.sample(params[:1], None).tolist() == [[1, 2]]


def test_images_reach_the_device_as_uint8():
    assert example_batch(Policy([2], 0), IMAGES, 4)["obs"].dtype == np.uint8


def test_a_large_kl_stops_the_epochs_and_raises_the_penalty():
    policy = Policy([3], 0)
    far = random_batch(policy, VECTORS)  # Its old policy is far from the nearly uniform new one.
    near = {**far, "params": np.zeros_like(far["params"])}
    args = build_parser().parse_args("--devices 2 --epochs 5 --kl-target 0.01".split())
    with tf.Graph().as_default(), v1.Session(config=mg.session_config(2)) as sess:
        learner = Learner(policy, VECTORS, args)
        sess.run(v1.global_variables_initializer())
        assert learner.update(sess, far, 0.0, seed=0)["epochs"] == 1
        assert learner.kl_weight == 0.4
        assert learner.update(sess, near, 0.0, seed=0)["epochs"] == 5
        assert learner.kl_weight == 0.2
        lighter, heavier = (learner.update(sess, far, 0.0, seed=0) for _ in range(2))
        assert heavier["loss"] - lighter["loss"] == pytest.approx(0.2 * lighter["kl"], rel=1e-3)
