"""An ordinary one-device TensorFlow 1 program. It knows nothing of this library."""

import argparse
import time

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
epochs = parser.parse_args().epochs

tf.disable_eager_execution()
tf.set_random_seed(0)
random = np.random.RandomState(0)
pixels, digits = load_digits(return_X_y=True)
test_rows, train_rows = np.split(random.permutation(len(digits)), [360])

x, y = tf.placeholder(tf.float32, [None, 64]), tf.placeholder(tf.int64, [None])
hidden = tf.nn.relu(x / 16 @ tf.get_variable("w1", [64, 512]))
hidden = tf.nn.relu(hidden @ tf.get_variable("w2", [512, 512]))
logits = hidden @ tf.get_variable("w3", [512, 10])
loss = tf.losses.sparse_softmax_cross_entropy(y, logits)
train_op = tf.train.AdamOptimizer(1e-3).minimize(loss)
accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), y), tf.float32))

with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    started = time.perf_counter()
    for _ in range(epochs):
        for rows in np.array_split(random.permutation(train_rows), 6):
            sess.run(train_op, {x: pixels[rows], y: digits[rows]})
    speed = epochs * len(train_rows) / (time.perf_counter() - started)
    score = sess.run(accuracy, {x: pixels[test_rows], y: digits[test_rows]})
    print(f"Test accuracy {score:.3f}, at {speed:,.0f} examples/sec")
