#!/usr/bin/env python3
"""Runs this clone's benchmark, installed or not. See --help and docs/benchmark.rst."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from multigpu_tf.benchmark.__main__ import main

    sys.exit(main())
