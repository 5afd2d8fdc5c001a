"""``map_fn`` and its relatives: each tower runs its own rows' iterations, if that is exact."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.layouts import LOCAL
from multigpu_tf._compile.pipeline import Partition
from multigpu_tf._reduce import spread as placement
from multigpu_tf._reduce.peers import peers_of
from multigpu_tf._tf.devices import resolve
from tests.partition.cases import w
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
from tests.support import (
    IS_V1,
    KERAS_3,
    assert_same_weights,
    batches,
    devices,
    sgd,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")


def count(x):
    return x.shape.as_list()[0] or v1.shape(x)[0]


def repeat(times, body, *first):
    """A loop whose body takes the iteration's number, and then the variables."""
    return v1.while_loop(
        lambda i, *_: i < times,
        lambda i, *rest: [i + 1, *v1.nest.flatten(body(i, *rest))],
        [0, *first],
    )[1:]


def by_index(x, body):
    (array,) = repeat(count(x), lambda i, a: a.write(i, body(i)), v1.TensorArray(F64, count(x)))
    return array.stack()


def with_weights(*shapes):
    """Creates the variables outside the loop, and gives them to the case after its inputs."""
    return lambda case: lambda x, ids: case(x, ids, *(w(*shape) for shape in shapes))


@with_weights([3, 3])
def product(x, ids, kernel):
    return v1.map_fn(lambda row: v1.tanh(row @ kernel), x)


@with_weights([3])
def several(x, ids, scale):
    def body(rows):
        return {"a": v1.sin(rows[0] * scale), "b": rows[1] + 1, "c": v1.reduce_sum(rows[0])}

    return v1.map_fn(body, (x, ids), {"a": F64, "b": v1.int32, "c": F64})


@with_weights([3])
def branch(x, ids, scale):
    scale = v1.identity(scale)  # TensorFlow 1 cannot differentiate a read in a branch in a loop
    return v1.map_fn(lambda r: v1.cond(r[0, 0] > 0, lambda: v1.sin(r * scale), lambda: r * r), x)


@with_weights([3, 3])
def inner_loop(x, ids, kernel):
    def body(rows):
        return repeat(rows[1][0], lambda i, h: v1.tanh(h @ kernel), rows[0])[0]

    return v1.map_fn(body, (x, ids), F64)


@with_weights([3])
def inner_map(x, ids, scale):
    return v1.map_fn(lambda row: v1.map_fn(lambda r: v1.sin(r * scale), row), x)


@with_weights([3])
def two_maps(x, ids, scale):
    return v1.map_fn(v1.sin, v1.map_fn(lambda row: v1.cos(row * scale), x) + x)


@with_weights([3])
def in_a_branch(x, ids, scale):
    def mapped():
        return v1.map_fn(lambda row: v1.sin(row * scale), x)

    return v1.cond(v1.size(x) > 12, mapped, lambda: 2 * x)


@with_weights([3])
def in_a_loop(x, ids, scale):
    return repeat(2, lambda i, h: v1.map_fn(lambda row: v1.sin(row * scale), h), x)


@with_weights([3])
def in_a_function(x, ids, scale):
    return v1.function(lambda t: v1.map_fn(lambda r: v1.sin(r * scale), t), autograph=False)(x)


@with_weights([3])
def a_sum(x, ids, scale):
    rows = v1.TensorArray(F64, count(x), element_shape=[2, 3]).unstack(x)
    return repeat(count(x), lambda i, s: s + v1.sin(rows.read(i) * scale), v1.ones([2, 3], F64))


def lengths_of_its_own(x, ids):
    def body(rows):
        return v1.tile(v1.sin(rows[0]), [1 + v1.minimum(rows[1][0], 0), 2])

    return v1.map_fn(body, (x, ids), F64)


def a_rank_of_its_own(x, ids):
    def body(rows):
        return v1.reshape(v1.sin(rows[0]), v1.constant([3, 2, 1])[: 2 + v1.minimum(rows[1][0], 0)])

    return v1.map_fn(body, (x, ids), F64)


# Each takes rows of shape [2, 3], and two integers for each row.
ON_TOWERS = {
    "lengths of its own": lengths_of_its_own,
    "a product": product,
    "several inputs and outputs": several,
    "a branch": branch,
    "an inner loop": inner_loop,
    "an inner map": inner_map,
    "two maps": two_maps,
    "in a branch": in_a_branch,
    "in a loop": in_a_loop,
    "in a function": in_a_function,
    "a sum": a_sum,
    "an op with no rule": lambda x, ids: v1.map_fn(lambda r: v1.size(v1.unique(r)[0]), ids),
    "folded rows": lambda x, ids: v1.map_fn(v1.sin, v1.reshape(x, [-1, 3])),
    "a statistic of the batch": lambda x, ids: (
        lambda mean: v1.map_fn(lambda row: v1.sin(row - mean), x)
    )(v1.reduce_mean(x, 0)),
}
# The loop is shared out, but all rows of something cross.
SHARED_OUT = {
    "a rank of its own": a_rank_of_its_own,
    "an index": lambda x, ids: by_index(x, lambda i: v1.sin(x[i, 1]) * v1.cast(i + ids[i, 0], F64)),
    "a range": lambda x, ids: v1.map_fn(lambda i: v1.gather(x, i) ** 2, v1.range(count(x)), F64),
    "each row against all": lambda x, ids: v1.map_fn(lambda r: v1.reduce_sum(v1.sin(r - x), 0), x),
    "its own row and the first": lambda x, ids: by_index(x, lambda i: x[i] * x[0]),
    "a lookup": with_weights([4, 3])(
        lambda x, ids, table: v1.map_fn(lambda r: v1.sin(v1.gather(table, r)), ids, F64)
    ),
}


def reads_an_earlier_result(x, ids):
    first = v1.TensorArray(F64, count(x), clear_after_read=False, element_shape=[2, 3])

    def body(i, array):
        before = v1.cond(i > 0, lambda: array.read(i - 1), lambda: x[0])
        return array.write(i, v1.sin(before + x[i]))

    return repeat(count(x), body, first)[0].stack()


def writes_backwards(x, ids):
    array = v1.TensorArray(F64, count(x))
    return repeat(count(x), lambda i, a: a.write(count(x) - 1 - i, x[i]), array)[0].stack()


def reads_one_result(x, ids):
    return repeat(count(x), lambda i, a: a.write(i, x[i]), v1.TensorArray(F64, count(x)))[0].read(1)


def counts_in_a_variable(x, ids):
    calls = v1.get_variable(
        f"calls{len(v1.global_variables())}", initializer=np.zeros([]), use_resource=True
    )
    return v1.map_fn(lambda row: row * calls.assign_add(1), x, parallel_iterations=1)


def stops_early(x, ids):
    return v1.while_loop(
        lambda i, _: v1.logical_and(i < count(x), i < 3),
        lambda i, total: (i + 1, total + x[i]),
        (0, v1.zeros([2, 3], F64)),
    )


def has_spare_elements(x, ids):
    array = v1.TensorArray(F64, count(x) + 1, element_shape=[2, 3])
    return repeat(count(x), lambda i, a: a.write(i, x[i]), array)[0].stack()


SEQUENTIAL = {
    "scan": lambda x, ids: v1.scan(lambda total, row: total + row, x),
    "foldl": lambda x, ids: v1.foldl(lambda total, row: v1.sin(total) + row, x, x[0]),
    "row minus total": lambda x, ids: repeat(count(x), lambda i, total: x[i] - total, x[0]),
    "a total that is read": lambda x, ids: repeat(count(x), lambda i, t: t + x[i] * t, x[0]),
    "the last row": lambda x, ids: repeat(count(x), lambda i, _: x[i], x[0]),
    "a map over another axis": lambda x, ids: v1.map_fn(v1.sin, v1.transpose(x, [1, 0, 2])),
    **{
        each.__name__.replace("_", " "): each
        for each in (
            reads_an_earlier_result,
            writes_backwards,
            reads_one_result,
            counts_in_a_variable,
            stops_early,
            has_spare_elements,
        )
    },
}


def inputs(rows=None):
    return [v1.placeholder(F64, [rows, 2, 3]), v1.placeholder(v1.int32, [rows, 2])]


def slopes(outputs, sources):
    terms = [v1.sin(each) for each in v1.nest.flatten(outputs) if each.dtype.is_floating]
    found = v1.gradients(terms, sources) if terms else []
    return [v1.convert_to_tensor(each) for each in found if each is not None]


def shared_out(fetches, given):
    """For each loop, whether the towers share it out."""
    _, nodes = Analysis([(each, 0) for each in given]).extend(v1.nest.flatten(fetches))
    return [node.outputs[0].layout is LOCAL for node in nodes if node.type == "LoopCond"]


def require(version):
    if IS_V1 and version == 2:
        pytest.skip("TensorFlow 1 cannot differentiate nested v2 control flow in float64")


def check(case, version, rows):
    require(version)
    with control_flow(version), v1.variable_scope("", use_resource=version == 2 or None):
        given = inputs(rows)
        outputs = case(*given)
        fetches = [outputs, slopes(outputs, [given[0], *v1.trainable_variables()])]
    assert_same(fetches, given, feeds_for(given))
    return fetches, given


def assert_stays_on_towers(fetches, given):
    plan = mg.plan(fetches, given, devices(3))
    assert plan.on_one_device == [], plan
    assert not [each for each in plan.exchanges if "all rows" in each], plan


def forms(cases):
    """Each case with both kinds of control flow, and in turn with open and fixed row counts."""
    counts = [(None, 5), (2, None), (None, None)]
    found = [(name, v, counts[at % 3][v - 1]) for at, name in enumerate(cases) for v in (1, 2)]
    return pytest.mark.parametrize("name, version, rows", found)


@forms(ON_TOWERS)
def test_a_map_keeps_its_rows_on_the_towers(name, version, rows):
    fetches, given = check(ON_TOWERS[name], version, rows)
    assert any(shared_out(fetches, given))
    assert_stays_on_towers(fetches, given)


@forms(SHARED_OUT)
def test_independent_iterations_are_shared_out(name, version, rows):
    assert all(shared_out(*check(SHARED_OUT[name], version, rows)))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", SEQUENTIAL)
def test_other_loops_run_all_their_iterations(name, version):
    with control_flow(version):
        given = inputs()
        outputs = SEQUENTIAL[name](*given)
    assert not any(shared_out(outputs, given))
    assert_same(outputs, given, feeds_for(given))


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["a branch", "an inner loop", "in a loop", "a sum", "a lookup"])
def test_a_map_can_be_differentiated_after_it_is_spread(name, version):
    require(version)
    with control_flow(version), v1.variable_scope("", use_resource=True):
        given = inputs()
        (output,) = v1.nest.flatten({**ON_TOWERS, **SHARED_OUT}[name](*given))
        spread = parallel(output, given)
        got, expected = (slopes(each, v1.trainable_variables()) for each in (spread, output))
    with session() as sess:
        for feed in feeds_for(given):
            assert_close(*sess.run([got, expected], feed))


@pytest.mark.parametrize("version", [1, 2])
def test_a_state_that_is_asked_for_later_goes_from_tower_to_tower(version):
    x, _ = inputs()

    def body(i, array, state):
        return array.write(i, x[i]), v1.sin(state) + x[i]

    with control_flow(version):
        array, state = repeat(count(x), body, v1.TensorArray(F64, count(x)), v1.ones([2, 3], F64))
    partition = Partition([(x, 0)], placement.choose(resolve(devices(3)), None), peers_of(None))
    partition.compute([[array.stack()]])
    (spread,) = partition.compute([[state]])
    assert all(n.outputs[0].layout is LOCAL for n in partition.analysis.nodes if n.type == "Sin")
    with session() as sess:
        for feed in feeds_for([x]):
            assert_close(*sess.run([spread, state], feed))


def test_a_loop_may_take_the_first_rows_of_a_longer_input():
    x, ids = given = inputs()
    output = by_index(x, lambda i: x[i] * v1.cast(ids[i, 0] + v1.shape(ids)[0], F64))
    few, many = feeds_for(given, (4, 7))
    assert all(shared_out(output, given))
    assert_same(output, given, [few, {**many, x: few[x]}])


def test_a_map_has_second_derivatives():
    with control_flow(2), v1.variable_scope("", use_resource=True):
        given = inputs()
        first = slopes(product(*given), given[0])
        second = slopes(first, v1.trainable_variables())
    assert_same(second, given, feeds_for(given))
    assert shared_out(second, given) == [True] * 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_trainer_takes_the_gradient_of_a_map(version):
    data = {"x": normal(9, 2, 3), "ids": np.arange(18, dtype=np.int32).reshape(9, 2) % 4}

    def loss(batch):
        table, kernel = weight("table", [4, 3]), weight("kernel", [3, 3])
        rows = batch["x"], batch["ids"]
        mapped = v1.map_fn(lambda r: v1.sin(r[0] @ kernel + v1.gather(table, r[1])), rows, F64)
        return v1.reduce_mean(mapped)

    with control_flow(version):
        expected = train_plainly(loss, sgd(), batches(data, 7))
        trainer = mg.Trainer(loss, sgd(), data, 7, devices(3), whole_batch=True)
    with session() as sess:
        trainer.fit(sess, data, shuffle=False)
        assert_same_weights(mg.get_weights(sess), expected)
    frames = [op.get_attr("frame_name") for op in sess.graph.get_operations() if op.type == "Enter"]
    assert any(each.endswith(b"tower_2") for each in frames)


def augment(image):
    image = v1.image.random_flip_left_right(v1.image.random_brightness(image, 0.5))
    return v1.image.resize(v1.image.random_crop(image, [3, 3, 3]), [4, 4])


@pytest.mark.parametrize("version", [1, 2])
def test_seeded_noise_in_a_map_does_not_depend_on_the_towers(version):
    v1.set_random_seed(1)
    images = v1.placeholder(v1.float32, [None, 5, 5, 3])
    with control_flow(version):
        output = v1.map_fn(augment, images)
    assert all(shared_out(output, [images]))
    spread = [parallel(output, [images], towers) for towers in (1, 2, 3)]
    with session() as sess:
        one, two, three = sess.run(spread, {images: np.tile(normal(5, 5, 3), [5, 1, 1, 1])})
    assert_close([two, three], [one, one])
    assert len({row.tobytes() for row in one}) == 5


@pytest.mark.parametrize("version", [1, 2])
def test_each_tower_decodes_its_own_images(version):
    files = v1.placeholder(v1.string, [None])
    with control_flow(version):
        output = v1.map_fn(
            lambda file: v1.image.resize(v1.image.decode_png(file, 3), [4, 4]), files, v1.float32
        )
    pixels = [np.uint8(99 * abs(normal(2 + row, 3, 3))) for row in range(5)]
    with session() as sess:
        encoded = sess.run(list(map(v1.image.encode_png, pixels)))
    assert_same(output, [files], [{files: encoded}, {files: encoded[:2]}])
    assert all(shared_out(output, [files]))


def keras_map(function, elements):
    if not KERAS_3:
        pytest.skip("needs Keras 3")
    return pytest.importorskip("keras").ops.vectorized_map(function, elements)


@with_weights([3, 3])
def row_gradients(x, ids, kernel):
    return v1.vectorized_map(lambda row: v1.gradients(v1.sin(row @ kernel), kernel)[0], x)


def scaled_by_distinct_ids(rows):
    """``unique`` cannot be vectorized, so it gets a loop of its own."""
    return v1.sin(rows[0]) * v1.cast(v1.unique(rows[1])[1], F64)[:, None]


VECTORIZED = {
    "a product": with_weights([3, 3])(
        lambda x, ids, kernel: v1.vectorized_map(lambda row: v1.tanh(row @ kernel), x)
    ),
    "each row's gradient": row_gradients,
    "two inputs": lambda x, ids: v1.vectorized_map(
        lambda rows: rows[0] * v1.cast(rows[1], F64)[:, None], (x, ids)
    ),
    "a fallback": lambda x, ids: v1.vectorized_map(lambda row: v1.unique(row)[1], ids),
    "a fallback, two inputs": lambda x, ids: v1.vectorized_map(scaled_by_distinct_ids, (x, ids)),
    "Keras": lambda x, ids: keras_map(lambda row: v1.nn.softmax(row[::-1]), x),
}


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 has no fallback, and no broadcasting")
@pytest.mark.parametrize("rows", [None, 5])
@pytest.mark.parametrize("name", VECTORIZED)
def test_a_vectorized_map_keeps_its_rows_on_the_towers(name, rows):
    fetches, given = check(VECTORIZED[name], 2, rows)
    assert all(shared_out(fetches, given))
    assert_stays_on_towers(fetches, given)


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 has no fallback, and no broadcasting")
def test_a_vectorized_map_repeats_a_single_row():
    x, ids = given = inputs()
    output = v1.vectorized_map(scaled_by_distinct_ids, (x, ids))
    one, many = feeds_for(given, (1, 5))
    assert_same(output, given, [{**many, x: one[x]}, {**many, ids: one[ids]}, one])
