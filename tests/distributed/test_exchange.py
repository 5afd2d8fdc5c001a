"""Buckets that overlap the backward pass, and ``compress``."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.distributed.ranks import on_ranks
from tests.distributed.test_rows import bytes_received
from tests.distributed.test_training import agreed_weights, global_batches, start
from tests.support import assert_same_weights, sgd, train_plainly, v1, weight

WIDTH, LAYERS = 512, 4


def deep(shard):
    hidden = shard["x"]
    for layer in range(LAYERS):
        kernel = weight(f"w{layer}", [WIDTH, WIDTH], np.float32)
        hidden = v1.tanh(v1.matmul(hidden, kernel) / 10)
    return v1.reduce_mean(v1.square(hidden - 1))


def rows(count, seed):
    return {"x": np.random.RandomState(seed).normal(size=(count, WIDTH)).astype(np.float32)}


@pytest.mark.parametrize("whole_batch", [False, True])
@on_ranks(2)
def test_the_last_layers_gradient_leaves_before_the_first_layers_exists(group, whole_batch):
    inputs = {"x": v1.placeholder(v1.float32, [None, WIDTH])}
    towers = mg.Towers(deep, inputs, group=group, whole_batch=whole_batch)
    products = [
        sum(op.type == "MatMul" for op in walk.ancestors([gradient]))
        for gradient, _ in towers.gradients()
    ]
    assert len(set(products)) == LAYERS and products == sorted(products, reverse=True)


@pytest.mark.parametrize("whole_batch", [False, True])
@on_ranks(2)
def test_biases_that_the_towers_pack_together_hold_up_no_bucket(group, whole_batch):
    def with_biases(shard):
        hidden = shard["x"]
        for layer in range(12):
            kernel = weight(f"w{layer}", [hidden.shape.as_list()[1], 256], np.float32)
            hidden = v1.tanh(v1.matmul(hidden, kernel) + weight(f"b{layer}", [256], np.float32))
        return v1.reduce_mean(hidden)

    inputs = {"x": v1.placeholder(v1.float32, [None, WIDTH])}
    towers = mg.Towers(with_biases, inputs, group=group, whole_batch=whole_batch)
    needed = walk.ancestors([gradient for gradient, _ in towers.gradients()])
    products = [
        sum(op.type == "MatMul" for op in walk.ancestors([collective.inputs[0]]))
        for collective in needed
        if collective.type.startswith("Collective")
        and collective.inputs[0].shape.num_elements() > 256
    ]
    assert len(set(products)) == len(products) > 2


@pytest.mark.parametrize("whole_batch", [False, True])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@on_ranks(2)
def test_compress_halves_the_bytes_and_only_rounds(group, dtype, whole_batch):
    parts = [rows(9, 0), rows(5, 1)]

    def train(compress):
        with v1.Graph().as_default():
            options = dict(group=group, compress=compress, whole_batch=whole_batch)
            trainer = mg.Trainer(deep, sgd(), parts[0], 8, **options)
            with start(group) as sess:
                group.barrier()
                before = bytes_received()
                group.barrier()
                trainer.fit(sess, parts[group.rank], shuffle=False)
                count = bytes_received() - before
                group.barrier()
                return agreed_weights(group, sess), count

    (exact, all_bytes), (rounded, fewer) = train(None), train(dtype)
    assert 0.49 < fewer / all_bytes < 0.52
    expected = train_plainly(deep, sgd(), global_batches(parts, 8))
    assert_same_weights(exact, expected, 1e-6)
    assert_same_weights(rounded, expected, 1e-5)
    assert any((rounded[name] != exact[name]).any() for name in exact)


@pytest.mark.parametrize("accumulate", [1, 4])
@on_ranks(2)
def test_an_update_in_the_loop_takes_one_exchange(group, accumulate):
    def tower(shard):
        w = weight("w", [WIDTH, 2], np.float32)
        return v1.reduce_mean(v1.square(v1.matmul(shard["x"], w))) + v1.nn.l2_loss(w)

    parts = [rows(16, 0), rows(16, 1)]
    trainer = mg.Trainer(tower, sgd(0.01), parts[0], 4, group=group, accumulate=accumulate)
    ops = walk.ancestors(trainer._program.first_loop.results)
    assert sum(op.type.startswith("Collective") for op in ops) == 1
    with start(group) as sess:
        group.barrier()
        before = bytes_received()
        group.barrier()
        history = trainer.fit(sess, parts[group.rank], shuffle=False)
        count = bytes_received() - before
        group.barrier()
        weights = agreed_weights(group, sess)
    assert history.steps == 8 // accumulate
    # There is room for what a fit sends as it starts, but not for an exchange for each batch.
    assert count < (history.steps + 1) * 2.2 * weights["w"].nbytes, count / weights["w"].nbytes
    expected = train_plainly(tower, sgd(0.01), global_batches(parts, 4 * accumulate))
    assert_same_weights(weights, expected, 1e-6)


def test_compress_takes_only_half_precision_types():
    with v1.Graph().as_default(), pytest.raises(ValueError, match="compress.*bfloat16"):
        mg.Trainer(deep, sgd(), rows(1, 0), 8, 1, compress="int8")
