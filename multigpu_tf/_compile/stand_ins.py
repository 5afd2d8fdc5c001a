"""The results of ``parallelize`` in the program's graph: in its exports, and in plain sessions."""

from __future__ import annotations

import logging
import weakref
from typing import Collection, Hashable, Iterable, Mapping, Sequence

from multigpu_tf._compile.inputs import needed_by
from multigpu_tf._tf import compat, sessions, walk
from multigpu_tf._tf.compat import Graph, Operation, Session, Tensor, tf
from multigpu_tf._tf.devices import require_in_session
from multigpu_tf._tf.sessions import Additions, Alias, Run

_log = logging.getLogger("multigpu_tf")
_ADVICE = (
    "Pass all that you run together to one call of parallelize, or open an mg.Session, which "
    "needs no such call."
)


class StandIns:
    """One call's results.

    Attributes:
        originals: by a result's op, the program's tensor or op that it stands for.
        ops: all that the call has built.
        aliases: by the name of an inner tensor that may be fed, what the towers read for it.
    """

    def __init__(self, graph: Graph, devices: Sequence[str], is_alone: bool) -> None:
        self.devices, self.is_alone = list(devices), is_alone
        self.originals: dict[Operation, Tensor | Operation] = {}
        self.ops: set[Operation] = set()
        self.aliases: dict[str, Alias] = {}
        self.devices_before: dict[str, str] = {}  # of the program's ops that the call has moved
        _guard(graph).calls.append(self)

    def note(
        self, originals: Iterable[Tensor | Operation], results: Iterable[Tensor | Operation]
    ) -> None:
        for original, result in zip(originals, results):
            op = getattr(result, "op", result)
            is_op = isinstance(original, tf.Operation)
            if op in self.ops and len(op.outputs) == (not is_op):
                self.originals[op] = original


def originals_in(graph: Graph) -> Mapping[Operation, Tensor | Operation]:
    """Of the results that one device can compute instead."""
    calls = _calls(graph)
    return {
        op: original for call in calls if call.is_alone for op, original in call.originals.items()
    }


def devices_of(graph: Graph) -> list[str] | None:
    return next((call.devices for call in _calls(graph) if call.is_alone), None)


def alias_node(name: str, original: Tensor | Operation) -> tf.NodeDef:
    if isinstance(original, tf.Operation):
        return tf.NodeDef(name=name, op="NoOp", input=[f"^{original.name}"])
    node = compat.node_def("Identity", name, {"T": original.dtype})
    node.input.append(original.name if original.value_index else original.op.name)
    return node


def _calls(graph: Graph) -> list[StandIns]:
    return [call for guard in compat.notes(graph, "guard").values() for call in guard.calls]


def _guard(graph: Graph) -> _Guard:
    known = compat.notes(graph, "guard")
    if not known:
        known[None] = guard = _Guard()
        sessions.watch_runs(graph, guard.check)
        sessions.edit_exports(graph, guard.restore)
    return known[None]


class _Guard:
    def __init__(self) -> None:
        self.calls: list[StandIns] = []
        self._passed: dict[Hashable, tuple[Additions, list[StandIns]]] = {}
        self._have_devices: weakref.WeakKeyDictionary[Session, set[int]] = (
            weakref.WeakKeyDictionary()
        )

    def check(self, run: Run, sess: Session | None) -> Additions:
        """Raises for a run that would do something twice, or whose result depends on a race."""
        key = run.key()
        if key not in self._passed:
            self._passed[key] = self._checked(run)
        additions, calls = self._passed[key]
        for call in calls if sess is not None else ():
            known = self._have_devices.setdefault(sess, set())
            if id(call) not in known:
                require_in_session(sess, call.devices)
                known.add(id(call))
        return additions

    def _checked(self, run: Run) -> tuple[Additions, list[StandIns]]:
        fed = {tensor.name for tensor in run.feeds}
        aliases = [each for call in self.calls for n, each in call.aliases.items() if n in fed]
        names = {*fed, *(alias.other.name for alias in aliases)}
        running = needed_by([*run.fetches, *run.targets], names)
        calls = [call for call in self.calls if not running.isdisjoint(call.originals)]
        written = walk.written_by_any(running)
        earlier: set[Operation] = set()  # the program's ops of which another call runs a copy
        for call in calls:
            results = running.intersection(call.originals)
            copied = needed_by([call.originals[op] for op in results], names) - needed_by(
                results, names
            )
            doubled = sorted(copied & (running | earlier), key=compat.op_number)
            for op in sorted(doubled, key=walk.has_effect, reverse=True):
                _require_harmless(op, written, is_copy=op not in running)
            earlier |= copied
        if not calls:
            self._note_bypass(running)
        return Additions(aliases=aliases), calls

    def _note_bypass(self, running: set[Operation]) -> None:
        originals = [each for call in self.calls for each in call.originals.values()]
        ops = [each for each in originals if isinstance(each, tf.Operation) and each in running]
        if ops and walk.written_by_any(running):
            _log.warning(
                "This run of %r is on one device: run what parallelize returned for it, or open an "
                "mg.Session, which spreads any run.",
                ops[0].name,
            )

    def restore(self, definition: tf.GraphDef) -> None:
        """Makes an export the one-device graph again, in which results name their originals."""
        built = {op.name for call in self.calls if call.is_alone for op in call.ops}
        originals = {
            op.name: each
            for call in self.calls
            if call.is_alone
            for op, each in call.originals.items()
        }
        before = {
            name: device
            for call in self.calls[::-1]
            for name, device in call.devices_before.items()
        }
        nodes = {node.name: node for node in definition.node}
        for name, node in nodes.items():
            if name in originals:
                node.CopyFrom(alias_node(name, originals[name]))
            elif name in before or name in built:
                node.device = before.get(name, "")
        kept = {name for name in nodes if name not in built or name in originals}
        pending = list(kept)
        for name in pending:
            inputs = (each.lstrip("^").partition(":")[0] for each in nodes[name].input)
            new = {each for each in inputs if each in nodes and each not in kept}
            kept |= new
            pending += new
        remaining = tf.GraphDef(node=[node for name, node in nodes.items() if name in kept])
        del definition.node[:]
        definition.node.extend(remaining.node)


def _require_harmless(op: Operation, written: Collection[Operation], is_copy: bool) -> None:
    """``op``, or with ``is_copy`` another call's copy of it, would run beside a call's own copy."""
    where = f"{op.name!r} ({op.type}), made at {walk.users_line(op)}"
    if walk.has_effect(op, counts_seeded=not is_copy):  # two calls' seeded draws are the same
        raise ValueError(f"this run would execute {where}, twice. {_ADVICE}")
    for tensor in () if op.type in ("Identity", "Shape", "VariableShape") else op.inputs:
        source = tensor.op.inputs[0] if tensor.op.type == "ReadVariableOp" else tensor
        variable = walk.variable_behind(source)
        if variable is not None and variable in written and not walk.is_writer(op.type):
            raise ValueError(
                f"in this run {where}, would read {variable.name!r} while the towers update it. "
                f"{_ADVICE}"
            )
