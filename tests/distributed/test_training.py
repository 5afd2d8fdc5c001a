"""Towers and Trainer in a group, against plain one-device training on the global batches."""

from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multigpu_tf as mg
from multigpu_tf import distributed
from multigpu_tf._data import blocks
from multigpu_tf.distributed._training import drift
from tests.distributed.ranks import on_ranks
from tests.support import (
    assert_same_weights,
    batches,
    column,
    linear,
    mlp,
    placeholders,
    scalar,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)


def adam():
    return v1.train.AdamOptimizer(0.05)


def global_batches(parts, batch_size, epochs=1, seed=None):
    """Each step's rows: every rank's next share of its own, for as long as any has some."""
    shares = [len(part) for part in np.array_split(np.arange(batch_size), len(parts))]
    by_rank = [list(batches(part, n, epochs, seed)) for part, n in zip(parts, shares)]
    for epoch in range(epochs):
        own = [steps[len(steps) // epochs * epoch :][: len(steps) // epochs] for steps in by_rank]
        for step in range(max(map(len, own))):
            yield mg.concatenate([steps[step] for steps in own if step < len(steps)])


def parts_of(*row_counts):
    return [table(rows, seed=rank) for rank, rows in enumerate(row_counts)]


def start(group):
    sess = group.session()
    sess.run(v1.global_variables_initializer())
    return sess


def agreed_weights(group, sess):
    """The weights, once they are seen to be the same on all ranks, bit for bit."""
    assert not sess.waits(), "a finished collective would be taken for one that is stuck"
    weights = mg.get_weights(sess)
    for name, value in group.broadcast_object(weights).items():
        assert weights[name].tobytes() == value.tobytes(), name
    return weights


def check_fit(group, tower, parts, batch_size=8, oracle=None, data=None, **options):
    trainer = mg.Trainer(tower, adam(), table(1), batch_size, group=group, **options)
    assert len(trainer.towers) == 2
    with start(group) as sess:
        history = trainer.fit(sess, parts[group.rank] if data is None else data, 2, seed=3)
        weights = agreed_weights(group, sess)
    steps = list(global_batches(parts, batch_size, 2, 3 if data is None else None))
    assert_same_weights(weights, train_plainly(oracle or tower, adam(), steps))
    assert history.steps == len(steps)
    assert history == group.broadcast_object(dict(history))
    return history.path


@pytest.mark.parametrize(
    "rows, feed",
    [
        ((40, 40), "auto"),
        ((44, 40), "auto"),
        ((37, 42), "staged"),
        ((10, 0), "auto"),
        ((0, 10), "staged"),
    ],
    ids=["even", "11 and 10 batches", "short batches", "rank 1 empty", "rank 0 empty"],
)
@on_ranks(2)
def test_two_processes_of_two_towers_equal_one_device(group, rows, feed):
    check_fit(group, mlp, parts_of(*rows), feed=feed)


@on_ranks(4)
def test_four_ranks_with_unequal_shares(group):
    check_fit(group, mlp, parts_of(20, 9, 0, 13), batch_size=10)


@on_ranks(2)
def test_streams_of_different_lengths(group):
    parts = parts_of(18, 9)
    check_fit(group, mlp, parts, data=lambda: batches(parts[group.rank], 4))


@on_ranks(2)
def test_the_loop_is_used_in_a_group(group):
    assert check_fit(group, mlp, parts_of(8, 8)).startswith("the loop, on resident")


@on_ranks(2)
def test_staged_runs_where_the_ranks_blocks_hold_different_numbers_of_batches(group):
    with mock.patch.object(blocks, "BLOCK_BYTES", 72 * 6):  # two batches of 3 rows, or three of 2
        path = check_fit(group, mlp, parts_of(62, 41), batch_size=5, feed="staged")
    assert path.startswith("the loop, on staged")


@on_ranks(2)
def test_a_large_model_is_spread_within_each_rank(group):
    def tower(shard):
        hidden = v1.tanh(v1.matmul(shard["x"], weight("first", [3, 100_000])))
        return v1.reduce_mean(v1.square(v1.matmul(hidden, weight("second", [100_000, 3])) / 300))

    assert "spread over 2" in check_fit(group, tower, parts_of(9, 8))


@on_ranks(2)
def test_ranks_start_from_rank_0s_random_weights(group):
    def tower(shard, initializer=None):
        w = v1.get_variable("w", [3], v1.float64, initializer, use_resource=True)
        return v1.reduce_mean(v1.square(v1.reduce_sum(shard["x"] * w, 1) - shard["y"]))

    parts = parts_of(12, 12)
    trainer = mg.Trainer(tower, adam(), parts[0], 8, group=group)
    with start(group) as sess:
        first, second = group.allgather(mg.get_weights(sess)["w"])
        assert not np.allclose(first, second)
        trainer.fit(sess, parts[group.rank], shuffle=False)
        weights = agreed_weights(group, sess)
    initial = v1.constant_initializer(first)
    expected = train_plainly(lambda it: tower(it, initial), adam(), global_batches(parts, 8))
    assert_same_weights(weights, expected)


def masked(shard, mean=mg.Mean):
    return mean(v1.square(shard["x"] * weight("w", [3]) - 1), shard["mask"])


def plain_masked_mean(values, mask):
    return v1.math.divide_no_nan(v1.reduce_sum(values * mask), v1.reduce_sum(mask))


def normalised(shard, mean=mg.batch_mean):
    hidden = v1.matmul(shard["x"], weight("w", [3, 2]))
    centred = hidden - mean(hidden)
    scaled = centred / v1.sqrt(mean(v1.square(centred)) + 0.1)
    return v1.reduce_mean(v1.square(v1.reduce_sum(v1.tanh(scaled), 1) - shard["y"]))


def embedded(shard):
    return v1.reduce_mean(v1.square(v1.gather(weight("table", [9, 2]), shard["id"]) - 1))


@pytest.mark.parametrize("model", ["masked", "batch_mean", "sparse"])
@on_ranks(2)
def test_losses_that_span_ranks(group, model):
    tower, oracle = {
        "masked": (masked, lambda it: masked(it, plain_masked_mean)),
        "batch_mean": (normalised, lambda it: normalised(it, lambda x: v1.reduce_mean(x, 0))),
        "sparse": (embedded, None),
    }[model]
    check_fit(group, tower, parts_of(19, 10), oracle=oracle)


@on_ranks(2)
def test_sync_batch_norm_covers_all_ranks(group):
    def tower(shard):
        output = mg.sync_batch_norm(shard["x"][:, None], name="norm", momentum=0.9, epsilon=1e-12)
        return {"loss": v1.reduce_mean(v1.square(output))}

    data = column([[9, 9], [11, 11]][group.rank])
    trainer = mg.Trainer(tower, sgd(0.0), data, 4, group=group)
    with start(group) as sess:
        assert_allclose(trainer.fit(sess, data)["loss"], [1.0])
        assert_allclose(agreed_weights(group, sess)["norm/moving_mean"], [1.0])


@pytest.mark.parametrize("rows", [(0, 8), (2, 8), (8, 2)])
@on_ranks(2)
def test_moving_statistics_never_come_from_a_rank_without_rows(group, rows):
    def tower(shard):
        moving = scalar("moving", 0.0, trainable=False)
        update = moving.assign(0.5 * moving + 0.5 * v1.reduce_mean(shard["x"]))
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, update)
        return linear(shard)

    trainer = mg.Trainer(tower, sgd(), column([0]), 4, group=group)
    with start(group) as sess:
        trainer.fit(sess, column([16] * rows[group.rank]))
        assert agreed_weights(group, sess)["moving"] == 15


@on_ranks(2)
def test_a_variable_that_only_one_rank_has_a_gradient_for(group):
    def tower(shard):
        shared, own, _ = scalar("shared"), scalar("own"), scalar("unused")
        return v1.reduce_mean((shared + own if group.rank else shared) * shard["x"])

    data = column([[1, 2], [3, 4]][group.rank])
    trainer = mg.Trainer(tower, sgd(), data, 4, group=group, whole_batch=False)
    with start(group) as sess:
        trainer.fit(sess, data)
        assert agreed_weights(group, sess) == {"shared": 1 - 2.5, "own": 1 - 7 / 4, "unused": 1}


def measured(shard):
    x = shard["x"]
    return {
        "loss": linear(shard),
        "rows": mg.Sum(v1.ones_like(x)),
        "largest": mg.Max(x),
        "least": mg.Min(x),
        "doubled": 2 * x,
    }


@pytest.mark.parametrize("split", [5, 7])
@on_ranks(2)
def test_history_and_evaluate_cover_all_ranks(group, split):
    data = column(np.split(np.arange(1, 8), [split])[group.rank])
    trainer = mg.Trainer(measured, sgd(0.0), data, 4, group=group)
    with start(group) as sess:
        history = trainer.fit(sess, data, validation=data)
        result = trainer.evaluate(sess, data)
    for name, value in {"loss": 4, "rows": 7, "largest": 7, "least": 1}.items():
        assert_allclose([history[name][0], history[f"val_{name}"][0], result[name]], value)
    assert_array_equal(result["doubled"], 2 * data["x"])
    assert history.examples == 7


@on_ranks(2)
def test_clipping_follows_the_merge(group):
    data = column([[10], [-2]][group.rank])
    trainer = mg.Trainer(linear, sgd(), data, 2, group=group, clip_norm=1)
    with start(group) as sess:
        assert_allclose(trainer.fit(sess, data)["grad_norm"], [4])
        assert_allclose(agreed_weights(group, sess)["w"], 0, atol=1e-12)


@on_ranks(2)
def test_accumulation(group):
    parts = parts_of(23, 13)
    trainer = mg.Trainer(mlp, adam(), parts[0], 4, group=group, accumulate=3)
    with start(group) as sess:
        trainer.fit(sess, parts[group.rank], shuffle=False)
        weights = agreed_weights(group, sess)
    assert_same_weights(weights, train_plainly(mlp, adam(), global_batches(parts, 12)))


@pytest.mark.parametrize("feed", ["resident", "staged"])
@on_ranks(2)
def test_ranks_agree_on_a_nan_that_only_one_has(group, feed):
    data = column([[1, 1, 1], [3, np.nan, 5]][group.rank])
    for skip in (True, False):
        with v1.Graph().as_default():
            trainer = mg.Trainer(
                linear, sgd(), data, 2, group=group, feed=feed, skip_nonfinite=skip
            )
            with start(group) as sess:
                if skip:
                    assert trainer.fit(sess, data, shuffle=False).skipped == 1
                else:
                    with pytest.raises(FloatingPointError):
                        trainer.fit(sess, data, shuffle=False)
                assert agreed_weights(group, sess)["w"] == (1 - 2 - 3 if skip else 1 - 2)


@on_ranks(2)
def test_all_ranks_resume_from_a_checkpoint_that_only_rank_0_can_read(group, tmp_path):
    parts = parts_of(32, 27)
    directory = tmp_path / f"seen by rank {group.rank}"
    for max_steps in (5, None):
        with v1.Graph().as_default():
            step = v1.train.get_or_create_global_step()
            trainer = mg.Trainer(mlp, adam(), parts[0], 8, group=group, global_step=step)
            with start(group) as sess:
                files = dict(checkpoint_dir=directory, resume=True)
                trainer.fit(sess, parts[group.rank], 2, seed=1, max_steps=max_steps, **files)
                weights = agreed_weights(group, sess)
        assert weights.pop("global_step") == (max_steps or 16)
    assert directory.exists() == (group.rank == 0)
    assert_same_weights(weights, train_plainly(mlp, adam(), global_batches(parts, 8, 2, 1)))


@on_ranks(2)
def test_ranks_do_not_overwrite_each_others_files(group, tmp_path):
    data = column(range(8))
    trainer = mg.Trainer(linear, sgd(), data, 4, group=group)
    for root in (tmp_path / "shared", tmp_path / f"own{group.rank}"):
        files = dict(checkpoint_dir=root / "saved", log_dir=root / "log", timeline=root / "t.json")
        with start(group) as sess:
            trainer.fit(sess, data, **files)
    group.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["own0", "shared"]
    assert len(list(tmp_path.glob("shared/log/*"))) == 1
    assert len(list(tmp_path.glob("shared/saved/*.index"))) == 1


@on_ranks(2)
def test_ranks_do_not_share_a_dropout_mask(group):
    v1.set_random_seed(1)
    towers = mg.Towers(
        lambda shard: {"kept": v1.nn.dropout(shard["x"], rate=0.5)},
        {"x": v1.ones([2, 64])},
        group=group,
    )
    with group.session() as sess:
        masks = np.concatenate(group.allgather(sess.run(towers.outputs["kept"])))
    assert len({mask.tobytes() for mask in masks}) == 4


@on_ranks(2)
def test_towers_in_a_loop_of_the_users_own(group):
    parts = parts_of(14, 6)
    inputs = placeholders(parts[0])
    towers = mg.Towers(mlp, inputs, group=group)
    step = adam().apply_gradients(towers.gradients())
    with group.session() as sess:
        if group.rank == 0:
            sess.run(v1.global_variables_initializer())
        group.broadcast_variables(sess)
        for first in range(0, 14, 4):
            own = {name: values[first : first + 4] for name, values in parts[group.rank].items()}
            loss, _ = sess.run([towers.outputs["loss"], step], {inputs[n]: own[n] for n in own})
            assert loss == group.broadcast(loss)
        weights = agreed_weights(group, sess)
    assert_same_weights(weights, train_plainly(mlp, adam(), global_batches(parts, 8)))


@pytest.mark.parametrize("difference", ["shape", "name", "outputs", "batch_size"])
@on_ranks(2)
def test_different_models_are_an_error_on_every_rank(group, difference):
    odd = difference if group.rank else None

    def tower(shard):
        w = weight("v" if odd == "name" else "w", [3, 2] if odd == "shape" else [2, 3])
        loss = v1.reduce_mean(shard["x"]) * v1.reduce_sum(w)
        return {"loss": loss, "extra": loss} if odd == "outputs" else loss

    named = "batch_size=6" if difference == "batch_size" else ""
    with pytest.raises(ValueError, match=f"the ranks differ.*{named}"):
        mg.Trainer(tower, sgd(), column([1]), 6 if odd == "batch_size" else 4, group=group)
    with v1.Graph().as_default():
        check_fit(group, mlp, parts_of(4, 4))


@on_ranks(2)
def test_a_setting_of_fit_that_differs_is_named(group):
    data = column(range(4))
    trainer = mg.Trainer(linear, sgd(), data, 4, group=group)
    with start(group) as sess:
        for name, value in dict(shuffle=False, epochs=2, max_steps=1, read_ahead=8).items():
            with pytest.raises(ValueError, match=rf"rank 1 has \['{name}={value}'\]"):
                trainer.fit(sess, data, **({name: value} if group.rank else {}))


@on_ranks(2)
def test_weights_that_drift_apart_are_an_error_and_are_not_saved(group, tmp_path):
    data, rate = column(range(4)), v1.placeholder(v1.float64, [])
    trainer = mg.Trainer(linear, sgd(rate), data, 4, group=group)
    with start(group) as sess:
        with pytest.raises(distributed.GroupError, match=r"'w' on rank 1 .* learning rate"):
            rates = {rate: [0.1, 0.1001][group.rank]}
            trainer.fit(sess, data, feed_dict=rates, checkpoint_dir=tmp_path, checkpoint_every=1)
        assert not list(tmp_path.glob("*.index"))

        # A difference as small as unlike processors make is mended, and logged.
        with mock.patch.object(drift, "_log") as log:
            trainer.fit(sess, data, 2, feed_dict={rate: 0.1 + 1e-15 * group.rank})
        agreed_weights(group, sess)
        log.warning.assert_called_once()


@on_ranks(2)
def test_bad_data_on_one_rank_is_an_error_on_every_rank(group):
    trainer = mg.Trainer(linear, sgd(), column([1]), 4, group=group)
    with start(group) as sess, pytest.raises(ValueError, match="'x'"):
        trainer.fit(sess, {"y": [1.0]} if group.rank else column([1]))


@on_ranks(2)
def test_one_ranks_on_epoch_stops_all(group):
    data = column(range(4))
    trainer = mg.Trainer(linear, sgd(), data, 4, group=group)
    with start(group) as sess:
        history = trainer.fit(sess, data, 5, on_epoch=lambda _: group.rank == 1)
    assert len(history["loss"]) == 1


@on_ranks(2)
def test_data_sets_metrics_and_carried_state_on_uneven_ranks(group):
    def tower(shard):
        total = shard["total"] + shard["y"]
        recall = mg.Metric(v1.metrics.recall, shard["y"] > 0, shard["x"][:, 0] > 0)
        return {**mlp(shard), "total": total, "recall": recall}

    parts = parts_of(14, 5)
    own = v1.data.Dataset.from_tensor_slices(parts[group.rank]).batch(4)
    trainer = mg.Trainer(tower, adam(), own, 8, group=group, carry={"total": np.float64(0)})
    with start(group) as sess:
        history = trainer.fit(sess, own, 2, validation=own)
        weights, totals = agreed_weights(group, sess), trainer.predict(sess, own, "total")["total"]
    assert history.path.startswith("the loop")
    assert_same_weights(weights, train_plainly(mlp, adam(), global_batches(parts, 8, 2)))
    rows, y = mg.concatenate(parts), parts[group.rank]["y"]
    assert_allclose(
        history["recall"] + history["val_recall"], np.mean(rows["x"][rows["y"] > 0, 0] > 0), 1e-6
    )
    assert_allclose(totals, [y[row::-4].sum() for row in range(len(y))])
