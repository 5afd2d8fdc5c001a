"""What is claimed of random index arithmetic must hold for the numbers that TensorFlow computes."""

import math
import random

import numpy as np
import pytest

from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.layouts import Split
from multigpu_tf._compile.plan.numbering import Part, Search
from tests.support import v1

pytestmark = pytest.mark.usefixtures("graph")

ROWS = 4  # as many as columns, so that a mix-up of the two axes is a valid graph


def expression(rng, x, depth):
    """An int32 tensor that broadcasts to ``[ROWS, ROWS]``."""
    if depth == 0:
        numbers = v1.range(ROWS)
        return rng.choice(
            [
                lambda: numbers[:, None],
                lambda: v1.expand_dims(v1.range(1, 2 * ROWS, 2), 1),
                lambda: numbers[None],
                lambda: v1.reshape(v1.range(ROWS * ROWS), [ROWS, ROWS]),
                lambda: v1.constant(np.arange(ROWS, dtype=np.int32)[:, None] * 3),
                lambda: v1.constant([[rng.randrange(-3, 9)] for _ in range(ROWS)]),
                lambda: v1.nn.top_k(x, ROWS)[1],
            ]
        )()
    a, b = (expression(rng, x, rng.randrange(depth)) for _ in range(2))
    full, k = v1.broadcast_to(a, [ROWS, ROWS]), rng.choice([-2, 1, 2, 3])
    other = b + v1.zeros_like(full)
    return rng.choice(
        [
            lambda: a + b,
            lambda: a - b,
            lambda: a * b,
            lambda: k * a + k,
            lambda: a // k,
            lambda: a % k,
            lambda: v1.maximum(a, 0),
            lambda: v1.minimum(a, b),
            lambda: v1.where(x > 0, full, other),
            lambda: v1.transpose(a),
            lambda: full[::-1],
            lambda: full[:, 1:2],
            lambda: v1.tile(full[:2], [2, 1]),
            lambda: v1.concat([full[:, :1], other[:, 1:]], 1),
            lambda: v1.concat([full[:1], other[1:]], 0),
            lambda: v1.stack([full[:, 0], other[:, 1]] * 2, k % 2),
            lambda: v1.reshape(v1.transpose(v1.reshape(full, [2, -1])), [ROWS, ROWS]),
            lambda: v1.cast(v1.cast(a * 50, v1.int8), v1.int32),
        ]
    )()


def test_what_is_certain_of_an_index_holds():
    rng, x = random.Random(0), v1.placeholder(v1.float32, [ROWS, ROWS])
    tensors = [v1.broadcast_to(expression(rng, x, 3), [ROWS, ROWS]) for _ in range(80)]
    values, _ = Analysis([(x, 0)]).extend(tensors)
    with v1.Session() as sess:
        arrays = sess.run(tensors, {x: np.random.RandomState(0).normal(size=x.shape)})
    numbered = 0
    for value, array in zip(values, arrays):
        for axis, position in [(0, None), (1, None), (0, 0), (0, 3), (1, 2)]:
            column = None if position is None else Split(1 - axis, ROWS)
            found = Search()(Part(value, Split(axis, ROWS), column, position or 0))
            if math.isfinite(found.high - found.low):
                rests = np.moveaxis(array, axis, 0) - found.stride * np.arange(ROWS)[:, None]
                rests = rests if position is None else rests[:, position]
                assert found.low <= rests.min() and rests.max() <= found.high, value.tensor.name
                numbered += found.stride != 0
    assert numbered > 50
