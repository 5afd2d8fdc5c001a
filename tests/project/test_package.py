"""The installed package, away from the checkout.

The environments for older TensorFlow versions hold no extra, so there this also shows that the
declared dependencies are enough.
"""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.doc_examples import ROOT

OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation", "--quiet"]


def python(*arguments, **options):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, check=True, timeout=250, stdout=subprocess.PIPE, **options
    ).stdout


def wheel(folder):
    source = folder / "source"
    shutil.copytree(ROOT / "multigpu_tf", source / "multigpu_tf")
    for name in ("setup.py", "pyproject.toml", "README.rst"):
        shutil.copy(ROOT / name, source)
    python("-m", "pip", "wheel", *OFFLINE, "--wheel-dir", folder, source)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        pytest.skip("not a git checkout")
    return "git+" + ROOT.as_uri()


@pytest.mark.parametrize("origin", [wheel, git_url])
def test_the_installed_package_runs_the_benchmark(origin, tmp_path):
    site = tmp_path / "site"
    python("-m", "pip", "install", *OFFLINE, "--target", site, origin(tmp_path))
    away = dict(cwd=tmp_path, env={**os.environ, "PYTHONPATH": str(site)})
    home = python("-c", "import multigpu_tf; print(multigpu_tf.__file__)", **away)
    assert home.decode().startswith(str(site))
    flags = "--devices 1 --rounds 1 --seconds 0.01 --threads default --json out.json"
    assert b"examples/sec" in python("-m", "multigpu_tf.benchmark", *flags.split(), **away)
    assert json.loads((tmp_path / "out.json").read_text())["version"] == 1
    assert json.loads((tmp_path / "timeline.json").read_text())["traceEvents"]
