"""The offline example's files, records and rows. Nothing here starts Ray."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from multigpu_tf.examples import _episodes
from multigpu_tf.examples._episodes import write_episodes
from multigpu_tf.examples.offline import _batches, _files, _pipeline
from multigpu_tf.examples.offline._files import DataError, list_parts
from multigpu_tf.examples.offline._records import Reader
from multigpu_tf.examples.offline._spaces import Spaces

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")

READER = Reader(Spaces(obs_size=1, first_state=None, action_size=2, first_action=0))
TERMINATED = {
    "obs": [[1.0], [2.0], [3.0]],
    "actions": [0, 1, 0],
    "rewards": [1.0, 2.0, 4.0],
    "terminateds": [False, False, True],
    "truncateds": [False, False, False],
    "last_obs": [4.0],
}
TRUNCATED = {
    "obs": [[5.0], [6.0]],
    "actions": [1, 1],
    "rewards": [8.0, 16.0],
    "terminateds": [False, False],
    "truncateds": [False, True],
    "last_obs": [7.0],
}
EPISODES = [TERMINATED, TRUNCATED]
TRANSITIONS = {
    "obs": [[1], [2], [3], [5], [6]],
    "actions": [0, 1, 0, 1, 1],
    "rewards": [1, 2, 4, 8, 16],
    "next_obs": [[2], [3], [4], [6], [7]],
    "discounts": [0.5, 0.5, 0, 0.5, 0.5],
}
# The same steps as RLlib lays them out.
RLLIB_COLUMNS = {
    "obs": TRANSITIONS["obs"],
    "new_obs": TRANSITIONS["next_obs"],
    "actions": TRANSITIONS["actions"],
    "rewards": TRANSITIONS["rewards"],
    "terminateds": [False, False, True, False, False],
    "truncateds": [False, False, False, False, True],
    "eps_id": [2**62, 2**62, 2**62, 2**62 + 1, 2**62 + 1],
}


def read(path, reader=READER):
    return [run for part in list_parts([str(path)]) for run in reader.read(part)]


def transitions(path, reader=READER):
    rows = _batches.transitions(read(path, reader), gamma=0.5)
    return {name: column.tolist() for name, column in rows.items()}


def survey(path):
    parts = list_parts([str(path)])
    summaries = [_pipeline.summarize_runs(READER.read(part)) for part in parts]
    return _pipeline.merge_summaries(parts, summaries)


def lines(records, **options):
    return "".join(json.dumps(record, **options) + "\n" for record in records)


def saved(tmp_path, records):
    path = tmp_path / "data.jsonl"
    path.write_text(lines(records))
    return path


def without(record, *names):
    return {name: values for name, values in record.items() if name not in names}


@pytest.fixture(params=["one part", "a part per record"])
def any_parts(request, monkeypatch):
    if request.param != "one part":
        monkeypatch.setattr(_files, "PART_BYTES", 1)
        monkeypatch.setattr(_episodes, "ROW_GROUP_BYTES", 1)


@pytest.mark.parametrize("name", ["data.parquet", "data.jsonl"])
def test_a_recording_reads_back(tmp_path, name, any_parts):
    assert write_episodes(tmp_path / name, iter(EPISODES)) == 2
    assert transitions(tmp_path / name) == TRANSITIONS
    found = survey(tmp_path / name)
    assert (found.episodes, found.mean_return, sum(found.part_rows)) == (2, 15.5, 5)
    np.testing.assert_allclose(found.obs_mean, 3.4)
    np.testing.assert_allclose(found.obs_std, np.std([1, 2, 3, 5, 6]))


def test_recorded_images_keep_their_shape_and_type(tmp_path):
    images = np.arange(36, dtype=np.uint8).reshape(3, 2, 2, 3)
    write_episodes(
        tmp_path / "a.parquet", [{**TRUNCATED, "obs": images[:2], "last_obs": images[2]}]
    )
    table = pq.read_table(tmp_path / "a.parquet")
    assert table["obs"][0].as_py() == images[:2].tolist()
    assert "uint8" in str(table["obs"].type)
    assert table["format_version"].to_pylist() == [1]


@pytest.mark.parametrize("name", ["data.parquet", "data.jsonl"])
@pytest.mark.parametrize(
    "episodes, message",
    [
        ([], "no episodes"),
        ([TERMINATED, without(TRUNCATED, "rewards")], "episode 1 has no column 'rewards'"),
        ([{**TERMINATED, "actions": [0]}], "'actions': 1"),
        ([{**TERMINATED, "last_obs": [1, 2]}], "'last_obs' has shape"),
    ],
)
def test_a_failed_recording_leaves_the_old_file(tmp_path, name, episodes, message):
    write_episodes(tmp_path / name, EPISODES)
    with pytest.raises(ValueError, match=message):
        write_episodes(tmp_path / name, episodes)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    assert transitions(tmp_path / name) == TRANSITIONS


def test_a_recording_needs_a_known_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"\.parquet or \.jsonl"):
        write_episodes(tmp_path / "data.csv", EPISODES)


TEXT = lines(EPISODES)
AS_SAVED = {
    "crlf": TEXT.replace("\n", "\r\n").encode(),
    "cr": TEXT.replace("\n", "\r").encode(),
    "bom": TEXT.encode("utf-8-sig"),
    "joined files with boms": b"".join(lines([each]).encode("utf-8-sig") for each in EPISODES),
    "utf-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big-endian": ("\ufeff" + TEXT).encode("utf-16-be"),
    "utf-16 without a bom": TEXT.encode("utf-16-le"),
    "utf-32": TEXT.encode("utf-32"),
    "blank lines": ("\n" + TEXT.replace("\n", "\n \t\n\n")).encode(),
    "no final newline": TEXT.rstrip().encode(),
    "another order": lines(EPISODES, sort_keys=True).encode(),
    "extra columns": lines([{"infos": [{}], **TERMINATED}, {**TRUNCATED, "infos": 3}]).encode(),
    "cp1252": lines([{**e, "by": "Zoë"} for e in EPISODES], ensure_ascii=False).encode("cp1252"),
    "flags as numbers": TEXT.replace("false", "0").replace("true", "1.0").encode(),
    "an empty record": lines([{name: [] for name in TERMINATED}, *EPISODES]).encode(),
}


@pytest.mark.parametrize("variant", AS_SAVED)
def test_files_as_people_save_them(tmp_path, variant, any_parts):
    (tmp_path / "data.JSONL").write_bytes(AS_SAVED[variant])
    assert transitions(tmp_path / "data.JSONL") == TRANSITIONS


def test_parquet_from_another_writer(tmp_path):
    records = [{"note": "x", **dict(sorted(each.items())), "dones": None} for each in EPISODES]
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "data.parquet")
    assert transitions(tmp_path / "data.parquet") == TRANSITIONS


def test_folders_and_patterns(tmp_path):
    write_episodes(tmp_path / "a.parquet", [TERMINATED])
    write_episodes(tmp_path / "b" / "c.jsonl", [TRUNCATED])
    for clutter in ("_SUCCESS", "._a.parquet", "notes.txt"):
        (tmp_path / clutter).write_text("clutter")
    assert transitions(tmp_path) == transitions(tmp_path / "[ab]*") == TRANSITIONS
    assert len(list_parts([str(tmp_path), str(tmp_path / "a.parquet")])) == 2
    with pytest.raises(DataError, match=r"absent\.jsonl: no such file"):
        read(tmp_path / "absent.jsonl")
    with pytest.raises(DataError, match=r"notes\.txt: expected a name that ends in"):
        read(tmp_path / "notes.txt")


@pytest.mark.parametrize("name", TERMINATED)
def test_a_missing_column_is_named_with_its_file(tmp_path, name):
    record = {**without(TERMINATED, name), "format_version": 1}
    with pytest.raises(DataError, match=rf"data\.jsonl, line 2: has no column '{name}'"):
        read(saved(tmp_path, [TRUNCATED, record]))
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "data.parquet")
    with pytest.raises(DataError, match=rf"data\.parquet, row 1: has no column '{name}'"):
        read(tmp_path / "data.parquet")


def test_a_cut_off_file_is_named(tmp_path, any_parts):
    (tmp_path / "data.jsonl").write_text("\n" + TEXT[:-20])
    with pytest.raises(DataError, match=r"data\.jsonl, line 3: cut off"):
        read(tmp_path / "data.jsonl")
    path = tmp_path / "data.parquet"
    write_episodes(path, EPISODES)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"data\.parquet: cut off"):
        read(path)


@pytest.mark.parametrize(
    "record, message",
    [
        ({**TERMINATED, "format_version": 2}, "format_version 2"),
        ({**TERMINATED, "actions": [0, 1]}, "'actions' has 2 steps, but 'rewards' has 3"),
        ({**TERMINATED, "actions": [0, 2, 0]}, "'actions' holds 2, but .* from 0 to 1"),
        ({**TERMINATED, "actions": [0, 0.5, 0]}, "'actions' holds 0.5"),
        ({**TERMINATED, "obs": [[1, 2]] * 3}, "'obs' has 2 values a step, but the environment"),
        ({**TERMINATED, "obs": [[1], [2, 3], [4]]}, "'obs' must hold only numbers"),
        ({**TERMINATED, "rewards": [1, None, 1]}, "'rewards' has a null, NaN .* at step 2"),
        ({**TERMINATED, "rewards": 1.0}, "a record is not one step"),
        ({**TERMINATED, "terminateds": [0, 0, 2]}, "'terminateds' must hold only true and false"),
        ({"policy_batches": {"a": TERMINATED, "b": TERMINATED}}, r"\['a', 'b'\]; expected exactly"),
        (EPISODES, "starts a JSON array"),
        (7, "expected one JSON object a line"),
    ],
)
def test_a_bad_record_is_explained(tmp_path, record, message):
    with pytest.raises(DataError, match=rf"data\.jsonl, line 1: .*{message}"):
        read(saved(tmp_path, [record]))


@pytest.mark.parametrize("multi_agent", [False, True])
@pytest.mark.parametrize("compressed", [False, True])
def test_files_from_rllibs_own_writer(tmp_path, compressed, multi_agent):
    pytest.importorskip("lz4")
    offline = pytest.importorskip("ray.rllib.offline")
    from ray.rllib.policy.sample_batch import SampleBatch

    writer = offline.JsonWriter(str(tmp_path), **({} if compressed else {"compress_columns": []}))
    for steps in (slice(0, 1), slice(1, 4), slice(4, 5)):  # Cuts both episodes.
        batch = SampleBatch({name: np.array(v[steps]) for name, v in RLLIB_COLUMNS.items()})
        writer.write(batch.as_multi_agent() if multi_agent else batch)
    writer.cur_file.close()

    if compressed:
        with pytest.raises(DataError, match=r"\.json, line 1: column 'obs' .* --allow-pickle"):
            read(tmp_path)
    else:
        found = survey(tmp_path)
        assert (found.episodes, found.mean_return) == (2, 15.5)
    assert transitions(tmp_path, READER._replace(allow_pickle=compressed)) == TRANSITIONS


def test_nothing_is_unpickled_without_the_flag(tmp_path, monkeypatch):
    pytest.importorskip("lz4")
    pack = pytest.importorskip("ray.rllib.utils.compression").pack
    path = saved(tmp_path, [{**TERMINATED, "obs": pack(np.array(TERMINATED["obs"]))}])
    loads, real = [], pickle.loads
    monkeypatch.setattr(pickle, "loads", lambda data: loads.append(data) or real(data))
    with pytest.raises(DataError, match="--allow-pickle"):
        read(path)
    assert not loads
    read(path, READER._replace(allow_pickle=True))
    assert len(loads) == 1


def test_dones_and_episode_ids_end_episodes(tmp_path):
    old = {**without(RLLIB_COLUMNS, "terminateds"), "dones": [False, False, True, False, True]}
    assert transitions(saved(tmp_path, [old])) == TRANSITIONS
    rows = transitions(saved(tmp_path, [without(old, "truncateds", "eps_id")]))
    assert rows["discounts"] == [0.5, 0.5, 0, 0.5, 0]
    rows = transitions(saved(tmp_path, [{**without(old, "truncateds"), "dones": [False] * 5}]))
    assert (rows["next_obs"], rows["discounts"]) == (TRANSITIONS["next_obs"], [0.5] * 5)


def test_next_observations_are_required_only_where_they_are_used(tmp_path):
    path = saved(tmp_path, [without(RLLIB_COLUMNS, "new_obs")])
    assert len(read(path, READER._replace(needs_next_obs=False))) == 2
    with pytest.raises(DataError, match="no column 'new_obs' .* at step 5"):
        read(path)


def test_returns_go_on_after_a_time_limit_but_not_after_termination(tmp_path):
    runs = read(saved(tmp_path, EPISODES))
    rows = _batches.with_advantages(runs, gamma=0.5, value=lambda obs: 10 * obs[:, 0])
    assert rows["returns"].tolist() == [3, 4, 4, 33.5, 51]
    assert rows["advantages"].tolist() == [-7, -16, -26, -16.5, -9]


def test_actions_and_states_in_the_networks_units():
    spaces = Spaces(
        obs_size=3, first_state=5, action_size=1, first_action=None, low=(0,), high=(4,)
    )
    assert spaces.encode_actions(np.array([0.0, 3, 9])).tolist() == [[-1], [0.5], [1]]
    assert spaces.encode_actions(np.array([[0.5]]), normalized=True).tolist() == [[0.5]]
    assert spaces.decode_actions(np.array([[-7], [0.5]])).tolist() == [[0], [3]]
    one_hot = spaces.encode_obs(np.array([7.0, 5]))
    assert one_hot.tolist() == spaces.encode_obs(one_hot).tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("workers", [1, 2, 3, 4, 13])
def test_each_row_is_in_exactly_one_shard(workers):
    part_rows = [4, 0, 1, 6]
    data = _pipeline.Survey(list("abcd"), part_rows, 0, 0.0, None, None, 0.0)
    shards = [
        [
            (part, row)
            for part, *ends in _pipeline.shard(data, rank, workers)
            for row in range(*ends)
        ]
        for rank in range(workers)
    ]
    everything = [(part, row) for part, rows in zip("abcd", part_rows) for row in range(rows)]
    assert [row for shard in shards for row in shard] == everything
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


def test_batches_hold_each_row_once_a_pass_and_read_one_window_ahead():
    taken = []

    def blocks():
        for start in range(0, 50, 10):
            taken.append(start)
            yield {"obs": np.arange(start, start + 10), "double": np.arange(start, start + 10) * 2}

    batches = _batches.shuffled_batches(blocks(), 8, 20, 3, np.random.default_rng(0))
    first = next(batches)
    assert taken == [0, 10]
    assert first["obs"].tolist() != sorted(first["obs"])
    batches = [first, *batches]
    assert all(len(b["obs"]) <= 8 and (b["double"] == 2 * b["obs"]).all() for b in batches)
    assert np.bincount(np.concatenate([b["obs"] for b in batches])).tolist() == [3] * 50


def test_readers_import_no_tensorflow():
    code = "import sys, multigpu_tf.examples.offline._pipeline; exit('tensorflow' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0
