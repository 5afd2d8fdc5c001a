"""The same towers and trainer across processes and hosts. Needs TensorFlow 2.

>>> from multigpu_tf import distributed
"""

from multigpu_tf.distributed._errors import GroupError
from multigpu_tf.distributed._group import Group
from multigpu_tf.distributed._join import current, join
from multigpu_tf.distributed._launch import launch

__all__ = ["Group", "GroupError", "current", "join", "launch"]
