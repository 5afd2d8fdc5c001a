"""What ``plan`` says of a step's work, and of the bytes that cross in it."""

import os
import re

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.oracle import normal, parallel, session
from tests.support import GPUS, devices, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph")

ROWS, WIDTH = 512, 64
BATCH, KERNEL, ROW = 4 * ROWS * WIDTH, 4 * WIDTH * WIDTH, 4 * WIDTH  # in bytes


def step(between):
    x = v1.placeholder(v1.float32, [ROWS, WIDTH])
    first, second = (weight(name, [WIDTH, WIDTH], np.float32) for name in "ab")
    return sgd(0.01).minimize(v1.reduce_mean(v1.sin(between(x @ first) @ second))), x


def lookup(hidden):
    ids = v1.argmax(hidden, 1)
    return hidden * v1.nn.embedding_lookup(weight("table", [5000, WIDTH], np.float32), ids)


# With the rows that cross on four towers, in batches.
BETWEEN = {
    "row-wise": (v1.tanh, 0),
    "centered": (lambda h: h - v1.reduce_mean(h, 0), 0),
    "lookup": (lookup, 0),
    # There and back, and the same for the gradient.
    "gathered": (v1.cumsum, 4 * 3 / 4),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_rows_are_counted_apart_from_variables_and_gradients(name):
    between, batches = BETWEEN[name]
    train, x = step(between)
    found = mg.plan(train, [x], devices(4))
    weights = pytest.approx(3 * 2 * KERNEL + (name == "lookup") * BATCH * 3 / 4, rel=0.02)
    assert found.row_bytes == batches * BATCH
    assert (found.variable_bytes, found.gradient_bytes) == (weights, weights)
    assert found.sum_bytes == pytest.approx((name == "centered") * 4 * 3 * ROW, abs=50)


def test_nothing_crosses_on_one_tower():
    train, x = step(v1.cumsum)
    found = mg.plan(train, [x], devices(1))
    assert found.row_bytes == found.sum_bytes == found.variable_bytes == found.gradient_bytes == 0


def test_rows_against_rows_send_all_rows_to_each_tower():
    x = v1.placeholder(v1.float32, [ROWS, WIDTH])
    hidden = v1.tanh(x)
    found = mg.plan(v1.matmul(hidden, hidden, transpose_b=True), [x], devices(4))
    assert (found.share, found.row_bytes) == (1, (3 / 4 + 3) * BATCH)


def test_each_line_has_its_bytes_and_the_users_line(graph):
    x = v1.placeholder(v1.float32, [ROWS, WIDTH])
    result = v1.cumsum(x - v1.reduce_mean(x, 0)) @ weight("a", [WIDTH, WIDTH], np.float32)
    version = graph.version
    found = mg.plan(result, [x], devices(2))
    assert graph.version == version
    assert "131.1 kB of rows, 512 B of sums, 16.4 kB of variables and 0 B of grad" in str(found)
    lines = [re.sub(r"^\S+ |, made at .*test_plan.py:\d+", "", line) for line in found.exchanges]
    assert lines == [
        "(Sub): takes a sum over the towers (512 B)",
        "(Cumsum): takes all rows (65.5 kB)",
    ]
    (staying,) = found.on_one_device
    assert staying.endswith(": it combines rows (131.1 kB)")


def test_an_op_without_a_rule_is_named():
    x = v1.placeholder(v1.float32, [None])
    (line,) = mg.plan(v1.raw_ops.SerializeTensor(tensor=x * 2), [x], devices(2)).on_one_device
    assert re.search(r"\(SerializeTensor\).*it has no rule", line)


def test_gathering_rows_between_products_draws_the_warning():
    train, x = step(v1.cumsum)
    found = mg.plan(train, [x], devices(4))
    assert found.share < 0.8 and found.product_share == 1
    with pytest.warns(UserWarning, match=r"Only \d+% of the arithmetic.*Cumsum"):
        mg.parallelize(train, [x], devices(4))


def test_a_product_without_rows_lowers_both_shares():
    x, kernel = v1.placeholder(v1.float32, [WIDTH, WIDTH]), weight("a", [WIDTH] * 2, np.float32)
    found = mg.plan(x @ (kernel @ kernel), [x], devices(2))
    assert found.product_share == 0.5 <= found.share < 0.6


def test_a_sparse_update_does_not_lower_the_share():
    train, x = step(lookup)
    assert mg.plan(train, [x], devices(4)).share > 0.99


@pytest.mark.skipif("FAKE_GPUS_LIBRARY" not in os.environ or GPUS < 4, reason="counts real copies")
@pytest.mark.parametrize("name", BETWEEN)
def test_the_count_is_what_the_devices_copy(name):
    import fake_gpus

    train, x = step(BETWEEN[name][0])
    found, spread = mg.plan(train, [x], devices(4)), parallel(train, [x], 4)
    with session(4) as sess:
        _, before = fake_gpus.copies()["between_devices"]
        sess.run(spread, {x: normal(ROWS, WIDTH)})
        copied = fake_gpus.copies()["between_devices"][1] - before
    counted = found.row_bytes + found.sum_bytes + found.variable_bytes + found.gradient_bytes
    assert counted == pytest.approx(copied, rel=0.02)
