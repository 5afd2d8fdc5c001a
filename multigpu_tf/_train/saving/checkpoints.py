"""A directory of ordinary checkpoints, each with its resume state, that a kill cannot spoil.

``model.ckpt-N.resume.json`` marks checkpoint N as whole. While N is being written or deleted, that
file has the suffix ``.partial``, so the next save knows what it may clear away.
"""

from __future__ import annotations

import contextlib
import logging
import os
import re
from typing import Iterator, NamedTuple, Sequence

from multigpu_tf._checks import warn
from multigpu_tf._data.sources import Saved
from multigpu_tf._tf import compat
from multigpu_tf._tf.compat import Session, tf
from multigpu_tf._train.saving import archive, folder, position
from multigpu_tf._train.saving.position import Position

_STATE, _TENSORS, _PARTIAL, _DAMAGED = ".resume.json", ".resume.zip", ".partial", ".damaged"
_NAME = re.compile(r"model\.ckpt-(\d+)((?:\.index|\.data-|\.resume\.(?:json|zip)|_temp).*)")

_files = tf.io.gfile
_log = logging.getLogger("multigpu_tf")


class Found(NamedTuple):
    """A whole checkpoint."""

    number: int
    prefix: str
    position: Position
    states: list[Saved]  # by rank
    is_complete: bool  # whether its format holds all that a step changes


class Checkpoints:
    def __init__(
        self, directory: str, savers: Sequence[tf.train.Saver], call: contextlib.ExitStack
    ) -> None:
        """Holds the folder until ``call`` ends. The first saver saves; any of them may restore."""
        self._directory = folder.plain_name(directory)
        self._damaged: dict[int, str] = {}
        self._savers = savers
        self._writer = position.Writer()
        self._runs: dict[int, str | None] = {}  # by checkpoint
        if set(self._directory) & set("[*?"):
            raise ValueError(
                f"checkpoint_dir {self._directory} has one of [ * ? in its path. TensorFlow takes "
                "those for a pattern, and could not read the checkpoints back."
            )
        with self._failing_as("keep checkpoints"):
            self._readable, self._require_held = call.enter_context(folder.claimed(self._directory))

    def warn_of_other_runs(self, run: str) -> None:
        runs = set(map(self._run_of, self._numbers(_STATE)))
        if runs and run not in runs:
            warn(
                f"{self._directory} holds another run's checkpoints. They stay, but a later resume "
                "will go on with this new run. To go on with the old one, pass resume=True."
            )

    def save(self, sess: Session, step: int, state: Position, states: Sequence[Saved]) -> None:
        """Raises ``OSError`` on failure, with all earlier checkpoints intact."""
        with self._failing_as("save a checkpoint"):
            self._require_held()
            self._sweep()
            # Take a number above all in the folder, so that the highest is always the newest.
            taken = [n for n, suffix in self._entries() if not suffix.endswith(_DAMAGED)]
            number = max([step, *(n + 1 for n in taken)])
            prefix = self._prefix(number)
            try:
                with _files.GFile(prefix + _STATE + _PARTIAL, "w") as file:
                    file.write(self._writer.text(state))
                if any(states):
                    with _files.GFile(prefix + _TENSORS, "wb") as file:
                        file.write(archive.packed(states))
                with sess.graph.as_default():
                    self._savers[0].save(
                        sess,
                        self._prefix(number, self._readable),
                        write_meta_graph=False,
                        write_state=False,
                    )
                self._flush(number)
                _files.rename(prefix + _STATE + _PARTIAL, prefix + _STATE, overwrite=True)
            except BaseException:
                with contextlib.suppress(OSError, tf.errors.OpError):
                    self._sweep()
                raise
            self._runs[number] = state.run
            self._prune(state.run)

    def newest(self) -> Found | None:
        """None if the directory has no checkpoint yet."""
        numbers = self._numbers(_STATE)
        if not numbers and tf.train.get_checkpoint_state(self._directory) is not None:
            raise ValueError(
                f"cannot resume: the checkpoints in {self._directory} have no resume state, so fit "
                "did not write them. Restore one with a Saver, and use another checkpoint_dir."
            )
        for number in reversed(numbers):
            try:
                return self._verified(number)
            except position.NewerFormatError:
                raise
            except Exception as error:  # the reader raises several kinds, by TensorFlow version
                self._damaged[number] = f"{self._prefix(number)} is damaged ({_reason(error)})"
        if self._damaged:
            raise ValueError(f"cannot resume: {'; '.join(self._damaged.values())}")
        return None

    def restore(self, sess: Session, found: Found) -> None:
        """Loads the variables, and sets aside the damaged checkpoints that came after."""
        self._load(sess, found.number)
        for bad, message in self._damaged.items():
            _log.warning("%s; resuming from %s instead.", message, found.prefix)
            self._set_aside(bad)
        listing = tf.train.get_checkpoint_state(self._directory)
        if self._damaged or listing is None or listing.model_checkpoint_path != found.prefix:
            self._prune(found.position.run)

    def _load(self, sess: Session, number: int) -> None:
        for saver in self._savers:
            try:
                with sess.graph.as_default():
                    return saver.restore(sess, self._prefix(number, self._readable))
            except (tf.errors.NotFoundError, tf.errors.InvalidArgumentError) as error:
                if saver is self._savers[-1]:
                    detail = re.search(r"(Key|tensor_name =) .*|Assign requires.*|$", error.message)
                    raise ValueError(
                        f"cannot resume: {self._prefix(number)} does not fit this model's "
                        f"variables. {detail and detail[0]}"
                    ) from error

    def _state(self, number: int) -> tuple[Position, list[dict[str, str]] | None]:
        with _files.GFile(self._prefix(number) + _STATE) as file:
            return position.from_json(file.read())

    def _run_of(self, number: int) -> str | None:
        """None if the resume state cannot be read."""
        if number not in self._runs:
            self._runs[number] = None
            with contextlib.suppress(ValueError, TypeError, KeyError, tf.errors.OpError):
                self._runs[number] = self._state(number)[0].run
        return self._runs[number]

    def _verified(self, number: int) -> Found:
        """Reads everything once, as a restore that fails halfway has changed variables."""
        (state, kept), prefix = self._state(number), self._prefix(number)
        states = archive.from_version_2(kept or [])
        if kept is None and _files.exists(prefix + _TENSORS):
            with _files.GFile(prefix + _TENSORS, "rb") as file:
                states = archive.unpacked(file.read())
        reader = tf.train.load_checkpoint(self._prefix(number, self._readable))
        for name in reader.get_variable_to_shape_map():
            with contextlib.suppress(tf.errors.UnimplementedError):  # a dtype NumPy lacks
                reader.get_tensor(name)
        return Found(number, prefix, state, states, kept is None)

    def _set_aside(self, number: int) -> None:
        for path in sorted(self._paths(number), key=lambda path: path.endswith(_STATE)):
            _files.rename(path, path + _DAMAGED, overwrite=True)

    def _prune(self, run: str) -> None:
        numbers = [number for number in self._numbers(_STATE) if self._run_of(number) == run]
        kept = numbers[-(compat.checkpoints_to_keep(self._savers[0]) or 0) :]
        names = [os.path.basename(self._prefix(number)) for number in kept]
        listing = tf.train.generate_checkpoint_state_proto("", names[-1], names)
        index = os.path.join(self._directory, "checkpoint")
        with _files.GFile(index + _PARTIAL, "w") as file:
            file.write(str(listing))
        folder.flush(index + _PARTIAL)
        _files.rename(index + _PARTIAL, index, overwrite=True)
        folder.flush(self._directory)
        for number in numbers[: len(numbers) - len(kept)]:
            state = self._prefix(number) + _STATE
            _files.rename(state, state + _PARTIAL, overwrite=True)
        self._sweep()

    def _sweep(self) -> None:
        for number in self._numbers(_STATE + _PARTIAL):
            for path in sorted(self._paths(number), key=lambda path: path.endswith(_PARTIAL)):
                (_files.rmtree if _files.isdir(path) else _files.remove)(path)

    def _flush(self, number: int) -> None:
        for path in self._paths(number):
            folder.flush(path)

    def _entries(self) -> list[tuple[int, str]]:
        matches = map(_NAME.fullmatch, _files.listdir(self._directory))
        return sorted((int(match[1]), match[2]) for match in matches if match)

    def _numbers(self, wanted: str) -> list[int]:
        return [number for number, suffix in self._entries() if suffix == wanted]

    def _paths(self, wanted: int) -> list[str]:
        return [
            self._prefix(number) + suffix
            for number, suffix in self._entries()
            if number == wanted and not suffix.endswith(_DAMAGED)
        ]

    def _prefix(self, number: int, directory: str | None = None) -> str:
        return os.path.join(directory or self._directory, f"model.ckpt-{number}")

    @contextlib.contextmanager
    def _failing_as(self, action: str) -> Iterator[None]:
        try:
            yield
        except (OSError, tf.errors.OpError) as error:
            raise OSError(
                f"could not {action} in {self._directory}: {_reason(error)}. "
                "Earlier checkpoints are intact."
            ) from error


def _reason(error: BaseException) -> str:
    lines = [line.strip() for line in str(getattr(error, "message", error)).splitlines()]
    # TensorFlow wraps the cause in a traceback; the line that names the file has it.
    telling = [line for line in lines if "model.ckpt" in line]
    return (telling or lines or [type(error).__name__])[0]
