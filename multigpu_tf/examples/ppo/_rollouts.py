"""Acting in vectorised environments: rollouts to train on, and whole episodes."""

from __future__ import annotations

from collections import deque
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

import multigpu_tf as mg
from multigpu_tf.examples.ppo._environments import ActionLayout, gym, is_image
from multigpu_tf.examples.ppo._policy import STATE_SIZE, Policy

v1 = tf.compat.v1
RunningMeanStd = gym.wrappers.utils.RunningMeanStd


class Actor:
    """Runs `policy` one step at a time, on the variables that the learner created."""

    def __init__(self, sess: tf.compat.v1.Session, policy: Policy, observation_space: Any) -> None:
        self.policy, self._sess = policy, sess
        shape, images = observation_space.shape, is_image(observation_space)
        self._moments = None if images else RunningMeanStd(shape=shape)
        self._obs = v1.placeholder(tf.uint8 if images else tf.float32, [None, *shape])
        self._state = v1.placeholder(tf.float32, [None, STATE_SIZE])
        with v1.variable_scope(v1.get_variable_scope(), reuse=True):
            outputs = policy.network(
                self._obs[:, None] if policy.recurrent else self._obs, self._state
            )
        self._fetches = [
            tf.reshape(outputs["params"], [-1, policy.param_count]),
            tf.reshape(outputs["values"], [-1]),
        ] + ([outputs["state"]] if policy.recurrent else [])

    def initial_state(self, count: int) -> np.ndarray:
        return np.zeros((count, STATE_SIZE if self.policy.recurrent else 0), np.float32)

    def prepare(self, obs: np.ndarray, *, learn: bool = False) -> np.ndarray:
        """Standardises vectors by their running moments. Images stay uint8."""
        if self._moments is None:
            return obs
        if learn:
            self._moments.update(obs.astype(np.float64))
        scaled = (obs - self._moments.mean) / np.sqrt(self._moments.var + 1e-8)
        return np.clip(scaled, -10, 10).astype(np.float32)

    def step(self, inputs: np.ndarray, state: np.ndarray) -> list[np.ndarray]:
        """The distributions, the values and the next state, for prepared observations."""
        if self.policy.recurrent:
            return self._sess.run(self._fetches, {self._obs: inputs, self._state: state})
        return [*self._sess.run(self._fetches, {self._obs: inputs}), state]


def estimate_advantages(
    rewards: np.ndarray,
    values: np.ndarray,
    next_values: np.ndarray,
    terminateds: np.ndarray,
    truncateds: np.ndarray,
    gamma: float,
    gae_lambda: float,
) -> np.ndarray:
    """GAE on `[envs, steps]` arrays. `next_values` are of the observation that each step gave.

    Either end of an episode stops the sum, but only termination drops the next value: after a
    time limit the task would have gone on.
    """
    errors = rewards + gamma * np.where(terminateds, 0, next_values) - values
    decay = gamma * gae_lambda * ~(terminateds | truncateds)
    advantages = np.zeros_like(errors)
    following = np.zeros(len(errors))
    for step in reversed(range(errors.shape[1])):
        following = advantages[:, step] = errors[:, step] + decay[:, step] * following
    return advantages


class Sampler:
    """Collects rollouts. Episodes go on from one call to the next.

    Attributes:
        returns: The returns of the last 100 finished episodes.
    """

    def __init__(self, envs: Any, actor: Actor, gamma: float, gae_lambda: float, seed: int) -> None:
        self.returns: deque[float] = deque(maxlen=100)
        self._envs, self._actor, self._gamma, self._lambda = envs, actor, gamma, gae_lambda
        self._layout = ActionLayout(envs.single_action_space)
        self._rng = np.random.default_rng(seed)
        self._obs, _ = envs.reset(seed=self._rng.integers(2**31, size=envs.num_envs).tolist())
        self._state = actor.initial_state(envs.num_envs)
        self._totals, self._discounted = np.zeros((2, envs.num_envs))
        self._return_moments = RunningMeanStd()

    def collect(self, steps: int, sequence_length: int) -> dict[str, np.ndarray]:
        """Takes `steps` steps in each environment, and gives them as the learner's rows."""
        trajectories = mg.concatenate([self._step() for _ in range(steps)])
        # From [steps, envs] to [envs, steps], so that each episode's steps end up adjacent.
        rollout = {name: column.swapaxes(0, 1) for name, column in trajectories.items()}
        values, truncateds = rollout["values"], rollout["truncateds"]
        _, last_values, _ = self._actor.step(self._actor.prepare(self._obs), self._state)
        next_values = np.column_stack([values[:, 1:], last_values])
        # Scaled so that returns have unit spread: one set of defaults then fits most tasks.
        self._return_moments.update(rollout["discounted"].ravel())
        rewards = np.clip(rollout["rewards"] / np.sqrt(self._return_moments.var + 1e-8), -10, 10)
        advantages = estimate_advantages(
            rewards,
            values,
            np.where(truncateds, rollout["cut_values"], next_values),
            rollout["terminateds"],
            truncateds,
            self._gamma,
            self._lambda,
        ).astype(np.float32)
        batch = {name: rollout[name] for name in ("obs", "actions", "params")}
        batch.update(advantages=advantages, returns=advantages + values)
        if not self._actor.policy.recurrent:
            return mg.flatten(batch)
        ends = rollout["terminateds"] | truncateds
        ends[:, -1] = True
        lengths = np.diff(np.flatnonzero(ends), prepend=-1).tolist()
        batch = mg.flatten({**batch, "state": rollout["state"]})
        return mg.to_sequences(batch, lengths, sequence_length, state_keys=["state"])

    def _step(self) -> dict[str, np.ndarray]:
        """One step of every environment, as `[1, envs, ...]` columns."""
        actor, state = self._actor, self._state
        inputs = actor.prepare(self._obs, learn=True)
        params, values, self._state = actor.step(inputs, state)
        actions = actor.policy.sample(params, self._rng)
        self._obs, rewards, terminateds, truncateds, _ = self._envs.step(
            self._layout.decode(actions)
        )
        cut_values = np.zeros_like(values)
        if truncateds.any():
            _, cut_values, _ = actor.step(actor.prepare(self._obs), self._state)
        self._totals += rewards
        self._discounted = discounted = self._gamma * self._discounted + rewards
        done = terminateds | truncateds
        if done.any():
            self.returns.extend(self._totals[done])
            self._totals[done] = 0
            self._discounted = np.where(done, 0, discounted)
            self._state[done] = 0
            self._obs, _ = self._envs.reset(options={"reset_mask": done})
        columns = dict(obs=inputs, state=state, params=params, actions=actions, values=values)
        columns.update(rewards=rewards, discounted=discounted, cut_values=cut_values)
        columns.update(terminateds=terminateds, truncateds=truncateds)
        return {name: column[None] for name, column in columns.items()}


def play(
    envs: Any, actor: Actor | None, episodes: int, seed: int, *, record: bool = False
) -> Iterator[dict[str, np.ndarray]]:
    """Yields fresh episodes of the actor's likeliest actions, or of random ones without an actor.

    An episode has "rewards", "terminateds" and "truncateds"; with `record`, also "obs",
    "actions" and "last_obs". Every episode that starts is played to its end, because taking
    the first to finish would favour short ones.
    """
    rng = np.random.default_rng(seed)
    layout = ActionLayout(envs.single_action_space)
    envs.action_space.seed(seed)
    obs, _ = envs.reset(seed=rng.integers(2**31, size=envs.num_envs).tolist())
    state = actor.initial_state(envs.num_envs) if actor else np.zeros(envs.num_envs)
    owed = np.bincount(np.arange(episodes) % envs.num_envs, minlength=envs.num_envs)
    steps: list[list[dict[str, Any]]] = [[] for _ in owed]
    while owed.any():
        if actor is None:
            actions = envs.action_space.sample()
        else:
            params, _, state = actor.step(actor.prepare(obs), state)
            actions = layout.decode(actor.policy.sample(params, None))
        columns = {"obs": obs, "actions": actions} if record else {}
        obs, rewards, terminateds, truncateds, _ = envs.step(actions)
        columns.update(rewards=rewards, terminateds=terminateds, truncateds=truncateds)
        done = terminateds | truncateds
        for env in np.flatnonzero(owed):
            steps[env].append({name: column[env] for name, column in columns.items()})
            if done[env]:
                episode = {name: np.array([step[name] for step in steps[env]]) for name in columns}
                yield {**episode, "last_obs": obs[env]} if record else episode
                steps[env] = []
                owed[env] -= 1
        if done.any():
            state[done] = 0
            obs, _ = envs.reset(options={"reset_mask": done})
