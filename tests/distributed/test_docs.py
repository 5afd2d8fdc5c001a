"""Runs the examples of docs/distributed.rst. test_launch.py runs the one that needs Ray."""

import os

import numpy as np
from numpy.testing import assert_allclose

import multigpu_tf as mg
from multigpu_tf import distributed
from tests.distributed.ranks import Ranks, free_port
from tests.doc_examples import code_blocks
from tests.support import v1

PAGE = "docs/distributed.rst"


def run_page(with_ray):
    """The names that the page's Python examples define."""
    names = {"__name__": "__docs__"}
    other_way = "distributed.join(" if with_ray else "distributed.launch("
    for block in code_blocks(PAGE):
        if other_way not in block:
            exec(block, names)
    return names


def own_loop(group, load, tower):
    rows = load(part=group.rank, of=group.size)
    with v1.Graph().as_default():
        feed = mg.StagedFeed(rows, group.share(256), group.devices)
        towers = mg.Towers(tower, feed, group=group)
        step = v1.train.GradientDescentOptimizer(0.1).apply_gradients(towers.gradients())
        with group.session() as sess:
            sess.run(v1.global_variables_initializer())
            group.broadcast_variables(sess)
            return list(feed.steps(sess, [towers.outputs["loss"], step], rows, epochs=3))[-1][0]


def mean_return(group, returns):
    return group.allreduce(np.mean(returns) if returns else None, weight=len(returns))


def run_as_rank(rank, directory, port):
    os.chdir(directory)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    names = run_page(with_ray=False)
    with distributed.join(devices=2) as group:
        mean = mean_return(group, [[], [1, 5]][rank])
        loss = own_loop(group, names["load"], names["tower"])
        return names["weights"], loss, names["existing_program"](group), mean


def test_the_examples_train_in_two_processes(tmp_path):
    with Ranks(2) as ranks:
        for weights, loss, losses, mean in ranks.run(run_as_rank, tmp_path, str(free_port())):
            assert_allclose(weights, [1, 2, 3], atol=0.01)
            assert loss < 1e-4 and losses[-1] < 1e-4 < losses[0] and mean == 3
