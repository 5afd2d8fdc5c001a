"""A large table's sparse gradient crosses between ranks as rows."""

import socket
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose

import multigpu_tf as mg
from multigpu_tf.distributed import _sockets
from tests.distributed.ranks import on_ranks
from tests.distributed.test_training import agreed_weights, global_batches, start
from tests.support import assert_same_weights, placeholders, sgd, train_plainly, v1, weight

ROWS = 20_000


def momentum():
    """It moves only the rows that a gradient lists, so a row too many or too few shows."""
    return v1.train.MomentumOptimizer(0.5, 0.9)


def embedded(shard):
    vectors = v1.gather(weight("table", [ROWS, 2]), shard["id"])
    return v1.reduce_mean(v1.square(vectors * weight("scale", [2]) - 1))


@pytest.mark.parametrize(
    "options", [dict(feed="resident"), dict(feed="staged", accumulate=2, jit=True)], ids=str
)
@on_ranks(2)
def test_uneven_ranks_equal_one_device(group, options):
    ids = [np.random.default_rng(rank).integers(0, 150, n) for rank, n in enumerate([290, 170])]
    parts = [{"id": np.where(each < 5, ROWS - 1, each).astype(np.int32)} for each in ids]
    trainer = mg.Trainer(embedded, momentum(), parts[0], 80, group=group, **options)
    with start(group) as sess:
        assert trainer.fit(sess, parts[group.rank], 2, seed=3).path.startswith("the loop")
        weights = agreed_weights(group, sess)
    steps = global_batches(parts, 80 * options.get("accumulate", 1), 2, 3)
    assert_same_weights(weights, train_plainly(embedded, momentum(), steps))


@on_ranks(4)
def test_any_number_of_rows_and_a_rank_that_does_not_use_the_table(group):
    def tower(shard):
        table, other = weight("table", [ROWS, 2]), weight("other", [])
        used = (
            v1.zeros_like(shard["id"], v1.float64)
            if group.rank == 3
            else v1.gather(table, shard["id"])[:, 0]
        )
        return mg.Sum(used + other)

    inputs = placeholders({"id": np.zeros(1, np.int64)})
    towers = mg.Towers(tower, inputs, group=group, whole_batch=False)
    (gradient,) = [g for g, variable in towers.gradients() if variable.op.name == "table"]
    with start(group) as sess:
        for counts in [(1, 0, 0, 1), (16, 17, 0, 0), (0, 0, 0, 2), (3, ROWS, 40, 1), (2, 2, 2, 2)]:
            ids = [np.arange(n)[::-1] for n in counts]
            found = sess.run(gradient, {inputs["id"]: ids[group.rank]})
            rows, uses = np.unique(np.concatenate(ids[:3]), return_counts=True)
            assert found.indices.tolist() == rows.tolist()
            assert_allclose(found.values, np.outer(uses, [1, 0]))


def bytes_received():
    """On this process's TCP connections. The offset is that of Linux's ``tcpi_bytes_received``."""
    return sum(
        struct.unpack_from("Q", found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 136), 128)[0]
        for _, found in _sockets._tcp_sockets()
    )


@on_ranks(2)
def test_a_step_that_touches_16_rows_sends_under_5_percent_of_the_table(group):
    def tower(shard):
        table = v1.get_variable("table", [100_000, 4], use_resource=True)
        return v1.reduce_mean(v1.square(v1.gather(table, shard["id"])))

    towers = mg.Towers(tower, {"id": v1.tile(v1.range(8) * 999 + group.rank, [1000])}, group=group)
    step = sgd().apply_gradients(towers.gradients())
    with start(group) as sess:
        sess.run(step)
        before = bytes_received()
        group.barrier()
        sess.run(step)
        assert 16 * 16 < bytes_received() - before < 0.05 * 100_000 * 16
