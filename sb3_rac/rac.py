"""The algorithm's public interface. The update itself is in `training/update.py`."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from gymnasium.vector import VectorEnv
from stable_baselines3.common.base_class import BaseAlgorithm, maybe_make_env
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq, TrainFrequencyUnit
from stable_baselines3.common.vec_env import VecEnv
from torch import Tensor

from sb3_rac import offline, settings
from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.collection.collector import Collector
from sb3_rac.collection.envs import wrap_env
from sb3_rac.config import HYPERPARAMETERS, Config, declare_signature
from sb3_rac.defaults import Defaults
from sb3_rac.formats.files import Target
from sb3_rac.gradient_steps import bind_trainer, record_metrics, run_gradient_steps, train_if_ready
from sb3_rac.networks.actors import NotFiniteError, State
from sb3_rac.networks.critics import Critic
from sb3_rac.objectives.temperature import Temperature, parse_target_entropy
from sb3_rac.parsing import Number, parse_flag, parse_non_negative
from sb3_rac.policies import POLICY_CLASSES, RACPolicy, get_policy_class
from sb3_rac.replay.adapters import end_episodes
from sb3_rac.replay.importing import read_minari_dataset
from sb3_rac.serialization import loading, resuming, saving
from sb3_rac.serialization.env_metadata import describe_env
from sb3_rac.training.statistics import ReplayStatistics
from sb3_rac.training.trainer import Trainer
from sb3_rac.wrappers import observe_mask_if_any


class RAC(OffPolicyAlgorithm):
    """Regularized Actor-Critic (Li, Yang and Zhang, NeurIPS 2019): SAC with any regularizer φ in place of −log.

    It takes every keyword of SB3's SAC and some of its own. `sb3_rac.config.Config` and docs/api.md describe them.
    Each is also an attribute, and assigning to it takes effect or raises a ValueError.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = dict(POLICY_CLASSES)
    policy: RACPolicy
    target_entropy: float
    trained_on: dict[str, Any]
    """See `describe_env`."""
    checkpoint_interval: int | None = None
    """Set by the checkpoint callback, so that a resumed run continues to save."""
    _compilation_index: int | None = None
    _defaults: Defaults
    _is_set_up = False

    if TYPE_CHECKING:  # the hyperparameters, which `Config` declares

        def __getattr__(self, name: str) -> Any: ...

    @declare_signature
    def __init__(self, policy: str | type[RACPolicy], env: GymEnv | VectorEnv | str | None, *args: Any, **kwargs: Any) -> None:
        config = Config(*args, **kwargs)
        if isinstance(env, str):  # this env may be reset here, so a mask in `info` can be found too
            env = observe_mask_if_any(maybe_make_env(env, config.verbose))  # type: ignore[arg-type]
        super().__init__(
            get_policy_class(policy, self.policy_aliases),
            env,  # type: ignore[arg-type]
            learning_rate=0,
            verbose=config.verbose,
            device=config.device,
            support_multi_env=True,
            use_sde=parse_flag("use_sde", config.use_sde),
        )
        vars(self).update({name: getattr(config, name) for name in HYPERPARAMETERS if name != "device"})
        self._is_device_automatic = config.device == "auto"
        self._seed_training(np.random.randint(2**31))
        self._collector, self._statistics = Collector(), ReplayStatistics()
        self._offline = offline.OfflineProgress()
        self._target_is_share = False
        self._default_names: set[str] = set()
        """Of the hyperparameters that were left to their defaults, some of which adapt during training."""
        self.trained_on = {} if self.env is None else describe_env(self.env)
        self._architecture: dict[str, Any] = {}
        self._missing_hyperparameters: dict[str, str] = {}
        """Those that `load` could not restore, each with the reason."""
        self._own_checkpoints: set[str] = set()
        self._learn_scope: ExitStack | None = None
        """Open during `learn`, for what must be released however it ends."""
        if config._init_setup_model:
            if env is None:
                raise ValueError("RAC needs an env, to read its observation and action spaces.")
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        if name in HYPERPARAMETERS and self._is_set_up:
            settings.assign_hyperparameter(self, name, value)
            return
        if name == "replay_buffer" and self._is_set_up and value is not self.replay_buffer:
            self._statistics.reset_position()
        super().__setattr__(name, value)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        return wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        """Also runs for `load`, after the saved attributes are in place."""
        self._is_set_up = False
        settings.select_defaults(self)
        settings.resolve_hyperparameters(self)
        self.set_random_seed(self.seed)
        self.policy_kwargs["use_sde"] = self.use_sde
        settings.build_policy(self)
        self.target_entropy, is_share = parse_target_entropy(self.target_entropy, self.actor.codec)
        self._target_is_share |= is_share
        self.temperature, self._trainer = Temperature(self.ent_coef, self.device), Trainer()
        if self.replay_buffer is None:
            self.replay_buffer = settings.make_replay_buffer(self)
        settings.configure_replay_buffer(self, self.replay_buffer)
        self._is_set_up = True

    def set_random_seed(self, seed: int | None = None) -> None:
        super().set_random_seed(seed)
        if seed is not None:
            self._seed_training(seed)

    def _seed_training(self, seed: int) -> None:
        """Training samples from these alone, so that nothing else in the process can change a run."""
        self._rng = np.random.default_rng([seed, 1])
        self._noise_key = int(self._rng.integers(2**62))

    @property
    def actor(self) -> Any:  # type: ignore[override]
        return self.policy.actor

    @property
    def critic(self) -> Critic:
        return self.policy.critic

    @property
    def critic_target(self) -> Critic:
        return self.policy.critic_target

    @property
    def is_sparse(self) -> bool:
        """Whether the policy can give an action probability exactly zero."""
        return self.actor.is_sparse

    @property
    def executor(self) -> str:
        """How the last update ran: "compiled", "cuda graph", or "eager: " and the reason."""
        return self._trainer.description

    @property
    def log_ent_coef(self) -> Tensor | None:
        """log λ if it is automatic."""
        return self.temperature.log_value if self.temperature.is_automatic else None

    @property
    def ent_coef_optimizer(self) -> torch.optim.Optimizer | None:
        return self.temperature.optimizer if self.temperature.is_automatic else None

    @ent_coef_optimizer.setter
    def ent_coef_optimizer(self, optimizer: Any) -> None:
        self.temperature.optimizer = optimizer

    @property
    def ent_coef_tensor(self) -> Tensor:
        """The current λ. Assigning to it fixes λ at that value."""
        return self.temperature.get_value()

    @ent_coef_tensor.setter
    def ent_coef_tensor(self, value: Tensor | float) -> None:
        self.ent_coef = parse_non_negative("ent_coef", value)

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "RAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
        total_timesteps = math.ceil(parse_non_negative("total_timesteps", total_timesteps))
        with ExitStack() as self._learn_scope:
            self._learn_scope.callback(setattr, self, "_learn_scope", None)
            self._learn_scope.callback(self._trainer.spin_limiter.release)
            total_timesteps, callback = self._setup_learn(
                total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
            )
            try:
                callback.on_training_start(locals(), globals())
                frequency: Any = self.train_freq
                updates_per_step = self.gradient_steps / (frequency.frequency * self.n_envs) if self.gradient_steps >= 0 else 1
                bind_trainer(self, (total_timesteps - self.num_timesteps - self.learning_starts) * updates_per_step)
                while self.num_timesteps < total_timesteps and self._collect_and_train(callback, log_interval):
                    pass
                self.require_finite_weights()
            except BaseException:
                self._last_obs = None  # the env may have advanced, so the next call must reset it
                raise
            callback.on_training_end()
        return self

    def add_transitions(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
    ) -> None:
        """Put logged transitions into replay, one per row, in the env's own format. After an error, nothing is added."""
        offline.add_transitions(self, locals())

    def add_dataset(self, dataset: Any) -> None:
        """`add_transitions` for a Minari dataset, or the id of a local one."""
        self.add_transitions(**read_minari_dataset(dataset, self.actor.preprocessor.mask_layout.observed))

    def learn_offline(self, gradient_steps: int, callback: MaybeCallback = None, progress_bar: bool = False) -> Self:
        """Train on what replay holds, with no env step, keeping near the logged actions. `learn` can follow."""
        offline.run_offline_steps(self, 0, Number(is_integer=True)("gradient_steps", gradient_steps), callback, progress_bar)
        return self

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("This model has no env to learn in: pass `env` to load(), or call set_env().")
        settings.require_restored_hyperparameters(self)
        settings.limit_default_durations(self, total_timesteps)
        self._offline.step_count = self._offline.total_step_count = 0  # those of a loaded offline checkpoint
        resets_env = reset_num_timesteps or self._last_obs is None
        if resets_env:
            end_episodes(self.replay_buffer)
        if reset_num_timesteps:
            self._collector.rollout_step_count = self._collector.rollout_episode_count = 0
        # The off-policy version marks a false episode end under `optimize_memory_usage`, which only SB3's buffers need.
        parent: Any = BaseAlgorithm if isinstance(self.replay_buffer, CompactReplayBuffer) else OffPolicyAlgorithm
        result = parent._setup_learn(self, total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        if resets_env:
            self._collector.start_episodes(self, self._last_obs)
        return result

    def _collect_and_train(self, callback: BaseCallback, log_interval: int) -> bool:
        """One rollout and its updates. Returns False if a callback stops training."""
        arguments: Any = self.train_freq, self.replay_buffer, self.action_noise, self.learning_starts, log_interval
        frequency, collector = arguments[0], self._collector
        # On a GPU the updates are queued before the rollout's first step, and run while the env does.
        is_overlapped = self._trainer.is_asynchronous and frequency.unit == TrainFrequencyUnit.STEP
        is_starting = is_overlapped and collector.rollout_step_count == 0
        collector.overlapped_work = partial(train_if_ready, self, frequency.frequency * self.n_envs) if is_starting else None
        rollout = self.collect_rollouts(self.env, callback, *arguments)  # type: ignore[arg-type]
        if rollout.continue_training and not is_overlapped:
            train_if_ready(self, rollout.episode_timesteps)
        return rollout.continue_training

    def collect_rollouts(
        self,
        env: VecEnv,
        callback: BaseCallback,
        train_freq: TrainFreq,
        replay_buffer: ReplayBuffer,
        action_noise: ActionNoise | None = None,
        learning_starts: int = 0,
        log_interval: int | None = None,
    ) -> RolloutReturn:
        if self._learn_scope is None or self.policy.training:
            bind_trainer(self)
        return self._collector.collect_rollout(
            self, env, callback, train_freq, replay_buffer, action_noise, learning_starts, log_interval
        )

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        # A rollout can pass `total_timesteps`, where a linear schedule would turn negative.
        self._current_progress_remaining = max(1 - num_timesteps / max(total_timesteps, 1), 0.0)

    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        run_gradient_steps(self, gradient_steps, batch_size)

    def dump_logs(self) -> None:
        record_metrics(self)
        super().dump_logs()

    def require_finite_weights(self) -> None:
        if not all(parameter.isfinite().all() for parameter in (*self.policy.parameters(), self.temperature.log_value)):
            raise NotFiniteError(f"At step {self.num_timesteps}, a weight")

    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, State]:
        """An action for the env. `action_masks` is True where legal, and is ANDed with any mask in the observation."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def action_probabilities(self, obs: Any, action_masks: Any = None, actions: Any = None) -> np.ndarray:
        """The policy over finite actions, (n,) or (batch, n), with exact zeros.

        A joint head gives every combination in C order. Other heads give each dimension's, one after another. Those of
        an autoregressive head are conditioned on the earlier choices of `actions`, by default the greedy action.
        """
        return self.policy.action_probabilities(obs, action_masks, actions)

    def q_values(self, obs: Any, actions: Any = None) -> np.ndarray:
        """The critics' mean, future bonuses included: shaped like `action_probabilities`, or one for each of `actions`."""
        return self.policy.q_values(obs, actions)

    def _excluded_save_params(self) -> list[str]:
        derived = [
            "lr_schedule",
            "_defaults",
            "_trainer",
            "_is_set_up",
            "_learn_scope",
            "_own_checkpoints",
            "_is_device_automatic",
        ]
        return super()._excluded_save_params() + derived

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "actor.optimizer", "critic.optimizer", "temperature", "temperature.optimizer"], []

    def save(self, path: Target, exclude: Iterable[str] | None = None, include: Iterable[str] | None = None) -> None:
        """As in SB3, but an earlier file at `path` is replaced only by a complete one."""
        saving.save_model(self, path, exclude, include)

    def save_checkpoint(self, path: Target) -> None:
        """Save the model with its replay, normalization statistics and random state, as one file for `load`."""
        self.require_finite_weights()
        saving.save_model(self, path, with_run_state=True)

    def save_replay_buffer(self, path: Target) -> None:
        saving.save_replay_buffer(self.replay_buffer, path)

    @classmethod
    def load(
        cls,
        path: Target,
        env: GymEnv | None = None,
        device: torch.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. A keyword takes effect or is refused. A checkpoint loaded with an `env` restores the whole run."""
        return loading.load_model(cls, path, env, device, custom_objects or {}, print_system_info, force_reset, kwargs)

    def load_replay_buffer(self, path: Target, truncate_last_traj: bool = True) -> None:
        loading.load_replay_buffer(self, path, truncate_last_traj)

    def set_parameters(self, load_path_or_dict: Any, exact_match: bool = True, device: torch.device | str = "auto") -> None:
        """As in SB3. From a file, the networks take its architecture wherever `policy_kwargs` left that to the defaults."""
        super().set_parameters(loading.prepare_parameters(self, load_path_or_dict, device), exact_match, device)
        self._statistics.scanned_row_count = self.buffer_size  # the values come from a replay of unknown size

    @classmethod
    def resume(cls, path: Target, env: GymEnv | None = None, total_timesteps: int | None = None, **kwargs: Any) -> Self:
        """Load a checkpoint and train on to `total_timesteps`, by default the end of the run that saved it.

        It continues to write checkpoints as that run did. Keywords of `learn` go to `learn`, and all others to `load`.
        A checkpoint of `learn_offline` needs no env, and continues to `total_timesteps` gradient steps.
        """
        return resuming.resume_run(cls, path, env, total_timesteps, kwargs)
