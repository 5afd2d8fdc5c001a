"""A resume ends at the unbroken run's weights, or raises and names what differs."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import multigpu_tf as mg
from tests.core import stored_runs
from tests.safety.runs import from_zero, noting, numbers, program, weight_of
from tests.support import (
    IS_V1,
    assert_same_weights,
    column,
    devices,
    mlp,
    session,
    sgd,
    train_plainly,
    v1,
)

STORED = Path(stored_runs.__file__).parent / "stored" / "version_2"


def test_version_2_resumes_with_its_carried_rows_and_its_metric(tmp_path):
    history, weights = stored_runs.carried(shutil.copytree(STORED / "carried", tmp_path / "run"))
    sums, w, velocity = np.cumsum(stored_runs.X.reshape(4, 2), 0), 1.0, 0.0
    for gradient in np.tile(sums.mean(1), 2):
        velocity = 0.5 * velocity + gradient
        w -= 0.5 * velocity
    assert (history.steps, history["mean"], weights["w"]) == (2, [sums.mean()] * 2, w)


def test_version_2_resumes_a_data_set_in_the_order_that_it_had(tmp_path, graph):
    following = v1.data.make_one_shot_iterator(stored_runs.shuffled()).get_next()
    with v1.Session() as sess:
        epoch = [sess.run(following) for _ in range(4)]
    history, weights = stored_runs.piped(shutil.copytree(STORED / "piped", tmp_path / "run"))
    assert history.steps == 6
    assert_same_weights(weights, train_plainly(mlp, v1.train.AdamOptimizer(0.05), epoch * 3))


def test_one_changed_row_of_many_is_refused(tmp_path):
    data, options = column(np.arange(1000)), dict(checkpoint_dir=tmp_path, resume=True)
    with program(batch_size=100) as (trainer, sess):
        trainer.fit(sess, data, **options)
        data["x"][1] = 7
        with pytest.raises(ValueError, match="other rows"):
            trainer.fit(sess, data, **options)


def records(path, values):
    with v1.io.TFRecordWriter(str(path)) as writer:
        for value in values:
            writer.write(str(value).encode())
    texts = v1.data.TFRecordDataset(str(path))
    return texts.map(lambda text: {"x": v1.strings.to_number(text, v1.float64)})


OTHER_PIPELINES = {
    "another file": ("TensorSlice", lambda folder: records(folder / "b", range(8)).batch(2)),
    "other contents": ("TensorSlice", lambda folder: records(folder / "a", range(1, 9)).batch(2)),
    "another batch size": ("Batch", lambda folder: records(folder / "a", range(8)).batch(4)),
    "one more stage": ("Take", lambda folder: records(folder / "a", range(8)).batch(2).take(3)),
    "a Python stream": ("none", lambda folder: [column([1, 2])] * 4),
}


@pytest.mark.parametrize("change", OTHER_PIPELINES)
def test_another_data_set_is_refused(tmp_path, change):
    options = dict(checkpoint_dir=tmp_path / "run", resume=True)
    stage, other = OTHER_PIPELINES[change]
    with program(batch_size=2) as (trainer, sess):
        trainer.fit(sess, records(tmp_path / "a", range(8)).batch(2), max_steps=1, **options)
        with pytest.raises(ValueError, match=f"data set had the stage.*{stage}"):
            trainer.fit(sess, other(tmp_path), **options)
        trainer.fit(sess, records(tmp_path / "a", range(8)).batch(2).prefetch(3), **options)
        assert weight_of(sess) == -14


def in_files(folder, name):
    return v1.data.Dataset.list_files(f"{folder}/{name}*").flat_map(v1.data.TFRecordDataset)


def in_a_function(folder, name):
    return v1.data.Dataset.range(1).flat_map(lambda _: v1.data.TFRecordDataset(f"{folder}/{name}"))


def in_a_column(_, name):
    columns = {"a": ["1"] * 8, "b": ["2"] * 8}
    return v1.data.Dataset.from_tensor_slices(columns).map(lambda row: row[name])


@pytest.mark.parametrize("texts", [in_files, in_a_function, in_a_column])
def test_a_data_set_that_differs_only_in_a_name_is_refused(tmp_path, texts):
    def fit(name, **options):
        with program(batch_size=2) as (trainer, sess):
            records(tmp_path / name, range(8))
            data = texts(tmp_path, name).map(lambda t: {"x": v1.strings.to_number(t, v1.float64)})
            trainer.fit(
                sess, data.batch(2), checkpoint_dir=tmp_path / "run", resume=True, **options
            )

    fit("a", max_steps=1)
    with pytest.raises(ValueError, match="data set had the stage"):
        fit("b")
    fit("a")


def test_a_seeded_data_set_has_a_new_order_in_each_call():
    seen = []
    with program(noting(seen), batch_size=8) as (trainer, sess):
        data = numbers(8).shuffle(8, seed=1).batch(8)
        for _ in range(3):
            trainer.fit(sess, data)
    assert len({tuple(seen[at : at + 8]) for at in (0, 8, 16)}) == 3


def test_a_dense_hash_table_is_the_programs_own():
    def tower(batch):
        types = dict(value_dtype=v1.float64, empty_key=np.int64(-1), deleted_key=np.int64(-2))
        table, key = v1.raw_ops.MutableDenseHashTableV2(**types), np.int64([0])
        fills.append(
            v1.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=np.float64([5]))
        )
        found = v1.raw_ops.LookupTableFindV2(
            table_handle=table, keys=key, default_value=np.float64(0)
        )
        return from_zero({"x": batch["x"] * v1.reshape(found, [])})

    fills = []
    with program(tower, 2) as (trainer, sess):
        sess.run(fills[0])
        assert trainer.fit(sess, column([1, 1])).path.startswith("the loop")
        assert weight_of(sess) == -5


def test_a_generator_in_a_data_set_sees_every_update():
    def batches():
        for _ in range(6):
            seen.append(-sess.run(w))
            yield column([1])

    seen = []
    with program() as (trainer, sess):
        (w,) = v1.trainable_variables()
        trainer.fit(sess, v1.data.Dataset.from_generator(batches, {"x": v1.float64}, {"x": [None]}))
    assert seen == list(range(6))


def rows_seen(make_data, epochs=2, **options):
    seen = []
    with program(noting(seen), batch_size=4) as (trainer, sess):
        trainer.fit(sess, make_data(), epochs, **options)
    return seen


def generated():
    return v1.data.Dataset.from_generator(
        lambda: ({"x": n} for n in range(40)), {"x": v1.float64}, {"x": []}
    )


def shuffled_inside():
    return v1.data.Dataset.range(1).flat_map(lambda _: numbers(40).shuffle(40))


PIPELINES = {
    "a shuffle": lambda: numbers(40).shuffle(40).batch(4).prefetch(2),
    "a generator": lambda: generated().shuffle(40).batch(4),
    "a shuffle in a function": lambda: shuffled_inside().batch(4),
    "a shuffled tensor": lambda: v1.data.Dataset.from_tensor_slices(
        {"x": v1.random.shuffle(np.arange(40.0))}
    ).batch(4),
    "a mixture": lambda: v1.data.experimental.sample_from_datasets(
        [generated().take(20), generated().skip(20)]
    ).batch(4),
}


@pytest.mark.parametrize("feed_dict", [None, lambda _: {}], ids=["loop", "single steps"])
@pytest.mark.parametrize("name", PIPELINES)
def test_an_unseeded_shuffle_uses_each_row_once(tmp_path, name, feed_dict):
    options = dict(checkpoint_dir=tmp_path, resume=True, feed_dict=feed_dict, checkpoint_every=1)
    seen = []
    for steps in (5, 6, 13, None):
        seen += rows_seen(PIPELINES[name], max_steps=steps, **options)
    assert sorted(seen[:40]) == sorted(seen[40:]) == list(range(40)) and seen[:40] != seen[40:]


def test_a_resume_repeats_the_unbroken_order_and_reads_no_row_again(tmp_path):
    def pipeline():
        def counted(row):
            noted = v1.py_func(lambda: reads.append(0) or True, [], v1.bool, stateful=False)
            with v1.control_dependencies([noted]):
                return {"x": v1.identity(row["x"])}

        return numbers(400).shuffle(50).map(counted).batch(4)

    def feed_dict(step):
        if step == 90:
            raise KeyError

    reads, seen, options = [], [], dict(checkpoint_dir=tmp_path, resume=True)
    whole = rows_seen(pipeline, 1, seed=5)
    with program(noting(seen), batch_size=4) as (trainer, sess), pytest.raises(KeyError):
        trainer.fit(sess, pipeline(), seed=5, feed_dict=feed_dict, **options)
    reads.clear()
    assert seen + rows_seen(pipeline, 1, **options) == whole and len(reads) <= 40


def test_ragged_and_sparse_batches_that_were_read_ahead_are_saved(tmp_path):
    def row(n):
        sparse = v1.SparseTensor([[n % 3]], [v1.cast(n, v1.float64)], [3])
        return {"sparse": sparse, "text": v1.strings.as_string(n), "n": n}

    def with_ragged(batch):
        return {**batch, "ragged": v1.ragged.range(batch["n"])}

    def tower(batch):
        total = v1.reduce_sum(batch["sparse"].values) + v1.cast(
            v1.size(batch["ragged"].values), v1.float64
        )
        return from_zero({"x": total + v1.strings.to_number(batch["text"], v1.float64)})

    def run(**options):
        with v1.Graph().as_default():
            data = v1.data.Dataset.range(40).map(row).batch(2).map(with_ragged)
            trainer = mg.Trainer(tower, sgd(), data, 2, devices(2))
            with session(2) as sess:
                trainer.fit(sess, data, checkpoint_dir=tmp_path, resume=True, **options)
                return weight_of(sess)

    with pytest.raises(ZeroDivisionError):
        run(feed_dict=lambda step: {} if step < 9 else 1 / 0)
    assert run() == -2.5 * sum(range(40))


@pytest.mark.skipif(IS_V1, reason="it cannot capture a generator's data set in a function")
def test_an_order_that_cannot_be_had_again_is_refused(tmp_path):
    def pipeline():
        return (
            v1.data.Dataset.zip((generated(), shuffled_inside())).map(lambda _, row: row).batch(4)
        )

    rows_seen(pipeline, max_steps=3, checkpoint_dir=tmp_path)
    with pytest.raises(ValueError, match="shuffle inside"):
        rows_seen(pipeline, checkpoint_dir=tmp_path, resume=True)


def from_local_variable(batch):
    count = v1.get_local_variable("count", initializer=np.float64(0), use_resource=True)
    return from_zero({"x": batch["x"] * count.assign_add(1)})


def from_iterator(batch):
    factors = v1.data.make_one_shot_iterator(numbers(9).skip(1)).get_next()
    return from_zero({"x": batch["x"] * factors["x"]})


def from_table(batch):
    types = dict(key_dtype=v1.int64, value_dtype=v1.float64)
    table, key = v1.raw_ops.MutableHashTableV2(shared_name="counts", **types), np.int64([0])
    count = 1 + v1.raw_ops.LookupTableFindV2(
        table_handle=table, keys=key, default_value=np.float64(0)
    )
    with v1.control_dependencies(
        [v1.raw_ops.LookupTableInsertV2(table_handle=table, keys=key, values=count)]
    ):
        return from_zero({"x": batch["x"] * count})


@pytest.mark.parametrize("tower", [from_local_variable, from_iterator, from_table])
def test_all_state_that_a_step_changes_is_saved(tmp_path, tower):
    for steps, expected in [(1, -1), (None, -6)]:
        with program(tower) as (trainer, sess):
            trainer.fit(
                sess, column([1, 1, 1]), max_steps=steps, checkpoint_dir=tmp_path, resume=True
            )
            assert weight_of(sess) == expected


def test_a_saver_of_the_weights_alone_does_not_lose_the_slots(tmp_path):
    for steps in (1, None):
        with program(optimizer=lambda: v1.train.MomentumOptimizer(1.0, 0.5)) as (trainer, sess):
            options = dict(checkpoint_dir=tmp_path, saver=v1.train.Saver(v1.trainable_variables()))
            trainer.fit(sess, column([1, 1]), max_steps=steps, resume=True, **options)
            w = weight_of(sess)
    assert w == -2.5
