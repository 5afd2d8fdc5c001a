"""Matrix products, and the fused cells that are made of them."""

from __future__ import annotations

from typing import Hashable

from multigpu_tf._compile.ir import Node
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes
from multigpu_tf._compile.rules.table import Table, parse

RULES = Table()


@RULES.rule("MatMul SparseMatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matmul(node: Node, rows: Rows) -> Signature | None:
    left = "ki" if node.attr("transpose_a") or node.attr("adj_x") else "ik"
    right = "jk" if node.attr("transpose_b") or node.attr("adj_y") else "kj"
    ranks = [value.rank if "Batch" in node.type else 2 for value in node.inputs]
    if ranks[0] is None or ranks[1] is None:
        return None
    batch = axes(max(ranks[0], ranks[1]) - 2)
    inputs = [
        [*batch[len(batch) + 2 - (rank or 2) :], *own] for rank, own in zip(ranks, (left, right))
    ]
    return Signature(inputs, [[*batch, *"ij"]], ["k"], broadcasts=bool(batch), is_product=True)


@RULES.rule("Einsum XlaEinsum")
def _einsum(node: Node, rows: Rows) -> Signature | None:
    terms, result = (side.split(",") for side in node.attr("equation").replace(" ", "").split("->"))
    spans = [
        (value.rank or 0) - len(term) + 3 if "..." in term else 0
        for term, value in zip(terms, node.inputs)
    ]
    if any(value.rank is None for value in node.inputs):
        return None
    batch = axes(max(spans))

    def labels(term: str, span: int) -> list[Hashable]:
        head, _, tail = term.partition("...")
        return [*head, *batch[len(batch) - span :], *tail]

    inputs = list(map(labels, terms, spans))
    output = labels(result[0], len(batch) if "..." in result[0] else 0)
    summed = {label for term in inputs for label in term} - set(output)
    return Signature(inputs, [output], summed, broadcasts=bool(batch), is_product=len(terms) > 1)


@RULES.rule("SparseTensorDenseMatMul")
def _sparse_matmul(node: Node, rows: Rows) -> Signature:
    """Each tower takes some of the sparse matrix's entries, or of the dense one's columns."""
    shape, dense = node.inputs[2].numbers or (None, None), node.inputs[3].dims or (None, None)
    lengths = {"i": shape[node.attr("adjoint_a", 0)], "j": dense[not node.attr("adjoint_b")]}
    factor = "jk" if node.attr("adjoint_b") else "kj"
    return parse(f"e.,e,-,{factor}->ij", summed="e", lengths=lengths, is_product=True)


def _cell(kinds: str, equation: str) -> None:
    RULES.fixed(kinds, equation, summed="b", mixed="hxt", is_product=True, needs_a_row=True)


_cell("LSTMBlockCell", "bx,bh,bh,..,-,-,-,-->" + ",".join(["bh"] * 7))
_cell("LSTMBlockCellGrad", "bx,bh,bh,-,-,-,-,-," + ",".join(["bh"] * 8) + "->bh,b.,h,h,h")
_cell("BlockLSTM BlockLSTMV2", "-,tbx,bh,bh,..,-,-,-,-->" + ",".join(["tbh"] * 7))
_cell(
    "BlockLSTMGrad BlockLSTMGradV2",
    "-,tbx,bh,bh,..,-,-,-,-," + ",".join(["tbh"] * 9) + "->tbx,bh,bh,..,h,h,h,.",
)
_cell("GRUBlockCell", "bx,bh,..,..,-,-->bh,bh,bh,bh")
_cell("GRUBlockCellGrad", "bx,bh,..,..,-,-,bh,bh,bh,bh->bx,bh,bh,b.")
