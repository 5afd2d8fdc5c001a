"""The command line's flags, checked before anything slow starts."""

from __future__ import annotations

import argparse
import math
import re
from pathlib import Path
from typing import Callable, Iterable, Sequence

from ._check_plan import CHECKS
from ._lineup import RECORDS
from ._models import MODELS
from ._simulate.hardware import MEANINGS, NETWORKS, PRESETS

FEEDS = ("staged", "resident")
METHODS = ("concat", "add_n", "packed", "nccl", "auto")

# What runs in place of a race, and the flags that each such mode takes beside --json.
_BY_TOWER = ("model", "devices", "tower_rows", "width", "method", "timeout")
_TIMES = ("rounds", "seconds", "timeout")
_NETWORK = ("hosts", "communication", "network_speed", "network_us")
MODE_FLAGS = {
    "explain": (),
    "checks": ("devices", "feed", "timeout"),
    "real_scaling": (*_BY_TOWER, "rounds", "seconds", "feed", "jit", "peers", "threads"),
    "slow_link": ("model", "batch_size", "width", "method", "threads", *_TIMES),
    "simulate": (*_BY_TOWER, "traced_rows", *MEANINGS, *_NETWORK),
    "calibrate": (*_BY_TOWER, "traced_rows", "rounds", "seconds"),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m multigpu_tf.benchmark",
        description="Measures examples/sec beside other ways to train towers, and explains it.",
        allow_abbrev=False,
    )
    add = parser.add_argument_group("what is trained").add_argument
    add(
        "--model",
        type=_models,
        default=["policy"],
        help=_any_of(MODELS, "policy") + "; with --simulate also MODULE:FUNCTION",
    )
    add(
        "--devices",
        type=_counts,
        help="tower counts, as in 1,2,4 (default: 1,2, or 1 and all GPUs)",
    )
    add("--batch-size", type=_count, metavar="N", help="the global batch (default: the model's)")
    add(
        "--tower-rows",
        type=_count,
        metavar="N",
        help="each tower's batch, for --real-scaling, --simulate and --calibrate",
    )
    add("--width", type=_count, metavar="N", help="hidden units, or the first layer's channels")

    add = parser.add_argument_group("who runs").add_argument
    add("--feed", type=_names([*FEEDS, RECORDS]), help=f"{_any_of(FEEDS, 'both')}; or {RECORDS}")
    add("--method", choices=METHODS, help="default: concat for staged steps, auto for Trainer")
    add("--jit", action="store_true", help="also time Trainer(jit=True)")
    add("--peers", action="store_true", help="time all peers, and all our faces")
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
    add("--real-scaling", action="store_true", help="time N towers on N cores, or on N GPUs")
    add("--slow-link", action="store_true", help="race two workers over a slowed link, as root")
    add(
        "--simulate",
        type=_names(PRESETS),
        nargs="?",
        const=list(PRESETS),
        help="predict a step on GPUs that need not be here: " + _any_of(PRESETS, "both"),
    )
    add("--calibrate", action="store_true", help="simulate this machine, beside a measurement")

    add = parser.add_argument_group("what is simulated").add_argument
    add("--traced-rows", type=_count, metavar="N", help="the most rows a tower really computes")
    for field, meaning in MEANINGS.items():
        number = _not_negative if field.endswith("_us") else _positive
        add(_dashed(field), type=number, metavar="X", help=meaning)
    add("--hosts", type=_counts, help="counts of hosts, each with the most --devices")
    add("--communication", choices=NETWORKS, help="between the hosts (default: nccl)")
    add("--network-speed", type=_positive, metavar="X", help="a host's, in Gbit/s (default: 25)")
    add("--network-us", type=_not_negative, metavar="X", help="microseconds for each hop")
    return parser


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    flags = parser.parse_args(argv)
    _check_mode(parser, flags)
    if flags.traced_rows == 1 and flags.tower_rows != 1:
        parser.error("--traced-rows must be 2 or more: shapes are extended from two batch sizes")
    if not flags.hosts and any(getattr(flags, name) is not None for name in _NETWORK):
        parser.error("--communication, --network-speed and --network-us need --hosts")
    users = [model for model in flags.model if ":" in model]
    if users and not flags.simulate:
        parser.error(f"--model {users[0]} needs --simulate")
    if users and (flags.width or flags.method):
        parser.error(f"--width and --method do not reach {users[0]}; set them in the function")
    if flags.plot:
        _check_plot(parser, flags.plot)
    if RECORDS in (flags.feed or ()) and (len(flags.feed) > 1 or flags.workers > 1 or flags.checks):
        parser.error(f"--feed {RECORDS} is a race of its own, within one process")
    if flags.feed is None:
        flags.feed = list(FEEDS) if flags.workers == 1 else ["resident"]
    if flags.timeline is None:
        flags.timeline = "timeline.json"
    return flags


def _check_mode(parser: argparse.ArgumentParser, flags: argparse.Namespace) -> None:
    given = [name for name, value in vars(flags).items() if value != parser.get_default(name)]
    mode = next((name for name in given if name in MODE_FLAGS), None)
    for name in given:
        if mode and name not in (mode, "json", *MODE_FLAGS[mode]):
            parser.error(f"{_dashed(name)} has no meaning with {_dashed(mode)}")
        if not mode and name in ("tower_rows", "traced_rows", *MEANINGS, *_NETWORK):
            modes = [_dashed(other) for other, names in MODE_FLAGS.items() if name in names]
            parser.error(f"{_dashed(name)} needs {' or '.join(modes)}")


def _dashed(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def _models(text: str) -> list[str]:
    users = [name for name in text.split(",") if re.fullmatch(r"\w+(\.\w+)*:\w+", name)]
    return _names([*MODELS, *users])(text)


def _checks(text: str) -> list[str]:
    return list(CHECKS) if text == "all" else _names(CHECKS)(text)


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, got {text!r}")
    return int(text)


def _counts(text: str) -> list[int]:
    return sorted({_count(part) for part in text.split(",")})


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan


def _positive(text: str) -> float:
    if not 0 < _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number above 0, got {text!r}")
    return float(text)


def _not_negative(text: str) -> float:
    if not 0 <= _number(text) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a number of 0 or more, got {text!r}")
    return float(text)


def _seconds(text: str) -> float:
    seconds = _number(text)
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
