"""In every example, the forward and backward passes keep the rows on the towers."""

from functools import partial

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf.examples import classify, gan, language_model, pinn
from multigpu_tf.examples.ppo._learner import example_batch, ppo_loss
from multigpu_tf.examples.ppo._policy import Policy
from tests.examples.test_offline_losses import ALGORITHMS
from tests.support import devices, placeholders, v1


def like(batch):
    return lambda: placeholders(batch)


def zeros(*shape, dtype=np.float32):
    return np.zeros((1, *shape), dtype)


def ppo(policy, *shape):
    tower = partial(ppo_loss, policy=policy, clip=0.2, entropy_weight=0.1, kl_weight=0.3)
    return tower, like(example_batch(policy, np.zeros(shape), sequence_length=4))


IMAGES = {"image": zeros(8, 8, dtype=np.uint8), "label": zeros(dtype=np.int32)}
WORDS = language_model._rows(np.arange(100), batch_size=1)
EXAMPLES = {
    "mlp": (partial(classify._tower, "mlp"), like(IMAGES)),
    "cnn": (partial(classify._tower, "cnn"), like(IMAGES)),
    "gan": (gan._tower, like({"real": zeros(64)})),
    "pinn": (pinn._tower, like(pinn._training_points(16, seed=0))),
    "language model": (
        language_model._tower,
        like({**WORDS, "memory": zeros(96), "hidden": zeros(96)}),
    ),
    "ppo": ppo(Policy([3], 2), 4),
    "ppo, recurrent on images": ppo(Policy([3], 0, recurrent=True), 12, 10, 2),
    **{name: (each.tower, like(each.example())) for name, each in ALGORITHMS.items()},
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_no_product_stays_on_one_device(graph, name, monkeypatch):
    monkeypatch.setattr("multigpu_tf._model.context.is_training", lambda: True)
    tower, inputs = EXAMPLES[name]
    batch = inputs()
    outputs = tower(batch)
    means = [getattr(each, "value", each) for each in outputs.values()]
    losses = [v1.reduce_mean(each) for each in means if v1.is_tensor(each)]
    gradients = [
        each for each in v1.gradients(losses, v1.trainable_variables()) if each is not None
    ]
    plan = mg.plan(gradients, batch, devices(2))
    assert plan.product_share == 1 and plan.share > 0.9, plan
