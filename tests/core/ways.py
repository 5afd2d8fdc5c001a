"""The ways in which a Trainer runs its steps, and checks on what it reports."""

import contextlib
import logging
import warnings

import pytest

import multigpu_tf as mg
from tests.support import IS_V1, devices, session

needs_xla = pytest.mark.skipif(IS_V1, reason="jit needs TensorFlow 2")

STAGED = pytest.param({"feed": "staged"}, id="staged")
RESIDENT = pytest.param({"feed": "resident"}, id="resident")
JIT = pytest.param({"jit": True}, id="jit", marks=needs_xla)

every_way = pytest.mark.parametrize("way", [STAGED, RESIDENT, JIT])
looping_ways = pytest.mark.parametrize("way", [RESIDENT, JIT])


def train(tower, optimizer, data, batch_size, towers=2, **options):
    """The weights and the history after one unshuffled epoch in the default graph."""
    trainer = mg.Trainer(tower, optimizer, data, batch_size, devices(towers), **options)
    with session(towers) as sess:
        history = trainer.fit(sess, data, shuffle=False)
        return mg.get_weights(sess), history


def assert_ran_as_asked(history, way):
    data = "staged" if way.get("feed") == "staged" else "resident"
    assert history.path.startswith(f"the loop, on {data}")


@contextlib.contextmanager
def no_warning(about=""):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    messages = [str(each.message) for each in caught if each.category is UserWarning]
    assert [message for message in messages if about in message] == []


def logged(caplog):
    """The library's log lines at WARNING and above."""
    return "\n".join(
        record.getMessage()
        for record in caplog.records
        if record.name.startswith("multigpu_tf") and record.levelno >= logging.WARNING
    )
