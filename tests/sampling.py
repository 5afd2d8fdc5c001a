"""A pytest plugin that runs a sample of the tests, and another one at each commit."""

import collections
import datetime
import os
import random
import subprocess
import sys
import time

import pytest

SEED = "MULTIGPU_TF_TEST_SAMPLE"
OUT_OF_TIME = "the sample's time is up"


def pytest_addoption(parser):
    parser.addoption("--cases", type=int, help="run at most this many cases of each test")
    parser.addoption("--seconds", type=float, help="start no test after this many seconds")


def pytest_configure(config):
    cases, seconds = config.getoption("--cases"), config.getoption("--seconds")
    if cases is not None or seconds is not None:
        # xdist's workers inherit the variable, and so collect the same sample.
        seed = os.environ[SEED] = os.environ.get(SEED) or commit_or_date(config.rootpath)
        config.pluginmanager.register(Sample(seed, cases, seconds))


def commit_or_date(folder):
    command = ["git", "rev-parse", "HEAD"]
    try:
        commit = subprocess.check_output(command, cwd=folder, stderr=subprocess.DEVNULL, text=True)
    except (OSError, subprocess.CalledProcessError):
        return datetime.date.today().isoformat()
    return commit[:10]


class Sample:
    def __init__(self, seed, cases, seconds):
        self.seed, self.cases, self.seconds = seed, cases, seconds
        self.deadline = None

    def random(self, purpose):
        # Each environment has its own TensorFlow, and takes another sample.
        return random.Random(f"{self.seed} {os.path.basename(sys.prefix)} {purpose}")

    @pytest.hookimpl(trylast=True)  # after -k and -m
    def pytest_collection_modifyitems(self, config, items):
        if self.cases is not None:
            by_test = collections.defaultdict(list)
            for item in items:
                by_test[item.nodeid.partition("[")[0]].append(item)
            left_out = set()
            for name, cases in by_test.items():
                left_out.update(self.random(name).sample(cases, max(len(cases) - self.cases, 0)))
            config.hook.pytest_deselected(items=list(left_out))
            items[:] = [item for item in items if item not in left_out]
        if self.seconds is not None and items:
            # A rotation, unlike a shuffle, keeps together the tests that share a costly fixture.
            first = self.random("first").randrange(len(items))
            items[:] = items[first:] + items[:first]

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self):
        if self.deadline is None and self.seconds is not None:
            self.deadline = time.monotonic() + self.seconds
        elif self.deadline is not None and time.monotonic() >= self.deadline:
            pytest.skip(OUT_OF_TIME)

    def pytest_terminal_summary(self, terminalreporter):
        skipped = terminalreporter.stats.get("skipped", [])
        late = sum(OUT_OF_TIME in str(report.longrepr) for report in skipped)
        if late:
            terminalreporter.write_line(f"{late} tests were skipped, as {OUT_OF_TIME}.")
        terminalreporter.write_line(
            f"This was a sample. To repeat it, run the same command with {SEED}={self.seed}"
        )
