import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import column, devices, linear, scalar, session, sgd, v1, weight

pytestmark = pytest.mark.usefixtures("graph")


@pytest.fixture(params=[True, False], ids=["whole batch", "per tower"])
def whole_batch(request):
    return request.param


@pytest.fixture(params=["constant", "placeholder", "list", "staged", "resident"])
def run(request, whole_batch):
    """Runs ``fetch(towers)`` on one batch, through each kind of input."""

    def go(tower_fn, batch, count, fetch=lambda towers: towers.outputs, **options):
        options.setdefault("whole_batch", whole_batch)
        batch = {name: np.asarray(values, np.float64) for name, values in batch.items()}
        feed_dict = {}

        def fed(columns):
            holders = {
                n: v1.placeholder(v1.float64, (None, *a.shape[1:])) for n, a in columns.items()
            }
            feed_dict.update({holders[name]: columns[name] for name in columns})
            return holders

        if request.param in ("staged", "resident"):
            kind = mg.StagedFeed if request.param == "staged" else mg.ResidentFeed
            feed = kind(batch, 100, devices(count))
            fetches = fetch(mg.Towers(tower_fn, feed, **options))
            with session(count) as sess:
                (result,) = feed.steps(sess, fetches, batch, shuffle=False)
                return result
        if request.param == "list":
            inputs = [fed(shard) for shard in mg.split(batch, count)]
        else:
            inputs = batch if request.param == "constant" else fed(batch)
        fetches = fetch(mg.Towers(tower_fn, inputs, devices(count), **options))
        with session(count) as sess:
            return sess.run(fetches, feed_dict)

    return go


def gradient(towers):
    return towers.gradients()[0][0]


def both(towers):
    return towers.outputs, gradient(towers)


def build(tower_fn, count=2, **options):
    return mg.Towers(tower_fn, column(range(2 * count)), devices(count), **options)


def per_tower(tower_fn, count=2, **options):
    return build(tower_fn, count, whole_batch=False, **options)


def test_uneven_shards_are_weighted_by_rows(run):
    assert run(linear, column([1, 2, 3, 4, 5]), 2, gradient) == pytest.approx(3.0, abs=1e-12)


def test_an_empty_shard_counts_for_nothing(run):
    def tower(shard):
        x = shard["x"]
        return {
            "loss": linear(shard),
            "rows": mg.Sum(v1.shape(x)[0]),
            "x": x,
            "centered": x - mg.batch_mean(x),
            "largest": mg.Max(x - 9.0 * (mg.tower_index() < 3)),
            "least": mg.Min(v1.cast(x, v1.int32) + 9 * (mg.tower_index() < 3)),
            "mean": mg.Mean(x, 2),
        }

    outputs, slope = run(tower, column([1, 2, 3]), 4, both)
    assert slope == pytest.approx(2.0, abs=1e-12)
    assert outputs.pop("x").tolist() == [1, 2, 3]
    assert outputs.pop("centered").tolist() == [-1, 0, 1]
    assert outputs == pytest.approx(dict(loss=2, rows=3, largest=-6, least=10, mean=2))


def test_an_empty_first_shard():
    towers = mg.Towers(linear, [column([]), column([2, 4])], devices(2))
    fetches = both(towers)
    with session(2) as sess:
        assert sess.run(fetches) == ({"loss": 3}, 3)


def test_a_per_token_loss_is_weighted_by_tokens(run):
    batch = {"loss": [[1, 1, 1], [5, 9, 9]], "mask": [[1, 1, 1], [1, 0, 0]]}

    def tower(shard):
        tokens = v1.reduce_sum(shard["mask"])
        mean = v1.reduce_sum(shard["loss"] * shard["mask"]) / tokens
        return {
            "scalars": mg.Mean(mean, tokens),
            "masked": mg.Mean(shard["loss"], shard["mask"] > 0),
        }

    assert run(tower, batch, 2) == {"scalars": 2, "masked": 2}


@pytest.mark.parametrize("mask, expected", [([1, 1, 0, 0], 1.5), ([0, 0, 0, 0], 0)])
def test_a_tower_with_nothing_to_weigh(run, mask, expected):
    def tower(shard):
        return mg.Mean(scalar() * shard["x"], shard["mask"])

    assert run(tower, {"x": [1, 2, 3, 4], "mask": mask}, 2, both) == ({"loss": expected}, expected)


def test_statistics_hide_no_nan_and_average_no_extreme(run, whole_batch):
    def tower(shard):
        x, y = shard["x"], shard["y"]
        return {
            "nan": [v1.reduce_mean(x), mg.Max(x), mg.Min(x), mg.Sum(x), mg.Mean(x, y)],
            "max": mg.Max(v1.reduce_max(y)),
            "first": mg.First(y[0]),
            "table": {"rows": mg.Sum(v1.stack([y, 2 * y], 1), axis=0), "each": mg.Sum(y, axis=())},
        }

    outputs = run(tower, {"x": [1, np.nan], "y": [3, 7]}, 2)
    assert np.isnan(outputs["nan"]).all()
    assert (outputs["max"], outputs["first"]) == (7, 3)
    assert {k: v.tolist() for k, v in outputs["table"].items()} == {
        "rows": [10, 20],
        "each": [3, 7] if whole_batch else [10],
    }


def test_each_tower_gets_its_own_shard(run):
    own = run(lambda shard: dict(shard), column(range(8)), 2, list)
    assert [outputs["x"].tolist() for outputs in own] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_sequences_stay_whole(run):
    batch = mg.to_sequences({"x": np.arange(1, 11)}, [5, 2, 3], 4)
    own = run(lambda s: {"n": s["seq_lens"], "sum": v1.reduce_sum(s["x"], 1)}, batch, 3, list)
    assert [(o["n"].tolist(), o["sum"].tolist()) for o in own] == [
        ([4, 1], [10, 5]),
        ([2], [13]),
        ([3], [27]),
    ]


def test_a_regularizer_counts_once(run):
    def tower(shard):
        scalar(value=3.0, regularizer=lambda w: 0.1 * w**2)
        return v1.losses.get_regularization_loss()

    outputs, slope = run(tower, column(range(5)), 4, both)
    assert (outputs["loss"], slope) == pytest.approx((0.9, 0.6), abs=1e-12)
    assert len(v1.losses.get_regularization_losses()) == 1


def test_each_tower_sees_the_collections_of_an_only_tower():
    v1.add_to_collection("mine", "earlier")
    seen = []

    def tower(shard):
        w = scalar("a", regularizer=v1.square)
        v1.add_to_collection("mine", mg.tower_index())
        v1.add_to_collection("watched", w)
        keys = ["watched", v1.GraphKeys.TRAINABLE_VARIABLES, v1.GraphKeys.REGULARIZATION_LOSSES]
        midway = [len(v1.get_collection(key)) for key in keys]
        scalar("b", regularizer=v1.square)
        seen.append((v1.get_collection("mine"), midway, [len(v1.get_collection(k)) for k in keys]))
        return w * 1

    per_tower(tower, 12)
    assert seen == [(["earlier", index], [1, 1, 1], [1, 2, 2]) for index in range(12)]
    assert v1.get_collection("mine") == ["earlier", 0]


def test_a_scope_filter_finds_every_towers_entries(run):
    def tower(shard):
        for name in ("net", "other"):
            with v1.variable_scope(name):
                w = scalar(value=3.0, regularizer=v1.square)
                v1.add_to_collection("extra", w * 2)
        return v1.losses.get_regularization_loss("net") + v1.add_n(
            v1.get_collection("extra", "net")
        )

    outputs, slope = run(tower, column(range(5)), 3, both)
    assert (outputs["loss"], slope) == pytest.approx((15, 8))


def test_a_regularizer_from_the_callers_getter(run):
    def getter(get, name, **options):
        return get(name, **{**options, "regularizer": v1.square})

    def tower(shard):
        return scalar(value=3.0) * 0 + v1.losses.get_regularization_loss()

    with v1.variable_scope("net", custom_getter=getter):
        outputs, slope = run(tower, column(range(5)), 3, both)
    assert (outputs["loss"], slope) == pytest.approx((9, 6))


def test_calls_that_would_compute_different_things_are_refused():
    def only_at_creation(shard):
        if not v1.get_variable_scope().reuse:
            v1.add_to_collection("losses", scalar("decayed") ** 2)
        return sum(v1.get_collection("losses"), v1.reduce_mean(shard["x"]))

    def remembering(shard, kept=[]):  # noqa: B006
        kept.append(v1.reduce_mean(shard["x"], name="kept"))
        return v1.add_n(kept)

    with pytest.raises(ValueError, match="collection 'losses'"):
        per_tower(only_at_creation)
    with pytest.raises(ValueError, match="'kept', which an earlier call"):
        per_tower(remembering)


def test_every_towers_lookup_table_is_initialized():
    def tower(shard):
        entries = v1.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        return {"ids": v1.lookup.StaticHashTable(entries, 0).lookup(shard["word"])}

    towers = mg.Towers(tower, {"word": ["b", "c", "a"]}, devices(3))
    with session(3) as sess:
        sess.run(v1.tables_initializer())
        assert sess.run(towers.outputs["ids"]).tolist() == [2, 0, 1]


def test_a_template_keeps_its_regularizer(run):
    template = v1.make_template("net", lambda: scalar(value=3.0, regularizer=v1.square) * 0)

    def tower(shard):
        return template() + v1.losses.get_regularization_loss()

    outputs, slope = run(tower, column(range(5)), 3, both)
    assert (outputs["loss"], slope) == pytest.approx((9, 6))


def test_variables_have_the_names_of_plain_code_and_reuse_does_not_leak():
    def tower(shard):
        for _ in range(2):
            with v1.variable_scope(None, default_name="layer"):
                w = v1.get_variable("w", [])
        return w * 1

    with v1.variable_scope("net"):
        build(tower, 3)
        tower(None)
    names = [variable.op.name for variable in v1.global_variables()]
    assert names == [f"net/layer{suffix}/w" for suffix in ("", "_1", "_2", "_3")]
    assert v1.global_variables()[0].op.type == "VarHandleOp"


@pytest.mark.parametrize(
    "create",
    [
        lambda: v1.Variable(1.0, name="own"),
        lambda: v1.get_variable(f"own{mg.tower_index()}", []),
    ],
)
def test_a_variable_per_tower_is_refused(create):
    with pytest.raises(ValueError, match="own"):
        per_tower(lambda shard: create() * 1)
    assert not v1.get_variable_scope().reuse


def test_an_unused_variable_has_no_gradient():
    unused = scalar("unused")
    pairs = build(linear).gradients()
    assert pairs[0][0] is None and pairs[0][1] is unused
    step = sgd().apply_gradients(pairs)
    with session(2) as sess:
        sess.run(step)
        assert mg.get_weights(sess) == {"unused": 1, "w": -0.5}


def test_several_losses_and_each_kind_of_var_list(run):
    def tower(shard):
        a, b, x = scalar("a/w"), scalar("a_target/w"), shard["x"]
        return {
            "one": v1.reduce_mean(a * b * x),
            "more": {"two": mg.Sum(a * x), "three": mg.Mean(a * x, x)},
        }

    def fetch(towers):
        lists = [
            towers.gradients("one", "a"),
            towers.gradients(
                ["one", "more/two", "more/three"], lambda: v1.trainable_variables()[:1]
            ),
            towers.gradients("one", v1.trainable_variables()[1:], optimizer=sgd()),
            towers.gradients(["more/two", "more/three"], "a/", optimizer=sgd()),
        ]
        return [[g for g, _ in pairs] for pairs in lists]

    expected = [[2], [2 + 6 + 14 / 6], [2], [6 + 14 / 6]]
    np.testing.assert_allclose(run(tower, column([1, 2, 3]), 2, fetch), expected)


def test_the_optimizer_differentiates_each_tower():
    class Doubling(v1.train.GradientDescentOptimizer):
        def compute_gradients(self, *args, **kwargs):
            return [(2 * g, v) for g, v in super().compute_gradients(*args, **kwargs)]

    ((slope, _),) = build(linear).gradients(optimizer=Doubling(1.0))
    with session(2) as sess:
        assert sess.run(slope) == 3


@pytest.mark.parametrize("where", ["/cpu:1", lambda op: "/cpu:1"])
def test_variable_device(where):
    build(linear, variable_device=where)
    assert v1.global_variables()[0].device.upper().endswith("CPU:1")


@pytest.mark.parametrize("graph_seed, op_seed", [(1, None), (None, 1), (1, 1)])
def test_dropout_masks_differ_between_towers_and_steps_and_repeat(graph_seed, op_seed, whole_batch):
    def masks():
        with v1.Graph().as_default():
            v1.set_random_seed(graph_seed)
            towers = mg.Towers(
                lambda shard: v1.nn.dropout(shard["x"], rate=0.5, seed=op_seed),
                {"x": np.ones((3, 64))},
                devices(3),
                whole_batch=whole_batch,
            )
            with session(3) as sess:
                return np.concatenate([sess.run(towers.outputs["loss"]) for _ in range(2)])

    first = masks()
    assert len(np.unique(first, axis=0)) == 6
    assert np.array_equal(masks(), first)


@pytest.mark.parametrize("training", [True, False])
def test_a_tower_knows_its_index_and_mode(training):
    seen = []
    per_tower(lambda s: seen.append((mg.tower_index(), mg.is_training())) or 1.0, training=training)
    assert seen == [(0, training), (1, training)]
    with pytest.raises(RuntimeError, match="inside a tower"):
        mg.is_training()


def test_towers_that_share_a_seeded_function_draw_their_own_noise(whole_batch):
    v1.set_random_seed(1)
    dropout = v1.function(lambda x: v1.nn.dropout(x, rate=0.5), autograph=False)
    batch = {"x": np.ones((3, 64))}
    towers = mg.Towers(lambda s: dropout(s["x"]), batch, devices(3), whole_batch=whole_batch)
    with session(3) as sess:
        assert len(np.unique(sess.run(towers.outputs["loss"]), axis=0)) == 3


def test_an_assignment_that_nothing_runs_is_reported():
    def forgotten(shard):
        scalar("never").assign(2.0)
        return linear(shard)

    with pytest.warns(UserWarning, match="'never'.*nothing runs"):
        build(forgotten)


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: build(lambda s: {"odd": v1.placeholder(v1.float32)}), "'odd' has an unknown rank"),
        (lambda: per_tower(lambda s: {f"n{mg.tower_index()}": 1.0}), "tower 1 returns"),
        (lambda: build(lambda s: {"t": v1.constant("a")}), "'t' is text"),
        (lambda: build(linear).gradients("cost"), "'cost'"),
        (lambda: build(linear).gradients(var_list="net"), "'net'"),
        (lambda: build(lambda s: s["x"] * weight("w", [])).gradients(), "scalar"),
        (lambda: mg.Towers(linear, {"x": [1.0], "y": [1.0, 2.0]}, devices(1)), "'y': 2"),
        (lambda: mg.Towers(linear, [column([1])], devices(2)), "1 shards for 2"),
        (lambda: mg.Towers(linear, column([]), devices(2)), "no rows"),
        (lambda: mg.Towers(linear, mg.StagedFeed(column([1]), 1, devices(1)), devices(2)), "feed"),
    ],
)
def test_bad_input_is_named(attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_fed_columns_of_different_lengths_fail():
    x, y = v1.placeholder(v1.float64, [None]), v1.placeholder(v1.float64, [None])
    towers = mg.Towers(lambda s: v1.reduce_mean(s["x"] * s["y"]), {"x": x, "y": y}, devices(2))
    with session(2) as sess, pytest.raises(
        v1.errors.InvalidArgumentError, match="y.* and .*x.* have rows"
    ):
        sess.run(towers.outputs, {x: [1, 2], y: [1, 2, 3]})
