"""One row on three towers. Which kernels TensorFlow fuses depends on what is fetched."""

import pytest

from tests.partition.cases import kernel
from tests.partition.oracle import assert_close, normal, parallel, session
from tests.support import v1

pytestmark = pytest.mark.usefixtures("graph")

nn = v1.nn


def conv(x, padding="VALID"):
    return nn.conv2d(x, kernel(3, 3, 2, 2), 1, padding)


def block(x):
    """Its bias makes something of a row of zeros."""
    return nn.max_pool(nn.relu(nn.bias_add(conv(x, "SAME"), 1 + kernel(2) ** 2)), 2, 1, "VALID")


def dense(x):
    return nn.bias_add(v1.reshape(x, [-1, 72]) @ kernel(72, 3), kernel(3))


def normalized(x, axes):
    mean, variance = nn.moments(x, axes, keep_dims=True)
    return nn.batch_normalization(x, mean, variance, kernel(2), kernel(2), 1e-3)


def attention(x):
    scores = v1.matmul(x, x, adjoint_b=True) * 0.5
    return nn.softmax(scores + kernel(6, 6)) @ x


FUSED = {
    "convolution": conv,
    "dilated convolution": lambda x: x + nn.atrous_conv2d(x, kernel(3, 3, 2, 2), 2, "SAME"),
    "padded convolution": lambda x: conv(v1.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]])),
    "residual block": lambda x: nn.relu(nn.bias_add(conv(x, "SAME"), kernel(2)) + x),
    "convolution in 3d": lambda x: nn.conv3d(x[..., None], kernel(3, 3, 2, 1, 2), [1] * 5, "VALID"),
    "depthwise": lambda x: nn.depthwise_conv2d(x, kernel(3, 3, 2, 2), [1] * 4, "VALID", [2, 2]),
    "convolutions with pools": lambda x: block(block(x)),
    "pools": lambda x: nn.avg_pool(nn.max_pool(x, 2, 1, "VALID"), 2, 1, "VALID"),
    "dense": lambda x: nn.relu(dense(x)) + v1.tanh(dense(x)),
    "activations": lambda x: v1.maximum(x, 0.2 * x) + x * v1.sigmoid(x) * v1.tanh(nn.softplus(x)),
    "layer norm": lambda x: normalized(x, [3]),
    "instance norm": lambda x: nn.relu(normalized(x, [1, 2])),
    "attention": attention,
}


@pytest.mark.parametrize(
    "name, rows",
    [(name, rows) for name in FUSED for rows in [None, 1] if not rows or "conv" in name],
)
def test_fused_kernels_on_towers_without_rows(name, rows):
    x = v1.placeholder(v1.float32, [rows, 6, 6, 2])
    result = FUSED[name](x)
    fetches = [result, *v1.gradients(v1.sin(result), x)]
    feed = {x: normal(1, 6, 6, 2)}
    spread = parallel(fetches, [x])
    with session() as sess:
        for got, expected in zip(spread, sess.run(fetches, feed)):
            assert_close(sess.run(got, feed), expected)


def test_a_row_of_padding_passes_through_fused_ops_and_into_no_gradient():
    x = v1.placeholder(v1.float32, [None, 6, 6, 2])
    loss = v1.reduce_sum(v1.sin(block(block(x))))
    gradients = v1.gradients(loss, v1.trainable_variables())
    spread, feed = parallel(gradients, [x]), {x: normal(2, 6, 6, 2)}
    with session() as sess:
        for got, expected in zip(sess.run(spread, feed), sess.run(gradients, feed)):
            assert_close(got, expected)
    follows = {
        (op.type, op.inputs[int(op.type == "MaxPoolGrad")].op.type)
        for op in x.graph.get_operations()
        if op.name.startswith("tower_2/") and op.type in ("BiasAdd", "MaxPool", "MaxPoolGrad")
    }
    assert follows == {("BiasAdd", "Conv2D"), ("MaxPool", "Relu"), ("MaxPoolGrad", "MaxPool")}
