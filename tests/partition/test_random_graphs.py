"""Random graphs, of ops with a rule and ops without, give one device's values and derivatives.

``RANDOM_GRAPHS=100:400`` tries those seeds.
"""

import os

import numpy as np
import pytest

from tests.partition.cases import w
from tests.partition.oracle import F64, assert_close, control_flow, normal, parallel, session
from tests.support import IS_V1, v1

SEEDS = range(*map(int, os.environ.get("RANDOM_GRAPHS", "20").split(":")))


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


def uneven_branches(t, axis, _):
    """The branches keep tensors of different rank for their gradients."""
    return t * v1.cond(
        v1.reduce_sum(t) > 0.01,
        lambda: v1.reduce_mean(v1.sin(v1.reduce_sum(t, axis))),
        lambda: v1.reduce_mean(v1.sin(2 * t)),
    )


def function(body):
    return v1.function(lambda t: body(t), autograph=False)


NESTINGS = [
    function,
    lambda body: lambda t: v1.cond(v1.size(t) > 0, lambda: body(t), lambda: t),
    lambda body: lambda t: v1.switch_case(v1.size(t) % 2, [lambda: body(t), lambda: -body(t)]),
    lambda body: (
        lambda t: v1.while_loop(lambda i, _: i < 2, lambda i, a: (i + 1, body(a)), [0, t])[1]
    ),
]


def stateful(nesting):
    """Calls that read and write one variable, in an order that only their arguments fix."""

    def step(t, axis, _):
        state = v1.Variable(1.0, trainable=False, dtype=F64, use_resource=True)

        def write(a):
            state.assign(state * 0.5 + 1)
            return v1.sin(a) + state

        writes, reads = (function(nesting(body)) for body in (write, lambda a: a * state))
        for each in [[writes, writes], [writes, reads], [reads, writes, reads]][axis % 3]:
            t = each(t)
        return t

    return step


def one_row_against_many(t, axis, _):
    scale = w()
    return v1.sin(t[:1] * scale) - v1.concat([t[1:], t[-1:]], 0) * scale


def through_complex(t, axis, _):
    z = v1.complex(t, v1.sin(t)) * v1.Variable(0.5 - 1j, use_resource=True)
    z -= v1.conj(v1.reduce_sum(z, axis, True)) / 4
    return v1.real(z) + v1.imag(z * z) / 4


def through_integers(t, axis, _):
    """The sums pass the range of int32."""
    signs = v1.cast(t > 0.123, v1.int64) + v1.size(t, out_type=v1.int64) * 500_000_000
    return t + v1.cast((v1.reduce_sum(signs, axis, True) + signs) % 7, F64) / 7


def by_row_number(t, axis, _):
    if t.shape.ndims < 2:
        return t
    rows = v1.range(length(t, 0))
    if axis % 2:
        return v1.gather_nd(t, v1.stack([rows, rows % length(t, 1)], 1))
    return v1.gather(fold(t, 1, None), rows * length(t, 1) + length(t, 1) - 1)


def joined_batches(t, axis, _):
    both = v1.tanh(v1.concat([t, v1.cos(t)], 0) * w())
    first, second = v1.split(both - v1.reduce_mean(both, axis, True), 2)
    return first * second


def over_rows(t, axis, _):
    scale = w()
    return v1.map_fn(lambda row: v1.sin(row * scale) + v1.reduce_mean(row), t)


def top(t, axis, _):
    # Equal elements would let rounding decide which gets the gradient.
    ramp = v1.cast(v1.range(length(t, t.shape.ndims - 1)), F64) * 0.0137
    return v1.nn.top_k(t + ramp, 1).values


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
    uneven_branches,
    *map(stateful, NESTINGS),
    one_row_against_many,
    through_complex,
    through_integers,
    by_row_number,
    joined_batches,
    over_rows,
    top,
]


# TensorFlow itself cannot always differentiate these twice.
ONLY_FIRST_ORDER = {loop, scan, over_rows}


def gradients(loss, sources):
    """Each as a real tensor."""
    found = [v1.convert_to_tensor(g) for g in v1.gradients(loss, sources) if g is not None]
    return [v1.real(g) + 2 * v1.imag(g) if g.dtype.is_complex else g for g in found]


def total(tensors):
    return v1.add_n([v1.reduce_mean(v1.sin(t)) for t in tensors])


def run(seed, spreads):
    """The fetches of three runs, and the variables afterwards."""
    rng = np.random.RandomState(seed)
    rows, towers = [None, None, None, 5, 2, 1][rng.randint(6)], rng.randint(2, 5)
    version = 1 if IS_V1 else rng.randint(1, 3)
    is_second_order, spreads_first = rng.uniform(size=2) < 0.3
    with v1.Graph().as_default(), control_flow(version):
        inputs = x, y = [v1.placeholder(F64, [rows, 2, 3]) for _ in "xy"]
        made, steps = [x, x + y], set()
        while len(made) < 8:
            t, other = made[-rng.randint(1, 3)], made[rng.randint(len(made))]
            step = STEPS[rng.randint(len(STEPS))]
            result = step(t, rng.randint(t.shape.ndims), other)
            made += [result] * (0 < (result.shape.ndims or 0) <= 4)
            steps.add(step)
        sources = [*inputs, *v1.trainable_variables()]
        if spreads and spreads_first:
            made = parallel(made, inputs, towers)
        fetches = [made, gradients(total(made), sources)]
        if is_second_order and steps.isdisjoint(ONLY_FIRST_ORDER):
            fetches.append(gradients(total(fetches[1]), sources))
        if spreads and not spreads_first:
            fetches = parallel(fetches, inputs, towers)
        # With few rows some towers are empty, and one row of `y` is broadcast.
        counts = [(rows or n, rows or m) for n, m in [(5, 5), (2, 1), (1, 1)]]
        feeds = [{x: normal(n, 2, 3), y: normal(m, 2, 3, seed=1)} for n, m in counts]
        with session(towers, is_soft=False) as sess:
            return [sess.run(fetches, feed) for feed in feeds], sess.run(v1.global_variables())


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph(seed):
    assert_close(run(seed, True), run(seed, False))
