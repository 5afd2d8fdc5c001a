"""What crosses between GPUs, and to the host, counted in the graphs that ran."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.oracle import normal, parallel, session
from tests.partition.test_normalization_costs import transfers
from tests.support import GPUS, devices, sgd, v1, weight

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.skipif(GPUS < 4, reason="needs GPUs")]


def traced(fetches, feed, towers=4):
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
    metadata = v1.RunMetadata()
    with session(towers) as sess:
        sess.run(fetches, feed, options, metadata)
    return metadata


def copies(metadata, source, destination):
    """The tensors that one kind of device sends another. A control signal is no copy."""
    nodes = [node for graph in metadata.partition_graphs for node in graph.node]
    constants = {node.name for node in nodes if node.op == "Const"}
    return [
        node.input[0]
        for node in nodes
        if node.op == "_Send" and node.input[0] not in constants and source in node.device
        for receiver in [node.attr["recv_device"].s.decode()]
        if destination in ("CPU" if receiver == node.device else receiver)
    ]


def large_bytes(metadata, source, destination):
    sizes = {
        f"{node.node_name}:{each.slot}": each.tensor_description.allocation_description
        for device in metadata.step_stats.dev_stats
        for node in device.node_stats
        for each in node.output
    }

    names = copies(metadata, source, destination)
    found = [sizes.get(name if ":" in name else f"{name}:0") for name in names]
    return sum(each.requested_bytes for each in found if each and each.requested_bytes > 1000)


def host_traffic(metadata):
    """The bytes of large tensors that the host sends, and those that it receives."""
    return large_bytes(metadata, "CPU", "GPU"), large_bytes(metadata, "GPU", "CPU")


@pytest.mark.parametrize("rows", [None, 64])
@pytest.mark.parametrize("is_computed", [False, True])
def test_each_row_goes_up_once(rows, is_computed):
    raw = v1.placeholder(v1.float32, [rows, 100])
    x = raw / 255 if is_computed else raw
    total, data = parallel(v1.reduce_sum(v1.sin(x)), [x], 2), np.ones((64, 100), np.float32)
    assert host_traffic(traced(total, {raw: data}, 2)) == (data.nbytes, 0)


def test_seeded_dropout_reads_no_shape_back():
    v1.set_random_seed(1)
    x = hidden = v1.placeholder(v1.float32, [None, None, 32])
    for name in "ab":
        hidden = v1.nn.dropout(hidden * weight(name, [32], np.float32), rate=0.5)
    step = parallel(sgd().minimize(v1.reduce_mean(hidden)), [x], 4)
    assert len(copies(traced(step, {x: normal(8, 3, 32)}), "GPU", "CPU")) <= 2


def block(hidden, layer):
    def dense(x, name, size):
        kernel = weight(f"{name}{layer}", [int(x.shape[-1]), size], np.float32)
        return v1.tensordot(x, kernel, 1) + weight(f"{name}_bias{layer}", [size], np.float32)

    def normed(x, name):
        mean, variance = v1.nn.moments(x, [2], keepdims=True)
        scale, offset = (weight(f"{name}_{part}{layer}", [32], np.float32) for part in "so")
        return (x - mean) * v1.rsqrt(variance + 1e-5) * scale + offset

    queries, keys, values = v1.split(dense(normed(hidden, "first"), "qkv", 96), 3, 2)
    hidden += dense(v1.nn.softmax(v1.matmul(queries, keys, transpose_b=True)) @ values, "o", 32)
    return hidden + dense(v1.nn.relu(dense(normed(hidden, "second"), "up", 64)), "down", 32)


def test_a_transformers_small_variables_travel_packed():
    x = v1.placeholder(v1.float32, [None, 6, 32])
    loss = v1.reduce_mean(v1.square(block(block(x, 0), 1)))
    step = parallel(v1.train.AdamOptimizer().minimize(loss), [x], 4)
    assert len(v1.trainable_variables()) == 24
    assert len(copies(traced(step, {x: normal(8, 6, 32)}), "GPU", "GPU")) <= 72


def convolutions(x, layers):
    for layer in range(layers):
        x = v1.nn.conv2d(x, weight(f"kernel{layer}", [3, 3, 8, 8], np.float32), 1, "SAME")
        scale, offset = (weight(f"{name}{layer}", [8], np.float32) for name in "so")
        x = v1.nn.relu(v1.nn.fused_batch_norm(x, scale, offset)[0])
    return sgd().minimize(v1.reduce_mean(x))


def test_one_gpu_keeps_fused_batch_norm():
    x = v1.placeholder(v1.float32, [None, 16, 16, 8])
    step, feed = convolutions(x, 3), {x: normal(8, 16, 16, 8)}
    ours, theirs = (
        sorted(node.op for graph in traced(each, feed, 1).partition_graphs for node in graph.node)
        for each in (mg.parallelize(step, [x], devices(1)), step)
    )
    assert ours == theirs and ours.count("FusedBatchNormV3") == 3


def test_batch_norm_takes_four_dependent_transfers_a_layer():
    def depth(layers):
        with v1.Graph().as_default():
            x = v1.placeholder(v1.float32, [None, 16, 16, 8])
            step = parallel(convolutions(x, layers), [x], 4)
            return transfers(traced(step, {x: normal(8, 16, 16, 8)}))[1]

    assert 0 < depth(3) - depth(2) <= 4
