"""``Plan``: what an analysis found, for people."""

from __future__ import annotations

import collections
from typing import Mapping, NamedTuple, Sequence

from multigpu_tf._compile import layouts
from multigpu_tf._compile.ir import INPUT, Node, Value
from multigpu_tf._compile.layouts import COPIES, PARTIAL, WHOLE
from multigpu_tf._compile.plan import costs
from multigpu_tf._compile.plan.costs import Cargo, Traffic, Transfer, is_spread
from multigpu_tf._tf import walk

# The time that an element of a row takes, in multiplications.
_IN_MEMORY, _ON_A_LINK = 8, 64


class Load(NamedTuple):
    """What decides whether towers pay."""

    ops: int  # that each tower runs
    work: float  # that the towers share, in multiplications
    exchanges: int
    crossing: float  # the bytes for each tower after the first


class Plan:
    """How a graph would run on the towers. ``plan`` returns one, to be printed.

    The figures are for one step. Each length and each loop count that only a run can tell, such
    as an open row count, is taken as 64. Feeding the inputs and fetching results are not counted.

    Attributes:
        towers: how many there are.
        choice: in words, what the library has chosen for a session's run, and why.
        share: the fraction of the work that runs on the towers. Work is the multiplications in
            products, and the reading and writing of rows by any op. Gathering rows for an op on
            one device, and cutting its result again, count as work on that device.
        product_share: the same fraction for the products alone; 1 if there are none.
        row_bytes: the rows that cross between devices, as they are gathered or cut again.
        sum_bytes: the sums and statistics over rows that cross, there and back.
        variable_bytes: what the towers are sent of the variables, and of other tensors that do
            not depend on the rows.
        gradient_bytes: the towers' gradients, on their way to the variables.
        exchanges: a line for each place where the towers add up or gather values, with its bytes.
        on_one_device: a line for each op that handles rows, or takes a product, on one device,
            with the bytes of rows that cross to it and from it.
    """

    def __init__(self, ordered: Sequence[Node], towers: int) -> None:
        self.towers, self.choice = towers, ""
        traffic = Traffic(ordered, towers)
        self._bytes = {
            cargo: sum(each.size for each in traffic.transfers if each.cargo is cargo)
            for cargo in Cargo
        }
        self.row_bytes: int = self._bytes[Cargo.ROWS]
        self.sum_bytes: int = self._bytes[Cargo.SUMS]
        self.variable_bytes: int = self._bytes[Cargo.VARIABLES]
        self.gradient_bytes: int = self._bytes[Cargo.GRADIENTS]

        staying = [node for node in ordered if _stays(node)]
        work = {node: _work(node) for node in ordered if node not in traffic.updates}
        detours: dict[Node, int] = dict.fromkeys(staying, 0)
        taken: dict[Node, list[Transfer]] = collections.defaultdict(list)
        for each in traffic.transfers:
            taken[each.node].append(each)
            cause = each.node if each.node in detours else each.value.node
            if cause in detours and each.value.fact.has_rows:
                detours[cause] += each.size
                if cause in work:
                    work[cause] += _ON_A_LINK * each.size // each.value.dtype.size
        spread = sum(amount for node, amount in work.items() if is_spread(node))
        total = spread + sum(work.get(node, 0) for node in staying)
        self.share: float = spread / total if total else float(any(map(is_spread, ordered)))

        crossing = sum(self._bytes.values()) / max(towers - 1, 1)
        ops = sum(map(costs.repeats, filter(is_spread, ordered)))
        waits = sum(costs.repeats(node) for node in ordered if _exchanges(node, taken[node]))
        waits -= len(traffic.updates.intersection(taken))  # the gradients all cross at once
        self._load = Load(ops, spread, max(waits, 0), crossing)

        products = {node: costs.repeats(node) * costs.multiplications(node) for node in ordered}
        left = sum(products[node] for node in staying)
        self.product_share: float = 1 - left / max(sum(products.values()), 1)

        self.exchanges = _listed(
            [(node, *each) for node in ordered for each in _exchanges(node, taken[node]).items()]
        )
        # What made the rows leave the towers comes before what followed from that.
        staying.sort(key=lambda node: (not any(v.split for v in node.inputs), -work.get(node, 0)))
        self.on_one_device = _listed([(node, _why(node), detours[node]) for node in staying])

    def __str__(self) -> str:
        *most, last = (f"{_amount(size)} of {cargo.value}" for cargo, size in self._bytes.items())
        lines = [
            f"{self.share:.1%} of the arithmetic runs on the {self.towers} tower(s).",
            f"In a step, {', '.join(most)} and {last} cross.",
        ]
        for title, entries in [
            ("Exchanges", self.exchanges),
            ("On one device", self.on_one_device),
        ]:
            lines += [
                f"{title}:" + ("" if entries else " none"),
                *(f"  {each}" for each in entries),
            ]
        return "\n".join([*lines, f"Chosen: {self.choice}."] if self.choice else lines)

    __repr__ = __str__


def load_of(plan: Plan) -> Load:
    return plan._load


def _has_rows(value: Value) -> bool:
    is_by_product = value.layout is COPIES and is_spread(value.node)  # such as unused eigenvectors
    return value.fact.has_rows and not is_by_product


def _work(node: Node) -> int:
    if node.kind in costs.FREE or node.type == INPUT:
        return 0
    rows = [value for value in [*node.inputs, *node.outputs] if _has_rows(value)]
    touched = sum(costs.elements(value.dims) for value in rows if not value.is_handle)
    return costs.repeats(node) * (costs.multiplications(node) + _IN_MEMORY * touched)


def _stays(node: Node) -> bool:
    """Whether it is work that the towers should have shared."""
    if is_spread(node) or node.type in walk.SHAPE_OPS:
        return False
    taken = [value for value, layout in zip(node.inputs, node.strategy.takes) if layout is WHOLE]
    return any(map(_has_rows, taken)) or costs.multiplications(node) > 0


def _why(node: Node) -> str:
    if any(value.split for value in node.inputs) or node.strategy.why == "it has no rule":
        return node.strategy.why
    has_rows = any(value.fact.has_rows for value in node.inputs)
    return "its input is already there" if has_rows else "none of the inputs' rows reach it"


def _exchanges(node: Node, transfers: Sequence[Transfer]) -> Mapping[str, int]:
    """The bytes of each of the node's exchanges, by its description."""
    found: dict[str, list[Value]] = collections.defaultdict(list)
    if node.strategy.on_towers and node.strategy.why:
        found[node.strategy.why] = []
    if is_spread(node) and WHOLE in node.strategy.gives:
        found["joins the towers' statistics"] = node.outputs
    for value, layout in zip(node.inputs, node.strategy.takes):
        if layout is not None and not layouts.same(layout, value.layout):
            if value.layout is PARTIAL:
                found["takes a sum over the towers"].append(value)
            elif value.split and value.node.type != INPUT:
                found["takes all rows"].append(value)
    when = " in each iteration" if node.frame else ""
    return {
        text + when: sum(each.size for each in transfers if each.value in values)
        for text, values in found.items()
    }


def _listed(entries: Sequence[tuple[Node, str, int]]) -> list[str]:
    """One line for all ops that share their type, their line of code and their text."""
    groups: dict[tuple[str, str, str], dict[Node, int]] = collections.defaultdict(dict)
    for node, text, size in entries:
        groups[node.type, walk.users_line(node.origin), text][node] = size
    lines = []
    for (_, _, text), group in groups.items():
        first, *rest = group
        others = f", and {len(rest)} like it" if rest else ""
        lines.append(f"{first.describe()}{others}: {text} ({_amount(sum(group.values()))})")
    return lines


def _amount(size: int) -> str:
    for unit, name in [(1e9, "GB"), (1e6, "MB"), (1e3, "kB")]:
        if size >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size} B"
