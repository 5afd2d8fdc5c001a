"""Matrix products, and the fused cells that are made of them."""

from __future__ import annotations

from typing import Hashable

from multigpu_tf._partition import sizes
from multigpu_tf._partition.nodes import Node
from multigpu_tf._partition.rows import Rows
from multigpu_tf._partition.rules.table import Table, parse
from multigpu_tf._partition.signature import Signature, axes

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


@RULES.rule("Einsum")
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
    """Each tower takes some of the sparse matrix's entries."""
    shape, dense = node.inputs[2].numbers or (None, None), node.inputs[3].dims or (None, None)
    lengths = {"i": shape[node.attr("adjoint_a", 0)], "j": dense[not node.attr("adjoint_b")]}
    return parse("e.,e,-,-->ij", summed="e", lengths=lengths, is_product=True)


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

_WITHOUT_RULE = ("CudnnRNN",)


def arithmetic(node: Node, unknown: int) -> int:
    """Roughly how many multiplications a product takes; 0 for other ops."""

    def size(value_dims: sizes.Shape) -> int:
        return sizes.guess(value_dims, unknown)

    inputs, outputs = [v.dims for v in node.inputs], [v.dims for v in node.outputs]
    if node.type.startswith(("Conv2D", "Conv3D", "DepthwiseConv")):
        kernel = outputs[0] if "BackpropFilter" in node.type else inputs[1]
        image = inputs[2] if "Backprop" in node.type else outputs[0]
        return size(image) * size(kernel and kernel[: 2 if "Depthwise" in node.type else -1])
    if node.type == "SparseTensorDenseMatMul":
        return size(inputs[1]) * size(outputs[0] and outputs[0][1:])
    if "MatMul" in node.type or (node.type == "Einsum" and len(inputs) > 1):
        # For [i, k] by [k, j], the three sizes multiply to the square of i * j * k.
        batch = size(outputs[0][:-2]) if outputs[0] and "Batch" in node.type else 1
        return int((size(inputs[0]) * size(inputs[1]) * size(outputs[0]) / max(batch, 1)) ** 0.5)
    if node.type in RULES or node.type.startswith(_WITHOUT_RULE):
        return size(outputs[0]) * 4 * size(outputs[0] and outputs[0][-1:])
    return 0
