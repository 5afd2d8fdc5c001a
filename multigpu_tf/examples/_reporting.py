"""The flags and the outputs that all examples share: progress, TensorBoard, a curve and JSON.

parser = argument_parser("ppo", __doc__)
args = parser.parse_args(argv)
with Report("ppo", args, x="iteration", curves=["return"]) as report:
    for iteration in range(1, 11):
        report.log(iteration, {"return": ..., "loss": ...})
    return report.finish({"eval_return": ...})
"""

from __future__ import annotations

import argparse
import importlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any, Callable, Mapping, Sequence

import numpy as np
import tensorflow as tf

FORMAT_VERSION = 1


def require(module: str, extra: str) -> Any:
    """Imports an optional dependency, or exits with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise SystemExit(
            f"Cannot import {module} ({error}). "
            f'Install it with `pip install ".[{extra}]"` in a clone of multigpu_tf.'
        ) from error


def _checked(kind: type, accepts: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = None
        if value is None or not accepts(value):
            raise argparse.ArgumentTypeError(f"expected {wanted}, got {text!r}")
        return value

    return parse


# Types for `add_argument`.
positive_int = _checked(int, lambda value: value > 0, "a positive integer")
non_negative_int = _checked(int, lambda value: value >= 0, "an integer of 0 or more")
positive_float = _checked(float, lambda value: 0 < value < math.inf, "a positive number")
non_negative_float = _checked(float, lambda value: 0 <= value < math.inf, "a number of 0 or more")
fraction = _checked(float, lambda value: 0 <= value <= 1, "a number from 0 to 1")
_seed = _checked(int, lambda value: 0 <= value < 2**31, "an integer from 0 to 2147483647")


def _devices(text: str) -> int | list[str]:
    return [name.strip() for name in text.split(",")] if ":" in text else positive_int(text)


def argument_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """A parser with --devices, --seed, --json, --log-dir, --plot and --timeline."""
    parser = argparse.ArgumentParser(
        prog=f"python -m multigpu_tf.examples.{name}",
        description=description,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument_group("flags of every example").add_argument
    add("--devices", type=_devices, help="a count, or names such as /gpu:0,/gpu:2 (every GPU)")
    add("--seed", type=_seed, default=0, help="seed of all randomness (%(default)s)")
    add("--json", metavar="PATH", help="write the settings, results and history here")
    add("--log-dir", metavar="DIR", help="write TensorBoard scalars here")
    add("--plot", metavar="PATH", help="draw the learning curve here (.png, .svg or .pdf)")
    add("--timeline", metavar="PATH", help="write a Chrome trace of one training step here")
    return parser


def check_writable(flag: str, path: str, *, directory: bool = False) -> None:
    """Makes the folder for an output, or exits: better now than after the training."""
    folder = Path(path) if directory else Path(path).parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SystemExit(f"{flag} {path}: cannot make its folder: {error}") from error
    if not directory and Path(path).is_dir():
        raise SystemExit(f"{flag} {path}: expected a file name, but this is a folder")
    if not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise SystemExit(f"{flag} {path}: no permission to write there")


class Report:
    """Prints a run's progress and writes the files that the common flags ask for.

    Args:
        name: The example's name.
        args: The flags, from a parser made by `argument_parser`.
        x: What the first argument of `log` counts.
        curves: The scalars that the learning curve shows, one panel each.
    """

    def __init__(
        self, name: str, args: argparse.Namespace, *, x: str, curves: Sequence[str]
    ) -> None:
        self.history: list[dict[str, float]] = []
        self._name, self._args, self._x, self._curves = name, args, x, curves
        self._timeline = args.timeline
        self._writer = None
        self._started, self._cpu_started = time.perf_counter(), time.process_time()
        for flag in ("json", "plot", "timeline"):
            if getattr(args, flag):
                check_writable(f"--{flag}", getattr(args, flag))
        if args.plot:
            if Path(args.plot).suffix.lower() not in (".png", ".svg", ".pdf"):
                raise SystemExit(f"--plot {args.plot}: expected a .png, .svg or .pdf file")
            require("matplotlib", "plot")
        if args.log_dir:
            check_writable("--log-dir", args.log_dir, directory=True)
            with tf.Graph().as_default():  # FileWriter refuses to start in eager mode.
                self._writer = tf.compat.v1.summary.FileWriter(args.log_dir)

    def __enter__(self) -> Report:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._writer is not None:
            self._writer.close()

    def take_timeline(self) -> str | None:
        """The `timeline` argument for `fit`: the path once, then None, so one fit is traced."""
        path, self._timeline = self._timeline, None
        return path

    def log(self, step: int, scalars: Mapping[str, float]) -> None:
        """Records and prints one point. NaN stands for a value that is not known yet."""
        point = {self._x: int(step), **_plain(scalars)}
        self.history.append(point)
        print(_line(point), flush=True)
        if self._writer is not None:
            summary = tf.compat.v1.Summary()
            for tag in scalars:
                if point[tag] is not None:
                    summary.value.add(tag=tag, simple_value=point[tag])
            self._writer.add_summary(summary, int(step))
            self._writer.flush()

    def finish(self, results: Mapping[str, Any]) -> dict[str, Any]:
        """Prints the results, writes the JSON and the curve, and returns what the JSON holds."""
        results = {
            **_plain(results),
            "seconds": time.perf_counter() - self._started,
            "cpu_seconds": time.process_time() - self._cpu_started,
        }
        print(_line({k: v for k, v in results.items() if not isinstance(v, (list, dict))}))
        document = {
            "format_version": FORMAT_VERSION,
            "example": self._name,
            "tensorflow": tf.__version__,
            "settings": _plain(vars(self._args)),
            **results,
            "history": self.history,
        }
        if self._args.json:
            text = json.dumps(document, indent=1, allow_nan=False)
            Path(self._args.json).write_text(text + "\n", encoding="utf-8")
        if self._args.plot:
            self._draw()
        return document

    def _draw(self) -> None:
        # A bare Figure needs no display and leaves pyplot's global state alone.
        figure = require("matplotlib.figure", "plot").Figure(figsize=(5 * len(self._curves), 3.2))
        for axes, curve in zip(
            figure.subplots(1, len(self._curves), squeeze=False)[0], self._curves
        ):
            points = [point for point in self.history if point.get(curve) is not None]
            axes.plot([p[self._x] for p in points], [p[curve] for p in points], marker=".")
            axes.set(title=self._name, xlabel=self._x, ylabel=curve)
            axes.grid(alpha=0.3)
        figure.tight_layout()
        figure.savefig(self._args.plot, dpi=100)


def _plain(value: Any) -> Any:
    """`value` in types that strict JSON has: no NumPy, no paths, and null for NaN."""
    if isinstance(value, (np.ndarray, np.generic)):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _line(values: Mapping[str, Any]) -> str:
    def show(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
        return "-" if value is None else str(value)

    return "  ".join(f"{name} {show(value)}" for name, value in values.items())
