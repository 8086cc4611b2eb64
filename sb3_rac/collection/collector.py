"""The loop that acts in the env and fills the replay buffer."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise, VectorizedActionNoise
from stable_baselines3.common.type_aliases import RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.utils import should_collect_more_steps
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.her import HerReplayBuffer

from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.collection import validation
from sb3_rac.collection.envs import EnvStepper
from sb3_rac.networks.actors import Exploration, NotFiniteError
from sb3_rac.spaces.masks import MASK_KEY
from sb3_rac.spaces.observations import copy_observation, get_parts, map_parts
from sb3_rac.training.noise import NoiseStream

if TYPE_CHECKING:
    from sb3_rac.rac import RAC


class Decision(NamedTuple):
    """The behavior policy's step. The last two fields are for finite actions."""

    actions: np.ndarray
    probabilities: np.ndarray | None = None
    is_random: np.ndarray | bool = False


@dataclass
class Collector:
    """The fields are saved with the model. Unlike `num_timesteps`, they persist across calls of `learn`."""

    lifetime_step_count: int = 0
    """Decides when the warm-up ends, so that it happens once."""
    replay_step_count: int = 0
    rollout_step_count: int = 0
    rollout_episode_count: int = 0
    """The progress of a rollout that a callback stopped. The next call finishes it."""

    def __post_init__(self) -> None:
        self._noise = NoiseStream()
        self._stepper: EnvStepper | None = None
        self._is_reward_function_checked = False
        self.overlapped_work: Callable[[], None] | None = None
        """Called once, while the first actions of the next rollout are being computed."""

    def get_stepper(self, model: RAC, env: VecEnv | None = None) -> EnvStepper:
        env = model.env if env is None else env
        if self._stepper is None or self._stepper.env is not env:
            assert env is not None
            self._stepper = EnvStepper(env, model.get_vec_normalize_env(), model.observation_space)
        return self._stepper

    def start_episodes(self, model: RAC, observations: Any) -> None:
        """Call with the result of the env's `reset`."""
        self._stepper = None
        model._last_obs = copy_observation(observations)
        normalizer = model.get_vec_normalize_env()
        model._last_original_obs = None if normalizer is None else normalizer.get_original_obs()
        self._validate_observations(model, self.get_stepper(model), observations)

    def collect_rollout(
        self,
        model: RAC,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None,
        learning_starts: int,
        log_interval: int | None,
    ) -> RolloutReturn:
        """SB3's loop with its local names, except that a step is validated first, and stored even if a callback stops."""
        if env.num_envs > 1 and train_freq.unit != TrainFrequencyUnit.STEP:
            raise ValueError(f"train_freq in episodes needs one env, but there are {env.num_envs}.")
        stepper = self.get_stepper(model, env)
        callback.on_rollout_start()
        if model.use_sde and self.rollout_step_count == 0:
            model.policy.reset_noise(env.num_envs)
        num_collected_steps, num_collected_episodes = self.rollout_step_count, self.rollout_episode_count
        self.rollout_step_count = self.rollout_episode_count = 0
        while should_collect_more_steps(train_freq, num_collected_steps, num_collected_episodes):
            if model.use_sde and model.sde_sample_freq > 0 and num_collected_steps % model.sde_sample_freq == 0:
                model.policy.reset_noise(env.num_envs)
            decision = self._select_actions(model, env.num_envs, learning_starts, action_noise)
            buffer_actions = decision.actions
            actions = model.actor.codec.decode(buffer_actions)
            new_obs, rewards, dones, infos, final_observations = stepper.step(actions)
            model.num_timesteps += env.num_envs
            num_collected_steps += 1
            self._validate_step(model, stepper, new_obs, rewards, infos, final_observations)

            callback.update_locals(locals() | {"self": model})
            continue_training = callback.on_step()
            if isinstance(infos, list):
                model._update_info_buffer(infos, dones)
            elif final_observations:
                model._update_info_buffer([infos[index] for index in final_observations], dones[dones])
            self._store_step(model, stepper, replay_buffer, decision, new_obs, rewards, dones, infos, final_observations)
            model._update_current_progress_remaining(model.num_timesteps, model._total_timesteps)
            model._on_step()
            if final_observations:
                num_collected_episodes += len(final_observations)
                model._episode_num += len(final_observations)
                if action_noise is not None:
                    is_vectorized = isinstance(action_noise, VectorizedActionNoise)
                    action_noise.reset(**({"indices": list(final_observations)} if is_vectorized else {}))
                if log_interval and model._episode_num % log_interval < len(final_observations):
                    model.dump_logs()
            if not continue_training:
                self.rollout_step_count, self.rollout_episode_count = num_collected_steps, num_collected_episodes
                return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, False)
        callback.on_rollout_end()
        return RolloutReturn(num_collected_steps * env.num_envs, num_collected_episodes, True)

    def _select_actions(self, model: RAC, env_count: int, learning_starts: int, action_noise: ActionNoise | None) -> Decision:
        actor, get_outputs = model.actor, None
        if self.lifetime_step_count >= learning_starts or (model.use_sde and model.use_sde_at_warmup):
            spec = actor.get_exploration_noise_spec(env_count)
            noise = self._noise.get_noise(model._noise_key + 1, self.lifetime_step_count // env_count, spec)
            decayed = 1 - self.lifetime_step_count / model.exploration_decay_steps if model.exploration_decay_steps else 0.0
            exploration = Exploration(noise, max(model.exploration_eps, decayed))
            get_outputs = model._trainer.act(
                map_parts(torch.from_numpy, model._last_obs), exploration, env_count, model._n_updates
            )
        if self.overlapped_work is not None:
            work, self.overlapped_work = self.overlapped_work, None
            work()
        outputs = get_outputs() if get_outputs else actor.sample_uniform(model._last_obs, model._rng, env_count)
        actor.require_continuations(outputs)
        decision = Decision(**{name: tensor.numpy() for name, tensor in outputs.items() if name in Decision._fields})
        if math.isnan(decision.actions.sum() + (0 if decision.probabilities is None else decision.probabilities.sum())):
            raise NotFiniteError("The actor's output")
        if action_noise is None:
            return decision
        return Decision(np.clip(decision.actions + _sample_action_noise(action_noise, env_count, actor.codec), -1, 1))

    def _validate_observations(self, model: RAC, stepper: EnvStepper, observations: Any) -> None:
        env, step, preprocessor = stepper.env, model.num_timesteps, model.actor.preprocessor
        raw = observations if stepper.normalizer is None else stepper.normalizer.old_obs
        validation.require_finite(env, step, "observation", raw)
        validation.require_declared_dtype(env, step, raw if stepper.is_raw else observations, model.observation_space)
        preprocessor.require_valid_indices(observations)
        if preprocessor.mask_layout.observed:
            validation.require_legal_action(env, step, observations[MASK_KEY], preprocessor.codec)
        elif preprocessor.codec.mask_length:
            validation.require_no_mask_in_info(env, env.unwrapped.reset_infos[0])

    def _validate_step(
        self, model: RAC, stepper: EnvStepper, new_obs: Any, rewards: np.ndarray, infos: list[dict], finals: dict[int, Any]
    ) -> None:
        env, step, preprocessor = stepper.env, model.num_timesteps, model.actor.preprocessor
        validation.require_finite(
            env, step, "reward", rewards if stepper.normalizer is None else stepper.normalizer.old_reward
        )
        self._validate_observations(model, stepper, new_obs)
        if preprocessor.codec.mask_length and not preprocessor.mask_layout.observed:
            validation.require_no_mask_in_info(env, infos[0])
        for index, final in finals.items():
            if final is not None and infos[index].get("TimeLimit.truncated"):
                validation.require_finite(env, step, "final observation", final, index)
                if preprocessor.mask_layout.observed:
                    validation.require_legal_action(env, step, np.asarray(final[MASK_KEY])[None], preprocessor.codec, index)
        if not self._is_reward_function_checked and isinstance(model.replay_buffer, HerReplayBuffer):
            validation.require_vectorized_reward(env, new_obs, infos[0] if model.replay_buffer.copy_info_dict else {})
            self._is_reward_function_checked = True

    def _store_step(
        self,
        model: RAC,
        stepper: EnvStepper,
        buffer: ReplayBuffer,
        decision: Decision,
        new_obs: Any,
        rewards: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
        finals: dict[int, Any],
    ) -> None:
        normalizer = stepper.normalizer
        obs: Any = model._last_original_obs if stepper.is_raw else model._last_obs
        next_obs = stored = normalizer.get_original_obs() if normalizer is not None and stepper.is_raw else new_obs
        if finals:
            next_obs = copy_observation(stored)
        for index, final in finals.items():
            for key, batch in get_parts(next_obs).items() if final is not None else ():
                # Only a terminal observation can be NaN here, and it is never used.
                batch[index] = np.nan_to_num(final if key is None else final[key], posinf=0, neginf=0)
        rewards = rewards if normalizer is None else normalizer.get_original_reward()
        step = (obs, next_obs, decision.actions, np.reshape(rewards, len(dones)), dones, infos)
        probabilities, is_idle = decision.probabilities, stepper.find_idle_envs()
        if is_idle is None or not is_idle.all():
            if is_idle is not None:
                step = _replace_idle_rows(step, is_idle, model._rng)
            if isinstance(buffer, CompactReplayBuffer) and not model._defaults.use_retrace:
                buffer.end_episodes(decision.is_random)  # nothing else keeps exploration out of the returns
            buffer.add(*step)  # type: ignore[arg-type]
            if isinstance(buffer, CompactReplayBuffer) and probabilities is not None:
                buffer.set_behavior_probabilities(probabilities)
            self.replay_step_count += len(dones)
        self.lifetime_step_count += len(dones)
        model._last_obs, model._last_original_obs = new_obs, stored


def _replace_idle_rows(step: tuple[Any, ...], is_idle: np.ndarray, rng: np.random.Generator) -> tuple[Any, ...]:
    """Replay needs a row from every env. An idle one gets a random other env's, as an episode of its own."""
    sources, active = np.arange(len(is_idle)), np.flatnonzero(~is_idle)
    sources[is_idle] = active[rng.integers(len(active), size=is_idle.sum())]
    *arrays, dones, infos = step
    for index in np.flatnonzero(is_idle).tolist():
        source = sources[index]
        infos[index]["TimeLimit.truncated"] = not dones[source] or infos[source]["TimeLimit.truncated"]
    return *(map_parts(lambda part: part[sources], each) for each in arrays), dones | is_idle, infos


def _sample_action_noise(action_noise: ActionNoise, env_count: int, codec: Any) -> np.ndarray:
    noise, size = np.asarray(action_noise()), codec.space.low.size
    if noise.size not in (env_count, env_count * size) or np.isnan(noise).any():
        raise ValueError(f"action_noise must return {size} numbers per env for {codec.space}, but returned {noise!r}.")
    return np.broadcast_to(noise.reshape(env_count, -1), (env_count, size)).take(codec.free_indices, axis=1)
