"""Learning from logged transitions: importing them, and the loop that trains without an env."""

from __future__ import annotations

import time
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.type_aliases import MaybeCallback
from stable_baselines3.common.utils import configure_logger
from tqdm.auto import trange

from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.collection.envs import stores_raw_observations
from sb3_rac.gradient_steps import bind_trainer, prepare_replay, record_metrics
from sb3_rac.objectives.returns import compute_running_returns
from sb3_rac.replay.adapters import read_terminations, sample_batch
from sb3_rac.replay.batch import Batch
from sb3_rac.replay.coverage import compute_penalty_share, estimate_coverage
from sb3_rac.replay.importing import convert_transitions
from sb3_rac.settings import (
    configure_replay_buffer,
    get_offline_shape,
    limit_default_durations,
    require_restored_hyperparameters,
)
from sb3_rac.spaces.observations import get_parts
from sb3_rac.training.compiler import move_inputs
from sb3_rac.training.threads import limit_threads

if TYPE_CHECKING:
    from sb3_rac.rac import RAC

FADE_STEP_COUNT = 10_000
"""The env steps after offline training over which its conservatism falls to zero."""
_MIN_ONLINE_LEARNING_RATE_FACTOR = 0.1
_STEPS_BETWEEN_LOGS = 1000


@dataclass
class OfflineProgress:
    """Saved with the model."""

    step_count: int = 0
    total_step_count: int = 0
    """Of a call of `learn_offline` that has not returned. Meanwhile `num_timesteps` includes `step_count`, for callbacks."""
    last_env_step: int | None = None
    """The collector's count at the last offline update."""
    penalty_share: float = 0
    """The result of `compute_penalty_share`."""

    def get_learning_rate_factor(self, env_step: int) -> float:
        """Falls to zero over a call of `learn_offline`, and recovers as the conservatism fades."""
        if self.total_step_count:
            return 1 - self.step_count / self.total_step_count
        return max(1 - self.get_conservatism_share(env_step), _MIN_ONLINE_LEARNING_RATE_FACTOR)

    def get_conservatism_share(self, env_step: int) -> float:
        return 0.0 if self.last_env_step is None else max(1 - (env_step - self.last_env_step) / FADE_STEP_COUNT, 0.0)


def add_transitions(model: RAC, fields: dict[str, Any]) -> None:
    buffer, normalizer = model.replay_buffer, model.get_vec_normalize_env()
    if not isinstance(buffer, CompactReplayBuffer):
        raise ValueError(f"add_transitions needs the default replay buffer, not {type(buffer).__name__}.")
    if normalizer is not None and not stores_raw_observations(normalizer, model.observation_space):
        raise ValueError("add_transitions cannot normalize logs for a VecNormalize below VecFrameStack. Drop VecNormalize.")
    transitions = convert_transitions(model.actor, model.observation_space, fields)
    buffer.extend(transitions)
    model._collector.replay_step_count += len(transitions.rewards)
    if normalizer is not None and normalizer.training:
        is_last = transitions.terminated | transitions.truncated
        normalizer.ret_rms.update(compute_running_returns(transitions.rewards[None], is_last[None], normalizer.gamma)[0])
        for key, statistics in get_parts(normalizer.obs_rms).items() if normalizer.norm_obs else ():
            statistics.update(get_parts(transitions.observations)[key])


def run_offline_steps(model: RAC, first_step: int, total_step_count: int, callback: MaybeCallback, progress_bar: bool) -> None:
    """To callbacks, each gradient step is a rollout of one step."""
    if model.replay_buffer is None or not model.replay_buffer.size():
        raise ValueError("learn_offline needs data: call add_transitions, add_dataset or load_replay_buffer first.")
    require_restored_hyperparameters(model)
    limit_default_durations(model, 0)
    progress, collector, env_step_count = model._offline, model._collector, model.num_timesteps
    if not model._custom_logger:
        model._logger = configure_logger(model.verbose, model.tensorboard_log, "RAC_offline", first_step == 0)
    collector.lifetime_step_count = max(collector.lifetime_step_count, model.learning_starts)  # no random warm-up follows
    progress.last_env_step, progress.total_step_count = collector.lifetime_step_count, total_step_count
    with ExitStack() as model._learn_scope:
        model._learn_scope.callback(configure_replay_buffer, model, model.replay_buffer)  # back to the online `n_steps`
        model._learn_scope.callback(vars(model).update, _learn_scope=None, num_timesteps=env_step_count)
        model._learn_scope.callback(vars(progress).update, step_count=0, total_step_count=0)
        model._learn_scope.callback(model._trainer.spin_limiter.release)
        progress.step_count, model.num_timesteps = first_step, env_step_count + first_step
        callback, start_time = model._init_callback(callback), time.monotonic()
        callback.on_training_start({"self": model, "total_timesteps": env_step_count + total_step_count}, globals())
        bind_trainer(model, total_step_count)
        if first_step == 0 and model.actor.codec.kind != "box":
            _refresh_penalty_share(model)
        for step in trange(first_step, total_step_count, disable=not progress_bar):
            callback.on_rollout_start()
            model._update_current_progress_remaining(step, total_step_count)
            model.train(1, get_offline_shape(model)[0])
            progress.step_count, model.num_timesteps = step + 1, env_step_count + step + 1
            if not callback.on_step():
                break
            callback.on_rollout_end()
            if progress.step_count % _STEPS_BETWEEN_LOGS == 0 or progress.step_count == total_step_count:
                record_metrics(model)
                model.logger.record("time/fps", int((step + 1 - first_step) / (time.monotonic() - start_time)))
                model.logger.dump(model.num_timesteps)
        model.require_finite_weights()
        callback.on_training_end()


def _refresh_penalty_share(model: RAC) -> None:
    buffer: Any = model.replay_buffer
    statistics, normalizer = model._statistics, prepare_replay(model)

    def sample_on_device() -> Batch:
        batch = sample_batch(buffer, get_offline_shape(model)[0], normalizer, model.gamma, use_retrace=False)
        return move_inputs(batch, model.device).gather_frames()

    if statistics.coverage is None:
        with limit_threads(1):
            statistics.coverage = estimate_coverage(model.actor, sample_on_device)
    terminated_share = float(read_terminations(buffer, slice(buffer.size())).mean())
    model._offline.penalty_share = compute_penalty_share(statistics.coverage, model.gamma * (1 - terminated_share))
    model.logger.record("train/coverage", statistics.coverage)
