"""Warns where the graph shows that towers, each on its own rows, would differ from one device."""

from __future__ import annotations

from typing import Any, Iterator, Mapping, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._graph import compat, walk
from multigpu_tf._graph.compat import Operation, Tensor, tf
from multigpu_tf._merging.outputs import Merged
from multigpu_tf._merging.rules import FIRST, MEAN, ROWS, SUM
from multigpu_tf._partition.analysis import Analysis
from multigpu_tf._partition.dependence import Dependence, Dependences, Kind
from multigpu_tf._partition.nodes import Value
from multigpu_tf._towers.context import Tower
from multigpu_tf._variables.slices import Gradient, values_of

_NOT_LINEAR = frozenset(
    "Abs ClipByValue L2Loss Maximum Minimum Pow Rsqrt Sign Sqrt Square Tanh".split()
)


def _warn(problem: str) -> None:
    warn(
        f"The towers will differ from one device: {problem}. Pass whole_batch=True to get one "
        "device's result, or whole_batch=False to keep this one without the warning."
    )


def warn_of_model(tower: Tower, outputs: Mapping[str, Merged]) -> bool:
    """Returns whether it warned."""
    problem = next(_problems(tower, outputs), None)
    if problem is not None:
        _warn(problem)
    return problem is not None


def _problems(tower: Tower, outputs: Mapping[str, Merged]) -> Iterator[str]:
    compared = {name: output for name, output in outputs.items() if output.rule is not FIRST}
    returned = [(name, t) for name, output in compared.items() for t in output.returned[0]]
    updates = [getattr(update, "op", update) for update in tower.updates]
    inputs: dict[str, tuple[Tensor, int | None]] = {t.name: (t, 0) for t in tower.columns.values()}
    for tensor in tower.inputs:  # a sparse tensor's shape holds no data
        if not tensor.shape.is_fully_defined():
            inputs.setdefault(tensor.name, (tensor, None))
    analysis = Analysis(list(inputs.values()), are_aligned=True)
    # A sum over all towers is what one device would have.
    analysis.reader.given.update(stand_in.op for stand_in in tower.sums)
    try:
        roots, _ = analysis.extend([*(tensor for _, tensor in returned), *updates])
    except ValueError:  # a graph that cannot be read shows nothing
        return
    found = Dependences(analysis)
    for (name, _), value in zip(returned, roots):
        problem = isinstance(value, Value) and _of_output(compared[name], value, found[value])
        if problem:
            yield f"the output {name!r} {problem}"
    for node in analysis.nodes if updates else ():
        given = [found[value] for value in node.inputs] if walk.is_writer(node.type) else []
        if any(each.kind is not Kind.FIXED or each.degree for each in given):
            yield f"the update {node.describe()}, would follow the rows of tower 0 alone"


def _of_output(output: Merged, value: Value, found: Dependence) -> str | None:
    """What is wrong with merging this output of one tower's rows."""
    culprit = (found.culprit or value.node).describe()
    is_plain_mean = output.rule is MEAN and len(output.returned[0]) == 1
    is_statistic = found.kind is Kind.STATISTIC or (found.kind is Kind.LENGTH and value.dims == ())
    if found.kind is Kind.MET:
        return f"needs the rows to meet in {culprit}, but a tower has only its own"
    if is_statistic and (is_plain_mean or output.rule in (ROWS, SUM)):
        return f"is neither a mean nor a sum over rows, because of {culprit}"
    if output.rule is ROWS and found.kind is Kind.TOTAL:
        return f"is joined like rows, but {culprit}, has reduced those"
    if output.rule is ROWS and value.split and (value.split.axis or value.split.outer != 1):
        return f"is joined along axis 0, but its rows lie elsewhere in {value.node.describe()}"
    if output.rule is ROWS and found.stacker is not None:
        return f"is stacked by {found.stacker.describe()}, so the towers' parts interleave"
    if output.rule is SUM and found.kind is Kind.TOTAL and found.degree == 0:
        return f"adds up the towers' means, from {culprit}"
    if found.degree and (is_plain_mean or found.kind is Kind.ROWS):
        return f"scales with the number of rows, because of {culprit}"
    return None


def warn_of_optimizer(
    optimizer: Any, gradients: Sequence[Gradient], built: Sequence[Operation]
) -> bool:
    """Warns if ``compute_gradients``, which made the ops ``built``, clips."""
    plain = tf.train.Optimizer.compute_gradients
    if getattr(optimizer.compute_gradients, "__func__", None) is plain:
        return False
    tensors = [values_of(gradient) for gradient in gradients if gradient is not None]
    after: set[Operation] = set()
    for op in walk.in_order(walk.ancestors(tensors, set(built).__contains__)):
        follows = [tensor.op in after and tensor.dtype.is_floating for tensor in op.inputs]
        is_backward = compat.is_backward(op)
        if is_backward or any(follows):
            after.add(op)
        is_shifted = op.type in ("Add", "AddV2", "Sub") and not all(follows)
        if any(follows) and not is_backward and (op.type in _NOT_LINEAR or is_shifted):
            _warn(
                f"the optimizer's compute_gradients passes each tower's gradient through "
                f"{op.name!r} ({op.type}), made at {walk.users_line(op)}, before they are added up"
            )
            return True
    return False
