"""The pieces of a step, each alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from multigpu_tf._compile.choose.forms import PLAIN
from multigpu_tf._compile.passes import copying
from multigpu_tf._reduce import merging
from multigpu_tf._reduce.peers import Peers, peers_of, require_equal
from multigpu_tf._reduce.placement import Variables
from multigpu_tf._reduce.slices import Partial
from multigpu_tf._reduce.tally import Tally
from multigpu_tf._tf import compat, roles, walk
from multigpu_tf._train.run.tuner import Tuner
from multigpu_tf._train.step import clipping, guard, noise, records, scaling
from multigpu_tf._train.step.accumulate import Accumulator
from multigpu_tf._train.step.undo import UndoLog
from tests.support import devices, scalar, session, v1

pytestmark = pytest.mark.usefixtures("graph")


def copy_of(result, old, new, **options):
    ops = copying.varying([result], [old], walk.ancestors([result]))
    with walk.recording_ops() as built:
        twin = copying.Copy(ops, [(old, new)], **options)[result]
    return twin, {op.type for op in built}


def test_a_copy_reads_its_own_input_and_shares_variables_and_placeholders():
    x, gain = v1.placeholder(v1.float64, []), v1.placeholder(v1.float64, [])
    twin, types = copy_of(x * scalar(value=3.0) * gain, x, v1.constant(5.0, v1.float64))
    assert not types & {"Placeholder", "VarHandleOp"}
    with session(1) as sess:
        assert sess.run(twin, {gain: 2}) == 30


def test_a_copy_of_a_loop_and_a_branch_runs_inside_a_loop():
    x = v1.placeholder(v1.int64, [])
    _, total = compat.while_loop(
        lambda i, _: i < x, lambda i, total: [i + 1, total + i], [x * 0, x * 0]
    )
    fork = guard.Fork(total > 1, total)
    result = guard.either(fork.yes * 10, fork.no)
    zero = v1.constant(0, v1.int64)
    _, found = compat.while_loop(
        lambda i, _: i < 5, lambda i, sum_: [i + 1, sum_ + copy_of(result, x, i)[0]], [zero, zero]
    )
    with session(1) as sess:
        assert sess.run(found) == 0 + 0 + 1 + 30 + 60


@pytest.mark.parametrize("seed", range(12))
def test_a_copy_on_static_shapes_has_the_same_gradients_and_no_shape_ops(seed):
    rng = np.random.RandomState(seed)
    shape = [int(size) for size in rng.randint(1, 4, rng.randint(1, 5))]
    other = [size if rng.rand() < 0.5 else 1 for size in shape[1:]][rng.randint(len(shape)) :]
    axes = [
        int(axis) - len(shape) * (seed % 2) for axis in np.flatnonzero(rng.rand(len(shape)) < 0.6)
    ]
    x, w = v1.placeholder(v1.float64, [None, *shape[1:]]), v1.constant(rng.normal(size=other))
    loss = v1.reduce_sum(v1.square(v1.reduce_mean(v1.sin(x * w) - w, axes, keepdims=seed % 3 == 0)))
    slopes = v1.concat([v1.reshape(slope, [-1]) for slope in v1.gradients(loss, [x, w])], 0)
    values = rng.normal(size=shape)
    twin, types = copy_of(slopes, x, v1.constant(values), full_batch=True)
    assert not types & {"Shape", "BroadcastGradientArgs", "DynamicStitch"}
    with session(1) as sess:
        np.testing.assert_allclose(*sess.run([twin, slopes], {x: values}), atol=1e-12)


def test_a_bad_constant_index_is_not_folded_away():
    x = v1.placeholder(v1.float64, [None])
    twin, _ = copy_of(v1.gather(v1.shape(x), [-1]), x, v1.zeros([2], v1.float64), full_batch=True)
    with session(1) as sess, pytest.raises(v1.errors.InvalidArgumentError):
        sess.run(twin)


def test_roles_follow_how_an_op_was_built_and_pass_to_its_copies():
    x = v1.placeholder(v1.float64, [])
    with roles.building(roles.Role.INPUT):
        ours = v1.sin(x)
    with v1.name_scope("mg_input/"):
        theirs = v1.cos(ours)
    twin, _ = copy_of(theirs, x, x + 1)
    assert [roles.of(twin.op), roles.of(twin.op.inputs[0].op)] == [None, roles.Role.INPUT]


def test_keyed_noise_depends_on_its_seed_and_the_batch_number_alone():
    number = v1.placeholder(v1.int32, [])
    draws = [v1.random.uniform([8], seed=seed) * 1 for seed in (1, 1, 2)]
    shuffled = v1.random.shuffle(v1.range(8), seed=1)
    record = v1.group(draws, shuffled, v1.random.uniform([]))
    own = walk.ancestors([record]) - {shuffled.op}
    assert noise.key_the_rest(record, own, number, Variables(devices(1))) == [shuffled.op]
    with session(1) as sess:
        first, later, again = (np.array(sess.run(draws, {number: n})) for n in (0, 1, 0))
    assert (first == again).all() and (first != later).all()
    assert (first[0] == first[1]).all() and (first[0] != first[2]).all()


def test_a_stage_runs_only_behind_its_fork_and_its_variables_initialize_freely():
    def build():
        return v1.Variable(v1.zeros_like(w), name="count").assign_add(w)

    w, go = scalar(value=2.0), v1.placeholder(v1.bool, [])
    stage, fork = guard.Stage(build), guard.Fork(go, v1.constant(0))
    stage.start_after([fork.yes.op])
    done = guard.either(guard.after([stage.result], fork.yes), fork.no)
    assert [variable.name for variable in stage.written] == ["count"]
    with session(1) as sess:
        for wanted in (True, False, True):
            sess.run(done, {go: wanted})
        assert sess.run(v1.global_variables()[1]) == 4


@pytest.mark.parametrize("use_resource", [True, False])
def test_an_assignment_that_the_loss_needs_is_undone(use_resource):
    count = v1.Variable(1.0, use_resource=use_resource)
    undo = UndoLog([count.op], None, "/cpu:0")
    with v1.control_dependencies(undo.opened):
        loss = count.assign_add(1.0) * 1
    with session(1) as sess:
        sess.run(undo.start)
        assert [sess.run(loss), sess.run(loss)] == [2, 3]
        sess.run(undo.roll_back)
        assert sess.run(count) == 2


def test_accumulation_weighs_its_batches_and_starts_again():
    value, weight = v1.placeholder(v1.float64, []), v1.placeholder(v1.float64, [])
    accumulator = Accumulator()
    totals, loss = accumulator.add([Partial([value], [scalar()], weight)], value, [])
    with accumulator.closing():
        (mean,) = accumulator.means(totals)[0].gradients
        record = records.pack([mean, loss, loss])
    record, _ = accumulator.finish(record, None, [])
    with session(1) as sess:
        sess.run(accumulator.clear)
        found = [
            sess.run(record, {value: v, weight: w, accumulator.closes: closes})[0]
            for v, w, closes in [(1, 3, False), (5, 1, True), (7, 2, True)]
        ]
    assert found == [0, 2, 7]


def test_the_dynamic_scale_answers_overflow_but_not_a_bad_loss():
    scale = scaling.DynamicScale()
    good, loss = v1.placeholder(v1.bool, []), v1.placeholder(v1.float32, [])
    step = scale.adjusted(v1.stack([0.0, loss]), good)
    with session(1) as sess:
        sess.run(scale.load, {scale.new_state: [8, scaling.GROWTH_PERIOD - 2]})
        states = []
        for feed in [(True, 1), (False, np.nan), (True, 1), (False, 1)]:
            sess.run(step, dict(zip([good, loss], feed)))
            states.append(sess.run(scale.state).tolist())
    assert states == [[8, 1999], [8, 1999], [16, 0], [8, 0]]


@pytest.mark.parametrize("limit, factor", [(2.5, 0.5), (10, 1)])
def test_clipping_takes_one_norm_over_dense_and_sparse_gradients(limit, factor):
    gradients = [v1.constant([3.0]), None, v1.IndexedSlices(v1.constant([4.0]), v1.constant([1]))]
    dense, missing, sparse = clipping.clip(gradients, clipping.half_squared_norm(gradients), limit)
    with session(1) as sess:
        assert np.ravel(sess.run([dense, sparse.values])).tolist() == [3 * factor, 4 * factor]
    assert missing is None


@pytest.mark.parametrize(
    "rule, expected",
    [
        (merging.SUM, [5, 8]),
        (merging.MIN, [1, 3]),
        (merging.MAX, [4, 5]),
        (merging.FIRST, [1, 5]),
        (merging.ROWS, [1, 5, 4, 3]),
    ],
)
def test_a_rule_joins_alike_in_the_graph_and_on_the_host(rule, expected):
    parts = np.array([[1.0, 5.0], [4.0, 3.0]])
    with session(1) as sess:
        assert sess.run(rule.join(list(map(v1.constant, parts)))).tolist() == expected
    assert rule.join_arrays(parts).tolist() == expected


def test_tallies_of_ranks_merge_as_their_batches_would():
    kinds = {"mean": merging.MEAN, "top": merging.MAX, "unseen": merging.SUM}
    tallies = [Tally(kinds), Tally(kinds)]
    for tally, values, weights in zip(tallies, [[1, np.nan], [5]], [[3, 0], [1]]):
        tally.add("mean", np.array(values), np.array(weights))
        tally.add("top", np.array(values[:1]), np.array(weights[:1]))
    total = Tally(kinds, *(tally.state for tally in tallies))
    assert [total.result("mean"), total.result("top")] == [2, 5]
    assert np.isnan(total.result("unseen"))


def test_peers_alone_and_in_disagreement():
    assert peers_of(None).together(lambda: 3, str) == (3, ["3"])
    assert Peers(["/cpu:0", "/cpu:1"]).devices(2) == ["/cpu:0", "/cpu:1"]
    with pytest.raises(TypeError, match="distributed"):
        peers_of("ranks")
    with pytest.raises(ValueError, match=r"sizes: rank 1 has \[3\], rank 0 has \[2\]"):
        require_equal("sizes", [[1, 2], [1, 3]])


def test_the_pace_aims_at_half_a_second_and_halves_at_most():
    loop = SimpleNamespace(capacity=100)
    program = SimpleNamespace(
        peers=Peers(), first_loop=loop, jit=False, first_form=PLAIN, graph=v1.Graph()
    )
    pace, found = Tuner(program), []
    for seconds in (0.1, 100, 1e-9):
        pace.note(pace.updates(), seconds)
        found.append(pace.updates())
    assert found == [40, 20, 100]
