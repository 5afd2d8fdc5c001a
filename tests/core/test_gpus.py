"""Where TensorFlow puts a step on GPUs, and what crosses to the host."""

import subprocess
import sys

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core.ways import logged, needs_xla
from tests.doc_examples import ROOT
from tests.support import (
    GPUS,
    assert_same_weights,
    batches,
    devices,
    sgd,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
needs_gpus = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")
RNG = np.random.RandomState(0)
DATA = {
    "image": RNG.randint(0, 256, (32, 5)).astype(np.uint8),
    "label": RNG.randint(0, 3, 32).astype(np.int32),
    "keep": RNG.rand(32) < 0.7,
}


def classifier(shard):
    hidden = v1.cast(shard["image"], v1.float32) / 255
    for name, shape in [("a", [5, 8]), ("b", [8, 8]), ("c", [8, 3])]:
        hidden = v1.matmul(v1.tanh(hidden), weight(name, shape, np.float32))
    losses = v1.nn.sparse_softmax_cross_entropy_with_logits(labels=shard["label"], logits=hidden)
    return v1.reduce_mean(losses * v1.cast(shard["keep"], v1.float32))


class Tracing(v1.Session):
    def run(self, *args, **options):
        self.traced = options.get("run_metadata") or getattr(self, "traced", None)
        return super().run(*args, **options)


def fit(tmp_path, towers, tower=classifier, optimizer=lambda: sgd(0.1), **options):
    """Checks the weights, and returns the path and the nodes that ran."""
    trainer = mg.Trainer(tower, optimizer(), DATA, 8, devices(towers), **options)
    with Tracing(config=mg.session_config(devices(towers))) as sess:
        sess.run(v1.global_variables_initializer())
        path = trainer.fit(sess, DATA, shuffle=False, timeline=tmp_path / "trace.json").path
        weights = mg.get_weights(sess)
    weights.pop("step", None)
    assert_same_weights(weights, train_plainly(tower, optimizer(), batches(DATA, 8)), 1e-5)
    return path, [node for graph in sess.traced.partition_graphs for node in graph.node]


def to_host(nodes):
    """The inputs of sends from a GPU's memory to the host's, which include those within a GPU."""
    return [
        node.input[0]
        for node in nodes
        if node.op == "_Send" and "GPU" in node.device
        if node.attr["recv_device"].s.decode() == node.device
        or b"CPU" in node.attr["recv_device"].s
    ]


@needs_gpus
@needs_xla
def test_small_integer_columns_keep_the_loop_in_one_call(tmp_path):
    path, nodes = fit(tmp_path, 1, jit=True)
    assert "compiled as one call" in path
    assert [node.device[-5:] for node in nodes if node.op == "XlaLaunch"] == ["GPU:0"]
    assert len(to_host(nodes)) == 2  # a run's count and table


@needs_gpus
@pytest.mark.parametrize("options", [{}, {"feed": "staged"}, {"method": "nccl"}])
def test_a_step_on_two_gpus_sends_the_host_its_record_and_one_signal(tmp_path, options):
    path, nodes = fit(tmp_path, 2, **options)
    assert path.startswith("the loop") and len(to_host(nodes)) <= 2


@needs_gpus
@needs_xla
def test_an_int32_variable_leaves_the_model_on_the_gpu(tmp_path, caplog):
    step = v1.Variable(0, trainable=False, name="step", use_resource=True)
    _, nodes = fit(tmp_path, 1, jit=True, global_step=step)
    heavy = [
        n for n in nodes if "MatMul" in n.op or n.op in ("XlaLaunch", "StatefulPartitionedCall")
    ]
    assert {node.device[-5:] for node in heavy} == {"GPU:0"}
    assert "'step'" in logged(caplog)


@needs_gpus
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: v1.train.MomentumOptimizer(0.1, 0.9),
        lambda: v1.train.RMSPropOptimizer(0.1),
        v1.train.AdamOptimizer,
    ],
)
def test_a_table_is_on_a_gpu_or_the_log_says_why_not(tmp_path, caplog, optimizer):
    def tower(shard):
        return v1.reduce_mean(
            v1.square(v1.gather(weight("table", [3, 4], np.float32), shard["label"]))
        )

    path, nodes = fit(tmp_path, 2, tower, optimizer)
    (home,) = [node.device for node in nodes if node.name == "table"]
    assert (
        ("CPU" in home) == ("'table' on the CPU" in logged(caplog)) == ("table on the CPU" in path)
    )


def test_the_default_devices_are_logged(caplog):
    caplog.set_level("INFO", "multigpu_tf")
    mg.session_config()
    assert (f"all {GPUS} GPU" if GPUS else "tensorflow[and-cuda]") in caplog.text


SPLIT = """
import tensorflow as tf
import multigpu_tf as mg

gpu = tf.config.list_physical_devices("GPU")[0]
tf.config.set_visible_devices([gpu], "GPU")
parts = [tf.config.LogicalDeviceConfiguration(memory_limit=size) for size in (256, 512)]
tf.config.set_logical_device_configuration(gpu, parts)
with tf.Graph().as_default():
    towers = mg.Towers(lambda shard: tf.reduce_mean(shard["x"]), {"x": [1.0, 3.0]})
    config = mg.session_config()
    with tf.compat.v1.Session(config=config) as sess:
        limits = config.gpu_options.experimental.virtual_devices[0].memory_limit_mb
        print(len(towers), sess.run(towers.outputs["loss"]), limits)
"""


@needs_gpus
@needs_xla
def test_a_gpu_that_the_program_split_gives_a_tower_for_each_part():
    printed = subprocess.check_output([sys.executable, "-c", SPLIT], cwd=ROOT, timeout=120)
    assert printed.decode().strip().endswith("2 2.0 [256.0, 512.0]")
