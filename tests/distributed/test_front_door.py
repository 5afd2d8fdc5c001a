"""One unedited program on several ranks."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.distributed.ranks import Ranks, on_ranks
from tests.distributed.test_launchers import (
    MPICH,
    OPEN_MPI,
    TORCHRUN,
    mpich,
    open_mpi,
    slurm,
    torchrun,
)
from tests.partition.oracle import assert_close
from tests.session.both import fed, started, training
from tests.session.launching import python
from tests.support import v1


@pytest.mark.parametrize("rows", [None, 7])
@on_ranks(2)
def test_each_rank_computes_its_part_of_the_whole_batch(group, rows):
    step = training(rows)[-1]

    def results(sess):
        with started(sess):
            outputs = [sess.run([step, "loss:0", "hidden:0"], fed())[1:] for _ in range(2)]
            return outputs, mg.get_weights(sess)

    ours = mg.Session(group=group)
    assert_close(results(ours), results(v1.Session()))
    (plan,) = ours.plans
    assert plan.share > 0.9 and "4 tower" in str(plan)


def feed_own_rows(rank):
    group = mg.distributed.current()
    with v1.Graph().as_default():
        step = training()[-1]
        sess = started(mg.Session(group=group))
        before = mg.get_weights(sess)
        with pytest.raises(v1.errors.InvalidArgumentError, match="batches differ.*y:0"):
            sess.run(step, {**fed(), "y:0": np.full(7, rank)})
        assert_close(mg.get_weights(sess), before)


def test_ranks_whose_batches_differ_raise_before_any_update():
    with Ranks(2) as ranks:
        ranks.join().run(feed_own_rows)


# Nothing in it is seeded, and its last line shows whether the steps were one device's.
PROGRAM = """
import os, numpy as np, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
data = tf.data.Dataset.from_tensor_slices(np.random.normal(size=(20, 3))).shuffle(20).repeat()
x = tf.data.make_one_shot_iterator(data.batch(5, drop_remainder=True)).get_next()
w, noise = tf.get_variable("w", [3, 1], tf.float64), tf.placeholder(tf.float64, [5, 1])
loss = tf.reduce_mean((x - tf.reduce_mean(x, 0) + 1) @ w * noise)
tf.summary.scalar("loss", loss)
step = tf.train.GradientDescentOptimizer(1.0).minimize(loss, tf.train.create_global_step())
with tf.train.MonitoredTrainingSession(checkpoint_dir="run", save_summaries_steps=1) as sess:
    expected = sess.run_step_fn(lambda step_context: step_context.session.run(w))
    for _ in range(4):
        factors = np.random.normal(size=(5, 1))
        rows = sess.run([step, x], {noise: factors})[1]
        expected = expected - (rows - rows.mean(0) + 1).T @ factors / 5
np.save(f"{os.getpid()}.npy", [expected, tf.train.load_variable("run", "w")])
"""


@pytest.mark.parametrize(
    "launcher",
    [
        pytest.param(OPEN_MPI, marks=open_mpi, id="Open MPI"),
        pytest.param(MPICH, marks=mpich, id="MPICH"),
        pytest.param(f"{TORCHRUN} --nproc-per-node=2", marks=torchrun, id="torchrun"),
        pytest.param("srun -N2 -n2", marks=slurm, id="SLURM"),
    ],
)
def test_the_same_command_under_a_launcher(launcher, tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    said = python(tmp_path, "-m", "multigpu_tf", "train.py", under=launcher.split()).stderr
    assert said.count("was spread: 4 of") == 2, said
    (first, saved), (second, _) = map(np.load, tmp_path.glob("*.npy"))
    assert_close([second, saved], [first, first])
    (events,) = (tmp_path / "run").glob("events.*")
    values = [v.tag for each in v1.train.summary_iterator(str(events)) for v in each.summary.value]
    assert values.count("loss") == 4
