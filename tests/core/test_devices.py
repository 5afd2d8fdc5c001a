import pickle
import subprocess
import sys

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import compat
from multigpu_tf._tf import threads as op_threads
from tests.support import GPUS, column, linear, mlp, scalar, session, sgd, table, v1, weight

pytestmark = pytest.mark.usefixtures("graph")


@pytest.mark.skipif(GPUS, reason="a count means GPUs here")
def test_a_count_means_logical_cpus_with_a_warning():
    with pytest.warns(UserWarning, match="No GPU"):
        config = mg.session_config(3)
    with v1.Session(config=config) as sess:
        assert sum(device.device_type == "CPU" for device in sess.list_devices()) == 3
    assert mg.StagedFeed(column([1]), 1).devices == ["/cpu:0"]


def test_a_count_means_gpus_where_there_are_some(monkeypatch):
    monkeypatch.setattr(compat, "device_count", lambda kind: 2)
    assert mg.StagedFeed(column([1]), 1).devices == ["/gpu:0", "/gpu:1"]
    with pytest.raises(ValueError, match="/gpu:2"):
        mg.session_config(3)


@pytest.mark.parametrize("devices", [0, -1, 1.5, True, [], ["banana"], "/cpu:0"])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match="device"):
        mg.session_config(devices)


def test_hidden_gpus_stay_hidden(monkeypatch):
    settings = v1.config.experimental
    monkeypatch.setattr(settings, "list_physical_devices", lambda kind: list("abcd"))
    monkeypatch.setattr(settings, "get_visible_devices", lambda kind: list("cd"))
    monkeypatch.setattr(settings, "get_virtual_device_configuration", lambda device: None)
    assert mg.session_config().gpu_options.visible_device_list == "2,3"


def test_threads_are_passed_on():
    assert mg.session_config(["/cpu:0"], threads=3).intra_op_parallelism_threads == 3


@pytest.mark.parametrize("missing", ["/gpu:77", "/cpu:5"])
@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_a_missing_device_is_named(missing, feed):
    trainer = mg.Trainer(linear, sgd(), column([1]), 1, [missing], feed=feed)
    with session(1) as sess, pytest.raises(ValueError, match=missing):
        trainer.fit(sess, column([1]))
    with pytest.raises(ValueError, match="/gpu:77"):
        mg.session_config(["/gpu:77"])


def test_placement_shows_each_towers_ops_on_its_device():
    names = ["/cpu:0", "/cpu:1", "/cpu:2"]
    data = table(6)
    inputs = {name: v1.placeholder(v1.float64, (None, *data[name].shape[1:])) for name in "xy"}
    step = sgd().apply_gradients(mg.Towers(mlp, inputs, names).gradients())
    with v1.Session(config=mg.session_config(names)) as sess:
        sess.run(v1.global_variables_initializer())
        placed = mg.placement(sess, step, {inputs[name]: data[name] for name in inputs})
    for index in (1, 2):
        homes = {
            device
            for device, ops in placed.items()
            for op in ops
            if f"tower_{index}/" in op and op.endswith("MatMul")
        }
        assert [home[-5:] for home in homes] == [f"CPU:{index}"]


def test_weights_travel_to_another_graph_without_new_ops(graph):
    weight("net/w", [2, 2]), weight("net_target/w", [3])
    with session(1) as sess:
        graph.finalize()
        assert list(mg.get_weights(sess, "net")) == ["net/w"]
        weights = pickle.loads(pickle.dumps(mg.get_weights(sess)))
    with v1.Graph().as_default() as other:
        copies = [
            v1.get_variable("net/w", [2, 2], v1.float64),
            v1.get_variable("net_target/w", [3]),
        ]
        other.finalize()
        with v1.Session() as sess:
            mg.set_weights(sess, weights)
            for copy, value in zip(sess.run(copies), weights.values()):
                np.testing.assert_allclose(copy, value, rtol=1e-6)


def test_variables_that_share_an_initial_value_get_their_own():
    zero = v1.zeros([2])
    a, b = v1.Variable(zero, name="a"), v1.Variable(zero, name="b")
    given = np.array([1, 2], np.float32)
    with session(1) as sess:
        mg.set_weights(sess, {"a": given, "b:0": [3, 4]})
        sess.run(a.assign_add([1, 1]))
        assert [value.tolist() for value in sess.run([a, b])] == [[2, 3], [3, 4]]
    assert given.tolist() == [1, 2]


@pytest.mark.parametrize("bad", [{"nope": 1.0}, {"b": [1.0, 2.0]}, {"step": 0.5}])
def test_bad_weights_change_nothing(bad):
    a = scalar("a")
    scalar("b"), v1.Variable(0, name="step")
    with session(1) as sess:
        with pytest.raises(ValueError, match=next(iter(bad))):
            mg.set_weights(sess, {"a": 5.0, **bad})
        assert sess.run(a) == 1


@pytest.mark.parametrize(
    "rows, table_rows, threads", [(8, 10, 1), (10**6, 10, 0), (8, 10**6, 0)], ids=str
)
@pytest.mark.parametrize("face", ["Trainer", "Towers"])
def test_only_a_graph_of_small_ops_gets_one_thread_an_op(
    monkeypatch, face, rows, table_rows, threads
):
    def tower(batch):
        table = v1.get_variable("table", [table_rows, 4])
        return v1.reduce_mean(v1.gather(table, batch["id"]) @ v1.get_variable("w", [4, 4]))

    monkeypatch.setattr(op_threads, "usable_cores", lambda: range(8))
    example = {"id": np.zeros(1, np.int32)}
    assert not mg.session_config(["/cpu:0"]).intra_op_parallelism_threads
    if face == "Trainer":
        mg.Trainer(tower, sgd(), example, rows, ["/cpu:0"])
    else:
        mg.Towers(tower, mg.StagedFeed(example, rows, ["/cpu:0"]))
    assert mg.session_config(["/cpu:0"]).intra_op_parallelism_threads == threads


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
def test_one_thread_an_op_does_not_bind_a_later_session():
    program = """
import os, tensorflow as tf, multigpu_tf as mg
v1 = tf.compat.v1
first = v1.Session(config=mg.session_config(["/cpu:0"], threads=1))
before = len(os.listdir("/proc/self/task"))
second = v1.Session(config=v1.ConfigProto(intra_op_parallelism_threads=40))
print(len(os.listdir("/proc/self/task")) - before, "TF_OVERRIDE_GLOBAL_THREADPOOL" in os.environ)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True, timeout=120)
    new_threads, is_still_set = printed.split()[-2:]
    assert int(new_threads) >= 40 and is_still_set == "False"
