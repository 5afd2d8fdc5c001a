"""The programs behind ``stored/version_2``. Those files stand for folders that users already have.

The release that had that format wrote them, with ``python -m tests.core.stored_runs DIR``. They
are never regenerated.
"""

import sys

import numpy as np

import multigpu_tf as mg
from tests.support import devices, mlp, scalar, session, table, v1

X = np.float64([1, 10, 2, 20, 3, 30, 4, 40])


def running_sums(batch):
    state = batch["state"] + batch["x"]
    mean = mg.Metric(v1.metrics.mean, state)
    return {"loss": v1.reduce_mean(scalar() * state), "state": state, "mean": mean}


def carried(directory, **options):
    """Two epochs of four steps, with carried rows and a metric."""
    with v1.Graph().as_default():
        optimizer = v1.train.MomentumOptimizer(0.5, 0.5)
        first = {"state": np.float64(0)}
        trainer = mg.Trainer(running_sums, optimizer, {"x": X}, 2, devices(2), carry=first)
        with session(2) as sess:
            options.update(shuffle=False, checkpoint_dir=directory, resume=True)
            return trainer.fit(sess, {"x": X}, 2, **options), mg.get_weights(sess)


def shuffled():
    return v1.data.Dataset.from_tensor_slices(table(20)).shuffle(20, seed=1).batch(5)


def piped(directory, **options):
    """Three epochs of four steps, on a data set with a seeded shuffle."""
    with v1.Graph().as_default():
        data = shuffled()
        trainer = mg.Trainer(mlp, v1.train.AdamOptimizer(0.05), data, 5, devices(2))
        with session(2) as sess:
            options.update(checkpoint_dir=directory, resume=True)
            return trainer.fit(sess, data, 3, **options), mg.get_weights(sess)


if __name__ == "__main__":
    carried(f"{sys.argv[1]}/carried", max_steps=6)
    piped(f"{sys.argv[1]}/piped", max_steps=6)
