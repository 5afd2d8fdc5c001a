"""Where rows meet: the per-tower way warns, and ``whole_batch=True`` gives one device's result."""

import warnings

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition import families
from tests.partition.oracle import F64, assert_close, control_flow, session
from tests.support import column, devices, linear, mlp, placeholders, scalar, sgd, table, v1, weight

pytestmark = pytest.mark.usefixtures("graph")
DATA = table(7)


def warnings_of(build):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        build()
    return [str(each.message) for each in caught if "whole_batch=True" in str(each.message)]


def hidden(batch):
    return v1.tanh(v1.matmul(batch["x"], weight("w", [3, 3])))


def count(batch):
    return v1.cast(v1.shape(batch["x"])[0], F64)


def with_update(update):
    def tower(batch):
        state = v1.get_variable("state", None, F64, np.zeros(9), trainable=False)
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update(state, batch))
        return mlp(batch)

    return tower


def in_batch_softmax(batch):
    logits = v1.matmul(hidden(batch), batch["mask"], transpose_b=True)
    return mg.Sum(v1.diag_part(v1.nn.log_softmax(logits)))


def fused_norm(batch):
    images = v1.cast(hidden(batch), v1.float32)[:, None, None]
    return v1.reduce_mean(v1.nn.fused_batch_norm(images, v1.ones(3), v1.ones(3))[0] ** 3)


def recurrent(batch):
    lengths = v1.cast(batch["id"][:, 0] % 3 + 1, v1.int32)
    outputs, _ = v1.nn.dynamic_rnn(families.PlainCell(), batch["x"][..., None], lengths, dtype=F64)
    return v1.reduce_mean(outputs)


def branch(batch):
    rows, limit = hidden(batch), table(8)["y"].mean() - 1e-3
    return v1.reduce_mean(v1.cond(v1.reduce_mean(batch["y"]) > limit, lambda: rows, lambda: -rows))


def padded(batch):
    mask = v1.sequence_mask(batch["id"][:, 0] + 1, dtype=F64)
    return v1.reduce_mean(v1.reduce_sum(mask, 1) * scalar())


# Each with the type of the op that the warning names.
DIFFERENT = {
    "weighted library loss": (
        lambda b: v1.losses.mean_squared_error(b["x"], hidden(b), b["mask"]),
        "DivNoNan",
    ),
    "masked mean": (
        lambda b: v1.reduce_sum(hidden(b) * b["mask"]) / v1.reduce_sum(b["mask"]),
        "RealDiv",
    ),
    "counted tokens": (
        lambda b: v1.reduce_sum(hidden(b)) / v1.cast(v1.count_nonzero(b["id"] > 3), F64),
        "RealDiv",
    ),
    "mean of the chosen": (
        lambda b: v1.reduce_mean(v1.boolean_mask(hidden(b), b["mask"] > 0)),
        "Mean",
    ),
    "a branch on a statistic": (branch, "Mean"),
    "sum": (lambda b: v1.reduce_sum(hidden(b)), "Sum"),
    "sum and mean": (lambda b: v1.reduce_mean(b["y"]) + v1.nn.l2_loss(hidden(b)), "L2Loss"),
    "sum of means": (lambda b: mg.Sum(v1.reduce_mean(hidden(b))), "Mean"),
    "root of a mean": (lambda b: v1.sqrt(v1.reduce_mean(hidden(b) ** 2)), "Mean"),
    "extreme": (lambda b: v1.reduce_max(hidden(b)), "Max"),
    "normalised advantages": (
        lambda b: v1.reduce_mean(mlp(b)["prediction"] * (b["y"] - v1.reduce_mean(b["y"]))),
        "Mean",
    ),
    "fused batch norm": (fused_norm, "FusedBatchNormV3"),
    "in-batch softmax": (in_batch_softmax, "MatMul"),
    "pairs": (lambda b: v1.reduce_mean(v1.abs(hidden(b)[:, None] - b["x"][None])), "Sub"),
    "softmax over rows": (lambda b: {"p": v1.nn.softmax(b["y"])}, "Softmax"),
    "neighbours": (lambda b: v1.reduce_mean(v1.cumsum(hidden(b))), "Cumsum"),
    "time-major": (lambda b: {"steps": v1.transpose(hidden(b))}, "Transpose"),
    "stacked": (lambda b: {"views": v1.concat([hidden(b), b["x"]], 0)}, "ConcatV2"),
    "tiled": (lambda b: {"views": v1.tile(hidden(b), [2, 1])}, "Tile"),
    "a mean per column": (lambda b: {"means": v1.reduce_mean(hidden(b), 0)}, "Mean"),
    "scatter": (
        with_update(lambda state, b: v1.scatter_add(state, b["id"][:, 0], b["y"])),
        "ResourceScatterAdd",
    ),
    "moving average": (
        with_update(lambda state, b: state.assign(0.9 * state + v1.reduce_mean(b["y"]))),
        "AssignVariableOp",
    ),
}

EXACT = {
    "mlp": mlp,
    "library losses": lambda b: {
        "loss": v1.losses.mean_squared_error(b["x"], hidden(b)),
        "other": v1.losses.sparse_softmax_cross_entropy(b["id"][:, 0] % 3, b["x"]),
    },
    "sum over the count": lambda b: v1.reduce_sum(hidden(b)) / count(b),
    "rows over the count": lambda b: v1.reduce_sum(hidden(b) / count(b)),
    "means and a penalty": lambda b: (
        2 * v1.reduce_mean(hidden(b)) - v1.reduce_mean(b["y"]) + v1.nn.l2_loss(weight("u", [7]))
    ),
    "wrapped": lambda b: {
        "loss": mg.Mean(hidden(b), b["mask"]),
        "weighted": mg.Mean(v1.reduce_mean(b["y"]), count(b)),
        "sum": mg.Sum(v1.reduce_sum(b["y"])),
        "max": mg.Max(v1.reduce_max(b["y"])),
        "first": mg.First(count(b) * 0),
    },
    "batch_mean": lambda b: v1.reduce_mean(v1.square(hidden(b) - mg.batch_mean(b["x"]))),
    "sync_batch_norm": lambda b: v1.reduce_mean(mg.sync_batch_norm(hidden(b), name="norm") ** 3),
    "layer norm": lambda b: v1.reduce_mean(
        hidden(b) / (1 + v1.nn.moments(b["x"], [1], keepdims=True)[1])
    ),
    "real and fake in one pass": lambda b: v1.reduce_mean(
        v1.subtract(*v1.split(hidden({"x": v1.concat([b["x"], b["mask"]], 0)}), 2))
    ),
    "frames": lambda b: v1.reduce_mean(v1.signal.frame(hidden(b), 2, 1) ** 2),
    "bounds that only a run can tell": lambda b: v1.reduce_mean(
        v1.strided_slice(hidden(b), [0, 0], v1.abs(v1.shape(b["x"])))
    ),
    "folded": lambda b: {"flat": v1.reshape(hidden(b), [-1])},
    "gradient penalty": lambda b: v1.reduce_mean(v1.gradients(hidden(b), b["x"])[0] ** 2),
    "padded to the longest": padded,
    "a counter": with_update(lambda state, b: state.assign_add(np.ones(9))),
    "embedding": lambda b: v1.reduce_mean(v1.gather(weight("table", [9, 7]), b["id"])),
}


def inputs(static):
    return table(8) if static else placeholders(DATA)


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("name", DIFFERENT)
def test_a_difference_draws_one_warning_that_names_the_op_and_the_line(name, static):
    tower, kind = DIFFERENT[name]
    (message,) = warnings_of(lambda: mg.Towers(tower, inputs(static), devices(2)))
    assert f"({kind}), made at {__file__}:" in message


@pytest.mark.parametrize("name", DIFFERENT)
def test_check_towers_confirms_the_difference_and_its_cure(name):
    tower, _ = DIFFERENT[name]
    batch = table(8)
    with pytest.raises(AssertionError, match="2 towers differ"):
        mg.check_towers(tower, batch, devices(2))
    mg.check_towers(tower, batch, devices(3), whole_batch=True)


@pytest.mark.parametrize("name", EXACT)
def test_an_exact_model_draws_no_warning(name):
    mg.check_towers(EXACT[name], DATA, devices(3))
    for static in (False, True):
        with v1.Graph().as_default():
            assert not warnings_of(lambda s=static: mg.Towers(EXACT[name], inputs(s), devices(2)))


@pytest.mark.parametrize(
    "tower", [recurrent, lambda b: v1.reduce_mean(v1.nn.dropout(hidden(b), rate=0.5))]
)
def test_loops_and_noise_draw_no_warning(tower):
    with v1.variable_scope("", reuse=v1.AUTO_REUSE), control_flow(1):
        assert not warnings_of(lambda: mg.Trainer(tower, sgd(), DATA, 4, devices(2)))


@pytest.mark.parametrize(
    "towers, whole_batch, expected", [(2, None, 1), (2, False, 0), (2, True, 0), (1, None, 0)]
)
def test_who_is_warned(towers, whole_batch, expected):
    def build():
        tower = DIFFERENT["moving average"][0]
        mg.Trainer(tower, sgd(), DATA, 4, devices(towers), whole_batch=whole_batch)

    assert len(warnings_of(build)) == expected


def both_ways(tower, data, towers, fetch=lambda towers: towers.outputs["loss"]):
    """The whole batch's result, once the per-tower way has warned."""
    with v1.Graph().as_default():
        assert len(warnings_of(lambda: fetch(mg.Towers(tower, data, devices(towers))))) == 1
    fetched = fetch(mg.Towers(tower, data, devices(towers), whole_batch=True))
    with session(towers) as sess:
        return sess.run(fetched)


def test_a_library_loss_divides_by_all_weights():
    def tower(batch):
        return v1.losses.mean_squared_error(batch["error"] * 0, batch["error"], batch["weight"])

    assert both_ways(tower, {"error": [1.0, 1.0, 3.0], "weight": [0.0, 0.0, 1.0]}, 3) == 9


def test_state_follows_all_rows():
    def tower(batch):
        centres = v1.get_variable("centres", initializer=[0.0, 0.0], trainable=False)
        gaps = v1.gather(centres, batch["label"]) - batch["x"]
        v1.add_to_collection(
            v1.GraphKeys.UPDATE_OPS, v1.scatter_sub(centres, batch["label"], gaps / 2)
        )
        return v1.reduce_mean(gaps**2)

    def updated(towers):
        with v1.control_dependencies([towers.update_op]):
            return v1.global_variables()[0].read_value()

    data = {"x": np.float32([2, 4]), "label": np.int32([0, 1])}
    assert both_ways(tower, data, 2, updated).tolist() == [1, 2]
    with pytest.raises(AssertionError, match="the update of 'centres'"):
        mg.check_towers(tower, data, devices(2))


def test_time_major_and_stacked_outputs():
    x = np.arange(12.0).reshape(4, 3)
    assert_close(both_ways(lambda b: v1.transpose(b["x"]), {"x": x}, 2), x.T)
    assert_close(
        both_ways(lambda b: v1.concat([b["x"], -b["x"]], 0), {"x": x}, 2), np.vstack([x, -x])
    )


def test_rows_are_each_others_negatives():
    logits = (
        np.tanh(DATA["x"] @ np.random.RandomState(ord("w")).normal(0, 0.5, (3, 3))) @ DATA["mask"].T
    )
    expected = np.sum(np.diag(logits) - np.log(np.exp(logits).sum(1)))
    assert_close(both_ways(in_batch_softmax, DATA, 3), expected)


class Clipping(v1.train.GradientDescentOptimizer):
    def compute_gradients(self, *args, **options):
        pairs = super().compute_gradients(*args, **options)
        return [(v1.clip_by_value(gradient, -1, 1), variable) for gradient, variable in pairs]


class Halving(v1.train.GradientDescentOptimizer):
    def compute_gradients(self, *args, **options):
        return [(g / 2, variable) for g, variable in super().compute_gradients(*args, **options)]


def test_an_optimizer_clips_the_whole_gradient():
    def gradient(towers):
        return towers.gradients(optimizer=Clipping(1))[0][0]

    assert both_ways(linear, column([20, -4]), 2, gradient) == 1
    for optimizer, expected in [(Clipping(1), 1), (Halving(1), 0)]:
        with v1.Graph().as_default():
            found = warnings_of(lambda o=optimizer: mg.Trainer(mlp, o, DATA, 4, devices(2)))
        assert len(found) == expected
