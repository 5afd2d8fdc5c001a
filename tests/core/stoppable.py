"""A run in a process of its own, which may send itself a signal.

``python -m tests.core.stoppable`` reads one request a line, and forks a run for each. That saves
importing TensorFlow for every test.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time

from tests.doc_examples import ROOT

ROWS, BATCH, EPOCHS, SEED = 31, 4, 3, 3
STEPS_AN_EPOCH = 8
STEPS = EPOCHS * STEPS_AN_EPOCH


@contextlib.contextmanager
def processes():
    """Yields a function that calls ``run`` in a new process, and returns what happened there."""

    def call(directory, **options):
        print(json.dumps({"directory": str(directory), **options}), file=server.stdin, flush=True)
        return json.loads(server.stdout.readline())

    command, pipe = [sys.executable, "-m", "tests.core.stoppable"], subprocess.PIPE
    with subprocess.Popen(command, cwd=ROOT, stdin=pipe, stdout=pipe, text=True) as server:
        yield call


def train(directory, feed="auto", data=None, on_step=lambda: None, **options):
    """A whole program. Returns the weights and the history."""
    import multigpu_tf as mg
    from tests.support import devices, mlp, session, table, v1

    def tower(shard):
        waits = [v1.py_func(lambda _: on_step(), [shard["y"]], [])] if not mg.tower_index() else []
        with v1.control_dependencies(waits):
            x = v1.identity(shard["x"])
        return mlp({**shard, "x": x})

    with v1.Graph().as_default():
        step, optimizer = v1.train.get_or_create_global_step(), v1.train.AdamOptimizer(0.05)
        trainer = mg.Trainer(
            tower, optimizer, table(ROWS), BATCH, devices(2), feed=feed, global_step=step
        )
        with session(2) as sess:
            data = table(ROWS) if data is None else data
            history = trainer.fit(
                sess, data, EPOCHS, seed=SEED, checkpoint_dir=directory, resume=True, **options
            )
            return mg.get_weights(sess), history


def saved_step(directory):
    from tests.support import v1

    latest = v1.train.latest_checkpoint(str(directory))
    return latest and int(v1.train.load_variable(latest, "global_step"))


def run(note, directory, feed="auto", number=None, during=None, earlier="default"):
    """Sends the signal ``number`` during a ``"step"``, a blocked ``"stream"`` or ``"on_epoch"``."""
    from tests.support import batches, table

    started, handled = [], threading.Event()

    def handler(*_):
        note(saved_before_handler=saved_step(directory))
        handled.set()

    def send_and_block():
        os.kill(os.getpid(), number)
        deadline = time.monotonic() + 15
        while not handled.wait(0.01):
            if time.monotonic() > deadline:
                note(end="the signal went unanswered")
                os._exit(1)

    def on_step():
        started.append(None)
        note(started=len(started))
        if during == "step" and len(started) == STEPS_AN_EPOCH + 3:
            os.kill(os.getpid(), number)

    def on_epoch(history):
        if during == "on_epoch" and len(history["loss"]) == 1:
            send_and_block()

    def stream():
        for index, batch in enumerate(batches(table(ROWS), BATCH)):
            if index == 5 and not handled.is_set():
                # The fifth step may be waiting for this batch to be staged.
                while len(started) < 4:
                    time.sleep(0.01)
                time.sleep(0.1)
                send_and_block()
            yield batch

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    if earlier != "default":
        signal.signal(number, handler if earlier == "handler" else signal.SIG_IGN)
    try:
        train(directory, feed, stream if during == "stream" else None, on_step, on_epoch=on_epoch)
        note(end="finished")
    except BaseException as error:
        note(end=type(error).__name__, is_os_error=isinstance(error, OSError), message=str(error))


def in_child(request):
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.dup2(2, 1)  # standard output carries the answers
            signal.alarm(100)
            run(lambda **facts: os.write(writing, f"{json.dumps(facts)}\n".encode()), **request)
        finally:
            os._exit(0)
    os.close(writing)
    facts = {"started": 0}
    with open(reading) as notes:
        for line in notes:
            facts.update(json.loads(line))
    status = os.waitpid(pid, 0)[1]
    if os.WIFSIGNALED(status):
        facts["end"] = signal.Signals(os.WTERMSIG(status)).name
    return facts


def main():
    # Not tests.support, which looks for GPUs: CUDA does not survive a fork.
    import multigpu_tf as mg

    mg.Trainer  # noqa: B018  (imported once, here)
    for line in sys.stdin:
        print(json.dumps(in_child(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
