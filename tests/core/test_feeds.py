import concurrent.futures
import threading
import tracemalloc

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._data.pools import PoolChooser
from multigpu_tf._tf import devices as device_names
from tests.support import IS_V1, batches, column, devices, linear, session, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")
both_feeds = pytest.mark.parametrize("kind", [mg.StagedFeed, mg.ResidentFeed])


def echo(kind, example, batch_size, towers=2, **options):
    """A feed, and its batch put together again."""
    feed = kind(example, batch_size, devices(towers), **options)
    return feed, mg.Towers(dict, feed).outputs


def rows(results):
    return [result["x"].tolist() for result in results]


def feed_threads():
    return [thread for thread in threading.enumerate() if "multigpu_tf" in thread.name]


@both_feeds
def test_the_tail_is_kept(kind):
    data = column(range(1000))
    feed, batch = echo(kind, data, 128, 3)
    with session(3) as sess:
        seen = rows(feed.steps(sess, batch, data))
    assert [len(step) for step in seen] == [128] * 7 + [104]
    assert sorted(np.concatenate(seen)) == list(range(1000))


@both_feeds
@pytest.mark.parametrize("towers", [1, 5])
def test_the_order_depends_on_seed_epoch_and_row_count_alone(kind, towers):
    data = {"x": np.arange(11), "y": 2 * np.arange(11)}
    feed, batch = echo(kind, data, 4, towers)
    state = np.random.get_state()[1].copy()
    with session(towers) as sess:
        seen = list(feed.steps(sess, batch, data, epochs=2, seed=7))
        unseeded = [rows(feed.steps(sess, batch, data, epochs=2)) for _ in range(2)]
    assert rows(seen) == rows(batches(data, 4, 2, seed=7))
    assert rows(seen[:3]) != rows(seen[3:]) and unseeded[0] != unseeded[1]
    assert all(np.array_equal(step["y"], 2 * step["x"]) for step in seen)
    assert data["x"].tolist() == list(range(11))
    assert np.array_equal(np.random.get_state()[1], state)


@both_feeds
def test_fetches_and_feed_dict_may_follow_the_step(kind):
    data, extra = column(range(6)), v1.placeholder(v1.float64, [])
    feed, batch = echo(kind, data, 2)
    shifted, idle = batch["x"] + extra, v1.no_op()
    with session(2) as sess:
        results = feed.steps(
            sess,
            lambda step: idle if step % 2 else {"x": shifted},
            data,
            epochs=2,
            shuffle=False,
            feed_dict=lambda step: {extra if step else extra.name: 10 * step},
        )
        assert rows(filter(None, results)) == [[0, 1], [24, 25], [42, 43]]


@both_feeds
@pytest.mark.parametrize("length", [1, 2, 9])
def test_one_thread_is_enough(kind, length):
    data = column(range(length))
    feed, batch = echo(kind, data, 2)
    config = v1.ConfigProto(
        device_count={"CPU": 2},
        allow_soft_placement=True,
        inter_op_parallelism_threads=1,
        use_per_session_threads=True,
    )
    with v1.Session(config=config) as sess:
        assert rows(feed.steps(sess, batch, data, shuffle=False)) == rows(batches(data, 2))


@both_feeds
def test_an_abandoned_or_failed_run_leaves_nothing_behind(kind):
    data = column(range(8))
    feed, batch = echo(kind, data, 2)
    failing = v1.check_numerics(batch["x"] / 0, "on purpose")
    with session(2) as sess:
        abandoned = feed.steps(sess, batch, data, shuffle=False)
        next(abandoned)
        assert rows(feed.steps(sess, batch, data, shuffle=False)) == rows(batches(data, 2))
        with pytest.raises(RuntimeError, match="another run"):
            next(abandoned)
        with pytest.raises(v1.errors.InvalidArgumentError):
            list(feed.steps(sess, failing, data))
        assert rows(feed.steps(sess, batch, data, shuffle=False)) == rows(batches(data, 2))


@both_feeds
def test_fetching_outside_steps_raises(kind):
    data = column(range(4))
    feed, batch = echo(kind, data, 2)
    with session(2) as sess:
        with pytest.raises(v1.errors.OpError, match="only_through_feed.steps|rows_cell"):
            sess.run(batch)
        seen = []
        for result in feed.steps(sess, batch, data, shuffle=False):
            seen.append(result)
            with pytest.raises(v1.errors.InvalidArgumentError, match="only_through_feed.steps"):
                sess.run(batch)
    assert rows(seen) == [[0, 1], [2, 3]]


@both_feeds
def test_takes_what_users_hold(kind, tmp_path):
    x, y = np.arange(10.0).reshape(5, 2), np.arange(5)
    feed, batch = echo(kind, {"x": x, "y": y}, 9, dtypes={"x": v1.float32, "y": "uint8"})
    np.savez(tmp_path / "all.npz", x=x, y=y, unused=[1])
    np.save(tmp_path / "x.npy", x)
    records = np.zeros(5, [("x", ">f8", 2), ("y", "i2")])
    records["x"], records["y"] = x, y
    forms = [
        {"x": x.tolist(), "y": [0.0, 1.0, 2.0, 3.0, 4.0], "unused": None},
        {"x": np.load(tmp_path / "x.npy", mmap_mode="r"), "y": range(5)},
        {"x": np.asfortranarray(x), "y": np.repeat(y, 2)[::2]},
        np.load(tmp_path / "all.npz"),
        records,
    ]
    with session(2) as sess:
        for form in forms:
            (got,) = feed.steps(sess, batch, form, shuffle=False)
            assert (got["x"].dtype, got["y"].dtype) == (np.float32, np.uint8)
            assert np.array_equal(got["x"], x) and np.array_equal(got["y"], y)


@both_feeds
def test_takes_frames_and_text(kind):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"x": [[1, 2], [3, 4], [5, 6]], "word": ["a", "bé", "c"]}, [7, 3, 5])
    feed, batch = echo(kind, frame, 3)
    with session(2) as sess:
        (got,) = feed.steps(sess, batch, frame, shuffle=False)
    assert got["x"].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert [word.decode() for word in got["word"]] == ["a", "bé", "c"]


GOOD = {"x": np.ones((3, 2), np.float32), "y": np.arange(3, dtype=np.int32)}


@both_feeds
def test_bad_data_is_named_before_any_step(kind):
    feed, batch = echo(kind, GOOD, 2)
    with session(2) as sess:
        for bad, message in [
            ({"x": GOOD["x"]}, "'y' is missing"),
            ({**GOOD, "y": [1, 2]}, "'y' has 2"),
            ({**GOOD, "x": np.ones((3, 5))}, "'x' has rows of shape"),
            ({**GOOD, "x": [[1, 2], [3], [4, 5]]}, "'x'"),
            ({**GOOD, "y": [0, 1, 2.5]}, "'y' holds 2.5 in row 2"),
            ({**GOOD, "y": [0, 1, np.nan]}, "'y' holds nan"),
            ({**GOOD, "y": [0, 1, 2**40]}, "'y' holds"),
            ({**GOOD, "y": np.array([0, 1, 2**32 - 1], np.uint32)}, "'y' holds"),
            ({**GOOD, "y": ["a", "b", "c"]}, "'y' holds"),
            ({**GOOD, "y": [0, None, 2]}, "'y' holds"),
            ({**GOOD, "x": np.full((3, 2), 1e300)}, "'x' holds"),
            ({**GOOD, "x": np.full((3, 2), 1j)}, "'x' holds complex"),
            ({"x": [], "y": []}, "no rows"),
            (GOOD["x"], "dict of arrays"),
        ]:
            with pytest.raises(ValueError, match=message):
                feed.steps(sess, batch, bad)
        assert len(list(feed.steps(sess, batch, GOOD))) == 2
    with pytest.raises(ValueError, match="batch_size"):
        kind(GOOD, 0, devices(1))
    with pytest.raises(ValueError, match="'z'"):
        kind(GOOD, 1, devices(1), dtypes={"z": "int8"})


def test_the_staging_area_is_on_the_cpu_and_fills_while_a_step_runs(graph):
    data = column(range(6))
    feed, batch = echo(mg.StagedFeed, data, 2, 1)
    put = next(op for op in graph.get_operations() if op.type == "Stage")
    assert put.device.endswith("CPU:0")
    with v1.device(put.device):
        waiting = v1.raw_ops.StageSize(dtypes=[v1.float64], shared_name=put.get_attr("shared_name"))
    with session(1) as sess:
        counts = [sess.run(waiting) for _ in feed.steps(sess, batch, data)]
    assert counts == ([1, 1, 0] if feed.devices == ["/cpu:0"] else [0, 0, 0])


@both_feeds
def test_the_gpu_route_carries_every_dtype(kind, monkeypatch):
    """The second staging area, and storage as words, run here on whatever devices there are."""
    monkeypatch.setattr(device_names, "is_gpu", lambda device: True)
    rng = np.random.RandomState(0)
    data = {
        f"{dtype} {len(shape)}": rng.randint(-99, 99, (7, *shape)).astype(dtype)
        for dtype in ["uint8", "int8", "int16", "int32", "int64", "bool", "float16", "float32"]
        for shape in [(), (3, 3)]
    }
    feed, batch = echo(kind, data, 3)
    with session(2) as sess:
        got = mg.concatenate(feed.steps(sess, batch, data, shuffle=False))
    for name, values in data.items():
        assert got[name].dtype == values.dtype and np.array_equal(got[name], values), name


def test_a_stream_is_taken_as_it_comes():
    def refilling():
        buffer = np.zeros(3)
        for length in (3, 1, 2):
            buffer[:] = length
            yield {"x": buffer[:length]}

    expected = [[3, 3, 3], [1], [2, 2]]
    feed, batch = echo(mg.StagedFeed, column([0]), 2)
    with session(2) as sess:
        assert rows(feed.steps(sess, batch, refilling, epochs=2)) == expected * 2
        assert rows(feed.steps(sess, batch, list(map(column, expected)), epochs=2)) == expected * 2
        with pytest.raises(ValueError, match="only once"):
            feed.steps(sess, batch, refilling(), epochs=2)
        with pytest.raises(ValueError, match="no batch"):
            list(feed.steps(sess, batch, []))
        with pytest.raises(ValueError, match="staged"):
            mg.ResidentFeed(column([0]), 2, devices(2)).steps(sess, batch, refilling)


@pytest.mark.skipif(IS_V1, reason="needs eager tf.data")
def test_a_datasets_numpy_iterator_is_a_stream():
    def dataset():
        return v1.data.Dataset.from_tensor_slices(column([1, 2, 3])).batch(2)

    with concurrent.futures.ThreadPoolExecutor(1) as eager:  # a new thread has no default graph
        stream = eager.submit(lambda: dataset().as_numpy_iterator()).result(60)
    feed, batch = echo(mg.StagedFeed, column([0]), 2)
    with session(2) as sess:
        assert rows(feed.steps(sess, batch, stream)) == [[1, 2], [3]]
        with pytest.raises(ValueError, match="not data on the host"):
            feed.steps(sess, batch, v1.data.make_one_shot_iterator(dataset()))


def test_a_stream_is_read_during_the_step_and_may_wait_for_its_result():
    asked_for_next, first_done = threading.Event(), threading.Event()

    def stream():
        yield column([1])
        asked_for_next.set()
        yield column([2 if first_done.wait(30) else -1])

    feed, batch = echo(mg.StagedFeed, column([0]), 1)
    overlapped = v1.py_func(lambda: asked_for_next.wait(30), [], v1.bool)
    with session(2) as sess:
        steps = feed.steps(sess, [batch["x"], overlapped], stream())
        assert next(steps)[1]
        first_done.set()
        assert next(steps)[0] == 2


@pytest.mark.parametrize(
    "third, error, message",
    [(KeyError("gone"), KeyError, "gone"), ({"y": [1]}, ValueError, "batch 3.*'x' is missing")],
)
def test_a_streams_error_follows_its_good_batches(third, error, message):
    def stream():
        yield from (column([1]), column([2]))
        if isinstance(third, Exception):
            raise third
        yield third

    feed, batch = echo(mg.StagedFeed, column([0]), 1)
    seen = []
    with session(2) as sess, pytest.raises(error, match=message):
        for result in feed.steps(sess, batch, stream()):
            seen.append(result)
    assert rows(seen) == [[1], [2]]
    assert not feed_threads()


def test_ctrl_c_leaves_no_thread():
    def interrupt(step):
        if step == 2:
            raise KeyboardInterrupt

    def endless():
        while True:
            yield column([1])

    feed, batch = echo(mg.StagedFeed, column([0]), 1)
    trainer = mg.Trainer(linear, sgd(), column([0]), 1, devices(2))
    with session(2) as sess:
        before = set(threading.enumerate())
        with pytest.raises(KeyboardInterrupt):
            for step, _ in enumerate(feed.steps(sess, batch, endless)):
                assert feed_threads()
                interrupt(step)
        assert not feed_threads()
        with pytest.raises(KeyboardInterrupt):
            trainer.fit(sess, endless, feed_dict=interrupt, progress=True)
        assert set(threading.enumerate()) <= before


def peak_bytes(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_bounded_for_streams_and_memory_maps(tmp_path):
    block = np.ones((64, 1024), np.float32)
    trainer = mg.Trainer(
        lambda s: linear({"x": v1.cast(s["x"], v1.float64)}), sgd(), {"x": block}, 64, devices(2)
    )
    np.save(tmp_path / "x.npy", np.ones((64 * 100, 1024)))  # float64, so it needs a cast too
    mapped = {"x": np.load(tmp_path / "x.npy", mmap_mode="r")}
    with session(2) as sess:
        for length in (20, 200):
            stream = ({"x": block.copy()} for _ in range(length))
            assert peak_bytes(lambda: trainer.fit(sess, stream)) < 16 * block.nbytes  # noqa: B023
        assert peak_bytes(lambda: trainer.fit(sess, mapped)) < mapped["x"].nbytes / 6


@pytest.mark.parametrize("faster", [0, 1])
def test_the_faster_thread_pool_is_kept(faster, monkeypatch):
    clock, used = [0.0], []
    monkeypatch.setattr("multigpu_tf._data.pools.time.perf_counter", lambda: clock[0])

    def prepare(pool):
        def call(values):
            clock[0] += 1e-4 if pool == faster else 3e-4
            used.append(pool)

        return call

    chooser = PoolChooser(prepare, usual_pool=0, serial_pool=1)
    for _ in range(400):
        chooser.run([], 1)
    assert used[200:].count(faster) >= 190
