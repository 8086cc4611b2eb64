"""Runs updates and acting: selects the executor, follows changes to the networks, and computes the logs."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sb3_rac.networks.actors import Exploration, NoiseSpec
from sb3_rac.objectives.base import ObjectiveOptions
from sb3_rac.objectives.temperature import Temperature
from sb3_rac.policies import RACPolicy
from sb3_rac.replay.batch import Batch
from sb3_rac.training.changes import Snapshot
from sb3_rac.training.compiler import move_inputs
from sb3_rac.training.cuda_graphs import start_download
from sb3_rac.training.executors import CompilationError, CompiledExecutor, EagerExecutor, find_eager_reason
from sb3_rac.training.noise import NoiseStream
from sb3_rac.training.threads import SpinLimiter, is_parallel, limit_threads, select_thread_count
from sb3_rac.training.update import Learner, UpdateInput

UPDATES_TO_REPAY_COMPILATION = {"small": 4000, "large": 15_000}
"""By the size of an update: a large one is mostly matrix products, which compilation does not speed up."""
_FREE_RECOMPILATIONS = 4
_LOGS_AT_BOUND = 5
_UPDATES_BETWEEN_STATISTICS = 10
_UPDATES_PER_RECOMPILATION = 10_000
_UPDATES_BETWEEN_FLUSHES = 128  # 0.9¹²⁸ × 1e-30 is still a normal float32


class Trainer:
    """Everything here can be rebuilt from the model, so a copy or a pickle starts empty."""

    learner: Learner
    _snapshot: Snapshot

    def __init__(self) -> None:
        self.description = "eager: training has not started"
        self._binding: tuple[Any, ...] = ()
        self._compiled: CompiledExecutor | None = None
        self._failure: str | None = None
        self._compilation_budget = float(_FREE_RECOMPILATIONS)
        self._noise_streams = NoiseStream(), NoiseStream(), NoiseStream()
        self._statistics_noise = NoiseStream()
        self.spin_limiter = SpinLimiter()
        self._result: dict[str, Tensor] = {}
        self._printed_description: str | None = None
        self._bound_count = 0

    def __reduce__(self) -> tuple[type, tuple]:
        return type(self), ()

    def bind(
        self,
        policy: RACPolicy,
        temperature: Temperature,
        options: ObjectiveOptions,
        fast_update: bool | str,
        compilation_index: int,
        verbose: int,
    ) -> None:
        """Rebuild the executors if any hook, layer, optimizer or option has changed since the last call."""
        if policy.training:
            policy.set_training_mode(False)
        self._verbose, self._first_compiled_index = verbose, compilation_index if fast_update == "auto" else 0
        binding = (policy, temperature, options, fast_update)
        if self._binding == binding and self._snapshot.is_current():
            return
        if self._binding and (self._binding[2] != options or self.learner.objective.actor is not policy.actor):
            self._result = {}
        self.learner = Learner(policy, temperature, options)
        self._binding, self._device = binding, policy.device
        self._eager, self._compiled = EagerExecutor(self.learner), None
        self._snapshot = Snapshot([policy, temperature], self.learner.optimizers)
        self._parameter_count = sum(parameter.numel() for parameter in self._snapshot.parameters)
        self._actor_parameter_count = sum(parameter.numel() for parameter in policy.actor.parameters())
        self._eager_reason = find_eager_reason(self._snapshot, fast_update is True) if fast_update else "fast_update=False"

    @property
    def is_asynchronous(self) -> bool:
        """Whether an update runs beside the host's work. It depends only on the configuration."""
        return self._device.type == "cuda" and self._eager_reason is None

    def update(self, batch: Batch, index: int, noise_key: int, *scalars: Any) -> None:
        """Gradient step number `index`. `scalars` are the remaining fields of `UpdateInput`."""
        batch_size, objective = batch.rewards.shape[0], self.learner.objective
        spec = objective.get_noise_spec(batch_size)
        is_shifted = self.learner.options.image_shift and self.learner.actor.preprocessor.image_keys
        specs = spec, spec, NoiseSpec((batch_size, 2), _wrap_in_tuple) if is_shifted else None
        noise, next_noise, shift_noise = [
            stream.get_noise(noise_key + offset, index, each)
            for stream, offset, each in zip(self._noise_streams, (0, 2, 3), specs, strict=True)
        ]
        thread_count = select_thread_count(batch_size, self._parameter_count)
        if thread_count > 1:
            self.spin_limiter.refresh()
        with limit_threads(thread_count):
            if index % _UPDATES_BETWEEN_STATISTICS == 0 and (spec := objective.get_statistics_noise_spec(batch_size)):
                statistics_noise = self._statistics_noise.get_noise(noise_key + 4, index // _UPDATES_BETWEEN_STATISTICS, spec)
                objective.refresh_statistics(*move_inputs((batch, statistics_noise), self._device))
            self._result = (
                self._execute("update", index, UpdateInput(batch, noise, next_noise, shift_noise, *scalars)) or self._result
            )
            if index % _UPDATES_BETWEEN_FLUSHES == 0:
                flush_tiny_moments(self.learner.optimizers)
        self._compilation_budget = min(self._compilation_budget + 1 / _UPDATES_PER_RECOMPILATION, _FREE_RECOMPILATIONS)
        if self._verbose and self._printed_description != self.description:
            self._printed_description = self.description
            print(f"Executor: {self.description}")

    def act(self, observations: Any, exploration: Exploration, env_count: int, update_count: int) -> Callable[[], Any]:
        """Returns a function that waits for the outputs, and gives them on the host."""
        with limit_threads(select_thread_count(env_count, self._actor_parameter_count)):
            return start_download(self._execute("act", update_count, observations, exploration))

    def _execute(self, method: str, index: int, *arguments: Any) -> dict[str, Tensor]:
        reason = self._eager_reason or self._failure
        if reason is None and index >= self._first_compiled_index:
            try:
                result = getattr(self._get_compiled_executor(), method)(*arguments)
                self.description = "cuda graph" if self._device.type == "cuda" else "compiled"
                return result
            except CompilationError as error:
                reason = self._failure = str(error)
                warnings.warn(f"RAC trains eagerly, which is slower, because {reason}", stacklevel=2)
        self.description = f"eager: {reason or f'compilation starts at update {self._first_compiled_index}'}"
        return getattr(self._eager, method)(*arguments)

    def _get_compiled_executor(self) -> CompiledExecutor:
        if self._compiled is None:
            self._compilation_budget -= 1
            if self._compilation_budget < 0:
                raise CompilationError("the networks, optimizers or hyperparameters keep changing")
            self._compiled = CompiledExecutor(self.learner)
            # The executor has created any missing optimizer state.
            self._snapshot = Snapshot([self.learner.policy, self.learner.temperature], self.learner.optimizers)
        return self._compiled

    def get_metrics(self) -> dict[str, float]:
        """The figures of the last update that trained the actor, in units of reward."""
        if not self._result:
            return {}
        result, temperature = self._result, self.learner.temperature
        with torch.no_grad(), limit_threads(1):
            tensors = self.learner.objective.compute_metrics({name: value.detach() for name, value in result.items()})
            tensors |= {name: result[name] for name in ("entropy", "target_entropy")}
            unit = 1 if self.learner.critic.value_head.atom_count else result["value_scale"].double().square()
            tensors["critic_loss"] = result["critic_loss"] * unit
            tensors["ent_coef"] = temperature.get_value()
            if temperature.is_automatic:
                tensors["ent_coef_loss"] = temperature.log_value * (result["entropy"] - result["target_entropy"])
            if "bound_side" in result:
                self._report_bound(int(result["bound_side"]), tensors)
            return {name: value.item() + 0.0 for name, value in tensors.items()}  # no −0 in the logs

    def _report_bound(self, side: int, metrics: dict[str, Tensor]) -> None:
        """Warn once, when λ has been at a bound for several logs in a row."""
        if self._bound_count < _LOGS_AT_BOUND:
            self._bound_count = (self._bound_count + 1) * bool(side)
            if self._bound_count == _LOGS_AT_BOUND:
                entropy, target, ent_coef = (metrics[name].item() for name in ("entropy", "target_entropy", "ent_coef"))
                reason = "More would need worse actions" if side > 0 else "Less would need fewer ties between actions"
                warnings.warn(
                    f"The automatic λ stays at its {'upper' if side > 0 else 'lower'} bound of {ent_coef:.3g}, with an "
                    f"entropy of {entropy:.3g} against target_entropy={target:.3g}. {reason}. Training continues there.",
                    stacklevel=2,
                )


def _wrap_in_tuple(uniform: Tensor) -> tuple[Tensor, ...]:
    return (uniform,)


def gains_from_gpu(policy: RACPolicy, batch_size: int) -> bool:
    """Under device="auto". A small update takes less time on the CPU than its kernel launches do."""
    return bool(policy.actor.preprocessor.image_keys) or _is_large(policy, batch_size)


def _is_large(policy: RACPolicy, batch_size: int) -> bool:
    return is_parallel(batch_size, sum(parameter.numel() for parameter in policy.parameters()))


def select_compilation_index(policy: RACPolicy, batch_size: int, planned_update_count: float) -> int:
    """The first compiled update under fast_update="auto". It never depends on the clock, so a seed fixes the run."""
    threshold = UPDATES_TO_REPAY_COMPILATION["large" if _is_large(policy, batch_size) else "small"]
    return 0 if planned_update_count >= threshold else threshold


@torch.no_grad()
def flush_tiny_moments(optimizers: tuple[torch.optim.Optimizer, ...]) -> None:
    """The moments of an inactive unit decay into denormal numbers, which many CPUs process dozens of times slower."""
    for state in (state for optimizer in optimizers for state in optimizer.state.values()):
        for name in state.keys() & {"exp_avg", "exp_avg_sq"}:
            torch.hardshrink(state[name], 1e-30, out=state[name])
