"""The kinds of program that people have. Each returns its fetches, its inputs and some feeds."""

import numpy as np
import pytest

from tests.partition.cases import w
from tests.partition.oracle import F64, feeds_for, normal
from tests.support import KERAS_3, v1


def dense(x, width):
    return v1.matmul(x, w(x.shape.as_list()[-1], width, dtype=x.dtype.as_numpy_dtype))


def trained(loss, inputs, optimizer=None, feeds=None):
    with v1.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
        step = (optimizer or v1.train.MomentumOptimizer(0.05, 0.9)).minimize(loss)
    return [step, loss], inputs, feeds or feeds_for(inputs, (7, 2, 5))


def moving(value):
    name = f"moving{len(v1.global_variables())}"
    average = v1.get_variable(
        name, value.shape, value.dtype, v1.ones_initializer(), trainable=False
    )
    v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, v1.assign_sub(average, (average - value) * 0.1))


def convnet(rows, fused):
    dtype = np.float32 if fused else np.float64
    x, y = v1.placeholder(dtype, [rows, 6, 6, 2]), v1.placeholder(v1.int32, [rows])
    hidden = x
    for before in (2, 4):
        hidden = v1.nn.conv2d(hidden, w(3, 3, before, 4, dtype=dtype), [1] * 4, "SAME")
        scale, offset = w(4, dtype=dtype), w(4, dtype=dtype)
        if fused:
            hidden, mean, variance = v1.nn.fused_batch_norm(hidden, scale, offset)
        else:
            mean, variance = v1.nn.moments(hidden, [0, 1, 2])
            hidden = v1.nn.batch_normalization(hidden, mean, variance, offset, scale, 1e-3)
        moving(mean), moving(variance)
        hidden = v1.tanh(hidden)
    logits = dense(v1.reduce_mean(hidden, [1, 2]), 4)
    return trained(
        v1.reduce_mean(v1.nn.sparse_softmax_cross_entropy_with_logits(labels=y, logits=logits)),
        [x, y],
    )


def transformer(rows):
    tokens, picks = v1.placeholder(v1.int32, [rows, 5]), v1.placeholder(v1.int32, [rows, 2])
    count = rows or v1.shape(tokens)[0]
    table = w(4, 8)
    hidden = v1.reshape(v1.gather(table, tokens) + w(5, 8), [-1, 8])

    def heads():
        return v1.transpose(v1.reshape(dense(hidden, 8), [count, 5, 2, 4]), [0, 2, 1, 3])

    mask = v1.ones([count, 5, 1], F64) * v1.cast(tokens > 0, F64)[:, None, :]
    scores = v1.matmul(heads(), heads(), transpose_b=True) - 100 * (1 - mask[:, None])
    mixed = v1.transpose(v1.matmul(v1.nn.softmax(scores), heads()), [0, 2, 1, 3])
    hidden += dense(v1.reshape(mixed, [count * 5, 8]), 8)
    mean, variance = v1.nn.moments(hidden, [1], keep_dims=True)
    hidden = (hidden - mean) * v1.rsqrt(variance + 1e-6)
    picked = v1.gather(hidden, v1.reshape(picks + 5 * v1.range(count)[:, None], [-1]))
    logits = v1.nn.log_softmax(v1.matmul(dense(picked, 8), table, transpose_b=True))
    labels = v1.reshape(picks, [-1])
    weights = v1.cast(labels > 0, F64)
    losses = -v1.reduce_sum(logits * v1.one_hot(labels, 4, dtype=F64), -1)
    loss = v1.reduce_sum(losses * weights) / (v1.reduce_sum(weights) + 1e-5)
    return trained(loss, [tokens, picks], v1.train.AdamOptimizer(0.01))


def cell(kind="LSTMCell"):
    if KERAS_3:  # Even a look into `rnn_cell` would bind it to Keras 3, for later tests too.
        return PlainCell()
    return getattr(v1.nn.rnn_cell, kind)(4, name=f"cell{len(v1.global_variables())}{kind}")


class PlainCell:
    """For Keras 3, which has no v1 cells."""

    state_size = output_size = 4

    def __init__(self):
        self.kernel = None

    def zero_state(self, rows, dtype):
        return v1.zeros([rows, 4], dtype)

    def __call__(self, x, state):
        joined = v1.concat([x, state], 1)
        if self.kernel is None:
            self.kernel = w(joined.shape.as_list()[1], 8, dtype=x.dtype.as_numpy_dtype)
        gate, new = v1.split(v1.matmul(joined, self.kernel), 2, 1)
        state += v1.sigmoid(gate) * (v1.tanh(new) - state)
        return state, state


def recurrent(rows):
    x, lengths = v1.placeholder(F64, [rows, 5, 3]), v1.placeholder(v1.int32, [rows])
    outputs, _ = v1.nn.dynamic_rnn(cell(), x, lengths + 1, dtype=F64)
    mask = v1.sequence_mask(lengths + 1, 5, F64)
    losses = v1.square(v1.tensordot(outputs, w(4), 1) - x[..., 0])
    return trained(v1.reduce_sum(losses * mask) / v1.reduce_sum(mask), [x, lengths])


def speech(rows):
    x, labels = v1.placeholder(v1.float32, [None, rows, 3]), v1.sparse_placeholder(v1.int32)
    lengths = v1.placeholder(v1.int32, [rows])
    outputs, _ = v1.nn.bidirectional_dynamic_rnn(
        cell("GRUCell"), cell(), x, lengths, dtype=v1.float32, time_major=True
    )
    logits = dense(v1.reshape(v1.concat(outputs, 2), [-1, 8]), 4)
    logits = v1.reshape(logits, [-1, v1.shape(x)[1], 4])
    loss = v1.reduce_mean(v1.nn.ctc_loss(labels, logits, lengths))
    feeds = [
        {
            x: normal(steps, count, 3),
            lengths: steps - np.arange(count) % 3,
            labels: ([[row, 0] for row in range(count)], np.arange(count) % 3, [count, 1]),
        }
        for steps, count in [(6, rows or 7), (4, rows or 2)]
    ]
    return trained(loss, {x: 1, labels: 0, lengths: 0}, feeds=feeds)


def branches(rows):
    x, flag = v1.placeholder(F64, [rows, 3]), v1.placeholder(v1.bool, [])
    first, second = w(3, 3), w(3, 3)
    hidden = v1.cond(flag, lambda: v1.matmul(x - v1.reduce_mean(x, 0), first), lambda: x @ second)
    hidden = v1.cond(v1.reduce_mean(x) > 0, lambda: v1.tanh(hidden @ first), lambda: hidden)
    chosen = v1.switch_case(v1.cast(flag, v1.int32), [lambda: hidden @ second, lambda: -hidden])
    feeds = [{**feed, flag: i % 2} for i, feed in enumerate(feeds_for([x], (7, 2, 5, 4)))]
    return trained(v1.reduce_mean(v1.square(chosen)), [x], feeds=feeds)


def calls(rows):
    x, kernel = v1.placeholder(F64, [rows, 3]), w(3, 3)
    layer = v1.function(lambda t: v1.tanh(v1.matmul(t, kernel)), autograph=False)
    block = v1.function(lambda t: layer(t - v1.reduce_mean(t, 0)) + layer(t), autograph=False)
    return trained(v1.reduce_mean(v1.square(block(block(x)))), [x])


def contrastive(rows):
    a, b, kernel = v1.placeholder(F64, [rows, 3]), v1.placeholder(F64, [rows, 3]), w(3, 4)
    count = v1.shape(a)[0]
    both = v1.nn.l2_normalize(dense(v1.tanh(v1.concat([a, b], 0) @ kernel), 4), 1)
    first, second = v1.split(both, 2)
    own = v1.matmul(first, first, transpose_b=True) - 1e3 * v1.eye(count, dtype=F64)
    logits = v1.concat([v1.matmul(first, second, transpose_b=True), own], 1)
    labels = v1.one_hot(v1.range(count), 2 * count, dtype=F64)
    return trained(
        v1.reduce_mean(v1.nn.softmax_cross_entropy_with_logits_v2(labels, logits)), [a, b]
    )


def triplets(rows):
    x, labels = v1.placeholder(F64, [rows, 3]), v1.placeholder(v1.int32, [rows])
    points = dense(x, 4)
    products = v1.matmul(points, v1.transpose(points))
    norms = v1.diag_part(products)
    distances = norms[:, None] - 2 * products + norms[None]
    same = v1.cast(v1.equal(labels[:, None], labels[None]), F64)
    margins = v1.reduce_max(distances * same, 1) - v1.reduce_min(distances + 50 * same, 1)
    return trained(v1.reduce_mean(v1.nn.softplus(margins)), [x, labels])


def in_batch_softmax(rows):
    users, items = v1.placeholder(F64, [rows, 3]), v1.placeholder(v1.int32, [rows])
    logits = v1.matmul(dense(users, 4), v1.gather(w(4, 4), items), transpose_b=True)
    labels = v1.range(v1.shape(logits)[0])
    losses = v1.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)
    return trained(v1.reduce_sum(losses), [users, items])


def gradient_penalty(rows):
    x, first, second = v1.placeholder(F64, [rows, 3]), w(3, 4), w(4, 1)
    score = v1.tanh(x @ first) @ second
    (slope,) = v1.gradients(score, x)
    return trained(v1.reduce_mean(score) + v1.reduce_mean((v1.norm(slope, axis=1) - 1) ** 2), [x])


def physics(rows):
    x, t = v1.placeholder(F64, [rows, 1]), v1.placeholder(F64, [rows, 1])
    kernels = [w(2, 4), w(4, 4), w(4, 1)]

    def net(x, t):
        return v1.tanh(v1.tanh(v1.concat([x, t], 1) @ kernels[0]) @ kernels[1]) @ kernels[2]

    u = net(x, t)
    u_x, u_t = v1.gradients(u, [x, t])
    residual = u_t + u * u_x - 0.1 * v1.gradients(u_x, x)[0]
    edge = net(x[:2], t[:2]) - net(x[-1:], t[-1:])
    drift = v1.reduce_sum(v1.square(u[1:] - u[:-1]))
    return trained(v1.reduce_mean(residual**2) + v1.reduce_mean(edge**2) + drift, [x, t])


def sparse_features(rows):
    words, tags = v1.placeholder(v1.string, [rows]), v1.sparse_placeholder(v1.int64)
    labels = v1.placeholder(F64, [rows])
    hashed = v1.nn.embedding_lookup(w(50, 4), v1.string_to_hash_bucket_fast(words, 50))
    bag = v1.nn.embedding_lookup_sparse(w(50, 4), tags, None, combiner="mean")
    logits = dense(v1.tanh(dense(v1.concat([hashed, bag], 1), 8)), 1)[:, 0]
    feeds = [
        {
            words: [f"word {row % 4}" for row in range(count)],
            tags: (
                [[i // 2, i % 2] for i in range(2 * count)],
                np.arange(2 * count) % 9,
                [count, 2],
            ),
            labels: normal(count),
        }
        for count in (rows or 7, rows or 2)
    ]
    loss = v1.reduce_mean(v1.square(logits - labels))
    return trained(loss, [words, tags, labels], v1.train.AdagradOptimizer(0.1), feeds)


def feature_columns(rows):
    columns = v1.feature_column
    features = {
        "city": v1.placeholder(v1.string, [rows, 2]),
        "age": v1.placeholder(v1.float32, [rows]),
    }
    city = columns.categorical_column_with_vocabulary_list("city", ["a", "b", "c"])
    age = columns.bucketized_column(columns.numeric_column("age"), [-0.5, 0.5])
    crossed = columns.crossed_column([city, age], 20)
    deep = [columns.embedding_column(city, 4), columns.indicator_column(city), age]
    try:
        hidden, wide = (
            columns.input_layer(features, deep),
            columns.linear_model(features, [crossed]),
        )
    except AttributeError:
        pytest.skip("Keras 3 has no v1 layers")
    loss = v1.reduce_mean(v1.square(dense(v1.tanh(dense(hidden, 8)), 1) + wide - 1))
    cities = np.array([["a", "b"], ["c", ""], ["", ""], ["z", "a"]] * 2)
    feeds = [
        {features["city"]: cities[:count], features["age"]: normal(count)}
        for count in (rows or 7, rows or 2)
    ]
    return trained(loss, features, v1.train.FtrlOptimizer(0.1), feeds)


def by_hand(rows):
    """A vector quantizer, with clipping, its own optimizer and a moving average of the weights."""
    x = v1.placeholder(F64, [rows, 3])
    codes = v1.get_variable("codes", initializer=normal(5, 4), trainable=False)
    counts = v1.get_variable("counts", initializer=np.ones(5), trainable=False)
    z = dense(x, 4)
    nearest = v1.argmax(2 * v1.matmul(z, codes, transpose_b=True) - v1.reduce_sum(codes**2, 1), 1)
    chosen = v1.gather(codes, nearest)
    loss = v1.reduce_mean(v1.square(dense(z + v1.stop_gradient(chosen - z), 3) - x))
    variables = v1.trainable_variables()
    gradients, norm = v1.clip_by_global_norm(v1.gradients(loss, variables), 0.1)
    with v1.control_dependencies([loss, *gradients]):
        uses = v1.one_hot(nearest, 5, dtype=F64)
        updates = [v1.assign(counts, 0.9 * counts + 0.1 * v1.reduce_sum(uses, 0))]
        sums = v1.matmul(uses, z, transpose_a=True)
        updates += [v1.assign(codes, 0.9 * codes + 0.1 * sums / updates[0][:, None])]
        for gradient, variable in zip(gradients, variables):
            slot = v1.get_variable(
                variable.op.name + "_slot", initializer=np.zeros(variable.shape), trainable=False
            )
            speed = 0.9 * slot + gradient
            updates += [variable.assign(variable - 0.1 * speed), slot.assign(speed)]
    with v1.control_dependencies(updates):
        step = v1.train.ExponentialMovingAverage(0.5).apply(variables)
    return [step, loss, norm], [x], feeds_for([x], (7, 2, 5))


PLAIN = {
    "fused batch norm": lambda rows: convnet(rows, True),
    "unfused batch norm": lambda rows: convnet(rows, False),
    **{
        each.__name__: each
        for each in (
            transformer,
            calls,
            contrastive,
            triplets,
            in_batch_softmax,
            gradient_penalty,
            physics,
            sparse_features,
            feature_columns,
            by_hand,
        )
    },
}
WITH_CONTROL_FLOW = {each.__name__: each for each in (recurrent, speech, branches)}
