"""A result of the towers can be differentiated, to any order."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.partition.cases import w
from tests.partition.oracle import F64, assert_close, control_flow, normal, parallel, session
from tests.support import IS_V1, column, devices, v1

pytestmark = pytest.mark.usefixtures("graph")


def complex_loss(x):
    initial = v1.constant(1 + 1j, v1.complex128)
    product = v1.get_variable("z", initializer=initial, use_resource=True) * v1.complex(x, 0 * x)
    return v1.reduce_mean(v1.real(product) + 2 * v1.imag(product)), product


def test_a_complex_variable_and_a_complex_result():
    x = v1.placeholder(F64, [None])
    loss, product = parallel(complex_loss(x), [x])
    (z,) = v1.trainable_variables()
    gradients = [v1.gradients(each, z)[0] for each in (loss, v1.imag(product))]
    with session() as sess:
        assert_close(sess.run(gradients, {x: [1, 2, 6]}), [3 + 6j, 9j])


def test_a_complex_variable_gets_its_gradient_from_towers():
    towers = mg.Towers(
        lambda batch: complex_loss(batch["x"])[0], column([1, 2, 6]), devices(2), whole_batch=True
    )
    ((gradient, z),) = towers.gradients()
    with session(2) as sess:
        assert_close(sess.run([gradient, *v1.gradients(towers.outputs["loss"], z)]), [3 + 6j] * 2)


def in_loop(h):
    scale = w()
    return v1.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, v1.sin(t * scale)), [0, h])[1]


def in_branch(h):
    scale = w()
    return v1.cond(v1.size(h) > 0, lambda: v1.sin(h * scale), lambda: h)


LAYERS = {
    "swish": v1.nn.swish,
    "tanh": v1.tanh,
    "centered": lambda h: v1.square(h - v1.reduce_mean(h, 0)),
    "lookup": lambda h: v1.sin(h * v1.gather(w(9, 4), v1.range(v1.shape(h)[0]) % 2)),
    "branch": in_branch,
    "call": lambda h: v1.function(lambda t: v1.sin(t) * t, autograph=False)(h),
    "loop": in_loop,
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_gradient_penalty_that_is_built_afterwards(name):
    if IS_V1 and name == "loop":
        pytest.skip("TensorFlow 1 differentiates a loop only once")

    def run(spread):
        with v1.Graph().as_default(), control_flow(2):
            x = v1.placeholder(F64, [None, 3])
            scores = spread(LAYERS[name](x @ w(3, 4)) @ w(4, 1), [x])
            sources = [x, *v1.trainable_variables()]
            slopes = list(map(v1.convert_to_tensor, v1.gradients(v1.sin(scores), sources)))
            penalty = v1.add_n([v1.reduce_mean(v1.square(each)) for each in slopes])
            gradients = v1.gradients(penalty + v1.reduce_mean(scores), sources)
            with session() as sess:
                fetches = [slopes, list(map(v1.convert_to_tensor, gradients))]
                return [sess.run(fetches, {x: normal(rows, 3)}) for rows in (7, 2)]

    assert_close(run(parallel), run(lambda scores, _: scores))


def test_a_third_derivative_and_one_with_respect_to_the_seed():
    x, rows = v1.placeholder(F64, [None]), normal(5)
    y = parallel(v1.sin(x), [x])
    seed = v1.ones_like(y)
    (first,) = v1.gradients(y, x, seed)
    (third,) = v1.gradients(v1.gradients(first, x), x)
    with session() as sess:
        got = sess.run([third, *v1.gradients(first, seed)], {x: rows})
    assert_close(got, [-np.cos(rows), np.cos(rows)])


def test_a_variable_that_only_a_later_iteration_sees():
    x, late = v1.placeholder(F64, [None]), w()
    with control_flow(1):
        state = v1.while_loop(
            lambda i, *_: i < 3, lambda i, a, b, c: (i + 1, a + b, b + c, c * late), [0, x, x, x]
        )
    (gradient,) = v1.gradients(parallel(state[1], [x]), late)
    with session() as sess:
        assert sess.run(gradient, {x: [1, 2, 6]}) == 9


def test_the_ties_cost_nothing_in_a_run():
    x = v1.placeholder(F64, [None, 3])
    loss = parallel(v1.reduce_mean(x @ w(3, 4) @ w(4, 1)), [x])
    metadata = v1.RunMetadata()
    with session() as sess:
        sess.run(loss, {x: normal(7, 3)}, v1.RunOptions(output_partition_graphs=True), metadata)
    nodes = [node for part in metadata.partition_graphs for node in part.node]
    assert {node.op for node in nodes if node.name.startswith("mg_result")} <= {"Identity"}


def test_many_fetches_take_no_more_walks(monkeypatch):
    def steps(count):
        with v1.Graph().as_default():
            layers = [v1.placeholder(F64, [None])]
            for _ in range(count):
                layers.append(v1.sin(layers[-1]))
            calls.clear()
            parallel(layers[1:], layers[:1], 2)
            return len(calls)

    calls, predecessors = [], walk.predecessors
    monkeypatch.setattr(walk, "predecessors", lambda op: calls.append(op) or predecessors(op))
    assert steps(80) < 2.2 * steps(40)


@pytest.mark.parametrize("use_resource", [True, False])
def test_a_gradient_waits_for_its_sibling_only_where_an_update_could_overtake_a_read(use_resource):
    x = v1.placeholder(F64, [None, 3])
    first, second = (v1.Variable(normal(3, seed=n), use_resource=use_resource) for n in range(2))
    # The sum's gradient needs no variable, so only the gate makes an update wait for the reads.
    linear = v1.reduce_sum(v1.multiply(x * first, second, "linear"))
    curved = v1.reduce_sum(v1.sin(v1.multiply(x * first, second, "curved")))
    steps = [v1.train.GradientDescentOptimizer(0.1).minimize(loss) for loss in (linear, curved)]
    gates = [
        [op.name for op in walk.ancestors([step]) if "_grad/tuple/group_deps" in op.name]
        for step in mg.parallelize(steps, [x], devices(2))
    ]
    assert any("linear_grad" in name for name in gates[0])
    assert bool(gates[1]) != use_resource


def in_two_branches(count, t):
    for limit in (-100, -200):  # the first one's new name is then the second one's old name
        t = v1.cond(v1.reduce_sum(t) > limit, lambda t=t: count(v1.sin(t) * t), lambda t=t: t)
    return t, 2


def in_a_loop(count, t):
    return v1.while_loop(lambda i, _: i < 3, lambda i, a: (i + 1, count(v1.sin(a))), [0, t])[1], 3


def in_an_op_with_a_plain_name(count, t):
    return v1.sin(t * count(None)), 1


@pytest.mark.parametrize("body", [in_two_branches, in_a_loop, in_an_op_with_a_plain_name])
def test_a_function_that_is_differentiated_afterwards_has_its_effects_once(body):
    calls, expected = [], []

    def count(t):
        one = v1.py_func(lambda: calls.append(1) or np.float64(1), [], F64, name="one")
        one.set_shape([])
        return one if t is None else t * one

    def traced(t):
        result, times = body(count, t)
        expected[:] = [1] * times
        return result

    with control_flow(2):
        x = v1.placeholder(F64, [None, 3])
        plain = v1.function(traced, autograph=False)(x)
        spread = parallel(plain, [x], 2)
        ours, theirs = ([y, *v1.gradients(v1.sin(y), x)] for y in (spread, plain))
    with session(2) as sess:
        got = sess.run(ours, {x: normal(5, 3)})
        assert calls == expected
        assert_close(got, sess.run(theirs, {x: normal(5, 3)}))
