import pytest

from multigpu_tf._compile.choose import towers


@pytest.fixture(autouse=True)
def every_tower_pays(monkeypatch):
    """These tests' models are tiny, and their runs that do not train would stay on one device."""
    monkeypatch.setattr(towers, "that_pays", lambda _, devices, *__: towers.Count(len(devices), ""))
