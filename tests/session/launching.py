"""Runs programs in processes of their own."""

import os
import subprocess
import sys

from tests.doc_examples import ROOT
from tests.support import devices

LAUNCHER = ["-m", "multigpu_tf", "--devices", ",".join(devices(2))]
ENVIRONMENT = {
    **os.environ,
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
}


def python(folder, *arguments, status=0, under=()):
    command = [*under, sys.executable, *arguments]
    result = subprocess.run(
        command, cwd=folder, env=ENVIRONMENT, capture_output=True, text=True, timeout=300, input=""
    )
    assert result.returncode == status, result.stderr[-4000:]
    return result


def launch(folder, *arguments, **options):
    return python(folder, *LAUNCHER, *arguments, **options)
