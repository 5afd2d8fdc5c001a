"""A run that is often repeated gets a form of its own, with the same results."""

import concurrent.futures
import functools

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.choose import towers
from multigpu_tf._compile.passes import xla
from multigpu_tf._tf import compat, threads
from tests.core.test_choosing import free_compiling  # noqa: F401
from tests.partition.oracle import control_flow, normal
from tests.session.both import (
    F64,
    TOWERS,
    fed,
    model,
    nodes_of,
    on_both,
    spreading,
    started,
    training,
)
from tests.support import IS_V1, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph", "free_compiling")
THAT_PAYS = towers.that_pays
FAST = "fixed shapes" + ", compiled" * (not IS_V1)
RUNS = 70


def with_noise(x):
    return v1.nn.dropout(x @ weight("w0", [3, 3]), rate=0.2)


def with_a_loop(x):
    kernel = weight("w0", [3, 3])
    with control_flow(1):
        return v1.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, v1.tanh(h @ kernel)), [0, x])[
            1
        ]


def with_a_reference_and_a_table(x):
    table = v1.Variable(normal(9, 3), use_resource=False, name="table")
    return x + v1.gather(table, v1.range(v1.shape(x)[0]))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize(
    "first", [v1.identity, with_noise, with_a_loop, with_a_reference_and_a_table]
)
def test_the_fast_form_gives_the_plain_programs_values(first, count):
    def program(open_session):
        v1.set_random_seed(1)
        x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
        hidden = first(x)
        for layer in range(3):
            hidden = v1.tanh(hidden @ weight(f"layer{layer}", [3, 3]))
        loss, rate = model(hidden, y), v1.placeholder(F64, [])
        step, sess = sgd(rate).minimize(loss), started(open_session())
        lengths = [7] * RUNS + [5, 7]
        return [sess.run([loss, step], {**fed(n), rate: 0.01})[0] for n in lengths], sess

    (plan,) = on_both(program, share=-1, towers=count).plans
    assert (
        "fixed shapes" if first is with_a_loop else FAST
    ) in plan.choice and plan.towers == count


@pytest.mark.skipif(IS_V1 or compat.device_count("GPU") > 0, reason="needs XLA, and no GPU")
@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("has_second_thread", [False, True])
def test_the_update_is_compiled_too_unless_several_threads_train(
    monkeypatch, count, has_second_thread
):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 10)
    monkeypatch.setattr(threads, "one_is_best", lambda *_: False)
    updates = []

    def program(open_session):
        v1.set_random_seed(1)
        x, y = v1.placeholder(F64, [None, 3], "x"), v1.placeholder(F64, [None], "y")
        for layer in range(3):
            x = v1.tanh(x @ weight(f"layer{layer}", [3, 3]))
        loss = model(x, y)
        step, sess = v1.train.AdamOptimizer(0.01).minimize(loss), started(open_session())
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            first = functools.partial(sess.run, [loss, step], fed(7))
            pool.submit(first).result() if has_second_thread else first()
        losses = [sess.run([loss, step], fed(7))[0] for _ in range(RUNS)]
        updates.append(any("ApplyAdam" in node.op for node in nodes_of(sess, [loss, step], fed(7))))
        return losses, sess

    assert FAST in on_both(program, share=-1, towers=count).plans[0].choice
    assert updates == [True, has_second_thread]


def test_only_a_few_shapes_get_a_form_of_their_own():
    v1.set_random_seed(1)
    step, sizes = training()[-1], []
    with started(spreading(1)) as sess:
        for rows in range(2, 9):
            for _ in range(RUNS):
                sess.run(step, fed(rows))
            sizes.append(sess._router.mirror.graph.version)
    assert len(set(sizes)) == 4


LABELS = {
    "fed": lambda y: y,
    "cast": lambda y: v1.cast(y, v1.int64),
    "computed": lambda y: v1.abs(y),
}


@pytest.mark.parametrize("labels", LABELS)
def test_the_fast_form_still_refuses_bad_feeds_labels_and_divisors(labels):
    v1.set_random_seed(1)
    x, y, n = (v1.placeholder(*each) for each in [(F64, [None, 3]), *[(v1.int32, [None])] * 2])
    logits = v1.tanh(x @ weight("a", [3, 3])) @ weight("b", [3, 3]) @ weight("c", [3, 3])
    logits = v1.tanh(logits * v1.cast(4 // n, F64)[:, None]) @ weight("d", [3, 3])
    losses = v1.nn.sparse_softmax_cross_entropy_with_logits(labels=LABELS[labels](y), logits=logits)
    step, good = sgd(0.1).minimize(v1.reduce_mean(losses)), {x: normal(2, 3), y: [0, 2], n: [1, 2]}
    with started(spreading(1)) as sess:
        for _ in range(RUNS):
            sess.run(step, good)
        assert FAST in sess.plans[0].choice
        with pytest.raises(ValueError, match="Cannot feed value of shape"):
            sess.run(step, {**good, x: normal(2, 4)})
        with pytest.raises(v1.errors.InvalidArgumentError, match="division by zero"):
            sess.run(step, {**good, n: [1, 0]})
        if "cpu" in sess._router._variables.home:
            with pytest.raises(v1.errors.InvalidArgumentError, match=r"3.*\[0, 3\)"):
                sess.run(step, {**good, y: [0, 3]})
        assert all(np.isfinite(each).all() for each in mg.get_weights(sess).values())


def in_a_branch(rows, step):
    return v1.cond(rows[0] > 0, lambda: v1.group(step()), v1.no_op)


def behind_a_shape(rows, step):
    with v1.control_dependencies([step()]):
        checked = v1.identity(rows)
    return v1.shape(checked)


REACHED = {
    "as a target": in_a_branch,
    "in a group": lambda *given: v1.group(in_a_branch(*given)),
    "by a shape alone": behind_a_shape,
}


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("way", REACHED)
def test_the_fast_form_drops_no_effect(way, count):
    v1.set_random_seed(1)
    _, y, loss, train = training()
    runs = v1.Variable(0.0, trainable=False, use_resource=True)
    with control_flow(2):
        effect = REACHED[way](loss + 0 * y, lambda: runs.assign_add(1.0))
    with started(spreading(count)) as sess:
        for _ in range(RUNS):
            sess.run([train, effect], fed())
        assert "fixed shapes" in sess.plans[0].choice and sess.run(runs) == RUNS


@pytest.mark.skipif(TOWERS < 2, reason="needs two devices")
def test_a_small_run_that_does_not_train_stays_on_one_device(monkeypatch):
    monkeypatch.setattr(towers, "that_pays", THAT_PAYS)
    x = v1.placeholder(v1.float32, [None, 512])
    scores = x @ weight("w", [512, 512], np.float32)
    step = sgd().minimize(v1.reduce_mean(scores))
    with started(spreading()) as sess:
        for fetch, rows in [(scores, 4), (step, 4), (scores, 1 << 16)]:
            sess.run(fetch, {x: np.zeros((rows, 512), np.float32)})
    assert [plan.towers for plan in sess.plans] == [1, 2, 2]
    assert "too small to share" in str(sess.plans[0])
