"""The manual's dispatching task, and a placeholder for learning from logs."""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor


class SpacesEnv(gym.Env):
    """Only the spaces, for a model that learns offline.

    :param is_masked: whether the logs have action masks, with one entry for each choice of each dimension.
    """

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, is_masked: bool = False) -> None:
        self.observation_space, self.action_space = observation_space, action_space
        if is_masked:
            self.action_masks = self._raise_error

    def _raise_error(self, *args: Any, **kwargs: Any) -> Any:
        raise ValueError("A SpacesEnv cannot run: use learn_offline, or give the model a working env with set_env().")

    reset = step = _raise_error


class DispatchEnv(gym.Env):
    """Each period, five jobs arrive. Each goes to one of four machines, or is declined with the choice 0.

    A job pays its value, less its size times the machine's price. A machine works off its queue at its own speed, and a
    job that does not fit its queue is lost with a fine. The observation is the queues, the sizes, and the values.
    """

    JOB_COUNT, FINE = 5, 10.0
    CAPACITIES, SPEEDS, PRICES = (6, 6, 8, 8), (2, 2, 3, 3), (0.5, 1.0, 2.0, 3.0)

    def __init__(self) -> None:
        high = np.array([*self.CAPACITIES, *[4] * self.JOB_COUNT, *[24] * self.JOB_COUNT], np.float32)
        self.observation_space = spaces.Box(np.zeros_like(high), high)
        self.action_space = spaces.MultiDiscrete([1 + len(self.CAPACITIES)] * self.JOB_COUNT)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.queues = np.zeros(len(self.CAPACITIES))
        return self._receive_jobs(), {}

    def _receive_jobs(self) -> np.ndarray:
        self.sizes = self.np_random.integers(1, 5, self.JOB_COUNT)
        self.values = self.sizes * self.np_random.uniform(1, 6, self.JOB_COUNT)
        return np.concatenate([self.queues, self.sizes, self.values], dtype=np.float32)

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = 0.0
        for machine, size, value in zip(np.subtract(action, 1), self.sizes, self.values, strict=True):
            if machine >= 0 and self.queues[machine] + size > self.CAPACITIES[machine]:
                reward -= self.FINE
            elif machine >= 0:
                self.queues[machine] += size
                reward += value - size * self.PRICES[machine]
        self.queues = np.maximum(self.queues - self.SPEEDS, 0)
        return self._receive_jobs(), reward, False, False, {}

    @staticmethod
    def conditional_mask(observations: Tensor, prefix: Tensor) -> Tensor:
        """The next job may be declined, or go where it fits after the jobs in `prefix`."""
        capacities, job = observations.new_tensor(DispatchEnv.CAPACITIES), prefix.shape[1]
        queues, sizes = observations[:, : len(capacities)], observations[:, len(capacities) :]
        is_assigned = prefix[:, :, None] == torch.arange(1, len(capacities) + 1, device=prefix.device)
        fits = queues + (is_assigned * sizes[:, :job, None]).sum(1) + sizes[:, job, None] <= capacities
        return torch.cat([torch.ones_like(fits[:, :1]), fits], dim=1)
