"""What a rule is."""

from __future__ import annotations

from typing import Any, Callable, Optional, Union

from multigpu_tf._partition.nodes import Node, Plan, Value
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.signature import Signature

# None means that too little is known of the node, which then runs once.
Rule = Callable[[Node, Rows], Optional[Union[Signature, Plan]]]


class Table(dict):
    def rule(self, kinds: str) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            self.update(dict.fromkeys(kinds.split(), function))
            return function

        return register

    def fixed(self, kinds: str, equation: str, **options: Any) -> None:
        """Registers an ``einsum`` equation. "-" is a tensor without rows."""
        signature = parse(equation, **options)
        self.rule(kinds)(lambda node, rows: signature)


def parse(equation: str, **options: Any) -> Signature:
    inputs, outputs = (
        [None if term == "-" else list(term) for term in side.split(",")]
        for side in equation.split("->")
    )
    options.update({key: list(options[key]) for key in ("summed", "mixed") if key in options})
    return Signature(inputs, outputs, **options)


def axis_in(value: Value, rank: int | None) -> int | None:
    """The axis that a scalar input names."""
    return value.integers[0] % rank if value.integers and rank else None


def length_of(vector: Value) -> int | None:
    """The number of entries in a shape."""
    length = vector.dims[0] if vector.dims and len(vector.dims) == 1 else None
    return length if isinstance(length, int) else None
