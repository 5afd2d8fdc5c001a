"""With no option set, the library picks the form and the towers. No test here reads a clock."""

import numpy as np
import pytest

import multigpu_tf as mg
from multigpu_tf._compile.choose import forms, towers
from multigpu_tf._compile.choose.chooser import Chooser
from multigpu_tf._compile.choose.forms import ALL_COMPILED, COMPILED, PLAIN, Candidate, Outlook
from multigpu_tf._compile.plan.report import Load
from multigpu_tf._tf import compat, sessions, walk
from tests.core.ways import logged, needs_xla
from tests.support import (
    assert_same_weights,
    batches,
    devices,
    mlp,
    session,
    sgd,
    table,
    train_plainly,
    v1,
    weight,
)

pytestmark = pytest.mark.usefixtures("graph")
STEP, COST = 1e-3, 1.0


def play(steps, paces, gain=0.6, times=True, is_known=True, real_cost=COST):
    """A run on a scripted clock. Returns the chooser, each step's form, and the seconds."""
    others = [Candidate(COMPILED, COST, gain), Candidate(ALL_COMPILED, COST)]
    chooser = Chooser(Outlook(STEP, [Candidate(PLAIN), *others], "as its ops are small"), times)
    taken, seen, total = [], {PLAIN}, 0.0
    for step in range(steps):
        form = chooser.choose((steps - step) * is_known)
        seconds = STEP * paces[[PLAIN, COMPILED, ALL_COMPILED].index(form)]
        seconds += real_cost * (form not in seen)
        chooser.note(form, 1, seconds)
        taken.append(form)
        seen.add(form)
        total += seconds
    return chooser, taken, total


@pytest.mark.parametrize("steps", [10, 1500, 4100, 10_100, 12_000, 20_200, 25_000])
@pytest.mark.parametrize("gain, paces", [(0.6, [1, 0.4, 3]), (0.6, [1, 2, 3]), (0, [1, 1.3, 3])])
@pytest.mark.parametrize("is_known", [True, False])
def test_choosing_costs_a_run_a_tenth_at_most_even_if_the_rule_is_wrong(
    steps, gain, paces, is_known
):
    assert play(steps, paces, gain, is_known=is_known)[2] <= 1.105 * steps * STEP


def test_a_form_that_cost_more_than_expected_puts_the_next_off():
    _, taken, _ = play(55_000, [1, 1.3, 3], is_known=False, real_cost=3 * COST)
    assert 40_000 < taken.index(ALL_COMPILED) < 41_000


@pytest.mark.parametrize("remaining, first", [(2000, forms.FIXED), (20_000, COMPILED)])
def test_a_cheap_form_comes_first_while_the_favourite_is_too_dear(remaining, first):
    others = [Candidate(COMPILED, COST, 0.6), Candidate(forms.FIXED, COST / 10)]
    chooser = Chooser(Outlook(STEP, [Candidate(PLAIN), *others], ""), True)
    for _ in range(2):
        chooser.note(chooser.choose(), 1, STEP)
    assert chooser.choose(remaining) == first


def test_long_steps_are_not_risked_in_a_short_run():
    chooser = Chooser(Outlook(5.0, [Candidate(PLAIN), Candidate(COMPILED, COST)], ""), True)
    for _ in range(2):
        chooser.note(chooser.choose(), 1, 5.0)
    assert chooser.choose(30) == PLAIN and chooser.choose(32) == COMPILED


def test_the_steps_to_come_count_at_the_best_steady_pace():
    chooser = Chooser(Outlook(9 * STEP, [Candidate(PLAIN), Candidate(COMPILED, COST)], ""), True)
    for pace, is_steady in [(9, False), (9, False), (1, True), (9, True)]:
        assert chooser.choose(9000) == PLAIN
        chooser.note(PLAIN, 1, pace * STEP, is_steady)
    assert chooser.choose(9000) == PLAIN and chooser.choose(11_000) == COMPILED


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("paces", [[1, 0.4, 3], [1, 1.3, 3], [1, 0.9, 0.5]])
def test_a_long_run_ends_at_the_fastest_form(paces, is_known):
    chooser, taken, _ = play(60_000, paces, is_known=is_known)
    assert taken[-1] == [PLAIN, COMPILED, ALL_COMPILED][np.argmin(paces)]
    assert chooser.is_final and "times as fast" in chooser.reason()


@pytest.mark.parametrize("is_known, plain_steps", [(True, 0), (False, 20_000)])
def test_a_run_that_must_repeat_goes_by_the_rule_whatever_the_clock_says(is_known, plain_steps):
    for paces in ([1, 0.4, 0.1], [1, 9, 9]):
        chooser, taken, _ = play(21_000, paces, times=False, is_known=is_known)
        assert taken == [PLAIN] * plain_steps + [COMPILED] * (21_000 - plain_steps)
        assert chooser.reason() == ", by the rule, as its ops are small"


@needs_xla
@pytest.mark.parametrize("width, favourite", [(8, True), (2048, False)])
def test_on_a_cpu_the_rule_compiles_only_small_ops(graph, width, favourite):
    x = v1.placeholder(v1.float32, [256, width])
    v1.tanh(x @ v1.placeholder(v1.float32, [width, width]))
    found = forms.outlook(graph.get_operations(), "/cpu:0", 256, is_fixed=True).candidates[1]
    assert found.form == COMPILED and bool(found.gain) == favourite


@pytest.fixture
def free_compiling(monkeypatch):
    """So that a run of 60 steps is a long one."""
    real = forms.outlook

    def cheap(*arguments, **options):
        found = real(*arguments, **options)
        cost = 1.5 * found.step_seconds
        return found._replace(candidates=[c._replace(cost=cost) for c in found.candidates])

    monkeypatch.setattr("multigpu_tf._train.run.tuner.outlook", cheap)
    monkeypatch.setattr("multigpu_tf._session.kinds.outlook", cheap)


@needs_xla
@pytest.mark.parametrize("count, words", [(1, "compiled as one call"), (2, "compiled by device")])
@pytest.mark.parametrize("is_stream", [False, True])
def test_fit_changes_form_within_a_run_and_says_why(
    graph, free_compiling, caplog, count, words, is_stream
):
    data = table(23)
    v1.set_random_seed(1)
    trainer = mg.Trainer(mlp, sgd(0.01), data, 7, devices(count))
    with session(count) as sess:
        graph.finalize()
        short = trainer.fit(sess, data, seed=1).path
        long = batches(data, 7, 20, 2)
        path = (trainer.fit(sess, long) if is_stream else trainer.fit(sess, data, 20, seed=2)).path
        steps = [*batches(data, 7, 1, 1), *batches(data, 7, 20, 2)]
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, sgd(0.01), steps))
    assert "not compiled, as the run is too short" in short
    assert f"{words}, by the rule" in path and graph.finalized and not logged(caplog)


@needs_xla
@pytest.mark.parametrize("way", ["loop", "single steps", "session"])
def test_compiled_forms_keep_off_the_plain_forms_threads(monkeypatch, free_compiling, way):
    pools, make = [], v1.Session._make_callable_from_options

    def noted(sess, options):
        ends = map(sess.graph.as_graph_element, [*options.fetch, *options.target])
        is_compiled = any("Call" in op.type for op in walk.ancestors(list(ends)))
        pools.append((is_compiled, options.run_options.inter_op_thread_pool))
        return make(sess, options)

    monkeypatch.setattr(sessions.BaseSession, "_make_callable_from_options", noted)
    data = table(21)
    v1.set_random_seed(1)
    if way == "session":
        fed = {name: v1.placeholder(v1.float64, [None, *c.shape[1:]]) for name, c in data.items()}
        step = sgd(0.01).minimize(mlp(fed)["loss"])
        with mg.Session(devices=devices(2)) as sess:
            sess.run(v1.global_variables_initializer())
            for _ in range(90):
                sess.run(step, {fed[name]: column for name, column in data.items()})
    else:
        trainer = mg.Trainer(mlp, sgd(0.01), data, 7, devices(2))
        with session(2) as sess:
            trainer.fit(sess, data, 30, feed_dict=(lambda _: {}) if way != "loop" else None)
    assert {pool for is_compiled, pool in pools if is_compiled} - {1} == {2}
    assert {pool for is_compiled, pool in pools if not is_compiled} - {1} == {0}


@needs_xla
def test_data_of_many_lengths_is_compiled_for_few(monkeypatch):
    trainer = mg.Trainer(mlp, sgd(0.01), table(1), 7, devices(1), jit=True)
    lengths, padded = set(), mg._data.resident._padded
    monkeypatch.setattr(
        mg._data.resident, "_padded", lambda a: (lengths.add(len(padded(a)[0])), padded(a))[1]
    )
    with session(1) as sess:
        for rows in range(20, 30):
            trainer.fit(sess, table(rows), seed=1)
        steps = [batch for rows in range(20, 30) for batch in batches(table(rows), 7, 1, 1)]
        assert_same_weights(mg.get_weights(sess), train_plainly(mlp, sgd(0.01), steps))
    assert len(lengths) == 1


@pytest.mark.parametrize(
    "work, expected", [(1e6, 1), (2e10, 2), (1e12, 8)], ids=["small", "middling", "large"]
)
def test_more_work_gets_more_gpus(work, expected):
    gpus = [f"/gpu:{index}" for index in range(8)]
    assert towers.that_pays(Load(60, work, 0, 1e6), gpus, 1).towers == expected


@pytest.mark.parametrize("rows, expected", [(8, 1), (1 << 16, 4)])
def test_a_trainer_takes_the_gpus_that_pay_and_traces_once(monkeypatch, rows, expected):
    calls = []

    def tower(batch):
        calls.append(None)
        return v1.reduce_mean(
            v1.tanh(batch["x"] @ weight("a", [3, 1024])) @ weight("b", [1024] * 2)
        )

    monkeypatch.setattr(compat, "device_count", lambda kind: 4)
    trainer = mg.Trainer(tower, sgd(), table(1), rows)
    assert trainer.towers.devices == [f"/gpu:{index}" for index in range(expected)]
    assert len({v.device for v in v1.trainable_variables()}) == min(expected, 2) and len(calls) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_trainer_that_gave_devices_up_trains_as_one_device(monkeypatch, free_compiling, count):
    monkeypatch.setattr("multigpu_tf._train.trainer.resolve", lambda _: devices(3))
    monkeypatch.setattr(towers, "that_pays", lambda *_: towers.Count(count, "some"))
    data = table(23)
    trainer = mg.Trainer(mlp, sgd(0.01), data, 7)
    with session(count) as sess:
        assert trainer.fit(sess, data, 20, seed=1, validation=data).path.endswith("on some")
        expected = train_plainly(mlp, sgd(0.01), batches(data, 7, 20, 1))
        assert_same_weights(mg.get_weights(sess), expected)
        assert len(trainer.predict(sess, data)["prediction"]) == 23
