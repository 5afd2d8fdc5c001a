"""The results of ``parallelize`` beside the rest of a program."""

import numpy as np
import pytest
from tensorflow.core.protobuf import config_pb2

import multigpu_tf as mg
from tests.core.ways import logged
from tests.partition.oracle import assert_close, normal, parallel, session
from tests.session.both import (
    F64,
    TOWERS,
    fed,
    model,
    products_ran_on,
    started,
    training,
)
from tests.support import GPUS, IS_V1, devices, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph")


def counting(x):
    with v1.control_dependencies([weight("count", []).assign_add(1 + 0 * v1.reduce_mean(x))]):
        return v1.identity(x)


BEFORE = {
    "an assignment": ("twice", counting),
    "a draw": ("twice", lambda x: v1.nn.dropout(x, rate=0.5)),
    "nothing": ("while the towers update it", lambda x: x),
}


@pytest.mark.parametrize("beside", ["the original", "another call's"])
@pytest.mark.parametrize("name", BEFORE)
def test_a_plain_session_refuses_what_would_run_twice_or_race(name, beside):
    x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
    problem, before = BEFORE[name]
    loss = model(before(x), y)
    step = parallel(sgd().minimize(loss), [x, y], 2)
    other = loss if beside == "the original" else parallel(loss, [x, y], 2)
    with session(2) as sess:
        first = mg.get_weights(sess)
        with pytest.raises(ValueError, match=f"{problem}.*mg.Session"):
            sess.run([step, other], fed())
        assert_close(mg.get_weights(sess), first)
        sess.run([step, v1.trainable_variables()[-1], x * 2], fed())
        sess.run(other, fed())


def test_our_session_runs_it_once():
    x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
    loss = model(counting(x), y)
    step = parallel(sgd().minimize(loss, var_list=v1.trainable_variables()[1:]), [x, y], 2)
    with started(mg.Session()) as sess:
        expected, count = sess.run(loss, fed()), mg.get_weights(sess)["count"]
        assert_close(sess.run([step, loss], fed())[1], expected)
        assert mg.get_weights(sess)["count"] == count + 1
        assert products_ran_on(sess, "GradientDescent", fed()) == TOWERS


def test_exports_are_the_one_device_graph(graph, tmp_path):
    x = v1.placeholder(v1.float32, [None, 800], "x")
    hidden = x @ v1.get_variable("a", [800, 800]) @ v1.get_variable("b", [800, 800])
    loss = v1.reduce_mean(hidden)
    step, before = v1.train.AdamOptimizer().minimize(loss), graph.as_graph_def()
    step, loss, best = parallel([step, loss, v1.argmax(hidden, 1)], [x], 2)
    (slope,) = v1.gradients(loss, x)
    nodes = {node.name: node for node in graph.as_graph_def().node}
    assert all(nodes[node.name] == node for node in before.node)
    feed, names = {"x:0": normal(4, 800)}, [loss.name, best.name, slope.name]
    with session(2) as sess:
        expected = sess.run(names, feed)
        v1.saved_model.simple_save(sess, str(tmp_path / "model"), {"x": x}, {"loss": loss})
        frozen = v1.graph_util.convert_variables_to_constants(sess, sess.graph_def, [loss.op.name])
        assert IS_V1 or v1.lite.TFLiteConverter.from_session(sess, [x], [loss]).convert()
    with v1.Graph().as_default(), v1.Session() as sess:
        v1.saved_model.load(sess, ["serve"], str(tmp_path / "model"))
        assert_close(sess.run(names, feed), expected)
        sess.run(step.name, feed)
    with v1.Graph().as_default(), v1.Session() as sess:
        v1.import_graph_def(frozen, name="")
        assert_close(sess.run(loss.name, feed), expected[0])


def call_with(sess, fetch, feed):
    options = config_pb2.CallableOptions(feed=list(feed), fetch=[fetch.name])
    return sess._make_callable_from_options(options)(*feed.values())[0]


def test_a_callable_cannot_feed_what_the_towers_would_miss():
    x, y, loss, _ = training()
    spread = parallel(loss, [x, y], 2)
    with session(2) as sess, pytest.raises(ValueError, match="towers compute that tensor"):
        call_with(sess, spread, {**fed(), "hidden:0": normal(7, 4)})


@pytest.mark.parametrize("names", [["x:0", "y:0", "hidden:0"], ["y:0", "hidden:0"]])
def test_the_layers_before_a_hidden_input_are_spread_and_it_can_be_fed(graph, names):
    loss = training()[2]
    fetches = [loss, v1.gradients(loss, v1.trainable_variables())]
    inputs = list(map(graph.as_graph_element, names))
    plan, spread = mg.plan(fetches, inputs, devices(2)), parallel(fetches, inputs, 2)
    assert plan.product_share == 1
    hidden = {"hidden:0": normal(5, 4), "y:0": normal(5)}
    with session(2) as sess:
        assert_close(sess.run(spread, fed()), sess.run(fetches, fed()))
        for got in (sess.run(spread[0], hidden), call_with(sess, spread[0], hidden)):
            assert_close(got, sess.run(loss, hidden))
        assert products_ran_on(sess, spread[1][0], fed()) == TOWERS


def test_the_rows_are_found():
    x, y = v1.placeholder(F64, [None, None, 3]), v1.placeholder(F64, [None])
    kernel = weight("kernel", [3, 3])
    last = v1.foldl(lambda state, step: v1.tanh(state @ kernel + step), x)
    loss = v1.reduce_mean(last[:, 0] * y)
    assert mg.plan(loss, devices=devices(2)).product_share == 1
    spread, feed = mg.parallelize(loss, devices=devices(2)), {x: normal(4, 5, 3), y: normal(5)}
    with session(2) as sess:
        assert_close(*sess.run([spread, loss], feed))
    with pytest.raises(ValueError, match="Name the inputs"):
        mg.parallelize(v1.reduce_sum(kernel), devices=devices(2))


def test_a_port_that_does_nothing_is_not_silent(caplog):
    x, y, _, step = training()
    step = parallel(step, [x, y], 2)
    with session(2) as sess:
        sess.run("train", fed())
    assert "is on one device" in logged(caplog) and "mg.Session" in logged(caplog)
    if not GPUS:
        with started(v1.Session(config=v1.ConfigProto(allow_soft_placement=True))) as sess:
            with pytest.raises(ValueError, match="is not in this session"):
                sess.run(step, fed())


def test_variables_that_an_open_session_holds_back_are_named(caplog):
    with v1.Session():
        x = v1.placeholder(v1.float32, [None, 1100])
        parallel(x @ v1.get_variable("a", [1100, 1000]), [x], 2)
    assert ("as a session is open" in logged(caplog)) == (TOWERS > 1)
    assert np.all([not variable.device for variable in v1.global_variables()])
