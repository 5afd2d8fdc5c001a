"""The same towers and trainer across processes and hosts. Needs TensorFlow 2."""

from multigpu_tf.distributed._join import current, join

__all__ = ["current", "join"]
