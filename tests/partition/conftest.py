import pytest

from multigpu_tf._compile.plan.planner import Planner
from multigpu_tf._compile.plan.verify import verify


@pytest.fixture(autouse=True)
def verified_plans(monkeypatch):
    """Verifies every plan that a test makes, before anything is built from it."""
    plan = Planner.plan

    def plan_and_verify(planner, ordered, *arguments):
        plan(planner, ordered, *arguments)
        verify(ordered)

    monkeypatch.setattr(Planner, "plan", plan_and_verify)
