"""What can be shown of the GPU paths without a GPU: the graph that is built for eight."""

import collections

import numpy as np
import pytest
from tensorflow.python.framework import kernels

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.support import IS_V1, v1, weight

pytestmark = pytest.mark.usefixtures("graph")
GPUS = [f"/gpu:{index}" for index in range(8)]
DATA = {
    "image": np.zeros((4, 6, 6, 3), np.uint8),
    "label": np.zeros(4, np.int32),
    "keep": np.zeros(4, bool),
    "x": np.zeros((4, 5), np.float32),
}
SHAPES = {"kernel": [3, 3, 3, 5], "shared": [5, 5], "bias": [5]}
# TensorFlow runs these itself, with no kernel lookup by dtype.
PLUMBING = {"Enter", "Exit", "Merge", "NextIteration", "Switch", "NoOp"}


def model(norm=lambda hidden: hidden):
    def tower(shard):
        kernel, shared, bias = (weight(name, shape, np.float32) for name, shape in SHAPES.items())
        image = v1.cast(shard["image"], v1.float32) / 255
        hidden = v1.reduce_mean(v1.nn.conv2d(image, kernel, [1] * 4, "SAME"), [1, 2]) + shard["x"]
        logits = v1.matmul(v1.tanh(norm(v1.matmul(hidden, shared))), shared) + bias
        losses = v1.nn.sparse_softmax_cross_entropy_with_logits(
            labels=shard["label"], logits=logits
        )
        return {"loss": v1.reduce_mean(losses), "kept": mg.Mean(losses, shard["keep"])}

    return tower


def step_ops(tower=None, feed="staged", **options):
    """The ops of a step, alone or in the loop."""
    trainer = mg.Trainer(
        tower or model(), v1.train.AdamOptimizer(), DATA, 64, GPUS, feed=feed, **options
    )
    program = trainer._program
    if feed == "staged":
        return walk.ancestors([program.step.record, program.supply._put])
    return walk.ancestors([*program.first_loop.results, program.supply._fill])


def device(op):
    """Where the op will run: one that takes a variable's handle goes to the variable."""
    for tensor in op.inputs:
        if tensor.dtype == v1.resource and walk.variable_behind(tensor) is not None:
            return walk.variable_behind(tensor).device.upper()[-5:]
    return op.device.upper()[-5:]


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_forward_and_backward_ops_sit_on_their_towers_device(feed):
    ops = [op for op in step_ops(feed=feed) if op.type not in {"ReadVariableOp", *PLUMBING}]
    for index in range(1, 8):
        mine = [op for op in ops if f"tower_{index}/" in op.name]
        assert {"Conv2D", "Conv2DBackpropFilter"} <= {op.type for op in mine}
        assert {device(op) for op in mine} == {f"GPU:{index}"}
    heavy = collections.Counter(
        device(op) for op in ops if op.type.startswith(("Conv2D", "MatMul"))
    )
    assert heavy == {f"GPU:{index}": 8 for index in range(8)}


def kernels_for(op_type):
    return kernels.get_registered_kernels_for_op(op_type).kernel


def has_gpu_kernel(op):
    def allows(constraint):
        value = op.get_attr(constraint.name)
        dtypes = value if isinstance(value, list) else [value]
        return all(d.as_datatype_enum in constraint.allowed_values.list.type for d in dtypes)

    return any(
        kernel.device_type in ("GPU", "DEFAULT") and all(map(allows, kernel.constraint))
        for kernel in kernels_for(op.type)
    )


def lists_gpu_kernels():
    return not IS_V1 and any(k.device_type == "GPU" for k in kernels_for("MatMul"))


@pytest.mark.skipif(not lists_gpu_kernels(), reason="this TensorFlow build lists no GPU kernels")
@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"method": "concat"},
        {"method": "nccl"},
        dict(accumulate=2, clip_norm=1, loss_scale="dynamic"),
    ],
)
def test_every_op_on_a_gpu_has_a_kernel(feed, options):
    norm = (
        (lambda hidden: hidden)
        if "method" in options
        else (lambda h: mg.sync_batch_norm(h, name="bn"))
    )
    ops = [op for op in step_ops(model(norm), feed, **options) if device(op).startswith("GPU")]
    assert len(ops) > 500
    assert ("NcclAllReduce" in {op.type for op in ops}) == (options.get("method") == "nccl")
    assert {(op.type, op.name) for op in ops if not has_gpu_kernel(op)} == set()


def test_the_kernel_check_can_fail():
    assert not has_gpu_kernel(v1.strings.length(["a"]).op)


def variables_in(tensor):
    """The model's variables whose values ``tensor`` holds, plain or packed."""
    ops = walk.ancestors([tensor], lambda op: op.type in ("ConcatV2", "Reshape", "ReadVariableOp"))
    read = [walk.variable_behind(op.inputs[0]) for op in ops if op.type == "ReadVariableOp"]
    return [variable.name for variable in read if variable.name in SHAPES]


@pytest.mark.parametrize("feed", ["staged", "resident"])
@pytest.mark.parametrize("method", ["add_n", "packed"])
def test_only_shards_variables_gradients_and_outputs_cross_once_each(feed, method):
    ops = step_ops(feed=feed, method=method)
    crossing = {
        (tensor.name, device(op)): tensor
        for op in ops
        for tensor in op.inputs
        if tensor.dtype != v1.resource and device(op) != device(tensor.op)
    }
    parameters = sum(np.prod(shape) for shape in SHAPES.values())
    for home in (f"GPU:{index}" for index in range(1, 8)):
        arriving = [tensor for (_, target), tensor in crossing.items() if target == home]
        scalars = [tensor for tensor in arriving if tensor.shape.ndims == 0]
        assert len(scalars) <= 2  # the batch's row count, or the step's index
        reads = [tensor for tensor in arriving if variables_in(tensor)]
        assert sorted(name for tensor in reads for name in variables_in(tensor)) == sorted(SHAPES)
        assert len(reads) == 1  # small ones are packed
        inputs = [t for t in arriving if t.shape.ndims != 0 and not variables_in(t)]
        assert [tensor for tensor in inputs if "mg_input" not in tensor.name] == []
        assert len(inputs) == len(DATA) + (feed == "resident")  # the columns, and the row numbers

        leaving = [tensor for tensor in crossing.values() if device(tensor.op) == home]
        gradients = [tensor.shape.num_elements() for tensor in leaving if tensor.shape.ndims != 0]
        assert (sum(gradients), len(gradients)) == (parameters, 1 if method == "packed" else 3)
        assert len(leaving) - len(gradients) == 3  # the loss; the Mean's sum and weight
