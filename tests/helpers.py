"""Small envs and models for the tests."""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback

from sb3_rac import RAC
from sb3_rac.regularizers import Regularizer

FAMILIES = ["shannon", "tsallis", "cos", "exp"]
VECTOR = spaces.Box(-1, 1, (3,))
IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
BOX = spaces.Box(-2, 2, (2,))
HYBRID = spaces.Tuple([spaces.Discrete(3), BOX])


def forbid_repeats(observations, prefix, choices=(0, 1, 2, 3)):
    """A conditional mask for dimensions that all have the same choices."""
    choices = torch.tensor(choices, device=prefix.device)
    return (prefix[:, :, None] != choices).all(1)


def allow_all(observations, prefix):
    return prefix.new_ones(len(prefix), 4, dtype=torch.bool)


class SquareRootRegularizer(Regularizer):
    """A user-defined regularizer, equal to tsallis(q=1.5, k=0.5)."""

    def phi(self, p):
        return 1 - p.sqrt()


class RandomObservationEnv(gym.Env):
    """Random observations, a reward that depends on the action, and an error for any action outside the space."""

    def __init__(self, action_space=None, observation_space=VECTOR, length=10, terminates=False, reward=None):
        self.action_space, self.observation_space = action_space or spaces.Discrete(3), observation_space
        self.length, self.terminates = length, terminates
        is_nested = isinstance(self.action_space, (spaces.Tuple, spaces.Dict))
        self.reward = reward or (
            lambda action: float(np.sin(spaces.flatten(self.action_space, action).sum() if is_nested else np.sum(action)))
        )
        self.actions = []

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.observe(self.observation_space), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.actions.append(action if isinstance(action, (tuple, dict)) else np.array(action))
        self.t += 1
        ended = self.t >= self.length
        return (
            self.observe(self.observation_space),
            self.reward(action),
            ended and self.terminates,
            ended and not self.terminates,
            {},
        )

    def observe(self, space):
        if isinstance(space, spaces.Dict):
            return {key: self.observe(part) for key, part in space.items()}
        if isinstance(space, spaces.Tuple):
            return tuple(self.observe(part) for part in space)
        if isinstance(space, spaces.Discrete):
            return int(space.start + self.np_random.integers(space.n))
        if isinstance(space, spaces.MultiDiscrete):
            return space.start + self.np_random.integers(space.nvec)
        if isinstance(space, spaces.MultiBinary):
            return self.np_random.integers(2, size=space.shape, dtype=space.dtype)
        return np.asarray(self.np_random.uniform(space.low, space.high)).astype(space.dtype)


class MaskedEnv(RandomObservationEnv):
    """Written for MaskablePPO. The mask changes at every step, and an illegal action is an error."""

    def __init__(self, action_space=None, **kwargs):
        super().__init__(action_space or spaces.Discrete(6), **kwargs)
        space = self.action_space
        self.sizes = (
            np.full(space.n, 2)
            if isinstance(space, spaces.MultiBinary)
            else np.ravel(getattr(space, "nvec", getattr(space, "n", 0)))
        )

    def observe(self, space):
        self.mask = [self.np_random.random(size) < 0.4 for size in self.sizes]
        for part in self.mask:
            part[self.np_random.integers(len(part))] = True
        return super().observe(space)

    def action_masks(self):
        return np.concatenate(self.mask)

    def step(self, action):
        indices = np.ravel(action - getattr(self.action_space, "start", 0))
        assert all(part[index] for part, index in zip(self.mask, indices, strict=True)), "illegal action"
        return super().step(action)


class GoalEnv(RandomObservationEnv):
    """The observation layout and the vectorized `compute_reward` that HerReplayBuffer needs."""

    def __init__(self, **kwargs):
        super().__init__(BOX, spaces.Dict(observation=VECTOR, achieved_goal=BOX, desired_goal=BOX), **kwargs)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.linalg.norm(achieved_goal - desired_goal, axis=-1)


def make_small_model(env, policy="MlpPolicy", policy_kwargs=None, **kwargs):
    settings = dict(seed=0, learning_starts=20, batch_size=16, buffer_size=1000)
    policy_kwargs = {"net_arch": [16], **(policy_kwargs or {})}
    if policy == "CnnPolicy":
        policy_kwargs.setdefault("features_extractor_kwargs", dict(features_dim=16))
    return RAC(policy, env, policy_kwargs=policy_kwargs, **settings | kwargs)


def get_weights(model):
    """The networks and λ, as one vector."""
    return torch.cat([tensor.detach().flatten() for tensor in (*model.policy.state_dict().values(), model.ent_coef_tensor)])


class StepCallback(BaseCallback):
    """Calls `function(model)` at every step, and stops training if it returns False."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def _on_step(self):
        return self.function(self.model) is not False


def get_gradients(model):
    return {name: parameter.grad.clone() for name, parameter in model.policy.named_parameters() if parameter.grad is not None}
