import numpy as np
import pytest

from multigpu_tf.benchmark._workloads import Workload


@pytest.mark.parametrize(
    ("model", "batch_size", "kernels"),
    [
        ("policy", 128, [(23, 64), (64, 64), (64, 5)]),
        ("mlp", 256, [(784, 512), (512, 512), (512, 10)]),
        ("cnn", 128, [(3, 3, 1, 16), (3, 3, 16, 32), (1568, 10)]),
    ],
)
def test_the_models_have_their_documented_shapes(model, batch_size, kernels):
    workload = Workload.named(model)
    assert workload.batch_size == batch_size
    assert [weight.shape for weight in workload.initial_weights()[::2]] == kernels


def test_flops_count_the_forward_and_backward_products():
    assert Workload.named("policy").flops_per_example() == 4 * 23 * 64 + 6 * 64 * 64 + 6 * 64 * 5
    cnn = 4 * (28 * 28 * 9 * 2) + 6 * (14 * 14 * 9 * 2 * 4) + 6 * (7 * 7 * 4 * 10)
    assert Workload.named("cnn", width=2).flops_per_example() == cnn


def test_shards_hold_every_row_once_and_last_equally_long():
    workload = Workload.named("policy", batch_size=10, steps=7)
    shards = workload.shard_data(3)
    assert workload.shard_sizes(3) == [4, 3, 3]
    assert [len(shard["y"]) for shard in shards] == [28, 21, 21]
    for name, column in workload.data().items():
        np.testing.assert_array_equal(np.concatenate([shard[name] for shard in shards]), column)


def test_resnet50_has_the_published_size():
    workload = Workload.named("resnet50")
    assert sum(np.prod(parameter.shape) for parameter in workload.parameters()) == 25_557_032
    multiplies = sum(parameter.flops for parameter in workload.parameters()) / 2
    assert multiplies == pytest.approx(4.09e9, rel=0.001)


def test_the_recommenders_ids_repeat_and_cover_its_million_rows():
    workload = Workload.named("recommender")
    assert [table.shape for table in workload.tables()] == [(1_000_000, 16)] * 2
    users = workload.data()["x"][: workload.batch_size, 0]
    assert 0 <= users.min() and 990_000 < users.max() < 1_000_000
    assert 0.5 < len(set(users)) / len(users) < 0.9
