"""Runs a TensorFlow program on all GPUs, with no edit.

Each run of its sessions, and each of its outermost tf.functions, has its batch shared out among the
devices. Under srun, torchrun or mpirun the processes share each batch too.
"""

from __future__ import annotations

import argparse
import atexit
import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import random
import runpy
import secrets
import sys
import types
from typing import Callable, Sequence

import numpy as np

_RANK_VARIABLES = (
    "WORLD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "SLURM_STEP_NUM_TASKS",
    "SLURM_NTASKS",
)


def _say(text: str) -> None:
    print(f"multigpu_tf: {text}", file=sys.stderr, flush=True)


def _devices(text: str) -> int | list[str]:
    if not text.isdecimal() and ":" in text:
        return text.split(",")
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(
            f"needs a count, or names such as /gpu:0,/gpu:2; got {text!r}"
        )
    return int(text)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    usage = "python -m multigpu_tf [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]"
    parser = argparse.ArgumentParser("multigpu_tf", usage, __doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--devices", type=_devices, metavar="N", help="a count, or names (every GPU)")
    add("--precision", choices=["float32", "bfloat16", "float16"], help="of the products (float32)")
    add("--jit", action="store_true", default=None, help="compile the towers with XLA")
    add("--check", action="store_true", help="compare each kind of training run with one device")
    add(
        "--trusted-network", action="store_true", help="leave the ranks' servers open, as off Linux"
    )
    # All after the program's name is the program's, even what looks like one of these options.
    at = 0
    while at < len(argv) and argv[at].startswith("-") and not argv[at].startswith("-m"):
        at += 2 if argv[at] in ("--devices", "--precision") else 1
    flags, rest = parser.parse_args(argv[:at]), list(argv[at:])
    flags.is_module = bool(rest) and rest[0].startswith("-m")
    flags.program = [*filter(None, [rest[0][2:]]), *rest[1:]] if flags.is_module else rest
    if not flags.program:
        parser.error("name a script, or a module after -m")
    if not (flags.is_module or os.path.exists(flags.program[0])):
        parser.error(f"there is no file {flags.program[0]!r}")
    return flags


class _AfterImport(importlib.abc.MetaPathFinder):
    """Lets the program import TensorFlow, as it may first set variables that TensorFlow reads."""

    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._is_finding = then, False

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        if name != "tensorflow" or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_then_enable(module: types.ModuleType) -> None:
                load(module)
                sys.meta_path.remove(self)
                self._then()

            spec.loader.exec_module = load_then_enable  # type: ignore[method-assign]
        return spec


def _enable(flags: argparse.Namespace, cleanup: contextlib.ExitStack | None = None) -> None:
    """With ``cleanup``, it first joins the launcher's other processes."""
    from multigpu_tf._reduce.peers import peers_of
    from multigpu_tf._session.enable import enable
    from multigpu_tf._session.settings import usage

    group = None
    if cleanup is not None:
        from multigpu_tf import distributed

        group = cleanup.enter_context(
            distributed.join(flags.devices, 600, trusted_network=flags.trusted_network)
        )
        if not peers_of(group).is_alone:
            seed = group.broadcast_object(secrets.randbits(32))
            random.seed(seed)
            np.random.seed(seed)
            _say(f"rank {group.rank} of {group.size}")
    usage.announce = _say
    enable(
        flags.devices if cleanup is None else None,
        jit=flags.jit,
        precision=flags.precision,
        check=flags.check,
        group=group,
    )


def _report(process: int) -> None:
    settings = sys.modules.get("multigpu_tf._session.settings")
    if os.getpid() == process:
        _say(
            str(settings.usage)
            if settings
            else "0% of the work was spread: TensorFlow was not imported"
        )


def _run(flags: argparse.Namespace) -> None:
    """As ``python`` would."""
    path, sys.argv = flags.program[0], flags.program
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    found = os.path.abspath(path) if sys.version_info >= (3, 9) else path
    if flags.is_module:
        runpy._run_module_as_main(path)  # type: ignore[attr-defined]
    elif path.endswith((".zip", ".pyz")) or os.path.isdir(path):
        sys.path[0] = found
        runpy._run_module_as_main("__main__", False)  # type: ignore[attr-defined]
    else:
        main.__file__ = found
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", main.__file__)
        vars(main)["__cached__"], sys.path[0] = None, os.path.dirname(os.path.realpath(path))
        with open(path, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))


def main(argv: Sequence[str]) -> None:
    flags = _parse(argv)
    count = (
        f"{flags.devices} device(s)"
        if isinstance(flags.devices, int)
        else ", ".join(flags.devices or ())
    )
    _say(f"running {flags.program[0]} on {count or 'every GPU that it sees'}")
    atexit.register(_report, os.getpid())
    is_rank = "TF_CONFIG" not in os.environ and any(
        os.environ.get(name, "1") != "1" for name in _RANK_VARIABLES
    )
    try:
        with contextlib.ExitStack() as cleanup:
            if is_rank or "tensorflow" in sys.modules:
                _enable(flags, cleanup if is_rank else None)
            else:
                sys.meta_path.insert(0, _AfterImport(lambda: _enable(flags)))
            _run(flags)
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_next and frames.tb_frame.f_globals is globals():
            frames = frames.tb_next
        sys.excepthook(type(error), error.with_traceback(frames), frames)
        sys.exit(1)


if __name__ == "__main__":
    _LAUNCHER = sys.modules["__main__"]  # the program takes its name
    main(sys.argv[1:])
