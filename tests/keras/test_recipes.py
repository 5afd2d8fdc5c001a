"""The Keras recipes, against Keras's own fit."""

import numpy as np
import pytest

from tests.recipes.page import FIT, SETUP, edited, in_order, recipe, run
from tests.support import IS_V1

from .versions import VERSIONS, assert_close, imported, in_keras

pytestmark = pytest.mark.parametrize("version", VERSIONS)


def program(title, version):
    return edited(recipe(title), "keras = tf.keras\n", imported(version))


def fit(names, model, optimizer):
    loss = names["keras"].losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, **({} if IS_V1 else {"run_eagerly": True}))
    model.fit(names["data"]["x"], names["data"]["y"], 32, 2, shuffle=False, verbose=0)
    return model.get_weights()


def test_keras_models(version):
    code = program("Keras models", version)
    ours = run(in_order(), code, FIT)
    assert ours.history.path.startswith("the loop")
    order = [weight.handle.op.name for weight in ours.model.weights]
    with in_keras():
        names = {}
        exec(SETUP + "\n" + code[: code.index("trainer =")], names)
        names["model"].set_weights([ours.start[name] for name in order])
        expected = fit(names, names["model"], names["optimizer"])
    assert_close([ours.end[name] for name in order], expected)


def test_weights_in_and_a_saved_model_out(version, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    with in_keras():
        exec(SETUP, names)
        names["mg"] = in_order()
        exec(program("Pretrained Keras weights in, a saved model out", version), names)
        saved = names["keras"].models.load_model("model.keras").get_weights()
        model = names["build"]()
        model.set_weights(names["pretrained"])
        assert_close(saved, fit(names, model, names["keras"].optimizers.SGD(0.1)))
    np.testing.assert_array_equal(saved[0], names["pretrained"][0])
    assert names["history"].path.startswith("the loop")
