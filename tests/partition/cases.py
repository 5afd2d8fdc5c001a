"""One small use of each rule. ``x`` is ``[rows, 4, 6]``, and ``ids`` is ``[rows, 4]``, below 4."""

import numpy as np

from multigpu_tf._compile.rules import elementwise
from tests.partition.oracle import F64, normal
from tests.support import v1, weight

raw = v1.raw_ops


def w(*shape, dtype=np.float64):
    return weight(f"w{len(v1.global_variables())}", shape, dtype)


def f32(x):
    return v1.cast(x, v1.float32)


def rows(x):
    return v1.shape(x)[0]


def image(x, channels=2):
    return f32(v1.reshape(x, [-1, 4, 6 // channels, channels]))


def volume(x):
    return f32(v1.reshape(x, [-1, 2, 2, 3, 2]))


def square(x, size=4):
    return v1.matmul(x, x, transpose_b=True) + v1.eye(size, dtype=F64)


def kernel(*shape):
    return w(*shape, dtype=np.float32)


def twice(function, x):
    """The op and its gradient, so that differentiating that reaches the second-order op."""
    return v1.gradients(v1.square(function(x)), x)[0]


def batch_norm(x, training):
    statistics = {} if training else {"mean": [0.5, -1.0], "variance": [2.0, 0.5]}
    result = v1.nn.fused_batch_norm(
        image(x), kernel(2), kernel(2), is_training=training, **statistics
    )
    return result if training else result[0]


def lstm_cell(x):
    a, state = f32(x[:, 0]), [f32(x[:, 1, :3]), f32(x[:, 2, :3])]
    peep = {name: v1.zeros([3]) for name in ("wci", "wcf", "wco")}
    given = dict(x=a, cs_prev=state[0], h_prev=state[1], w=kernel(9, 12), b=kernel(12), **peep)
    names = ["i", "cs", "f", "o", "ci", "co", "h"]
    outputs = dict(zip(names, raw.LSTMBlockCell(**given)))
    h = outputs.pop("h")
    backward = raw.LSTMBlockCellGrad(cs_grad=h, h_grad=h, use_peephole=True, **given, **outputs)
    return [v1.stop_gradient(each) for each in [h, *backward]]


def lstm_block(x):
    steps, state = f32(v1.transpose(x, [1, 0, 2])), f32(x[:, 1, :3])
    given = {name: kernel(3) for name in ("wci", "wcf", "wco")}
    given.update(seq_len_max=4, x=steps, cs_prev=state, h_prev=state, w=kernel(9, 12), b=kernel(12))
    names = ["i", "cs", "f", "o", "ci", "co", "h"]
    outputs = dict(zip(names, raw.BlockLSTM(use_peephole=True, **given)))
    h = outputs["h"]
    backward = raw.BlockLSTMGrad(cs_grad=h, h_grad=h, use_peephole=True, **given, **outputs)
    return [v1.stop_gradient(each) for each in [h, *backward]]


def gru_cell(x):
    given = dict(x=f32(x[:, 0]), h_prev=f32(x[:, 1, :3]), w_ru=kernel(9, 6), w_c=kernel(9, 3))
    given.update(b_ru=kernel(6), b_c=kernel(3))
    r, u, c, h = raw.GRUBlockCell(**given)
    return [v1.stop_gradient(t) for t in [h, *raw.GRUBlockCellGrad(r=r, u=u, c=c, d_h=h, **given)]]


def array(x):
    steps = v1.TensorArray(F64, 4).unstack(v1.transpose(x, [1, 0, 2]))
    written = v1.TensorArray(F64, 2).write(0, steps.read(3)).write(1, steps.read(1) * w(6))
    return written.stack()


# Every op in these that handles rows must run on the towers.
ON_TOWERS = {
    "broadcast over rows": lambda x, ids: x * w(4, 1) + w(1, 1, 6),
    "broadcast within a row": lambda x, ids: x / (2 + v1.abs(x[:, :1, :1])),
    "select": lambda x, ids: [v1.where(x > 0, x, x * x), v1.where(ids[:, 0] > 1, x, -x)],
    "select v2": lambda x, ids: v1.where_v2(ids[:, :, None] > 1, x, w(6)),
    "identity n": lambda x, ids: v1.identity_n([x, x * w(6)]),
    "ensure shape": lambda x, ids: v1.ensure_shape(x, x.shape),
    "bias": lambda x, ids: v1.nn.bias_add(x, w(6)),
    "softmax": lambda x, ids: [v1.nn.softmax(x), v1.nn.log_softmax(x, axis=1)],
    "lrn": lambda x, ids: v1.nn.lrn(image(x), 1),
    "colours": lambda x, ids: v1.stop_gradient(
        v1.image.hsv_to_rgb(v1.image.rgb_to_hsv(v1.sigmoid(image(x, 3))))
    ),
    "cross": lambda x, ids: v1.cross(x[..., :3], x[..., 3:]),
    "running": lambda x, ids: [v1.cumsum(x, 1, reverse=True), v1.cumprod(x, -1)],
    "top k": lambda x, ids: list(map(v1.stop_gradient, v1.nn.top_k(x, 2))),
    "bitcast": lambda x, ids: v1.bitcast(v1.bitcast(ids, v1.int8), v1.int32),
    "fill": lambda x, ids: x * v1.fill(v1.shape(x), w()),
    "broadcast to": lambda x, ids: v1.broadcast_to(x[:, :1], v1.shape(x)),
    "cross entropy": lambda x, ids: [
        v1.nn.softmax_cross_entropy_with_logits_v2(v1.nn.softmax(x[:, 0]), x[:, 1]),
        v1.nn.sparse_softmax_cross_entropy_with_logits(labels=ids, logits=x),
    ],
    "in top k": lambda x, ids: v1.nn.in_top_k(f32(x[:, 0]), ids[:, 0], 2),
    "conv": lambda x, ids: v1.nn.conv2d(image(x), kernel(2, 2, 2, 3), [1, 2, 1, 1], "SAME"),
    "conv 1d": lambda x, ids: v1.nn.conv1d(f32(x), kernel(2, 6, 3), 1, "VALID"),
    "conv 3d": lambda x, ids: v1.nn.conv3d(volume(x), kernel(1, 2, 2, 2, 3), [1] * 5, "SAME"),
    "depthwise": lambda x, ids: v1.nn.depthwise_conv2d(
        image(x), kernel(2, 2, 2, 2), [1] * 4, "SAME"
    ),
    "transposed conv": lambda x, ids: v1.nn.conv2d_transpose(
        image(x), kernel(2, 2, 3, 2), [rows(x), 8, 6, 3], 2
    ),
    "dilated conv": lambda x, ids: v1.nn.atrous_conv2d(image(x), kernel(2, 2, 2, 3), 2, "SAME"),
    "pool": lambda x, ids: [
        twice(lambda t: v1.nn.max_pool(t, 2, 1, "SAME"), image(x)),
        v1.nn.avg_pool(image(x), 2, 1, "VALID"),
        raw.MaxPoolV2(input=image(x), ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME"),
    ],
    "pool 3d": lambda x, ids: [
        twice(lambda t: v1.nn.max_pool3d(t, 2, 1, "SAME"), volume(x)),
        v1.nn.avg_pool3d(volume(x), 2, 1, "VALID"),
    ],
    "resize": lambda x, ids: [
        v1.image.resize_bilinear(image(x), [5, 4]),
        v1.image.resize_bicubic(image(x), [5, 4]),
        v1.image.resize_nearest_neighbor(image(x), [5, 4]),
        v1.stop_gradient(v1.image.resize_area(image(x), [2, 2])),
    ],
    "depth and space": lambda x, ids: v1.depth_to_space(v1.space_to_depth(image(x, 3), 2), 2),
    "patches": lambda x, ids: [
        v1.stop_gradient(each)
        for each in [
            v1.extract_image_patches(image(x), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
            v1.nn.dilation2d(image(x), v1.ones([2, 2, 2]), [1] * 4, [1] * 4, "SAME"),
            v1.image.adjust_contrast(image(x, 3), 2.0),
        ]
    ],
    "batch norm": lambda x, ids: batch_norm(x, True),
    "frozen batch norm": lambda x, ids: batch_norm(x, False),
    "one hot": lambda x, ids: [v1.one_hot(ids, 4), v1.one_hot(ids, 5, axis=0)],
    "gather within rows": lambda x, ids: v1.stop_gradient(v1.gather(x, [2, 0], axis=1)),
    "gather by row": lambda x, ids: v1.stop_gradient(v1.gather(x, ids, batch_dims=1)),
    "lookup": lambda x, ids: v1.stop_gradient(
        v1.gather(w(4, 2), ids)
        + v1.gather_nd(w(4, 2), ids[..., None])
        + v1.gather(normal(4, 2), ids)
    ),
    "segment sum": lambda x, ids: v1.stop_gradient(v1.unsorted_segment_sum(x, ids, 4)),
    "matmul": lambda x, ids: v1.matmul(w(3, 6), x[:, 0], transpose_b=True),
    "matmul over rows": lambda x, ids: v1.matmul(x[:, 0], x[:, 1], transpose_a=True),
    "batch matmul": lambda x, ids: [v1.matmul(x, x, adjoint_b=True), v1.matmul(x, w(6, 2))],
    "einsum": lambda x, ids: [v1.einsum("bij,jk->kbi", x, w(6, 2)), v1.einsum("bij,bik->jk", x, x)],
    "tensordot": lambda x, ids: v1.tensordot(x, w(6, 2), 1),
    "lstm cell": lambda x, ids: lstm_cell(x),
    "lstm block": lambda x, ids: lstm_block(x),
    "gru cell": lambda x, ids: gru_cell(x),
    "sums": lambda x, ids: [v1.reduce_sum(x, axis) for axis in (0, 1, [0, 2], None)],
    "means": lambda x, ids: [v1.reduce_mean(x, a, keepdims=True) for a in (0, -1, [0, 1], None)],
    "extremes": lambda x, ids: [
        *(v1.reduce_max(x, axis) for axis in (0, 1)),
        v1.reduce_min(x),
        v1.stop_gradient(v1.reduce_prod(x, 0)),
        v1.reduce_all(x > -1, 0),
        v1.reduce_any(x > 1),
    ],
    "norms": lambda x, ids: [
        v1.nn.l2_loss(x),
        v1.stop_gradient(raw.EuclideanNorm(input=x, axis=1)),
    ],
    "moments": lambda x, ids: v1.nn.moments(x, [0, 1]),
    "position": lambda x, ids: [v1.argmax(x, 1), v1.argmin(x, -1)],
    "shapes": lambda x, ids: [v1.shape(x), v1.size(x), v1.rank(x), *v1.shape_n([x, x[:, 0]])],
    "fold": lambda x, ids: v1.reshape(v1.tanh(v1.reshape(x, [-1, 6])), [rows(x), 2, -1]),
    "fold time-major": lambda x, ids: v1.reshape(v1.transpose(x, [1, 0, 2]), [-1, 6]) * w(6),
    "flatten": lambda x, ids: v1.reshape(x, [-1]),
    "squeeze": lambda x, ids: v1.squeeze(v1.expand_dims(x, 0), 0),
    "tile": lambda x, ids: [v1.tile(x, [1, 2, 1]), x + v1.tile(w(1, 4, 6), [rows(x), 1, 1])],
    "concat": lambda x, ids: v1.concat([x, x[:, :2] * 2], 1),
    "split": lambda x, ids: [*v1.split(x, 2, 2), *v1.split(x, [1, -1], 1)],
    "stack": lambda x, ids: v1.unstack(v1.stack([x, -x]), axis=2),
    "slice": lambda x, ids: [v1.slice(x, [0, 1, 2], [-1, 2, -1]), x[..., ::-2], x[None, :, 1]],
    "frames": lambda x, ids: v1.stop_gradient(v1.signal.frame(x, 4, 2)),
    "pad": lambda x, ids: [
        v1.pad(x, [[0, 0], [1, 2], [0, 1]], **options)
        for options in [{}, {"constant_values": np.float64(2)}, {"mode": "REFLECT"}]
    ],
    "reverse": lambda x, ids: [
        v1.reverse(x, [1]),
        v1.reverse(v1.transpose(f32(x), [1, 0, 2]), [0]),
        v1.roll(x, 1, 2),
        v1.reverse_sequence(x, ids[:, 0], seq_axis=1, batch_axis=0),
    ],
    "matrices": lambda x, ids: [
        v1.linalg.band_part(x, 1, 0),
        v1.linalg.cholesky(square(x)),
        v1.linalg.inv(square(x)),
        v1.linalg.solve(square(x), x),
        *map(
            v1.stop_gradient,
            [v1.linalg.det(square(x)), *v1.linalg.slogdet(square(x)), v1.linalg.sqrtm(square(x))],
        ),
    ],
    "diagonals": lambda x, ids: [
        v1.linalg.diag(x),
        v1.linalg.diag_part(x),
        v1.linalg.set_diag(x, x[..., 0]),
    ],
    "tensor array": lambda x, ids: array(x),
    "stateless noise": lambda x, ids: (
        x * v1.random.stateless_normal(v1.shape(x), [1, 2], dtype=F64)
    ),
}

# The same ops along the rows, and ops without a rule.
GATHERED = {
    "softmax over rows": lambda x, ids: v1.nn.softmax(x, axis=0),
    "running over rows": lambda x, ids: v1.cumsum(x),
    "top rows": lambda x, ids: v1.nn.top_k(v1.reshape(x, [-1]), 3)[0],
    "position of a row": lambda x, ids: v1.argmax(x, 0),
    "row by position": lambda x, ids: v1.gather(x, v1.range(rows(x))[::-1]),
    "concat rows": lambda x, ids: v1.matmul(v1.concat([x[:, 0], x[:, 1]], 0), w(6, 2)),
    "split rows": lambda x, ids: v1.split(v1.concat([x, -x], 0), 2),
    "slice rows": lambda x, ids: [x[1:] - x[:-1], x[0], v1.slice(x, [1, 0, 0], [1, -1, -1])],
    "pad rows": lambda x, ids: v1.pad(x, [[1, 1], [0, 0], [0, 0]]),
    "tile rows": lambda x, ids: v1.tile(x, [2, 1, 1]),
    "reverse rows": lambda x, ids: [v1.reverse(x, [0]), v1.roll(x, 1, 0)],
    "regroup rows": lambda x, ids: v1.reshape(x, [6, -1]),
    "pairs": lambda x, ids: [
        x[:, None, 0] - x[None, :, 1],
        v1.matmul(x[:, 0], x[:, 1], False, True),
    ],
    "integer mean": lambda x, ids: v1.reduce_mean(ids, 0),
    "mask": lambda x, ids: v1.matmul(v1.boolean_mask(x, ids > 1), w(6, 2)),
    "batch norm of gathered rows": lambda x, ids: v1.cond(
        v1.reduce_sum(x) < 1e9, lambda: batch_norm(v1.cumsum(x), True)[0], lambda: image(x)
    ),
    "unique": lambda x, ids: v1.unique(ids[:, 0]),
    "sort": lambda x, ids: v1.sort(x, 0),
    "squeeze all": lambda x, ids: v1.squeeze(x[:, :1]),
    "unknown rank": lambda x, ids: v1.tanh(v1.py_func(np.flip, [x], F64, stateful=False)) + 0,
    "sparse product": lambda x, ids: v1.sparse.sparse_dense_matmul(
        v1.SparseTensor(
            v1.where(ids > 1), v1.boolean_mask(x[..., 0], ids > 1), v1.shape(ids, out_type=v1.int64)
        ),
        w(4, 2),
    ),
    "embedding": lambda x, ids: v1.nn.embedding_lookup(w(4, 6), ids) * x,
}


def elementwise_ops():
    """By type, a function for each elementwise op that this TensorFlow has."""
    options = {
        "CheckNumerics": {"message": ""},
        "CheckNumericsV2": {"message": ""},
        "Cast": {"DstT": v1.float16},
        "Bucketize": {"boundaries": [0.3, 0.6]},
        "StringToHashBucket": {"num_buckets": 7},
        "StringToHashBucketFast": {"num_buckets": 7},
        "StringToHashBucketStrong": {"num_buckets": 7, "key": [1, 2]},
        "StaticRegexFullMatch": {"pattern": "0.5.*"},
        "StaticRegexReplace": {"pattern": "5", "rewrite": "x"},
        "RegexFullMatch": {"pattern": "0.5.*"},
        "RegexReplace": {"pattern": "5", "rewrite": "x"},
        "AccumulateNV2": {"shape": [None, 4, 6]},
        "EnsureShape": {"shape": [None, 4, 6]},
    }
    graph = v1.get_default_graph()
    registered = getattr(graph, "op_def_for_type", None) or graph._get_op_def

    def call(kind, x):
        definition = registered(kind)
        allowed = {attr.name: attr.allowed_values.list.type for attr in definition.attr}
        arguments = {}
        for index, argument in enumerate(definition.input_arg):
            types = [argument.type] if argument.type else allowed[argument.type_attr]
            liked = [v1.float32, v1.int32, v1.complex64, v1.bool, v1.string]
            liked = liked[kind == "TruncateDiv" :]  # of floats, 1.15 has only XLA's kernel
            dtype = next(t for t in liked if not types or t.as_datatype_enum in types)
            value = v1.sigmoid(f32(x) + index)
            value = (
                v1.round(value * 3) + 1 if kind in ("Polygamma", "Zeta") and not index else value
            )
            if dtype == v1.string:
                value = v1.as_string(value)
            elif dtype != v1.float32:
                value = v1.cast(value * 5 + 1, dtype) if dtype != v1.bool else value > 0.5
            name = {"lambda": "lambda_"}.get(argument.name, argument.name)
            arguments[name] = [value, value] if argument.number_attr else value
        return getattr(raw, kind)(**{**arguments, **options.get(kind, {})})

    kinds = [*elementwise.SAME_SHAPE.split(), *elementwise.BROADCASTING.split()]
    return {kind: lambda x, kind=kind: call(kind, x) for kind in kinds if hasattr(raw, kind)}
