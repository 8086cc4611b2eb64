"""The description of the training env that a saved model carries, for `inspect` and `export`."""

from contextlib import suppress
from typing import Any

import gymnasium as gym
from stable_baselines3.common.save_util import is_json_serializable
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    SubprocVecEnv,
    VecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
    unwrap_vec_wrapper,
)


def describe_env(env: VecEnv) -> dict[str, Any]:
    """Return JSON-serializable metadata of `env`.

    In `transposed`, the key of an observation that is not a Dict is "". `max_episode_steps` is -1 for an env with no
    time limit, as in `gym.make`. That key is absent if the limit cannot be read, and in files of format version 1.
    """
    base_env = env.unwrapped
    # A subprocess is not asked for its spec: a lambda in it would fail to pickle, which terminates the worker.
    spec = base_env.envs[0].unwrapped.spec if isinstance(base_env, DummyVecEnv) else None
    spec = spec if spec is not None and is_json_serializable(spec.kwargs) else None
    normalizer: Any = unwrap_vec_wrapper(env, VecNormalize)
    stacker: Any = unwrap_vec_wrapper(env, VecFrameStack)
    transposer: Any = unwrap_vec_wrapper(env, VecTransposeImage)
    transposed: list[str] = []
    if transposer is not None and not transposer.skip:
        transposed = transposer.image_space_keys if isinstance(env.observation_space, gym.spaces.Dict) else [""]
    metadata = {
        "id": spec.id if spec else None,
        "kwargs": {key: value for key, value in spec.kwargs.items() if key != "render_mode"} if spec else {},
        "normalized": normalizer is not None and bool(normalizer.norm_obs),
        "frame_stack": stacker.stacked_obs.n_stack if stacker else 1,
        "transposed": transposed,
    }
    if isinstance(base_env, DummyVecEnv):
        metadata["max_episode_steps"] = min(_get_time_limits(base_env.envs[0]), default=-1)
    elif isinstance(base_env, SubprocVecEnv) and not base_env.waiting:
        with suppress(OSError, EOFError):  # saving must succeed after close() or Ctrl-C has ended the workers
            metadata["max_episode_steps"] = min(_get_subprocess_time_limits(base_env), default=-1)
    return metadata


def _get_time_limits(env: gym.Env) -> list[int]:
    if not isinstance(env, gym.Wrapper):
        return []
    # No isinstance check: importing rl_zoo3 replaces the class TimeLimit.
    limit = vars(env).get("_max_episode_steps")
    return ([int(limit)] if limit else []) + _get_time_limits(env.env)


def _get_subprocess_time_limits(env: SubprocVecEnv) -> list[int]:
    description = env.env_method("__str__", indices=0)[0]  # such as <TimeLimit<CartPoleEnv<CartPole-v1>>>
    if "TimeLimit<" not in description or not env.has_attr("_max_episode_steps"):
        return []
    limits = env.get_attr("_max_episode_steps", 0)
    if description.count("TimeLimit<") > 1:  # get_attr reads the outermost limit; the inner one comes from gym.make
        limits += [spec.max_episode_steps for name, spec in gym.registry.items() if f"<{name}>" in description]
    return [int(limit) for limit in limits if limit]
