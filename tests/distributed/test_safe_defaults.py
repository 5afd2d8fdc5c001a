"""Metrics, sparse gradients, streams and checkpoints over ranks."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.distributed.ranks import on_ranks
from tests.distributed.test_training import start
from tests.safety.runs import from_zero, noting, numbers, saved, weight_of
from tests.safety.test_settings import clipping, looked_up
from tests.support import column, sgd, v1


def running_maximum(values):
    largest = v1.get_variable("largest", initializer=np.float64(0))
    return v1.identity(largest), largest.assign(v1.maximum(largest, v1.reduce_max(values)))


@pytest.mark.parametrize("whole_batch", [True, False])
@on_ranks(2)
def test_a_metric_that_is_no_sum(group, whole_batch):
    def tower(batch):
        x = batch["x"]
        return {
            "loss": from_zero(batch),
            "max": mg.Metric(running_maximum, x),
            "mean": mg.Metric(v1.metrics.mean, x),
        }

    data = column([[1, 4], [2, 9, 4]][group.rank])
    trainer = mg.Trainer(tower, sgd(), data, 2, group=group, whole_batch=whole_batch)
    with start(group) as sess:
        history, results = trainer.fit(sess, data), trainer.evaluate(sess, data)
    assert history["max"] == [results["max"]] == [9] and history["mean"] == [results["mean"]] == [4]


@pytest.mark.parametrize("whole_batch", [True, False])
@on_ranks(2)
def test_an_optimizer_sees_each_ranks_repeated_rows(group, whole_batch):
    data = {"id": np.int32([0, group.rank]), "x": np.float64([8, 2])}
    trainer = mg.Trainer(looked_up, clipping, data, 4, group=group, whole_batch=whole_batch)
    with start(group) as sess:
        trainer.fit(sess, data)
        assert weight_of(sess).tolist() == [-2.5, -0.5]


@pytest.mark.parametrize("is_single", [False, True])
@on_ranks(2)
def test_a_stream_that_uses_the_session_sees_every_update(group, is_single):
    def stream():
        for index in range(20):
            seen.extend([-weight_of(sess)] if index >= 8 and group.rank else [])
            yield column([1])

    trainer, seen = mg.Trainer(from_zero, sgd(), column([1]), 2, group=group), []
    with start(group) as sess:
        trainer.fit(sess, stream, feed_dict=(lambda _: {}) if is_single else None)
    assert seen == list(range(8, 20)) * group.rank


@pytest.mark.parametrize("shared", [False, True])
@on_ranks(2)
def test_a_shared_error_saves_and_a_shuffle_goes_on_with_each_row_once(group, tmp_path, shared):
    def on_epoch(_):
        if group.rank:
            raise KeyError("on one rank")

    seen = []
    rows = numbers(24) if shared else numbers(24).shard(2, group.rank)
    data = rows.shuffle(24).batch(4 if shared else 2)
    trainer = mg.Trainer(noting(seen), sgd(), data, 4, group=group)
    options = dict(checkpoint_dir=tmp_path, resume=True, shared_data=shared)
    with start(group) as sess:
        trainer.fit(sess, data, max_steps=2, **options)
    with start(group) as sess, pytest.raises((KeyError, RuntimeError), match="on one rank"):
        trainer.fit(sess, data, 2, on_epoch=on_epoch, **options)
    assert sorted(seen) == list(range(24)) and saved(tmp_path) == -sum(range(24)) / 4
