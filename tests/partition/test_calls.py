"""A call's reads and writes come after all of its arguments, as on one device."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.read.reader import Reader
from tests.keras import versions
from tests.partition.oracle import (
    F64,
    assert_close,
    assert_same,
    control_flow,
    feeds_for,
    normal,
    parallel,
    session,
)
from tests.support import IS_V1, devices, v1

pytestmark = pytest.mark.usefixtures("graph")

ROWS = np.array([1.0, 2, 3, 6])


def function(body):
    return v1.function(body, autograph=False)


def in_if(body):
    return lambda x: v1.cond(v1.size(x) > 0, lambda: body(x), lambda: x)


def in_case(body):
    return lambda x: v1.switch_case(v1.rank(x), [lambda: x, lambda: body(x), lambda: -x])


def in_while(body):
    return lambda x: v1.while_loop(lambda i, _: i < 1, lambda i, t: (i + 1, body(t)), [0, x])[1]


FORMS = {
    "call": function,
    "if": in_if,
    "case": in_case,
    "while": in_while,
    "call in a call": lambda body: function(lambda x: function(body)(x) + 0),
    "while in a call": lambda body: function(in_while(body)),
    "call in a while": lambda body: in_while(function(body)),
    "if in a call": lambda body: function(in_if(body)),
}


def counter(name="n"):
    return v1.get_variable(name, initializer=v1.constant(0, F64), use_resource=True)


def slowly(x):
    """``x``, late enough that an op which does not wait for it runs first."""
    for _ in range(20):
        x = v1.cumsum(v1.stack([x, x]))[0]
    return x


@pytest.mark.parametrize("towers", [1, 2])
@pytest.mark.parametrize("form", FORMS)
def test_reads_and_writes_follow_the_arguments(form, towers):
    x, n, m = v1.placeholder(F64, [None]), counter(), counter("m")

    def count(variable):
        def body(t):
            with v1.control_dependencies([variable.assign_add(1)]):
                return 10 * t + variable.read_value()

        return FORMS[form](body)

    with control_flow(2):
        twice = count(n)(slowly(count(n)(slowly(x))))
        read_after_write = FORMS[form](lambda t: t * n.read_value())(slowly(twice))
        with v1.control_dependencies([slowly(x)]):
            early = m.read_value()
        write_after_read = count(m)(x + early)
    means = [v1.reduce_mean(t) for t in (twice, read_after_write, write_after_read)]
    # One tower would otherwise get the originals. No product here is float32.
    spread = mg.parallelize(means, [x], devices(towers), precision="bfloat16")
    with session(towers) as sess:
        for _ in range(5):
            sess.run([n.initializer, m.initializer])
            assert sess.run(spread, {x: ROWS}) == [312, 624, 31]
            assert sess.run([n, m]) == [2, 1]


def test_python_side_effects_follow_the_arguments():
    x, seen = v1.placeholder(F64, [None]), []

    def note(name):
        def body(t):
            with v1.control_dependencies([v1.py_func(lambda: seen.append(name), [], [])]):
                return t + 1

        return function(body)

    with v1.control_dependencies([slowly(x)]):
        first = note("first")(x)
    spread = parallel(note("second")(first), [x])
    with session() as sess:
        sess.run(spread, {x: ROWS})
    assert seen == ["first", "second"]


def test_a_call_in_a_v1_loop_follows_the_last_iteration():
    x, n = v1.placeholder(F64, [None]), counter()

    @function
    def body(t):
        with v1.control_dependencies([n.assign_add(1)]):
            return 10 * t + n.read_value()

    with control_flow(1):
        result = v1.while_loop(lambda i, _: i < 2, lambda i, t: (i + 1, body(slowly(t))), [0, x])
    spread = parallel(v1.reduce_mean(result[1]), [x])
    with session() as sess:
        assert sess.run(spread, {x: ROWS}) == 312


@pytest.mark.parametrize("reads", [False, True])
def test_the_write_behind_an_unused_argument_runs_as_on_one_device(reads):
    x, n, m = v1.placeholder(F64, [None]), counter(), counter("m")
    result = function(lambda t, unused: t + (m if reads else 1))(x, n.assign_add(1))
    assert_same(result, [x], feeds_for([x]))


@pytest.mark.skipif(IS_V1, reason="its Keras leaves the updates to the caller")
@pytest.mark.parametrize("version", versions.VERSIONS)
def test_a_keras_batch_norm_block_that_is_used_twice(version):
    x = v1.placeholder(v1.float32, [None, 3])
    layer = versions.load(version).layers.BatchNormalization(momentum=0.5)
    layer.build(x.shape)
    block = function(lambda t: 3 * layer(t, training=True) + 5)
    result = block(slowly(block(slowly(x))))
    spread, rows = parallel(result, [x]), normal(7, 3)
    mean, variance = (v1.convert_to_tensor(v) for v in (layer.moving_mean, layer.moving_variance))
    with session() as sess:
        sess.run(spread, {x: rows})
        # The second use sees rows whose mean is 5, and whose variance is about 9.
        assert_close(sess.run(mean), np.float32(rows.mean(0) / 4 + 5 / 2))
        assert_close(sess.run(variance), np.float32((1 + rows.var(0)) / 4 + 9 / 2), 2e-2)


def test_a_read_that_no_write_precedes_does_not_wait(graph):
    x, n = v1.placeholder(F64, [None, 2]), counter()
    w = v1.get_variable("w", [2, 2], F64, use_resource=True)

    @function
    def layer(t):
        n.assign_add(1)
        return v1.matmul(t, w)

    result, version = layer(layer(x)), graph.version
    parallel(result, [x])
    reads = [op for op in graph.get_operations()[version:] if op.type == "ReadVariableOp"]
    assert [op.control_inputs for op in reads if op.inputs[0] is w.handle] == [[]]
    assert mg.plan(result, [x], devices(3)).on_one_device == []


@pytest.mark.skipif(IS_V1, reason="it has no jit_compile")
def test_all_of_a_compiled_function_and_of_its_gradient_is_marked():
    x = v1.placeholder(F64, [None])
    inner = in_if(function(lambda t: v1.sin(t)))
    compiled = v1.function(lambda t: inner(t) * v1.sqrt(t), autograph=False, jit_compile=True)
    y = function(lambda t: v1.exp(compiled(t)))(x) + compiled(x)
    _, nodes = Reader([x]).read([y, *v1.gradients(y, x)])
    marks = {(node.type, node.must_compile) for node in nodes}
    inside = {"Sin", "Cos", "Sqrt", "SqrtGrad"}
    assert {each for each in marks if each[0] in {*inside, "Exp"}} == {
        *((kind, True) for kind in inside),
        ("Exp", False),
    }
