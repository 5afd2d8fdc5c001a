"""Which optimizer minimizes which loss over which variables."""

from __future__ import annotations

from typing import Any, NamedTuple, Sequence

from multigpu_tf._compat import Variable
from multigpu_tf._towers.partial import Partial
from multigpu_tf._towers.towers import Towers
from multigpu_tf._weights import VarList


class Objective(NamedTuple):
    losses: list[str]
    optimizer: Any
    variables: list[Variable]

    def partials(self, towers: Towers, method: str, scale: Any, by_weight: bool) -> list[Partial]:
        """The gradient; with ``by_weight``, in parts that each have one weight."""
        groups: dict[str | None, list[str]] = {}
        for name in self.losses:
            weight_class = towers._weight_class(name, self.variables) if by_weight else "any"
            if weight_class is None:
                raise ValueError(
                    f"accumulate needs a loss that is a sum, or a mean whose weights do not depend "
                    f"on the variables; {name!r} is neither. tf.stop_gradient makes a weight fixed."
                )
            groups.setdefault(weight_class, []).append(name)
        return [
            towers._partial(names, self.variables, self.optimizer, method, scale, by_weight)
            for names in groups.values()
        ]


def as_entries(optimizer: Any, var_list: VarList) -> list[tuple[Any, Any, VarList]]:
    """``Trainer``'s ``optimizer`` argument as checked ``(loss, optimizer, var_list)`` entries."""
    entries = optimizer if isinstance(optimizer, (list, tuple)) else [("loss", optimizer, None)]
    if not entries or not all(isinstance(e, (list, tuple)) and len(e) == 3 for e in entries):
        raise ValueError("optimizer must be an optimizer, or a list of (loss, optimizer, var_list)")
    for _, each, _ in entries:
        is_keras = "keras" in type(each).__module__
        if is_keras or isinstance(each, type) or not hasattr(each, "compute_gradients"):
            raise TypeError(
                f"optimizer must be like tf.compat.v1.train.AdamOptimizer(), got {each!r}"
            )
    return [(loss, each, var_list if own is None else own) for loss, each, own in entries]


def resolve(entries: Sequence[tuple[Any, Any, VarList]], towers: Towers) -> list[Objective]:
    return [
        Objective(towers._loss_names(loss), optimizer, towers._variables(var_list))
        for loss, optimizer, var_list in entries
    ]
