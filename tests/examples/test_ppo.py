"""The PPO command line, from flags to files."""

import json

import numpy as np
import pytest
import tensorflow as tf

gym = pytest.importorskip("gymnasium", minversion="1.1")

from multigpu_tf.examples.ppo.__main__ import main  # noqa: E402

BRIEF = "--devices 2 --iterations 2 --envs 2 --rollout-steps 24 --epochs 2 --eval-episodes 3"


def run(flags):
    return main(flags.split())


@pytest.mark.slow
def test_learns_cartpole_and_writes_every_output(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    result = run(
        f"--devices 2 --envs 16 --iterations 6 --eval-episodes 16 --json {tmp_path}/out/run.json "
        f"--plot {tmp_path}/curve.png --log-dir {tmp_path}/log --timeline {tmp_path}/trace.json"
    )
    assert result["eval_return"] > 100  # Random actions get about 22.
    assert result["history"][-1]["return"] > 2 * result["history"][0]["return"]
    assert (result["env_steps"], result["eval_episodes"]) == (6 * 16 * 128, 16)
    assert json.loads((tmp_path / "out/run.json").read_text()) == result
    assert result["format_version"] == 1

    lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("env_steps")]
    names = {"return", "loss", "kl", "entropy", "examples_per_second"}
    names |= {"rollout_seconds", "load_seconds", "sgd_seconds"}
    assert len(lines) == 6 and all(names <= set(line.split()) for line in lines)

    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    (events,) = (tmp_path / "log").iterdir()
    logged = {
        event.step: value.simple_value
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "return"
    }
    assert logged == pytest.approx({p["env_steps"]: p["return"] for p in result["history"]})


def test_a_recurrent_run_is_the_same_on_one_tower_and_on_three():
    flags = "--env Pendulum-v1 --observe 0,1 --recurrent --sequence-length 8 --max-episode-steps 10"
    one, three = (run(f"{BRIEF} {flags} --batch-size 32 --devices {count}") for count in (1, 3))
    for name in ("loss", "kl", "entropy"):
        expected = [point[name] for point in one["history"]]
        assert [p[name] for p in three["history"]] == pytest.approx(expected, rel=1e-3, abs=1e-6)
    assert three["eval_return"] == pytest.approx(one["eval_return"], rel=1e-3)


def test_stops_at_the_wanted_return_once_100_episodes_are_in():
    # Each rollout holds 2 * 24 / 2 = 24 episodes, all with a return of 2.
    result = run(f"{BRIEF} --max-episode-steps 2 --iterations 9 --stop-return 2 --devices 1")
    assert len(result["history"]) == 5
    assert result["eval_return"] == 2


def test_pong_runs():
    pytest.importorskip("ale_py")
    result = run(f"{BRIEF} --env ALE/Pong-v5 --rollout-steps 4 --max-episode-steps 5")
    assert result["env_steps"] == 16
    assert result["history"][0]["entropy"] == pytest.approx(np.log(6), abs=0.05)


def test_a_recording_holds_the_environments_own_transitions(tmp_path):
    path = tmp_path / "episodes.jsonl"
    run(
        f"{BRIEF} --env Pendulum-v1 --max-episode-steps 20 --record {path} --record-episodes 5 "
        "--record-random 0.4 --devices 1"
    )
    episodes = [json.loads(line) for line in path.read_text().splitlines()]
    # The barely trained policy pushes gently; uniform torques have a spread of 1.15.
    assert [np.std(episode["actions"]) > 0.7 for episode in episodes] == [False] * 3 + [True] * 2
    env = gym.make("Pendulum-v1").unwrapped
    for episode in episodes:
        assert episode["truncateds"] == [False] * 19 + [True] and not any(episode["terminateds"])
        following = episode["obs"][1:] + [episode["last_obs"]]
        for step, (cos, sin, speed) in enumerate(episode["obs"]):
            env.state = np.array([np.arctan2(sin, cos), speed])
            obs, reward, *_ = env.step(episode["actions"][step])
            np.testing.assert_allclose(following[step], obs, atol=1e-4)
            assert episode["rewards"][step] == pytest.approx(reward, abs=1e-4)


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--env NoSuchTask-v0", "NoSuchTask"),
        ("--observe 0,4", "--observe"),
        ("--observe a", "--observe"),
        ("--devices 0", "--devices"),
        ("--devices /gpu:70", "70"),
        ("--seed -1", "--seed"),
        ("--gamma 1.5", "--gamma"),
        ("--learning-rate nan", "--learning-rate"),
        ("--record {folder}/episodes.csv", ".parquet"),
        ("--json {folder}", "is a folder"),
        ("--plot {folder}/curve.txt", ".png"),
    ],
)
def test_bad_flags_are_named_before_any_training(flags, cause, tmp_path, capsys):
    with pytest.raises(SystemExit) as stop:
        run(flags.format(folder=tmp_path))
    printed = capsys.readouterr()
    message = stop.value.code if isinstance(stop.value.code, str) else printed.err.splitlines()[-1]
    assert cause in message and "env_steps" not in printed.out
