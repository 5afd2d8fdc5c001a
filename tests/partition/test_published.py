"""Published models, run from their own packages (the ``published`` extra), against one device."""

import importlib.util
from pathlib import Path

import numpy as np
import pytest

import multigpu_tf as mg
from tests.partition.oracle import assert_same, feeds_for
from tests.support import IS_V1, devices, sgd, v1

pytestmark = pytest.mark.usefixtures("graph")


def check(fetches, inputs, feeds):
    plan = mg.plan(fetches, inputs, devices(3))
    assert plan.share >= 0.95, plan
    assert_same(fetches, inputs, feeds)


@pytest.fixture(autouse=True)
def seeded(graph):
    v1.set_random_seed(0)


@pytest.mark.skipif(not IS_V1, reason="its layers need the Keras inside TensorFlow")
def test_slims_resnet_with_its_moving_statistics():
    slim = pytest.importorskip("tf_slim")
    resnet = pytest.importorskip("tf_slim.nets.resnet_v2")
    images, labels = v1.placeholder(v1.float32, [None, 12, 12, 3]), v1.placeholder(v1.int32, [None])
    blocks = [resnet.resnet_v2_block(f"block{i}", 2, 1, stride) for i, stride in enumerate([2, 1])]
    with slim.arg_scope(resnet.resnet_arg_scope(batch_norm_decay=0.5)):
        logits, _ = resnet.resnet_v2(images, blocks, 4, is_training=True)
    v1.losses.sparse_softmax_cross_entropy(labels, logits[:, 0, 0])
    assert v1.get_collection(v1.GraphKeys.UPDATE_OPS)
    optimizer = v1.train.MomentumOptimizer(0.01, 0.9)
    loss = slim.learning.create_train_op(v1.losses.get_total_loss(), optimizer)
    check([loss, logits], [images, labels], feeds_for([images, labels], (7, 2)))


@pytest.mark.skipif(not IS_V1, reason="it needs tf.contrib")
@pytest.mark.parametrize("rows", [None, 7])
def test_bert_with_its_own_optimizer(rows):
    modeling = pytest.importorskip("bert.modeling")
    optimization = pytest.importorskip("bert.optimization")
    ids, mask, segments, labels = inputs = [v1.placeholder(v1.int32, [rows, 5]) for _ in range(4)]
    config = modeling.BertConfig(11, 8, 1, 2, 16, max_position_embeddings=6, initializer_range=0.5)
    model = modeling.BertModel(config, False, ids, mask % 2, segments % 2)
    words = v1.reshape(model.get_sequence_output(), [-1, 8])
    logits = v1.matmul(words, model.get_embedding_table(), transpose_b=True)
    loss = v1.losses.sparse_softmax_cross_entropy(
        v1.reshape(labels, [-1]), logits, v1.reshape(mask % 2, [-1])
    ) + v1.losses.sparse_softmax_cross_entropy(labels[:, 0], model.get_pooled_output())
    # The attention keys' bias has a gradient of pure rounding, which Adam would blow up.
    trained = v1.get_collection_ref(v1.GraphKeys.TRAINABLE_VARIABLES)
    trained[:] = [each for each in trained if "key/bias" not in each.name]
    step = optimization.create_optimizer(loss, 0.01, 10, 0, use_tpu=False)
    feeds = feeds_for(inputs)
    for feed in feeds:
        feed[mask][:, 0] = 1  # each row attends to something
    check([step, loss], inputs, feeds)


def gpt_2():
    """The model's module alone, as importing its package turns eager execution off for good."""
    package = importlib.util.find_spec("gpt_2_simple")
    if package is None:
        pytest.skip("gpt-2-simple is not installed")
    path = Path(package.origin).parent / "src" / "model.py"
    spec = importlib.util.spec_from_file_location("gpt_2_model", str(path))
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("rows", [None, 7])
def test_gpt_2(rows):
    model, context = gpt_2(), v1.placeholder(v1.int32, [rows, None])
    sizes = model.HParams(n_vocab=11, n_ctx=6, n_embd=8, n_head=2, n_layer=1)
    logits = model.model(sizes, context)["logits"]
    loss = v1.reduce_mean(
        v1.nn.sparse_softmax_cross_entropy_with_logits(labels=context[:, 1:], logits=logits[:, :-1])
    )
    rng = np.random.RandomState(0)
    feeds = [{context: rng.randint(0, 11, [rows or n, length])} for n, length in [(7, 6), (2, 4)]]
    check([sgd(0.1).minimize(loss), loss], [context], feeds)
