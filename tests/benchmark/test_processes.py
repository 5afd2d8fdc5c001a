import contextlib
import multiprocessing
import os

import pytest

from multigpu_tf.benchmark._processes import Failed, Remote, run_apart
from multigpu_tf.benchmark._race import Race
from multigpu_tf.benchmark._real_scaling import usable_cores
from multigpu_tf.benchmark._workloads import Workload

FOR_EVER = 10**9


@pytest.fixture
def runner():
    """A ready runner and its process, which must be gone once it is closed."""
    others = set(multiprocessing.active_children())
    arguments = {"workload": Workload("policy", 2, 2, 1), "towers": 1}
    with contextlib.closing(Remote("_peers.feed_dict.FeedDictLoop", [arguments], 200)) as remote:
        (process,) = set(multiprocessing.active_children()) - others
        remote.wait()
        yield remote, process
    assert not process.is_alive()


def test_a_stuck_process_is_given_up(runner):
    remote, _ = runner
    remote.timeout = 0.1
    with pytest.raises(Failed, match="no answer in 0.1 seconds"):
        remote.call("train", FOR_EVER)


def test_a_dead_process_is_reported(runner):
    remote, process = runner
    remote.send("train", FOR_EVER)
    process.kill()
    with pytest.raises(Failed, match="died with exit code -9"):
        remote.wait()


@pytest.mark.skipif(len(usable_cores()) < 2, reason="pins one core of several")
def test_every_thread_of_a_pinned_runner_stays_on_its_core():
    others, core = set(multiprocessing.active_children()), usable_cores()[-1]
    race = Race(Workload("policy", 2, 2, 1), 1, 1, 1, 1, 200, cores=[core])
    with contextlib.closing(race.start("_peers.feed_dict.FeedDictLoop", {})) as remote:
        (process,) = set(multiprocessing.active_children()) - others
        remote.wait()
        threads = os.listdir(f"/proc/{process.pid}/task")
        assert len(threads) > 1
        assert all(os.sched_getaffinity(int(thread)) == {core} for thread in threads)


def test_an_error_arrives_with_its_traceback():
    with pytest.raises(Failed, match=r"(?s)in summarize.*ValueError: cannot read the timeline"):
        run_apart("_traces.summarize", 200, path="no such file")
