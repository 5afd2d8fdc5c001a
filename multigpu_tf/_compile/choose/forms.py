"""The forms that a step can take, and what a rule on its ops expects of each."""

from __future__ import annotations

from typing import Collection, NamedTuple

from multigpu_tf._compile.passes import xla_ops
from multigpu_tf._compile.plan import costs
from multigpu_tf._tf import compat, frames, threads, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable
from multigpu_tf._tf.devices import is_gpu


class Form(NamedTuple):
    fixes_shapes: bool = False
    compiles: bool = False
    with_convolutions: bool = False  # on a CPU; on a GPU they are always compiled


PLAIN, FIXED, COMPILED = Form(), Form(True), Form(True, True)
ALL_COMPILED = Form(True, True, True)


class Candidate(NamedTuple):
    form: Form
    cost: float = 0.0  # the seconds that building and compiling it take
    gain: float = 0.0  # the share of a plain step's time that it saves, where the rule can tell


class Outlook(NamedTuple):
    step_seconds: float
    candidates: list[Candidate]  # the first is there to start with; the rule's favourite is next
    why: str  # for that favourite


class Speeds(NamedTuple):
    """Seconds for each of these."""

    op: float
    multiplication: float
    element: float


CPU = Speeds(2e-6, 3e-11, 3e-10)
GPU = Speeds(6e-6, 5e-14, 4e-12)
# For each op, on a slow core: a guess that is too low would let a short run pay more than it may.
_BUILD_SECONDS = 1e-3  # as it is copied and optimized
_COMPILE_SECONDS = 5e-3
_LOOP_TRIPS = 16
# XLA saves the starting of ops, and memory traffic. On a CPU its products are no faster, so the
# rule picks it only where starting ops takes at least this share of a step.
_LEAST_OVERHEAD = 0.3


def outlook(
    ops: Collection[Operation],
    device: str,
    rows: int,
    is_fixed: bool,
    may_compile: bool = not compat.IS_V1,
) -> Outlook:
    """``rows`` stands for an open first length. ``is_fixed`` says whether the ops have none."""
    speeds, arithmetic, started = GPU if is_gpu(device) else CPU, 0.0, 0.0
    looping = frames.inside_loops(set(ops)) if not is_fixed else set()
    for op in ops:
        if op.type != "Const":
            trips = _LOOP_TRIPS if op in looping else 1
            arithmetic += trips * seconds_of(op, rows, speeds)
            started += trips * (1 + len(walk.inner_nodes(op))) * speeds.op
    overhead = started / max(started + arithmetic, 1e-9)
    is_small = overhead >= _LEAST_OVERHEAD
    building = 0.1 + len(ops) * _BUILD_SECONDS
    compiling = building + len(ops) * _COMPILE_SECONDS
    gain = max(overhead, 0.3) * 0.8 if is_small or is_gpu(device) else 0.0
    others = [Candidate(COMPILED, compiling, gain)] if may_compile else []
    if not is_fixed:
        others.append(Candidate(FIXED, building, 0.0 if others and gain else 0.05 + overhead / 3))
    if may_compile and not is_gpu(device) and any(op.type in xla_ops.SLOW_ON_CPU for op in ops):
        others.append(Candidate(ALL_COMPILED, 2 * compiling))
    why = "as its ops are small" if is_small else "as its time is in large ops"
    why = "as it runs on a GPU" if is_gpu(device) and may_compile else why
    others.sort(key=lambda each: -each.gain)
    return Outlook(started + arithmetic, [Candidate(PLAIN), *others], why)


def has_only_small_ops(
    ops: Collection[Operation], variables: Collection[Variable], rows: int
) -> bool:
    """Whether each op on a CPU is sure to end before other threads could help with it."""
    limit = threads.too_short_to_share()
    for op in ops:
        results = op.outputs[:1] if "BatchNorm" in op.type else op.outputs  # one has no shape
        numeric = [t for t in results if t.dtype.is_floating or t.dtype.is_complex]
        shapes = [t.shape.as_list() for t in numeric if t.shape.ndims is not None]
        if len(shapes) < len(numeric) or any(None in shape[1:] for shape in shapes):
            return False
        if seconds_of(op, rows, CPU) > limit or walk.inner_nodes(op):
            return False
    largest = max((each.shape.num_elements() or 0 for each in variables), default=0)
    return largest * CPU.element <= limit


def seconds_of(op: Operation, rows: int, speeds: Speeds) -> float:
    """For its arithmetic and its results, without the cost of starting it."""
    inputs, outputs = ([_shape(t, rows) for t in each] for each in (op.inputs, op.outputs))
    products = costs.multiplications_of(op.type, inputs, outputs)
    written = 0 if op.type in costs.FREE else sum(map(costs.elements, outputs))
    return products * speeds.multiplication + written * speeds.element


def _shape(tensor: Tensor, rows: int) -> tuple[int, ...]:
    lengths = tensor.shape.as_list() if tensor.shape.ndims else []
    first = lengths.index(None) if None in lengths else None
    unknown = [rows if axis == first else costs.UNKNOWN_LENGTH for axis in range(len(lengths))]
    return tuple(guess if n is None else n for n, guess in zip(lengths, unknown))
