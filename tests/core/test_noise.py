"""A seed decides the noise, whichever way the steps run."""

import numpy as np
import pytest

import multigpu_tf as mg
from tests.support import (
    IS_V1,
    assert_same_weights,
    batches,
    devices,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

DATA = table(14)  # in batches of 4, so the last one is short
SEEDS = {"graph": (3, None), "op": (None, 5), "both": (3, 5)}
WAYS = [{"feed": "resident"}] + ([] if IS_V1 else [{"jit": True}])


def quiet(x, seed):
    return x


def dropout(x, seed):
    return v1.nn.dropout(x, rate=0.5, seed=seed)


def normal(x, seed):
    return x + v1.random.normal(v1.shape(x), dtype=x.dtype, seed=seed)


def shuffled(x, seed):
    return v1.transpose(v1.random.shuffle(v1.transpose(x), seed=seed))


def in_while_loop(x, seed):
    return v1.while_loop(lambda i, _: i < 2, lambda i, x: (i + 1, normal(x, seed)), (0, x))[1]


def in_function(x, seed):
    return v1.function(lambda x: normal(x, seed), autograph=False)(x)


class NoisyDescent(v1.train.GradientDescentOptimizer):
    def __init__(self, seed):
        super().__init__(0.1)
        self.seed = seed

    def apply_gradients(self, grads_and_vars, *args, **kwargs):
        noisy = [(normal(gradient, self.seed), variable) for gradient, variable in grads_and_vars]
        return super().apply_gradients(noisy, *args, **kwargs)


def model(noise, seed=None, initializer=None):
    def tower(shard):
        w = v1.get_variable("w", [3], v1.float64, initializer) if initializer else weight("w", [3])
        return v1.reduce_mean(v1.square(v1.reduce_sum(noise(shard["x"], seed) * w, 1) - shard["y"]))

    return tower


def run(tower, graph_seed, way, optimizer=lambda: sgd(0.1), towers=2, **options):
    with v1.Graph().as_default():
        v1.set_random_seed(graph_seed)
        trainer = mg.Trainer(tower, optimizer(), DATA, 4, devices(towers), **way)
        with session(towers) as sess:
            history = trainer.fit(sess, DATA, 2, shuffle=False, **options)
            return mg.get_weights(sess), history


def assert_ways_agree(tower, graph_seed, ways=WAYS, **options):
    """Returns each way's history."""
    staged, _ = run(tower, graph_seed, {"feed": "staged"}, **options)
    without_noise = train_plainly(model(quiet), sgd(0.1), batches(DATA, 4, 2))
    assert np.abs(staged["w"] - without_noise["w"]).max() > 1e-3
    results = [run(tower, graph_seed, way, **options) for way in ways]
    for weights, _ in results:
        assert_same_weights(weights, staged)
    return [history for _, history in results]


@pytest.mark.parametrize("seeds, towers", [("graph", 2), ("op", 2), ("both", 2), ("graph", 1)])
def test_dropout_is_the_same_in_every_way_and_keeps_the_loop(seeds, towers):
    graph_seed, seed = SEEDS[seeds]
    ways = [*WAYS, {"feed": "auto"}]
    for history in assert_ways_agree(model(dropout, seed), graph_seed, ways, towers=towers):
        assert history.path.startswith("the loop")


@pytest.mark.parametrize("seeds", ["graph", "op"])
@pytest.mark.parametrize("noise", [normal, shuffled, in_while_loop, in_function])
def test_other_noise_is_the_same_in_every_way(noise, seeds):
    graph_seed, seed = SEEDS[seeds]
    assert_ways_agree(model(noise, seed), graph_seed)


@pytest.mark.parametrize("seeds", ["graph", "op"])
def test_an_optimizers_noise_is_the_same_in_every_way(seeds):
    graph_seed, seed = SEEDS[seeds]
    assert_ways_agree(model(quiet), graph_seed, optimizer=lambda: NoisyDescent(seed))


@pytest.mark.parametrize("seeds", SEEDS)
def test_initial_values_are_the_same_in_every_way(seeds):
    graph_seed, seed = SEEDS[seeds]
    assert_ways_agree(model(quiet, None, v1.random_normal_initializer(seed=seed)), graph_seed)


@pytest.mark.parametrize("one, other", [((3, None), (4, None)), ((None, 5), (None, 6))])
def test_another_seed_gives_other_noise(one, other):
    first, second = [run(model(dropout, op), graph, {})[0]["w"] for graph, op in (one, other)]
    assert np.abs(first - second).max() > 1e-3


@pytest.mark.parametrize("seeds", ["graph", "op"])
def test_no_mask_repeats_between_towers_steps_or_calls(graph, seeds):
    def tower(shard):
        # A row's gradient is its mask, so the table ends up holding every mask.
        mask = dropout(v1.ones([v1.size(shard["row"]), 64], v1.float64), seed)
        masks = v1.get_variable("masks", [12, 64], v1.float64, v1.zeros_initializer())
        return mg.Sum(v1.gather(masks, shard["row"]) * mask)

    graph_seed, seed = SEEDS[seeds]
    v1.set_random_seed(graph_seed)
    trainer = mg.Trainer(tower, sgd(), {"row": np.arange(2)}, 2, devices(2))
    with session(2) as sess:
        for rows in np.split(np.arange(12), [7]):
            trainer.fit(sess, {"row": rows})
        masks = mg.get_weights(sess)["masks"]
    assert set(masks.flat) == {0, -2} and len(np.unique(masks, axis=0)) == 12


@pytest.mark.parametrize("seeds, feed", [("graph", "staged"), ("graph", "auto"), ("op", "auto")])
def test_dropout_goes_on_after_a_resume(tmp_path, seeds, feed):
    graph_seed, seed = SEEDS[seeds]
    program = (model(dropout, seed), graph_seed, {"feed": feed})
    run(*program, checkpoint_dir=tmp_path, max_steps=5)
    resumed, history = run(*program, checkpoint_dir=tmp_path, resume=True)
    assert history.steps == 3
    assert_same_weights(resumed, run(*program)[0])


@pytest.mark.parametrize("noise", [dropout, in_while_loop, in_function])
def test_per_tower_noise_is_the_same_on_both_feeds(noise):
    ways = [{"feed": feed, "whole_batch": False} for feed in ("staged", "resident")]
    staged, resident = (run(model(noise, 5), None, way)[0] for way in ways)
    assert_same_weights(staged, resident)


def test_a_seeded_sample_that_the_loss_does_not_use_is_new_in_each_batch(graph):
    def tower(shard):
        sample = v1.random.normal(v1.shape(shard["y"]), seed=1)
        return {"loss": model(quiet)(shard), "sample": sample}

    data = table(4)
    trainer = mg.Trainer(tower, sgd(), data, 2, devices(2))
    with session(2) as sess:
        samples = [trainer.predict(sess, data)["sample"] for _ in range(2)]
    assert len(np.unique(samples)) == 8


def test_sessions_that_take_turns_each_go_on_with_their_noise(graph):
    trainer = mg.Trainer(model(dropout, 5), sgd(0.0), DATA, 14, devices(2))
    with session(2) as first, session(2) as second:
        losses = [trainer.fit(each, DATA, shuffle=False)["loss"][0] for each in [first, second] * 3]
    assert losses[::2] == losses[1::2] and len(set(losses)) == 3
