"""With ``checkpoint_dir`` alone, a run that fails keeps its whole updates, and only those."""

import errno
import os
import signal
import time

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._train.run import saving
from multigpu_tf._train.saving import folder
from tests.core.ways import JIT, RESIDENT
from tests.safety.runs import from_zero, program, saved, weight_of
from tests.support import IS_V1, column, devices, scalar, session, sgd, v1

X = column([1, 2, 4, 8, 16, 32])


def test_a_stream_that_raises_leaves_its_last_update(tmp_path):
    def stream():
        epochs.append(None)
        yield column([1])
        if len(epochs) == 50:
            raise KeyError("the stream")
        yield column([1])

    epochs = []
    with program() as (trainer, sess), pytest.raises(KeyError, match="the stream"):
        trainer.fit(sess, stream, 60, checkpoint_dir=tmp_path)
    assert saved(tmp_path) == -99
    with program() as (trainer, sess):
        trainer.fit(sess, stream, 60, checkpoint_dir=tmp_path, resume=True)
        assert weight_of(sess) == -120


def test_a_long_run_saves_as_time_passes(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_MOST_SECONDS", 0)
    monkeypatch.setattr(saving, "_LEAST_SECONDS", 0)
    seen = []
    with program() as (trainer, sess):
        trainer.fit(
            sess, X, 2, checkpoint_dir=tmp_path, on_epoch=lambda _: seen.append(saved(tmp_path))
        )
    assert seen == [-63, -126]


@pytest.mark.parametrize("seconds, pause", [(0.01, 20), (2, 200), (30, 540)])
def test_saves_take_a_hundredth_of_the_time_and_come_within_ten_minutes(
    monkeypatch, seconds, pause
):
    now = [1000.0]
    monkeypatch.setattr(saving.time, "monotonic", lambda: now[0])
    timer = saving.SaveTimer(is_frequent=True)
    timer.note_save(now[0] - seconds)
    now[0] += pause - 1
    assert not timer.is_due()
    now[0] += 2
    assert timer.is_due()


def stateful(fails_at):
    """Carried rows, a metric, and assignments before and after the loss."""

    def tower(batch):
        def check(x):
            if x[0] in fails_at:
                raise ArithmeticError("a bad row")
            return x

        calls, total = (scalar(name, 0.0, trainable=False) for name in ("calls", "total"))
        with v1.control_dependencies([calls.assign_add(1)]):
            x = v1.reshape(v1.py_func(check, [batch["x"]], v1.float64), [-1])
        v1.add_to_collection(v1.GraphKeys.UPDATE_OPS, total.assign_add(v1.reduce_sum(x)))
        state, mean = batch["state"] + batch["x"], mg.Metric(v1.metrics.mean, batch["x"])
        return {"loss": from_zero({"x": batch["state"] + x}), "state": state, "mean": mean}

    return tower


def run_stateful(directory, accumulate, fails_at=(), data=X, **options):
    carry = {"state": np.float64(0)}
    with program(stateful(fails_at), accumulate=accumulate, carry=carry) as (trainer, sess):
        history = trainer.fit(
            sess, data, shuffle=False, checkpoint_dir=directory, resume=True, **options
        )
        return mg.get_weights(sess), history["mean"]


def unbroken(accumulate):
    return {"w": -np.cumsum(X["x"]).sum() / accumulate, "calls": 6, "total": 63}, [10.5]


@pytest.mark.parametrize("feed_dict", [None, lambda _: {}], ids=["loop", "single steps"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_error_in_a_step_saves_the_updates_before_it(tmp_path, accumulate, feed_dict):
    with pytest.raises(v1.errors.OpError, match="a bad row"):
        run_stateful(tmp_path, accumulate, [8], feed_dict=feed_dict)
    assert saved(tmp_path, "calls") == 4 - accumulate
    assert run_stateful(tmp_path, accumulate) == unbroken(accumulate)


@pytest.mark.parametrize("failure", ["Ctrl-C", "an exception"])
def test_an_update_is_never_saved_between_its_batches(tmp_path, failure):
    def feed_dict(_):
        calls.append(None)
        if len(calls) == 4 and failure == "Ctrl-C":
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
        elif len(calls) == 4:
            raise KeyboardInterrupt

    calls = []
    with pytest.raises(KeyboardInterrupt):
        run_stateful(tmp_path, 2, feed_dict=feed_dict)
    assert saved(tmp_path, "calls") in (2, 4)
    assert run_stateful(tmp_path, 2) == unbroken(2)


def test_a_bad_step_is_saved_as_not_yet_taken(tmp_path):
    stream = [column([x]) for x in X["x"]]
    with pytest.raises(FloatingPointError, match="step 3"):
        run_stateful(tmp_path, 1, data=[*stream[:2], column([np.nan]), *stream[3:]])
    assert run_stateful(tmp_path, 1, data=stream) == unbroken(1)


@pytest.mark.parametrize("way", [RESIDENT, JIT])
def test_a_bad_step_in_the_loop_is_met_again_by_a_resume(tmp_path, way):
    for _ in range(2):
        with program(towers=1, **way) as (trainer, sess), pytest.raises(FloatingPointError):
            trainer.fit(
                sess, column([1, 2, np.inf]), shuffle=False, checkpoint_dir=tmp_path, resume=True
            )
        assert saved(tmp_path) == -3


def test_an_update_that_fails_halfway_is_not_saved(tmp_path):
    def check():
        (w,) = v1.trainable_variables()
        return v1.Assert(w.read_value() > -5, ["too far"])

    with program(after_update=check) as (trainer, sess), pytest.raises(v1.errors.OpError):
        trainer.fit(sess, X, shuffle=False, checkpoint_dir=tmp_path, checkpoint_every=2)
    assert saved(tmp_path) == -3


def test_a_resume_calls_an_on_epoch_that_did_not_finish(tmp_path):
    with program() as (trainer, sess), pytest.raises(ZeroDivisionError):
        trainer.fit(sess, X, 2, checkpoint_dir=tmp_path, on_epoch=lambda _: 1 / 0)
    with program() as (trainer, sess):
        halve = lambda _: mg.set_weights(sess, {"w": weight_of(sess) / 2})  # noqa: E731
        trainer.fit(sess, X, 2, checkpoint_dir=tmp_path, on_epoch=halve, resume=True)
        assert weight_of(sess) == (-63 / 2 - 63) / 2


def test_an_object_in_the_history_does_not_cost_the_save(tmp_path):
    with program() as (trainer, sess):
        trainer.fit(
            sess, X, checkpoint_dir=tmp_path, on_epoch=lambda history: history.update(a=[sess])
        )
    assert saved(tmp_path) == -63


def test_a_run_after_new_initial_values_deletes_nothing(tmp_path):
    data = column(np.ones(50))
    with program() as (trainer, sess):
        trainer.fit(sess, data, checkpoint_dir=tmp_path)
        sess.run(v1.global_variables_initializer())
        with pytest.warns(UserWarning, match="another run"):
            trainer.fit(sess, data, max_steps=9, checkpoint_dir=tmp_path, checkpoint_every=1)
    assert saved(tmp_path / "model.ckpt-50") == -50 and saved(tmp_path) == -9


@pytest.mark.parametrize(
    "first, second", [("file://", ""), ("", "file://"), ("file://", "file://")]
)
def test_a_url_and_a_path_are_one_folder(tmp_path, first, second):
    def start_another(_):
        with program() as (other, own), pytest.raises(OSError, match="in use"):
            other.fit(own, X, checkpoint_dir=f"{second}{tmp_path}")

    with program() as (trainer, sess):
        trainer.fit(sess, X, checkpoint_dir=f"{first}{tmp_path}/", on_epoch=start_another)
    assert saved(tmp_path) == -63


@pytest.fixture
def quick_leases(monkeypatch):
    for name, seconds in [("_RENEW", 0.05), ("_LEASE", 2), ("_SETTLE", 0)]:
        monkeypatch.setattr(folder, f"{name}_SECONDS", seconds)


@pytest.fixture(params=["remote", "no locks"])
def lockless(request, tmp_path, monkeypatch, quick_leases):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "no locks")

    if request.param == "no locks":
        monkeypatch.setattr("fcntl.lockf", refuse)
        return str(tmp_path)
    if IS_V1:
        pytest.skip("it has no ram:// file system")
    return f"ram://{tmp_path.name}"


def test_a_folder_without_locks_is_held_by_a_lease(lockless):
    v1.io.gfile.makedirs(lockless)
    path = os.path.join(lockless, "fit.lease")
    other = folder.Lease(path)
    with program() as (trainer, sess):
        with pytest.raises(OSError, match="in use by another process"):
            trainer.fit(sess, X, checkpoint_dir=lockless)
        other.close()
        with v1.io.gfile.GFile(path, "w") as file:
            file.write("a run that was killed")
        trainer.fit(sess, X, checkpoint_dir=lockless)
    assert saved(lockless) == -63 and not v1.io.gfile.exists(path)


def test_a_run_that_has_lost_its_lease_writes_nothing(lockless):
    def take_over(_):
        for _ in range(3):  # in case the owner was just renewing it
            with v1.io.gfile.GFile(os.path.join(lockless, "fit.lease"), "w") as file:
                file.write("another run")
            time.sleep(0.06)

    with program() as (trainer, sess), pytest.raises(OSError, match="in use"):
        trainer.fit(sess, X, checkpoint_dir=lockless, on_epoch=take_over)
    assert v1.train.latest_checkpoint(lockless) is None


def test_mistakes_are_named_before_the_first_step(tmp_path, graph):
    with v1.Graph().as_default():
        foreign = v1.train.Saver([scalar()])
    trainer = mg.Trainer(from_zero, sgd(), X, 1, devices(2))
    with v1.Session(config=mg.session_config(devices(2))) as sess:
        with pytest.raises(ValueError, match=r"\['w'\] are not initialized"):
            trainer.fit(sess, X)
    with session(2) as sess:
        scalar("late")
        for options, message in [
            ({"resume": "some/path"}, "resume must be True or False"),
            ({"shuffle": "no"}, "shuffle must be"),
            ({"saver": "model"}, "saver must be a"),
            ({"saver": foreign}, "the trainer's graph"),
            ({"feed_dict": [1]}, "feed_dict must be"),
            ({}, r"\['late'\] are not initialized"),
        ]:
            with pytest.raises((ValueError, TypeError), match=message):
                trainer.fit(sess, X, checkpoint_dir=tmp_path, **options)
        assert sess.run(v1.global_variables()[0]) == 0 and not os.listdir(tmp_path)
