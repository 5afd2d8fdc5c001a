"""What a rule is, and rules that are written as equations."""

from __future__ import annotations

from typing import Any, Callable, Hashable, Optional, Sequence, Union

from multigpu_tf._compile.ir import Node, Strategy, Value
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Labels, Signature, axes

# None means that too little is known of the node, which then runs once.
Rule = Callable[[Node, Rows], Optional[Union[Signature, Strategy]]]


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


def batched(table: Table, kinds: str, equation: str, **options: Any) -> None:
    """Registers ``equation``, as ``expand`` reads it, for each op type in ``kinds``."""
    table.rule(kinds)(lambda node, rows: expand(node, equation, **options))


def expand(node: Node, equation: str, **options: Any) -> Signature | None:
    """The signature that an ``einsum`` equation gives for the ranks of the node's inputs.

    ``*`` stands for the batch axes, and a capital for an axis along which the op combines
    elements. ``.`` is an axis that is like no other, and ``-`` a tensor without rows. ``options``
    are the fields of ``Signature``.
    """
    parsed = parse(equation, mixed=filter(str.isupper, equation), **options)
    spans = {
        index: value.rank - len(term) + 1
        for index, (value, term) in enumerate(zip(node.inputs, parsed.inputs))
        if term and "*" in term and value.rank is not None
    }
    count = equation.partition("->")[0].count("*")
    # Unless they broadcast, one input tells the rank of all.
    if len(spans) < (count if parsed.broadcasts else min(count, 1)):
        return None
    if any(span < 0 for span in spans.values()):
        return None
    batch = axes(max(spans.values(), default=0))

    def labels(term: Sequence[Hashable], span: int = len(batch)) -> list[Hashable]:
        own = batch[len(batch) - span :]
        return [label for each in term for label in (own if each == "*" else [each])]

    inputs: list[Labels] = [
        term and labels(term, spans.get(index, len(batch)) if parsed.broadcasts else len(batch))
        for index, term in enumerate(parsed.inputs)
    ]
    outputs = [term and labels(term) for term in parsed.outputs]
    return parsed._replace(inputs=inputs, outputs=outputs, summed=labels(list(parsed.summed)))


def axis_in(value: Value, rank: int | None) -> int | None:
    """The axis that a scalar input names."""
    return value.integers[0] % rank if value.integers and rank else None


def length_of(vector: Value) -> int | None:
    """The number of entries in a shape."""
    length = vector.dims[0] if vector.dims and len(vector.dims) == 1 else None
    return length if isinstance(length, int) else None
