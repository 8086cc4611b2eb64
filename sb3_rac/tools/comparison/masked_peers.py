"""MaskablePPO as a peer, which the zoo does not offer."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY, has_mask
from sb3_rac.wrappers import observe_mask_if_any

MASKABLE_PPO = "maskable_ppo"


class ProvideActionMasks(gym.ObservationWrapper):
    """Offers any mask that RAC would find as `action_masks()`, and no mask in the observation."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(observe_mask_if_any(env))
        space: Any = self.env.observation_space
        entries = {key: part for key, part in space.items() if key != MASK_KEY}
        self._is_unwrapped = list(entries) == [OBSERVATION_KEY]
        self.observation_space = entries[OBSERVATION_KEY] if self._is_unwrapped else gym.spaces.Dict(entries)

    def observation(self, observation: Any) -> Any:
        entries = dict(observation)
        self._mask = np.asarray(entries.pop(MASK_KEY)) > 0
        return entries[OBSERVATION_KEY] if self._is_unwrapped else entries

    def action_masks(self) -> np.ndarray:
        return self._mask


def is_masked(env_id: str) -> bool:
    with closing(gym.make(env_id)) as env:
        return has_mask(observe_mask_if_any(env).observation_space)


def make_yaml_entry(env_id: str, step_count: int) -> dict[str, Any]:
    """MaskablePPO's own defaults."""
    with closing(ProvideActionMasks(gym.make(env_id))) as env:
        policy = "MultiInputPolicy" if isinstance(env.observation_space, gym.spaces.Dict) else "MlpPolicy"
    return {"policy": policy, "n_timesteps": step_count, "env_wrapper": f"{__name__}.{ProvideActionMasks.__name__}"}
