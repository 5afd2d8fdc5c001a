"""join(communication=). NCCL itself does not run here: its graph does, with a ring in its place."""

import logging
import os
from unittest import mock

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf import distributed
from multigpu_tf._tf import walk
from multigpu_tf.distributed import _collectives, _communication
from tests.distributed.ranks import TWO_CPUS, Ranks
from tests.distributed.test_training import adam, check_fit, parts_of
from tests.support import GPUS, mlp, v1, weight


def fall_back(rank, address):
    meeting = dict(address=address, rank=rank, size=2)
    with pytest.raises(ValueError, match="communication: rank 1 asks for 'nccl'"):
        with distributed.join(TWO_CPUS, communication=["auto", "nccl"][rank], **meeting):
            pass
    with mock.patch.object(logging.getLogger("multigpu_tf"), "warning") as warning:
        with distributed.join(TWO_CPUS, communication="nccl", **meeting) as group:
            with v1.Graph().as_default():
                check_fit(group, mlp, parts_of(4, 4))
    (message, *values), _ = warning.call_args_list[0]
    return message % tuple(values)


def test_without_gpus_nccl_gives_way_to_the_ring_and_says_so():
    with Ranks(2) as ranks:
        for message in ranks.run(fall_back, ranks.address):
            assert "rank 0 cannot use NCCL, as its first device is not a GPU" in message


def test_the_choice(monkeypatch, caplog):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(_communication, "_has_cuda", lambda: True)
    able = _communication.offer("nccl", "/gpu:0")
    others = [_communication.offer(name, "/gpu:0") for name in ("auto", "ring")]
    assert not _communication.agree_on_nccl(others, one_host=True)
    assert _communication.agree_on_nccl([able, able], one_host=False)
    assert not os.environ and not caplog.text
    assert _communication.agree_on_nccl([able, able], one_host=True)
    assert os.environ == {"NCCL_SOCKET_IFNAME": "lo"}
    monkeypatch.setattr(_communication, "_has_cuda", lambda: False)
    assert not _communication.agree_on_nccl([able, _communication.offer("nccl", "/gpu:0")], False)
    assert "rank 1 cannot use NCCL, as it has no CUDA" in caplog.text
    with pytest.raises(ValueError, match="communication must be one of"):
        distributed.join(communication="mpi")


def with_a_table(shard):
    rows = v1.gather(weight("table", [20_000, 2]), shard["id"])
    return v1.reduce_mean(v1.square(rows * weight("scale", [2]) - 1))


def two_dtypes(shard):
    narrow = v1.cast(shard["x"], v1.float32) * weight("narrow", [], np.float32)
    return with_a_table(shard) + v1.cast(v1.reduce_mean(v1.sin(narrow)), v1.float64)


def run_on_gpus(rank, address):
    patch = mock.patch.object
    meeting = dict(address=address, rank=rank, size=2, communication="nccl")
    with patch(_communication, "_has_cuda", lambda: True), distributed.join(2, **meeting) as group:
        with v1.Graph().as_default() as graph:
            data = {name: v1.constant(values) for name, values in parts_of(4)[0].items()}
            adam().apply_gradients(mg.Towers(two_dtypes, data, group=group).gradients())
        first, second = [
            op
            for op in graph.get_operations()
            if op.type == "CollectiveReduceV2" and op.get_attr("communication_hint") == b"nccl"
        ]
        assert first.device == second.device == group.devices[0]
        assert first in walk.ancestors([second])
        for op in (first, second):
            assert op.inputs[0].device == group.devices[0]
            assert {reader.device for reader in op.outputs[0].consumers()} == {group.devices[0]}

        with v1.Graph().as_default(), pytest.raises(ValueError, match="NCCL cannot add bfloat16"):
            mg.Trainer(mlp, adam(), parts_of(4)[0], 4, group=group, compress="bfloat16")

        with patch(_collectives, "nccl_sum", lambda team, _, x: _collectives.all_sum(team, x)):
            with v1.Graph().as_default():
                check_fit(group.subgroup(2), with_a_table, parts_of(19, 10))


@pytest.mark.skipif(GPUS < 4, reason="needs four GPUs")
def test_with_nccl_the_gradients_stay_on_the_gpus():
    with Ranks(2) as ranks:
        ranks.run(run_on_gpus, ranks.address)
