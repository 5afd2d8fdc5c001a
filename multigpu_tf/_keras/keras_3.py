"""Keras 3 layers, which drop the assignments that they build. A stateless scope catches those."""

from __future__ import annotations

import sys
from typing import Any, Mapping, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._keras import equality, starts
from multigpu_tf._tf import compat, edits, ordering, walk
from multigpu_tf._tf.compat import Operation, Tensor, tf

# Seeds are 31 bits wide. These keep the towers' seeds far from those that users give their layers.
_SEED_STRIDE, _SEED_RANGE = 1_000_003, 1 << 30


class Keras3Calls:
    """One tower's calls. Each sees the state that the one before it left."""

    def __init__(self, tower: int, rank: int, training: bool) -> None:
        self._training = training
        self._seed_shift: int | Tensor = (tower + 4096 * rank) * _SEED_STRIDE % _SEED_RANGE
        self._values: dict[int, Tensor] = {}  # these three are by the id of a Keras variable
        self._writes: dict[int, Operation] = {}
        self._penalized: dict[int, Any] = {}

    def call(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[Any, list[Operation], list[Tensor]]:
        """The outputs, updates and losses of this call."""
        if not model.built:
            symbolic_args, symbolic_kwargs = tf.nest.map_structure(_symbolic, (args, kwargs))
            model(*symbolic_args, **symbolic_kwargs)
        self._keep_loaded_weights(model)
        shift = self._seed_shift
        if not self._training:  # evaluation changes no variable, so all batches would draw alike
            shift += tf.random.uniform([], 0, _SEED_RANGE, tf.int32)
        with ordering.noting_variables() as made, walk.recording_ops() as ops:
            outputs, changed, losses = self._stateless(model, args, kwargs, shift)
        if made:  # until the scope ends, a new variable stands for its initial value
            with walk.recording_ops() as ops:
                outputs, changed, losses = self._stateless(model, args, kwargs, shift)
        updates = [self._assign(variable, value, shift) for variable, value in changed]
        if self._training:
            # Seeds move on with each batch, also in a loop that does not run UPDATE_OPS.
            seeds = [op for op, (variable, _) in zip(updates, changed) if _is_seed(variable)]
            results = [*tf.nest.flatten(outputs, expand_composites=True), *losses]
            for op in set(ops).intersection(getattr(t, "op", None) for t in results if seeds):
                edits.wait_for(op, seeds)
        for weight in model.trainable_weights:
            if weight.regularizer is not None and id(weight) not in self._penalized:
                self._penalized[id(weight)] = weight
                losses.append(tf.convert_to_tensor(weight.regularizer(weight)))
        return outputs, updates, losses

    def _keep_loaded_weights(self, model: Any) -> None:
        settled = compat.notes(tf.get_default_graph(), "keras weights")
        weights = [weight.value for weight in model.weights if weight.value.op not in settled]
        settled.update(dict.fromkeys(weight.op for weight in weights))
        computed = [variable.op.name for variable, _ in starts.settle(weights)]
        if computed:
            warn(
                f"Keras sets {computed} from other variables, which it cannot do in a session. "
                "Load their values with set_weights, after the initializer has run."
            )

    def _stateless(
        self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], shift: int | Tensor
    ) -> tuple[Any, list[tuple[Any, Tensor]], list[Tensor]]:
        values, changed = dict(self._values), {}
        stateless_scope: Any = sys.modules["keras"].StatelessScope

        class Scope(stateless_scope):
            def add_update(self, update: tuple[Any, Tensor]) -> None:
                variable, values[id(update[0])] = update
                changed[id(variable)] = variable

            def get_current_value(self, variable: Any) -> Tensor | None:
                if id(variable) in values or not _is_seed(variable):
                    return values.get(id(variable))
                with stateless_scope(initialize_variables=False):  # one in which it has no value
                    return _shifted(tf.convert_to_tensor(variable.value), shift)

        with equality.by_value(), Scope(collect_losses=True) as scope:
            outputs = model(*args, **kwargs)
        return outputs, [(changed[key], values[key]) for key in changed], list(scope.losses)

    def _assign(self, variable: Any, value: Tensor, shift: int | Tensor) -> Operation:
        value = tf.convert_to_tensor(value)
        if value.graph is not tf.get_default_graph():
            raise ValueError(
                f"a Keras layer changes {variable.path!r} inside a loop or a branch, which a "
                "session cannot follow. Change it, or draw the random numbers, before that"
            )
        self._values[id(variable)] = value
        if _is_seed(variable):
            value = _shifted(value, -shift)
        with tf.control_dependencies(list(filter(None, [self._writes.get(id(variable))]))):
            self._writes[id(variable)] = variable.value.assign(value, read_value=False)
        return self._writes[id(variable)]


def _is_seed(variable: Any) -> bool:
    return variable.name == "seed_generator_state"


def _shifted(state: Tensor, shift: int | Tensor) -> Tensor:
    """A generator's state is its seed and a count of draws."""
    if not tf.is_tensor(shift) and shift == 0:
        return state
    return state + tf.cast(tf.stack([shift, 0]), state.dtype)


def _symbolic(value: Any) -> Any:
    if not tf.is_tensor(value):
        return value
    options = {"ragged": True} if isinstance(value, tf.RaggedTensor) else {}
    is_sparse = isinstance(value, tf.SparseTensor)
    shape = tuple(value.shape.as_list())
    return sys.modules["keras"].KerasTensor(shape, value.dtype.name, sparse=is_sparse, **options)
