"""``Metric``: an output that TensorFlow's or Keras's own metric computes over all rows."""

from __future__ import annotations

import inspect
import re
import traceback
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from multigpu_tf._compile import spanning
from multigpu_tf._model.outputs import First
from multigpu_tf._reduce.merging import ROWS, Merged
from multigpu_tf._reduce.peers import Peers
from multigpu_tf._tf import compat, edits, walk
from multigpu_tf._tf.compat import Operation, Tensor, Variable, tf

_STOCK = re.compile(r"tensorflow\.python\.(ops\.metrics_impl|keras\.)|(tf_)?keras\.")


class Metric:
    """An output that covers all rows of an epoch or an evaluation, as an AUC must.

    The library keeps the metric's state, which needs no initializer and is in no collection.
    Under ``Towers`` the output is the metric of one batch.

    >>> def tower(shard):
    ...     return {"recall": mg.Metric(v1.metrics.recall, shard["x"] > 1, shard["x"] > 2)}
    >>> print(sess.run(mg.Towers(tower, data, devices=2).outputs["recall"]))
    0.5

    Args:
        metric: a function like ``v1.metrics.auc``, or a Keras metric or its class.
        tensors: its arguments, such as labels and predictions, with one entry per row.
        options: its keyword arguments, such as ``weights``. For a Keras class, those that are not
            tensors go to its constructor.
    """

    def __init__(self, metric: Any, *tensors: Any, **options: Any) -> None:
        if not callable(metric) or not tensors:
            raise TypeError("Metric takes a metric, such as v1.metrics.auc, and then its tensors")
        self.metric, self.tensors, self.options = metric, tensors, options


class Argument(str):
    """The name of a hidden output, which a metric takes as an argument."""


class Call(NamedTuple):
    """A ``Metric``, with the names of outputs in place of its tensors."""

    metric: Any
    arguments: Mapping[Any, Any]  # by position or by keyword

    def outputs(self) -> list[str]:
        return [each for each in self.arguments.values() if isinstance(each, Argument)]


def expanded(outputs: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Call]]:
    """One tower's outputs with each metric's tensors in its place, and the metrics."""
    plain, calls = {}, {}
    for name, output in outputs.items():
        if not isinstance(output, Metric):
            plain[name] = output
            continue
        arguments: dict[Any, Any] = dict([*enumerate(output.tensors), *output.options.items()])
        for key, value in arguments.items():
            if tf.is_tensor(value):
                arguments[key] = hidden = Argument(f"{name}({key})")
                plain[hidden] = First(value) if value.shape.ndims == 0 else value
        calls[name] = Call(output.metric, arguments)
    return plain, calls


def is_being_created() -> bool:
    """Whether the caller runs within the constructor of a Keras metric."""
    frames = (
        frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == "__init__"
    )
    return any(hasattr(type(frame.f_locals.get("self")), "update_state") for frame in frames)


class Meter:
    """A metric with a state of its own.

    Attributes:
        update: adds one batch.
        value: the result so far.
        variables: the state. Their initializers reset it.
        is_term: whether it sees one rank's rows, so that the ranks' states must be added up.
    """

    def __init__(
        self, name: str, call: Call, outputs: Mapping[str, Tensor], is_term: bool = False
    ) -> None:
        graph, self.is_term = tf.get_default_graph(), is_term
        self.variables: list[Variable] = []

        def create(make: Any, **options: Any) -> Variable:
            self.variables.append(make(**{**options, "use_resource": True, "trainable": False}))
            return self.variables[-1]

        given = {k: outputs[v] if isinstance(v, Argument) else v for k, v in call.arguments.items()}
        before = {key: graph.get_collection(key) for key in graph.get_all_collection_keys()}
        with walk.recording_ops() as self._ops, tf.variable_creator_scope(create):
            with tf.variable_scope(None, "mg_metric", reuse=False):
                self.value, update = _called(name, call.metric, given)
        for key in filter(lambda key: isinstance(key, str), graph.get_all_collection_keys()):
            graph.get_collection_ref(key)[:] = before.get(key, [])
        # Keras 3 returns none of its assignments.
        setup = {variable.initializer for variable in self.variables}
        writers = [op for op in self._ops if walk.written_by(op) and _is_at_top(op)]
        updates = [each for each in tf.nest.flatten(update) if each is not None]
        self.update = tf.group([op for op in writers if op not in setup], updates)
        written = walk.written_by_any(op for op in self._ops if op not in setup)
        if not written or not written <= {variable.op for variable in self.variables}:
            raise ValueError(f"the metric {name!r} must create its own variables, and update them")

    def of_one_batch(self) -> Any:
        """Makes ``value`` start from an empty state and add one batch, and returns it."""
        own, handles = set(self._ops), {variable.op for variable in self.variables}
        setup = [variable.initializer for variable in self.variables]
        updating = walk.ancestors([self.update], own.union([self.update]).__contains__)
        reading = walk.ancestors(tf.nest.flatten(self.value), own.__contains__) - updating
        for ops, before in [(updating, setup), (reading, [self.update])]:
            for op in ops:
                if any(tensor.op in handles for tensor in op.inputs):
                    edits.wait_for(op, before)
        return self.value


def meters_over_ranks(
    calls: Mapping[str, Call], outputs: Mapping[str, Merged], peers: Peers, own: Tensor
) -> tuple[Callable[[], dict[str, Meter]], Tensor]:
    """A function that builds the meters, and the sum of ``own`` over the ranks that they see.

    A metric whose state is not known to be a sum over rows gets all ranks' rows on every rank.
    """
    terms = {name for name, call in calls.items() if _is_sum(call, outputs)}
    values = {name: outputs[name].value for call in calls.values() for name in call.outputs()}
    wanted = [n for name, call in calls.items() if name not in terms for n in call.outputs()]
    for name in () if peers.is_alone else wanted:
        if outputs[name].rule is ROWS:
            values[name] = spanning.joined(peers, values[name], outputs[name].axis)

    def build() -> dict[str, Meter]:
        return {n: Meter(n, call, values, n in terms) for n, call in calls.items()}

    return build, peers.total(own) if wanted else own


def _is_sum(call: Call, outputs: Mapping[str, Merged]) -> bool:
    """TensorFlow's and Keras's own metrics are sums, unless given a scalar or a user's function."""
    metric = call.metric
    maker = (
        type(metric) if hasattr(metric, "update_state") and not inspect.isclass(metric) else metric
    )
    is_stock = _STOCK.match(getattr(maker, "__module__", None) or "")
    has_rows = all(outputs[name].rule is ROWS for name in call.outputs())
    return bool(is_stock) and has_rows and "Wrapper" not in maker.__name__


def _is_at_top(op: Operation) -> bool:
    return compat.control_context(op) is None


def _called(name: str, metric: Any, given: Mapping[Any, Any]) -> tuple[Any, Any]:
    """The metric's value, and what it returns for its update."""
    tensors: Sequence[Any] = [value for key, value in given.items() if isinstance(key, int)]
    options = {key: value for key, value in given.items() if not isinstance(key, int)}
    if not hasattr(metric, "update_state"):
        returned = metric(*tensors, **options)
        if not (isinstance(returned, tuple) and len(returned) == 2):
            raise TypeError(f"the metric {name!r} must return (value, update_op), as v1.metrics do")
        return returned
    if inspect.isclass(metric):
        settings = {
            key: options.pop(key) for key in list(options) if not tf.is_tensor(options[key])
        }
        own: Any = metric(**settings)
    else:
        own = type(metric).from_config(metric.get_config())
    update = own.update_state(*tensors, **options)
    update = [
        each for each in tf.nest.flatten(update) if isinstance(each, (tf.Operation, tf.Tensor))
    ]
    return tf.nest.map_structure(tf.convert_to_tensor, own.result()), update
