"""TensorFlow 2 steps. Each program has a process, as eager devices are fixed by the first op."""

import inspect
import pickle
import re

import pytest

from tests.keras.versions import VERSIONS
from tests.partition.oracle import assert_close
from tests.session import steps
from tests.session.launching import launch, python
from tests.support import IS_V1

pytestmark = pytest.mark.skipif(IS_V1, reason="it needs TensorFlow 2")


def outcomes(folder, *arguments):
    """The plain program's results, ours, and what the launcher said."""
    command = ["-m", steps.__name__, *arguments]
    python(folder, *command, "plain")
    said = launch(folder, *command, "spread").stderr
    return [*(pickle.loads((folder / name).read_bytes()) for name in ("plain", "spread")), said]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    return outcomes(tmp_path_factory.mktemp("steps"), "steps")


@pytest.mark.parametrize("step", steps.STEPS, ids=lambda step: step.__name__)
def test_a_step(step, results):
    (expected, _), (got, spread_runs) = (each[step.__name__] for each in results[:2])
    assert_close(got, expected, 1e-5)
    assert spread_runs == int(inspect.getdoc(step).split()[0]), results[2]


@pytest.mark.parametrize("version", VERSIONS)
def test_keras_fit_evaluate_and_predict(version, tmp_path):
    expected, got, said = outcomes(tmp_path, version)
    assert_close(got, expected, 2e-5)
    assert int(re.search(r"was spread: (\d+) of", said)[1]) >= 10, said
