"""The verifier, which conftest.py runs on every plan here, catches wrong rules."""

import pytest

import multigpu_tf as mg
from multigpu_tf._compile.analysis import Analysis
from multigpu_tf._compile.ir import Strategy
from multigpu_tf._compile.layouts import COPIES, LOCAL, WHOLE
from multigpu_tf._compile.plan.verify import verify
from multigpu_tf._compile.rules import RULES
from tests.support import devices, v1

pytestmark = pytest.mark.usefixtures("graph")

WRONG = {
    "one layout for each": lambda rows: Strategy([rows, COPIES], [rows]),
    "cuts axis 2 of a tensor of rank 2": lambda rows: Strategy([rows.at(2)], [rows]),
    "runs once, but": lambda rows: Strategy([rows], [WHOLE], on_towers=False),
    "out of its loop": lambda rows: Strategy([rows], [LOCAL]),
}


@pytest.mark.parametrize("problem", WRONG)
def test_a_wrong_rule_is_named(problem, monkeypatch):
    monkeypatch.setitem(RULES, "Sin", lambda node, rows: WRONG[problem](node.inputs[0].split))
    x = v1.placeholder(v1.float32, [None, 3])
    with pytest.raises(AssertionError, match=rf"\(Sin\), made at .*test_verify.*{problem}"):
        mg.plan(v1.sin(x), [x], devices(2))


def test_a_whole_handle_on_the_towers_is_named(monkeypatch):
    monkeypatch.setitem(RULES, "ReadVariableOp", lambda node, rows: Strategy([WHOLE], [COPIES]))
    x = v1.placeholder(v1.float32, [None, 3])
    with pytest.raises(AssertionError, match="takes a whole handle"):
        mg.plan(x * v1.get_variable("w", [3], use_resource=True), [x], devices(2))


@pytest.mark.parametrize(
    "change, problem",
    [({"layout": COPIES}, "another layout"), ({"dims": (4, 4)}, "another shape")],
)
def test_a_loop_variable_must_agree_with_its_back_edge(change, problem):
    x = v1.placeholder(v1.float32, [4, 3])
    _, result = v1.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, v1.sin(h)), (0, x))
    _, nodes = Analysis([(x, 0)]).extend([result])
    (variable,) = [n.outputs[0] for n in nodes if n.is_loop_variable and n.outputs[0].split]
    variable.fact = variable.fact._replace(**change)
    with pytest.raises(AssertionError, match=f"{problem} than its NextIteration"):
        verify(nodes)
