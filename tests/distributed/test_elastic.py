"""Shared data, a resume on other ranks, and signals."""

import os
import signal

import numpy as np
import pytest
from numpy.testing import assert_allclose

import multigpu_tf as mg
from multigpu_tf import distributed
from tests.distributed.ranks import TWO_CPUS, Died, Ranks, on_ranks
from tests.distributed.test_training import adam, agreed_weights, start
from tests.support import assert_same_weights, batches, mlp, session, table, train_plainly, v1

DATA = table(43)


def as_kind(kind):
    if kind == "stream":
        return lambda: batches(DATA, 8)
    return v1.data.Dataset.from_tensor_slices(DATA).batch(8) if kind == "data set" else DATA


@pytest.mark.parametrize("kind", ["resident", "staged", "stream", "data set", "single steps"])
@on_ranks(2, 4)
def test_shared_data_is_taken_in_one_devices_order(group, kind):
    def tower(shard):
        return {**mlp(shard), "rows": mg.Sum(v1.ones_like(shard["y"]))}

    data, is_stream = as_kind(kind), kind in ("stream", "data set")
    trainer = mg.Trainer(
        tower,
        adam(),
        DATA,
        8,
        group=group,
        feed=kind if kind in ("resident", "staged") else "auto",
    )
    feed_dict = (lambda step: {}) if kind == "single steps" else None
    with start(group) as sess:
        history = trainer.fit(
            sess, data, 2, seed=3, validation=data, feed_dict=feed_dict, shared_data=True
        )
        weights = agreed_weights(group, sess)
    assert history["rows"] == history["val_rows"] == [43, 43] and history.examples == 86
    assert history.path.startswith("the loop") == (feed_dict is None)
    steps = batches(DATA, 8, 2, None if is_stream else 3)
    assert_same_weights(weights, train_plainly(mlp, adam(), steps))


@pytest.mark.parametrize("kind", ["arrays", "stream", "data set"])
@on_ranks(2)
def test_data_that_is_not_shared_is_an_error(group, kind):
    own = table(16, seed=group.rank)
    data = {
        "arrays": own,
        "stream": lambda: batches(own, 8),
        "data set": v1.data.Dataset.from_tensor_slices(own).batch(8),
    }[kind]
    trainer = mg.Trainer(mlp, adam(), DATA, 8, group=group)
    with start(group) as sess, pytest.raises(ValueError, match="must pass the same data"):
        trainer.fit(sess, data, shared_data=True)


@on_ranks(2)
def test_streams_of_each_ranks_own_do_not_resume_as_one(group, tmp_path):
    trainer = mg.Trainer(mlp, adam(), DATA, 8, group=group)
    with start(group) as sess:
        trainer.fit(sess, batches(table(20, group.rank), 4), max_steps=2, checkpoint_dir=tmp_path)
        with pytest.raises(ValueError, match=r"came in 2 part.*comes in 1"):
            trainer.fit(
                sess, batches(DATA, 8), checkpoint_dir=tmp_path, resume=True, shared_data=True
            )


def stateful(shard):
    """It has carried rows, a metric and dropout, all of which a resume must bring along."""
    state = v1.tanh(shard["state"] + shard["y"])
    kept = v1.nn.dropout(shard["x"], rate=0.2)
    recall = mg.Metric(v1.metrics.recall, shard["y"] > 0, state > 0)
    return {**mlp({"x": kept, "y": state}), "state": state, "recall": recall}


def train(rank, folder, stop=None, stateless=False):
    """``stop`` is a rank, a step, and the signal that the rank then sends itself."""

    def feed_dict(step):
        if (rank, step) == stop[:2]:
            os.kill(os.getpid(), stop[2])

    group = None if rank is None else distributed.current()
    with v1.Graph().as_default():
        v1.set_random_seed(1)
        options = {} if stateless else dict(whole_batch=True, carry={"state": np.float64(0)})
        trainer = mg.Trainer(
            mlp if stateless else stateful, adam(), DATA, 8, 2, group=group, **options
        )
        with session(2) if group is None else start(group) as sess:
            history = trainer.fit(
                sess,
                DATA,
                2,
                shuffle=stateless,
                seed=1,
                feed_dict=stop and feed_dict,
                checkpoint_dir=folder,
                checkpoint_every=4,
                resume=True,
                shared_data=True,
            )
            return history.steps, dict(history), mg.get_weights(sess)


def test_a_run_killed_on_three_ranks_resumes_on_two_and_in_one_process(tmp_path):
    with Ranks(3) as ranks:
        ranks.join(devices=TWO_CPUS).start(train, tmp_path / "run", (2, 5, signal.SIGKILL))
        kinds = list(map(type, ranks.outcomes()))
    assert kinds == [distributed.GroupError, distributed.GroupError, Died]
    with Ranks(2) as ranks:
        ranks.join().start(train, tmp_path / "run", (0, 9, signal.SIGKILL))
        assert isinstance(ranks.outcome(1), distributed.GroupError)
    steps, history, weights = train(None, tmp_path / "run")
    all_steps, expected_history, expected = train(None, tmp_path / "unbroken")
    assert (steps, all_steps) == (4, 12)
    assert_same_weights(weights, expected)
    for name, values in expected_history.items():
        assert_allclose(history[name], values, err_msg=name)


@pytest.mark.parametrize("victim", [0, 1])
def test_a_sigterm_to_any_rank_stops_all_at_one_step_and_saves_it(tmp_path, victim):
    with Ranks(2) as ranks:
        ranks.join().start(train, tmp_path, (victim, 1, signal.SIGTERM), True)
        assert list(map(type, ranks.outcomes())) == [Died, Died]
        assert ranks.exit_codes() == [-signal.SIGTERM] * 2
    steps, _, weights = train(None, tmp_path, stateless=True)
    assert 12 - steps in (2, 3)  # before the first regular checkpoint
    assert_same_weights(weights, train_plainly(mlp, adam(), batches(DATA, 8, 2, 1)))
