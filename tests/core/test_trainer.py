import json
import pickle

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._train.run import schedule
from tests.support import (
    IS_V1,
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    scalar,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
both_feeds = pytest.mark.parametrize("feed", ["staged", "resident"])
LOOP, FALLBACK = "the loop", "one step per call"


def new_step():
    return v1.Variable(0, False, dtype=v1.int64, name="global_step", use_resource=True)


class Counting(v1.Session):
    runs = 0

    def run(self, *args, **kwargs):
        self.runs += 1
        return super().run(*args, **kwargs)


@pytest.mark.parametrize("limit, kind", [(schedule.RESIDENT_BYTES, "resident"), (100, "staged")])
def test_by_default_many_steps_run_per_call(monkeypatch, limit, kind):
    monkeypatch.setattr(schedule, "RESIDENT_BYTES", limit)
    data = column(np.ones(600))
    trainer = mg.Trainer(linear, sgd(), data, 2, devices(2))
    with Counting(config=mg.session_config(devices(2))) as sess:
        sess.run(v1.global_variables_initializer())
        history = trainer.fit(sess, data)
        assert history.steps == 300 and history.path.startswith(f"{LOOP}, on {kind}")
        assert sess.runs < (30 if kind == "resident" else 300)
        assert mg.get_weights(sess)["w"] == -299


@both_feeds
@pytest.mark.parametrize("rows", [1024, 1000])
def test_the_global_step_counts_updates(feed, rows):
    step, data = v1.train.get_or_create_global_step(), column(range(rows))
    trainer = mg.Trainer(linear, sgd(), data, 128, devices(4), feed=feed, global_step=step)
    with session(4) as sess:
        history = trainer.fit(sess, data)
        assert sess.run(step) == history.steps == 8


@both_feeds
def test_the_history_merges_each_epochs_rows(feed):
    def tower(shard):
        x = shard["x"]
        return {
            "loss": linear(shard),
            "stats": {"rows": mg.Sum(v1.size(x)), "top": mg.Max(x), "tilted": mg.Mean(x, x)},
            "mode": mg.First(float(mg.is_training())),
            "x": x,
        }

    data = column([1, 2, 3, 4, 5])
    trainer = mg.Trainer(tower, sgd(0.0), data, 2, devices(2), feed=feed)
    with session(2) as sess:
        history = trainer.fit(
            sess, data, 2, shuffle=False, validation=[column([7]), column([8, 9])]
        )
        outputs = trainer.evaluate(sess, data)
    names = ["loss", "stats/rows", "stats/top", "stats/tilted", "mode"]
    expected = {
        **dict(zip(names, [3, 5, 5, 55 / 15, 1])),
        **dict(zip([f"val_{name}" for name in names], [8, 3, 9, 194 / 24, 0])),
        "grad_norm": (1.5 + 3.5 + 5) / 3,
    }
    assert history == {name: pytest.approx([value] * 2) for name, value in expected.items()}
    assert pickle.loads(pickle.dumps(history)).steps == 6
    assert outputs.pop("x").tolist() == [1, 2, 3, 4, 5]
    assert outputs.pop("stats") == pytest.approx({"rows": 5, "top": 5, "tilted": 55 / 15})
    assert outputs == pytest.approx({"loss": 3, "mode": 0})


def test_the_rate_counts_every_epoch(monkeypatch):
    clock, data = [0.0], column(range(1000))
    trainer = mg.Trainer(linear, sgd(), data, 128, devices(2))
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])
    with session(2) as sess:
        history = trainer.fit(
            sess, data, 10, on_epoch=lambda _: clock.__setitem__(0, clock[0] + 0.2)
        )
    assert history.examples_per_second == pytest.approx(5000)
    assert sum(history.seconds.values()) == pytest.approx(2)


@both_feeds
def test_max_steps_and_on_epoch_stop_the_run(feed):
    data = column(np.ones(7))
    trainer = mg.Trainer(linear, sgd(), data, 2, devices(2), feed=feed)
    with session(2) as sess:
        for options, steps, epochs in [
            ({"max_steps": 6}, 6, 2),
            ({"max_steps": 4}, 4, 1),
            ({"max_steps": 0}, 0, 0),
            ({"on_epoch": lambda history: len(history["loss"]) == 3}, 12, 3),
            ({"on_epoch": lambda history: np.less(history["loss"][-1], 0)}, 4, 1),
        ]:
            mg.set_weights(sess, {"w": 0})
            history = trainer.fit(sess, data, 9, **options)
            assert (history.steps, len(history["loss"])) == (steps, epochs)
            assert mg.get_weights(sess)["w"] == -steps


def test_max_steps_takes_no_extra_batch_from_a_stream():
    stream = (column([value]) for value in range(9))
    trainer = mg.Trainer(linear, sgd(), column([0]), 1, devices(2))
    with session(2) as sess:
        trainer.fit(sess, stream, max_steps=4)
        assert mg.get_weights(sess)["w"] == 1 - 6
    assert next(stream)["x"] == 4


@both_feeds
def test_the_merged_gradient_is_clipped(feed):
    data = column([10, -2])
    trainer = mg.Trainer(linear, sgd(), data, 2, devices(2), feed=feed, clip_norm=1)
    with session(2) as sess:
        assert trainer.fit(sess, data)["grad_norm"] == [4]
        assert mg.get_weights(sess)["w"] == 0


@both_feeds
def test_all_gradients_come_before_any_update(feed):
    def tower(shard):
        product = (
            scalar("a", 2.0) * scalar("b", 3.0) * scalar("frozen") * v1.reduce_mean(shard["x"])
        )
        return {"down": product, "up": -product}

    step, data = new_step(), column([1, 1, 1, 1])
    optimizers = [("down", sgd(), "a"), ("up", sgd(2.0), lambda: v1.trainable_variables("b"))]
    trainer = mg.Trainer(tower, optimizers, data, 2, devices(2), feed=feed, global_step=step)
    with session(2) as sess:
        trainer.fit(sess, data)
        assert mg.get_weights(sess) == {"a": -8, "b": 5, "frozen": 1, "global_step": 2}


@pytest.mark.parametrize("options", [{"feed": "staged"}, {"feed": "resident"}, {"jit": True}])
@pytest.mark.parametrize("towers", [1, 2])
def test_after_update_sees_each_update(towers, options):
    def track():
        return total.assign_add(v1.trainable_variables("w")[0])

    total, data = scalar("total", 0.0), column(np.ones(7))
    trainer = mg.Trainer(
        linear, sgd(), data, 2, devices(towers), var_list="w", after_update=track, **options
    )
    with session(towers) as sess:
        path = trainer.fit(sess, data).path
        assert sess.run(total) == 0 - 1 - 2 - 3
    assert path.startswith(LOOP)


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.parametrize("form", ["tensor", "function", "reference"])
def test_a_schedule_is_never_frozen(form, jit):
    step = v1.Variable(0, False, name="step", use_resource=form != "reference")

    def rate():
        return v1.cast(step < 2, v1.float64)

    data = column(np.ones(10))
    optimizer = sgd(rate() if form == "tensor" else rate)
    trainer = mg.Trainer(linear, optimizer, data, 2, devices(1), global_step=step, jit=jit)
    with session(1) as sess:
        assert trainer.fit(sess, data).path.startswith(LOOP)
        assert mg.get_weights(sess)["w"] == -1


@pytest.mark.parametrize("source", ["iterator", "py_func", "trained", "memo"])
def test_no_outside_tensor_is_frozen(source):
    counter, memo = iter(range(1, 99)), {}
    w = scalar("w")
    outside = {
        "iterator": lambda: v1.data.Dataset.range(1, 99).make_one_shot_iterator().get_next(),
        "py_func": lambda: v1.reshape(v1.py_func(lambda: next(counter), [], v1.int64), []),
        "trained": lambda: v1.stop_gradient(w * 1),
        "memo": lambda: None,
    }[source]()

    def tower(shard):
        value = memo.setdefault("w", v1.stop_gradient(w * 1)) if source == "memo" else outside
        return w * v1.cast(value, v1.float64)

    data = column(np.ones(3))
    trainer = mg.Trainer(tower, sgd(0.5), data, 1, devices(1))
    with session(1) as sess:
        assert trainer.fit(sess, data).path.startswith(LOOP)
        assert sess.run(w) == (0.125 if source in ("trained", "memo") else 1 - 3)


def test_a_partitioned_variable_is_not_frozen():
    def tower(shard):
        parts = v1.fixed_size_partitioner(2)
        ones = v1.ones_initializer()
        w = v1.get_variable("w", [3], v1.float64, ones, partitioner=parts, use_resource=True)
        return v1.reduce_mean(v1.square(shard["x"] * v1.convert_to_tensor(w) - 1))

    data = table(12)
    expected = train_plainly(tower, sgd(0.1), batches(data, 3))
    trainer = mg.Trainer(tower, sgd(0.1), data, 3, devices(2))
    with session(2) as sess:
        assert trainer.fit(sess, data, shuffle=False).path.startswith(LOOP)
        assert_same_weights(mg.get_weights(sess), expected)


def test_constant_outside_tensors_keep_the_loop(caplog):
    rate, gain = v1.placeholder(v1.float64, []), scalar("gain", 3.0, trainable=False) * 2
    data = column(np.ones(4))
    trainer = mg.Trainer(lambda s: linear(s) * gain, sgd(rate), data, 2, devices(2))
    with session(2) as sess:
        assert trainer.fit(sess, data, feed_dict={rate: 0.5}).path.startswith(LOOP)
        assert mg.get_weights(sess)["w"] == -5
        path = trainer.fit(sess, data, feed_dict=lambda step: {rate: step}).path
        assert path.startswith("single steps, as feed_dict is a function; not compiled")
        assert mg.get_weights(sess)["w"] == -11 and FALLBACK in caplog.text


@pytest.mark.parametrize("options", [{"feed": "staged"}, {"feed": "resident"}, {"jit": True}])
def test_dropout_masks_differ_between_towers_and_steps_and_repeat(options):
    def masks():
        def tower(shard):
            hidden = v1.nn.dropout(v1.ones([v1.size(shard["x"]), 64], v1.float64), rate=0.5)
            noted = v1.py_func(
                lambda masks: seen.extend(map(tuple, masks)) or 0.0, [hidden], v1.float64
            )
            return linear(shard) + v1.reshape(noted, [])

        seen, data = [], column(range(8))
        with v1.Graph().as_default():
            v1.set_random_seed(3)
            trainer = mg.Trainer(tower, sgd(), data, 3, devices(2), **options)
            with session(2) as sess:
                trainer.fit(sess, data, 2)
        return set(seen)

    first = masks()
    assert len(first) == 16 and masks() == first


def test_summaries_in_the_loop_leave_merge_all_alone():
    def tower(shard):
        v1.summary.scalar("seven", 7)
        return linear(shard)

    data = column(range(4))
    trainer = mg.Trainer(tower, sgd(), data, 2, devices(2), feed="resident")
    merged = v1.summary.merge_all()
    with session(2) as sess:
        trainer.fit(sess, data)
        values = v1.Summary.FromString(sess.run(merged)).value
    assert [(value.tag, value.simple_value) for value in values] == [("seven", 7)]


@pytest.mark.parametrize("feed", ["auto", "staged", "resident"])
def test_trains_on_a_finalized_graph(graph, feed, tmp_path):
    options = dict(feed=feed, accumulate=2, loss_scale="dynamic")
    trainer = mg.Trainer(linear, sgd(), column([0]), 2, devices(2), **options)
    with session(2) as sess:
        graph.finalize()
        for rows in (5, 12):
            data = column(np.ones(rows))
            trainer.fit(sess, data, validation=data, log_dir=tmp_path, timeline=tmp_path / "t.json")
        assert trainer.evaluate(sess, data)["loss"] == 1 - 2 - 3
    assert [variable.op.name for variable in v1.global_variables() + v1.local_variables()] == ["w"]


@pytest.mark.skipif(IS_V1, reason="TensorFlow 1 is not eager")
def test_eager_code_may_call_fit_but_not_build():
    import threading

    data = column([1, 3])
    trainer, found = mg.Trainer(linear, sgd(), data, 2, devices(1)), []

    def outside_any_graph():
        found.append(trainer.fit(sess, data)["loss"])
        try:
            mg.Trainer(linear, sgd(), data, 2, devices(1))
        except RuntimeError as error:
            found.append("tf.Graph()" in str(error))

    with session(1) as sess:
        thread = threading.Thread(target=outside_any_graph)
        thread.start()
        thread.join(60)
    assert found == [[2], True]


@both_feeds
def test_the_timeline_shows_every_tower_and_changes_no_result(feed, tmp_path):
    data, names = table(50), ["/cpu:0", "/cpu:1", "/cpu:2"]
    expected = train_plainly(mlp, sgd(0.1), batches(data, 9))
    trainer = mg.Trainer(mlp, sgd(0.1), data, 9, names, feed=feed)
    with v1.Session(config=mg.session_config(names)) as sess:
        sess.run(v1.global_variables_initializer())
        trainer.fit(sess, data, shuffle=False, timeline=tmp_path / "new" / "trace.json")
        assert_same_weights(mg.get_weights(sess), expected)
    trace = json.loads((tmp_path / "new" / "trace.json").read_text())
    owners = {e["pid"]: e["args"]["name"] for e in trace["traceEvents"] if e["ph"] == "M"}
    busy = " ".join({owners[event["pid"]] for event in trace["traceEvents"] if event["ph"] == "X"})
    assert all(f"CPU:{index}" in busy for index in range(3))
    details = trace["multigpu_tf"]
    assert {op["phase"] for op in details["ops"]} == {"input", "towers", "reduction", "update"}
    back = sum(t["bytes"] for t in details["transfers"] if t["source"].endswith("CPU:2"))
    assert 20 * 8 <= back <= 24 * 8  # 20 gradients, and a few scalars


def test_the_progress_bar_shows_the_batchs_own_loss(capsys):
    data = column(np.full(8, 10))
    trainer = mg.Trainer(linear, sgd(0.0), data, 2, devices(1), accumulate=4)
    with session(1) as sess:
        trainer.fit(sess, data, progress=True)
    assert "loss=10]" in capsys.readouterr().err


def test_the_progress_bar(capsys):
    data = column(range(6))
    trainer = mg.Trainer(linear, sgd(), data, 2, devices(1))
    with session(1) as sess:
        trainer.fit(sess, data, 2)
        assert "6/6" not in capsys.readouterr().err
        trainer.fit(sess, data, 2, progress=True)
        assert "6/6" in capsys.readouterr().err


def test_tensorboard_reads_the_scalars(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    data = column([1, 1, 1, 1])
    trainer = mg.Trainer(linear, sgd(), data, 2, devices(2))
    with session(2) as sess:
        trainer.fit(sess, data, 2, validation=data, log_dir=tmp_path)
        trainer.fit(sess, data, log_dir=tmp_path)
    reader = events.EventAccumulator(str(tmp_path)).Reload()
    assert [(e.step, e.value) for e in reader.Scalars("loss")] == [(2, 0.5), (4, -1.5), (6, -3.5)]
    assert [e.value for e in reader.Scalars("val_loss")] == [-1, -3]


@pytest.mark.parametrize("way", ["fit", "steps"])
@both_feeds
def test_hooks_consume_no_batch(feed, way, tmp_path):
    def tower(shard):
        v1.summary.scalar("mean", v1.reduce_mean(shard["x"]))
        return v1.reduce_sum(v1.gather(weight("seen", [9]), shard["x"])) / v1.cast(
            v1.size(shard["x"]), v1.float64
        )

    step, data = v1.train.get_or_create_global_step(), {"x": np.arange(9)}
    if way == "fit":
        trainer = mg.Trainer(tower, sgd(3.0), data, 3, devices(2), feed=feed, global_step=step)
    else:
        source = (mg.StagedFeed if feed == "staged" else mg.ResidentFeed)(data, 3, devices(2))
        update = sgd(3.0).apply_gradients(mg.Towers(tower, source).gradients(), step)
    with v1.train.MonitoredTrainingSession(
        checkpoint_dir=str(tmp_path),
        save_summaries_steps=1,
        save_checkpoint_steps=2,
        hooks=[v1.train.StopAtStepHook(last_step=6)],
        config=mg.session_config(devices(2)),
    ) as sess:
        before = mg.get_weights(sess)["seen"]
        if way == "fit":
            assert trainer.fit(sess, data, 5, validation=data).steps == 6
        else:
            assert len(list(source.steps(sess, update, data, epochs=5))) == 6
        np.testing.assert_allclose(mg.get_weights(sess)["seen"], before - 2)
    assert v1.train.latest_checkpoint(str(tmp_path)).endswith("-6")


@both_feeds
def test_bad_input_to_fit_changes_nothing(feed):
    data = column([1, 1])
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(2), feed=feed)
    with session(2) as sess:
        for options, message in [
            ({"data": {"y": [1]}}, "'x' is missing"),
            ({"data": column([])}, "no rows"),
            ({"validation": column([[1, 2]])}, "'x' has rows of shape"),
            ({"validation": (data["x"], data["x"])}, "tuple of ndarray"),
            ({"checkpoint_dir": "run[1]"}, "pattern"),
            ({"epochs": -1}, "epochs"),
            ({"seed": 0.5}, "seed"),
            ({"max_steps": "3"}, "max_steps"),
            ({"resume": True}, "checkpoint_dir"),
        ]:
            with pytest.raises(ValueError, match=message):
                trainer.fit(sess, **{"data": data, **options})
        trainer.fit(sess, data)
        assert mg.get_weights(sess)["w"] == -1
    with pytest.raises(RuntimeError, match="closed"):
        trainer.fit(sess, data)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"batch_size": 0}, "batch_size"),
        ({"feed": "disk"}, "'disk'"),
        ({"method": "ring"}, "'ring'"),
        ({"clip_norm": -1}, "clip_norm"),
        ({"accumulate": 0}, "accumulate"),
        ({"loss_scale": "big"}, "loss_scale"),
        ({"optimizer": "adam"}, "AdamOptimizer"),
        ({"optimizer": [("cost", sgd(), None)]}, "'cost'"),
        ({"example": [column([1])]}, "example"),
        ({"tower_fn": lambda s: v1.stop_gradient(linear(s))}, "no gradient"),
        ({"tower_fn": lambda s: mg.Max(scalar() * s["x"]), "accumulate": 2}, "accumulate needs"),
        ({"tower_fn": lambda s: v1.Variable(1.0, name="own") * 1, "whole_batch": False}, "own"),
    ],
)
def test_bad_arguments_are_named(options, message):
    usual = dict(
        tower_fn=linear, optimizer=sgd(), example=column([1]), batch_size=2, devices=devices(2)
    )
    with pytest.raises((ValueError, TypeError), match=message):
        mg.Trainer(**{**usual, **options})


def test_after_update_must_build_its_op():
    earlier = scalar("total").assign_add(1.0)
    with pytest.raises(ValueError, match="anew"):
        mg.Trainer(linear, sgd(), column([1]), 1, devices(1), after_update=lambda: earlier)


def test_fit_is_not_reentrant():
    data = column([1])
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(1))
    with session(1) as sess, pytest.raises(RuntimeError, match="already"):
        trainer.fit(sess, data, on_epoch=lambda _: trainer.fit(sess, data))


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_jit_respects_outside_constants_and_what_is_fed_for_them(feed):
    gain, order = v1.constant(1.0, v1.float64), v1.constant([1, 0])

    def tower(shard, gain=gain, order=order):
        return mlp({**shard, "x": v1.transpose(v1.transpose(shard["x"], order) * gain)})

    data = table(12)
    expected = train_plainly(lambda s: tower(s, 0.3, [1, 0]), sgd(0.1), batches(data, 4))
    trainer = mg.Trainer(tower, sgd(0.1), data, 4, devices(1), feed=feed, jit=True)
    with session(1) as sess:
        trainer.fit(sess, data, shuffle=False, feed_dict={gain: 0.3})
        assert_same_weights(mg.get_weights(sess), expected)


def test_two_trainers_share_a_graph_and_its_variables():
    data = column(np.ones(5))
    first = mg.Trainer(linear, sgd(), data, 2, devices(2))
    with v1.variable_scope(v1.get_variable_scope(), reuse=True):
        second = mg.Trainer(linear, sgd(10.0), data, 2, devices(3))
    with session(3) as sess:
        first.fit(sess, data, 2, on_epoch=lambda _: second.fit(sess, column([2, 2])))
        assert mg.get_weights(sess) == pytest.approx({"w": 1 - 6 - 40})
