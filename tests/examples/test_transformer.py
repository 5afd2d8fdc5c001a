import numpy as np
import pytest

from multigpu_tf.examples import transformer


@pytest.mark.filterwarnings("error:Only .* of the arithmetic")
def test_one_more_line_reaches_the_same_loss():
    document = transformer.main("--devices 3 --steps 50 --batch-size 8".split())
    letters = transformer._sentences()
    shares = np.unique(letters[letters > 0], return_counts=True)[1] / (letters > 0).sum()
    assert document["one_device"] < -(shares * np.log(shares)).sum()  # beats counting letters
    assert document["towers"] == pytest.approx(document["one_device"], rel=1e-3)
