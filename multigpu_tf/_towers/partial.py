"""A gradient over part of a batch."""

from __future__ import annotations

from typing import Any, NamedTuple

from multigpu_tf._compat import Variable
from multigpu_tf._gradients.slices import Gradient


class Partial(NamedTuple):
    """Parts combine as a mean by ``weight``, or as a sum where that is None."""

    gradients: list[Gradient]
    variables: list[Variable]
    weight: Any
