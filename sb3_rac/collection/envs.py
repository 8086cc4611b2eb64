"""Wrapping the user's env, and stepping it so that its outputs stay intact."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.env_util import is_wrapped, unwrap_wrapper
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecEnvWrapper, VecNormalize

from sb3_rac.collection.validation import describe_env_index, require_supported_wrappers
from sb3_rac.collection.vector_envs import VectorEnvAdapter
from sb3_rac.spaces.observations import copy_observation, flatten_observation, flatten_space, get_parts
from sb3_rac.wrappers import RememberResetState, get_random_state, observe_mask_if_any

_RESET_STATE_ATTRIBUTE = "random_state_before_reset"


class VecFlattenNestedObservation(VecEnvWrapper):
    """`FlattenNestedObservation` for a VecEnv."""

    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv, flatten_space(venv.observation_space))
        self._keys = get_parts(self.observation_space)

    def reset(self) -> Any:
        return flatten_observation(self.venv.reset(), self._keys)

    def step_wait(self) -> Any:
        observations, rewards, dones, infos = self.venv.step_wait()
        for info in infos:
            if "terminal_observation" in info:
                info["terminal_observation"] = flatten_observation(info["terminal_observation"], self._keys)
        return flatten_observation(observations, self._keys), rewards, dones, infos


def wrap_env(env: Any, verbose: int, monitor_wrapper: bool) -> VecEnv:
    if isinstance(env, gym.Env):
        env = observe_mask_if_any(env, look_in_info=False)
        if monitor_wrapper and not is_wrapped(env, Monitor):
            env = RememberResetState(env)  # the Monitor that SB3 adds takes only scalar rewards
    elif isinstance(env, gym.vector.VectorEnv):
        env = VectorEnvAdapter(env)
    elif isinstance(env, VecEnv) and flatten_space(env.observation_space) is not env.observation_space:
        env = VecFlattenNestedObservation(env)
    env = BaseAlgorithm._wrap_env(env, verbose, monitor_wrapper)
    require_supported_wrappers(env)
    return env


def stores_raw_observations(normalizer: VecNormalize | None, space: spaces.Space) -> bool:
    """False if a wrapper reshapes what VecNormalize returns. Replay then holds what the agent saw."""
    if normalizer is None:
        return False
    inner, outer = (
        {key: part.shape for key, part in get_parts(each).items()} for each in (normalizer.observation_space, space)
    )
    return inner == outer


class _Recorder:
    """Stands for `target`, and keeps `select` of the last result of one method."""

    def __init__(self, target: Any, method: str, select: Callable[[Any], Any]) -> None:
        self._target, self._method, self._select = target, getattr(target, method), select
        setattr(self, method, self._call)

    def _call(self) -> Any:
        result = self._method()
        self.recorded = self._select(result)
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_target"), name)


def _get_final_observations(step_result: Any) -> list[Any]:
    return [info.get("terminal_observation") for info in step_result[3]]


class EnvStepper:
    """Steps a VecEnv. Its wrappers are in place only during `step`, so `set_attr` and callbacks see the user's objects."""

    def __init__(self, env: VecEnv, normalizer: VecNormalize | None, space: spaces.Space) -> None:
        self.env, self.normalizer = env, normalizer
        self.is_raw = stores_raw_observations(normalizer, space)
        self._overwrite_count: int | None = 0
        self._previous_results: list[Any] = []
        self._make_substitutes()

    def _make_substitutes(self) -> None:
        base: Any = self.env.unwrapped
        self._base = base
        self._substitutes: list[tuple[Any, str, Any]] = []
        self._user_envs = list(base.envs) if isinstance(base, DummyVecEnv) else []
        self._wrapped_envs = list(map(RememberResetState, self._user_envs))
        self._connections = (
            [_Recorder(each, "recv", lambda result: result) for each in base.remotes]
            if isinstance(base, SubprocVecEnv)
            else []
        )
        if self._wrapped_envs:
            self._substitutes.append((base, "envs", self._wrapped_envs))
        if self._connections:
            self._substitutes.append((base, "remotes", self._connections))
        for monitor in (unwrap_wrapper(env, Monitor) for env in self._user_envs):
            if monitor is not None and not isinstance(monitor.env, RememberResetState):  # it takes only scalar rewards
                self._substitutes.append((monitor, "env", RememberResetState(monitor.env)))
        if self.normalizer is not None and self.is_raw:  # it replaces final observations by clipped, normalized ones
            self._raw_env = _Recorder(self.normalizer.venv, "step_wait", _get_final_observations)
            self._substitutes.append((self.normalizer, "venv", self._raw_env))
        self._originals = [(owner, name, getattr(owner, name)) for owner, name, _ in self._substitutes]

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, list[dict[str, Any]], dict[int, Any]]:
        """The VecEnv's outputs, and by env index the final observations in the form that replay stores."""
        is_stale = any(getattr(owner, name) is not original for owner, name, original in self._originals)
        if is_stale or (self._user_envs and self._originals[0][2] != self._user_envs):
            self._make_substitutes()
        try:
            for substitute in self._substitutes:
                setattr(*substitute)
            observations, rewards, dones, infos = self.env.step(actions)
        finally:
            for original in self._originals:
                setattr(*original)
        if np.size(rewards) != len(dones):
            raise ValueError(f"The VecEnv returned rewards of shape {np.shape(rewards)} for {len(dones)} envs.")
        finals = {}
        for index in dones.nonzero()[0].tolist():
            finals[index] = self._raw_env.recorded[index] if self.is_raw else infos[index].get("terminal_observation")
            if self._previous_results and self._overwrite_count is not None and infos[index].get("TimeLimit.truncated"):
                self._require_intact_final_observation(index)
        if self._connections and self._overwrite_count is not None:
            self._previous_results = [connection.recorded for connection in self._connections]
        return copy_observation(observations), rewards, dones, infos, finals

    def find_idle_envs(self) -> np.ndarray | None:
        """The envs whose last step was only a reset, or None if there are none."""
        base = self._base
        return base.is_idle if isinstance(base, VectorEnvAdapter) and base.is_idle.any() else None

    def _require_intact_final_observation(self, index: int) -> None:
        """A subprocess cannot be wrapped from here, but pickling shows whether its `reset` returned the final array again."""
        observation, _, _, info, _ = self._connections[index].recorded
        reset_parts, previous_parts = get_parts(observation), get_parts(self._previous_results[index][0])
        is_overwritten = any(
            isinstance(part, np.ndarray) and part is reset_parts[key] and not np.array_equal(part, previous_parts[key])
            for key, part in get_parts(info["terminal_observation"]).items()
        )
        # Once can be an env that returns constant arrays from a table, and ends in its first state.
        self._overwrite_count = (self._overwrite_count or 0) + 1 if is_overwritten else None
        if self._overwrite_count == 2:
            raise ValueError(
                f"The {describe_env_index(self.env, index)} reuses its observation array, so `reset` overwrites the final "
                "observation in the subprocess. Return a copy, or wrap it in sb3_rac.wrappers.RememberResetState."
            )

    def get_random_states(self) -> list[dict[str, Any] | None]:
        """For each env, its generator's state before the automatic reset if the episode has just ended, else now."""
        if self._wrapped_envs:
            earlier = [env.random_state_before_reset for env in self._wrapped_envs]
        else:
            has_attribute = self.env.has_attr(_RESET_STATE_ATTRIBUTE)
            earlier = self.env.get_attr(_RESET_STATE_ATTRIBUTE) if has_attribute else [None] * self.env.num_envs
        current = map(get_random_state, self.env.get_attr("np_random"))
        return [before or now for before, now in zip(earlier, current, strict=True)]
