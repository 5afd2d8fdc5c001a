import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf.examples import gan

pytest.importorskip("sklearn")


def test_samples_come_to_resemble_unseen_digits():
    document = gan.main("--devices 2 --rounds 300".split())
    untrained = document["history"][0]
    assert untrained["frechet_distance"] > 5 and untrained["neighbour_accuracy"] > 0.99
    assert document["real_frechet_distance"] < document["frechet_distance"] < 0.6
    assert document["real_neighbour_accuracy"] < document["neighbour_accuracy"] < 0.93


def test_three_uneven_towers_train_as_one_does():
    one, three = (gan.main(f"--devices {count} --rounds 3".split()) for count in (1, 3))
    assert [point["round"] for point in three["history"]] == [0, 1, 2, 3]
    for point, expected in zip(three["history"][1:], one["history"][1:]):
        assert point == pytest.approx(expected, rel=1e-3)


def test_each_step_moves_one_net_in_the_order_asked_for(monkeypatch):
    steps, moved = mg.StagedFeed.steps, []

    def watched(feed, sess, *args, **kwargs):
        before = mg.get_weights(sess)
        for result in steps(feed, sess, *args, **kwargs):
            after = mg.get_weights(sess)
            kernels = [name for name in after if "kernel" in name]
            moved.append({k.split("/")[0] for k in kernels if np.any(after[k] != before[k])})
            before = after
            yield result

    monkeypatch.setattr(mg.StagedFeed, "steps", watched)
    gan.main("--devices 2 --rounds 2 --critic-steps 3".split())
    assert moved == ([{"critic"}] * 3 + [{"generator"}]) * 2


def test_frechet_distance_of_a_moved_and_stretched_copy():
    random = np.random.RandomState(0)
    rows = random.normal(size=(200, 3)) @ random.normal(size=(3, 3))
    copy = 3 * (rows - rows.mean(0)) + rows.mean(0) + [1, 2, 0]
    assert gan._frechet_distance(rows, copy) == pytest.approx(5 + 4 * rows.var(0, ddof=1).sum())


def test_neighbour_accuracy_tells_alike_from_apart_and_from_copied():
    a, b = np.random.RandomState(0).normal(size=(2, 500, 3))
    assert gan._neighbour_accuracy(a, b) == pytest.approx(0.5, abs=0.06)
    assert gan._neighbour_accuracy(a, b + 20) == 1
    assert gan._neighbour_accuracy(a, a) == 0


def test_a_timeline_is_refused_not_ignored(tmp_path, capsys):
    with pytest.raises(SystemExit):
        gan.main(["--timeline", str(tmp_path / "timeline.json")])
    assert "--timeline traces a step of Trainer.fit" in capsys.readouterr().err
