"""Killed, stalled and disagreeing ranks.

Each test ruins a group, and spends most of its time waiting. So the groups start one after another
before the first test, and do their waiting side by side.
"""

import contextlib
import inspect
import os
import signal
import time

import pytest

import multigpu_tf as mg
from multigpu_tf import distributed
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import tf
from tests.distributed.ranks import Died, Ranks, failure_of, leave
from tests.support import column, linear, sgd

SHORT, LONG = 4, 600


def begins_with(body, size, timeout):
    """The test's ``ranks`` are in a group, and are calling ``body`` with the test's parameters."""

    def decorate(test):
        test.beginning = body, size, timeout
        return test

    return decorate


@pytest.fixture(scope="module")
def begun(request):
    with contextlib.ExitStack() as stack:
        by_test = {}
        for item in request.session.items:
            if getattr(item, "module", None) is request.module:
                body, size, timeout = item.function.beginning
                names = list(inspect.signature(body).parameters)[1:]
                by_test[item] = ranks = stack.enter_context(Ranks(size)).join(timeout)
                ranks.start(body, *(item.callspec.params[name] for name in names))
        yield by_test


@pytest.fixture
def ranks(begun, request):
    with begun[request.node] as own:
        yield own


def endless_sums(group, before_sum=tf.identity):
    def body(step):
        return [group._all_sum(before_sum(step)) // group.size + 1]

    return compat.while_loop(lambda step: step >= 0, body, [tf.constant(0, tf.int64)])


def at_step(when, action):
    """An op that passes the step on, after calling ``action`` at one of them."""

    def hook(step):
        if step == when:
            action()
        return step

    return lambda step: tf.reshape(tf.py_func(hook, [step], tf.int64), [])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def lose_a_rank(rank, victim, where):
    group = distributed.current()
    with tf.Graph().as_default():
        variable = tf.Variable(7)
        loop = endless_sums(group, at_step(20, die) if rank == victim else tf.identity)
        with group.session() as sess:
            sess.run(variable.initializer)
            if where == "loop":
                failures = [failure_of(lambda: sess.run(loop))]
            else:
                group.barrier()
                if rank == victim:
                    time.sleep(0.5)
                    die()
                first = group.barrier if where == "host" else sess.make_callable(loop)
                failures = [failure_of(first)]
            failures += [failure_of(group.barrier), failure_of(lambda: sess.run(loop))]
            kept = sess.run(variable)
    leave()
    return failures, kept


@pytest.mark.parametrize("where", ["host", "first sum", "loop"])
@pytest.mark.parametrize("victim", [0, 2])
@begins_with(lose_a_rank, 3, LONG)
def test_a_killed_rank_makes_the_others_raise_within_10_seconds(ranks, victim, where):
    outcomes = ranks.outcomes()
    assert isinstance(outcomes.pop(victim), Died)
    for failures, kept in outcomes:
        assert kept == 7
        for message, seconds in failures:
            assert f"rank {victim} was lost" in message and seconds < 10
    assert sorted(ranks.exit_codes()) == [-signal.SIGKILL, 0, 0]


def die_with_a_child(rank):
    if rank == 0:
        return failure_of(distributed.current().barrier)
    if os.fork() == 0:
        time.sleep(12)
        os._exit(0)
    die()


@begins_with(die_with_a_child, 2, LONG)
def test_a_forked_child_does_not_hide_its_parents_death(ranks):
    message, seconds = ranks.outcome(0)
    assert "rank 1 was lost" in message and seconds < 10


def stall(rank, victim, how):
    group = distributed.current()
    halt = {
        "stopped": lambda: os.kill(os.getpid(), signal.SIGSTOP),
        "busy": lambda: time.sleep(600),
    }[how.split()[0]]
    if how.endswith("on the host"):
        return halt() if rank == victim else failure_of(group.barrier)
    with tf.Graph().as_default():
        loop = endless_sums(group, at_step(5, halt) if rank == victim else tf.identity)
        with group.session() as sess:
            return failure_of(lambda: sess.run(loop))


@pytest.mark.parametrize(
    "victim, how, expected",
    [
        (1, "busy on the host", "waiting for rank 1 to"),
        (2, "busy in a loop", "waiting for rank 2 to"),
        (2, "stopped in a loop", "no answer from rank 2"),
        (0, "stopped on the host", "no answer from rank 0"),
    ],
)
@begins_with(stall, 3, SHORT)
def test_a_stalled_rank_is_named_at_the_timeout(ranks, victim, how, expected):
    for rank in {0, 1, 2} - {victim}:
        message, seconds = ranks.outcome(rank)
        assert f"timed out after {SHORT} s" in message and expected in message
        assert SHORT - 1 < seconds < SHORT + 20


def run_long(rank):
    """Sums that each end in time, in one run that takes longer than the timeout."""
    group = distributed.current()

    def body(step):
        slow = tf.py_func(lambda _: time.sleep(0.25 * rank), [step], [])
        with tf.control_dependencies([slow]):
            return [group._all_sum(tf.identity(step)) // 2 + 1]

    with tf.Graph().as_default(), group.session() as sess:
        start = [tf.constant(0, tf.int64)]
        return sess.run(compat.while_loop(lambda step: step < 6 * SHORT, body, start)[0])


@begins_with(run_long, 2, SHORT)
def test_the_timeout_bounds_each_wait_not_the_run(ranks):
    assert ranks.results() == [6 * SHORT] * 2


def disagree(rank, about):
    group = distributed.current()
    with tf.Graph().as_default(), group.session() as sess:
        shape = [2 + rank] if about == "shape" else [2]
        dtype = tf.int64 if rank and about == "dtype" else tf.float64
        total = group._all_sum(tf.ones(shape, dtype))
        return failure_of(group.barrier if rank and about == "kind" else lambda: sess.run(total))


@pytest.mark.parametrize(
    "about, expected",
    [("shape", "Shape mismatch"), ("dtype", "different oper"), ("kind", "different oper")],
)
@begins_with(disagree, 2, SHORT)
def test_different_collectives_give_an_error_not_a_sum(ranks, about, expected):
    for message, _ in ranks.results():
        assert expected in message


def leave_early(rank, error):
    if rank == 1:
        return leave(error)
    return failure_of(distributed.current().barrier)


@pytest.mark.parametrize(
    "error, expected",
    [(KeyError("x"), "rank 1 raised KeyError: 'x'"), (None, "rank 1 has left the group")],
)
@begins_with(leave_early, 2, LONG)
def test_a_rank_that_leaves_early_is_named_before_the_timeout(ranks, error, expected):
    (message, seconds), _ = ranks.results()
    assert message == expected and seconds < 20


def lose_a_rank_in_fit(rank, feed):
    group = distributed.current()
    with tf.Graph().as_default():
        step = tf.train.get_or_create_global_step()

        def tower(shard):
            fuse = at_step(9, die if rank == 1 else lambda: None)(step.read_value())
            with tf.control_dependencies([fuse]):
                return linear(shard)

        data = column(range(100))
        trainer = mg.Trainer(tower, sgd(), data, 4, group=group, feed=feed, global_step=step)
        with group.session() as sess:
            sess.run(tf.global_variables_initializer())
            trainer.fit(sess, data, max_steps=2)
            return failure_of(lambda: trainer.fit(sess, data)), sess.run(step)


def lose_a_rank_in_steps(rank):
    group = distributed.current()
    with tf.Graph().as_default():
        data = column(range(100))
        feed = mg.StagedFeed(data, 4, group.devices)
        loss = mg.Towers(linear, feed, group=group).outputs["loss"]
        with group.session() as sess:
            sess.run(tf.global_variables_initializer())
            steps = feed.steps(sess, loss, data)
            next(steps)
            group.barrier()
            if rank == 1:
                time.sleep(1)
                die()
            return failure_of(lambda: list(steps))


@begins_with(lose_a_rank_in_steps, 2, LONG)
def test_a_rank_killed_in_a_users_own_loop_is_named(ranks):
    message, seconds = ranks.outcome(0)
    assert "rank 1 was lost" in message and seconds < 10


@pytest.mark.parametrize("feed", ["resident", "staged"])
@begins_with(lose_a_rank_in_fit, 2, LONG)
def test_a_rank_killed_during_fit_is_named(ranks, feed):
    (message, seconds), step = ranks.outcome(0)
    assert "rank 1 was lost" in message and seconds < 10 and step in (8, 9)
