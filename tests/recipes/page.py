"""Runs the recipes, and those of further.rst, on multigpu_tf or on the one-device oracle."""

import functools
import importlib.util
import re
import types

import numpy as np
import pytest
import tensorflow as tf

import multigpu_tf as mg
from tests.doc_examples import ROOT, code_blocks
from tests.support import KERAS_3

v1 = tf.compat.v1
VERSION = tuple(int(part) for part in tf.__version__.split(".")[:2])

_PAGES = ["docs/recipes.rst", "tests/recipes/further.rst"]
_TEXT = "".join((ROOT / page).read_text(encoding="utf-8") for page in _PAGES)
_TITLES = re.findall(r"^(.+)\n[-~]{4,}$", _TEXT, re.M)
SETUP, FIT, *_BLOCKS = (block for page in _PAGES for block in code_blocks(page))
RECIPES = dict(zip(_TITLES[1:], _BLOCKS))
assert len(RECIPES) == len(_BLOCKS) == len(_TITLES) - 1, "one block a section, and two in Setup"


def edited(code, old, new):
    assert old in code
    return code.replace(old, new)


def recipe(title):
    """A section's block, if this TensorFlow can run it."""
    code = RECIPES[title]
    if KERAS_3 and "v1.layers" in code and importlib.util.find_spec("tf_keras") is None:
        pytest.skip("needs tf-keras")
    return code


def in_order(feed="auto"):
    """multigpu_tf on a given feed, taking the rows in order as the oracle does."""

    class Trainer(mg.Trainer):
        __init__ = functools.partialmethod(mg.Trainer.__init__, feed=feed)
        fit = functools.partialmethod(mg.Trainer.fit, shuffle=False)

    base = mg.ResidentFeed if feed == "resident" else mg.StagedFeed

    class Feed(base):
        steps = functools.partialmethod(base.steps, shuffle=False)

    names = {name: getattr(mg, name) for name in mg.__all__}
    return types.SimpleNamespace(**{**names, "Trainer": Trainer, "StagedFeed": Feed})


def run(library, *blocks, start=None):
    """Runs Setup and the blocks in a new graph, and returns their names.

    The variables' values after the initializer are added as `start`, and those when the session
    closes as `end`. The argument `start` replaces the initial values.
    """
    values = {}

    class Session(v1.Session):
        def run(self, fetches, *args, **kwargs):
            result = super().run(fetches, *args, **kwargs)
            if "start" not in values:
                for variable in v1.global_variables() if start else []:
                    feed = {variable.initializer.inputs[1]: start[variable.op.name]}
                    super().run(variable.initializer, feed)
                values["start"] = self._values()
            return result

        def __exit__(self, *exception):
            values["end"] = self._values()
            return super().__exit__(*exception)

        def _values(self):
            return super().run({variable.op.name: variable for variable in v1.global_variables()})

    names = {}
    with tf.Graph().as_default():
        v1.set_random_seed(0)
        exec(SETUP, names)
        names.update(mg=library, Session=Session)
        for block in blocks:
            exec(block.replace("v1.Session(", "Session("), names)
    return types.SimpleNamespace(**names, **values)


def assert_same_weights(actual, expected, tolerance=1e-5):
    assert sorted(actual) == sorted(expected)
    for name, value in expected.items():
        np.testing.assert_allclose(actual[name], value, rtol=0, atol=tolerance, err_msg=name)
