"""launch, on a real local Ray. Each driver is a process of its own, as Ray leaves state behind."""

import os
import signal
import sys

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multigpu_tf as mg
from multigpu_tf import distributed
from multigpu_tf.distributed._launch import _explain, _Report
from tests.distributed.ranks import Ranks
from tests.distributed.test_docs import run_page
from tests.distributed.test_join import listeners, on_loopback_only
from tests.distributed.test_training import adam, global_batches, parts_of
from tests.doc_examples import ROOT
from tests.local_ray import quiet_ray_environment
from tests.support import assert_same_weights, mlp, train_plainly, v1

PARTS = parts_of(32, 27)


def in_driver(function, tmp_path):
    pytest.importorskip("ray.train")
    with Ranks(1) as driver:
        driver.start(call_quietly, function, tmp_path)
        outcome = driver.outcome(0, patience=280)
    if isinstance(outcome, BaseException):
        raise outcome
    return outcome


def call_quietly(_, function, tmp_path):
    os.environ.update(quiet_ray_environment(tmp_path), PYTHONPATH=str(ROOT))
    os.environ.pop("RAY_ADDRESS", None)
    os.chdir(tmp_path)
    return function()


def train_and_die_once(group):
    def feed_dict(step):
        if step == 5 and group.rank == 1 and not os.path.exists("killed"):
            open("killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)

    with v1.Graph().as_default():
        trainer = mg.Trainer(mlp, adam(), PARTS[0], 8, group=group, feed="staged")
        with group.session() as sess:
            sess.run(v1.global_variables_initializer())
            files = dict(checkpoint_dir="saved", checkpoint_every=2, resume=True)
            history = trainer.fit(sess, PARTS[group.rank], 2, seed=1, feed_dict=feed_dict, **files)
            return group.rank, history.steps, mg.get_weights(sess), listeners()


def launch_with_a_restart():
    import ray

    handler = signal.getsignal(signal.SIGINT)
    results = distributed.launch(train_and_die_once, 2, devices=2, max_failures=1, timeout=120)
    assert not ray.is_initialized() and signal.getsignal(signal.SIGINT) is handler
    return results


def test_a_worker_killed_in_mid_epoch_is_restarted(tmp_path):
    results = in_driver(launch_with_a_restart, tmp_path)
    unbroken = train_plainly(mlp, adam(), global_batches(PARTS, 8, 2, 1))
    assert (tmp_path / "killed").exists()
    for expected_rank, (rank, steps, weights, ports) in enumerate(results):
        # The second attempt began at the checkpoint of step 4, of 8 in the first epoch.
        assert (rank, steps) == (expected_rank, 12)
        assert_same_weights(weights, unbroken)
        assert ports and on_loopback_only(ports)


def launch_on_a_cluster():
    """A cluster that outlives each launch, with GPUs that exist only in Ray's books."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "num_gpus": 4})

    def fail(group):
        reserved = group.allgather([int(gpu) for gpu in ray.get_gpu_ids()])
        if group.rank == 1:
            raise KeyError(sorted(gpu for gpus in reserved for gpu in gpus.tolist()))
        group.barrier()

    try:
        with pytest.raises(RuntimeError) as caught:
            distributed.launch(fail, 2, devices=2, address=cluster.address, timeout=120)
        os.environ["RAY_ADDRESS"] = cluster.address
        return str(caught.value), caught.value.__cause__, run_page(with_ray=True)["results"]
    finally:
        cluster.shutdown()


def test_a_given_cluster_a_workers_exception_and_the_documented_example(tmp_path):
    message, cause, results = in_driver(launch_on_a_cluster, tmp_path)
    assert message.startswith("rank 1 failed") and "Traceback" in message and "in fail" in message
    assert isinstance(cause, KeyError) and cause.args == ([0, 1, 2, 3],)
    assert_allclose(results[0], [1, 2, 3], atol=0.01)
    assert_array_equal(*results)


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(work=None), "work must be a function"),
        (dict(workers=0), "workers must be"),
        (dict(max_failures=-1), "max_failures must be"),
        (dict(timeout=None), "timeout must be"),
        (dict(devices=["first"]), "not a device name"),
    ],
)
def test_bad_arguments_raise_before_ray_starts(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        distributed.launch(**{"work": print, **arguments})


def test_without_ray_the_error_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[ray\]"'):
        distributed.launch(print)


def test_the_first_failure_is_reported_not_those_that_followed():
    error = Exception("as Ray Train raises it")
    error.worker_failures = {0: OSError(), 1: OSError()}
    echo, own = _Report("echo", 0, b"", "rank 1 was lost"), _Report("error", 1, b"", "its trace")
    assert str(_explain(error, [echo])[0]).startswith("rank 1 died")
    assert str(_explain(error, [echo, own])[0]) == "rank 1 failed:\nits trace"
