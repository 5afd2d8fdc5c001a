import pytest

from tests.support import KERAS_3


@pytest.fixture(autouse=True)
def _recipe_environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    if KERAS_3:
        # Read when `v1.layers` is first used. `import keras` still gives Keras 3.
        monkeypatch.setenv("TF_USE_LEGACY_KERAS", "1")
