"""A run that the kill test starts again and again. ``python -m tests.core.resumable DIR KILLS``"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import multigpu_tf as mg
from tests.support import devices, mlp, session, table, v1


def train(directory, on_ready=lambda: None):
    data = table(203)
    with v1.Graph().as_default():
        # Makes a save long enough to be hit.
        v1.get_variable("ballast", [200_000], trainable=False, initializer=v1.ones_initializer())
        step = v1.train.get_or_create_global_step()
        trainer = mg.Trainer(
            mlp, v1.train.AdamOptimizer(0.01), data, 4, devices(2), global_step=step
        )
        with session(2) as sess:
            history = trainer.fit(
                sess,
                data,
                40,
                seed=1,
                checkpoint_dir=directory,
                checkpoint_every=None if directory is None else 7,
                resume=directory is not None,
                on_epoch=lambda _: on_ready(),
            )
            weights = mg.get_weights(sess)
    del weights["ballast"]
    return {"loss": history["loss"], **{n: np.ravel(w).tolist() for n, w in weights.items()}}


def in_child(work):
    """Forks before any session exists, which saves importing TensorFlow for each restart."""
    pid = os.fork()
    if pid == 0:
        try:
            work()
            os._exit(0)
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(1)
    return pid


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the run did not get there")
        time.sleep(0.0002)


def main(root, kills):
    directory, ready, rng, in_save = root / "run", root / "ready", random.Random(0), 0
    mg.Trainer  # noqa: B018  (imported once, here)
    for kill in range(kills):
        pid = in_child(lambda: train(directory, ready.touch))
        try:
            wait_for(ready.exists)
            time.sleep(rng.uniform(0, 0.03))
            if kill % 2:
                wait_for(lambda: any(directory.glob("*.json.partial")))
        finally:
            os.kill(pid, signal.SIGKILL)
            status = os.waitpid(pid, 0)[1]
        if not os.WIFSIGNALED(status):
            raise RuntimeError("the run ended before it was killed")
        in_save += any(directory.glob("*.partial"))
        ready.unlink()
    result = {"resumed": train(directory), "unbroken": train(None), "kills_in_a_save": in_save}
    (root / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
