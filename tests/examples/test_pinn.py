import numpy as np
import pytest

from multigpu_tf.examples import pinn


@pytest.mark.slow
def test_the_net_finds_the_exact_solution_in_the_loop(caplog):
    document = pinn.main("--devices 2 --epochs 8".split())
    assert document["relative_error"] < 0.02
    assert "one step per call" not in caplog.text


def test_three_uneven_towers_train_as_one_does():
    one, three = (pinn.main(f"--devices {n} --points 770 --epochs 2".split()) for n in (1, 3))
    assert len(three["history"]) == 2
    for point, expected in zip(three["history"], one["history"]):
        assert point == pytest.approx(expected, rel=1e-3)


def test_the_exact_solution_solves_the_equation():
    x, t = np.random.RandomState(0).uniform(size=(2, 200))
    u, h = pinn._exact, 1e-4
    u_t = (u(x, t + h) - u(x, t - h)) / (2 * h)
    u_x = (u(x + h, t) - u(x - h, t)) / (2 * h)
    u_xx = (u(x + h, t) - 2 * u(x, t) + u(x - h, t)) / h**2
    assert np.abs(u_t).max() > 0.5
    np.testing.assert_allclose(u_t + u(x, t) * u_x, 0.05 * u_xx, atol=1e-5)


def test_the_net_is_given_no_value_inside_the_domain():
    points = pinn._training_points(1600, seed=0)
    inside = (points["t"] > 0) & (points["x"] > 0) & (points["x"] < 1)
    assert inside.sum() == 1200
    np.testing.assert_array_equal(points["on_edge"], ~inside)
    assert not points["given"][inside].any()
