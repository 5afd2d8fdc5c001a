"""``python -m multigpu_tf`` runs a program as ``python`` does."""

import re
import signal

import pytest

from tests.doc_examples import ROOT
from tests.session.launching import launch, python

INTROSPECTING = """
import pickle, signal, sys, neighbour
class Own: pass
handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
print(__name__, __file__, sys.argv, sys.path[0], __package__, handlers, sorted(globals()))
print(type(pickle.loads(pickle.dumps(Own()))), "tensorflow" in sys.modules, repr(sys.stdin.read()))
sys.exit(7)
"""

TRAINING = """
import os
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
import numpy as np, tensorflow.compat.v1 as tf
tf.disable_eager_execution()
x, w = tf.placeholder(tf.float32, [None, 1]), tf.Variable([[1.0]])
step = tf.train.GradientDescentOptimizer(1.0).minimize(tf.reduce_mean(x @ w))
with tf.Session() as sess:
    sess.run(tf.global_variables_initializer())
    for _ in range(3):
        sess.run(step, {x: [[1], [2], [9]]})
    print(sess.run(w))
"""


@pytest.mark.parametrize("program", [["code/main.py"], ["-m", "main"], ["code"]])
def test_the_program_cannot_tell(program, tmp_path):
    (tmp_path / "code").mkdir()
    for name in ("main.py", "code/main.py", "code/__main__.py"):
        (tmp_path / name).write_text(INTROSPECTING)
        (tmp_path / name).with_name("neighbour.py").touch()
    command = [*program, "--devices", "9", "-m", "--help", "two words"]
    expected, got = (run(tmp_path, *command, status=7) for run in (python, launch))
    tidy = lambda text: text.replace("'__annotations__', ", "")  # noqa: E731
    assert tidy(got.stdout) == tidy(expected.stdout) and "two words" in got.stdout


def test_a_traceback_and_a_signal_are_the_programs(tmp_path):
    (tmp_path / "bad.py").write_text("def f():\n    raise KeyError(3)\nf()\n")
    expected, got = (run(tmp_path, "bad.py", status=1).stderr for run in (python, launch))
    assert re.sub("multigpu_tf: .*\n", "", got) == expected
    (tmp_path / "killed.py").write_text("import os\nos.kill(os.getpid(), 15)\n")
    launch(tmp_path, "killed.py", status=-signal.SIGTERM)


def test_it_says_what_it_uses_and_what_was_spread(tmp_path):
    (tmp_path / "train.py").write_text(TRAINING)
    result = launch(tmp_path, "--check", "train.py")
    assert result.stdout == "[[-11.]]\n"
    for text in ("multigpu_tf: using /", "Outputs and variables agree", "was spread: 3 of 5 runs"):
        assert text in result.stderr


@pytest.mark.parametrize(
    "arguments, problem",
    [
        ([], "name a script"),
        (["none.py"], "no file"),
        (["--devices", "0", "a.py"], "needs a count"),
    ],
)
def test_a_wrong_command(arguments, problem, tmp_path):
    assert problem in python(tmp_path, "-m", "multigpu_tf", *arguments, status=2).stderr


def test_the_quickstarts_script():
    pytest.importorskip("sklearn")
    result = launch(ROOT, "--check", "scripts/digits.py", "--epochs", "8")
    assert float(re.search(r"accuracy ([\d.]+)", result.stdout)[1]) > 0.95
    assert "Outputs and variables agree" in result.stderr and re.search(
        "spread: 4[89] of 50", result.stderr
    )
