"""Multi-step returns as pure functions. Unless stated, every argument has the shape (batch, time)."""

import numpy as np
import torch
from torch import Tensor


def compute_retrace_returns(
    rewards: Tensor, discounts: Tensor, next_values: Tensor, next_q_values: Tensor, traces: Tensor
) -> Tensor:
    """G_0 as (batch,), where G_t = r_t + γ_t [V(s_{t+1}) + c_{t+1} (G_{t+1} − Q(s_{t+1}, a_{t+1}))].

    :param discounts: γ_t, which is zero at a terminal state.
    :param traces: c_{t+1} = min(1, π/μ) of the stored next action. It must be zero at a sequence's last step.
    """
    carried = discounts * traces
    increments = rewards + discounts * next_values - carried * next_q_values
    return increments[:, 0] + (carried[:, :-1].cumprod(1) * increments[:, 1:]).sum(1)


def compute_chain_returns(last_returns: Tensor, values: Tensor, q_values: Tensor, traces: Tensor) -> Tensor:
    """G_d = V_{d+1} + c_{d+1} (G_{d+1} − Q_{d+1}) at every position d of a chain, from the last one's (batch,) returns."""
    returns = [last_returns]
    for position in range(values.shape[1] - 1, 0, -1):
        returns.append(torch.addcmul(values[:, position], traces[:, position], returns[-1] - q_values[:, position]))
    return torch.stack(returns[::-1], dim=1)


def compute_n_step_rewards(rewards: np.ndarray, is_valid: np.ndarray, gamma: float) -> tuple[np.ndarray, np.ndarray]:
    """Σ γ^t r_t over the valid steps of each sequence, and the discount of the state after them. Both are (batch, 1)."""
    powers = np.float32(gamma) ** np.arange(rewards.shape[1] + 1, dtype=np.float32)
    return (rewards * is_valid) @ powers[:-1, None], powers[is_valid.sum(1, keepdims=True)]


def compute_running_returns(rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> np.ndarray:
    """R_t = r_t + γ R_{t−1}, restarted after each termination. Takes log(time) passes."""
    returns, weights = rewards.astype(np.float64), np.zeros(rewards.shape)
    weights[:, 1:] = gamma * (1 - terminated[:, :-1])
    shift = 1
    while weights.max() > 1e-6:
        returns[:, shift:] += weights[:, shift:] * returns[:, :-shift]
        weights[:, shift:] *= weights[:, :-shift]
        shift *= 2
    return returns
