"""Linear algebra on a batch of matrices, and Fourier transforms on a batch of signals."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from multigpu_tf._compile import sizes
from multigpu_tf._compile.ir import Node, Strategy
from multigpu_tf._compile.layouts import COPIES, Layout
from multigpu_tf._compile.plan import signature as signatures
from multigpu_tf._compile.plan.rows import Rows
from multigpu_tf._compile.plan.signature import Signature, axes
from multigpu_tf._compile.rules.padding import is_empty, padded_inputs, padding
from multigpu_tf._compile.rules.table import Table, batched, expand
from multigpu_tf._tf.compat import Tensor, tf

if TYPE_CHECKING:
    from multigpu_tf._compile.emit.op_builder import OpBuilder

RULES = Table()

batched(RULES, "MatrixBandPart", "*MN->*MN")
batched(RULES, "Cholesky MatrixExponential MatrixInverse", "*MM->*MM")
batched(RULES, "MatrixLogarithm MatrixSquareRoot", "*MM->*MM")
batched(RULES, "CholeskyGrad", "*MM,*MM->*MM")
batched(RULES, "MatrixDeterminant", "*MM->*")
batched(RULES, "LogMatrixDeterminant", "*MM->*,*")
batched(RULES, "Lu", "*MM->*MM,*M")
batched(RULES, "Qr", "*MN->*M.,*.N")

# Each column of a right-hand side is solved alone. Distributions put their batch there.
batched(RULES, "MatrixSolve", "*MM,*Mk->*Mk")
batched(RULES, "MatrixSolveLs", "*MN,*Mk->*Nk")
batched(RULES, "MatrixTriangularSolve", "*MM,*Mk->*Mk", broadcasts=True)
batched(RULES, "TridiagonalSolve", "*BM,*Mk->*Mk")
batched(RULES, "TridiagonalMatMul", "*.M,*.M,*.M,*Mk->*Mk")

batched(RULES, "FFT IFFT", "*X->*X")
batched(RULES, "FFT2D IFFT2D", "*XY->*XY")
batched(RULES, "FFT3D IFFT3D", "*XYZ->*XYZ")
batched(RULES, "RFFT IRFFT", "*X->*.")
batched(RULES, "RFFT2D IRFFT2D", "*XY->*..")
batched(RULES, "RFFT3D IRFFT3D", "*XYZ->*...")
batched(RULES, "AudioSpectrogram", "Xc->c..")
batched(RULES, "Mfcc", "ctX->ct.")


@RULES.rule("BandedTriangularSolve")
def _banded_solve(node: Node, rows: Rows) -> Strategy | None:
    """The kernel refuses an empty batch, so that is given a matrix of ones to solve."""
    signature = expand(node, "*BM,*Mk->*Mk", broadcasts=True)
    if signature is None:
        return None
    strategy = signatures.plan(node, signature, rows)

    def operands(builder: OpBuilder, tower: int) -> dict[int, Tensor]:
        bands, sides = padded_inputs(builder, tower).values()
        return {0: bands + tf.cast(is_empty(builder.operand(0, tower)), bands.dtype), 1: sides}

    return strategy._replace(build=padding(operands)) if strategy.on_towers else strategy


@RULES.rule("Eig SelfAdjointEigV2")
def _eigenvalues(node: Node, rows: Rows) -> Signature | None:
    return expand(node, "*MM->*M,*MM" if node.attr("compute_v", True) else "*MM->*M,-")


@RULES.rule("Svd")
def _singular_values(node: Node, rows: Rows) -> Signature | None:
    return expand(node, "*MN->*.,*M.,*N." if node.attr("compute_uv", True) else "*MN->*.,-,-")


@RULES.rule("FFTND IFFTND RFFTND IRFFTND")
def _fft_along_axes(node: Node, rows: Rows) -> Signature | None:
    rank, named = node.inputs[0].rank, node.inputs[2].integers
    if not rank or not named:
        return None
    # The kernel transforms as many of the last axes as are named.
    mixed = {axis % rank for axis in [*named, *range(-len(named), 0)]}
    output = ["." if axis in mixed else axis for axis in range(rank)]
    return Signature([axes(rank)], [output], mixed=mixed)


# The braces are for the diagonals: one is a vector, and a band of several is a matrix.
_DIAGONALS = {"Diag": "*{}->*..", "DiagPart": "*MN->*{}", "SetDiag": "*MN,*{}->*MN"}


@RULES.rule("Diag DiagPart")
@RULES.rule(" ".join(f"Matrix{kind}{end}" for kind in _DIAGONALS for end in ("", "V2", "V3")))
def _diagonals(node: Node, rows: Rows) -> Signature | Strategy | None:
    kind, _, version = node.type.replace("Matrix", "").partition("V")
    limits = node.inputs[2 if kind == "SetDiag" else 1].integers if version else [0]
    if not limits:
        return None
    if set(limits) == {0} and node.inputs[0].rank == (1 if kind == "Diag" else 2):
        strategy = _of_rows_against_rows(node, kind)
        if strategy is not None:
            return strategy
    equation = _DIAGONALS[kind].format("." * len(set(limits)))
    return expand(node, equation) if node.type.startswith("Matrix") else None


def _of_rows_against_rows(node: Node, kind: str) -> Strategy | None:
    """A tower's rows of a square matrix hold a square block of it, with their diagonal."""
    layout, dims = node.inputs[0].split, node.inputs[0].dims
    if layout is None or dims is None or layout.axis or not layout.is_contiguous:
        return None
    is_square = node.type == "DiagPart" or sizes.same(dims[0], dims[-1])
    if not is_square or (kind == "Diag" and not _has_defaults(node, dims[0])):
        return None

    def part(builder: OpBuilder, tower: int) -> Tensor:
        own, start = builder.operand(0, tower), builder.start(layout, tower)
        end = start + tf.shape(own)[0]
        if kind == "Diag":
            behind = builder.count(0, [0], tower, tf.int32) - end
            return tf.pad(tf.linalg.diag(own), [[0, 0], [start, behind]])
        if kind == "DiagPart":
            return tf.linalg.diag_part(own[:, start:end])
        block = tf.linalg.set_diag(own[:, start:end], builder.operand(1, tower))
        return tf.concat([own[:, :start], block, own[:, end:]], 1)

    def build(builder: OpBuilder) -> list[Any]:
        return [builder.each(lambda tower: part(builder, tower))]

    takes: list[Layout] = [layout] * (2 if kind == "SetDiag" else 1)
    takes += [COPIES] * len(node.inputs[len(takes) :])
    return Strategy(takes, [layout], build=build, dims=[dims[:1] * (1 + (kind != "DiagPart"))])


def _has_defaults(node: Node, length: sizes.Dim) -> bool:
    """Whether the matrix that it makes is square, with zeros around the diagonal."""
    if len(node.inputs) == 1:
        return True
    *counts, filler = node.inputs[2:]
    if filler.node.type != "Const" or tf.make_ndarray(filler.node.attr("value")).any():
        return False
    entries = [(each.numbers or [None])[0] for each in counts]
    return all(entry == -1 or sizes.same(entry, length) for entry in entries)
