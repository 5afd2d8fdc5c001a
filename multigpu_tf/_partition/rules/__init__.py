"""One rule for each family of ops. An op that is in no table runs once, on gathered inputs."""

from __future__ import annotations

from multigpu_tf._partition.rules import (
    control,
    elementwise,
    images,
    indexing,
    normalization,
    products,
    random,
    reductions,
    reshaping,
    slicing,
)
from multigpu_tf._partition.rules.table import Rule

RULES: dict[str, Rule] = {
    kind: rule
    for family in (
        control,
        elementwise,
        images,
        indexing,
        normalization,
        products,
        random,
        reductions,
        reshaping,
        slicing,
    )
    for kind, rule in family.RULES.items()
}
