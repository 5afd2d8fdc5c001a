"""SlateQ: its losses against NumPy, where they run, its replay, and its command line."""

import itertools
import json
import re

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples.slateq import __main__ as slateq
from multigpu_tf.examples.slateq._model import SlateQ, update_target
from multigpu_tf.examples.slateq._replay import Replay
from multigpu_tf.examples.slateq._simulator import MAX_STEPS, NO_CLICK, TOPICS, Users, random_slates

v1 = tf.compat.v1


@pytest.fixture
def sess():
    with tf.Graph().as_default(), v1.Session(config=mg.session_config(3)) as session:
        yield session


@pytest.fixture
def batch():
    rng = np.random.default_rng(0)
    rows = Users(11, seed=0).step(random_slates(11, rng))
    rows["click"] = np.arange(11, dtype=np.int32) // 2 % (NO_CLICK + 1)
    rows["terminated"] = np.arange(11) % 4 == 0
    rows["truncated"] = np.arange(11) % 4 == 1
    return {**rows, "weight": rng.uniform(0.2, 2, 11).astype(np.float32)}


def randomise(sess):
    """Gives the three networks unrelated weights, and returns them."""
    sess.run(v1.global_variables_initializer())
    rng = np.random.default_rng(1)
    weights = {
        name: rng.normal(0, 0.3, value.shape).astype(np.float32)
        for name, value in mg.get_weights(sess).items()
        if "Adam" not in name and "power" not in name
    }
    mg.set_weights(sess, weights)
    return weights


def oracle(weights, batch, gamma):
    """Each row's TD error and choice loss, one slate at a time."""

    def network(name, user, items):
        x = np.array([[*user, *i, *(user * i)[:TOPICS]] for i in [*items, np.zeros(TOPICS + 1)]])
        for layer in range(2 if name == "choice" else 3):
            x = np.maximum(x, 0) if layer else x
            x = x @ weights[f"{name}/kernel{layer}"] + weights[f"{name}/bias{layer}"]
        return x[:, 0]

    def chances(user, slate):
        scores = np.exp(20 * np.tanh(network("choice", user, slate) / 20))
        return scores / scores.sum()

    for row in (
        {name: column[i] for name, column in batch.items()} for i in range(len(batch["user"]))
    ):
        best = max(
            chances(row["next_user"], slate) @ network("target", row["next_user"], slate)
            for slate in itertools.combinations(row["next_items"], 3)
        )
        target = row["reward"] + (0 if row["terminated"] else gamma * best)
        value = network("q", row["user"], row["slate"])[row["click"]]
        yield target - value, -np.log(chances(row["user"], row["slate"])[row["click"]])


def fed_towers(batch):
    inputs = {name: v1.placeholder(c.dtype, [None, *c.shape[1:]]) for name, c in batch.items()}
    towers = mg.Towers(SlateQ(gamma=0.9).tower, inputs, 3)
    return towers, {inputs[name]: column for name, column in batch.items()}


@pytest.mark.parametrize("loss", ["q_loss", "choice_loss"])
def test_each_loss_is_the_same_on_one_tower_and_on_three(batch, loss):
    def tower(shard):
        outputs = SlateQ(gamma=0.9).tower(shard)
        return {"loss": outputs[loss], "td_error": outputs["td_error"]}

    mg.check_towers(tower, batch, 3)


def test_losses_and_td_errors_match_numpy_row_by_row(sess, batch):
    towers, feed_dict = fed_towers(batch)
    errors, choice_losses = np.transpose(list(oracle(randomise(sess), batch, 0.9)))
    outputs = sess.run(towers.outputs, feed_dict)
    np.testing.assert_allclose(outputs["td_error"], errors, atol=1e-4)
    for name, losses in [("q_loss", errors**2), ("choice_loss", choice_losses)]:
        assert outputs[name] == pytest.approx(np.average(losses, weights=batch["weight"]), 1e-4)


def test_each_tower_runs_the_target_network_and_its_slate_table_on_its_own_device(sess, batch):
    towers, feed_dict = fed_towers(batch)
    sess.run(v1.global_variables_initializer())
    placed = mg.placement(sess, towers.outputs["td_error"], feed_dict)
    assert len(placed) == 3
    for index, device in enumerate(sorted(placed)):
        prefix = f"tower_{index}/"
        # The target's output layer, fused into its last op, and the two products with the table.
        steps = r"(tower_\d+/)?(target/add_2|slate_table/(MatMul|MatMul_1))"
        assert {name for name in placed[device] if re.fullmatch(steps, name)} == {
            f"{prefix}target/add_2",
            f"{prefix}slate_table/MatMul",
            f"{prefix}slate_table/MatMul_1",
        }


def test_the_target_network_starts_as_a_copy_and_follows(sess, batch):
    fed_towers(batch)
    follow = update_target(0.25)
    sess.run(v1.global_variables_initializer())
    targets, onlines = v1.global_variables("target/"), v1.global_variables("q/")
    assert len(targets) == 6 and not v1.trainable_variables("target/")
    np.testing.assert_equal(sess.run(targets), sess.run(onlines))
    before = randomise(sess)
    sess.run(follow)
    for target, online in zip(targets, onlines):
        expected = 0.75 * before[target.op.name] + 0.25 * before[online.op.name]
        np.testing.assert_allclose(sess.run(target), expected, atol=1e-6)


def test_learning_gives_each_replayed_row_the_priority_of_its_own_td_error(sess, batch):
    args = slateq.build_parser().parse_args("--devices 3 --batch-size 5 --gamma 0.9".split())
    agent, replay, rng = slateq.Agent(sess, args), Replay(20), np.random.default_rng(0)
    first = randomise(sess)
    replay.add(batch)
    agent.learn(replay, 1e-3, rng)
    weights = mg.get_weights(sess)
    for network in ("q", "choice", "target"):
        assert not np.allclose(weights[f"{network}/kernel0"], first[f"{network}/kernel0"])
    errors, _ = np.transpose(list(oracle(weights, batch, 0.9)))
    priorities = (np.abs(errors) + 0.1) ** 0.6
    rows, drawn = replay.sample(200, rng)
    np.testing.assert_allclose(drawn["weight"], priorities.mean() / priorities[rows], rtol=1e-3)


def test_replay_keeps_the_newest_rows_and_its_weights_undo_the_priorities():
    replay, rng = Replay(4), np.random.default_rng(0)
    replay.add({"x": np.arange(3)})
    assert set(replay.sample(100, rng)[1]["x"]) == {0, 1, 2}
    replay.add({"x": np.arange(3, 6)})
    rows, drawn = replay.sample(100, rng)
    replay.update_priorities(rows, np.where(drawn["x"] == 5, -9.0, 0.0))
    _, drawn = replay.sample(20000, rng)
    assert set(drawn["x"]) == {2, 3, 4, 5} and np.mean(drawn["x"] == 5) > 0.8
    assert np.average(drawn["x"], weights=drawn["weight"]) == pytest.approx(3.5, abs=0.05)


def test_in_the_simulator_bait_pays_now_and_costs_later():
    def by_bait(sign):
        return lambda users: np.argsort(-sign * users.items[..., TOPICS], axis=1)[:, :3]

    now, later = {}, {}
    for sign in (1, -1):
        users = Users(2000, seed=0)
        now[sign] = users.step(by_bait(sign)(users))["reward"].mean()
        later[sign] = slateq.mean_session_return(by_bait(sign), 2000, seed=0)
    assert now[1] > 1.3 * now[-1] and later[1] < later[-1]


def test_a_transition_holds_the_sessions_own_next_state():
    users, rng = Users(200, seed=0), np.random.default_rng(0)
    ages = np.zeros(200, int)
    for _ in range(MAX_STEPS):
        step = users.step(random_slates(200, rng))
        ages += 1
        done = step["terminated"] | step["truncated"]
        assert (step["truncated"] == (ages == MAX_STEPS)).all()
        assert np.abs(step["next_user"] - step["user"]).max() < 0.151
        assert ((step["next_user"] == users.users).all(axis=1) == ~done).all()
        ages[done] = 0
    assert step["truncated"].any()


@pytest.mark.slow
def test_beats_random_slates_and_the_myopic_policy(tmp_path):
    flags = "--devices 2 --iterations 12 --batch-size 128".split()
    result = slateq.main([*flags, "--json", str(tmp_path / "run.json")])
    myopic = slateq.main([*flags, "--gamma", "0", "--timeline", str(tmp_path / "trace.json")])
    assert result["eval_return"] > myopic["eval_return"] + 2 > result["random_return"] + 4
    assert json.loads((tmp_path / "run.json").read_text()) == result
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
