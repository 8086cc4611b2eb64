"""A `gymnasium.vector.VectorEnv` as an SB3 VecEnv. A step loops only over the envs whose episodes end."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from stable_baselines3.common.vec_env import VecEnv

from sb3_rac.spaces.actions import split_action_space, supports_masks
from sb3_rac.spaces.masks import MASK_KEY, OBSERVATION_KEY, flatten_mask, has_mask
from sb3_rac.spaces.observations import copy_observation, flatten_observation, flatten_space, get_parts, map_parts


class InfoList(Sequence):
    """A VectorEnv's `info` as one dict per env, each built on first access."""

    def __init__(self, info: dict[str, Any], env_count: int) -> None:
        self._info, self._env_count = info, env_count
        self._items: dict[int, dict[str, Any]] = {}

    def __len__(self) -> int:
        return self._env_count

    def __getitem__(self, index: Any) -> Any:
        index = range(self._env_count)[index]
        if isinstance(index, range):
            return [self[each] for each in index]
        if index not in self._items:
            self._items[index] = _select_info(self._info, index)
        return self._items[index]


class VectorEnvAdapter(VecEnv):
    """Serves every autoreset mode, observes masks, and adds a Monitor's episode statistics."""

    is_idle: np.ndarray
    """The envs whose last step was only a reset, as under `AutoresetMode.NEXT_STEP`. It was not a transition."""

    def __init__(self, env: VectorEnv) -> None:
        self.vector_env, self._mode = env, AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self.num_envs, self._flat_space = env.num_envs, flatten_space(env.single_observation_space)
        space, self._mask_source, self._tree = self._flat_space, None, split_action_space(env.single_action_space)[2]
        if supports_masks(env.single_action_space):
            _, info = env.reset()
            if not has_mask(space):
                self._mask_source = "method" if self.has_attr("action_masks") else "info" if MASK_KEY in info else None
        if self._mask_source == "method" and self._mode == AutoresetMode.SAME_STEP:
            raise ValueError(
                "Under AutoresetMode.SAME_STEP, action_masks() cannot give the mask of a final observation. Use another "
                "mode, or wrap each env: gymnasium.make_vec(..., wrappers=[sb3_rac.wrappers.ObserveActionMask])."
            )
        if self._mask_source:
            entries = dict(space.spaces) if isinstance(space, spaces.Dict) else {OBSERVATION_KEY: space}
            space = spaces.Dict(entries | {MASK_KEY: spaces.Box(0, 1, self._read_masks(info).shape[1:], np.float32)})
        super().__init__(env.num_envs, space, env.single_action_space)
        self._start_time = time.time()

    def reset(self) -> Any:
        observations, info = self.vector_env.reset(seed=self._seeds[0], options=self._options[0] or None)
        self._reset_seeds()
        self._reset_options()
        self.is_idle, self._awaits_reset = np.zeros((2, self.num_envs), bool)
        self._returns, self._lengths = np.zeros(self.num_envs), np.zeros(self.num_envs, int)
        self._observations = self._convert(observations, info)
        return self._observations

    def step_async(self, actions: np.ndarray) -> None:
        space: Any = self.action_space
        self._actions: Any = actions
        if actions.dtype == object:  # tuples or dicts
            self._actions = create_empty_array(space, len(actions))
            self._actions = concatenate(space, actions, self._actions)

    def step_wait(self) -> Any:
        raw, rewards, terminated, truncated, info = self.vector_env.step(self._actions)
        observations, self.is_idle = self._convert(raw, info), self._awaits_reset
        dones = np.logical_or(terminated, truncated) & ~self.is_idle
        self._returns += np.where(self.is_idle, 0, rewards)
        self._lengths += ~self.is_idle
        infos = InfoList(info, self.num_envs)
        for index in dones.nonzero()[0].tolist():
            self._finish_episode(infos[index], index, observations, not terminated[index])
        if self._mode == AutoresetMode.NEXT_STEP:
            self._awaits_reset = dones.copy()
            # The next action is ignored, but is computed from an observation, which must be finite and have a legal action.
            _overwrite_rows(observations, self._observations, dones)
        elif self._mode == AutoresetMode.DISABLED and dones.any():
            _overwrite_rows(observations, self._convert(*self.vector_env.reset(options={"reset_mask": dones.copy()})), dones)
        self._observations = observations
        return observations, np.array(rewards), dones, infos

    def _finish_episode(self, info: dict[str, Any], index: int, observations: Any, is_truncated: bool) -> None:
        final = map_parts(lambda part: part[index].copy(), observations)
        if self._mode == AutoresetMode.SAME_STEP:
            info.update(info.pop("final_info", {}))
            mask = flatten_mask(info[MASK_KEY] if is_truncated else final[MASK_KEY], self._tree) if self._mask_source else None
            final = self._add_masks(self._flatten(info.pop("final_obs")), mask)
        info["terminal_observation"], info["TimeLimit.truncated"] = final, is_truncated
        statistics = {"r": float(self._returns[index]), "l": int(self._lengths[index]), "t": time.time() - self._start_time}
        info.setdefault("episode", statistics)
        self._returns[index] = self._lengths[index] = 0

    def _convert(self, observations: Any, info: dict[str, Any]) -> Any:
        return self._add_masks(self._flatten(observations), self._read_masks(info) if self._mask_source else None)

    def _flatten(self, observations: Any) -> Any:
        is_dict = isinstance(self._flat_space, spaces.Dict)
        return copy_observation(flatten_observation(observations, get_parts(self._flat_space)) if is_dict else observations)

    def _add_masks(self, observations: Any, masks: np.ndarray | None) -> Any:
        if masks is None:
            return observations
        entries = observations if isinstance(observations, dict) else {OBSERVATION_KEY: observations}
        return entries | {MASK_KEY: masks.astype(np.float32)}

    def _read_masks(self, info: dict[str, Any]) -> np.ndarray:
        if self._mask_source == "info" and MASK_KEY not in info:  # an env may omit it at termination
            return np.zeros_like(self._observations[MASK_KEY])
        masks = info[MASK_KEY] if self._mask_source == "info" else self._call("action_masks")
        is_batch = isinstance(masks, np.ndarray) and masks.dtype != object
        return (
            masks.reshape(self.num_envs, -1) != 0 if is_batch else np.stack([flatten_mask(mask, self._tree) for mask in masks])
        )

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """One result per env. An env that is vectorized natively has no sub-envs, and answers for all."""
        base: Any = self.vector_env.unwrapped
        return base.call(name, *args, **kwargs) if hasattr(base, "call") else getattr(base, name)(*args, **kwargs)

    def has_attr(self, attr_name: str) -> bool:
        base = self.vector_env.unwrapped
        return self._call("has_wrapper_attr", attr_name)[0] if hasattr(base, "call") else hasattr(base, attr_name)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        base: Any = self.vector_env.unwrapped
        values = (
            self._call("get_wrapper_attr", attr_name) if hasattr(base, "call") else [getattr(base, attr_name)] * self.num_envs
        )
        return [values[index] for index in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        base: Any = self.vector_env.unwrapped
        if not hasattr(base, "call"):
            setattr(base, attr_name, value)
            return
        selected = set(self._get_indices(indices))
        base.set_attr(attr_name, [value if index in selected else old for index, old in enumerate(self.get_attr(attr_name))])

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list[Any]:
        """Calls every env, and returns the results of `indices`."""
        results = self._call(method_name, *args, **kwargs)
        is_per_env = isinstance(results, (tuple, np.ndarray)) and len(results) == self.num_envs
        return [results[index] if is_per_env else results for index in self._get_indices(indices)]

    def env_is_wrapped(self, wrapper_class: type, indices: Any = None) -> list[bool]:
        return [wrapper_class.__name__ == "Monitor" for _ in self._get_indices(indices)]

    def close(self) -> None:
        self.vector_env.close()


def _select_info(info: dict[str, Any], index: int) -> dict[str, Any]:
    """Beside each key, `_key` may mark the envs that have it."""
    keys = [key for key in info if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][index])]
    return {key: _select_row(info[key], index) for key in keys}


def _select_row(batch: Any, index: int) -> Any:
    return _select_info(batch, index) if isinstance(batch, dict) else batch[index] if np.ndim(batch) else batch


def _overwrite_rows(observations: Any, sources: Any, rows: np.ndarray) -> None:
    for key, part in get_parts(observations).items():
        part[rows] = get_parts(sources)[key][rows]
