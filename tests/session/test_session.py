"""``mg.Session`` does what a plain session does, with the work shared."""

import collections
import concurrent.futures
import inspect

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._session import spreading as building
from multigpu_tf._session.mirror import Mirror
from multigpu_tf._tf.compat import StagingArea
from tests.core.ways import logged, needs_xla
from tests.partition.oracle import assert_close, control_flow, normal
from tests.session.both import (
    F64,
    TOWERS,
    fed,
    model,
    on_both,
    products_ran_on,
    spreading,
    started,
    training,
)
from tests.support import column, devices, linear, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph")


@pytest.mark.parametrize(
    "options", [{}, {"towers": 3}, pytest.param({"jit": True}, marks=needs_xla)]
)
def test_fetches_by_name_and_in_nests_with_eval_and_run(options):
    def program(open_session):
        _, _, loss, step = training()
        pair = collections.namedtuple("Pair", "a b")
        sess = started(open_session())
        results = [
            sess.run({"a": pair("loss:0", [loss]), "step": "train"}, fed(n))["a"] for n in (7, 2, 9)
        ]
        with sess.as_default():
            step.run(fed())
            return [results, loss.eval(fed()), sess.run(["hidden:0", "x:0"], fed())], sess

    on_both(program, 4, **options)


def test_the_products_run_on_every_tower_and_options_are_heard():
    step = training()[-1]
    with started(spreading()) as sess, sess.as_default():
        assert products_ran_on(sess, step, fed()) == TOWERS
        blocked = v1.FIFOQueue(1, F64, [[7, 3]]).dequeue() @ weight("w", [3, 2])
        started(sess)
        with pytest.raises(v1.errors.DeadlineExceededError):
            sess.run(blocked, options=v1.RunOptions(timeout_in_ms=50))


def test_any_tensor_can_be_fed():
    def program(open_session):
        x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
        rate, factor = v1.constant(0.1, F64), v1.placeholder_with_default(np.float64(1), [])
        loss = model(x * factor, y)
        step, sess = sgd(rate).minimize(loss), started(open_session())
        w2 = v1.trainable_variables()[1]
        (read,) = [
            op
            for op in w2.handle.consumers()
            if op.outputs and op.outputs[0].consumers() and "MatMul" in op.name
        ]
        sess.run(step, {**fed(), rate: 0.5, factor: 2})
        sess.run(step, fed())
        hidden = {"hidden:0": normal(5, 4), y: normal(5)}
        return [
            sess.run(loss, hidden),
            sess.run(loss, {**fed(), read.outputs[0]: normal(4, 1)}),
        ], sess

    on_both(program, 4, share=0.7)


def test_callables_and_partial_runs():
    def program(open_session):
        x, y, loss, step = training()
        batch = v1.data.make_one_shot_iterator(
            v1.data.Dataset.from_tensors(normal(6, 3)).repeat()
        ).get_next()
        scores = v1.matmul(batch, v1.trainable_variables()[0])
        sess = started(open_session())
        results = [
            sess.make_callable([loss, step], [x, y])(*fed().values())[0],
            sess.make_callable(scores)(),
        ]
        doubled = 2 * x
        handle = sess.partial_run_setup([doubled, loss], [x, y])
        results.append(sess.partial_run(handle, doubled, {x: normal(7, 3)}))
        return [*results, sess.partial_run(handle, loss, {y: normal(7)})], sess

    on_both(program, 2)


def test_threads_share_one_build():
    def program(open_session):
        _, _, loss, _ = training()
        sess = started(open_session())
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda rows: sess.run(loss, fed(rows)), range(2, 30))), sess

    on_both(program)


def test_a_thousand_shapes_take_one_build():
    step = training()[-1]
    with started(spreading()) as sess:
        sess.run(step, fed(2))
        count = sess._router.mirror.graph.version
        for rows in range(3, 1003):
            sess.run(step, {"x:0": np.zeros((rows, 3)), "y:0": np.zeros(rows)})
        assert len(sess.plans) == 1 and sess._router.mirror.graph.version == count


def test_new_fetches_in_each_run_do_not_each_get_towers():
    loss = training()[2]
    with started(spreading()) as sess:
        results = [sess.run(loss + index, fed()) - index for index in range(24)]
        assert len(sess.plans) == 16 and np.ptp(results) < 1e-12


def test_a_graph_that_grows_and_is_then_finalized():
    def program(open_session):
        sess = open_session()
        _, _, loss, step = training()
        started(sess).run(step, fed())
        with v1.name_scope("tower_0"):  # as ours are named
            later = v1.train.AdamOptimizer(0.1).minimize(loss)
        sess.run(
            [v.initializer for v in v1.global_variables() if "Adam" in v.name or "beta" in v.name]
        )
        sess.graph.finalize()
        return [sess.run([later, loss], fed())[1] for _ in range(2)], sess

    on_both(program, 2)


def test_the_graph_and_its_exports_stay_as_they_were(graph, tmp_path):
    big = v1.get_variable("big", [1100, 1000])
    step = sgd().minimize(training()[2] * v1.cast(v1.reduce_mean(big), F64))
    saver, init = v1.train.Saver(), v1.global_variables_initializer()
    before = saver.export_meta_graph()
    with spreading() as sess:
        sess.run(init)
        sess.run(step, fed())
        assert saver.export_meta_graph() == before and sess.graph is graph and sess.plans
        path, expected = saver.save(sess, str(tmp_path / "model")), sess.run("loss:0", fed())
    with v1.Graph().as_default(), v1.Session() as plain:
        v1.train.import_meta_graph(f"{path}.meta").restore(plain, path)
        assert_close(plain.run("loss:0", fed()), expected)


@pytest.mark.parametrize("use_resource", [False, True])
def test_large_variables_are_spread_although_the_session_opens_first(use_resource):
    with spreading() as sess, v1.variable_scope("", use_resource=use_resource):
        x = v1.placeholder(v1.float32, [None, 800])
        loss = v1.reduce_mean(
            x @ v1.get_variable("a", [800, 800]) @ v1.get_variable("b", [800, 800])
        )
        step = v1.train.AdamOptimizer().minimize(loss)
        placed = mg.placement(started(sess), step, {x: np.ones((4, 800))})
    homes = {name: device for device, names in placed.items() for name in names}
    assert len({homes["a"], homes["b"]}) == TOWERS
    assert (homes["a/Adam"], homes["b/Adam_1"]) == (homes["a"], homes["b"])


def test_an_error_names_the_programs_op_and_line():
    ids = v1.placeholder(v1.int32, [None])
    inverse = 1 / v1.cast(ids, F64)[:, None] @ weight("w", [1, 2])
    checked, line = v1.check_numerics(inverse, "bad", name="mine"), inspect.currentframe().f_lineno
    with started(spreading()) as sess, pytest.raises(v1.errors.InvalidArgumentError) as caught:
        sess.run(checked, {ids: [1, 0]})
    assert sess.plans and caught.value.op is checked.op and "mg./" not in str(caught.value)
    assert f"line {line}" in str(caught.value) and "test_session.py" in str(caught.value)


def test_a_closed_session_and_bad_arguments():
    one = v1.constant(1)
    with spreading() as sess:
        call = sess.make_callable(one)
    for run in (lambda: sess.run(one), call):
        with pytest.raises(RuntimeError, match="closed"):
            run()
    for options, message in [
        ({"devices": 0}, "devices"),
        ({"precision": "int8"}, "precision"),
        ({"config": 1}, "config"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            mg.Session(**options)


def recurrent(x):
    kernel = weight("kernel", [3, 3])
    return v1.scan(lambda state, step: v1.tanh(state @ kernel + step), x, v1.zeros_like(x[0]))[-1]


@pytest.mark.parametrize("shape", [[None, None, 3], [5, None, 3], None])
@pytest.mark.parametrize("steps, version", [(5, 1), (5, 2)])
def test_time_major_and_shapeless_placeholders(shape, steps, version):
    def program(open_session):
        x, y, rate = v1.placeholder(F64, shape), v1.placeholder(F64), v1.placeholder(F64)
        with control_flow(version):
            loss = v1.reduce_mean(v1.square(v1.reduce_sum(recurrent(x), 1) - y))
            step = sgd(v1.reshape(rate, [])).minimize(loss)
        sess = started(open_session())
        return [
            sess.run([step, loss], {x: normal(steps, n, 3), y: normal(n), rate: 0.1})[1]
            for n in (5, 8)
        ], sess

    on_both(program, share=0.8)


ROWS = {"x": normal(24, 3), "y": normal(24)}


def from_iterator():
    data = v1.data.Dataset.from_tensor_slices(ROWS).batch(5)
    return v1.data.make_one_shot_iterator(data).get_next(), []


def from_queue():
    queue = v1.FIFOQueue(24, [F64, F64], [[3], []], ["x", "y"])
    return queue.dequeue_many(5), [queue.enqueue_many(ROWS)]


def from_staging_area():
    area = StagingArea([F64, F64], [[None, 3], [None]], ["x", "y"])
    return area.get(), [
        area.put({name: v1.constant(rows[at : at + 6]) for name, rows in ROWS.items()})
        for at in (0, 6, 12)
    ]


def from_noise():
    return {"x": v1.random.normal([6, 3], dtype=F64, seed=1), "y": 0}, []


def from_stored_rows():
    rows = v1.random.uniform([6], 0, 24, v1.int32, seed=1)
    return {name: v1.gather(column, rows) for name, column in ROWS.items()}, []


@pytest.mark.parametrize(
    "source", [from_iterator, from_queue, from_staging_area, from_noise, from_stored_rows]
)
def test_rows_from_the_graph(source):
    def program(open_session):
        batch, fills = source()
        loss = model(**batch)
        step, sess = sgd(0.1).minimize(loss), started(open_session())
        for fill in fills:
            sess.run(fill)
        return [sess.run([step, loss])[1] for _ in range(3)], sess

    on_both(program)


def test_sparse_feeds():
    def program(open_session):
        x = v1.sparse_placeholder(F64, [None, 3])
        loss = v1.reduce_mean(
            v1.tanh(v1.sparse_tensor_dense_matmul(x, weight("a", [3, 9])) @ weight("b", [9, 9]))
        )
        step, sess = sgd().minimize(loss), started(open_session())
        return sess.run([step, loss], {x: ([[0, 1], [2, 0], [3, 2]], [1, 2, 3], [4, 3])})[1], sess

    with v1.Graph().as_default():
        expected = program(v1.Session)[0]
    assert_close(program(spreading)[0], expected)


@pytest.mark.parametrize("in_branch", [False, True])
def test_seeded_noise_is_the_plain_programs_in_every_kind_of_run(in_branch):
    def program(open_session):
        x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
        hidden = x @ weight("w0", [3, 3])
        noisy = lambda: v1.nn.dropout(hidden, rate=0.3, seed=1)  # noqa: E731
        with control_flow(1):
            dropped = (
                v1.cond(v1.placeholder_with_default(True, []), noisy, lambda: hidden)
                if in_branch
                else noisy()
            )
        loss = model(dropped, y)
        action = v1.random.categorical(dropped, 1, seed=2)
        step, sess = sgd(0.1).minimize(loss), started(open_session())
        runs = [([loss, step], 7), ([action], 1), ([action], 4), ([loss], 5)] * 2
        return [sess.run(fetches, fed(rows))[0] for fetches, rows in runs], sess

    on_both(program, 3, share=0.4)


def test_side_effects_happen_once_whatever_is_fetched():
    def program(open_session):
        x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
        total = weight("total", [3])
        with v1.control_dependencies([total.assign_add(v1.reduce_mean(x, 0))]):
            loss = model(v1.identity(x), y)
        summary = v1.summary.scalar("loss", loss)
        step, sess = sgd(0.1).minimize(loss), started(open_session())
        return v1.Summary.FromString(sess.run([step, summary], fed())[1]).value[
            0
        ].simple_value, sess

    on_both(program, tolerance=1e-6)


def test_a_run_that_cannot_be_spread_runs_and_says_why_once(caplog, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("no such rule")

    def program(open_session):
        _, _, loss, step = training()
        sess = started(open_session())
        return [sess.run([step, loss], fed())[1] for _ in range(3)], sess

    monkeypatch.setattr(building.Partition, "compute", refuse)
    on_both(program, 0)
    assert logged(caplog).count("stays on one device") == 1 and "no such rule" in logged(caplog)


def test_a_graph_that_cannot_be_copied_runs_plainly(caplog, monkeypatch):
    def refuse(*_):
        raise ValueError("an odd op")

    def program(open_session):
        step, sess = training()[-1], started(open_session())
        return [sess.run([step, "loss:0"], fed())[1] for _ in range(2)], sess

    monkeypatch.setattr(Mirror, "_copy", refuse)
    on_both(program, 0)
    assert "an odd op" in logged(caplog)


def test_runs_with_nothing_to_share_say_nothing(caplog, tmp_path):
    x, _, loss, _ = training()
    with started(spreading()) as sess:
        saver = v1.train.Saver()
        saver.restore(sess, saver.save(sess, str(tmp_path / "model")))
        mg.set_weights(sess, mg.get_weights(sess))
        sess.run([x * 2], fed())
        sess.run(loss, fed(1))
        assert sess.plans == [] and logged(caplog) == ""


@pytest.mark.skipif(TOWERS < 2, reason="needs two devices")
def test_a_program_with_towers_of_its_own_is_left_alone(caplog):
    x, kernel, losses = v1.placeholder(F64, [None, 3]), weight("w", [3, 3]), []
    for device, part in zip(devices(2), v1.split(x, 2)):
        with v1.device(device):
            losses.append(v1.reduce_mean(part @ kernel))
    step = sgd().minimize(sum(losses))
    with started(spreading()) as sess:
        sess.run(step, {x: normal(4, 3)})
        assert sess.plans == [] and "towers of its own" in logged(caplog)


def test_a_trainer_runs_in_it():
    trainer = mg.Trainer(linear, sgd(), column([1]), 2, devices(2))
    with started(spreading()) as sess:
        assert trainer.fit(sess, [column([1, 3])] * 3).path.startswith("the loop")
        assert mg.get_weights(sess)["w"] == -5 and sess.plans == []


def test_enable_reaches_every_kind_of_session_and_is_undone():
    class Own(v1.Session):
        def __init__(self):
            super().__init__()
            self.is_own = True

    step = training()[-1]
    with mg.enable(devices(2)):
        for kind in (v1.Session, v1.InteractiveSession, Own):
            sess = started(kind())
            sess.run(step, fed())
            assert isinstance(sess, kind) and isinstance(sess, mg.Session) and len(sess.plans) == 1
            sess.close()
        with v1.train.MonitoredTrainingSession() as monitored:
            assert products_ran_on(monitored, step, fed()) == TOWERS
    with v1.Session() as sess:
        assert type(sess) is v1.Session and v1.get_default_session() is sess


def noisy_training():
    batch = from_iterator()[0]
    hidden = batch["x"] @ weight("w0", [3, 3]) + weight("idle", [3])  # whose gradient is rounding
    is_training = v1.placeholder_with_default(True, [])
    with control_flow(1):
        noise = v1.cond(
            is_training, lambda: v1.random.normal(v1.shape(hidden), dtype=F64), lambda: 0 * hidden
        )
    loss = model(hidden + noise, batch["y"])
    return loss, v1.train.AdamOptimizer(0.1, epsilon=1e-20).minimize(
        loss, v1.train.get_or_create_global_step()
    )


def test_check_repeats_a_run_from_one_state_and_consumes_one_batch(capsys):
    loss, step = noisy_training()
    with started(spreading(check=True)) as sess:
        for _ in range(5):
            sess.run([loss, step])
        assert sess.run(v1.train.get_global_step()) == 5
    printed = capsys.readouterr().err
    assert printed.count("One device took") == 1 and "of the arithmetic" in printed


def test_check_raises_on_a_difference(monkeypatch):
    v1.set_random_seed(0)
    loss, step = noisy_training()
    monkeypatch.setattr("multigpu_tf._reduce.sums._add", lambda tensors, method: tensors[0])
    with started(spreading(check=True)) as sess, pytest.raises(
        AssertionError, match="variable 'w1"
    ):
        sess.run([loss, step])


def test_a_monitored_session_with_hooks_that_fetch():
    step = training()[-1]
    seen = []
    hooks = [
        v1.train.LoggingTensorHook(["loss:0"], every_n_iter=1, formatter=seen.append),
        v1.train.NanTensorHook(step.graph.get_tensor_by_name("loss:0")),
    ]
    with v1.Session() as sess:
        expected = [started(sess).run("loss:0", fed())]
        expected += [(sess.run(step, fed()), sess.run("loss:0", fed()))[1] for _ in range(2)]
    with mg.enable(devices(2)), v1.train.MonitoredSession(hooks=hooks) as monitored:
        for _ in range(3):
            monitored.run(step, fed())
    assert_close([each["loss:0"] for each in seen], expected)
