"""What ``checkpoint_dir`` holds when runs meet in it, and what a resume says."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core import stoppable
from tests.core.ways import logged, no_warning
from tests.support import (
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
)

DATA = table(31)

# Written on TensorFlow 1.15 in format version 1, by `run(directory, max_steps=11)`. It stands for
# the folders that users already have, so it is never regenerated.
VERSION_1 = Path(__file__).parent / "stored" / "version_1"


def adam():
    return v1.train.AdamOptimizer(0.05)


def run(directory, data=DATA, **options):
    """A whole program: a new graph and session, and two epochs of eight steps."""
    with v1.Graph().as_default():
        trainer = mg.Trainer(mlp, adam(), DATA, 4, devices(2))
        with session(2) as sess:
            options = {"seed": 3, "resume": True, **options}
            history = trainer.fit(sess, data, 2, checkpoint_dir=directory, **options)
            return mg.get_weights(sess), history


def unbroken():
    return train_plainly(mlp, adam(), batches(DATA, 4, 2, 3))


def checkpoint_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("model.ckpt-*")}


def checkpoint_count(directory):
    return len(list(directory.glob("*.index")))


def test_a_folder_in_format_version_1_resumes_in_mid_epoch(tmp_path):
    folder = shutil.copytree(VERSION_1, tmp_path / "run")
    with no_warning():
        weights, history = run(folder)
    assert_same_weights(weights, unbroken())
    assert history.steps == 5
    whole = run(tmp_path / "whole")[1]
    assert history == {name: pytest.approx(values) for name, values in whole.items()}


@pytest.mark.parametrize("own_saver", [False, True])
def test_fit_saves_and_resumes_outside_its_graphs_context(tmp_path, own_saver):
    def program(**options):
        with v1.Graph().as_default():
            trainer = mg.Trainer(mlp, adam(), DATA, 4, devices(2))
            saver = v1.train.Saver() if own_saver else None
            sess = session(2)
        try:
            options.update(seed=3, checkpoint_dir=tmp_path, resume=True, saver=saver)
            return trainer.fit(sess, DATA, 2, **options).steps, mg.get_weights(sess)
        finally:
            sess.close()

    program(max_steps=5)
    steps, weights = program()
    assert steps == 11
    assert_same_weights(weights, unbroken())


@pytest.mark.parametrize("old", ["present format", "version 1"])
def test_a_new_run_warns_and_leaves_the_old_runs_files(tmp_path, old):
    folder = tmp_path / "run"
    if old == "version 1":
        shutil.copytree(VERSION_1, folder)
    else:
        run(folder, seed=9, checkpoint_every=3)
    before, count = checkpoint_files(folder), checkpoint_count(folder)

    with pytest.warns(UserWarning, match="resume"):
        run(folder, resume=False, checkpoint_every=1, max_steps=7)
    # The new run is the one that goes on, and it prunes only its own checkpoints.
    weights, history = run(folder, checkpoint_every=1)
    assert_same_weights(weights, unbroken())
    assert (history.steps, checkpoint_count(folder)) == (9, count + 5)
    assert before.items() <= checkpoint_files(folder).items()


def test_repeated_calls_in_one_session_are_one_run(tmp_path, graph):
    trainer = mg.Trainer(linear, sgd(), column([1]), 1, devices(2))
    with session(2) as sess, no_warning():
        for value in range(7):
            trainer.fit(sess, column([value]), checkpoint_dir=tmp_path)
    assert checkpoint_count(tmp_path) == 5
    assert v1.train.load_variable(str(tmp_path), "w") == 1 - 21


def test_the_same_trainer_in_a_new_session_is_a_new_run(tmp_path, graph):
    data = column(np.ones(5))
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(2))
    with session(2) as sess:
        trainer.fit(sess, data, checkpoint_dir=tmp_path, checkpoint_every=1)
    before = checkpoint_files(tmp_path)
    with session(2) as sess, pytest.warns(UserWarning, match="resume"):
        trainer.fit(sess, data, checkpoint_dir=tmp_path, checkpoint_every=1)
    assert before.items() <= checkpoint_files(tmp_path).items()


def test_a_folder_in_use_is_refused_to_another_process(tmp_path):
    def start_another(_):
        attempts.append(in_process(tmp_path))
        return True

    attempts = []
    with stoppable.processes() as in_process:
        stoppable.train(tmp_path, on_epoch=start_another)
        (refused,) = attempts
        assert refused["started"] == 0
        assert refused["is_os_error"] and "in use" in refused["message"]
        assert in_process(tmp_path)["end"] == "finished"
    assert stoppable.saved_step(tmp_path) == stoppable.STEPS


@pytest.mark.parametrize("name", ["run", "link"])
def test_a_folder_in_use_is_refused_to_another_thread(tmp_path, name):
    def start_another(_):
        with ThreadPoolExecutor(1) as pool, pytest.raises(OSError, match="in use"):
            pool.submit(stoppable.train, tmp_path / name, on_step=lambda: steps.append(1)).result()

    steps = []
    (tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "run")
    # The second epoch's attempt shows that the first refusal did not free the folder.
    weights, _ = run(tmp_path / "run", on_epoch=start_another)
    assert_same_weights(weights, unbroken())
    assert steps == []


def test_a_run_that_failed_frees_its_folder(tmp_path):
    with pytest.raises(ZeroDivisionError) as kept_alive:
        run(tmp_path, checkpoint_every=3, on_epoch=lambda _: 1 / 0)
    assert_same_weights(run(tmp_path)[0], unbroken())
    del kept_alive


@pytest.mark.parametrize(
    "other",
    [
        pytest.param(table(31, seed=1), id="other rows"),
        pytest.param({name: values[::-1] for name, values in DATA.items()}, id="reordered"),
        pytest.param({**DATA, "y": -DATA["y"]}, id="one column"),
    ],
)
def test_a_resume_on_other_data_is_refused(tmp_path, other):
    run(tmp_path, max_steps=5)
    with pytest.raises(ValueError, match="other rows"):
        run(tmp_path, other)


def test_a_resume_on_the_same_rows_in_another_form_goes_on(tmp_path):
    run(tmp_path, max_steps=5)
    same = {name: DATA[name].tolist() for name in reversed(list(DATA))}
    same.update(x=np.asfortranarray(DATA["x"]), unused=np.arange(31))
    with no_warning():
        assert_same_weights(run(tmp_path, same)[0], unbroken())


def test_a_resume_compares_text_by_its_value(tmp_path, graph):
    def words(prefix):
        return {**column(np.ones(4)), "word": np.array([f"{prefix}{i}" for i in range(4)], object)}

    first = words("a")
    trainer = mg.Trainer(linear, sgd(), first, 1, devices(2))
    options = dict(checkpoint_dir=tmp_path, resume=True)
    with session(2) as sess:
        trainer.fit(sess, first, max_steps=1, **options)
    with session(2) as sess, no_warning():
        trainer.fit(sess, words("a"), max_steps=2, **options)
    with session(2) as sess, pytest.raises(ValueError, match="other rows"):
        trainer.fit(sess, words("b"), **options)


@pytest.mark.parametrize(
    "end", [{}, {"max_steps": 5}, {"on_epoch": lambda _: True}], ids=["epochs", "steps", "on_epoch"]
)
def test_a_resume_with_nothing_left_to_do_says_so(tmp_path, caplog, end):
    run(tmp_path, max_steps=2)
    run(tmp_path, **end)
    assert "nothing" not in logged(caplog).lower()
    assert run(tmp_path, **end)[1].steps == 0
    assert "nothing" in logged(caplog).lower()


@pytest.mark.parametrize("resume", [False, True])
def test_a_variable_created_between_two_calls_is_saved(tmp_path, graph, resume):
    data = column(np.ones(5))
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(2))
    with session(2) as sess:
        trainer.fit(sess, data, max_steps=2, checkpoint_dir=tmp_path)
        sess.run(scalar("late", 7.0).initializer)
        trainer.fit(sess, data, checkpoint_dir=tmp_path, resume=resume)
    reader = v1.train.load_checkpoint(str(tmp_path))
    saved = {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}
    assert saved == {"w": 1 - (5 if resume else 7), "late": 7}


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs a folder that root cannot write")
@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_that_cannot_be_written_is_refused_before_the_first_step(graph, resume):
    data = column([1, 1])
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(2))
    with session(2) as sess:
        with pytest.raises(OSError, match="/proc/"):
            trainer.fit(sess, data, checkpoint_dir="/proc/self", resume=resume)
        assert mg.get_weights(sess)["w"] == 1


@pytest.mark.parametrize("name", ["back\\slash", "back\\slash/run", 'sp ace, "quoted", é'])
def test_a_folder_with_an_unusual_name(tmp_path, caplog, name):
    run(tmp_path / name, max_steps=5, checkpoint_every=2)
    weights, history = run(tmp_path / name, checkpoint_every=2)
    assert_same_weights(weights, unbroken())
    assert (history.steps, checkpoint_count(tmp_path / name)) == (11, 5)
    assert "damaged" not in logged(caplog)


def test_a_save_takes_no_more_python_calls_as_the_history_grows(tmp_path, graph):
    def count(*_):
        calls[-1] += 1

    def on_epoch(history):
        for index in range(200):
            history.setdefault(f"metric_{index}", []).append(index / 7)
        calls.append(0)

    calls, data, profiler = [0], column([1]), sys.getprofile()
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(1))
    with session(1) as sess:
        sys.setprofile(count)
        try:
            trainer.fit(
                sess, data, 40, on_epoch=on_epoch, checkpoint_dir=tmp_path, checkpoint_every=1
            )
        finally:
            sys.setprofile(profiler)
    # From the sixth epoch on, each save also prunes one checkpoint.
    assert np.median(calls[35:40]) < 1.25 * np.median(calls[7:12])


@pytest.mark.parametrize(
    "value", [np.float32(0.5), np.int64(3), np.bool_(True), np.array(0.5), np.arange(2.0)], ids=repr
)
def test_numpy_values_in_the_history_are_saved(tmp_path, value):
    def on_epoch(history):
        history.setdefault("extra", []).append(value)

    run(tmp_path, max_steps=11, on_epoch=on_epoch)
    history = run(tmp_path, on_epoch=on_epoch)[1]
    np.testing.assert_array_equal(history["extra"], [value, value])


def test_a_change_to_an_earlier_epochs_value_is_saved(tmp_path):
    def on_epoch(history):
        history["best"] = [len(history["loss"])]
        history["grad_norm"][0] = -len(history["loss"])

    run(tmp_path, checkpoint_every=1, on_epoch=on_epoch)
    history = run(tmp_path)[1]
    assert (history["best"], history["grad_norm"][0]) == ([2], -2)
