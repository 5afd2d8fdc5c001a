"""What a normalization over the rows sends and reads, counted in the graphs that ran."""

import functools

import numpy as np
import pytest

from multigpu_tf._tf import compat
from tests.partition.oracle import assert_same, control_flow, normal, parallel, session
from tests.support import IS_V1, v1, weight

pytestmark = pytest.mark.usefixtures("graph", "as_without_onednn")
TOWERS = 4


@pytest.fixture
def as_without_onednn(monkeypatch):
    """Large images are then compiled on any processor."""
    monkeypatch.setattr(compat, "uses_onednn", lambda: False)


def fused(x, scale, offset):
    return v1.nn.fused_batch_norm(x, scale, offset)[0]


def unfused(x, scale, offset):
    return v1.nn.batch_normalization(x, *v1.nn.moments(x, [0, 1, 2]), offset, scale, 1e-3)


def in_branch(norm, x, scale, offset):
    is_training = v1.placeholder_with_default(True, [])
    return v1.cond(is_training, lambda: norm(v1.sin(x), scale, offset), lambda: x)


def traced(layers, norm, shape, dtype=np.float32):
    """A forward and backward pass through ``layers`` normalizations."""
    with v1.Graph().as_default():
        x = hidden = v1.placeholder(dtype, shape)
        for layer in range(layers):
            scale, offset = (weight(f"{name}{layer}", shape[-1:], dtype) for name in "so")
            hidden = v1.tanh(norm(hidden, scale, offset))
        gradients = v1.gradients(v1.reduce_sum(hidden), [x, *v1.trainable_variables()])
        spread, metadata = parallel(gradients, [x], TOWERS), v1.RunMetadata()
        options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
        with session(TOWERS) as sess:
            sess.run(spread, {x: normal(*shape)}, options, metadata)
    return metadata


def transfers(metadata):
    """How many tensors cross between devices, and the most that wait for each other in turn."""
    nodes = {node.name: node for graph in metadata.partition_graphs for node in graph.node}
    sends = {n.attr["tensor_name"].s: n for n in nodes.values() if n.op.endswith("Send")}

    @functools.lru_cache(maxsize=None)
    def depth(name):
        node = nodes[name]
        if node.op.endswith("Recv") and node.attr["tensor_name"].s in sends:
            return 1 + depth(sends[node.attr["tensor_name"].s].name)
        return max((depth(each.lstrip("^").split(":")[0]) for each in node.input), default=0)

    return np.array([len(sends), max(map(depth, nodes))])


def cost_of_a_layer(*arguments):
    return transfers(traced(2, *arguments)) - transfers(traced(1, *arguments))


@pytest.mark.parametrize("side", [2, 32], ids=["small", "large"])
def test_fused_batch_norm_sends_one_tensor_each_way_in_each_pass(side):
    copies, depth = cost_of_a_layer(fused, [8, side, side, 4])
    assert (copies, depth) == (4 * (TOWERS - 1), 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_moments_take_one_exchange_in_each_pass(dtype):
    assert cost_of_a_layer(unfused, [8, 2, 2, 4], dtype)[1] == 4


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("norm", [fused, unfused])
def test_a_branch_adds_no_exchange(norm, version):
    with control_flow(version):
        assert cost_of_a_layer(functools.partial(in_branch, norm), [8, 2, 2, 4])[1] == 4


@pytest.mark.skipif(IS_V1, reason="it has no XLA")
def test_compiled_batch_norm_moves_eight_tensors_where_the_fused_kernels_move_five():
    shape = [8, 32, 32, 4]
    metadata = traced(1, lambda x, *weights: fused(v1.sin(x), *weights), shape)
    is_large = {
        (stats.node_name, output.slot): len(output.tensor_description.shape.dim) == 4
        for device in metadata.step_stats.dev_stats
        for stats in device.node_stats
        for output in stats.output
    }
    moved = 0
    for node in (node for graph in metadata.partition_graphs for node in graph.node):
        if node.name.startswith("tower_1/") and "FusedBatchNorm" in node.name:
            if not node.op.endswith(("Send", "Recv")):
                edges = [each.partition(":") for each in [node.name, *node.input]]
                moved += sum(is_large.get((name, int(slot or 0)), 0) for name, _, slot in edges)
    assert moved == 8


@pytest.mark.parametrize("dtype, mean", [(np.float32, 1e4), (np.float64, 1e9)])
def test_moments_keep_the_variance_under_a_large_mean(dtype, mean):
    x = v1.placeholder(dtype, [None, 5, 3])
    spread = parallel(v1.nn.moments(x, [0, 1])[1], [x])
    with session() as sess:
        for rows in (50, 2):
            values = normal(rows, 5, 3, dtype=dtype) + dtype(mean)
            expected = (values.astype(np.float64) - mean).var((0, 1))
            np.testing.assert_allclose(sess.run(spread, {x: values}), expected, rtol=2e-5)


@pytest.mark.parametrize("version", [1, 2])
def test_moments_in_a_loop_and_a_branch(version):
    x = v1.placeholder(v1.float64, [None, 2, 2, 3])
    scale, offset = weight("scale", [3]), weight("offset", [3])

    def body(i, hidden):
        return i + 1, unfused(v1.sin(hidden), scale, offset)

    with control_flow(version):
        last = v1.while_loop(lambda i, _: i < 2, body, [0, in_branch(unfused, x, scale, offset)])[1]
        fetches = [last, v1.gradients(v1.sin(last), [x, scale, offset])]
    assert_same(fetches, [x], [{x: normal(rows, 2, 2, 3)} for rows in (7, 2)])


def test_a_mean_of_differences_from_a_constant_keeps_its_infinity():
    x = v1.placeholder(v1.float32, [None, 1])
    assert_same(v1.reduce_mean(v1.square(x - 2), 0), [x], [{x: [[1], [np.inf], [3]]}])
