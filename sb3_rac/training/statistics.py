"""Keeps the value scale and the observation normalizer in step with what replay holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from sb3_rac.objectives.returns import compute_running_returns
from sb3_rac.objectives.temperature import Temperature
from sb3_rac.objectives.value_scale import adapt_value_scale, compute_value_scale
from sb3_rac.policies import RACPolicy
from sb3_rac.replay.adapters import read_observations, read_terminations

_MIN_ROWS_BETWEEN_SCANS = 32
_SCANS_PER_BUFFER = 16
_ROWS_PER_CHUNK = 4096


@dataclass
class ReplayStatistics:
    """Reads the buffer itself, so that added and loaded transitions count like collected ones.

    A scan follows each growth by a sixteenth, and any reward above the largest return so far. The fields are saved.
    """

    position: int = 0
    slot_count: int = 0
    """The buffer's `pos` and `size()` at the last refresh."""
    pending_slot_count: int = 0
    scanned_row_count: int = 0
    largest_return: float = 0
    largest_reward: float = 0
    has_value_scale: bool = False
    coverage: float | None = None
    """Offline training stores its estimate here. New rows invalidate it."""

    def reset_position(self) -> None:
        """Call when the model gets another buffer."""
        self.position = self.slot_count = self.pending_slot_count = 0

    def refresh(
        self,
        buffer: ReplayBuffer,
        policy: RACPolicy,
        temperature: Temperature,
        normalizer: Any,
        gamma: float,
        largest_value: float,
    ) -> None:
        """:param normalizer: what replay samples pass through, or None."""
        size = buffer.size()
        if size < self.slot_count:
            self.reset_position()
        new_count = max((buffer.pos - self.position) % buffer.buffer_size, size - self.slot_count)
        new_count = new_count or int(buffer.full)  # a ring that was overwritten exactly once has the same position
        if not new_count:
            return
        is_first, self.position, self.slot_count, self.coverage = self.slot_count == 0, buffer.pos, size, None
        self.pending_slot_count = min(self.pending_slot_count + new_count, size)
        start = buffer.pos - new_count
        rewards = buffer.rewards[start : buffer.pos] if start >= 0 else buffer.rewards[np.arange(start, buffer.pos)]
        interval = max(_MIN_ROWS_BETWEEN_SCANS // buffer.n_envs, size // _SCANS_PER_BUFFER)
        is_due = self.pending_slot_count >= min(interval, buffer.buffer_size)
        if not (is_first or is_due or np.abs(rewards).max() > self.largest_return):
            return

        slots = np.arange(buffer.pos - size, buffer.pos) % buffer.buffer_size  # oldest first
        if policy.normalize_observations:
            _update_observation_statistics(buffer, slots[-self.pending_slot_count :], policy, normalizer)

        rewards, terminated = buffer.rewards[slots].T, read_terminations(buffer, slots).T
        self.largest_reward = float(np.abs(rewards).max())
        self.largest_return = _compute_largest_return(rewards, terminated, gamma)
        # After a load without replay, the few new rows say nothing about the values that the critics have learned.
        is_representative = buffer.full or size * buffer.n_envs >= self.scanned_row_count
        # A categorical critic's values must fit its support, even if a fixed λ or normalized rewards set their unit.
        is_normalized = normalizer is not None and normalizer.norm_reward
        is_adaptive = policy.n_atoms or (temperature.is_automatic and not is_normalized)
        if is_adaptive and np.float32(self.largest_return / largest_value) > 0:
            largest = _compute_largest_return(normalizer.normalize_reward(rewards), terminated, gamma) if is_normalized else 0
            has_unit = self.has_value_scale or not temperature.is_automatic  # an initial λ says nothing about the bonuses
            horizon = _compute_largest_return(np.ones_like(rewards), terminated, gamma) if has_unit else 0
            scale = compute_value_scale(policy.critic, temperature, largest or self.largest_return, horizon, largest_value)
            critics = policy.critic, policy.critic_target
            adapt_value_scale(critics, temperature, scale, is_representative, self.has_value_scale)
        self.has_value_scale |= self.largest_return > 0
        self.pending_slot_count = 0
        if is_representative:
            self.scanned_row_count = size * buffer.n_envs


def _update_observation_statistics(buffer: ReplayBuffer, slots: np.ndarray, policy: RACPolicy, normalizer: Any) -> None:
    for chunk in np.array_split(slots, min(len(slots), len(slots) * buffer.n_envs // _ROWS_PER_CHUNK + 1)):
        observations = read_observations(buffer, chunk)
        policy.actor.preprocessor.update_statistics(normalizer.normalize_obs(observations) if normalizer else observations)


def _compute_largest_return(rewards: np.ndarray, terminated: np.ndarray, gamma: float) -> float:
    return float(np.abs(compute_running_returns(rewards, terminated, gamma)).max())
