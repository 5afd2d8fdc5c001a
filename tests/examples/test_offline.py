"""The offline example from its command line, on one local Ray."""

import json

import numpy as np
import pytest

from multigpu_tf.examples._episodes import write_episodes
from multigpu_tf.examples.offline import _files, _pipeline
from multigpu_tf.examples.offline.__main__ import main
from multigpu_tf.examples.offline._batches import demonstrations
from multigpu_tf.examples.offline._records import Reader
from multigpu_tf.examples.offline._spaces import Spaces
from tests.local_ray import quiet_ray_environment

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("pyarrow")

BRIEFLY = ["--iterations", "2", "--eval-episodes", "5", "--devices", "2"]


@pytest.fixture(scope="module")
def local_ray(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in quiet_ray_environment(tmp_path_factory.mktemp("ray")).items():
            patch.setenv(name, value)
        ray = pytest.importorskip("ray")
        # Two learners take both CPUs, and the readers must run all the same.
        ray.init("local", num_cpus=2, include_dashboard=False)
        yield
        ray.shutdown()


def episode(env_id, seed, policy=None):
    with gymnasium.make(env_id) as env:
        obs, _ = env.reset(seed=seed)
        env.action_space.seed(seed)
        steps, over = [], False
        while not over:
            action = policy(obs) if policy else env.action_space.sample()
            last_obs, reward, terminated, truncated, _ = env.step(action)
            steps.append((obs, action, reward, terminated, truncated))
            obs, over = last_obs, terminated or truncated
    names = ("obs", "actions", "rewards", "terminateds", "truncateds")
    return {**dict(zip(names, map(np.array, zip(*steps)))), "last_obs": obs}


def balance(obs):
    return int(obs @ [0.3, 0.8, 10, 2] > 0)


def run(algo, data, env, *flags):
    return main(["--algo", algo, "--data", str(data), "--env", env, *BRIEFLY, *map(str, flags)])


def test_cloning_learns_to_balance_and_writes_its_outputs(tmp_path, local_ray):
    pytest.importorskip("matplotlib")
    write_episodes(tmp_path / "a.parquet", [episode("CartPole-v1", s, balance) for s in range(8)])
    outputs = {"json": "r.json", "plot": "r.png", "timeline": "trace.json", "log-dir": "logs"}
    flags = [f"--{flag}={tmp_path / name}" for flag, name in outputs.items()]
    run("bc", tmp_path / "a.parquet", "CartPole-v1", "--steps", 640, *flags)
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["eval_return"] >= 450
    assert (result["data_return"], result["rows"], result["steps"]) == (500, 4000, 640)
    assert result["trained_rows"] == [4000 * 40]
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert len(list((tmp_path / "logs").iterdir())) == 1


@pytest.mark.slow
def test_cql_gives_one_result_for_any_towers_and_file_format(tmp_path, local_ray):
    episodes = [episode("Pendulum-v1", seed) for seed in range(3)]
    results = []
    for name, devices in (("a.parquet", 1), ("a.jsonl", 3)):
        write_episodes(tmp_path / name, episodes)
        flags = ["--steps", 12, "--devices", devices]
        results.append(run("cql", tmp_path / name, "Pendulum-v1", *flags))
    one, three = ([point["critic_loss"] for point in result["history"]] for result in results)
    assert one == pytest.approx(three, rel=1e-3)
    assert one[1] < one[0]
    assert results[0]["eval_return"] == pytest.approx(results[1]["eval_return"], rel=1e-2)
    assert results[0]["data_return"] == pytest.approx(sum(e["rewards"].sum() for e in episodes) / 3)


@pytest.mark.slow
def test_two_workers_share_an_odd_number_of_rows(tmp_path, local_ray, monkeypatch):
    episodes = [episode("CartPole-v1", seed) for seed in range(20)]
    while sum(len(each["obs"]) for each in episodes) % 2 == 0:
        episodes.pop()
    rows = sum(len(each["obs"]) for each in episodes)
    monkeypatch.chdir(tmp_path)
    write_episodes("a.parquet", episodes)
    flags = ["--steps", 2, "--iterations", 1, "--workers", 2, "--json", "r.json"]
    run("marwil", "a.parquet", "CartPole-v1", *flags)
    result = json.loads((tmp_path / "r.json").read_text())
    assert result["passes"] == 1
    assert result["trained_rows"] == [rows // 2 + 1, rows // 2]
    assert result["history"][0]["value_loss"] > 0


@pytest.mark.slow
def test_a_single_pass_still_refreshes_the_advantages(tmp_path, local_ray, monkeypatch):
    monkeypatch.setattr(_files, "PART_BYTES", 1)
    episodes = [episode("CartPole-v1", seed) for seed in range(5)]
    for folder in (tmp_path, tmp_path / ".ipynb_checkpoints"):  # the hidden copy is not data
        folder.mkdir(exist_ok=True)
        write_episodes(folder / "a.jsonl", episodes)
    result = run("marwil", tmp_path, "CartPole-v1", "--steps", 1)
    assert (result["passes"], len(result["history"])) == (1, 2)
    assert result["trained_rows"] == [sum(len(each["obs"]) for each in episodes)]


def test_workers_return_the_shards_rows_in_order(tmp_path, local_ray, monkeypatch):
    monkeypatch.setattr(_files, "PART_BYTES", 1)
    episodes = [episode("CartPole-v1", seed) for seed in range(5)]
    write_episodes(tmp_path / "a.jsonl", episodes)
    reader = Reader(Spaces(4, None, 2, 0))
    data = _pipeline.survey(_files.list_parts([str(tmp_path / "a.jsonl")]), reader, readers=2)
    shards = [_pipeline.shard(data, rank, 2) for rank in range(2)]
    blocks = [b for s in shards for b in _pipeline.prepared_blocks(s, reader, demonstrations, 2)]
    for name in ("obs", "actions"):
        expected = np.concatenate([each[name] for each in episodes])
        np.testing.assert_array_equal(np.concatenate([block[name] for block in blocks]), expected)


def test_a_bad_line_that_a_worker_finds_is_named(tmp_path, local_ray):
    write_episodes(tmp_path / "a.jsonl", [episode("CartPole-v1", 0)])
    text = (tmp_path / "a.jsonl").read_text()
    (tmp_path / "b.jsonl").write_text(text + text[:-30])
    with pytest.raises(SystemExit, match=r"^--data \S+b\.jsonl, line 2: cut off"):
        run("bc", tmp_path, "CartPole-v1")


@pytest.mark.parametrize(
    "algo, name, env, message",
    [
        ("cql", "a.jsonl", "CartPole-v1", "cql needs continuous actions"),
        ("bc", "a.jsonl", "Nothing-v0", "--env Nothing-v0"),
        ("bc", "a.jsonl", "Pendulum-v1", "'obs' has 4 values a step, but the environment has 3"),
        ("bc", "absent.jsonl", "CartPole-v1", "absent.jsonl: no such file"),
        ("bc", "empty.jsonl", "CartPole-v1", "empty.jsonl: holds no steps"),
    ],
)
def test_mistakes_are_explained(tmp_path, local_ray, algo, name, env, message):
    write_episodes(tmp_path / "a.jsonl", [episode("CartPole-v1", 0)])
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(SystemExit, match=message):
        run(algo, tmp_path / name, env)
