"""A race is fair only if every runner does the same training."""

import contextlib
import importlib.util
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from multigpu_tf.benchmark import _lineup
from multigpu_tf.benchmark._processes import Remote, Skipped, free_addresses
from multigpu_tf.benchmark._race import Race
from multigpu_tf.benchmark._workloads import LEARNING_RATES, Workload

v1 = tf.compat.v1
LEARNING_RATE = LEARNING_RATES["adam"]


def entries(workers):
    feeds = ["staged", "resident"] if workers == 1 else ["resident"]
    ours = _lineup.our_entries(feeds, None, workers, jit=workers == 1, tuned=False)
    return ours + _lineup.peer_entries(True, workers, tuned=False)


@contextlib.contextmanager
def started(entry, workload, towers, workers=1):
    if entry.name == "rllib" and not importlib.util.find_spec("ray"):
        pytest.skip("needs ray[rllib]")
    if entry.name == "jax" and not importlib.util.find_spec("jax"):
        pytest.skip("needs jax")
    race = Race(workload, towers, workers, rounds=1, seconds=1, timeout=200)
    with contextlib.closing(race.start(entry.target, entry.setups[0])) as remote:
        yield remote


def one_device(workload, steps):
    """The weights after full-batch Adam steps, and the loss before and after them."""
    data = workload.data()
    with tf.Graph().as_default(), v1.Session() as sess:
        weights = [v1.Variable(value) for value in workload.initial_weights()]
        hidden = tf.tanh(tf.tanh(data["x"] @ weights[0] + weights[1]) @ weights[2] + weights[3])
        log_chances = tf.nn.log_softmax(hidden @ weights[4] + weights[5])
        loss = -tf.reduce_sum(tf.one_hot(data["y"], 5) * log_chances) / workload.rows
        step = v1.train.AdamOptimizer(LEARNING_RATE).minimize(loss)
        sess.run(v1.global_variables_initializer())
        before = sess.run(loss)
        for _ in range(steps):
            sess.run(step)
        return sess.run(weights), (before, sess.run(loss))


class RepeatedRow(Workload):
    """All rows alike, so that any batch has the gradient of the whole data."""

    def data(self):
        return {name: column[[0] * self.rows] for name, column in super().data().items()}


EVERYONE = [
    pytest.param(entry, workers, id=f"{entry.name}-{workers}")
    for workers in (1, 2)
    for entry in entries(workers)
]


def check_training(entry, workload, workers):
    towers = 1 if entry.name.endswith("+loop") else 2 // workers
    with started(entry, workload, towers, workers) as remote:
        remote.wait()
        remote.call("train", 2)
        remote.call("timed", 1)
        weights, losses = one_device(workload, 3 * workload.steps)
        for ranks_weights in remote.call("weights"):
            for got, expected in zip(ranks_weights, weights):
                np.testing.assert_allclose(got, expected, rtol=0, atol=LEARNING_RATE / 20)
        assert remote.call("losses")[0] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(("entry", "workers"), EVERYONE)
def test_every_runner_ends_at_one_devices_weights(entry, workers):
    batch_size = 6 if entry.name in ("rllib", "jax") else 7
    check_training(entry, Workload("policy", 8, batch_size, steps=1), workers)


@pytest.mark.parametrize(
    ("entry", "workers"), [case for case in EVERYONE if "+" not in case.values[0].name]
)
def test_an_epoch_takes_as_many_steps_as_the_rate_assumes(entry, workers):
    check_training(entry, RepeatedRow("policy", 8, 6, steps=4), workers)


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="about CPU devices")
@pytest.mark.parametrize(
    ("workers", "towers", "reason"),
    [(1, 1, "two or more CPU devices"), (1, 3, "128 into 3"), (2, 2, "one CPU device")],
)
def test_a_peer_says_why_it_cannot_run_a_row(workers, towers, reason):
    peer = [each for each in entries(workers) if not each.name.startswith("jax")][-1]
    with started(peer, Workload.named("policy"), towers, workers) as remote:
        with pytest.raises(Skipped, match=reason):
            remote.wait()


def test_a_missing_rllib_is_skipped_with_the_way_to_install_it(monkeypatch):
    from multigpu_tf.benchmark._peers.rllib import TowerStack

    monkeypatch.setitem(sys.modules, "ray.rllib.policy.dynamic_tf_policy", None)
    with pytest.raises(Skipped, match=r"pip install \".\[peers\]\""):
        TowerStack(Workload.named("policy"), 2)


@pytest.mark.skipif(not shutil.which("ss"), reason="needs iproute2")
def test_the_multi_worker_peer_listens_on_loopback_only():
    addresses = free_addresses(2)
    shared = {"workload": Workload("policy", 2, 2, 1), "towers": 1, "addresses": addresses}
    ranks = [dict(shared, rank=rank) for rank in range(2)]
    with contextlib.closing(Remote("_peers.strategies.MultiWorkerMirrored", ranks, 200)) as remote:
        remote.wait()
        listeners = subprocess.check_output(["ss", "-ltn"], text=True, timeout=60)
    for address in addresses:
        assert address.replace("127.0.0.1", "%lo") in listeners
