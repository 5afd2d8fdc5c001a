"""Row-wise functions whose shapes take some following, with their gradients."""

import numpy as np
import pytest

from tests.partition.cases import w
from tests.partition.oracle import F64, assert_same, feeds_for, normal, parallel, session
from tests.partition.test_rules_rows import assert_stays
from tests.support import IS_V1, v1

pytestmark = pytest.mark.usefixtures("graph")


def softmax_losses(x, y):
    labels = v1.stop_gradient(v1.nn.softmax(y))
    return [
        v1.nn.softmax_cross_entropy_with_logits_v2(labels, x),
        v1.nn.softmax_cross_entropy_with_logits_v2(labels, x, axis=1),
    ]


def ellipses(x, y):
    if IS_V1:  # its einsum is made of products and reshapes, and knows no ellipsis between others
        return v1.einsum("bij,bkj->bik", x, y)
    return [v1.einsum("...ij,...jk->...ik", x, w(3, 2)), v1.einsum("b...i,b...i->b...", x, y)]


# Each takes two inputs of shape [rows, 2, 3].
CASES = {
    "products": lambda x, y: [v1.reduce_prod(x, 1), v1.reduce_prod(y, [1, 2])],
    "einsum": ellipses,
    "softmax losses": softmax_losses,
    "tensordot": lambda x, y: [v1.tensordot(x, w(2, 3, 2), 2), v1.tensordot(w(4, 2), y, [1, 1])],
    "norms": lambda x, y: [v1.norm(x, axis=1), v1.norm(y, np.inf, axis=2), v1.nn.moments(x, [1])],
}


def differentiated(case, *shape):
    given = [v1.placeholder(F64, shape) for _ in range(2)]
    before = len(v1.trainable_variables())
    outputs = v1.nest.flatten(case(*given))
    terms = [v1.reduce_sum(v1.sin(each)) for each in outputs]
    gradients = v1.gradients(terms, [*given, *v1.trainable_variables()[before:]])
    return [outputs, [each for each in gradients if each is not None]], given


@pytest.mark.parametrize("name", CASES)
def test_a_function_stays_on_the_towers(name):
    fetches, given = differentiated(CASES[name], None, 2, 3)
    assert_same(fetches, given, feeds_for(given))
    assert_stays(fetches, given)
    assert_stays(*differentiated(CASES[name], 5, 2, 3))


def score(x):
    return v1.squeeze(v1.matmul(x[:, 0], w(3, 1)))


SQUEEZED = {
    "mean": lambda x, y: v1.reduce_mean(v1.square(score(x) - y[:, 0, 0])),
    "sum": lambda x, y: v1.reduce_sum(v1.tanh(score(x)) * score(y)),
    "fetched": lambda x, y: v1.squeeze(x[:, :1]),
    "reshaped": lambda x, y: v1.reshape(v1.squeeze(x[:, :1]) * w(3), [-1, 3]),
}


@pytest.mark.parametrize("name", SQUEEZED)
def test_a_squeeze_without_axes_stays_on_the_towers(name):
    fetches, given = differentiated(SQUEEZED[name], None, 2, 3)
    assert_same(fetches, given, feeds_for(given, (7, 2, 1)))
    assert_stays(fetches, given)
    assert_stays(*differentiated(SQUEEZED[name], 5, 2, 3))


def test_a_product_of_squeezed_rows_stays_on_the_towers():
    fetches, given = differentiated(lambda x, y: v1.squeeze(x[:, :1]) @ w(3, 2), None, 2, 3)
    assert_same(fetches, given, feeds_for(given))
    assert_stays(fetches, given)


def test_a_squeeze_drops_a_single_row_where_that_shows():
    def case(x, y):
        squeezed = v1.sin(v1.squeeze(x[:, :1]))
        return [
            squeezed * y[0, 0],
            v1.reduce_sum(squeezed, 0),
            v1.reduce_mean(squeezed, keepdims=True),
            v1.reduce_mean(squeezed) * v1.cast(v1.rank(squeezed) + v1.shape(squeezed)[0], F64),
        ]

    fetches, given = differentiated(case, None, 2, 3)
    assert_same(fetches, given, feeds_for(given, (4, 1)))


def test_a_squeeze_whose_rank_is_stated():
    x = v1.placeholder(F64, [None, None, 1])
    squeezed = v1.squeeze(x)
    squeezed.set_shape([None, None])
    fetches = [v1.reduce_sum(squeezed, 1), v1.gradients(v1.nn.softmax(squeezed)[:, 0], x)]
    assert_same(fetches, [x], [{x: normal(2, 4, 1)}])
    assert_stays(fetches, [x])


def test_text_on_a_tower_without_rows():
    x = v1.placeholder(F64, [None, 3])
    words = v1.gather(v1.constant(["a", "b", "c"]), v1.nn.top_k(x, 3).indices)
    rolled, feed = v1.roll(words, 1, 1), {x: normal(2, 3)}
    spread = parallel(rolled, [x], 3)
    with session(3) as sess:
        assert sess.run(spread, feed).tolist() == sess.run(rolled, feed).tolist()
