"""An environment's spaces as plain values, and the way from its units to the networks' and back."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np


class Spaces(NamedTuple):
    """Networks see flat observations, and actions that count from 0 or lie between -1 and 1."""

    obs_size: int
    first_state: int | None  # Of a Discrete observation, which becomes one-hot.
    action_size: int  # The number of choices, or of dimensions.
    first_action: int | None  # Of a Discrete action.
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @classmethod
    def of(cls, env: Any) -> Spaces:
        from gymnasium.spaces import Box, Discrete, flatdim

        states, actions = env.observation_space, env.action_space
        obs = flatdim(states), int(states.start) if isinstance(states, Discrete) else None
        if isinstance(actions, Discrete):
            return cls(*obs, int(actions.n), int(actions.start))
        if isinstance(actions, Box) and actions.is_bounded() and (actions.low < actions.high).all():
            low, high = (tuple(bound.ravel().tolist()) for bound in (actions.low, actions.high))
            return cls(*obs, len(low), None, low, high)
        raise ValueError(f"actions must be Discrete or a bounded Box, not {actions}")

    @property
    def discrete(self) -> bool:
        return self.first_action is not None

    def encode_obs(self, obs: np.ndarray) -> np.ndarray:
        obs = obs.reshape(len(obs), -1)
        if self.first_state is not None and obs.shape[1] == 1:  # RLlib's are one-hot already.
            states = _indices(obs, self.first_state, self.obs_size)
            return (states[:, None] == np.arange(self.obs_size)).astype(np.float32)
        return _sized(obs, self.obs_size)

    def encode_actions(self, actions: np.ndarray, *, normalized: bool = False) -> np.ndarray:
        actions = actions.reshape(len(actions), -1)
        if self.first_action is not None:
            return _indices(actions, self.first_action, self.action_size)
        actions = _sized(actions, self.action_size)
        if not normalized:
            actions = 2 * (actions - self.low) / np.subtract(self.high, self.low) - 1
        # A recorder may have kept a sample from before the environment clipped it.
        return np.clip(actions, -1, 1).astype(np.float32)

    def decode_actions(self, actions: np.ndarray) -> np.ndarray:
        if self.first_action is not None:
            return actions + self.first_action
        return (np.clip(actions, -1, 1) + 1) / 2 * np.subtract(self.high, self.low) + self.low


def _sized(rows: np.ndarray, size: int) -> np.ndarray:
    if rows.shape[1] != size:
        raise ValueError(f"has {rows.shape[1]} values a step, but the environment has {size}")
    return rows.astype(np.float32)


def _indices(rows: np.ndarray, first: int, count: int) -> np.ndarray:
    _sized(rows, 1)
    values = rows[:, 0]
    wrong = (values != np.round(values)) | (values < first) | (values >= first + count)
    if wrong.any():
        raise ValueError(
            f"holds {values[wrong][0]:g}, but the environment takes whole numbers "
            f"from {first} to {first + count - 1}"
        )
    return (values - first).astype(np.int32)
