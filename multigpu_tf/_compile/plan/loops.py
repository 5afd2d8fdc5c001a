"""What one loop does with its variables, and how many times it runs."""

from __future__ import annotations

import enum
from typing import Sequence

from multigpu_tf._compile import ir, sizes
from multigpu_tf._compile.ir import Node, Value
from multigpu_tf._compile.rules.containers import access_of, passed_from
from multigpu_tf._compile.sizes import Entry
from multigpu_tf._tf.compat import tf


class Carry(enum.Enum):
    """The kinds of variable that a loop over the rows may have."""

    CONSTANT = "is never changed, or only orders the ops on an array"
    COUNTER = "changes by a fixed step"
    LIST = "is changed only in the iteration's own element"
    SUM = "is only added to"
    # Gradients collect their IndexedSlices in these three.
    CONCAT = "is only appended to"
    MAXIMUM = "is only raised"
    LAST = "is only overwritten"
    # Only for a variable that is asked for after its loop has been shared out.
    CHAINED = "is any other, and goes from each tower's loop to the next one's"


_ADDS = ("Add", "AddV2", "AddN", "Sub")
_ACCUMULATORS = {
    **dict.fromkeys(_ADDS, Carry.SUM),
    "ConcatV2": Carry.CONCAT,
    "Maximum": Carry.MAXIMUM,
}
_FLOW_SOURCES = ("TensorArrayV3", "TensorArrayGradV3", "TensorArrayWriteV3", "TensorArrayScatterV3")
_CHANGES_ONE_ELEMENT = ("TensorListSetItem", "TensorListPushBack", "TensorListPopBack")


class Loop:
    """Attributes:
    nodes: those that enter it or run in it, in inner loops too.
    variables: the Merge of each of its own variables.
    is_gradient: whether it takes values that another loop has kept for it.
    is_reversed: whether its first iteration is for the last row.
    """

    def __init__(self, frame: tuple[str, ...], nodes: Sequence[Node]) -> None:
        self.frame, self.nodes = frame, nodes
        own = [node for node in nodes if node.frame == frame]
        self.variables = [node for node in own if node.is_loop_variable]
        self.condition = next(node for node in own if node.type == "LoopCond")
        self.is_gradient = self.is_reversed = False

    def tests(self) -> list[tuple[Node, str, Value]]:
        """The condition, if it only compares counters: each with the comparison and its bound."""
        found, pending = [], list(self.condition.inputs)
        for value in pending:
            test = ir.source_of(value)
            if test.type == "LogicalAnd":
                pending += test.inputs
            elif len(test.inputs) == 2 and self.step(ir.source_of(test.inputs[0])):
                found.append((ir.source_of(test.inputs[0]), test.type, test.inputs[1]))
            elif test.type == "Greater" and self.step(ir.source_of(test.inputs[1])):
                found.append((ir.source_of(test.inputs[1]), "Less", test.inputs[0]))
            else:
                return []
        return found

    def trip_count(self) -> Entry:
        """If it counts up from zero or down to zero, by ones."""
        counts = []
        for counter, comparison, bound in self.tests():
            first, last, step = number_in(initial(counter)), number_in(bound), self.step(counter)
            is_up = (comparison, first, step) == ("Less", 0, 1)
            is_down = step == -1 and (comparison, last) in [("Greater", 0), ("GreaterEqual", 1)]
            counts.append(last if is_up else first if is_down else None)
        is_known = counts and all(sizes.same(counts[0], each) for each in counts)
        return counts[0] if is_known and sizes.is_length(counts[0]) else None

    def step(self, variable: Node) -> int | None:
        """What each iteration adds to a counter."""
        if variable not in self.variables or variable.outputs[0].dtype not in (tf.int32, tf.int64):
            return None
        change = _following(variable).node
        if change.type not in _ADDS or len(change.inputs) != 2:
            return None
        step = scalar_in(change.inputs[1])
        if step is None or ir.source_of(change.inputs[0]) is not variable:
            return None
        return -step if change.type == "Sub" else step

    def carry(self, variable: Node) -> Carry | None:
        """None if an iteration may depend on what earlier ones did to the variable."""
        value = variable.outputs[0]
        if value.dtype == tf.variant:
            return Carry.LIST if self._keeps_other_elements(variable) else None
        if value.is_handle:
            return None
        if _following(variable) is value or _is_flow(value):
            return Carry.CONSTANT
        return Carry.COUNTER if self.step(variable) is not None else self._accumulator(variable)

    def _accumulator(self, variable: Node) -> Carry | None:
        """Follows the variable through the body, where only one op at a time may use it."""
        value = variable.outputs[0]
        kinds: set[Carry] = set()
        while True:
            users = _users(value, self.condition)
            if users == [variable.inputs[1].node] and len(kinds) == 1:
                break
            if not users and not kinds:
                kinds = {Carry.LAST}
                break
            if len(users) != 1 or users[0].type not in _ACCUMULATORS:
                return None
            (user,) = users
            if user.type in ("Sub", "ConcatV2") and passed_from(user.inputs[0]) is not value:
                return None
            if user.type == "ConcatV2" and scalar_in(user.inputs[-1]) != 0:
                return None
            # The gradient of any other would need the variable, and may be asked for later.
            shapes = {str(each.shape) for each in user.inputs}
            is_plain = len(shapes) == 1 and user.inputs[0].shape.is_fully_defined()
            if not self.is_gradient and not (is_plain and value.dtype != tf.string):
                return None
            kinds.add(_ACCUMULATORS[user.type])
            value = user.outputs[0]
        (kind,) = kinds
        return kind if self.is_gradient or kind is Carry.SUM else None

    def _keeps_other_elements(self, variable: Node) -> bool:
        return _other_elements(_following(variable), {*self.variables}) is variable

    def runs_once_an_iteration(self, node: Node) -> bool:
        """Of an op that takes a list and gives one: whether it is all that a variable undergoes."""
        variable = ir.source_of(node.inputs[0])
        return variable in self.variables and _following(variable) is node.outputs[0]


def initial(variable: Node) -> Value:
    return variable.inputs[0].node.inputs[0]


def number_in(value: Value) -> Entry:
    """As far as the plan has followed it."""
    return value.numbers[0] if value.numbers and value.dims == () else None


def scalar_in(value: Value) -> int | None:
    """If it is a constant integer. That is known before anything is planned."""
    source = ir.source_of(value)
    if source.type != "Const" or not value.dtype.is_integer or source.outputs[0].shape.ndims:
        return None
    return int(tf.make_ndarray(source.attr("value")))


def _following(variable: Node) -> Value:
    """The variable's value in the next iteration."""
    return passed_from(variable.inputs[1].node.inputs[0])


def _users(value: Value, condition: Node) -> list[Node]:
    """Those in the loop that do more with the value than to pass it to the body."""
    found = []
    for user in value.users:
        is_passing = user.kind == "Switch" and user.inputs[1].node is condition
        is_passing = is_passing or user.kind == "Identity"
        if is_passing:
            found += _users(user.outputs[-1], condition)
        elif user.type != "Shape" or not value.shape.is_fully_defined():
            found.append(user)
    return found


def _is_flow(value: Value) -> bool:
    """Whether it is the scalar by which the ops on a v1 array wait for one another."""
    seen = [value] if value.dtype == tf.float32 else []
    for each in seen:
        if each.node.type in _FLOW_SOURCES:
            return True
        if each.node.kind in ir.PLUMBING or each.node.type in _ADDS:
            seen += [v for v in each.node.inputs if v.dtype == tf.float32 and v not in seen]
    return False


def _other_elements(value: Value, variables: set[Node]) -> Node | None:
    """The list from which this one has the elements that the iteration has not set.

    None stands for zeros.
    """
    node = ir.source_of(value)
    if node in variables:
        return node
    if node.is_loop_variable:
        is_kept = _other_elements(_following(node), {node, *variables}) is node
        return _other_elements(initial(node), variables) if is_kept else node
    if node.type in ("TensorListReserve", "ZerosLike"):
        return None
    access = access_of(node)
    is_changed = access and node.type in _CHANGES_ONE_ELEMENT and passed_from(value).index == 0
    if is_changed or node.kind == "Exit":
        return _other_elements(node.inputs[0], variables)
    if node.type not in ("AddN", "Merge"):
        return node
    found = [_other_elements(each, variables) for each in node.inputs]
    found = list(filter(None, found)) if node.type == "AddN" else list(dict.fromkeys(found))
    return node if len(found) > 1 else next(iter(found), None)
