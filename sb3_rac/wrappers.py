"""Gymnasium wrappers that adapt an env to RAC."""

import copy
from contextlib import suppress
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from sb3_rac.spaces.actions import get_mask_lengths, split_action_space, supports_masks
from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY, flatten_mask, has_mask
from sb3_rac.spaces.nested_actions import get_choice_ranges
from sb3_rac.spaces.observations import flatten_observation, flatten_space, get_parts


class FlattenNestedObservation(gym.ObservationWrapper):
    """Turn a Tuple or nested Dict observation into a flat Dict, which SB3's VecEnvs need. Keys are paths such as "arm/0"."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.observation_space = flatten_space(env.observation_space)

    def observation(self, observation: Any) -> Any:
        if self.observation_space is self.env.observation_space:
            return observation
        return flatten_observation(observation, get_parts(self.observation_space))


class ObserveActionMask(gym.Wrapper):
    """Add the key `action_mask` to every observation, from `action_masks()` or else `info["action_mask"]`.

    It goes beside the keys of a Dict or Tuple observation; any other observation moves under the key `obs`.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(_flatten_if_nested(env))
        if not supports_masks(env.action_space):
            raise ValueError(f"Action masks need finite actions, but {env} has {env.action_space}.")
        finite_space, _, self._tree = split_action_space(env.action_space)
        self._has_method, inner = env.has_wrapper_attr("action_masks"), self.env.observation_space
        by_dimension, by_combination = get_mask_lengths(env.action_space)
        is_joint = by_combination not in (0, by_dimension) and self._find_mask_length() == by_combination
        self._length, sizes = by_combination if is_joint else by_dimension, get_choice_ranges(finite_space)[0]
        # Each group of entries needs a legal one. Where the layouts have one length, only the model knows which it is.
        self._group_starts = [0] if self._length == by_combination else np.cumsum(sizes) - sizes
        self._is_dict = isinstance(inner, spaces.Dict)
        entries = dict(inner.spaces) if isinstance(inner, spaces.Dict) else {OBSERVATION_KEY: inner}
        # A float Box is the only space that both VecNormalize and VecFrameStack preserve.
        entries[MASK_KEY] = spaces.Box(0, 1, (self._length,), np.float32)
        self.observation_space = spaces.Dict(entries)

    def _find_mask_length(self) -> int:
        """Resets the unwrapped env only if it cannot give a mask before that. 0 if it cannot run, as for offline learning."""
        with suppress(Exception):
            if self._has_method:
                return len(flatten_mask(self._get_mask({}), self._tree))
        with suppress(Exception):
            return len(flatten_mask(self._get_mask(self.env.unwrapped.reset()[1]), self._tree))
        return 0

    def _get_mask(self, info: dict[str, Any]) -> Any:
        return self.env.get_wrapper_attr("action_masks")() if self._has_method else info.get(MASK_KEY)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return self._add_action_mask(observation, info, terminated=False), info

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return self._add_action_mask(observation, info, terminated), reward, terminated, truncated, info

    def _add_action_mask(self, observation: Any, info: dict[str, Any], terminated: bool) -> dict[str, Any]:
        entries = dict(observation) if self._is_dict else {OBSERVATION_KEY: observation}
        if terminated:  # no action follows, and many envs cannot compute a mask here
            mask = np.zeros(self._length, dtype=bool)
        else:
            sources = [
                self._read_mask(source) for source in (self._get_mask(info), entries.get(MASK_KEY)) if source is not None
            ]
            if not sources:
                raise ValueError(f"{self.env} returned no mask from action_masks() or in info[{MASK_KEY!r}].")
            mask = sources[0] & sources[-1]
            if not np.logical_or.reduceat(mask, self._group_starts).all():
                raise ValueError(f"{self.env} has no legal action in a state that is not terminal.")
        entries[MASK_KEY] = mask.astype(np.float32)
        return entries

    def _read_mask(self, mask: Any) -> np.ndarray:
        flat = flatten_mask(mask, self._tree)
        if len(flat) != self._length:
            raise ValueError(
                f"{self.env} gave an action mask of length {len(flat)}, but {self.action_space} needs {self._length}."
            )
        return flat


def observe_mask_if_any(env: gym.Env, look_in_info: bool = True) -> gym.Env:
    """`ObserveActionMask(env)` if the env has a mask that is not yet observed. Also flattens a nested observation.

    :param look_in_info: also look for `info["action_mask"]`, which takes a reset of the unwrapped env.
    """
    env = _flatten_if_nested(env)
    if not supports_masks(env.action_space):
        return env
    if env.has_wrapper_attr("action_masks"):
        return env if env.has_wrapper_attr("_add_action_mask") else ObserveActionMask(env)
    if look_in_info and not has_mask(env.observation_space) and MASK_KEY in env.unwrapped.reset()[1]:
        return ObserveActionMask(env)
    return env


class RememberResetState(gym.Wrapper):
    """Preserve what a VecEnv's automatic reset would destroy.

    That is the state of the env's random generator, which a checkpoint needs to repeat the reset, and the final
    observation, if the env reuses its arrays. A reward in a one-element array becomes a float.
    """

    random_state_before_reset: dict[str, Any] | None = None
    """None after the first step of the episode."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        generator = self.np_random if seed is None else np.random.default_rng(seed)
        self.random_state_before_reset = get_random_state(generator)
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        self.random_state_before_reset = None
        observation, reward, terminated, truncated, info = self.env.step(action)
        if isinstance(reward, np.ndarray):
            if reward.size != 1:
                raise ValueError(f"{self.env} returned a reward of shape {reward.shape}; it must be one number.")
            reward = reward.item()
        if terminated or truncated:
            observation = copy.deepcopy(observation)
        return observation, reward, terminated, truncated, _Info(info)


class _Info(dict):
    """DummyVecEnv deep-copies every `info`, which for NumPy scalars takes half as long as a MuJoCo step."""

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return {key: value if isinstance(value, (float, int)) else copy.deepcopy(value, memo) for key, value in self.items()}


def get_random_state(generator: Any) -> dict[str, Any] | None:
    """The state of an env's `np_random`, or None if the env has replaced it by another kind of generator."""
    return dict(generator.bit_generator.state) if isinstance(generator, np.random.Generator) else None


def _flatten_if_nested(env: gym.Env) -> gym.Env:
    return env if flatten_space(env.observation_space) is env.observation_space else FlattenNestedObservation(env)
