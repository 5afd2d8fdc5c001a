"""The same towers and trainer across processes and hosts. Needs TensorFlow 2."""

from multigpu_tf.distributed._join import current, join
from multigpu_tf.distributed._launch import launch

__all__ = ["current", "join", "launch"]
