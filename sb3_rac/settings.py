"""Applies hyperparameters to a model, at construction and on assignment. Each takes effect or is refused by name."""

from __future__ import annotations

import inspect
import math
from collections import deque
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.utils import FloatSchedule
from stable_baselines3.her import HerReplayBuffer

from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.config import HYPERPARAMETERS, parse_hyperparameter
from sb3_rac.defaults import get_defaults
from sb3_rac.networks.options import resolve_action_layout
from sb3_rac.objectives.temperature import parse_target_entropy
from sb3_rac.parsing import parse_automatic, parse_flag, parse_non_negative
from sb3_rac.replay.adapters import supports_sequences
from sb3_rac.spaces.actions import supports_masks
from sb3_rac.spaces.masks import has_joint_mask
from sb3_rac.training.trainer import gains_from_gpu

if TYPE_CHECKING:
    from sb3_rac.rac import RAC


def select_defaults(model: RAC) -> None:
    """Fix the layout of the actions, on which the defaults depend."""
    attributes, env = vars(model), model.env
    if not model._architecture:
        if model.conditional_mask is None and env is not None and env.has_attr("conditional_mask"):
            attributes["conditional_mask"] = env.get_attr("conditional_mask", 0)[0]
        is_joint = has_joint_mask(model.observation_space, model.action_space, model.trained_on.get("frame_stack", 1))
        options = {"joint_mask": is_joint}
    else:
        options = model._architecture
    given = HYPERPARAMETERS["policy_kwargs"]["parse"]("policy_kwargs", model.policy_kwargs)
    options = options | {name: value for name, value in given.items() if value is not None}
    resolution = HYPERPARAMETERS["action_resolution"]["parse"]("action_resolution", model.action_resolution)
    codec = resolve_action_layout(model.action_space, options | {"conditional_mask": model.conditional_mask}, resolution)
    model._architecture = model._architecture | codec.get_layout()
    is_fixed = not parse_automatic("ent_coef", model.ent_coef)[0]
    # The atoms are placed by the stored rewards, which a buffer such as HER's replaces when it samples.
    is_relabeled = (model.replay_buffer_class or ReplayBuffer).__module__ not in (
        ReplayBuffer.__module__,
        CompactReplayBuffer.__module__,
    )
    is_scalar = is_fixed or is_relabeled or not parse_flag("layer_norm", options.get("layer_norm", True))
    if "n_atoms" in options:
        is_scalar = not parse_non_negative("n_atoms", options["n_atoms"])
    model._defaults = get_defaults(model.observation_space, codec, model.n_envs, is_scalar)
    if is_fixed and codec.kind == "finite":
        model._defaults = replace(model._defaults, pessimism=0.0)  # a minimum would bias the objective that λ states


def resolve_hyperparameters(model: RAC) -> None:
    """Replace the values as given by parsed ones, and None by the task's defaults."""
    attributes = vars(model)
    attributes["replay_buffer_kwargs"] = buffer_kwargs = dict(model.replay_buffer_kwargs or {})
    if "n_steps" in buffer_kwargs and model.n_steps not in (None, buffer_kwargs["n_steps"]):
        raise ValueError(f"n_steps={model.n_steps} contradicts n_steps={buffer_kwargs['n_steps']} in replay_buffer_kwargs.")
    if "n_steps" in buffer_kwargs:
        attributes["n_steps"] = buffer_kwargs.pop("n_steps")
        model._default_names.discard("n_steps")
    model._default_names |= {name for name in HYPERPARAMETERS if _is_default(name, attributes[name])}
    if model.n_steps is None:
        attributes["n_steps"] = _get_default_n_steps(model)
    if model.image_shift is None and "features_extractor_class" in (model.policy_kwargs or {}):
        attributes["image_shift"] = 0  # it may read the entries as something other than pixels
    for name in HYPERPARAMETERS:
        attributes[name] = parse_hyperparameter(name, attributes[name], model._defaults)
    for name in model.policy_kwargs.keys() & {"regularizer", "conditional_mask"}:
        raise ValueError(f"{name} is a keyword of RAC itself, not one of policy_kwargs.")
    attributes["_stats_window_size"] = model.stats_window_size
    _apply(model, "learning_rate", model.learning_rate)
    _apply(model, "action_noise", model.action_noise)


def assign_hyperparameter(model: RAC, name: str, value: Any) -> None:
    is_default = _is_default(name, value)
    value = (
        _get_default_n_steps(model) if is_default and name == "n_steps" else parse_hyperparameter(name, value, model._defaults)
    )
    if HYPERPARAMETERS[name]["is_fixed"] and value != vars(model)[name]:
        raise ValueError(f"{name} cannot be assigned to an existing model: pass it to RAC() or to RAC.load().")
    _apply(model, name, value)
    model._default_names = model._default_names | {name} if is_default else model._default_names - {name}
    model._missing_hyperparameters.pop(name, None)


def _is_default(name: str, value: Any) -> bool:
    if name == "target_entropy":
        return parse_automatic(name, value, -math.inf) == (True, None)
    return value is None and name in ("n_steps", "batch_size", "learning_rate", "learning_starts", "exploration_decay_steps")


def _apply(model: RAC, name: str, value: Any) -> None:
    """Store a parsed value, and pass it to what depends on it. Most hyperparameters are read at each use instead."""
    match name:
        case "learning_rate":
            model.lr_schedule = FloatSchedule(value)
        case "ent_coef" if value != model.ent_coef:
            model.temperature.configure(value)
        case "target_entropy":
            value, model._target_is_share = parse_target_entropy(value, model.actor.codec)
        case "conditional_mask" if model.actor.codec.kind == "chain" and model.actor.codec.finite_count:
            _require_raw_observations(model, value)
            model.actor.conditional_mask = model.policy.head_kwargs[name] = value
        case "conditional_mask" if value is not None:
            raise ValueError("conditional_mask needs an autoregressive head over finite actions: pass it to RAC().")
        case "action_resolution" if model._architecture["bin_count"] and value != model.action_resolution:
            raise ValueError("action_resolution sets the cells of a binned policy, and cannot change: pass it to RAC().")
        case "regularizer":
            model.actor.regularizer = value
        case "seed":
            model.set_random_seed(value)
            if value is not None and model._learn_scope is None:
                model._last_obs = None  # the env takes its seed at the next reset
        case "gamma":
            model.replay_buffer_kwargs.pop("gamma", None)
        case "n_steps":
            _require_n_step_support(model.replay_buffer, value)
        case "stats_window_size":
            model._stats_window_size = value
            for buffer_name in ("ep_info_buffer", "ep_success_buffer"):
                if getattr(model, buffer_name) is not None:
                    setattr(model, buffer_name, deque(getattr(model, buffer_name), maxlen=value))
        case "action_noise" if value is not None:
            if supports_masks(model.action_space) or model._architecture["bin_count"]:
                raise ValueError("action_noise needs Box actions; with finite or binned actions, use exploration_eps.")
            if not callable(value) or not hasattr(value, "reset"):
                raise ValueError(f"action_noise must be an ActionNoise, but got {value!r}.")
            if isinstance(value, VectorizedActionNoise) and value.n_envs != model.n_envs:
                value = value.base_noise
            if model.n_envs > 1 and not isinstance(value, VectorizedActionNoise):
                value = VectorizedActionNoise(value, model.n_envs)
    vars(model)[name] = value


def limit_default_durations(model: RAC, total_timesteps: int) -> None:
    """Call when training starts, so that a short run is not all random actions. The results then count as given."""
    for name, step_count in model._defaults.limit_durations(total_timesteps).items():
        if name in model._default_names:
            setattr(model, name, step_count)


def build_policy(model: RAC) -> None:
    """`policy_kwargs` take precedence over the saved architecture, and that over the defaults."""
    normalizer = model.get_vec_normalize_env()
    kwargs: dict[str, Any] = {"normalize_observations": False} if normalizer is not None and normalizer.norm_obs else {}
    if not model._defaults.n_atoms:
        kwargs |= {"n_atoms": 0, "batch_norm": False, "normalize_weights": False}
    kwargs |= model._architecture | {key: value for key, value in model.policy_kwargs.items() if value is not None}
    if model.conditional_mask is not None:
        _require_raw_observations(model, model.conditional_mask)
        kwargs["conditional_mask"] = model.conditional_mask
    spaces = model.observation_space, model.action_space
    policy: Any = model.policy_class(*spaces, model.lr_schedule, regularizer=model.regularizer, **kwargs)
    if model._is_device_automatic and not gains_from_gpu(policy, model.batch_size):
        vars(model)["device"] = torch.device("cpu")
    model.policy = policy.to(model.device)
    model.policy.validate_extractor()
    model._architecture = model.policy.get_architecture()


def make_replay_buffer(model: RAC) -> ReplayBuffer:
    buffer_class: Any = model.replay_buffer_class or CompactReplayBuffer
    kwargs = dict(model.replay_buffer_kwargs)
    if "n_steps" in inspect.signature(buffer_class).parameters:
        kwargs["n_steps"] = model.n_steps
    if issubclass(buffer_class, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment when using `HerReplayBuffer`"
        kwargs["env"] = model.env
    spaces = model.observation_space, model.actor.codec.canonical_space
    kwargs |= dict(device=model.device, n_envs=model.n_envs, optimize_memory_usage=model.optimize_memory_usage)
    return buffer_class(model.buffer_size, *spaces, **kwargs)


def get_offline_shape(model: RAC) -> tuple[int, int]:
    """The batch size and `n_steps` of `learn_offline`. They are the model's own if either was given."""
    if model._defaults.offline_batch_size and model._default_names >= {"batch_size", "n_steps"}:
        return model._defaults.offline_batch_size, 1
    return model.batch_size, model.n_steps


def configure_replay_buffer(model: RAC, buffer: Any) -> None:
    """Pass on `n_steps` and `gamma`, which may have changed since the buffer was made."""
    if isinstance(buffer, CompactReplayBuffer):
        buffer.rng, buffer.device = model._rng, model.device
    if "n_steps" in model._default_names and not (
        supports_sequences(buffer) if model._defaults.use_retrace else hasattr(buffer, "n_steps")
    ):
        vars(model)["n_steps"] = 1
    _require_n_step_support(buffer, model.n_steps)
    if hasattr(buffer, "n_steps"):
        buffer.n_steps = get_offline_shape(model)[1] if model._offline.total_step_count else model.n_steps
        buffer.gamma = model.replay_buffer_kwargs.get("gamma", model.gamma)


def require_restored_hyperparameters(model: RAC) -> None:
    for name, reason in model._missing_hyperparameters.items():
        raise ValueError(f"Training needs {name}, which could not be restored: {reason}. Pass it to load(): {name}=...")


def _require_raw_observations(model: RAC, conditional_mask: Any) -> None:
    normalizer = model.get_vec_normalize_env()
    if conditional_mask is not None and normalizer is not None and normalizer.norm_obs:
        raise ValueError(
            "conditional_mask needs raw observations: use VecNormalize(norm_obs=False), as RAC normalizes itself."
        )


def _get_default_n_steps(model: RAC) -> int:
    # A fixed λ states an objective, which uncorrected multi-step returns do not optimize.
    is_automatic, _ = parse_automatic("ent_coef", model.ent_coef)
    return model._defaults.n_steps if is_automatic else 1


def _require_n_step_support(buffer: Any, n_steps: int) -> None:
    if n_steps > 1 and not hasattr(buffer, "n_steps"):
        raise ValueError(
            f"n_steps={n_steps} needs a replay buffer with n-step returns, which {type(buffer).__name__} is not. "
            "Use n_steps=1, or the default buffer."
        )
