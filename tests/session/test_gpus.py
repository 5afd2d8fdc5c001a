"""The launcher and the session on GPUs."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._model.check import tolerance_for
from multigpu_tf._tf import compat
from multigpu_tf._tf.config import trace_options
from tests.partition.test_gpu_transfers import host_traffic, large_bytes
from tests.session.launching import python
from tests.session.test_launcher import TRAINING
from tests.support import GPUS, IS_V1, sgd, v1

pytestmark = pytest.mark.skipif(GPUS < 2, reason="needs two GPUs")

HIDING = """
import tensorflow as tf
tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[0], "GPU")
w = tf.Variable([[2.0]])
print(tf.function(lambda x: x @ w)(tf.ones([3, 1])).numpy().sum())
"""


@pytest.mark.parametrize("options, spread", [(["--devices", "2"], "3 of 5"), ([], "no run")])
def test_a_count_is_obeyed_and_without_one_a_small_step_stays(tmp_path, options, spread):
    (tmp_path / "train.py").write_text(TRAINING)
    result = python(tmp_path, "-m", "multigpu_tf", *options, "train.py")
    assert result.stdout == "[[-11.]]\n"
    assert "using /gpu:0, /gpu:1" in result.stderr and f"was spread: {spread}" in result.stderr


@pytest.mark.skipif(IS_V1, reason="it needs TensorFlow 2")
def test_a_program_may_hide_gpus(tmp_path):
    (tmp_path / "train.py").write_text(HIDING)
    assert python(tmp_path, "-m", "multigpu_tf", "--devices", "2", "train.py").stdout == "6.0\n"


@pytest.mark.parametrize("device", ["", "/gpu:0"])
def test_a_fed_batch_reaches_each_gpu_by_one_copy(graph, device):
    with v1.device(device):
        x = v1.placeholder(v1.float32, [None, 1000])
    loss = v1.reduce_mean(v1.sin(x / 255 * v1.get_variable("w", [])))
    step, batch = sgd().minimize(loss), np.ones((64, 1000), np.float32)
    metadata = v1.RunMetadata()
    with mg.Session(devices=2) as sess:
        sess.run(v1.global_variables_initializer())
        sess.run(step, {x: batch}, trace_options(), metadata)
    assert sess.plans[-1].towers == 2
    assert host_traffic(metadata) == (batch.nbytes, 0)
    assert not large_bytes(metadata, "GPU", "GPU")


@pytest.mark.parametrize("dtype, is_loose", [(v1.float32, True), (v1.float64, False)])
def test_a_check_allows_for_tf32_only_in_float32_products(graph, monkeypatch, dtype, is_loose):
    monkeypatch.setattr(compat, "uses_tf32", lambda: True)
    x = v1.placeholder(dtype, [None, 2])
    v1.train.AdamOptimizer().minimize(x @ v1.get_variable("w", [2, 2], dtype))
    assert (tolerance_for(graph.get_operations(), ["/gpu:0"]) > 1e-3) == is_loose
