"""The loop on streams, and on arrays that do not stay on the devices."""

import threading

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._data import blocks
from tests.core.ways import needs_xla
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.timeout(120)]
STAGED = "the loop, on staged runs"


def momentum():
    return v1.train.MomentumOptimizer(0.01, 0.9)


@pytest.mark.parametrize("seed", range(6))
def test_a_stream_of_full_odd_and_bad_batches(monkeypatch, tmp_path, seed):
    rng = np.random.RandomState(seed)
    size, towers, accumulate = int(rng.choice([2, 5])), int(rng.randint(1, 4)), 1 + seed % 2
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 72 * size * int(rng.randint(1, 9)))
    stream = [table(size if rng.rand() < 0.9 else rng.randint(1, 8), i) for i in range(81)]
    for index in rng.choice(len(stream), 4):
        stream[index]["y"][0] = np.nan
    updates = [mg.concatenate(stream[at : at + accumulate]) for at in range(0, 81, accumulate)]
    good = [update for update in updates if np.isfinite(update["y"]).all()]
    options = dict(accumulate=accumulate, skip_nonfinite=True, jit=seed == 4)
    trainer = mg.Trainer(mlp, momentum(), stream[0], size, devices(towers), **options)
    with session(towers) as sess:
        history = trainer.fit(sess, stream, checkpoint_dir=tmp_path, checkpoint_every=11)
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, momentum(), good))
    assert history.path.startswith(STAGED)
    assert (history.steps, history.skipped) == (len(good), len(updates) - len(good))


@pytest.mark.parametrize("names", [["/cpu:0"], ["/cpu:1", "/cpu:0", "/cpu:1"]])
@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=needs_xla)])
def test_arrays_in_many_blocks(monkeypatch, names, jit):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 72 * 5 * 10)
    data = table(203)
    trainer = mg.Trainer(mlp, momentum(), data, 5, names, feed="staged", jit=jit)
    with v1.Session(config=mg.session_config(names)) as sess:
        sess.run(v1.global_variables_initializer())
        assert trainer.fit(sess, data, 2, seed=1).path.startswith(STAGED)
        assert_same_weights(
            mg.get_weights(sess), train_plainly(mlp, momentum(), batches(data, 5, 2, 1))
        )


def test_a_stream_that_waits_for_each_steps_weights():
    def stream():
        for step in range(20):
            while mg.get_weights(sess)["w"] != 1 - step:
                threading.Event().wait(0.001)
            yield column([1, 1])

    trainer = mg.Trainer(linear, sgd(), column([1]), 2, devices(2))
    with session(2) as sess:
        history = trainer.fit(sess, stream)
    assert history.steps == 20 and history.path.startswith(STAGED)


@pytest.mark.parametrize("read_ahead, most", [(None, 3 * 5), (4, 4)])
def test_reading_ahead_is_bounded(monkeypatch, read_ahead, most):
    def stream():
        for step in range(300):
            leads.append(step - (1 - mg.get_weights(sess)["w"]))
            yield column([1, 1])

    leads = []
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 16 * 5)
    trainer = mg.Trainer(linear, sgd(), column([1]), 2, devices(2))
    with session(2) as sess:
        assert trainer.fit(sess, stream, read_ahead=read_ahead).steps == 300
    assert max(leads) <= most


def test_each_device_gets_only_its_own_rows():
    trainer = mg.Trainer(linear, sgd(), column([1]), 5, ["/cpu:0", "/cpu:1"])
    planner = blocks.Blocks(trainer._program.resident, 2)
    x, *wanted = planner.values([column(range(5)), column(range(5, 10))], 2)
    assert [x[rows].tolist() for rows in wanted] == [[0, 1, 2, 5, 6, 7], [3, 4, 8, 9]]


def test_a_stream_of_other_sizes_says_why_it_ran_step_by_step():
    trainer = mg.Trainer(linear, sgd(), column([1]), 2, devices(2))
    with session(2) as sess:
        path = trainer.fit(sess, [column([1, 1, 1])] * 3).path
        assert mg.get_weights(sess)["w"] == -2
    assert path.startswith("single steps") and "batch_size" in path
