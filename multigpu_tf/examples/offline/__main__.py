"""Learns a policy from recorded episodes, without acting in the environment.

  python -m multigpu_tf.examples.ppo --env CartPole-v1 --record expert.parquet
  python -m multigpu_tf.examples.offline --algo bc --data expert.parquet --env CartPole-v1

It reads that example's Parquet and JSON Lines recordings, and RLlib's offline JSON. The environment
gives the shapes of observations and actions, and scores the policy.
"""

from __future__ import annotations

import argparse
import logging
import os
import secrets
import sys
from contextlib import contextmanager
from functools import partial
from typing import Any, Iterator, Sequence

from multigpu_tf import distributed

from .. import _reporting
from .._reporting import fraction, non_negative_float, positive_float, positive_int, require
from ._files import DataError, list_parts
from ._learner import learn
from ._pipeline import survey
from ._records import Reader
from ._spaces import Spaces

DEFAULT_STEPS = {"bc": 5000, "marwil": 5000, "cql": 8000}
TIMEOUT = 600  # Seconds that a learner waits for another, which may be reading or evaluating.


def parse_args(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _reporting.argument_parser("offline", __doc__)
    add = parser.add_argument
    add("--algo", choices=list(DEFAULT_STEPS), required=True, help="cql needs continuous actions")
    add("--data", metavar="PATH", nargs="+", required=True, help="files, folders or glob patterns")
    add("--env", metavar="ID", required=True, help="a Gymnasium environment")
    add("--allow-pickle", action="store_true", help="load RLlib's compressed columns: trusted only")
    add("--normalized-actions", action="store_true", help="the data's actions span -1 to 1")

    def number(flag: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        add(flag, type=kind, default=default, metavar="N", help=f"{text} (%(default)s)", **more)

    number("--workers", positive_int, 1, "learner processes, each with --devices towers")
    number("--readers", positive_int, 1, "CPU workers that prepare each learner's data")
    add("--steps", type=positive_int, metavar="N", help="updates, at least (5000; cql: 8000)")
    number("--iterations", positive_int, 10, "reports and refreshes of advantages, at most")
    number("--batch-size", positive_int, 256, "rows an update, over all workers")
    number("--learning-rate", positive_float, 1e-3, "of every optimizer")
    number("--hidden", positive_int, [64, 64], "layer sizes", nargs="+")
    number("--gamma", fraction, 0.99, "discount")
    number("--beta", non_negative_float, 1.0, "marwil: how much advantages count; 0 is bc")
    number("--cql-weight", non_negative_float, 0.1, "cql: weight of the conservative penalty")
    number("--eval-episodes", positive_int, 100, "fresh episodes for the final returns")
    args = parser.parse_args(argv)
    if args.gamma == 1:
        parser.error("--gamma must be below 1")
    if args.batch_size < args.workers:
        parser.error("--batch-size must be at least --workers, so that each has rows to take")
    args.steps = args.steps or DEFAULT_STEPS[args.algo]
    return args


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Runs the command, and returns what ``--json`` would hold."""
    args = parse_args(argv)
    for module in ("gymnasium", "pyarrow"):
        require(module, "rl")
    reader = Reader(_spaces(args), args.algo != "bc", args.allow_pickle, args.normalized_actions)
    _settle_outputs(args)
    try:
        parts = list_parts(args.data)
        if not parts:
            raise DataError(f"{' '.join(args.data)}: holds no steps")
        reader.read(parts[0])  # Most mistakes show here, without the wait for Ray.
        with _ray(args.workers, args.readers):
            work = partial(learn, args, reader, survey(parts, reader, args.readers * args.workers))
            if args.workers > 1:
                return distributed.launch(work, args.workers, args.devices, timeout=TIMEOUT)[0]
            with distributed.join(devices=args.devices, rank=0, size=1) as group:
                return work(group)
    except DataError as error:
        raise SystemExit(f"--data {error}") from None


def _spaces(args: argparse.Namespace) -> Spaces:
    import gymnasium

    try:
        with gymnasium.make(args.env) as env:
            spaces = Spaces.of(env)
    except (gymnasium.error.Error, ImportError, ValueError) as error:
        raise SystemExit(f"--env {args.env}: {error}") from None
    if args.algo == "cql" and spaces.discrete:
        raise SystemExit(f"--algo cql needs continuous actions, but {args.env} has discrete ones")
    return spaces


def _settle_outputs(args: argparse.Namespace) -> None:
    """Checks the output paths here, and makes them absolute: workers run in another folder."""
    for flag in ("json", "plot", "timeline", "log_dir"):
        if getattr(args, flag):
            setattr(args, flag, os.path.abspath(getattr(args, flag)))
    if args.log_dir:
        _reporting.check_writable("--log-dir", args.log_dir, directory=True)
    files = argparse.Namespace(**{**vars(args), "log_dir": None})
    _reporting.Report("offline", files, x="step", curves=[])


@contextmanager
def _ray(workers: int, readers: int) -> Iterator[None]:
    """Uses the Ray that is running or that RAY_ADDRESS names, or else starts one for this run."""
    address = os.environ.get("RAY_ADDRESS") or "local"
    if address == "local":
        # Ray reads these on import. They keep it on loopback, and its usage statistics off.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
        os.environ.setdefault("RAY_TRAIN_ENABLE_PRINT_PATCH", "0")  # Or each line shows twice.
        # Without a token, any user of this host could start tasks on it.
        if "ray" not in sys.modules:
            os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex())
    ray = require("ray", "rl")
    require("ray.data", "rl")
    if ray.is_initialized():
        yield
        return

    if address == "local" and os.environ.get("RAY_AUTH_MODE") != "token":
        raise RuntimeError("set RAY_AUTH_MODE=token before importing Ray, or start Ray yourself")

    def quiet() -> None:
        # Without a dashboard, one of Ray Train's actors complains of its absence every second.
        name = "ray.train.v2._internal.execution.controller.placement_group_cleaner"
        logging.getLogger(name).setLevel(logging.ERROR)

    local = {
        # Only book-keeping, but with no CPU to spare Ray ends the readers between iterations.
        "num_cpus": max(os.cpu_count() or 1, workers * (1 + readers)),
        "include_dashboard": False,
        "runtime_env": {"worker_process_setup_hook": quiet} if workers > 1 else None,
    }
    ray.init(address, logging_level=logging.WARNING, **(local if address == "local" else {}))
    try:
        yield
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main()
