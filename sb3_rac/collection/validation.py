"""Checks of an env and its outputs. Each error names the env, the step and the field."""

from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, is_vecenv_wrapped, unwrap_vec_normalize

from sb3_rac.spaces.actions import supports_masks
from sb3_rac.spaces.codecs import FiniteCodec
from sb3_rac.spaces.masks import MASK_KEY, WRAPPER_HINT, get_newest_mask, has_mask
from sb3_rac.spaces.observations import get_parts

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def describe_env_index(env: VecEnv, index: int) -> str:
    return f"env {index}, {env.env_method('__str__', indices=index)[0]},"


def require_finite(env: VecEnv, step: int, field: str, values: Any, env_index: int | None = None) -> None:
    """`values` has one row per env, unless `env_index` names the env that it belongs to."""
    for key, part in get_parts(values).items():
        part = np.asarray(part)
        if part.dtype.kind != "f":
            continue
        # The networks work in float32, where a larger number is infinite.
        is_finite = np.abs(part) <= _FLOAT32_MAX if part.itemsize > 4 else np.isfinite(part)
        if np.count_nonzero(is_finite) < is_finite.size:
            name = describe_env_index(env, int(np.argwhere(~is_finite)[0][0]) if env_index is None else env_index)
            raise ValueError(f"At step {step}, {name} returned a NaN or infinite {field}{'' if key is None else f' {key!r}'}.")


def require_declared_dtype(env: VecEnv, step: int, observations: Any, space: Any) -> None:
    """Replay stores observations in the dtype of their space, which must not round them."""
    spaces = get_parts(space)
    for key, part in get_parts(observations).items():
        dtype = spaces[key].dtype
        if dtype.kind != "f" and part.dtype != dtype and key != MASK_KEY and not np.array_equal(part.astype(dtype), part):
            raise ValueError(
                f"At step {step}, {describe_env_index(env, 0)} returned {part.dtype} observations that the dtype {dtype} "
                f"of {spaces[key]} cannot hold. Declare a float dtype."
            )


def require_legal_action(env: VecEnv, step: int, masks: np.ndarray, codec: FiniteCodec, first_index: int = 0) -> None:
    is_empty = codec.find_empty_rows(get_newest_mask(masks, codec.mask_length))
    if is_empty.any():
        name = describe_env_index(env, first_index + int(is_empty.argmax()))
        raise ValueError(f"At step {step}, {name} has no legal action in a state that is not terminal.")


def require_no_mask_in_info(env: VecEnv, info: dict[str, Any]) -> None:
    if MASK_KEY in info:
        raise ValueError(f"The {describe_env_index(env, 0)} gives info[{MASK_KEY!r}], which would be ignored. {WRAPPER_HINT}")


def require_supported_wrappers(env: VecEnv) -> None:
    """Refuse a VecEnv that hides the env's masks, or rounds its observations."""
    takes_masks = supports_masks(env.action_space)
    if takes_masks and not has_mask(env.observation_space) and env.has_attr("action_masks"):
        name = describe_env_index(env, 0)
        raise ValueError(f"The {name} has action_masks(), which RAC cannot reach in a VecEnv. {WRAPPER_HINT}")
    normalizer = unwrap_vec_normalize(env)
    if normalizer is None or not normalizer.norm_obs:
        return
    if not is_vecenv_wrapped(env, VecFrameStack) or is_vecenv_wrapped(normalizer, VecFrameStack):
        return
    for key, space in get_parts(env.observation_space).items():
        if space.dtype.kind != "f" and (key is None or key in (normalizer.norm_obs_keys or [])):
            hint = WRAPPER_HINT if key == MASK_KEY and takes_masks else "Stack before normalizing, or use a float dtype."
            raise ValueError(
                f"VecFrameStack after VecNormalize corrupts the observation{'' if key is None else f' {key!r}'}: it casts "
                f"the normalized values to the dtype {space.dtype}. {hint}"
            )


def require_vectorized_reward(env: VecEnv, observations: dict[str, np.ndarray], info: dict[str, Any]) -> None:
    """HER calls `compute_reward` on batches, where a scalar result would be broadcast without an error."""
    batch_size = max(observations["achieved_goal"].shape[1:], default=1) + 2  # unlike the length of any other axis
    goals = [np.repeat(observations[key][:1], batch_size, axis=0) for key in ("achieved_goal", "desired_goal")]
    message = f"HerReplayBuffer needs a vectorized compute_reward, with one reward per row. For {batch_size} goals, it"
    try:
        rewards = env.env_method("compute_reward", *goals, np.array([info] * batch_size), indices=[0])[0]
    except (ValueError, TypeError, IndexError, AttributeError) as error:
        raise ValueError(f"{message} raised {error!r}.") from error
    if not isinstance(rewards, np.ndarray) or rewards.shape not in ((batch_size,), (batch_size, 1)):
        raise ValueError(f"{message} returned a {type(rewards).__name__} of shape {np.shape(rewards)}.")
