"""Short epochs share a run of the loop, and nothing shows it but the number of calls."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._train.run.looping import ResidentStepper
from tests.core.ways import needs_xla
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
)

pytestmark = pytest.mark.usefixtures("graph")


@pytest.fixture
def runs(monkeypatch):
    """The number of batches that each run of the loop was given."""
    lengths, run = [], ResidentStepper._run

    def noted(stepper, plan, *others):
        lengths.append(len(plan))
        return run(stepper, plan, *others)

    monkeypatch.setattr(ResidentStepper, "_run", noted)
    return lengths


def fitted(data, towers=2, tower=mlp, trainer=None, **options):
    with v1.Graph().as_default():
        v1.set_random_seed(1)
        made = mg.Trainer(tower, sgd(0.05), data, 4, devices(towers), **(trainer or {}))
        with session(towers) as sess:
            return made.fit(sess, data, 7, seed=3, **options), mg.get_weights(sess)


@pytest.mark.parametrize(
    "towers, trainer, max_steps",
    [
        (2, {}, None),
        (2, {}, 11),
        (3, {"accumulate": 3}, None),
        pytest.param(1, {"jit": True}, None, marks=needs_xla),
    ],
)
def test_the_weights_and_each_epochs_values_are_as_ever(runs, towers, trainer, max_steps):
    data, size = table(12), 4 * trainer.get("accumulate", 1)
    history, weights = fitted(data, towers, trainer=trainer, max_steps=max_steps)
    assert max(runs) > 3
    steps = list(batches(data, size, 7, 3))[:max_steps]
    assert_same_weights(weights, train_plainly(mlp, sgd(0.05), steps))
    runs.clear()
    apart, _ = fitted(data, towers, trainer=trainer, max_steps=max_steps, on_epoch=lambda _: None)
    assert max(runs) == 3
    assert (history.steps, history.examples) == (len(steps), len(steps) * size)
    for name in apart:
        np.testing.assert_allclose(history[name], apart[name], rtol=1e-12)


def test_seeded_noise_goes_on_from_epoch_to_epoch():
    def tower(batch):
        return mlp({**batch, "x": v1.nn.dropout(batch["x"], rate=0.3)})

    apart = fitted(table(12), tower=tower, on_epoch=lambda _: None)[1]
    assert_same_weights(fitted(table(12), tower=tower)[1], apart)


def test_a_bad_batch_is_skipped_in_each_epoch(runs):
    data = table(12)
    data["x"][5] = np.nan
    history, weights = fitted(data, trainer={"skip_nonfinite": True})
    good = [batch for batch in batches(data, 4, 7, 3) if np.isfinite(batch["x"]).all()]
    assert max(runs) > 3 and history.skipped == len(history["loss"]) == 7
    assert_same_weights(weights, train_plainly(mlp, sgd(0.05), good))


def test_a_bad_step_in_a_later_epoch_is_named_by_that_epoch():
    step = v1.train.get_or_create_global_step()

    def tower(batch):
        return mlp(batch)["loss"] / v1.cast(7 - step, v1.float64)

    trainer = mg.Trainer(tower, sgd(0.05), table(12), 4, devices(2), global_step=step)
    with session(2) as sess, pytest.raises(FloatingPointError, match=r"8 \(epoch 3, batch 2\)"):
        trainer.fit(sess, table(12), 7)


@pytest.mark.parametrize("why", ["validation", "log", "checkpoints", "metric", "a short batch"])
def test_epochs_stay_apart_for(runs, tmp_path, why):
    def metered(batch):
        loss = mlp(batch)["loss"]
        return {"loss": loss, "mean": mg.Metric(v1.metrics.mean, batch["y"])}

    options = {
        "validation": {"validation": table(4)},
        "log": {"log_dir": tmp_path},
        "checkpoints": {"checkpoint_dir": tmp_path},
        "metric": {"tower": metered},
    }
    fitted(table(13 if why == "a short batch" else 12), **options.get(why, {}))
    assert max(runs) == 3
