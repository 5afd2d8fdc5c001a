"""The command line's flags, checked before anything slow starts."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any, Callable, Iterable, Sequence

from ._check_plan import CHECKS
from ._workloads import MODELS

FEEDS = ("staged", "resident")
METHODS = ("concat", "add_n", "packed", "nccl", "auto")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m multigpu_tf.benchmark",
        description="Measures examples/sec beside other ways to train towers, and explains it.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("what is trained").add_argument
    add("--model", type=_names(MODELS), default=["policy"], help=_any_of(MODELS, "policy"))
    add(
        "--devices",
        type=_counts,
        help="tower counts, as in 1,2,4 (default: 1,2, or 1 and all GPUs)",
    )
    add("--batch-size", type=_count, metavar="N", help="the global batch (default: the model's)")
    add("--width", type=_count, metavar="N", help="hidden units, or the first layer's channels")

    add = parser.add_argument_group("who runs").add_argument
    add("--feed", type=_names(FEEDS), help=_any_of(FEEDS, "both"))
    add("--method", choices=METHODS, help="default: concat for staged steps, auto for Trainer")
    add("--jit", action="store_true", help="also time Trainer(jit=True)")
    add("--peers", action="store_true", help="also time MirroredStrategy, RLlib and our jit=True")
    add(
        "--threads",
        choices=("tuned", "default"),
        default="tuned",
        help="each runner's best of a few thread settings (default), or its default one",
    )
    add(
        "--workers",
        type=_count,
        default=1,
        metavar="N",
        help="train in N local processes, beside MultiWorkerMirroredStrategy",
    )

    add = parser.add_argument_group("for how long").add_argument
    add("--rounds", type=_count, default=5, metavar="N", help="turns for each runner (default: 5)")
    add("--seconds", type=_seconds, default=0.4, metavar="S", help="of a turn (default: 0.4)")
    add("--timeout", type=_seconds, default=600, metavar="S", help="of any wait (default: 600)")

    add = parser.add_argument_group("what is written").add_argument
    add(
        "--timeline",
        type=_output,
        metavar="PATH",
        help="the last row's Chrome trace (default: timeline.json)",
    )
    add("--json", type=_output, metavar="PATH", help="all results")
    add("--plot", type=_output, metavar="PATH", help="the scaling as a picture (needs matplotlib)")

    add = parser.add_argument_group("instead of a race").add_mutually_exclusive_group().add_argument
    add("--explain", metavar="TIMELINE", help="explain a timeline that Trainer.fit wrote")
    add(
        "--checks",
        type=_checks,
        nargs="?",
        const=list(CHECKS),
        help="side measurements: " + _any_of(CHECKS, "all"),
    )
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    flags = parser.parse_args(argv)
    if flags.explain is not None:
        _allow_only(parser, flags, "explain", "json")
    elif flags.checks:
        _allow_only(parser, flags, "checks", "json", "devices", "feed", "timeout")
    if flags.plot:
        _check_plot(parser, flags.plot)
    if flags.feed is None:
        flags.feed = list(FEEDS) if flags.workers == 1 else ["resident"]
    if flags.timeline is None:
        flags.timeline = "timeline.json"
    return flags


def _allow_only(parser: argparse.ArgumentParser, flags: Any, mode: str, *others: str) -> None:
    for name, value in vars(flags).items():
        if name not in (mode, *others) and value != parser.get_default(name):
            parser.error(f"--{name.replace('_', '-')} has no meaning with --{mode}")


def _check_plot(parser: argparse.ArgumentParser, path: str) -> None:
    try:
        from matplotlib.backend_bases import FigureCanvasBase
    except ImportError:
        parser.error('--plot needs matplotlib: in a clone, pip install ".[plot]"')
    if Path(path).suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error(f"--plot: {path} should end in a picture format, such as .png or .svg")


def _any_of(names: Iterable[str], default: str) -> str:
    return f"any of {','.join(names)} (default: {default})"


def _names(known: Iterable[str]) -> Callable[[str], list[str]]:
    def names(text: str) -> list[str]:
        chosen = list(dict.fromkeys(text.split(",")))
        for name in chosen:
            if name not in known:
                raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(known)}")
        return chosen

    return names


def _checks(text: str) -> list[str]:
    return list(CHECKS) if text == "all" else _names(CHECKS)(text)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return sorted({_count(part) for part in text.split(",")})


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds <= 86400:
        raise argparse.ArgumentTypeError(f"expected seconds above 0, up to a day, got {text!r}")
    return seconds


def _output(text: str) -> str:
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{path} is a directory")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no directory {path.parent}")
    return text
