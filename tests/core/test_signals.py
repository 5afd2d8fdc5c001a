"""A run that is told to stop saves its work, and then lets the signal take its course."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.core import stoppable
from tests.core.stoppable import BATCH, EPOCHS, ROWS, SEED, STEPS, STEPS_AN_EPOCH, saved_step
from tests.support import assert_same_weights, batches, mlp, table, train_plainly, v1

SIGNALS = [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
USUAL_END = {signal.SIGTERM: "SIGTERM", signal.SIGINT: "KeyboardInterrupt"}

both_signals = pytest.mark.parametrize("number", SIGNALS[:2], ids=["SIGTERM", "SIGINT"])


@pytest.fixture(scope="module")
def in_process():
    with stoppable.processes() as call:
        yield call


def after_steps(count, during):
    def minimize(loss):
        return v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_or_create_global_step())

    steps = list(batches(table(ROWS), BATCH, EPOCHS, None if during == "stream" else SEED))
    return train_plainly(mlp, None, steps[:count], minimize)


def stored_weights(directory):
    reader = v1.train.load_checkpoint(str(directory))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@both_signals
@pytest.mark.parametrize(
    "during, feed",
    [("step", "staged"), ("step", "resident"), ("stream", "auto"), ("on_epoch", "auto")],
)
def test_a_stopped_run_saves_its_last_step_and_resumes(in_process, tmp_path, during, feed, number):
    facts = in_process(tmp_path, feed=feed, number=number, during=during)
    assert facts["end"] == USUAL_END[number]
    saved = saved_step(tmp_path)
    assert saved == facts["started"] < STEPS
    assert_same_weights(stored_weights(tmp_path), after_steps(saved, during))

    stream = list(batches(table(ROWS), BATCH)) if during == "stream" else None
    weights, history = stoppable.train(tmp_path, feed, stream)
    assert_same_weights(weights, after_steps(STEPS, during))
    assert (history.steps, len(history["loss"])) == (STEPS - saved, EPOCHS)


@pytest.mark.parametrize(
    "during, number, least",
    [
        ("step", signal.SIGTERM, STEPS_AN_EPOCH + 3),
        ("step", signal.SIGINT, STEPS_AN_EPOCH + 3),
        ("stream", signal.SIGTERM, 4),
        ("on_epoch", signal.SIGTERM, STEPS_AN_EPOCH),
    ],
)
def test_the_users_handler_runs_after_the_save_and_training_goes_on(
    in_process, tmp_path, during, number, least
):
    facts = in_process(tmp_path, number=number, during=during, earlier="handler")
    assert (facts["end"], facts["started"]) == ("finished", STEPS)
    assert facts["saved_before_handler"] in range(least, STEPS)
    assert_same_weights(stored_weights(tmp_path), after_steps(STEPS, during))


def test_a_closed_terminal_saves_too(in_process, tmp_path):
    facts = in_process(tmp_path, number=signal.SIGHUP, during="step")
    assert facts["end"] == "SIGHUP" and saved_step(tmp_path) == facts["started"] < STEPS


def test_an_ignored_signal_stays_ignored(in_process, tmp_path):
    facts = in_process(tmp_path, number=signal.SIGTERM, during="step", earlier="ignored")
    assert (facts["end"], saved_step(tmp_path)) == ("finished", STEPS)
    assert_same_weights(stored_weights(tmp_path), after_steps(STEPS, "step"))


def handlers():
    return [signal.getsignal(number) for number in SIGNALS]


def test_handlers_are_restored_however_fit_ends(tmp_path):
    before = handlers()
    with pytest.raises(ZeroDivisionError):
        stoppable.train(tmp_path, on_epoch=lambda _: 1 / 0)
    assert handlers() == before
    stoppable.train(tmp_path)
    assert handlers() == before


def test_fit_saves_on_a_thread_that_cannot_have_handlers(tmp_path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(stoppable.train, tmp_path).result()
    assert saved_step(tmp_path) == STEPS
