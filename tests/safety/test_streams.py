"""Streams and data sets give what they would give a plain loop."""

import concurrent.futures
import itertools

import numpy as np
import pytest

import multigpu_tf as mg
from tests.safety.runs import from_zero, noting, numbers, program, weight_of
from tests.support import IS_V1, column, devices, session, sgd, v1

pytestmark = pytest.mark.timeout(120)


def readers(sess):
    (w,) = v1.trainable_variables()
    pool = concurrent.futures.ThreadPoolExecutor(1)
    return {
        "run": lambda: sess.run(w),
        "eval": v1.identity(w).eval,
        "callable": sess.make_callable(v1.identity(w)),
        "thread": lambda: pool.submit(sess.run, w).result(),
    }


@pytest.mark.parametrize(
    "how, first, options, fit",
    [
        ("run", 0, {}, {}),
        ("eval", 0, {}, {}),
        ("thread", 0, {}, {}),
        ("callable", 40, {}, {}),
        ("run", 40, {"accumulate": 2}, {}),
        ("run", 40, {}, {"feed_dict": lambda _: {}}),
        ("run", 0, {"accumulate": 2}, {"feed_dict": lambda _: {}}),
        ("run", 40, {"example": {"x": v1.TensorSpec([None, None], v1.float64)}}, {}),
    ],
)
def test_a_stream_that_uses_the_session_sees_every_update(how, first, options, fit):
    def stream():
        for index in range(60):
            seen.extend([-read()] if index >= first else [])
            yield column([[1]] if "example" in options else [1])

    seen = []
    with program(**options) as (trainer, sess):
        read, kind = readers(sess)[how], type(sess)
        trainer.fit(sess, stream, **fit)
        assert type(sess) is kind
    assert seen == [index // options.get("accumulate", 1) for index in range(first, 60)]


def test_under_a_feed_it_sees_what_the_loops_body_did(graph):
    def stream():
        for _ in range(9):
            seen.append(weight_of(sess))
            yield column([1])

    feed, seen = mg.StagedFeed(column([1]), 1, devices(2)), []
    step = sgd().apply_gradients(mg.Towers(from_zero, feed).gradients())
    with session(2) as sess:
        for _ in feed.steps(sess, step, stream):
            mg.set_weights(sess, {"w": weight_of(sess) - 1})
    assert seen == [-2 * index for index in range(9)]


@pytest.mark.parametrize("how", ["generator", "map"])
def test_a_data_set_that_reads_the_weights_sees_every_update(how):
    seen = []
    with program(noting(seen, lambda batch: from_zero({"x": batch["x"] * 0 + 1}))) as (
        trainer,
        sess,
    ):
        (w,) = v1.trainable_variables()
        if how == "map":
            data = numbers(30).batch(1).map(lambda batch: {"x": batch["x"] * 0 - w})
        else:
            rows = lambda: ({"x": [-sess.run(w)]} for _ in range(30))  # noqa: E731
            data = v1.data.Dataset.from_generator(rows, {"x": v1.float64}, {"x": [None]})
        options = v1.data.Options()
        if not IS_V1:  # TensorFlow's own reading ahead, which a plain loop has too
            options.experimental_optimization.inject_prefetch = False
        trainer.fit(sess, data.with_options(options))
    assert seen == list(range(30))


def test_other_streams_are_still_read_ahead():
    def stream():
        for index in range(300):
            leads.append(index - len(seen))
            yield column([1])

    seen, leads = [], []
    with program(noting(seen)) as (trainer, sess):
        trainer.fit(sess, stream)
    assert max(leads) > 10


@pytest.mark.parametrize("kind", ["generator", "map"])
def test_batches_that_were_read_ahead_go_to_the_next_call(graph, kind):
    feed = mg.StagedFeed(column([1]), 1, devices(2))
    x = mg.Towers(lambda batch: {"x": batch["x"]}, feed).outputs["x"]
    stream = map(column, zip(itertools.count()))
    stream = (batch for batch in stream) if kind == "generator" else stream
    with session(2) as sess:
        assert [next(feed.steps(sess, x, stream))[0] for _ in range(3)] == [0, 1, 2]


def test_after_an_error_the_next_fit_goes_on_where_a_loop_would():
    seen, stream = [], iter([column([1]), column([np.nan]), column([2]), {"y": [0]}, column([4])])
    with program(noting(seen)) as (trainer, sess):
        for error in (FloatingPointError, ValueError):
            with pytest.raises(error):
                trainer.fit(sess, stream)
        trainer.fit(sess, stream)
        assert weight_of(sess) == -7 and len(seen) == 4


def test_a_seeded_shuffle_has_a_new_order_in_each_epoch():
    def orders(pipeline):
        seen.clear()
        trainer.fit(sess, pipeline.batch(4), 3)
        return [tuple(each) for each in np.reshape(seen, [3, -1])]

    seen = []
    with program(noting(seen), batch_size=4) as (trainer, sess):
        first = orders(numbers(8).shuffle(8, seed=1))
        assert len(set(first)) == 3 and first == orders(numbers(8).shuffle(8, seed=1))
        assert first[1] != orders(numbers(8).shuffle(8, seed=2))[1]
        assert len(set(orders(numbers(8).shuffle(8, reshuffle_each_iteration=False)))) == 1
        split = numbers(12).shuffle(12, seed=1)
        split.skip(8)  # held out
        assert len(set(orders(split.take(8)))) == 1


def test_feed_dict_reaches_a_data_set():
    with program() as (trainer, sess):
        rows = v1.placeholder_with_default(np.float64([100]), [None])
        data, fed = v1.data.Dataset.from_tensor_slices({"x": rows}).batch(1), {rows: [1, 2]}
        trainer.fit(sess, data, feed_dict=fed)
        history = trainer.fit(
            sess, data, 2, feed_dict=lambda step: {rows: [step + 1]}, validation=data
        )
        assert weight_of(sess) == -6 and history["val_loss"] == [-4 * 2, -6 * 3]
        assert trainer.evaluate(sess, data, fed)["loss"] == -9


@pytest.mark.parametrize("feed", ["resident", "staged"])
def test_the_next_epoch_sees_data_that_on_epoch_changed(feed):
    def on_epoch(history):
        if len(history["loss"]) == 1:
            data["x"][:] = 10
        else:
            data["x"] = np.float64([100, 100, 100])

    data = column([1, 1])
    with program(feed=feed) as (trainer, sess):
        history = trainer.fit(sess, data, 3, on_epoch=on_epoch, validation=data)
        assert weight_of(sess) == -322 and history["val_loss"] == [-2, -220, -32200]


@pytest.mark.parametrize("kind", [mg.StagedFeed, mg.ResidentFeed])
def test_a_feed_reads_the_arrays_anew_in_each_epoch(graph, kind):
    data, seen = column([1]), []
    feed = kind(data, 1, devices(2))
    x = mg.Towers(lambda batch: {"x": batch["x"]}, feed).outputs["x"]
    with session(2) as sess:
        for rows in feed.steps(sess, x, data, epochs=3):
            seen += rows.tolist()
            data["x"] = data["x"] + 1
    assert seen == [1, 2, 3]


@pytest.mark.parametrize(
    "values, dtype", [([1e6], "float16"), ([70_000], "float16"), (np.int8([-1]), "uint8")]
)
def test_a_cast_that_loses_a_data_sets_value_is_refused(values, dtype):
    tower = lambda batch: from_zero({"x": v1.cast(batch["x"], v1.float64)})  # noqa: E731
    with program(tower, dtypes={"x": dtype}) as (trainer, sess):
        with pytest.raises(
            ValueError, match=f"column 'x' holds a value which does not fit {dtype}"
        ):
            trainer.fit(sess, v1.data.Dataset.from_tensors({"x": values}))


def test_a_new_data_set_adds_next_to_nothing_to_the_graph():
    with program() as (trainer, sess):
        trainer.fit(sess, numbers(2).batch(1))
        for _ in range(6):
            data = numbers(2).batch(1)
            count = len(sess.graph.get_operations())
            trainer.fit(sess, data)
            assert len(sess.graph.get_operations()) <= count + 4
        assert weight_of(sess) == -7
