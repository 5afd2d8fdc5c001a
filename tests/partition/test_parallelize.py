"""``parallelize`` and ``plan``, as a program calls them."""

import collections
import inspect

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.core.ways import no_warning
from tests.partition import families
from tests.partition.cases import w
from tests.partition.oracle import (
    F64,
    assert_close,
    assert_same,
    control_flow,
    devices_that_ran,
    feeds_for,
    normal,
    parallel,
    session,
)
from tests.support import devices, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")


def rows_of(width=3):
    return v1.placeholder(F64, [None, width])


def centered_loss(x):
    hidden = v1.tanh(v1.matmul(x, w(3, 4)))
    return v1.reduce_mean(v1.square(v1.matmul(hidden - v1.reduce_mean(hidden, 0), w(4, 2)) - 1))


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


@pytest.mark.parametrize("towers", [1, 2, 8])
def test_any_towers_and_rows(towers):
    x = rows_of()
    loss = centered_loss(x)
    assert_same([sgd(0.1).minimize(loss), loss], [x], feeds_for([x], (1, 3, 8, 13)), towers)


def test_no_rows():
    x = rows_of()
    hidden = v1.matmul(x, w(3, 2))
    fetches = [hidden, v1.reduce_sum(hidden), v1.reduce_mean(hidden), v1.reduce_max(hidden, 0)]
    assert_same(fetches, [x], feeds_for([x], [0]))


def test_the_result_nests_like_the_fetches():
    x, variable = rows_of(), w(3)
    pair = collections.namedtuple("pair", "a b")
    sparse = v1.SparseTensor(
        v1.where(x > 0), v1.boolean_mask(x, x > 0), v1.shape(x, out_type=v1.int64)
    )
    fetches = {"pair": pair(x * variable, [variable]), "name": (2 * x).name, "sparse": sparse}
    spread = parallel({**fetches, "none": None}, x)
    assert spread.pop("none") is None
    with session() as sess:
        got, expected = (sess.run(each, {x: normal(5, 3)}) for each in (spread, fetches))
    assert type(got["pair"]) is pair
    assert_close(got, expected)


def test_other_placeholders_are_fed_as_before():
    x, rate = rows_of(), v1.placeholder(F64, [])
    shift, scale = v1.placeholder(F64, [3]), v1.placeholder_with_default(np.float64(2), [])
    loss = centered_loss(x * scale + shift)
    feed = {x: normal(5, 3), rate: 0.1, shift: [1, 2, 3]}
    assert_same([sgd(rate).minimize(loss), loss], [x], [feed, {**feed, scale: 5, rate: 0.5}])


def test_a_feed_that_the_towers_would_miss_is_refused():
    x = rows_of()
    line = next_line()
    hidden = v1.tanh(x)
    loss = parallel(v1.reduce_sum(hidden), [x])
    with session() as sess, pytest.raises(ValueError, match=f"'{hidden.name}', made at {line}"):
        sess.run(loss, {x: normal(2, 3), hidden: normal(2, 3)})


def test_a_fed_first_state_is_used():
    x, state = v1.placeholder(F64, [5, 3]), v1.zeros([5, 3], F64)
    result = v1.tanh(v1.matmul(x + state, w(3, 3)))
    assert_same(result, [x], [{x: normal(5, 3)}, {x: normal(5, 3), state: normal(5, 3, seed=1)}])


def test_an_iterator_advances_once_a_step():
    data = v1.data.Dataset.from_tensor_slices({"x": normal(12, 3)}).batch(5)
    batch = v1.data.make_one_shot_iterator(data).get_next()
    total = parallel(v1.reduce_sum(batch["x"] * 2), batch)
    with session() as sess:
        got = [sess.run(total) for _ in range(3)]
        with pytest.raises(v1.errors.OutOfRangeError):
            sess.run(total)
    assert_close(got, [2 * normal(12, 3)[at : at + 5].sum() for at in (0, 5, 10)])


def test_inputs_may_differ_in_their_rows_until_they_are_combined():
    a, b = rows_of(), rows_of()
    kernel = w(3, 2)
    apart = v1.reduce_mean(a @ kernel) + v1.reduce_mean(v1.square(b @ kernel))
    assert_same(sgd().minimize(apart), [a, b], [{a: normal(5, 3), b: normal(2, 3)}])
    together = parallel(v1.reduce_sum(a * b), [a, b])
    with session() as sess, pytest.raises(v1.errors.InvalidArgumentError):
        sess.run(together, {a: normal(5, 3), b: normal(4, 3)})


def test_a_stateful_op_runs_once_on_all_rows():
    x, seen = rows_of(), []
    logged = v1.py_func(lambda rows: seen.append(rows.copy()) or rows, [x * 2], F64)
    counter = v1.get_variable("counter", initializer=0)
    with v1.control_dependencies([counter.assign_add(1)]):
        result = v1.matmul(v1.reshape(logged, [-1, 3]), w(3, 2))
    result = parallel(result, [x])
    with session() as sess:
        sess.run(result, {x: normal(5, 3)})
        assert sess.run(counter) == 1
    assert_close(seen, [2 * normal(5, 3)])


@pytest.mark.parametrize("resource", [False, True])
def test_reads_and_writes_keep_their_order(resource):
    x = rows_of()
    state = v1.get_variable("state", initializer=np.ones(3), use_resource=resource)
    before = v1.reduce_sum(x * state.read_value(), 0)
    with v1.control_dependencies([state.assign_add(before / 10)]):
        after = v1.tanh(x * state.read_value())
    with v1.control_dependencies([after]):
        scattered = v1.scatter_add(state, v1.argmax(x, 1), x[:, 0])
    assert_same([before, after, scattered.op], [x], feeds_for([x]))


@pytest.mark.parametrize("version", [1, 2])
def test_a_loop_that_writes_a_variable(version):
    x = rows_of()
    state = v1.get_variable("state", initializer=np.ones(3), use_resource=True)

    def body(i, value):
        value = v1.tanh(value * state.read_value())
        with v1.control_dependencies([state.assign_add(v1.reduce_mean(value, 0))]):
            return i + 1, v1.identity(value)

    with control_flow(version):
        result = v1.while_loop(lambda i, _: i < 3, body, [0, x], parallel_iterations=1)
    assert_same(result, [x], feeds_for([x]))


@pytest.mark.parametrize("version", [1, 2])
def test_a_loop_whose_length_depends_on_all_rows(version):
    x, kernel = rows_of(), w(3, 3)
    with control_flow(version):
        count, result = v1.while_loop(
            lambda i, t: v1.reduce_max(v1.abs(t)) > 0.1,
            lambda i, t: (i + 1, v1.map_fn(v1.sin, v1.tanh(t @ kernel)) / 2),
            [0, x],
        )
        step = sgd(0.1).minimize(v1.reduce_sum(result))
    assert_same([count, result, step], [x], feeds_for([x]))


def test_a_reference_variable_shows_a_write_that_its_user_waits_for():
    x = rows_of()
    state = v1.get_variable("state", initializer=np.ones(3), use_resource=False)
    with v1.control_dependencies([state.assign_add(v1.reduce_mean(x, 0))]):
        result = x * state
    feed = {x: normal(5, 3)}
    result = parallel(result, [x])
    with session() as sess:
        assert_close(sess.run(result, feed), feed[x] * (1 + feed[x].mean(0)))


def test_updates_after_a_loop_may_come_before_its_gradient():
    x, kernel = rows_of(), w(3, 3)
    average = v1.get_variable("average", initializer=np.zeros(3), trainable=False)
    with control_flow(1):
        hidden = v1.while_loop(lambda i, _: i < 3, lambda i, t: (i + 1, t @ kernel), [0, x])[1]
        with v1.control_dependencies([average.assign_add(v1.reduce_mean(hidden, 0))]):
            step = sgd(0.1).minimize(v1.reduce_mean(v1.sin(hidden)))
    assert_same(step, [x], feeds_for([x]))


def test_a_function_that_is_called_by_name():
    from tensorflow.python.framework.function import Defun

    x = rows_of()
    inner = Defun(F64, F64, func_name="inner")(lambda a, b: a @ b)
    result = Defun(F64, F64, func_name="outer")(lambda a, b: v1.tanh(inner(a, b)))(x, w(3, 3))
    assert mg.plan(result, [x], devices(3)).on_one_device == []
    assert_same(result, [x], feeds_for([x]))


def test_large_numbers_that_are_made_from_the_row_count():
    x = rows_of()
    count = v1.shape(x, out_type=v1.int64)[0]
    result = v1.cast(x, v1.int64) + count * 2_000_000_011
    assert_same(result, [x], feeds_for([x]))


def test_reference_variables():
    x = rows_of()
    kernel = v1.get_variable("kernel", initializer=normal(3, 3), use_resource=False)
    loss = v1.reduce_mean(v1.square(v1.tanh(x @ kernel) @ kernel))
    step = v1.train.AdamOptimizer(0.1).minimize(loss, v1.train.get_or_create_global_step())
    assert_same(step, [x], feeds_for([x], (7, 2, 4)))


@pytest.mark.parametrize("version", [1, 2])
def test_a_graph_from_a_metagraph(tmp_path, version):
    with v1.Graph().as_default(), control_flow(version), v1.variable_scope("", use_resource=True):
        fetches, inputs, feeds = families.recurrent(None)
        v1.train.export_meta_graph(str(tmp_path / "model.meta"))
    v1.train.import_meta_graph(str(tmp_path / "model.meta"))

    def loaded(each):
        return v1.get_default_graph().as_graph_element(each.name)

    fetches, inputs = list(map(loaded, fetches)), list(map(loaded, inputs))
    assert_same(fetches, inputs, [{loaded(t): value for t, value in f.items()} for f in feeds])
    assert mg.plan(fetches, inputs, devices(3)).share >= 0.95


def test_the_variables_and_collections_stay_as_they_were(graph):
    v1.set_random_seed(1)
    x = rows_of()
    step = sgd().minimize(centered_loss(v1.nn.dropout(x, rate=0.5)))
    before = {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}
    parallel(step, [x])
    assert {key: graph.get_collection(key) for key in graph.get_all_collection_keys()} == before
    assert v1.train.export_meta_graph().graph_def.node


@pytest.mark.parametrize("model", ["dense", "recurrent"])
def test_a_result_can_be_differentiated_on_the_towers(model):
    if model == "dense":
        inputs = [rows_of()]
        loss, feeds = centered_loss(inputs[0]), feeds_for(inputs)
    else:
        (_, loss), inputs, feeds = families.recurrent(None)
    sources = [inputs[0], *v1.trainable_variables()]
    expected = v1.gradients(3 * loss**2, sources)
    got = v1.gradients(3 * parallel(loss, inputs) ** 2, sources)
    with session() as sess:
        assert_close(sess.run(got, feeds[0]), sess.run(expected, feeds[0]))
        assert len(devices_that_ran(sess, got, feeds[0], ["MatMul"])) == len(set(devices(3)))


def test_towers_whose_rows_never_meet_do_not_wait_for_each_other():
    x = v1.placeholder(F64, [6, 3])
    (gradient,) = v1.gradients(v1.square(v1.square(x @ w(3, 3))), x)
    for part in parallel(gradient, [x]).op.graph.get_operations():
        if part.type == "MatMul" and part.name.startswith("tower_0/"):
            assert not [op for op in walk.ancestors([part]) if op.name.startswith("tower_1/")]


def test_a_tables_gradient_stays_sparse():
    ids, table = v1.placeholder(v1.int32, [None, 2]), w(1000, 4)
    loss = v1.reduce_mean(v1.square(v1.gather(table, ids) @ w(4, 2)))
    (plain,) = v1.gradients(loss, table)
    feed = {ids: [[1, 900], [1, 5], [7, 7]]}
    with_fetches, afterwards = parallel(plain, [ids]), v1.gradients(parallel(loss, [ids]), table)[0]
    with session() as sess:
        for gradient in (with_fetches, afterwards):
            assert len(sess.run(gradient, feed).indices) <= 6
            assert_close(*sess.run(list(map(v1.convert_to_tensor, (gradient, plain))), feed))


def test_a_low_share_draws_a_warning():
    x, kernel = rows_of(), w(200, 200)
    line = next_line()
    heavy = v1.matmul(kernel, kernel)
    with pytest.warns(UserWarning, match=f"Only .% of the arithmetic.*{line}"):
        mg.parallelize(x @ heavy[:3], [x], devices(2))
    with no_warning("arithmetic"):
        mg.parallelize(centered_loss(x), [x], devices(2))


def test_bad_arguments():
    x = rows_of()
    loss = centered_loss(x)
    for arguments, message in [
        (([], [x]), "fetches is empty"),
        ((loss, [rows_of()]), "depend on none of the inputs"),
        ((loss, [x, v1.placeholder(F64, [])]), "holds no rows"),
        ((loss, {x: 2}), "the axis of the input"),
    ]:
        with pytest.raises(ValueError, match=message):
            mg.parallelize(*arguments, devices(2))


def test_building_grows_linearly_with_the_graph(graph):
    """Counts the ops made and the Python calls, which, unlike the time, are repeatable."""
    import cProfile
    import pstats

    def cost(layers):
        with v1.Graph().as_default() as new:
            hidden = x = rows_of()
            for index in range(layers):
                kernel = v1.get_variable(f"w{index}", [3, 3], F64, v1.ones_initializer())
                hidden = v1.tanh(v1.matmul(hidden - v1.reduce_mean(hidden, 0), kernel))
            step = sgd().minimize(v1.reduce_mean(hidden))
            before, profile = new.version, cProfile.Profile()
            profile.runcall(parallel, step, [x], 2)
            return np.array([new.version - before, pstats.Stats(profile).total_calls])

    assert (cost(32) < 4.3 * cost(8)).all()


def test_a_variable_behind_an_input_gets_its_gradient_once():
    ids, table = v1.placeholder(v1.int32, [None]), w(4, 3)
    looked_up = v1.gather(table, ids)
    loss = v1.reduce_sum(v1.square(v1.matmul(looked_up, table, transpose_b=True)))
    both = [loss, parallel(loss, [looked_up])]
    gradients = [v1.convert_to_tensor(v1.gradients(each, table)[0]) for each in both]
    with session() as sess:
        assert_close(*sess.run(gradients, {ids: [0, 1, 1, 3]}))
        assert_close(*sess.run(both, {looked_up: normal(5, 3)}))


def test_batches_of_different_sizes_can_be_joined_along_the_rows():
    real, fake, kernel = v1.placeholder(F64, [None, 3]), v1.placeholder(F64, [None, 3]), w(3, 2)
    loss = v1.reduce_mean(v1.square(v1.concat([real @ kernel, fake @ kernel], 0)))
    feed = {real: normal(4, 3), fake: normal(6, 3)}
    assert_same([loss, sgd(0.1).minimize(loss)], [real, fake], [feed])
