"""Environments of the learning benchmarks."""

from functools import cache

import gymnasium as gym
import numpy as np
from scipy import stats


class OffersEnv(gym.Env):
    """200 actions, of which a random 1 to 30 are legal. Each pays by how well it suits the observed context."""

    observation_space, action_space = gym.spaces.Box(-1, 1, (4,)), gym.spaces.Discrete(200)
    coefficients = np.random.default_rng(0).normal(size=(200, 5))

    def __init__(self, hidden_end=False):
        """With `hidden_end`, the tenth step terminates instead of truncating, though no observation tells the time."""
        self.hidden_end = hidden_end

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self.sample_context(), {}

    def sample_context(self):
        self.context = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        self.mask = self.np_random.permutation(200) < self.np_random.integers(1, 31)
        return self.context

    def action_masks(self):
        return self.mask

    def step(self, action):
        assert self.mask[action], "illegal action"
        self.step_count += 1
        reward, is_last = self.coefficients[action] @ np.append(self.context, 1), self.step_count == 10
        return self.sample_context(), reward, is_last and self.hidden_end, is_last and not self.hidden_end, {}


class InventoryEnv(gym.Env):
    """Twenty periods of ordering under seasonal Poisson demand with lost sales. Observations and rewards are in real units."""

    CAPACITY, PERIOD_COUNT, INITIAL_STOCK = 50, 20, 10
    MEAN_DEMANDS = 8 + 5 * np.sin(np.arange(PERIOD_COUNT + 1) * np.pi / 5)
    observation_space = gym.spaces.Box(0, np.float32([5000, 20, 1500]))

    def __init__(self, action_count):
        self.action_space = gym.spaces.Discrete(action_count)

    @classmethod
    def make_observation(cls, period, stock):
        return np.float32([100 * stock, cls.PERIOD_COUNT - period, 100 * cls.MEAN_DEMANDS[period]])

    @staticmethod
    def compute_profit(order, sales, remaining_stock):
        return 500.0 * sales - 200 * order - 800 * (order > 0) - 40 * remaining_stock

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.period, self.stock = 0, self.INITIAL_STOCK
        return self.make_observation(self.period, self.stock), {}

    def action_masks(self):
        return self.stock + np.arange(self.action_space.n) <= self.CAPACITY

    def step(self, action):
        sales = min(self.stock + action, self.np_random.poisson(self.MEAN_DEMANDS[self.period]))
        self.period, self.stock = self.period + 1, self.stock + action - sales
        reward = float(self.compute_profit(action, sales, self.stock))
        return self.make_observation(self.period, self.stock), reward, self.period == self.PERIOD_COUNT, False, {}


@cache
def solve_inventory(action_count):
    """By period: the transitions (stock, order, next stock) and the optimal Q (stock, order), which is −∞ where masked."""
    env = InventoryEnv
    stock, order, remaining = np.ogrid[: env.CAPACITY + 1, :action_count, : env.CAPACITY + 1]
    sales, values, periods = stock + order - remaining, np.zeros(env.CAPACITY + 1), []
    for mean in env.MEAN_DEMANDS[-2::-1]:
        transitions = np.where(remaining == 0, stats.poisson.sf(sales - 1, mean), stats.poisson.pmf(sales, mean))
        q_values = (transitions * (env.compute_profit(order, sales, remaining) + values)).sum(2)
        q_values = np.where((stock + order)[..., 0] <= env.CAPACITY, q_values, -np.inf)
        values = q_values.max(1)
        periods.insert(0, (transitions, q_values))
    return periods


def evaluate_inventory_policy(get_probabilities, action_count):
    """Exactly, for the sampled policy: its share of the optimal return, and of decisions that lose more than 1,000."""
    env, periods = InventoryEnv, solve_inventory(action_count)
    occupancy, regret, costly_share = np.eye(env.CAPACITY + 1)[env.INITIAL_STOCK], 0, 0
    for period, (transitions, q_values) in enumerate(periods):
        observations, legal = (
            np.array([env.make_observation(period, stock) for stock in range(len(q_values))]),
            np.isfinite(q_values),
        )
        weights = occupancy[:, None] * get_probabilities(observations, legal)
        losses = np.where(legal, q_values.max(1, keepdims=True) - q_values, 0)
        regret, costly_share = regret + (weights * losses).sum(), costly_share + weights[losses > 1000].sum() / len(periods)
        occupancy = np.einsum("sa,san->n", weights, transitions)
    return 1 - regret / periods[0][1][env.INITIAL_STOCK].max(), costly_share


class BanditEnv(gym.Env):
    """Episodes of one step, with one number as the context."""

    observation_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, action_space, compute_reward):
        self.action_space, self.compute_reward = action_space, compute_reward

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.context = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.context, {}

    def step(self, action):
        return self.context.copy(), float(self.compute_reward(self.context[0], action)), True, False, {}


def compute_hybrid_reward(context, action):
    """The context's third selects the best choice, and each choice has a best parameter of its own. The optimum is 1."""
    choice, parameters = action
    is_best = choice == np.digitize(context, [-1 / 3, 1 / 3])
    return 0.5 + 0.5 * is_best - abs(parameters[choice] - (-0.8 if choice % 2 else 0.8) * context)


BANDITS = {
    "assignment": (gym.spaces.MultiDiscrete([8] * 6), lambda context, action: 1 if len(np.unique(action)) == 6 else -1),
    "hybrid": (gym.spaces.Tuple([gym.spaces.Discrete(3), gym.spaces.Box(-1, 1, (3,))]), compute_hybrid_reward),
    "two-modes": (gym.spaces.Box(-1, 1, (1,)), lambda context, action: 1 if abs(abs(action[0]) - 0.6) < 0.1 else -1),
}
