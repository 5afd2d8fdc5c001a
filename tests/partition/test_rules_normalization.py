"""Fused batch norm and the norms written with it, against the kernels on one device."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._tf import compat
from tests.partition.oracle import assert_same, control_flow, normal, parallel, session
from tests.support import IS_V1, devices, v1, weight

pytestmark = pytest.mark.usefixtures("graph", "as_without_onednn")
needs_v2 = pytest.mark.skipif(IS_V1, reason="TensorFlow 1.15 lacks this kernel on a CPU")
F32 = np.float32
SMALL, LARGE = [3, 2, 4], [8, 8, 4]  # Only the large images are worth compiling.


@pytest.fixture
def as_without_onednn(monkeypatch):
    """Large images are then compiled on any processor."""
    monkeypatch.setattr(compat, "uses_onednn", lambda: False)


def norm(x, order="NHWC", **options):
    channels = [x.shape.as_list()[order.index("C")]]
    with v1.variable_scope(None, "norm"):
        scale, offset = (weight(name, channels, F32) for name in ("scale", "offset"))
    options = {"mean": [], "variance": [], **options}
    kernel = options.pop("kernel", v1.raw_ops.FusedBatchNormV3)
    return kernel(x=x, scale=scale, offset=offset, data_format=order, **options)[:3]


def with_gradients(outputs, x):
    outputs = [v1.cast(each, F32) for each in outputs]
    loss = v1.reduce_sum(v1.sin(outputs[0] + 1))
    gradients = v1.gradients(loss, [x, *v1.trainable_variables()])
    return [outputs, [v1.cast(each, F32) for each in gradients if each is not None]]


def check(model, shape, counts=(7, 2), rows=None, tolerance=5e-5, mean=0):
    """Seven rows are uneven on three towers, and two leave one empty."""
    x = v1.placeholder(F32, [rows, *shape])
    fetches = with_gradients(model(x), x)
    feeds = [{x: normal(rows or count, *shape) + mean} for count in counts]
    assert_same(fetches, [x], feeds, tolerance=tolerance)
    assert mg.plan(fetches, [x], devices(3)).on_one_device == []


def on_towers(kind):
    ops = v1.get_default_graph().get_operations()
    return [op for op in ops if op.name.startswith("tower_") and kind in op.type]


@pytest.mark.parametrize("rows", [None, 2])
def test_small_images_use_the_fused_kernels(rows):
    check(norm, SMALL, rows=rows)
    assert len(on_towers("FusedBatchNorm")) == 3 * 4
    assert not on_towers("Call")


@needs_v2
def test_large_images_are_compiled():
    check(norm, LARGE, counts=[2])
    assert len(on_towers("Call")) == 3 * 4
    assert not on_towers("FusedBatchNorm")


@needs_v2
@pytest.mark.parametrize(
    "device, shape, is_compiled",
    [
        ("cpu", LARGE, False),
        ("gpu", LARGE, True),
        ("cpu", [32, 32, 16], False),
        ("cpu", [16, 16, 64], True),
    ],
    ids=str,
)
def test_onednn_keeps_its_kernels_for_small_or_narrow_images(
    monkeypatch, device, shape, is_compiled
):
    monkeypatch.setattr(compat, "uses_onednn", lambda: True)
    x = v1.placeholder(F32, [None, *shape])
    mg.parallelize(norm(x), [x], [f"/{device}:0", f"/{device}:1"])
    assert bool(on_towers("Call")) == is_compiled != bool(on_towers("FusedBatchNorm"))


@pytest.mark.parametrize("shape", [[None, 8, 64], [1, 1, 512]], ids=str)
def test_shapes_that_may_keep_changing_are_not_compiled(shape):
    x = v1.placeholder(F32, [None, *shape])
    parallel(norm(x), [x])
    assert on_towers("FusedBatchNorm") and not on_towers("Call")


def averaged(x, **options):
    return norm(x, mean=[0.5, -1, 0, 2], variance=[2, 0.5, 1, 3], **options)


def in_loop(x):
    scale, offset = weight("scale", [4], F32), weight("offset", [4], F32)

    def body(i, h):
        return i + 1, v1.nn.fused_batch_norm(v1.sin(h) + h, scale, offset)[0]

    return v1.while_loop(lambda i, h: i < 2, body, [0, x])[1:]


def in_cond(x):
    scale, offset = weight("scale", [4], F32), weight("offset", [4], F32)

    def branch(**options):
        return lambda: v1.nn.fused_batch_norm(v1.sin(x), scale, offset, **options)[0]

    frozen = branch(mean=offset, variance=v1.exp(scale), is_training=False)
    return [v1.cond(v1.shape(x)[0] > 2, branch(), frozen)]


def second_derivative(x):
    return v1.gradients(v1.reduce_sum(v1.sin(norm(x)[0])), x)


def channels_first(x, **options):
    return averaged(v1.transpose(x, [0, 3, 1, 2]), order="NCHW", **options)


FORMS = {
    "first version": lambda x: norm(x, kernel=v1.raw_ops.FusedBatchNorm),
    "one element a row": lambda x: norm(x[:, :1, :1], epsilon=0.1),
    "rows on another axis": lambda x: norm(v1.transpose(x, [1, 0, 2, 3])),
    "frozen": lambda x: averaged(x, is_training=False)[:1],
    "second derivative": second_derivative,
}
NEWER_FORMS = {
    "moving averages": lambda x: averaged(x, exponential_avg_factor=0.25),
    "channels first": lambda x: channels_first(x, exponential_avg_factor=0.5),
    "frozen, channels first": lambda x: channels_first(x, is_training=False)[:1],
    "volumes": lambda x: norm(v1.stack([x, x * x], 1), "NDHWC"),
    "volumes, channels first": lambda x: norm(v1.stack([x, x * x], 1), "NCDHW"),
}


@pytest.mark.parametrize("name", [*FORMS, *([] if IS_V1 else NEWER_FORMS)])
def test_forms(name):
    check({**FORMS, **NEWER_FORMS}[name], SMALL)


@needs_v2
@pytest.mark.parametrize("name", ["channels first", "rows on another axis", "loop"])
def test_compiled_forms(name):
    check({**FORMS, **NEWER_FORMS, "loop": in_loop}[name], [32, 32, 4], rows=6, counts=[6])
    assert on_towers("Call")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("model", [in_cond, in_loop])
def test_in_control_flow(model, version):
    with control_flow(version):
        check(model, SMALL)


@pytest.mark.parametrize("shape, rows", [(SMALL, None), ([32, 32, 4], 6)], ids=["small", "large"])
@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=needs_v2)])
def test_half_precision(dtype, shape, rows):
    tolerance = 4e-3 if dtype == "float16" else 3e-2
    check(lambda x: norm(v1.cast(x, dtype)), shape, rows=rows, tolerance=tolerance)


@pytest.mark.parametrize("shape", [SMALL, [32, 32, 4]], ids=["small", "large"])
def test_a_large_mean_does_not_cost_the_variance(shape):
    x, values = v1.placeholder(F32, [6, *shape]), normal(6, *shape, dtype=F32) + 1000
    spread = parallel(norm(x)[1:], [x])
    with session() as sess:
        mean, variance = sess.run(spread, {x: values})
    exact = values.astype(np.float64).reshape(-1, 4)
    np.testing.assert_allclose(mean, exact.mean(0), rtol=1e-6)
    np.testing.assert_allclose(variance, exact.var(0, ddof=1), rtol=2e-4)


def test_a_batch_without_rows_has_gradients_of_zero():
    x = v1.placeholder(F32, [None, *SMALL])
    spread = parallel(with_gradients(norm(x), x)[1][1:], [x])
    with session() as sess:
        np.testing.assert_array_equal(sess.run(spread, {x: np.zeros([0, *SMALL])}), 0)


def by_row(x, order, groups=1, scaled=False):
    """Normalizes each of a row's ``groups``, by making them the channels."""
    count = v1.shape(x)[0] * groups
    flat = v1.reshape(x, [count, 24 // groups])
    if order == "NCHW":
        images = v1.reshape(flat, [1, count, 24 // groups, 1])
    else:
        images = v1.transpose(flat)[None, None]
    scale = v1.reduce_mean(flat, 1) if scaled else v1.ones([count])
    y, mean, variance = v1.nn.fused_batch_norm(images, scale, v1.zeros([count]), data_format=order)
    return [y * y * y, mean, variance]


@pytest.mark.parametrize("rows", [None, 2])
@pytest.mark.parametrize("order", ["NHWC", pytest.param("NCHW", marks=needs_v2)])
@pytest.mark.parametrize("groups, scaled", [(1, False), (3, True)])
def test_rows_as_channels_stay_fused_on_their_towers(order, groups, scaled, rows):
    check(lambda x: by_row(x, order, groups, scaled), SMALL, rows=rows, tolerance=2e-4)
    assert len(on_towers("FusedBatchNorm")) == 3 * 2


@needs_v2
@pytest.mark.parametrize("shape, rows", [([3, 8], None), ([3, 8], 5), ([8], None)], ids=str)
def test_keras_2_layer_normalization(shape, rows):
    keras = pytest.importorskip("tf_keras")
    check(lambda x: [keras.layers.LayerNormalization()(x)], shape, rows=rows)
    assert len(on_towers("FusedBatchNorm")) == 3 * 2
