"""One interface to the default replay buffer and to SB3's."""

import warnings
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.her import HerReplayBuffer

from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.replay.batch import Batch
from sb3_rac.spaces.observations import map_parts


class RewardNormalizer:
    """What a replay buffer needs of VecNormalize, if its observations were stored normalized."""

    norm_obs = False

    def __init__(self, normalizer: VecNormalize) -> None:
        self.normalize_reward, self.norm_reward = normalizer.normalize_reward, normalizer.norm_reward

    def normalize_obs(self, obs: Any) -> Any:
        return obs


def supports_sequences(buffer: Any) -> bool:
    """False also if the user has replaced the default buffer's sampling, which `sample_batch` would bypass."""
    buffer_class, default = type(buffer), CompactReplayBuffer
    is_inherited = buffer_class.sample is default.sample and buffer_class._get_samples is default._get_samples
    return is_inherited and "sample" not in vars(buffer)


def sample_batch(buffer: Any, batch_size: int, normalizer: Any, gamma: float, use_retrace: bool) -> Batch:
    if supports_sequences(buffer):
        return buffer.sample_batch(batch_size, normalizer, use_retrace)
    return Batch.from_samples(buffer.sample(batch_size, env=normalizer), gamma)


def read_observations(buffer: ReplayBuffer, slots: np.ndarray) -> Any:
    """The observations in the given slots, as one batch."""
    if isinstance(buffer, CompactReplayBuffer):
        return buffer.get_observations((slots[:, None] * buffer.n_envs + np.arange(buffer.n_envs)).ravel())
    return map_parts(lambda part: part[slots].reshape(-1, *part.shape[2:]), buffer.observations)


def read_terminations(buffer: ReplayBuffer, slots: np.ndarray | slice) -> np.ndarray:
    """(slots, envs): 1 where an episode terminated, and 0 where it continued or was truncated."""
    return buffer.dones[slots] * (1 - buffer.timeouts[slots])


def end_episodes(buffer: ReplayBuffer | None) -> None:
    """Call before the envs are reset, so that no stored episode continues into their new ones."""
    if isinstance(buffer, CompactReplayBuffer):
        buffer.end_episodes()
    elif isinstance(buffer, NStepReplayBuffer) and buffer.size():
        buffer.timeouts[buffer.pos - 1][buffer.dones[buffer.pos - 1] == 0] = 1
    elif isinstance(buffer, HerReplayBuffer):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # it warns that the episode is truncated, which the reset does anyway
            buffer.truncate_last_trajectory()
