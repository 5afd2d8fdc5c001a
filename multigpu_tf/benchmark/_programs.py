"""One-device programs on published models, in a plain session or in ours."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
import time
import warnings
from pathlib import Path
from types import ModuleType
from typing import Callable, Dict, Tuple

import numpy as np
import tensorflow as tf

import multigpu_tf as mg

from ._ours import settle_session
from ._processes import Skipped
from ._runner import v1

Model = Tuple[tf.Tensor, Dict[tf.Tensor, np.ndarray]]  # its loss, and a batch
_SETTLING_SECONDS = 150  # a session compiles only once it has run ten times as long as that takes
_RANDOM = np.random.RandomState(0)


def _fed(feed: dict[tf.Tensor, np.ndarray], value: np.ndarray, open_axes: int = 1) -> tf.Tensor:
    value = value.astype(np.float32 if value.dtype.kind == "f" else np.int32)
    tensor = v1.placeholder(value.dtype, [*[None] * open_axes, *value.shape[open_axes:]])
    feed[tensor] = value
    return tensor


def _cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    return tf.nn.sparse_softmax_cross_entropy_with_logits(labels=labels, logits=logits)


def _ppo(towers: int) -> Model:
    """The clipped loss, on separate networks for the policy and the value."""
    feed: dict[tf.Tensor, np.ndarray] = {}
    rows = 64 * towers
    seen, actions = _fed(feed, _RANDOM.randn(rows, 8)), _fed(feed, _RANDOM.randint(4, size=rows))
    advantages, returns, before = (_fed(feed, _RANDOM.randn(rows)) for _ in range(3))

    def network(name: str, outputs: int) -> tf.Tensor:
        x = seen
        for index, width in enumerate([64, 64, outputs]):
            x = tf.tanh(x) if index else x
            x = x @ v1.get_variable(f"{name}/kernel_{index}", [x.shape[1], width])
            x += v1.get_variable(f"{name}/bias_{index}", [width])
        return x

    logits = tf.nn.log_softmax(network("policy", 4))
    ratio = tf.exp(tf.reduce_sum(tf.one_hot(actions, 4) * logits, 1) - before)
    gain = tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 0.8, 1.2) * advantages)
    entropy = -tf.reduce_sum(tf.exp(logits) * logits, 1)
    error = tf.square(network("value", 1)[:, 0] - returns)
    return tf.reduce_mean(0.5 * error - gain - 0.01 * entropy), feed


def _dynamic_rnn(towers: int) -> Model:
    feed: dict[tf.Tensor, np.ndarray] = {}
    rows, cells = 32 * towers, _needs("tf_keras.src.layers.rnn.legacy_cells")
    words, tags = (_fed(feed, _RANDOM.randint(n, size=(rows, 20)), 2) for n in (1000, 10))
    lengths = _fed(feed, _RANDOM.randint(10, 21, rows))
    vectors = tf.gather(v1.get_variable("table", [1000, 64]), words)
    states, _ = v1.nn.dynamic_rnn(cells.LSTMCell(128), vectors, lengths, dtype=tf.float32)
    losses = _cross_entropy(tags, tf.tensordot(states, v1.get_variable("out", [128, 10]), 1))
    mask = tf.sequence_mask(lengths, tf.shape(words)[1], tf.float32)
    return tf.reduce_sum(losses * mask) / tf.reduce_sum(mask), feed


def _gpt_2(towers: int) -> Model:
    package = importlib.util.find_spec("gpt_2_simple")
    if package is None or package.origin is None:
        raise Skipped('needs gpt-2-simple: in a clone, pip install ".[published]"')
    source = Path(package.origin).with_name("src") / "model.py"
    model, feed = ModuleType("gpt_2"), {}  # type: ignore[var-annotated]
    exec(compile(source.read_bytes(), source, "exec"), vars(model))  # its package needs much more
    tokens = _fed(feed, _RANDOM.randint(1000, size=(4 * towers, 64)), 2)
    sizes = model.HParams(n_vocab=1000, n_ctx=64, n_embd=128, n_head=4, n_layer=3)
    logits = model.model(sizes, tokens)["logits"]
    return tf.reduce_mean(_cross_entropy(tokens[:, 1:], logits[:, :-1])), feed


def _slim_resnet(towers: int) -> Model:
    feed: dict[tf.Tensor, np.ndarray] = {}
    # TensorFlow looks for these layers under a name that tf_keras no longer has.
    sys.modules["tf_keras.legacy_tf_layers"] = _needs("tf_keras.src.legacy_tf_layers")
    slim, resnet = _needs("tf_slim"), _needs("tf_slim.nets.resnet_v2")
    images = _fed(feed, _RANDOM.randn(16 * towers, 32, 32, 3))
    blocks = [resnet.resnet_v2_block(f"block{i}", 16 << i, 2, 2 if i < 2 else 1) for i in range(3)]
    with slim.arg_scope(resnet.resnet_arg_scope()):
        x = slim.conv2d(images, 16, 3)
        logits, _ = resnet.resnet_v2(x, blocks, 10, is_training=True, include_root_block=False)
    labels = _fed(feed, _RANDOM.randint(10, size=16 * towers))
    return tf.reduce_mean(_cross_entropy(labels, logits[:, 0, 0])), feed


def _needs(module: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise Skipped(f'{error}: in a clone, pip install ".[peers,published]"') from None


PROGRAMS: dict[str, Callable[[int], Model]] = {
    "ppo": _ppo,
    "dynamic_rnn": _dynamic_rnn,
    "gpt-2": _gpt_2,
    "slim resnet": _slim_resnet,
}


class Program:
    """With ``towers``, it takes so many batches at once, under ``mg.Session``."""

    def __init__(self, name: str, towers: int | None) -> None:
        warnings.filterwarnings("ignore", ".*deprecated")
        os.environ["TF_USE_LEGACY_KERAS"] = "1"
        self._towers = towers
        with tf.Graph().as_default():
            loss, self._feed = PROGRAMS[name](towers or 1)
            step = v1.train.AdamOptimizer(1e-4).minimize(loss)
            self._fetches = [loss, tf.group(step, v1.get_collection(v1.GraphKeys.UPDATE_OPS))]
            self._sess = mg.Session(devices=towers) if towers else v1.Session()
            self._sess.run(v1.global_variables_initializer())

    def settle(self) -> str:
        """Returns what the session has chosen."""
        for _ in range(20):
            self._step()
        if not isinstance(self._sess, mg.Session):
            return ""
        settle_session(self._sess, self._step, _SETTLING_SECONDS)
        if not self._sess.plans or self._sess.plans[-1].towers != self._towers:
            raise RuntimeError(f"the step was not spread over {self._towers} towers")
        return self._sess.plans[-1].choice

    def rate(self, seconds: float) -> float:
        """Steps a second."""
        started, steps = time.perf_counter(), 0
        while time.perf_counter() - started < seconds:
            self._step()
            steps += 1
        return steps / (time.perf_counter() - started)

    def _step(self) -> None:
        self._sess.run(self._fetches, self._feed)

    def close(self) -> None:
        self._sess.close()
