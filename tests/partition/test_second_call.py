"""The call for evaluation gets the variables that it means, and ops may come from anywhere."""

import itertools

import pytest

import multigpu_tf as mg
from multigpu_tf._tf import walk
from tests.keras import versions
from tests.partition.oracle import F64, assert_same, feeds_for
from tests.support import column, devices, session, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")

DATA, COUNT = column([1, 1]), itertools.count()


def evaluated(make):
    """The last variable that ``make`` creates, as evaluation sees it."""

    def tower(batch):
        return v1.reduce_mean(batch["x"] * make(mg.is_training())[-1])

    trainer = mg.Trainer(tower, sgd(), DATA, 2, devices(2), whole_batch=True)
    with session(2) as sess:
        return trainer.evaluate(sess, DATA)["loss"]


def around(value, name=None):
    """No two calls give the same initial value."""
    return v1.Variable(value + next(COUNT) * 1e-12, name=name, dtype=F64)


def through_another_line(training):
    def make(value):
        return around(value)

    if training:
        around(100.0)
        return [make(1.0)]
    return [make(1.0)]


MAKERS = {
    "values": lambda training: [v1.Variable(n, dtype=F64) for n in (100, 1)[not training :]],
    "names": lambda training: [around(n, f"v{n}") for n in (100, 1)[not training :]],
    "order": lambda training: [around(n) for n in (100, 1)],
    "callers": through_another_line,
}


@pytest.mark.parametrize("name", MAKERS)
def test_variables_from_one_line_are_told_apart(name):
    assert evaluated(MAKERS[name]) == pytest.approx(1)


def test_a_variable_that_only_evaluation_creates_is_refused():
    def make(training):
        if training:
            return [v1.Variable(100, dtype=F64)]
        return [v1.Variable(1, dtype=F64)]

    with pytest.raises(ValueError, match="created by a later call"):
        evaluated(make)


@pytest.mark.parametrize("version", versions.VERSIONS)
def test_layers_that_are_built_on_either_side_of_an_if(version):
    keras = versions.load(version)

    def make(training):
        model = keras.Sequential([keras.layers.Dense(1, dtype="float64") for _ in range(2)])
        if training:
            outputs.append(model(v1.ones([1, 1], F64), training=True))
        else:
            outputs.append(model(v1.ones([1, 1], F64), training=False))
        weights.append([each.handle.op for each in model.weights])
        return [outputs[-1][0, 0]]

    outputs, weights = [], []
    evaluated(make)
    assert len(weights) == 2 and weights[0] == weights[1]


def test_an_op_that_was_made_inside_eval():
    x = v1.placeholder(F64, [None])
    made = [eval("(lambda: v1.cumsum(x))()", {"v1": v1, "x": x}) for _ in range(3)]
    assert all(walk.users_line(each.op) for each in made)
    assert_same(made, [x], feeds_for([x]))


def test_variables_that_nothing_tells_apart_are_refused():
    with pytest.raises(ValueError, match="unclear which it means"):
        evaluated(lambda training: [around(n) for n in (100, 1)[not training :]])
