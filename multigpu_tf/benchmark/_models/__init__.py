"""The models, by name.

The process that directs a race reads their sizes, and must not load TensorFlow. So a model imports
it only inside the methods that build ops.
"""

from __future__ import annotations

from .model import Model
from .plain import Cnn, Perceptron
from .recommender import Recommender
from .resnet import ResNet
from .sequences import Lstm, Transformer

MODELS: dict[str, Model] = {
    "policy": Perceptron((23,), 5, "tanh", width=64, batch_size=128, steps=64),
    "mlp": Perceptron((784,), 10, "relu", width=512, batch_size=256, steps=16),
    "cnn": Cnn((28, 28, 1), 10, width=16, batch_size=128, steps=8),
    "resnet": ResNet((16, 16, 3), 10, blocks=(2, 2, 2), width=16, batch_size=32, steps=8),
    "transformer": Transformer(32, 1000, layers=2, width=128, batch_size=16, steps=8),
    "lstm": Lstm(20, 1000, width=256, batch_size=32, steps=8),
    "recommender": Recommender(1_000_000, history=16, width=16, batch_size=1024, steps=16),
    "resnet50": ResNet(
        (224, 224, 3), 1000, blocks=(3, 4, 6, 3), imagenet=True, width=64, batch_size=64, steps=2
    ),
}
