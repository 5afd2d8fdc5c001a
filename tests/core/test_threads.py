"""Calls from several threads never get each other's rows."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import column, devices, linear, session, sgd, v1

pytestmark = [pytest.mark.usefixtures("graph"), pytest.mark.timeout(60)]

LOW, HIGH = column(np.arange(40)), column(np.arange(1000, 1040))


def in_thread(function, *args, **kwargs):
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **kwargs)
    pool.shutdown(wait=False)
    return future


def slow_trainer(evaluating):
    """Its evaluation sets the event, and is slow enough for another thread to get in between."""

    def pause(x):
        evaluating.set()
        time.sleep(0.003)
        return x

    def tower(shard):
        x = shard["x"]
        if not mg.is_training():
            x = v1.reshape(v1.py_func(pause, [x], v1.float64), [-1])
        return {"loss": linear(shard), "x": x, "mean": v1.reduce_mean(x)}

    return mg.Trainer(tower, sgd(), LOW, 4, devices(2))


def open_session():
    # A run that waits for a batch which another run has taken fails, and does not hang.
    return session(2, operation_timeout_in_ms=10_000)


@pytest.mark.parametrize("as_stream", [False, True], ids=["arrays", "streams"])
def test_two_threads_evaluate(as_stream):
    evaluating = threading.Event()
    trainer = slow_trainer(evaluating)
    low, high = [mg.split(data, 10) if as_stream else data for data in (LOW, HIGH)]
    with open_session() as sess:
        first = in_thread(trainer.evaluate, sess, low)
        assert evaluating.wait(30)
        second = in_thread(trainer.evaluate, sess, high)
        for call, data in [(first, LOW), (second, HIGH)]:
            assert call.result()["x"].tolist() == data["x"].tolist()
            assert call.result()["loss"] == pytest.approx(data["x"].mean())


def test_a_thread_evaluates_while_fit_validates():
    def evaluate():
        assert evaluating.wait(30)
        return trainer.evaluate(sess, HIGH)

    evaluating = threading.Event()
    trainer = slow_trainer(evaluating)
    with open_session() as sess:
        other = in_thread(evaluate)
        history = trainer.fit(sess, column(np.ones(8)), 2, validation=LOW)
        assert other.result()["x"].tolist() == HIGH["x"].tolist()
        assert history["val_mean"] == pytest.approx([LOW["x"].mean()] * 2)
        assert mg.get_weights(sess)["w"] == 1 - 4


def test_on_epoch_may_wait_for_a_thread_that_evaluates():
    def on_epoch(_):
        means.append(in_thread(trainer.evaluate, sess, HIGH).result(30)["mean"])

    means, trainer = [], slow_trainer(threading.Event())
    with open_session() as sess:
        trainer.fit(sess, LOW, validation=LOW, on_epoch=on_epoch)
    assert means == pytest.approx([HIGH["x"].mean()])


@pytest.mark.parametrize("kind", ["StagedFeed", "ResidentFeed"])
def test_two_threads_on_one_feed_get_their_own_rows_or_an_error(kind):
    feed = getattr(mg, kind)(LOW, 4, devices(2))
    x = mg.Towers(lambda shard: {"x": shard["x"]}, feed).outputs["x"]
    first_paused, second_paused, first_over = (threading.Event() for _ in range(3))

    def rows_of(data, paused, go_on):
        def fetches(index):
            # The batch is ready, and its step not yet run. The wait is bounded, as the other
            # thread may be kept out until this run is over.
            if index == 1:
                paused.set()
                go_on.wait(0.3)
            return x

        rows = []
        try:
            for batch in feed.steps(sess, fetches, data, shuffle=False):
                rows.extend(batch)
        except RuntimeError:
            return rows, False
        return rows, True

    with open_session() as sess:
        first = in_thread(rows_of, LOW, first_paused, second_paused)
        first.add_done_callback(lambda _: first_over.set())
        assert first_paused.wait(30)
        second = in_thread(rows_of, HIGH, second_paused, first_over)
        results = [first.result(), second.result()]
    for (rows, finished), data in zip(results, (LOW, HIGH)):
        assert rows == data["x"][: None if finished else len(rows)].tolist()
    assert any(finished for _, finished in results)
