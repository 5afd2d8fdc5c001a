"""Published programs, from their own packages, end at their unported weights under ``enable``."""

import json
import re

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._session.settings import usage
from tests.keras.versions import load
from tests.partition.oracle import assert_close, normal
from tests.session.launching import launch, python
from tests.support import IS_V1, devices, v1

needs_1 = pytest.mark.skipif(not IS_V1, reason="it needs TensorFlow 1")
X, Y = normal(44, 5).astype(np.float32), np.arange(44) % 3


def assert_unchanged(program, folder, spread_runs, tolerance=2e-5):
    """``program(folder)`` returns its weights."""
    with v1.Graph().as_default():
        expected = program(str(folder / "plain"))
    before = usage.spread_runs
    with mg.enable(devices(2)), v1.Graph().as_default():
        assert_close(program(str(folder / "spread")), expected, tolerance)
    assert usage.spread_runs - before >= spread_runs


def saved(folder):
    reader = v1.train.load_checkpoint(str(folder))
    return {name: reader.get_tensor(name) for name in reader.get_variable_to_shape_map()}


@pytest.mark.skipif(not hasattr(v1, "estimator"), reason="this TensorFlow has no Estimator")
def test_a_canned_estimator(tmp_path):
    def data():
        rows = {"x": X, "id": Y[:, None] * 2}
        return v1.data.Dataset.from_tensor_slices((rows, Y)).shuffle(44).batch(12).repeat(2)

    def program(folder):
        ids = v1.feature_column.categorical_column_with_identity("id", 5)
        columns = [
            v1.feature_column.numeric_column("x", [5]),
            v1.feature_column.embedding_column(ids, 3),
        ]
        config = v1.estimator.RunConfig(tf_random_seed=1, save_summary_steps=1)
        model = v1.estimator.DNNClassifier(
            [64, 64], columns, folder, 3, dropout=0.1, batch_norm=True, config=config
        )
        scores = model.train(data).evaluate(data)
        return saved(folder), scores["average_loss"], scores["accuracy"]

    assert_unchanged(program, tmp_path, 16)


@needs_1
def test_slims_training_loop_with_queue_runners(tmp_path):
    slim = pytest.importorskip("tf_slim")

    def program(folder):
        v1.set_random_seed(1)
        images = normal(44, 6, 6, 2).astype(np.float32)
        row = v1.train.slice_input_producer([images, Y])
        images, labels = v1.train.batch(row, 7)
        hidden = slim.repeat(images, 2, slim.conv2d, 8, 3, normalizer_fn=slim.batch_norm)
        logits = slim.fully_connected(slim.dropout(slim.flatten(hidden)), 3, None)
        v1.summary.scalar("loss", v1.losses.sparse_softmax_cross_entropy(labels, logits))
        optimizer = v1.train.MomentumOptimizer(0.01, 0.9)
        step = slim.learning.create_train_op(v1.losses.get_total_loss(), optimizer)
        # Its summary thread would take a batch at a moment that differs from run to run.
        slim.learning.train(step, folder, number_of_steps=6, save_summaries_secs=0)
        return saved(folder)

    assert_unchanged(program, tmp_path, 6)


# DQN assigns this rate in the run that reads it, so it races with itself whenever the rate changes.
EXPLORES_HALF = {"exploration_initial_eps": 0.5, "exploration_final_eps": 0.5}


@needs_1
@pytest.mark.parametrize(
    "name, options, updates",
    [("PPO2", {"n_steps": 32}, 48), ("DQN", {"learning_starts": 64, **EXPLORES_HALF}, 30)],
)
def test_stable_baselines(name, options, updates, tmp_path):
    algorithm = getattr(pytest.importorskip("stable_baselines"), name)

    def program(_):
        model = algorithm("MlpPolicy", "CartPole-v1", seed=0, n_cpu_tf_sess=1, **options)
        if name == "DQN":
            with model.sess.as_default():
                model.act(np.zeros([1, 4]), update_eps=0.5)
        return dict(model.learn(96).get_parameters())

    assert_unchanged(program, tmp_path, updates)


def test_keras_2s_graph_mode_fit_with_class_weights_and_callbacks(tmp_path):
    keras = load("2")

    def program(folder):
        v1.set_random_seed(1)
        np.random.seed(1)
        layers = keras.layers
        stack = [layers.Dense(32, input_shape=[5]), layers.BatchNormalization(), layers.ReLU()]
        model = keras.Sequential([*stack, layers.Dense(3, "softmax")])
        model.set_weights([normal(*each.shape) ** 2 / 4 for each in model.get_weights()])
        model.compile("sgd", "sparse_categorical_crossentropy", ["accuracy"])
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.1 / (1 + epoch)),
            keras.callbacks.ModelCheckpoint(f"{folder}-model", save_weights_only=True),
            keras.callbacks.EarlyStopping(patience=5),
        ]
        options = {"class_weight": {0: 1.0, 1: 3.0, 2: 0.5}, "validation_split": 0.25}
        history = model.fit(X, Y, 10, 2, 0, callbacks, **options).history
        return model.get_weights(), history, model.predict(X)

    assert_unchanged(program, tmp_path, 12)


SEEDED_BERT = """
import functools, runpy, tensorflow.compat.v1 as tf
tf.estimator.tpu.RunConfig = functools.partial(tf.estimator.tpu.RunConfig, tf_random_seed=1)
# Its schedule reads the step while the same run advances it, so plain runs differ by that race.
tf.train.polynomial_decay = lambda rate, *others, **options: rate
runpy.run_module("bert.run_classifier", run_name="__main__", alter_sys=True)
"""


@needs_1
def test_berts_run_classifier(tmp_path):
    pytest.importorskip("bert.modeling")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefg"]
    rng = np.random.RandomState(0)
    lines = [f"x\t{i % 2}\t\t{' '.join(rng.choice(words[4:], 2 + i % 5))}" for i in range(21)]
    sizes = {"vocab_size": 11, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    files = {
        "seeded.py": SEEDED_BERT,
        "vocab.txt": "\n".join(words),
        "config.json": json.dumps({**sizes, "intermediate_size": 64}),
        **dict.fromkeys(["train.tsv", "dev.tsv"], "\n".join(lines)),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    command = (
        "seeded.py --task_name=cola --do_train --do_eval --data_dir=. --vocab_file=vocab.txt "
        "--bert_config_file=config.json --max_seq_length=8 --train_batch_size=7 "
        "--num_train_epochs=2 --learning_rate=1e-3"
    ).split()
    python(tmp_path, *command, "--output_dir=plain")
    said = launch(tmp_path, *command, "--output_dir=spread").stderr
    assert int(re.search(r"was spread: (\d+) of", said)[1]) >= 6
    assert_close(saved(tmp_path / "spread"), saved(tmp_path / "plain"), 2e-5)
