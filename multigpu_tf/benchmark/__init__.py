"""The benchmark: run ``python -m multigpu_tf.benchmark --help``. It has no Python API."""
