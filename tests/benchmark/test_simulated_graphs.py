"""From real graphs to the work that is simulated."""

import numpy as np
import pytest
import tensorflow as tf

from multigpu_tf.benchmark._simulate import capture, costs, runs
from multigpu_tf.benchmark._simulate.costs import Value
from multigpu_tf.benchmark._simulate.hardware import Hardware
from multigpu_tf.benchmark._simulate.partitions import Unrolled
from multigpu_tf.benchmark._simulate.predict import predict
from multigpu_tf.benchmark._simulate.runs import Run
from multigpu_tf.benchmark._simulate.step import Kernel, Step, Transfer
from tests.benchmark.small import SMALL, Small, apart

v1 = tf.compat.v1

# A millisecond for a product of two 10 x 10 matrices, and for sending one. Nothing else costs.
UNIT = Hardware(2e-6, 2e-6, np.inf, 0, link_speed=4e-4, link_us=0)


def flops(step):
    return sum(work.flops for work in step.work if isinstance(work, Kernel))


def traced(fetch, feed_dict, input_ops=(), variables=()):
    config = v1.ConfigProto(device_count={"CPU": 2, "GPU": 0})
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    options = v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE, output_partition_graphs=True)
    metadata = v1.RunMetadata()
    with v1.Session(config=config) as sess:
        sess.run(v1.global_variables_initializer())
        sess.run(fetch, feed_dict, options, metadata)
    functions = sess.graph.as_graph_def().library.function
    unrolled = Unrolled(
        metadata.partition_graphs, runs.read(metadata), input_ops, variables, functions
    )
    return Step(unrolled.work, ["CPU:0", "CPU:1"], 1, 1, sorted(unrolled.opaque))


def square(x, device):
    with tf.device(f"/cpu:{device}"):
        return tf.matmul(x, x)


@pytest.fixture
def x(graph):
    return v1.placeholder(tf.float32, [10, 10])


def milliseconds(fetch, x):
    return pytest.approx(predict(traced(fetch, {x: np.eye(10)}), UNIT).step_ms, abs=0.01)


def test_devices_work_at_once_unless_a_control_edge_forbids_it(x):
    first = square(x, 0)
    long = square(square(first, 0), 0)
    assert milliseconds([long.op, square(first, 1).op], x) == 3
    with tf.control_dependencies([long]):
        late = square(first, 1)
    assert milliseconds(late.op, x) == 4


def test_a_loop_across_devices_is_unrolled(x):
    def body(index, value):
        return index + 1, square(square(value, 1), 0)

    # Each trip is two products and two transfers, one after another.
    assert milliseconds(tf.while_loop(lambda i, _: i < 3, body, (0, x))[1].op, x) == 12


def test_a_branch_that_is_not_taken_costs_nothing(x):
    result = tf.cond(x[0, 0] > 0, lambda: square(x, 0), lambda: square(square(x, 0), 0))
    assert milliseconds(tf.identity(result), x) == 1


def test_staged_rows_cross_for_free_but_variables_among_them_do_not(x):
    variable = v1.Variable(np.eye(10, dtype=np.float32), use_resource=True)
    rows, packed = -x, tf.negative(variable)
    fetches = square(rows, 1).op, square(packed, 1).op
    input_ops = [rows.op.name, packed.op.name]
    step = traced(fetches, {x: np.eye(10)}, input_ops, [variable.op.name])
    assert [work.size for work in step.work if isinstance(work, Transfer)] == [400]


def test_an_op_with_hidden_arithmetic_is_named(x):
    result = tf.numpy_function(np.tanh, [x], tf.float32)
    assert traced(result, {x: np.eye(10)}).opaque == ["PyFunc"]


def test_nccl_is_a_ring_that_waits_for_every_device():
    graph, ran = v1.GraphDef(), {}
    for device in "012":
        graph.node.add(name=f"made{device}", op="Neg", device=device)
        graph.node.add(
            name=f"sum{device}", op="NcclAllReduce", device=device, input=[f"made{device}"]
        )
        for start, name in enumerate([f"made{device}", f"sum{device}"]):
            ran[name] = [Run(start, {0: Value((30,), "float32", 4)})]
    work = Unrolled([graph], ran, (), ()).work
    assert work[6:] == [Transfer(a, b, 160, [0, 2, 4]) for a, b in zip("201", "012")]
    assert [work[place].needs for place in (1, 3, 5)] == [[6], [7], [8]]


def test_shapes_grow_axis_by_axis():
    def trace(*shapes):
        return {"op": [Run(0, {0: Value(shape)}) for shape in shapes]}

    grown = runs.extrapolate(trace((2, 2, 7, 5)), trace((4, 4, 7, 9)), further=3)
    assert grown == trace((10, 10, 7, 21))
    with pytest.raises(ValueError, match="--traced-rows"):
        runs.extrapolate(trace((), ()), trace((), (), ()), further=3)


def floats(*shapes):
    return [Value(shape, "float32", 4) for shape in shapes]


@pytest.mark.parametrize(
    ("op", "attributes", "inputs", "output", "multiplies"),
    [
        ("MatMul", {"transpose_a": True}, [(3, 2), (3, 5)], (2, 5), 30),
        ("Einsum", {"equation": "...ij,jk->...ik"}, [(7, 2, 3), (3, 5)], (7, 2, 5), 210),
        ("DepthwiseConv2dNative", {}, [(1, 4, 4, 5), (3, 3, 5, 2)], (1, 4, 4, 10), 160 * 9),
        ("SparseTensorDenseMatMul", {}, [(9, 2), (9,), (2,), (3, 5)], (2, 5), 0),
    ],
)
def test_flops(op, attributes, inputs, output, multiplies):
    assert costs.flops(op, attributes, floats(*inputs), floats(output)) == 2 * multiplies


def test_a_pad_of_no_width_is_free():
    assert costs.is_free("PadV2", floats((5,), ()), floats((5,)))
    assert not costs.is_free("PadV2", floats((5,), ()), floats((6,)))


def test_bytes_count_what_is_touched():
    handle = Value((), "resource")
    assert costs.memory_bytes("AddN", floats((5,), (5,)), floats((5,))) == 60
    assert costs.memory_bytes("GatherV2", floats((1000, 5), (1,)), floats((1, 5))) == 40
    assert costs.memory_bytes("ResourceApplyAdam", [handle] * 3 + floats((5,)), []) == 7 * 20
    images = floats((5,))
    assert [costs.memory_bytes("FusedBatchNormV3", images, images, t) for t in (True, False)] == [
        60,
        40,
    ]


@pytest.mark.parametrize("model", SMALL)
def test_two_small_batches_give_a_large_ones_flops(model):
    workload = Small(model, 8, 1, 1)
    step = apart(capture.step, workload, 1, 1, 100, 2, "auto")
    assert flops(step) == 100 * workload.flops_per_example()


def test_the_baseline_is_the_model_alone():
    workload = Small("resnet", 8, 1, 1)
    original = apart(capture.original, workload, 1, 100, 2)
    trainers = apart(capture.step, workload, 1, 1, 100, 2, "auto")
    assert flops(original) == 100 * workload.flops_per_example()
    # A Trainer adds its check for non-finite values.
    assert 0.9 * traffic(trainers) < traffic(original) < traffic(trainers)


def traffic(step):
    return sum(work.size for work in step.work if isinstance(work, Kernel))


@pytest.mark.parametrize("has_product", [False, True])
def test_a_compiled_call_is_counted_unless_it_hides_a_product(x, has_product):
    @tf.function(jit_compile=True)
    def call(x):
        return tf.reduce_sum(x @ x if has_product else tf.sin(x) * x, 0)

    step = traced(call(-x), {x: np.eye(10)})
    kernel = min((work for work in step.work if isinstance(work, Kernel)), key=lambda k: k.size)
    assert (kernel.size, kernel.launches) == (440, 1 if has_product else 2)
    assert bool(step.opaque) == has_product


def test_a_loop_in_a_trainers_own_loop_is_counted_trip_by_trip():
    step = apart(capture.step, "tests.benchmark.small:five_trips", 2, 2, 3, 3, "auto")
    assert flops(step) == 6 * 5 * 3 * 2 * 256**2
