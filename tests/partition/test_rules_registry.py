"""Row-wise ops from all over TensorFlow's registry, and their gradients."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.cases import f32, image, kernel, raw, rows, square, twice, volume, w
from tests.partition.oracle import F64, assert_same, feeds_for
from tests.partition.test_rules import check, inputs, with_gradients
from tests.support import IS_V1, devices, v1

pytestmark = pytest.mark.usefixtures("graph")

linalg, signal = v1.linalg, v1.signal
WINDOW = dict(ksize=[1, 2, 2, 1], strides=[1] * 4, padding="SAME")


def forward_only(*tensors):
    return [v1.stop_gradient(each) for each in v1.nest.flatten(tensors)]


def complex_of(x):
    return v1.complex(f32(x), f32(v1.cos(x)))


def parts(*tensors):
    return [v1.real(each) + 2 * v1.imag(each) for each in tensors]


def unit(x):
    return v1.sigmoid(f32(x))


def columns(x):
    """One row of the batch in each column."""
    return v1.transpose(x[:, :, 0])


def pairs(x):
    return v1.matmul(x[:, 0], x[:, 1], transpose_b=True)


def shared_matrix():
    return w(4, 4) + 3 * v1.eye(4, dtype=F64)


def with_positions(x, counts_batch):
    pooled, positions = v1.nn.max_pool_with_argmax(
        image(x), include_batch_in_index=counts_batch, **WINDOW
    )
    return pooled, positions


def fractional(pool, x, **options):
    return pool(image(x, 1), [1, 1.5, 1.5, 1], **options)


def ctc(x, ids):
    """Rows have one or two labels, and three or four steps."""
    kept = v1.where(v1.sequence_mask(1 + ids[:, 0] % 2, 2))
    shape = v1.shape(ids[:, :2], out_type=v1.int64)
    labels = v1.SparseTensor(kept, v1.gather_nd(ids, kept), shape)
    return v1.nn.ctc_loss(labels, f32(v1.transpose(x * w(6), [1, 0, 2])), 3 + ids[:, 1] % 2)


def transformed(x, transforms):
    options = dict(output_shape=[4, 3], interpolation="BILINEAR", fill_value=0.0)
    return raw.ImageProjectiveTransformV3(images=image(x), transforms=transforms, **options)


ON_TOWERS = {
    "fft": lambda x, ids: parts(
        signal.ifft(signal.fft(complex_of(x)) * 2j), signal.fft2d(complex_of(x))
    ),
    "fft 3d": lambda x, ids: parts(signal.ifft3d(signal.fft3d(complex_of(image(x))) * 2j)),
    "real fft": lambda x, ids: [*parts(signal.rfft(f32(x))), signal.irfft(complex_of(x))],
    "real fft 2d": lambda x, ids: signal.irfft2d(signal.rfft2d(f32(x)) * 2j),
    "real fft 3d": lambda x, ids: forward_only(signal.irfft3d(signal.rfft3d(image(x)), [4, 3, 2])),
    "cosine transform": lambda x, ids: signal.dct(f32(x)) / 10,
    "determinants": lambda x, ids: [linalg.det(square(x) / 8), linalg.logdet(square(x))],
    "log determinant": lambda x, ids: linalg.slogdet(square(x))[1] if not IS_V1 else x,
    "square root": lambda x, ids: linalg.sqrtm(square(x)),
    "eigenvalues": lambda x, ids: [*linalg.eigh(square(x)), linalg.eigvalsh(square(x))],
    "svd": lambda x, ids: [*linalg.svd(x), linalg.svd(x, compute_uv=False)],
    "qr": lambda x, ids: linalg.qr(linalg.matrix_transpose(x)),
    "lu": lambda x, ids: forward_only(linalg.lu(square(x))),
    "logarithm": lambda x, ids: forward_only(parts(linalg.logm(v1.cast(square(x), v1.complex128)))),
    "least squares": lambda x, ids: linalg.lstsq(x, x[..., :2], 0.5),
    "triangular solve": lambda x, ids: linalg.cholesky_solve(linalg.cholesky(square(x)), x),
    "solve for columns": lambda x, ids: [
        linalg.solve(shared_matrix(), columns(x)),
        linalg.triangular_solve(shared_matrix(), columns(x)),
    ],
    "tridiagonal": lambda x, ids: [
        linalg.tridiagonal_solve(v1.tanh(x[:, :3, :4]) + [[0], [4], [0]], x),
        linalg.tridiagonal_matmul(x[:, :3, :4], x),
    ],
    "diagonals of rows against rows": lambda x, ids: [
        v1.diag_part(pairs(x)),
        linalg.diag_part(pairs(x)),
        linalg.diag(x[:, 0, 0]),
        linalg.set_diag(pairs(x), x[:, 0, 0]),
    ],
    "special functions": lambda x, ids: [
        v1.betainc(unit(x) + 1, 2.0, unit(-x)),
        v1.igamma(unit(x) + 1, unit(-x)),
        v1.polygamma(1.0, unit(x) + 1),
    ],
    "fake quantization": lambda x, ids: [
        v1.fake_quant_with_min_max_vars(f32(x), kernel() - 2, kernel() + 2),
        v1.fake_quant_with_min_max_vars_per_channel(image(x), kernel(2) - 2, kernel(2) + 2),
        v1.quantization.quantize_and_dequantize(f32(x), -1.0, 1.0, range_given=True),
    ],
    "quantization": lambda x, ids: forward_only(
        v1.dequantize(*v1.quantize(f32(x), -1.0, 1.0, v1.quint8))
    ),
    "order": lambda x, ids: [
        raw.NthElement(input=x, n=2),
        v1.searchsorted(v1.cumsum(v1.abs(x), -1), x),
        v1.searchsorted(v1.cumsum(v1.abs(x[:, 0]), -1), x[:, 1], "right"),
    ],
    "histogram": lambda x, ids: v1.histogram_fixed_width(x, np.array([-1.0, 1.0]), 5),
    "hue": lambda x, ids: forward_only(
        v1.image.adjust_saturation(v1.image.adjust_hue(unit(image(x, 3)), 0.2), 0.5)
    ),
    "boxes": lambda x, ids: forward_only(
        v1.image.draw_bounding_boxes(image(x, 3), unit(x[:, :2, :4])),
        v1.image.extract_glimpse(image(x), [1, 1], unit(x[:, 0, :2]) / 9),
        v1.image.combined_non_max_suppression(unit(x[:, :, None, :4]), unit(x), 2, 3),
    ),
    "morphology": lambda x, ids: v1.nn.dilation2d(
        image(x), kernel(2, 2, 2), [1] * 4, [1] * 4, "SAME"
    ),
    "scale and translate": lambda x, ids: raw.ScaleAndTranslate(
        images=image(x), size=[5, 4], scale=[1.2, 1.3], translation=[0.1, 0.0]
    ),
    "patches": lambda x, ids: [
        v1.extract_volume_patches(volume(x), [1, 1, 2, 2, 1], [1] * 5, "SAME"),
        v1.extract_image_patches(image(x), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
    ],
    "positions in an image": lambda x, ids: with_positions(x, False),
    "positions in the batch": lambda x, ids: with_positions(x, True),
    "second derivative of a pool": lambda x, ids: twice(
        lambda t: raw.MaxPoolV2(input=t, **WINDOW), image(x)
    ),
    "seeded fractional pools": lambda x, ids: [
        fractional(v1.nn.fractional_max_pool, x, deterministic=True, seed=1, seed2=2),
        # TensorFlow has the gradient of the average only for a static row count.
        (list if x.shape.is_fully_defined() else forward_only)(
            fractional(v1.nn.fractional_avg_pool, x, deterministic=True, seed=1, seed2=2)
        ),
    ],
    "blocks": lambda x, ids: raw.BatchToSpace(
        input=2 * raw.SpaceToBatch(input=image(x, 3), paddings=[[0, 0]] * 2, block_size=2),
        crops=[[0, 0]] * 2,
        block_size=2,
    ),
    "dilated convolutions": lambda x, ids: [
        v1.nn.atrous_conv2d(image(x), kernel(2, 2, 2, 3), 2, "VALID"),
        v1.nn.atrous_conv2d(image(x), kernel(3, 3, 2, 2), 2, "SAME"),
    ],
    "transposed convolutions": lambda x, ids: [
        v1.nn.conv3d_transpose(volume(x), kernel(1, 2, 2, 3, 2), [rows(x), 2, 2, 3, 3], 1),
        v1.nn.atrous_conv2d_transpose(
            image(x), kernel(3, 3, 3, 2), v1.shape(image(x)) + [0, 0, 0, 1], 2, "SAME"
        ),
    ],
}

SINCE_TENSORFLOW_2 = {
    "nearest neighbours": lambda x, ids: forward_only(
        raw.NearestNeighbors(points=f32(x[:, 0]), centers=kernel(5, 6), k=2)
    ),
    "audio": lambda x, ids: forward_only(
        raw.Mfcc(
            spectrogram=raw.AudioSpectrogram(input=f32(columns(x)), window_size=4, stride=1),
            sample_rate=8000,
        )
    ),
    "height and width alone": lambda x, ids: forward_only(
        raw.Conv2DBackpropInput(
            input_sizes=[8, 6],
            filter=kernel(2, 2, 3, 2),
            out_backprop=image(x),
            strides=[1, 2, 2, 1],
            padding="SAME",
        )
    ),
    "convolution of any rank": lambda x, ids: forward_only(
        raw.Conv(
            input=volume(x),
            filter=kernel(2, 2, 2, 3),
            strides=[1] * 4,
            padding="SAME",
            batch_dims=2,
        )
    ),
    "bands": lambda x, ids: [
        linalg.diag(x[:, :2], k=(0, 1)),
        linalg.diag_part(x, k=(-1, 1)),
        linalg.diag_part(x, k=(1, 1)),
        v1.stop_gradient(linalg.set_diag(x, x[:, 0, :4], k=1)),
    ],
    "broadcast solves": lambda x, ids: [
        linalg.triangular_solve(shared_matrix(), x),
        raw.BandedTriangularSolve(matrix=v1.tanh(x[:, :2, :4]) + 3, rhs=x),
    ],
    "general eigenvalues": lambda x, ids: parts(*raw.Eig(input=square(x), Tout=v1.complex128)),
    "quantization in a given range": lambda x, ids: [
        raw.QuantizeAndDequantizeV4(
            input=f32(x), input_min=kernel() - 2, input_max=kernel() + 2, range_given=True
        ),
        raw.QuantizeAndDequantizeV3(
            input=f32(x), input_min=kernel(4) - 2, input_max=kernel(4) + 2, num_bits=4, axis=1
        ),
    ],
    "ctc of dense labels": lambda x, ids: v1.nn.ctc_loss_v2(
        ids[:, :2] + 1, f32(x), 1 + ids[:, 0] % 2, 3 + ids[:, 1] % 2, logits_time_major=False
    ),
    "isotonic regression": lambda x, ids: forward_only(raw.IsotonicRegression(input=f32(x))),
    "one transform for all": lambda x, ids: transformed(x, [[1, 0.1, 0, 0.2, 1, 0, 0, 0]]),
    "a transform for each": lambda x, ids: transformed(
        x, v1.stop_gradient(v1.pad(unit(x[:, 0]) / 9, [[0, 0], [0, 2]])) + [1, 0, 0, 0, 1, 0, 0, 0]
    ),
}
if not IS_V1:
    ON_TOWERS.update(SINCE_TENSORFLOW_2)

# The same kernels, where they combine rows.
GATHERED = {
    "fft over rows": lambda x, ids: parts(signal.fft3d(complex_of(x))),
    "solve over rows": lambda x, ids: linalg.solve(square(x[:, 0], rows(x)), x[:, 1]),
    "diagonals that are not square": lambda x, ids: [
        linalg.diag_part(x[:, 0]),
        *([] if IS_V1 else [linalg.diag(x[:, 0, 0], padding_value=2)]),
    ],
    "contrast of one image": lambda x, ids: forward_only(v1.image.adjust_contrast(f32(x), 2.0)),
    "a range from all rows": lambda x, ids: v1.quantization.quantize_and_dequantize(
        f32(x), 0.0, 0.0, num_bits=4
    ),
    "shapes that cannot be equal": lambda x, ids: raw.Equal(
        x=x, y=x[..., :5], incompatible_shape_error=False
    ),
}


@pytest.mark.parametrize("name", ON_TOWERS)
def test_a_rule_keeps_the_rows_on_the_towers(name):
    check(ON_TOWERS[name], True)


@pytest.mark.parametrize("name", GATHERED)
def test_a_kernel_that_combines_rows_is_exact(name):
    check(GATHERED[name], False)


@pytest.mark.parametrize("count", [None, 2, 5])
def test_ctc_leaves_the_logits_on_the_towers(count):
    fetches, given = with_gradients(ctc, count)
    assert_same(fetches, given, feeds_for(given, (7, 1)), tolerance=2e-5)
    staying = mg.plan(fetches, given, devices(3)).on_one_device
    assert [line for line in staying if "CTC" in line or "gradients" in line] == []


def test_unseeded_fractional_pooling_draws_one_set_of_regions():
    x, _ = inputs(None)
    pooled = fractional(v1.nn.fractional_avg_pool, x)[0]
    (line, *_) = mg.plan(pooled, [x], devices(3)).on_one_device
    assert "it draws its regions once for all rows" in line
