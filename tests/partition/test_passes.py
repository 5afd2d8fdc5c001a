"""Precision, XLA and packing reach every face of the compiler, inside functions and loops too."""

import collections

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.passes import xla
from multigpu_tf._tf import walk
from tests.core.ways import needs_xla
from tests.partition.oracle import assert_close, control_flow, normal, session
from tests.support import GPUS, devices, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph")
X = normal(6, 4, dtype=np.float32)
FACES = ["parallelize", "Towers", "per tower"]


def plain(body, x):
    return body(x)


def in_function(body, x):
    return v1.function(body, autograph=False)(x)


def compiled(body, x):
    return v1.function(body, autograph=False, jit_compile=True)(x)


def in_loop(body, x):
    with control_flow(2):
        return v1.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, body(h)), [0, x])[1]


def model(nest, product=v1.matmul):
    kernels = [weight(f"w{index}", [4, 4], np.float32) for index in range(4)]

    def layers(x):
        for kernel in kernels:
            x = v1.tanh(product(x, kernel))
        return x

    return lambda batch: v1.reduce_mean(v1.square(nest(layers, batch["x"])))


def build(face, loss_fn, towers=2, **options):
    """The loss and its gradients, with the feed for them."""
    x = v1.placeholder(v1.float32, [None, 4])
    if face in ("one device", "parallelize"):
        loss = loss_fn({"x": x})
        fetches = [loss, v1.gradients(loss, v1.trainable_variables())]
        if face == "parallelize":
            fetches = mg.parallelize(fetches, [x], devices(towers), **options)
    else:
        built = mg.Towers(
            loss_fn, {"x": x}, devices(towers), whole_batch=face == "Towers", **options
        )
        fetches = [built.outputs["loss"], [gradient for gradient, _ in built.gradients()]]
    return fetches, {x: X}


def run(fetches, feed):
    with session(2) as sess:
        return sess.run(fetches, feed)


def calls_by_device(fetches):
    ops = walk.ancestors(v1.nest.flatten(fetches))
    return collections.Counter(op.device for op in ops if "_XlaMustCompile" in op.node_def.attr)


def products(fetches):
    return [op for op in walk.ancestors(v1.nest.flatten(fetches)) if op.type == "MatMul"]


@pytest.mark.parametrize("nest", [plain, in_function, in_loop])
@pytest.mark.parametrize("face", FACES)
def test_precision(face, nest):
    loss_fn = model(nest)
    half, feed = build(face, loss_fn, precision="float16")
    assert {op.get_attr("T") for op in products(half)} == {v1.float16}
    got, expected = run(half, feed), run(*build("one device", loss_fn))
    assert_close(got, expected, 5e-3)
    assert got[0] != expected[0]


@needs_xla
@pytest.mark.parametrize("nest", [plain, in_function, in_loop])
@pytest.mark.parametrize("face", FACES)
def test_jit(monkeypatch, face, nest):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 10)  # this model is too small to be worth it
    loss_fn = model(nest)
    fetches, feed = build(face, loss_fn, jit=True)
    assert len(calls_by_device(fetches)) == len(set(devices(2)))
    assert_close(run(fetches, feed), run(*build("one device", loss_fn)))


@needs_xla
def test_a_compiled_fetch_runs_nothing_of_another(monkeypatch):
    monkeypatch.setattr(xla, "_LAUNCH_COST", 10)
    x = v1.placeholder(v1.float32, [None, 4])
    loss = model(plain)({"x": x})
    step, loss = mg.parallelize([sgd().minimize(loss), loss], [x], devices(2), jit=True)
    assert calls_by_device(loss)
    with session(2) as sess:
        losses = [sess.run(fetch, {x: X}) for fetch in (loss, loss, step, loss)]
    assert losses[0] == losses[1] != losses[3]


@needs_xla
@pytest.mark.parametrize("face", FACES)
def test_a_users_compilation_is_kept(face):
    loss_fn = model(compiled)
    fetches, feed = build(face, loss_fn)
    assert len(calls_by_device(fetches)) == len(set(devices(2))) and not products(fetches)
    assert_close(run(fetches, feed), run(*build("one device", loss_fn)))


@needs_xla
def test_a_users_compilation_is_kept_in_a_later_backward_pass():
    loss_fn, x = model(compiled), v1.placeholder(v1.float32, [None, 4])
    loss = mg.parallelize(loss_fn({"x": x}), [x], devices(2))
    fetches = [loss, v1.gradients(loss, v1.trainable_variables())]
    assert not products(fetches[1])
    assert_close(run(fetches, {x: X}), run(*build("one device", loss_fn)))


@needs_xla
@pytest.mark.parametrize("towers", [1, 2])
def test_a_grouped_convolution_that_only_xla_has(towers):
    kernel = weight("k", [1, 1, 1, 2, 2], np.float32)
    convolve = v1.function(lambda x: v1.nn.conv3d(x, kernel, [1] * 5, "SAME"), jit_compile=True)

    def tower(batch):
        return v1.reduce_mean(v1.square(convolve(v1.reshape(batch["x"], [-1, 1, 1, 1, 4]))))

    trainer = mg.Trainer(tower, sgd(), {"x": X}, 4, devices(towers))
    x = v1.placeholder(v1.float32, [None, 4])
    step = sgd().minimize(tower({"x": x}))
    with session(2) as sess, session(2) as one:
        trainer.fit(sess, {"x": X}, shuffle=False)
        for rows in (X[:4], X[4:]):
            one.run(step, {x: rows})
        assert_close(sess.run(kernel), one.run(kernel))


@pytest.mark.parametrize("face", ["parallelize", "Towers"])
def test_small_variables_travel_in_one_buffer(face):
    (loss, _), _ = build(face, model(plain), towers=2)
    second = v1.DeviceSpec.from_string(devices(2)[1]).to_string()
    arriving = {
        tensor.name
        for op in walk.ancestors([loss])
        for tensor in op.inputs
        if op.device == second != tensor.device
        if any(each.type == "ReadVariableOp" for each in walk.ancestors([tensor]))
    }
    assert len(arriving) == (GPUS != 1)


def test_one_tower_runs_the_users_own_ops():
    x = v1.placeholder(v1.float32, [None, 2, 2, 1])
    normed = v1.nn.fused_batch_norm(x, weight("scale", [1], np.float32), [0.0])[0]
    fetches = {"step": sgd().minimize(v1.reduce_sum(normed**3)), "normed": normed}
    spread = mg.parallelize(fetches, [x], devices(1))
    assert all(spread[name] is fetches[name] for name in fetches)


@pytest.mark.parametrize("seed", [None, 1])
def test_one_tower_under_a_trainer_keeps_the_fused_kernels(seed):
    def tower(batch):
        images = v1.nn.dropout(v1.reshape(batch["x"], [-1, 2, 2, 1]), rate=0.5, seed=seed)
        images *= weight("gain", [], np.float32)
        return v1.reduce_sum(v1.nn.fused_batch_norm(images, [1.0], [0.0])[0] ** 3)

    trainer = mg.Trainer(tower, sgd(), {"x": X}, 3, devices(1))
    kinds = [op.type for op in walk.ancestors(trainer._program.first_loop.results)]
    assert [kind[:18] for kind in sorted(kinds) if "Fused" in kind] == [
        "FusedBatchNormGrad",
        "FusedBatchNormV3",
    ]


def test_one_tower_on_another_device_runs_there():
    x = v1.placeholder(v1.float32, [None, 4])
    loss = model(plain)({"x": x})
    spread = mg.parallelize(loss, [x], devices(2)[1:])
    assert {op.device[-1] for op in products(spread)} == {devices(2)[1][-1]}
    assert_close(*run([spread, loss], {x: X}))
