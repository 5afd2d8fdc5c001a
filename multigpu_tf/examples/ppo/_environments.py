"""Gymnasium environments in one form: vector or image observations, and flat actions."""

from __future__ import annotations

import importlib.util
from typing import Any, Iterator, Sequence

import numpy as np

from multigpu_tf.examples._reporting import require

gym = require("gymnasium", "rl")

# Without some limit, a greedy policy that walks in circles would never finish its evaluation.
FALLBACK_EPISODE_STEPS = 10_000


def is_image(space: Any) -> bool:
    return isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1


def make_env(
    env_id: str, observe: Sequence[int] | None = None, max_episode_steps: int | None = None
) -> Any:
    """An environment whose observations are vectors, or uint8 images with channels last."""
    if env_id not in gym.registry and importlib.util.find_spec("ale_py"):
        gym.register_envs(require("ale_py", "rl"))
    try:
        env = gym.make(env_id, max_episode_steps=max_episode_steps)
    except (gym.error.Error, ImportError) as error:
        hint = ' Atari needs `pip install ".[rl]"`.' if env_id.startswith("ALE/") else ""
        raise ValueError(f"cannot make --env {env_id}: {error}{hint}") from error
    if hasattr(env.unwrapped, "ale"):
        env.close()
        env = _atari(env_id, max_episode_steps)
    elif env.spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, FALLBACK_EPISODE_STEPS)

    space = env.observation_space
    if is_image(space):
        if len(space.shape) != 3:
            env = gym.wrappers.ReshapeObservation(env, (*space.shape[:2], -1))
    elif not space.is_np_flattenable:
        raise ValueError(f"the observations of {env_id} have no fixed size: {space}")
    elif not (isinstance(space, gym.spaces.Box) and len(space.shape) == 1):
        env = gym.wrappers.FlattenObservation(env)
    return env if observe is None else _keep_entries(env, list(observe))


def make_vector_env(make: Any, count: int) -> Any:
    """`count` environments that the caller resets, so it sees each episode's last observation."""
    return gym.vector.SyncVectorEnv(
        [make] * count, autoreset_mode=gym.vector.AutoresetMode.DISABLED
    )


def _atari(env_id: str, max_episode_steps: int | None) -> Any:
    """The last four frames, in grey and at half size."""
    env = gym.make(env_id, obs_type="grayscale", frameskip=4, max_episode_steps=max_episode_steps)

    def shrink(frames: np.ndarray) -> np.ndarray:
        return frames[:, ::2, ::2].transpose(1, 2, 0)

    env = gym.wrappers.FrameStackObservation(env, 4)
    space = gym.spaces.Box(0, 255, shrink(env.observation_space.low).shape, np.uint8)
    return gym.wrappers.TransformObservation(env, shrink, space)


def _keep_entries(env: Any, entries: list[int]) -> Any:
    space = env.observation_space
    if is_image(space) or not all(0 <= entry < space.shape[0] for entry in entries):
        raise ValueError(
            f"--observe takes indices into a vector, but got {entries} for observations "
            f"of shape {space.shape}"
        )
    kept = gym.spaces.Box(space.low[entries], space.high[entries], dtype=space.dtype)
    return gym.wrappers.TransformObservation(env, lambda obs: obs[entries], kept)


class ActionLayout:
    """Any action space as one row of numbers: its discrete choices, then its real values.

    Attributes:
        choices: The number of options of each discrete choice.
        reals: The number of real values. Where one has bounds, -1 and 1 stand for them.
    """

    def __init__(self, space: Any) -> None:
        self.space = space
        self.choices: list[int] = []
        self.reals = 0
        self._measure(space)

    def _measure(self, space: Any) -> None:
        spaces = gym.spaces
        if isinstance(space, spaces.Discrete):
            self.choices.append(int(space.n))
        elif isinstance(space, spaces.MultiDiscrete):
            self.choices += space.nvec.ravel().tolist()
        elif isinstance(space, spaces.MultiBinary):
            self.choices += [2] * int(np.prod(space.shape))
        elif isinstance(space, spaces.Box):
            self.reals += space.low.size
        elif isinstance(space, (spaces.Tuple, spaces.Dict)):
            for part in space.values() if isinstance(space, spaces.Dict) else space:
                self._measure(part)
        else:
            raise ValueError(f"actions of this space have no fixed size: {space}")

    def decode(self, rows: np.ndarray) -> Any:
        """Rows from the policy, as the actions that a vector environment takes."""
        choices = len(self.choices)
        return _decode(self.space, iter(rows.T[:choices]), iter(rows.T[choices:]))


def _decode(space: Any, choices: Iterator[np.ndarray], reals: Iterator[np.ndarray]) -> Any:
    if isinstance(space, gym.spaces.Dict):
        return {key: _decode(part, choices, reals) for key, part in space.items()}
    if isinstance(space, gym.spaces.Tuple):
        return tuple(_decode(part, choices, reals) for part in space)
    columns = reals if isinstance(space, gym.spaces.Box) else choices
    values = np.stack([next(columns) for _ in range(int(np.prod(space.shape)))], axis=1)
    values = values.reshape(-1, *space.shape)
    if columns is choices:
        return (values + getattr(space, "start", 0)).astype(space.dtype)
    bounded = space.bounded_below & space.bounded_above
    low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
    values = low / 2 + high / 2 + values * (high / 2 - low / 2)
    if not np.issubdtype(space.dtype, np.floating):
        values = np.rint(values)
    return np.clip(values, space.low, space.high).astype(space.dtype)
