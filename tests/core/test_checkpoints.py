import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest

import multigpu_tf as mg
from tests.doc_examples import ROOT
from tests.support import (
    assert_same_weights,
    batches,
    column,
    devices,
    linear,
    mlp,
    placeholders,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

DATA = table(31)


def adam():
    return v1.train.AdamOptimizer(0.05)


def run(directory, towers=2, data=DATA, batch_size=4, epochs=2, trainer=None, keep=None, **options):
    """A whole program: a new graph and session, and one fit."""
    with v1.Graph().as_default():
        built = mg.Trainer(mlp, adam(), DATA, batch_size, devices(towers), **(trainer or {}))
        saver = v1.train.Saver(max_to_keep=keep) if keep else None
        with session(towers) as sess:
            options = {"seed": 3, "resume": True, "saver": saver, **options}
            history = built.fit(sess, data, epochs, checkpoint_dir=directory, **options)
            return mg.get_weights(sess), history


def unbroken(batch_size=4, seed=3):
    return train_plainly(mlp, adam(), batches(DATA, batch_size, 2, seed))


def numbers(directory):
    return sorted(int(path.stem.split("-")[1]) for path in directory.glob("*.index"))


def contents(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("feed", ["staged", "resident"])
def test_resumes_in_mid_epoch_with_other_towers(tmp_path, feed):
    _, whole = run(tmp_path / "whole", validation=DATA)
    _, first = run(tmp_path, 4, max_steps=5, trainer={"feed": feed}, validation=DATA)
    weights, rest = run(tmp_path, 2, seed=None, trainer={"feed": feed}, validation=DATA)
    assert_same_weights(weights, unbroken())
    assert (first.steps, rest.steps, rest.examples) == (5, 11, 62 - 20)
    assert rest == {name: pytest.approx(values) for name, values in whole.items()}
    assert run(tmp_path)[1].steps == 0


def test_resumes_a_stream_with_accumulation_and_a_dynamic_scale(tmp_path):
    options = dict(data=list(batches(DATA, 4)), trainer=dict(accumulate=3, loss_scale="dynamic"))
    run(tmp_path, max_steps=2, **options)
    weights, _ = run(tmp_path, **options)
    assert_same_weights(weights, unbroken(12, None))
    state = json.loads((tmp_path / "model.ckpt-6.resume.json").read_text())
    assert state["loss_scale"] == [2**15, 6]


def test_a_run_that_on_epoch_ended_stays_ended(tmp_path):
    assert run(tmp_path, on_epoch=lambda _: True)[1].steps == 8
    assert run(tmp_path, on_epoch=lambda _: True)[1].steps == 0
    assert_same_weights(run(tmp_path)[0], unbroken())


def test_plain_code_restores_the_checkpoint(tmp_path, graph):
    run(tmp_path, 4)
    adam().minimize(mlp(placeholders(DATA))["loss"])
    latest = v1.train.latest_checkpoint(str(tmp_path))
    names = {variable.op.name: variable for variable in v1.global_variables()}
    assert sorted(name for name, _ in v1.train.list_variables(latest)) == sorted(names)
    with v1.Session() as sess:
        v1.train.Saver().restore(sess, latest)
        assert_same_weights(sess.run(names), unbroken())


def test_resident_data_is_in_neither_graph_nor_checkpoint(tmp_path, graph):
    data = column(np.ones((12_500, 1000)))  # 100 MB
    trainer = mg.Trainer(linear, sgd(), data, 5000, devices(2), feed="resident")
    with session(2) as sess:
        trainer.fit(sess, data, checkpoint_dir=tmp_path)
    assert graph.as_graph_def().ByteSize() < 1e6
    assert sum(map(len, contents(tmp_path).values())) < 1e4


def test_old_checkpoints_are_pruned_across_restarts(tmp_path):
    (tmp_path / "model.ckpt-1.notes").write_text("the user's own")
    run(tmp_path, max_steps=6, checkpoint_every=1)
    assert numbers(tmp_path) == [2, 3, 4, 5, 6]
    run(tmp_path, checkpoint_every=4, keep=4)
    assert numbers(tmp_path) == [6, 8, 12, 16] and (tmp_path / "model.ckpt-1.notes").exists()
    listed = v1.train.get_checkpoint_state(str(tmp_path)).all_model_checkpoint_paths
    assert list(listed) == [str(tmp_path / f"model.ckpt-{n}") for n in (6, 8, 12, 16)]


def test_a_new_run_in_an_old_directory_is_the_one_resumed(tmp_path):
    run(tmp_path, seed=9)
    run(tmp_path, max_steps=3, resume=False)
    assert_same_weights(run(tmp_path)[0], unbroken())


@pytest.mark.parametrize("suffix", [".data-00000-of-00001", ".index", ".resume.json"])
def test_a_truncated_checkpoint_is_passed_over(tmp_path, caplog, suffix):
    run(tmp_path, max_steps=6, checkpoint_every=3)
    os.truncate(tmp_path / f"model.ckpt-6{suffix}", 50)
    weights, history = run(tmp_path)
    assert "model.ckpt-6 is damaged" in caplog.text
    assert_same_weights(weights, unbroken())
    assert (history.steps, numbers(tmp_path)) == (13, [3, 16])


def test_a_resume_that_cannot_work_says_why_and_touches_nothing(tmp_path):
    run(tmp_path, max_steps=3)
    state = tmp_path / "model.ckpt-3.resume.json"

    def refused(message, **options):
        before = contents(tmp_path)
        with pytest.raises(ValueError, match=message):
            run(tmp_path, **options)
        assert contents(tmp_path) == before

    refused("row count was 31, and this call's is 30", data=table(30))
    refused("batch_size was 4, and this call's is 5", batch_size=5)
    refused("seed was 3", seed=4)
    state.write_text(state.read_text().replace('"version": 3', '"version": 99'))
    refused("format version 99")
    state.write_text("")
    refused("model.ckpt-3 is damaged")
    state.unlink()
    refused("no resume state")


def test_a_failed_save_destroys_nothing(tmp_path, graph):
    v1.get_variable("large", [100_000], trainable=False)
    data = column(np.ones(8))
    trainer = mg.Trainer(linear, sgd(), data, 1, devices(1))
    options = dict(checkpoint_dir=tmp_path, resume=True, saver=v1.train.Saver(max_to_keep=1))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with session(1) as sess:
        trainer.fit(sess, data, max_steps=2, **options)
        before = contents(tmp_path)
        # The kernel then refuses the write part-way, as it does on a full disk.
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
        try:
            with pytest.raises(OSError, match="could not save a checkpoint.*too large"):
                trainer.fit(sess, data, **options)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert contents(tmp_path) == before
        assert trainer.fit(sess, data, **options).steps == 6


def test_format_version_1_still_resumes(tmp_path):
    run(tmp_path, max_steps=5)
    (tmp_path / "model.ckpt-5.resume.json").write_text(
        '{"version": 1, "rows": [31], "batch_size": 4, "accumulate": 1, "shuffle": true, "seed": 3,'
        ' "epoch": 0, "batch": 5, "steps": 5, "skipped": 0, "stopped": false, "loss_scale": null,'
        ' "history": {"loss": []}, "tally": {"loss": [31000.0, 20.0], "grad_norm": [9.0, 5.0]}}'
    )
    weights, history = run(tmp_path)
    assert_same_weights(weights, unbroken())
    assert 1000 < history["loss"][0] < 1002


def test_a_finalized_graph_needs_a_saver(tmp_path, graph):
    trainer = mg.Trainer(linear, sgd(), column([1]), 1, devices(1))
    with session(1) as sess:
        graph.finalize()
        with pytest.raises(ValueError, match="saver="):
            trainer.fit(sess, column([1]), checkpoint_dir=tmp_path)
        assert mg.get_weights(sess)["w"] == 1


@pytest.mark.timeout(900)
def test_survives_sigkill(tmp_path):
    kills = os.environ.get("MULTIGPU_TF_TEST_KILLS", "4")
    command = [sys.executable, "-m", "tests.core.resumable", str(tmp_path), kills]
    subprocess.run(command, cwd=ROOT, check=True, timeout=850)
    result = json.loads((tmp_path / "result.json").read_text())
    print("kills in the middle of a save:", result["kills_in_a_save"])
    assert_same_weights(result["resumed"], result["unbroken"])
    assert len(list((tmp_path / "run").iterdir())) == 5 * 3 + 1
