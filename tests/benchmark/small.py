"""The race's larger models at a size for tests, and models as a user would write them."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.benchmark._models.recommender import Recommender
from multigpu_tf.benchmark._models.resnet import ResNet
from multigpu_tf.benchmark._models.sequences import Lstm, Transformer
from multigpu_tf.benchmark._workloads import Workload

v1 = tf.compat.v1

TABLE_ROWS = 53
SIZES = dict(width=8, batch_size=6, steps=1)
SMALL = {
    "resnet": ResNet((6, 6, 3), 10, blocks=(0, 1), **SIZES),
    "transformer": Transformer(3, 11, layers=1, **SIZES),
    "lstm": Lstm(3, 11, **SIZES),
    "recommender": Recommender(TABLE_ROWS, history=3, **SIZES),
}


class Small(Workload):
    @property
    def network(self):
        return SMALL[self.model]


def apart(function, *arguments):
    """The result of a call in a new process, whose TensorFlow has not chosen its devices yet."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tensorflow"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def trainer_of(layers, devices, batch_size, **options):
    def tower(shard):
        return tf.reduce_mean(tf.square(layers(shard["x"], v1.get_variable("w", [256, 256]))))

    batch = {"x": np.ones((1, 256), np.float32)}
    optimizer = v1.train.GradientDescentOptimizer(1e-3)
    return mg.Trainer(tower, optimizer, batch, batch_size, devices, **options), batch


def one_matrix(devices, batch_size):
    return trainer_of(tf.matmul, devices, batch_size)


def centred(devices, batch_size, group=None):
    def layers(x, w):
        return (x @ w - tf.reduce_mean(x @ w, 0)) @ w

    return trainer_of(layers, devices, batch_size, group=group)


def five_trips(devices, batch_size):
    def loop(x, w):
        w = tf.identity(w)
        return tf.while_loop(lambda i, _: i < 5, lambda i, h: (i + 1, h @ w), (0, x))[1]

    return trainer_of(loop, devices, batch_size)


def no_batch(devices, batch_size):
    return None
