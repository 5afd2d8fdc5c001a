"""Builds a fused batch norm that trains on rows from several towers.

Each direction has three stages: the towers take sums, one device turns their total into a few
coefficients for each channel, and the towers apply those. Each hop is one tensor.

Nothing reads a kernel's second reserve output: it is a variance on CPUs, and an inverse deviation
in cuDNN. The first is the mean in all kernels.
"""

from __future__ import annotations

import functools
import inspect
from typing import TYPE_CHECKING, Callable, NamedTuple

from multigpu_tf._compile import sizes
from multigpu_tf._compile.emit import moments
from multigpu_tf._compile.ir import INPUT, Node, Value, source_of
from multigpu_tf._reduce.slices import widen
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Tensor, tf
from multigpu_tf._tf.devices import is_gpu

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

_LEAST_COMPILED_ELEMENTS = 1 << 14
# oneDNN's kernels make more passes than XLA's code, but take less time while the cache holds all.
_LEAST_BESIDE_ONEDNN = 1 << 19
_FEWEST_CHANNELS = 32  # beside oneDNN; XLA's loop over fewer is not vectorized well
_UNKNOWN_ROWS = 64
_EPSILON = 2.0**-10  # any that cuDNN accepts; 1 minus it is exact


class _Pooled(NamedTuple):
    """What a forward pass leaves for its gradient."""

    coefficients: Tensor  # the mean, the gain and the offset
    count: Tensor
    variance: Tensor


def forward(builder: OpBuilder) -> list[Tensor | list[Tensor]]:
    node, stages = builder.node, _Stages(builder, 0)
    measure, normalize = (
        (stages.of(_measure), stages.of(_normalize))
        if stages.is_compiled
        else (stages.fused_measure, stages.fused_normalize)
    )
    images = builder.operands(0)
    sums = builder.alike(measure, images)
    with builder.once():
        coefficients, count, mean, variance, unbiased = stages.of(_pool)(
            stages.total(builder, sums), builder.whole(1), builder.whole(2)
        )
        reported, rate = [mean, unbiased], node.attr("exponential_avg_factor", 1.0)
        if rate != 1:
            reported = [
                (1 - rate) * builder.whole(3 + i) + rate * new for i, new in enumerate(reported)
            ]
    builder.shared(node, lambda: _Pooled(coefficients, count, variance))
    normalized = builder.alike(normalize, images, [coefficients] * len(images))
    return [normalized, *reported, mean, variance, variance][: len(node.outputs)]


def pooled_source(gradient: Node) -> Node | None:
    """The forward node, if it is ours and no container or branch's end hides it."""
    source = source_of(gradient.inputs[3])
    return source if source.strategy.build is forward else None


def backward(builder: OpBuilder) -> list[Tensor | list[Tensor]]:
    node, stages = builder.node, _Stages(builder, 1)
    source = pooled_source(node)
    pooled: _Pooled | None = builder.shared(source, lambda: None) if source else None
    # The frozen gradient kernel has the sums that are needed, but only for channels last.
    is_fused = (
        source is not None
        and not stages.is_compiled
        and stages.order.endswith("C")
        and source.inputs[1] is node.inputs[2]
    )

    dy, x = builder.operands(0), builder.operands(1)
    if pooled is None:
        means = builder.alike(lambda mean: mean[None], builder.operands(3))
    else:
        means = [pooled.coefficients] * len(x)
    if is_fused:
        scaled, sums = zip(*builder.alike(stages.fused_project, dy, x, means))
    else:
        project = stages.of(_project_and_measure if pooled is None else _project)
        sums = tuple(builder.alike(project, dy, x, means))
    with builder.once():
        total = stages.total(builder, list(sums))
        if pooled is None:
            count, variance, total = total[2], total[3] / total[2], total[:2]
        else:
            count, variance = pooled.count, pooled.variance
        slopes, of_scale, of_offset = stages.of(_slopes)(total, count, variance, builder.whole(2))
        unused = tf.zeros([0])
    correct, first = (stages.fused_correct, scaled) if is_fused else (stages.of(_correct), dy)
    parts = builder.alike(correct, first, x, means, [slopes] * len(x))
    return [parts, of_scale, of_offset, unused, unused]


# The stages, in elementwise ops. XLA makes each a single pass over its tensors.


class _Attrs(NamedTuple):
    order: str
    epsilon: float

    @property
    def others(self) -> list[int]:
        return [axis for axis, name in enumerate(self.order) if name != "C"]

    def spread(self, vector: Tensor) -> Tensor:
        """One value per channel, in a shape that broadcasts over the images."""
        behind = len(self.order) - 1 - self.order.index("C")
        return tf.reshape(vector, [-1] + [1] * behind) if behind else vector


def _measure(attrs: _Attrs, x: Tensor) -> Tensor:
    return tf.reshape(moments.to_sums(*moments.local(x, attrs.others)), [3, -1])


def _pool(attrs: _Attrs, sums: Tensor, scale: Tensor, offset: Tensor) -> list[Tensor]:
    count, mean, variance = (tf.cast(each, tf.float32) for each in moments.from_sums(sums))
    gain = scale * tf.rsqrt(variance + attrs.epsilon)
    unbiased = variance * (count / tf.maximum(count - 1, 1))
    return [tf.stack([mean, gain, offset]), count, mean, variance, unbiased]


def _normalize(attrs: _Attrs, x: Tensor, coefficients: Tensor) -> Tensor:
    mean, gain, offset = map(attrs.spread, tf.unstack(coefficients, 3))
    return tf.cast((widen(x) - mean) * gain + offset, x.dtype)


def _project(attrs: _Attrs, dy: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    centered = widen(x) - attrs.spread(coefficients[0])
    return tf.stack([tf.reduce_sum(t, attrs.others) for t in (widen(dy), widen(dy) * centered)])


def _project_and_measure(attrs: _Attrs, dy: Tensor, x: Tensor, coefficients: Tensor) -> Tensor:
    """Also gives the count and the squared deviations, which then cross in the same exchange."""
    squares = tf.reduce_sum(tf.square(widen(x) - attrs.spread(coefficients[0])), attrs.others)
    count = tf.cast(moments.count_along(x, attrs.others), tf.float32) + tf.zeros_like(squares)
    return tf.concat([_project(attrs, dy, x, coefficients), [count, squares]], 0)


def _slopes(
    attrs: _Attrs, sums: Tensor, count: Tensor, variance: Tensor, scale: Tensor
) -> list[Tensor]:
    """What ``_correct`` needs, and the gradients of the scale and the offset."""
    of_offset, weighted = tf.unstack(sums, 2)
    inverse = tf.rsqrt(variance + attrs.epsilon)
    # A batch without rows has a variance of NaN, and gradients of zero.
    of_scale, gain = tf.where(count > 0, weighted * inverse, weighted), scale * inverse
    slopes = [gain, -gain * inverse * of_scale / count, -gain * of_offset / count]
    return [tf.stack(slopes), of_scale, of_offset]


def _correct(attrs: _Attrs, dy: Tensor, x: Tensor, coefficients: Tensor, slopes: Tensor) -> Tensor:
    gain, slope, shift = map(attrs.spread, tf.unstack(slopes, 3))
    centered = widen(x) - attrs.spread(coefficients[0])
    return tf.cast(widen(dy) * gain + (centered * slope + shift), x.dtype)


@functools.lru_cache(maxsize=None)
def _compiled(
    stage: Callable[..., Tensor], attrs: _Attrs, specs: tuple[tf.TensorSpec, ...]
) -> Callable[..., Tensor]:
    """One function for all layers, so that those of one shape share their compiled code."""

    def call(*tensors: Tensor) -> Tensor:
        return stage(attrs, *tensors)

    call.__name__ = f"mg_batch_norm{stage.__name__}"
    with tf.Graph().as_default():  # or the cache would keep the user's graph alive
        return tf.function(call, jit_compile=True, autograph=False).get_concrete_function(*specs)


@functools.lru_cache(maxsize=None)
def _has_xla() -> bool:
    is_recent = "jit_compile" in inspect.signature(tf.function).parameters
    return is_recent and compat.has_kernel("XlaLaunch", "CPU", {})


def _pays_to_compile(images: Value, order: str, device: str) -> bool:
    if images.dims is None or not _has_xla():
        return False
    # XLA compiles anew for each shape, so nothing but the number of images may vary.
    varying = [each for dim in images.dims for each in sizes.symbols_of(dim)]
    if varying:
        pixels = sizes.product(dim for dim, name in zip(images.dims, order) if name not in "NC")
        is_fed = len(varying) == 1 and varying[0].source.node.type == INPUT
        if not (is_fed and isinstance(pixels, int) and pixels > 1):
            return False
    is_onednn = not is_gpu(device) and compat.uses_onednn()
    if is_onednn and sizes.guess([images.dims[order.index("C")]], _UNKNOWN_ROWS) < _FEWEST_CHANNELS:
        return False
    least = _LEAST_BESIDE_ONEDNN if is_onednn else _LEAST_COMPILED_ELEMENTS
    return sizes.guess(images.dims, _UNKNOWN_ROWS) >= least


class _Stages:
    """The stages of one node: compiled where that pays, and else from the fused kernels."""

    def __init__(self, builder: OpBuilder, index: int) -> None:
        """``index`` is that of the images among the node's inputs."""
        node = builder.node
        self.order: str = node.attr("data_format", "NHWC")
        self._attrs = _Attrs(self.order, node.attr("epsilon"))
        self._kind, self._images = node.type, node.inputs[index]
        self.is_compiled = _pays_to_compile(self._images, self.order, builder.devices[0])

    def of(self, stage: Callable[..., Tensor]) -> Callable[..., Tensor]:
        def call(*tensors: Tensor) -> Tensor:
            ranks = [len(self.order) if t.shape.ndims is None else t.shape.ndims for t in tensors]
            specs = tuple(
                tf.TensorSpec([None] * n, t.dtype.base_dtype) for n, t in zip(ranks, tensors)
            )
            return _compiled(stage, self._attrs, specs)(*tensors)

        return call if self.is_compiled else functools.partial(stage, self._attrs)

    def total(self, builder: OpBuilder, sums: list[Tensor]) -> Tensor:
        """Sums of a known size can share a collective between ranks."""
        dims = self._images.dims
        channels = sizes.static(dims)[self.order.index("C")] if dims else None
        for each in sums:
            each.set_shape([None, channels])
        return builder.total(sums)

    def _fused(self, x: Tensor, **inputs: Tensor) -> list[Tensor]:
        kernel = getattr(tf.raw_ops, self._kind.replace("Grad", ""))
        return kernel(x=x, epsilon=_EPSILON, data_format=self.order, **inputs)

    def _like(self, x: Tensor, result: Tensor) -> Tensor:
        """Given no rows, the kernels return volumes with only four axes."""
        return tf.reshape(result, tf.shape(x)) if len(self.order) == 5 else result

    def _affine(self, x: Tensor, mean: Tensor, gain: Tensor, offset: Tensor) -> Tensor:
        """``(x - mean) * gain + offset`` in one kernel."""
        inputs = {"mean": mean, "variance": _unit_variance(mean), "scale": gain, "offset": offset}
        return self._like(x, self._fused(x, is_training=False, **inputs)[0])

    def fused_measure(self, x: Tensor) -> Tensor:
        ones = tf.ones([tf.shape(x)[self.order.index("C")]])
        results = self._fused(x, scale=ones, offset=ones, mean=[], variance=[])
        mean, unbiased = (tf.cast(each, tf.float64) for each in results[1:3])
        count = moments.count_along(x, self._attrs.others)
        # Kernels give NaN for no elements, and cuDNN may for the variance of one.
        mean = tf.math.multiply_no_nan(mean, tf.minimum(count, 1))
        squares = tf.math.multiply_no_nan(unbiased, tf.maximum(count - 1, 0))
        return moments.to_sums(count, mean, squares)

    def fused_normalize(self, x: Tensor, coefficients: Tensor) -> Tensor:
        return self._affine(x, *tf.unstack(coefficients, 3))

    def fused_project(self, dy: Tensor, x: Tensor, coefficients: Tensor) -> tuple[Tensor, Tensor]:
        """``dy * gain``, and what ``_project`` gives."""
        mean, gain, _ = tf.unstack(coefficients, 3)
        reserves = [mean, _unit_variance(mean), mean][: 3 if self._kind.endswith("V3") else 2]
        scaled, weighted, plain, *_ = getattr(tf.raw_ops, self._kind)(
            y_backprop=dy,
            x=x,
            scale=gain,
            epsilon=_EPSILON,
            data_format=self.order,
            is_training=False,
            **{f"reserve_space_{number}": each for number, each in enumerate(reserves, 1)},
        )
        return self._like(x, scaled), tf.stack([plain, weighted])

    def fused_correct(
        self, scaled: Tensor, x: Tensor, coefficients: Tensor, slopes: Tensor
    ) -> Tensor:
        return scaled + self._affine(x, tf.unstack(coefficients, 3)[0], *tf.unstack(slopes, 3)[1:])


def _unit_variance(like: Tensor) -> Tensor:
    """The variance at which a fused kernel divides by 1."""
    return tf.fill(tf.shape(like), 1 - _EPSILON)
