"""Random graphs, of ops with a rule and ops without, give one device's values and gradients."""

import os

import numpy as np
import pytest

from tests.partition.cases import w
from tests.partition.oracle import F64, assert_same, control_flow, feeds_for
from tests.support import IS_V1, v1

pytestmark = pytest.mark.usefixtures("graph")


def length(t, axis):
    return t.shape.as_list()[axis] or v1.shape(t)[axis]


def product(t, axis, _):
    width = t.shape.as_list()[axis]
    return v1.tensordot(t, w(width, 3), [[axis], [0]]) if width else t


def fold(t, axis, _):
    if axis == 0:
        return v1.reshape(t, [1, -1, *[length(t, a) for a in range(1, t.shape.ndims)]])
    lengths = [length(t, a) for a in range(t.shape.ndims)]
    return v1.reshape(t, [*lengths[: axis - 1], -1, *lengths[axis + 1 :]])


def loop(t, axis, _):
    scale = w()

    def body(i, value):
        return i + 1, v1.tanh(value * scale) + v1.reduce_mean(value, axis, keepdims=True)

    result = v1.while_loop(lambda i, _: i < 2, body, [0, t])[1]
    return v1.reshape(result, v1.shape(t))


def scan(t, axis, _):
    order = [axis, *(a for a in range(t.shape.ndims) if a != axis)]
    scale, steps = w(), v1.transpose(t, order)
    return v1.scan(lambda state, step: v1.tanh(state * scale + step), steps)


def branch(t, axis, _):
    scale = w()
    return v1.cond(
        v1.reduce_sum(t) > 0.01,
        lambda: v1.sin(t) * scale,
        lambda: t - v1.reduce_mean(t, axis, True),
    )


def call(t, axis, _):
    scale = w()
    return v1.function(lambda a: v1.cos(a * scale) * v1.reduce_sum(a, axis, True), autograph=False)(
        t
    )


def combine(t, axis, other):
    return t * v1.reduce_mean(other) + v1.reduce_max(t, axis, True)


def at(axis, key):
    return (*[slice(None)] * axis, key)


STEPS = [
    lambda t, axis, _: v1.tanh(t) + t,
    lambda t, axis, _: (
        t * w(*[n if n and a == axis else 1 for a, n in enumerate(t.shape.as_list())])
    ),
    lambda t, axis, _: v1.reduce_sum(t, axis, keepdims=t.shape.ndims == 1),
    lambda t, axis, _: t - v1.reduce_mean(t, axis, keepdims=True),
    lambda t, axis, _: v1.nn.softmax(t, axis=axis),
    lambda t, axis, _: v1.transpose(t, np.roll(range(t.shape.ndims), axis)),
    lambda t, axis, _: v1.concat([t, v1.sin(t)], axis),
    lambda t, axis, _: v1.stack([t, -t], axis),
    lambda t, axis, _: v1.expand_dims(t, axis) * v1.expand_dims(t, axis + 1),
    lambda t, axis, _: v1.tile(t, [1 + (a == axis) for a in range(t.shape.ndims)]),
    lambda t, axis, _: t[at(axis, slice(None, None, 2))],
    lambda t, axis, _: t + t[at(axis, slice(1))],
    lambda t, axis, _: v1.pad(t, [[a == axis, 0] for a in range(t.shape.ndims)] * np.int32(1)),
    lambda t, axis, _: v1.cumsum(t, axis) / v1.cast(v1.size(t), F64),
    lambda t, axis, _: v1.gather(t, v1.range(length(t, axis))[::-1], axis=axis),
    lambda t, axis, _: v1.where(t > 0.1, t, v1.zeros_like(t)) + v1.ones(v1.shape(t), F64),
    lambda t, axis, _: v1.reshape(v1.reshape(t, [-1]) * 2, v1.shape(t)),
    lambda t, axis, _: v1.reshape(t, v1.reverse(v1.shape(t), [0])),
    lambda t, axis, _: v1.real(v1.signal.fft(v1.cast(t, v1.complex128))) / 4,
    lambda t, axis, _: v1.boolean_mask(t, v1.range(length(t, 0)) % 3 < 2),
    lambda t, axis, _: t + v1.gradients(v1.reduce_mean(v1.sin(t) * w()), t)[0],
    product,
    product,
    fold,
    fold,
    combine,
    loop,
    scan,
    branch,
    call,
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("RANDOM_GRAPHS", 16))))
def test_a_random_graph(seed):
    rng = np.random.RandomState(seed)
    x = v1.placeholder(F64, [[None, None, 5, 2, 1][rng.randint(5)], 2, 3])
    made = [x]
    with control_flow(1 if IS_V1 else rng.randint(1, 3)):
        while len(made) < 8:
            t, other = (
                made[-rng.randint(1, 3) if len(made) > 1 else 0],
                made[rng.randint(len(made))],
            )
            result = STEPS[rng.randint(len(STEPS))](t, rng.randint(t.shape.ndims), other)
            made += [result] * (0 < (result.shape.ndims or 0) <= 4)
        loss = v1.add_n([v1.reduce_mean(v1.sin(t)) for t in made])
        gradients = v1.gradients(loss, [x, *v1.trainable_variables()])
    fetches = [made, [v1.convert_to_tensor(g) for g in gradients if g is not None]]
    assert_same(fetches, [x], feeds_for([x], (5, 2, 1)), towers=rng.randint(2, 5))
