"""The suite's own ``--cases`` and ``--seconds``."""

import os
import re
import subprocess
import sys

import pytest

from tests.doc_examples import ROOT
from tests.sampling import SEED

SUITE = """
import pytest

@pytest.mark.parametrize("case", range(100))
def test_many(case):
    pass

def test_one():
    pass
"""


@pytest.fixture
def run(tmp_path):
    """Runs a small suite. Returns the tests that passed, and all that pytest printed."""

    def run(*arguments, seed=""):
        command = [sys.executable, "-m", "pytest", "-p", "tests.sampling", "-rp", *arguments]
        variables = {SEED: seed, "PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        env = {**os.environ, **variables, "PYTEST_ADDOPTS": ""}
        printed = subprocess.check_output(command, cwd=tmp_path, env=env, text=True)
        return re.findall(r"PASSED \S+::(\S+)", printed), printed

    (tmp_path / "test_small.py").write_text(SUITE)
    return run


def test_each_commit_takes_other_cases_and_the_printed_seed_repeats_them(run, tmp_path):
    def git(*arguments):
        author = ["-c", "user.name=a", "-c", "user.email=a@example.com", "-c", "commit.gpgsign=0"]
        subprocess.run(["git", *author, *arguments], cwd=tmp_path, check=True)

    def sample_of_a_new_commit():
        git("commit", "-q", "--allow-empty", "-m", "Change nothing")
        return run("--cases", "10")

    git("init", "-q")
    first, printed = sample_of_a_new_commit()
    assert len(first) == 11 and "test_one" in first
    assert sample_of_a_new_commit()[0] != first
    assert run("--cases", "10", seed=re.search(SEED + r"=(\S+)", printed)[1])[0] == first


def test_a_time_limit_skips_the_rest_and_says_so(run):
    passed, printed = run("--seconds", "0", seed="a")
    assert len(passed) == 1 and "100 tests were skipped" in printed
    assert any(run("--seconds", "0", seed=seed)[0] != passed for seed in "bcde")
    assert len(run("--seconds", "1000")[0]) == 101
