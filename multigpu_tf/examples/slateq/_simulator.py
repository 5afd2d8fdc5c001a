"""A recommender simulator in which what pleases now can drive the user away later."""

from __future__ import annotations

import numpy as np

TOPICS = 6
CANDIDATES = 10
SLATE_SIZE = 3
MAX_STEPS = 50
USER_SIZE = TOPICS + 1  # An interest from -1 to 1 in each topic, then satisfaction from 0 to 1.
ITEM_SIZE = TOPICS + 1  # The topic, one-hot, then how much of a bait it is, from 0 to 1.
NO_CLICK = SLATE_SIZE


class Users:
    """The sessions of `count` users, stepped together.

    At each step a user has fresh candidates, is shown a slate of them, and clicks on one or none.
    Interest and bait both draw clicks and lengthen the watch time, which is the reward. A click
    also raises the interest in its topic, and bait lowers satisfaction while substance raises
    it. The less satisfied a user is, the likelier the session is to end.

    Attributes:
        users: `[count, USER_SIZE]`.
        items: `[count, CANDIDATES, ITEM_SIZE]`.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._rng = np.random.default_rng(seed)
        self._steps = np.zeros(count, int)
        self.users, self.items = self._new_users(), self._new_items()

    def click_probabilities(self, slates: np.ndarray) -> np.ndarray:
        """The true choice model, which the agent never sees: each slot, then no click."""
        interest, bait = self._interest_and_bait(slates)
        scores = np.exp(np.column_stack([3 * interest + bait, np.full(len(slates), 3.0)]))
        return scores / scores.sum(axis=1, keepdims=True)

    def step(self, slates: np.ndarray) -> dict[str, np.ndarray]:
        """Shows `[count, SLATE_SIZE]` indices of candidates, and returns the transitions.

        A user whose session ends is replaced by a new one.
        """
        rng, rows = self._rng, np.arange(len(slates))
        log_odds = np.log(self.click_probabilities(slates))
        click = np.argmax(log_odds + rng.gumbel(size=log_odds.shape), axis=1)
        clicked, slot = click != NO_CLICK, click % SLATE_SIZE
        interest, bait = (values[rows, slot] for values in self._interest_and_bait(slates))
        shown = self.items[rows[:, None], slates]

        users = self.users.copy()
        users[:, :TOPICS] += 0.05 * (clicked * (1 - interest))[:, None] * shown[rows, slot, :TOPICS]
        users[:, TOPICS] = np.clip(users[:, TOPICS] + 0.3 * clicked * (0.5 - bait), 0, 1)
        terminated = rng.random(len(rows)) < 0.02 + 0.1 * (1 - users[:, TOPICS]) ** 2
        self._steps += 1
        transitions = {
            "user": self.users,
            "slate": shown,
            "click": click.astype(np.int32),
            "reward": (clicked * (1 + 0.5 * interest + 0.5 * bait)).astype(np.float32),
            "terminated": terminated,
            "truncated": self._steps == MAX_STEPS,
            "next_user": users,
            "next_items": self._new_items(),
        }
        done = terminated | transitions["truncated"]
        self._steps[done] = 0
        self.users = np.where(done[:, None], self._new_users(), users)
        self.items = transitions["next_items"]
        return transitions

    def _interest_and_bait(self, slates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shown = np.take_along_axis(self.items, slates[..., None], axis=1)
        return (shown[..., :TOPICS] * self.users[:, None, :TOPICS]).sum(-1), shown[..., TOPICS]

    def _new_users(self) -> np.ndarray:
        low, high = [-1.0] * TOPICS + [0.3], [1.0] * TOPICS + [0.7]
        return self._rng.uniform(low, high, (len(self._steps), USER_SIZE)).astype(np.float32)

    def _new_items(self) -> np.ndarray:
        shape = (len(self._steps), CANDIDATES)
        topics = np.eye(TOPICS)[self._rng.integers(TOPICS, size=shape)]
        return np.concatenate([topics, self._rng.random((*shape, 1))], axis=-1).astype(np.float32)


def random_slates(count: int, rng: np.random.Generator) -> np.ndarray:
    return rng.random((count, CANDIDATES)).argsort(axis=1)[:, :SLATE_SIZE]
