"""launch, on a real local Ray. Each driver is a process of its own, as Ray leaves state behind."""

import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from numpy.testing import assert_allclose, assert_array_equal

import multigpu_tf as mg
from multigpu_tf import distributed
from multigpu_tf.distributed import _ray
from multigpu_tf.distributed._launch import _explain, _Report
from tests.distributed.ranks import Ranks
from tests.distributed.test_closed import from_outside
from tests.distributed.test_docs import run_page
from tests.distributed.test_join import listeners, on_loopback_only
from tests.distributed.test_launchers import SLOW
from tests.distributed.test_training import adam, global_batches, parts_of, start
from tests.doc_examples import ROOT
from tests.local_ray import quiet_ray_environment
from tests.support import assert_same_weights, batches, mlp, train_plainly, v1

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
    # One process less for each attempt, and no two-second pauses.
    os.environ.update(
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0", RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.5"
    )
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
            return group.rank, history.steps, mg.get_weights(sess), listeners(), from_outside()


def launch_with_a_restart():
    """The documented example, with more work ahead of its own: each launch takes a minute."""
    import ray

    def launch(work, **options):
        return real(lambda it: (train_and_die_once(it), work(it)), **options, timeout=120)

    real, handler = distributed.launch, signal.getsignal(signal.SIGINT)
    with mock.patch.object(distributed, "launch", launch):
        results = run_page(with_ray=True)["results"]
    assert not ray.is_initialized() and signal.getsignal(signal.SIGINT) is handler
    return results


def test_the_documented_example_and_a_worker_killed_in_mid_epoch(tmp_path):
    results, documented = zip(*in_driver(launch_with_a_restart, tmp_path))
    assert_allclose(documented[0], [1, 2, 3], atol=0.01)
    assert_array_equal(*documented)
    unbroken = train_plainly(mlp, adam(), global_batches(PARTS, 8, 2, 1))
    assert (tmp_path / "killed").exists()
    for expected_rank, (rank, steps, weights, ports, is_open) in enumerate(results):
        # The second attempt began at the checkpoint of step 4, of 8 in the first epoch.
        assert (rank, steps) == (expected_rank, 12)
        assert_same_weights(weights, unbroken)
        assert ports and on_loopback_only(ports) and not is_open


def call_a_local_ray():
    """Whether a process with the token gets an answer, and one without."""
    import ray

    code = "import sys, ray; ray._raylet.GcsClient(sys.argv[1]).internal_kv_keys(b'', None, 20)"
    with _ray.connected(None, 1):
        command = [sys.executable, "-c", code, ray.get_runtime_context().gcs_address]
        without = {name: value for name, value in os.environ.items() if "RAY_AUTH" not in name}
        calls = [
            subprocess.run(command, env=env, capture_output=True, timeout=120)
            for env in (None, without)
        ]
    assert "RAY_AUTH_TOKEN" not in os.environ
    return [(call.returncode == 0, b"uthentic" in call.stderr) for call in calls]


def test_a_local_ray_answers_no_stranger(tmp_path):
    assert in_driver(call_a_local_ray, tmp_path) == [(True, False), (False, True)]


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
        with _ray.connected(None, 2) as local:
            assert not local and ray.cluster_resources()["GPU"] == 4
        return str(caught.value), caught.value.__cause__
    finally:
        cluster.shutdown()


@pytest.mark.slow
def test_a_given_cluster_and_a_workers_exception(tmp_path):
    message, cause = in_driver(launch_on_a_cluster, tmp_path)
    assert message.startswith("rank 1 failed") and "Traceback" in message and "in fail" in message
    assert isinstance(cause, KeyError) and cause.args == ([0, 1, 2, 3],)


def launch_and_lose_a_node():
    """Of three nodes, one is killed. In the next attempt a worker gets SIGTERM."""
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1})
    doomed = [cluster.add_node(num_cpus=1) for _ in range(2)][-1]
    doomed_id, raylet = doomed.node_id, doomed.all_processes["raylet"][0].process.pid

    def work(group):
        def feed_dict(step):
            if step == 5 and ray.get_runtime_context().get_node_id() == doomed_id:
                os.kill(raylet, signal.SIGKILL)
                os.kill(os.getpid(), signal.SIGKILL)
            if step == 5 and group.size == 2 and group.rank == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(1)

        if group.rank == 0:
            with open("sizes", "a") as sizes:
                sizes.write(str(group.size))
        with v1.Graph().as_default():
            trainer = mg.Trainer(mlp, adam(), PARTS[0], 4, group=group)
            with start(group) as sess:
                files = dict(checkpoint_dir="saved", checkpoint_every=4, resume=True)
                options = dict(seed=1, feed_dict=feed_dict, shared_data=True)
                history = trainer.fit(sess, PARTS[0], 2, **options, **files)
                return history.steps, mg.get_weights(sess)

    try:
        options = dict(address=cluster.address, max_failures=1, timeout=120)
        results = distributed.launch(work, (2, 4), ["/cpu:0"], **options)
        with pytest.raises(RuntimeError, match=r"room for 2 worker.*the least is 3"):
            distributed.launch(work, (3, 4), ["/cpu:0"], address=cluster.address, timeout=8)
        return results
    finally:
        cluster.shutdown()


@SLOW
def test_an_elastic_launch_goes_on_without_a_killed_node_and_saves_on_sigterm(tmp_path):
    results = in_driver(launch_and_lose_a_node, tmp_path)
    assert (tmp_path / "sizes").read_text() == "322" and len(results) == 2
    for steps, weights in results:
        assert 16 - steps in (6, 7)  # where the signal stopped it; checkpoints were due at 4 and 8
        assert_same_weights(weights, train_plainly(mlp, adam(), batches(PARTS[0], 4, 2, 1)))


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(work=None), "work must be a function"),
        (dict(workers=0), "workers must be"),
        (dict(workers=(3, 2)), "the most of the workers must be"),
        (dict(workers=(1, 2, 3)), r"a number or \(least, most\)"),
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


def test_an_old_ray_is_named_and_the_advice_would_upgrade_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(__version__="2.50.1"))
    with pytest.raises(ImportError, match=r"2\.52 or later \(found Ray 2\.50\.1\)"):
        distributed.launch(print)
    assert '"ray": ["ray[train]>=2.52"]' in (ROOT / "setup.py").read_text(encoding="utf-8")


@pytest.mark.parametrize("max_failures", [0, 2])
def test_preemptions_restart_the_workers_no_more_often_than_asked(max_failures):
    pytest.importorskip("ray.train.v2.api.preemption")
    from ray.train.v2._internal.execution.failure_handling import create_failure_policy
    from ray.train.v2.api.exceptions import PreemptionError

    policy = create_failure_policy(_ray.failure_config(max_failures, 60))
    preemption = PreemptionError.__new__(PreemptionError)
    decisions = [policy.make_decision(preemption).name for _ in range(max_failures + 1)]
    assert decisions == ["RETRY"] * max_failures + ["RAISE"]


@pytest.mark.parametrize(
    "kinds, devices, expected",
    [
        ([(0, 5), (8, 1)], 2, 2),
        ([(8, 1)], None, 4),
        ([(8, -1)], None, 8),
        ([(8, 1)], ["/cpu:0"], 0),
        (None, ["/gpu:0", "/gpu:1"], 2),
        ([(8, 0), (0, 5)], 2, "warning"),
        (None, 2, "warning"),
    ],
)
def test_an_autoscaler_is_asked_for_gpus(monkeypatch, caplog, kinds, devices, expected):
    """``kinds`` gives the GPUs and the greatest number of each kind of node that it can start."""
    ray = pytest.importorskip("ray")
    from ray._private.state import state
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    groups = [dict(resources={"GPU": gpus}, max_count=most) for gpus, most in kinds or []]
    config = kinds and ClusterConfig(node_group_configs=groups)
    monkeypatch.setattr(state, "get_cluster_config", lambda: config)
    monkeypatch.setattr(ray, "nodes", lambda: [{"Alive": True, "Resources": {"CPU": 4}}])
    gpus = _ray.gpus_to_reserve(devices, 2, fixed=False)
    assert (gpus, "run on CPUs" in caplog.text) == (
        (0, True) if expected == "warning" else (expected, False)
    )


def test_the_first_failure_is_reported_not_those_that_followed():
    error = Exception("as Ray Train raises it")
    error.worker_failures = {0: OSError(), 1: OSError()}
    echo, own = _Report("echo", 0, b"", "rank 1 was lost"), _Report("error", 1, b"", "its trace")
    assert str(_explain(error, [echo])[0]).startswith("rank 1 died")
    assert str(_explain(error, [echo, own])[0]) == "rank 1 failed:\nits trace"
