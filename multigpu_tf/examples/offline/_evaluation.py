"""Plays a policy in fresh episodes."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any, Callable

import numpy as np

from ._spaces import Spaces

MAX_EPISODE_STEPS = 2000  # For environments without a limit of their own.
AT_ONCE = 100


def mean_return(
    env_id: str, policy: Callable[[np.ndarray], np.ndarray], episodes: int, rng: np.random.Generator
) -> float:
    """The mean return of whole episodes. ``policy`` works in the networks' units, on many rows."""
    seeds = rng.integers(2**31, size=episodes).tolist()
    groups = (seeds[start : start + AT_ONCE] for start in range(0, episodes, AT_ONCE))
    return sum(_total_reward(env_id, policy, group) for group in groups) / episodes


def _total_reward(
    env_id: str, policy: Callable[[np.ndarray], np.ndarray], seeds: list[int]
) -> float:
    with ExitStack() as stack:
        envs = [stack.enter_context(_make(env_id)) for _ in seeds]
        spaces, action_space = Spaces.of(envs[0]), envs[0].action_space
        playing = [(env, env.reset(seed=seed)[0]) for env, seed in zip(envs, seeds)]
        total = 0.0
        while playing:
            actions = spaces.decode_actions(policy(np.stack([obs for _, obs in playing])))
            actions = actions.astype(action_space.dtype).reshape(-1, *action_space.shape)
            envs, playing = [env for env, _ in playing], []
            for env, action in zip(envs, actions):
                obs, reward, terminated, truncated, _ = env.step(action)
                total += float(reward)
                if not (terminated or truncated):
                    playing.append((env, obs))
    return total


def _make(env_id: str) -> Any:
    import gymnasium

    env = gymnasium.make(env_id, disable_env_checker=True)
    if env.spec is None or env.spec.max_episode_steps is None:
        env = gymnasium.wrappers.TimeLimit(env, MAX_EPISODE_STEPS)
    return gymnasium.wrappers.FlattenObservation(env)
