"""Small steps whose times can be worked out on paper."""

import pytest

from multigpu_tf.benchmark._simulate.hardware import HOST, Hardware
from multigpu_tf.benchmark._simulate.predict import predict, traffic
from multigpu_tf.benchmark._simulate.scheduler import Task, finish_times
from multigpu_tf.benchmark._simulate.step import Kernel, Step, Transfer, Wait

A, B = ("a",), ("b",)
# A millisecond for each MS of arithmetic, of memory traffic or on a link.
UNIT, MS = Hardware(1e-3, 4e-3, 1, op_us=0, link_speed=1, link_us=0), 1e6


@pytest.mark.parametrize(
    ("tasks", "times"),
    [
        pytest.param([Task(A, 2), Task(A, 3), Task(B, 4)], [2, 5, 4], id="one at a time"),
        pytest.param([Task(A, 2), Task(B, 3), Task(A, 1, [0, 1])], [2, 3, 4], id="join"),
        pytest.param([Task((), 2), Task((), 2), Task((), 0, [0])], [2, 2, 2], id="no resource"),
        pytest.param([Task(A, 1, latency=5), Task(A, 1, latency=5)], [6, 7], id="latency overlaps"),
        pytest.param([Task(A, 0), Task(A, 0), Task(A, 1)], [0, 0, 1], id="no time"),
        pytest.param(
            [Task(A, 5), Task(A, 1, [4]), Task(A, 1, [3]), Task(B, 1), Task(B, 1)],
            [5, 7, 6, 1, 2],
            id="first ready goes first",
        ),
        pytest.param(
            [Task(B, 1), Task(A, 1, [0]), Task(B, 10, [1]), Task(A, 5)],
            [1, 6, 16, 5],
            id="no looking ahead",
        ),
        pytest.param(
            [Task(A, 2), Task(A + B, 1), Task(B, 3)], [2, 4, 3], id="needs both resources"
        ),
    ],
)
def test_finish_times(tasks, times):
    assert finish_times(tasks) == times


def test_a_cycle_is_refused():
    with pytest.raises(ValueError, match="2 tasks wait for each other"):
        finish_times([Task(A, 1), Task(A, 1, [2]), Task(A, 1, [1])])


def step(*work):
    return Step(work, ["0", "1", "2", "3"], rows=1, model_bytes=1)


def step_ms(*work, hardware=UNIT):
    return pytest.approx(predict(step(*work), hardware).step_ms)


def test_a_kernel_is_bound_by_arithmetic_or_by_memory():
    assert step_ms(Kernel("0", 8 * MS, 3 * MS)) == 8
    assert step_ms(Kernel("0", 8 * MS, 3 * MS, half=True)) == 3
    assert step_ms(Kernel("0", 8 * MS, 0), hardware=UNIT._replace(op_us=500)) == 8.5


def test_one_link_serves_a_star_in_turn_and_a_ring_uses_all_at_once():
    assert step_ms(*(Transfer("0", other, MS) for other in "123")) == 3
    assert step_ms(*(Transfer(other, "0", MS) for other in "123")) == 3
    assert step_ms(*(Transfer(a, b, MS) for a, b in zip("0123", "1230"))) == 1


def test_a_signal_pays_latency_and_does_not_queue():
    work = Transfer("0", "1", 5 * MS), Transfer("0", "1", 0), Kernel("1", 9 * MS, 0, [1])
    assert step_ms(*work, hardware=UNIT._replace(link_us=1000)) == 10


def test_a_gradient_overlaps_the_backward_pass_only_if_the_graph_lets_it():
    layers = Kernel("1", 4 * MS, 0), Kernel("1", 4 * MS, 0, [0])
    early = Transfer("1", "0", 3 * MS, [0]), Transfer("1", "0", 3 * MS, [1])
    late = Wait([0, 1]), Transfer("1", "0", 3 * MS, [2]), Transfer("1", "0", 3 * MS, [2])
    assert predict(step(*layers, *early), UNIT) == pytest.approx((11, 8, 8, 6))
    assert predict(step(*layers, *late), UNIT) == pytest.approx((14, 8, 8, 6))


def test_the_host_has_its_own_speeds():
    work = Kernel("host", 1e12 * HOST.tflops, 0), Transfer("host", "0", 1e9 * HOST.link_speed, [0])
    assert step_ms(*work) == 2000 + (HOST.op_us + HOST.link_us) / 1000


def test_the_busiest_device_is_a_tower_with_most_bytes_in_and_out():
    moves = [("0", "1", 5), ("1", "2", 4), ("host", "3", 7), ("host", "2", 3)]
    assert traffic(step(*(Transfer(*move) for move in moves))) == ("1", 5, 4)
