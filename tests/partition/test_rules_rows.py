"""Joined batches, and shapes that take some following, with their gradients."""

import pytest

import multigpu_tf as mg
from tests.partition.cases import rows, w
from tests.partition.oracle import F64, assert_same, normal
from tests.support import IS_V1, devices, v1

pytestmark = pytest.mark.usefixtures("graph")


def shared(x):
    return v1.tanh(v1.matmul(x, w(3, 3)) + w(3))


def both(a, b):
    return shared(v1.concat([a, b], 0))


def count(x):
    """As programs write it: a number where the shape has one."""
    return x.shape.as_list()[0] or rows(x)


def flat(x):
    return v1.reshape(x, [-1])


def by_count(a, b):
    out = both(a, b)
    return out[: count(a)], out[count(a) :, 1:]


def by_slice(a, b):
    out = both(a, b)
    return v1.slice(out, [0, 0], [count(a), 2]), v1.slice(out, [count(a), 0], [-1, -1])


def three_batches(a, b):
    out = shared(v1.concat([a, b, v1.sin(a)], 0))
    return out[count(a) :], v1.split(out, [count(a), count(b), -1])


def discriminator(a, b):
    labels = v1.concat([v1.ones([count(a), 3], F64), v1.zeros([count(b), 3], F64)], 0)
    logits = both(a, b)
    return v1.reduce_mean(v1.nn.sigmoid_cross_entropy_with_logits(labels=labels, logits=logits))


def halves(a, b):
    out = both(a, b)
    return out[: rows(out) // 2] * out[rows(out) // 2 :]


def triplets(a, b):
    out, n = shared(v1.concat([a, b, b * b], 0)), count(a)
    return out[:n], out[n : 2 * n], out[2 * n :]


def on_second_axis(a, b):
    out = v1.concat([v1.transpose(a), v1.transpose(b)], 1)
    return v1.split(v1.reshape(v1.sin(flat(out)), v1.shape(out)), [count(a), count(b)], 1)


# Each takes two batches of shape [rows, 3].
ANY_COUNTS = {
    "concat": both,
    "split by counts": lambda a, b: v1.split(both(a, b), [count(a), count(b)]),
    "strided slices": by_count,
    "slices": by_slice,
    "three batches": three_batches,
    "one half unused": lambda a, b: v1.split(both(a, b), [count(a), -1])[1],
    "labels of both": discriminator,
    "joined when flat": lambda a, b: shared(v1.reshape(v1.concat([flat(a), flat(b)], 0), [-1, 3])),
    "on the second axis": on_second_axis,
    "two views": lambda a, b: v1.split(both(a, v1.sin(a)), 2),
    "tile": lambda a, b: [shared(v1.tile(a, [3, 1])), v1.tile(both(a, b), [2, 2])],
    "repeat": lambda a, b: shared(v1.repeat(a, 2, 0)),
    "normalized together": lambda a, b: both(a, b) - v1.reduce_mean(both(a, b), 0),
}
# These are written for equal counts, and still run on others.
EQUAL_COUNTS = {
    "split in two": lambda a, b: v1.multiply(*v1.split(both(a, b), 2)),
    "halves": halves,
    "reshaped in two": lambda a, b: v1.reduce_sum(v1.reshape(both(a, b), [2, -1, 3]), 0),
    "triplets": triplets,
}


def differentiated(case, counts):
    given = [v1.placeholder(F64, [each, 3]) for each in counts]
    before = len(v1.trainable_variables())
    outputs = v1.nest.flatten(case(*given))
    terms = [v1.reduce_sum(v1.sin(each)) for each in outputs]
    gradients = v1.gradients(terms, [*given, *v1.trainable_variables()[before:]])
    return [outputs, [each for each in gradients if each is not None]], given


def assert_stays(fetches, inputs):
    plan = mg.plan(fetches, inputs, devices(3))
    assert plan.on_one_device == []
    assert [line for line in plan.exchanges if "takes all rows" in line] == []


def check(case, fixed_counts, open_counts, stays=True):
    (loose, given), (fixed, more) = (differentiated(case, n) for n in [[None] * 2, fixed_counts])
    feeds = [
        {t: normal(n, 3, seed=i) for i, (t, n) in enumerate(zip(given + more, each + fixed_counts))}
        for each in open_counts
    ]
    assert_same([loose, fixed], given + more, feeds)
    if stays:
        assert_stays(loose, given)
        assert_stays(fixed, more)


@pytest.mark.parametrize("name", ANY_COUNTS)
def test_joined_batches_stay_on_the_towers(name):
    check(ANY_COUNTS[name], (5, 2), [(4, 4), (7, 2), (1, 5), (0, 2)])


@pytest.mark.parametrize("name", EQUAL_COUNTS)
def test_joined_batches_that_are_taken_to_be_equal(name):
    gathers = IS_V1 and name == "reshaped in two"  # in TensorFlow 1's gradient for it
    check(EQUAL_COUNTS[name], (4, 4), [(4, 4), (1, 1), (7, 1), (2, 4)], stays=not gathers)


def test_seeded_noise_on_joined_batches_follows_the_rows_places():
    a, b = v1.placeholder(F64, [None, 4]), v1.placeholder(F64, [None, 4])
    joined = v1.concat([a, b], 0)
    noisy = joined + v1.random.stateless_normal(v1.shape(joined), [1, 2], dtype=F64)
    assert_same(noisy, [a, b], [{a: normal(5, 4), b: normal(4, 4)}])
