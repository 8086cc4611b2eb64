"""Turns a model's hyperparameters and replay into the trainer's inputs, and its results into logs."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.utils import configure_logger, update_learning_rate
from stable_baselines3.her import HerReplayBuffer

from sb3_rac import settings
from sb3_rac.config import evaluate_schedule
from sb3_rac.networks.actors import NotFiniteError
from sb3_rac.objectives.base import Conservatism, ObjectiveOptions
from sb3_rac.objectives.temperature import LEARNING_RATE_FACTOR, compute_default_limit
from sb3_rac.parsing import parse_count
from sb3_rac.replay.adapters import RewardNormalizer, sample_batch
from sb3_rac.training.trainer import select_compilation_index

if TYPE_CHECKING:
    from sb3_rac.rac import RAC

_UPDATES_BETWEEN_METRICS = 100
_OFFLINE_ENTROPY_REDUCTION = 0.75
"""The share of the default entropy target of finite actions that serves exploration, and is dropped offline."""


def train_if_ready(model: RAC, rollout_step_count: int) -> None:
    gradient_steps = model.gradient_steps if model.gradient_steps >= 0 else rollout_step_count
    # A model that was loaded without its buffer waits for a batch of new steps, and HER for whole episodes.
    is_her = isinstance(model.replay_buffer, HerReplayBuffer)
    has_data = model._collector.replay_step_count > (
        model.learning_starts if is_her else min(model.learning_starts, model.batch_size)
    )
    is_ready = has_data and model._collector.lifetime_step_count > model.learning_starts
    if gradient_steps > 0 and is_ready:
        model.train(batch_size=model.batch_size, gradient_steps=gradient_steps)


def prepare_replay(model: RAC) -> Any:
    """Bring the buffer's settings and statistics up to date. Returns what its samples must pass through, or None."""
    buffer = model.replay_buffer
    assert buffer is not None
    normalizer: Any = model._vec_normalize_env
    if normalizer is not None and not model._collector.get_stepper(model).is_raw:
        normalizer = RewardNormalizer(normalizer)
    settings.configure_replay_buffer(model, buffer)
    model._statistics.refresh(buffer, model.policy, model.temperature, normalizer, model.gamma, model._defaults.largest_value)
    return normalizer


def run_gradient_steps(model: RAC, gradient_steps: int, batch_size: int | None) -> None:
    buffer, trainer = model.replay_buffer, model._trainer
    if model._learn_scope is None:
        settings.require_restored_hyperparameters(model)
        batch_size = parse_count("batch_size", batch_size or model.batch_size)
        if not hasattr(model, "_logger"):
            model._logger = configure_logger(model.verbose)
    normalizer = prepare_replay(model)
    bind_trainer(model)

    learning_rate = evaluate_schedule(model.lr_schedule, model._current_progress_remaining)
    if "learning_rate" in model._default_names:
        learning_rate = model._defaults.decay_learning_rate(learning_rate, model._n_updates)
        if model._defaults.anneals_offline:
            learning_rate *= model._offline.get_learning_rate_factor(model._collector.lifetime_step_count)
    for optimizer, factor in zip(trainer.learner.optimizers, (1, 1, LEARNING_RATE_FACTOR), strict=True):
        update_learning_rate(optimizer, learning_rate * factor)
    scalars = _get_update_scalars(model, is_reward_normalized=normalizer is not None and normalizer.norm_reward)
    first_index = model._n_updates
    for index in range(first_index, first_index + gradient_steps):
        batch = sample_batch(buffer, batch_size or model.batch_size, normalizer, model.gamma, model._defaults.use_retrace)
        is_due = index % model.policy_delay == 0, index % model.target_update_interval == 0
        trainer.update(batch, index, model._noise_key, *scalars, *is_due)
        model._n_updates = index + 1

    logger = model.logger
    logger.record("train/learning_rate", learning_rate)
    logger.record("train/n_updates", model._n_updates, exclude="tensorboard")
    is_logged = (first_index - 1) // _UPDATES_BETWEEN_METRICS != (model._n_updates - 1) // _UPDATES_BETWEEN_METRICS
    if is_logged or model._learn_scope is None or "train/critic_loss" not in logger.name_to_value:
        record_metrics(model)


def _get_update_scalars(model: RAC, is_reward_normalized: bool) -> tuple[Any, ...]:
    """`UpdateInput`'s fields from `tau` to `conservatism`."""
    statistics, target_entropy, limit = model._statistics, model.target_entropy, math.inf
    offline_share = model._offline.get_conservatism_share(model._collector.lifetime_step_count)
    is_default_target = "target_entropy" in model._default_names
    if is_default_target and not is_reward_normalized:
        limit = compute_default_limit(statistics.largest_reward, statistics.largest_return)
    if is_default_target and not model.actor.codec.box_size:
        target_entropy *= 1 - _OFFLINE_ENTROPY_REDUCTION * offline_share
    weight = model.conservatism * offline_share
    penalty_scale = statistics.largest_return * model._offline.penalty_share
    return model.tau, target_entropy, limit, Conservatism(weight, penalty_scale) if weight else None


def bind_trainer(model: RAC, planned_update_count: float = 0) -> None:
    if model._compilation_index is None:  # decided once and saved, so that a resumed run switches at the same update
        model._compilation_index = select_compilation_index(model.policy, model.batch_size, planned_update_count)
    options = ObjectiveOptions(
        model.pessimism,
        model.quiet_actor_target,
        model.actor_widening,
        model.action_resolution,
        model.precision,
        model.image_shift,
        model._target_is_share,
    )
    model._trainer.bind(model.policy, model.temperature, options, model.fast_update, model._compilation_index, model.verbose)


def record_metrics(model: RAC) -> None:
    metrics = model._trainer.get_metrics()
    if not all(map(math.isfinite, metrics.values())):
        raise NotFiniteError(f"At step {model.num_timesteps}, a loss")
    for name, value in metrics.items():
        model.logger.record(f"train/{name}", value)
