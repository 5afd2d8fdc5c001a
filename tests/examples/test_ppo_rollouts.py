"""PPO's environments, rollouts and advantages."""

import numpy as np
import pytest

gym = pytest.importorskip("gymnasium", minversion="1.1")

from multigpu_tf.examples.ppo import _environments as environments  # noqa: E402
from multigpu_tf.examples.ppo._policy import Policy  # noqa: E402
from multigpu_tf.examples.ppo._rollouts import Sampler, estimate_advantages, play  # noqa: E402

spaces = gym.spaces


class Counter(gym.Env):
    """Shows the number of steps so far, and ends after `length` of them."""

    observation_space = spaces.Box(0, 100, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, length, terminates, reward):
        self.length, self.terminates, self.reward = length, terminates, reward

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return np.float32([0]), {}

    def step(self, action):
        self.count += 1
        ends = self.count == self.length
        terminated, truncated = ends and self.terminates, ends and not self.terminates
        return np.float32([self.count]), self.reward, terminated, truncated, {}


class CountingActor:
    """Its value is the observation, and its state counts the steps that it has seen."""

    def __init__(self, recurrent):
        self.policy = Policy([2], 0, recurrent)

    def initial_state(self, count):
        return np.zeros((count, 1), np.float32)

    def prepare(self, obs, learn=False):
        return obs

    def step(self, inputs, state):
        return np.zeros((len(inputs), 2), np.float32), inputs[:, 0], state + 1


def counters(*settings):
    remaining = iter(settings)
    return environments.make_vector_env(lambda: Counter(*next(remaining)), len(settings))


def test_advantages_stop_at_either_end_but_only_termination_drops_the_next_value():
    rewards, values, next_values = np.ones((3, 3)), np.zeros((3, 3)), np.full((3, 3), 4.0)
    terminateds, truncateds = np.zeros((2, 3, 3), bool)
    terminateds[1, 1] = truncateds[2, 1] = True
    result = estimate_advantages(rewards, values, next_values, terminateds, truncateds, 0.5, 0.5)
    # Each error is 1 + 0.5 * 4 = 3, or 1 on termination; each step back takes a quarter.
    assert result.tolist() == [[3.9375, 3.75, 3], [3.25, 1, 3], [3.75, 3, 3]]


def test_a_truncated_episode_is_valued_by_its_own_last_observation():
    envs = counters((3, True, 0.0), (3, False, 0.0))
    batch = Sampler(envs, CountingActor(False), gamma=0.5, gae_lambda=0, seed=0).collect(5, 4)
    assert batch["obs"][:, 0].tolist() == [0, 1, 2, 0, 1] * 2
    assert batch["returns"].tolist() == [0.5, 1, 0, 0.5, 1] + [0.5, 1, 1.5, 0.5, 1]


def test_sequences_stay_inside_episodes_and_start_from_the_actors_state():
    envs = counters((5, True, 1.0), (2, False, 1.0))
    sampler = Sampler(envs, CountingActor(True), gamma=0.9, gae_lambda=0.9, seed=0)
    first, second = sampler.collect(7, 4), sampler.collect(3, 4)
    assert first["seq_lens"].tolist() == [4, 1, 2, 2, 2, 2, 1]
    assert first["state"][:, 0].tolist() == [0, 4, 0, 0, 0, 0, 0]
    assert second["obs"][..., 0].tolist() == [[2, 3, 4, 0], [1, 0, 0, 0], [0, 1, 0, 0]]
    assert second["state"][:, 0].tolist() == [2, 1, 0]
    assert sorted(sampler.returns) == [2] * 5 + [5] * 2


def test_evaluation_does_not_favour_short_episodes():
    envs = counters((9, True, 1.0), (1, True, 1.0))
    episodes = play(envs, CountingActor(False), 5, seed=0)
    assert sorted(episode["rewards"].sum() for episode in episodes) == [1, 1, 9, 9, 9]


def test_any_action_space_is_one_row():
    box = spaces.Box(np.float32([0, -2, -np.inf]), np.float32([10, 2, np.inf]))
    parts = (box, spaces.Discrete(3, start=-1), spaces.MultiBinary(2))
    space = spaces.Dict(a=spaces.Tuple(parts), b=spaces.MultiDiscrete([[4, 5]]))
    layout = environments.ActionLayout(space)
    assert (layout.choices, layout.reals) == ([3, 2, 2, 4, 5], 3)
    actions = layout.decode(np.float32([[0, 1, 0, 3, 4, 0.5, -7, -7]]))
    assert gym.vector.utils.batch_space(space, 1).contains(actions)
    assert [part.tolist() for part in actions["a"]] == [[[7.5, -2, -7]], [-1], [[1, 0]]]
    assert actions["b"].tolist() == [[[3, 4]]]
    with pytest.raises(ValueError, match="Text"):
        environments.ActionLayout(spaces.Text(3))


@pytest.mark.parametrize(
    "env_id, shape",
    [("FrozenLake-v1", (16,)), ("Blackjack-v1", (45,)), ("ALE/Pong-v5", (105, 80, 4))],
)
def test_observations_become_vectors_or_stay_uint8_images(env_id, shape):
    if env_id.startswith("ALE"):
        pytest.importorskip("ale_py")
    with environments.make_env(env_id) as env:
        obs, _ = env.reset(seed=0)
        assert obs.shape == shape and env.observation_space.contains(obs)
        assert environments.is_image(env.observation_space) == (len(shape) == 3)


def test_observe_keeps_only_the_named_entries():
    whole, _ = gym.make("CartPole-v1").reset(seed=0)
    part, _ = environments.make_env("CartPole-v1", observe=[0, 2]).reset(seed=0)
    assert part.tolist() == [whole[0], whole[2]]
