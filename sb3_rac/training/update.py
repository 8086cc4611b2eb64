"""RAC's update. Every executor runs `Learner.update`, so it uses fixed shapes and makes no host read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from sb3_rac.networks.actors import Exploration
from sb3_rac.networks.critics import CriticInput
from sb3_rac.networks.layers import normalize_incoming_weights, run_hidden_layers
from sb3_rac.objectives import losses
from sb3_rac.objectives.base import Conservatism, ObjectiveOptions, PolicyObjective
from sb3_rac.objectives.box import ReparameterizedObjective
from sb3_rac.objectives.chain import ChainObjective
from sb3_rac.objectives.finite import FenchelYoungObjective
from sb3_rac.objectives.returns import compute_retrace_returns
from sb3_rac.objectives.temperature import Temperature
from sb3_rac.policies import RACPolicy
from sb3_rac.replay.batch import Batch
from sb3_rac.spaces.observations import map_parts

Minimize = Callable[[Tensor, tuple[torch.optim.Optimizer, ...]], None]
"""Takes one step of each optimizer against the gradient of a loss."""

_OBJECTIVE_CLASSES: dict[str, type[PolicyObjective]] = {
    "box": ReparameterizedObjective,
    "finite": FenchelYoungObjective,
    "chain": ChainObjective,
}
"""By the codec's kind."""


class UpdateInput(NamedTuple):
    batch: Batch
    noise: tuple[Tensor, ...]
    next_noise: tuple[Tensor, ...]
    shift_noise: tuple[Tensor, ...]
    tau: Tensor | float
    target_entropy: Tensor | float
    ent_coef_limit: Tensor | float
    conservatism: Conservatism | None
    train_actor: bool
    update_target: bool


class Learner:
    """The networks and the objective. It has no state of its own, and is rebuilt whenever they change."""

    def __init__(self, policy: RACPolicy, temperature: Temperature, options: ObjectiveOptions) -> None:
        self.policy, self.temperature, self.options = policy, temperature, options
        self.actor, self.critic, self.critic_target = policy.actor, policy.critic, policy.critic_target
        self.objective = _OBJECTIVE_CLASSES[self.actor.codec.kind](policy, options)
        self.optimizers = (self.critic.optimizer, self.actor.optimizer, temperature.optimizer)
        self._averaged = _pair_by_name(dict(self.critic_target.named_parameters()), dict(self.critic.named_parameters()))
        self._copied = _pair_by_name(dict(self.critic_target.named_buffers()), dict(self.critic.named_buffers()))

    def update(self, minimize: Minimize, inputs: UpdateInput) -> dict[str, Tensor]:
        """One gradient step, in units of the value scale. Returns the inputs of the logs if it trained the actor."""
        actor, critic, temperature, objective = self.actor, self.critic, self.temperature, self.objective
        batch, precision = inputs.batch.gather_frames(), self.options.precision

        with torch.no_grad():
            ent_coef = temperature.get_value() / critic.value_scale
            obs = actor.preprocessor(batch.observations)
            next_obs = actor.preprocessor(
                map_parts(partial(_replace_terminal, batch.terminated), batch.next_observations, batch.observations)
            )
            if inputs.shift_noise:
                obs = actor.preprocessor.shift_images(obs, inputs.shift_noise[0], self.options.image_shift)
            taken = CriticInput(obs, batch.actions)

            # V(s') = E [Q̄(s', a') + λ φ(π(a'|s'))]
            bootstrap = objective.estimate_bootstrap(next_obs, batch, taken, inputs.next_noise, ent_coef)

            # G = r + γ [V(s') + min(1, π/μ) (G' − Q̄(s', a'))]
            rewards, discounts = batch.rewards / critic.value_scale, batch.discounts * (1 - batch.terminated)
            next_values = bootstrap.values.view_as(rewards)
            if bootstrap.q_values is None or bootstrap.traces is None:
                returns = torch.addcmul(rewards, discounts, next_values).squeeze(1)
            else:
                next_q_values, traces = bootstrap.q_values.view_as(rewards), bootstrap.traces.view_as(rewards)
                returns = compute_retrace_returns(rewards, discounts, next_values, next_q_values, traces)

        # The critics fit Q(s, a) to G. They alone train a shared extractor.
        if critic.share_features_extractor:
            taken = taken._replace(features=run_hidden_layers(critic.features_extractor, obs.encoded, precision))
        fit = objective.compute_critic_loss(taken, returns, discounts, bootstrap, inputs.noise, ent_coef)
        if inputs.conservatism is not None:
            fit = fit._replace(loss=fit.loss + objective.compute_critic_penalty(taken, fit, ent_coef, inputs.conservatism))
        minimize(fit.loss, (critic.optimizer,))
        if self.policy.normalize_weights:
            normalize_incoming_weights(critic.latent_q)

        # The actor maximizes E [Q(s, a) + λ φ(π(a|s))], and an automatic λ moves the entropy to its target.
        result: dict[str, Tensor] = {}
        if inputs.train_actor:
            taken = taken if taken.features is None else taken._replace(features=taken.features.detach())
            actor_loss, entropy, target_entropy, result = objective.compute_actor_loss(
                taken, fit, inputs.noise, ent_coef, inputs.target_entropy, inputs.conservatism
            )
            if temperature.is_automatic:
                temperature_loss = losses.compute_temperature_loss(temperature.log_value, entropy, target_entropy)
                minimize(actor_loss + temperature_loss, (actor.optimizer, temperature.optimizer))
                result["bound_side"] = temperature.clamp_value(critic.value_scale, inputs.ent_coef_limit)
            else:
                minimize(actor_loss, (actor.optimizer,))
            if self.policy.normalize_weights:
                normalize_incoming_weights(actor.latent_pi)
            result |= dict(critic_loss=fit.loss, actor_loss=actor_loss, value_scale=critic.value_scale.clone())
            result |= dict(entropy=entropy, target_entropy=torch.as_tensor(target_entropy))

        # Q̄ ← (1 − τ) Q̄ + τ Q
        if inputs.update_target:
            with torch.no_grad():
                for target, source in self._averaged:
                    target.lerp_(source, inputs.tau)
                for target, source in self._copied:
                    target.copy_(source)
        return result

    def act(self, observations: Tensor | dict[str, Tensor], exploration: Exploration) -> dict[str, Tensor]:
        """One step of the behavior policy."""
        return self.actor(observations, False, None, exploration)


def _replace_terminal(terminated: Tensor, next_observations: Tensor, observations: Tensor) -> Tensor:
    """A terminal observation is arbitrary. A zero discount is not enough: it could overflow, or shift batch statistics."""
    is_terminal = terminated.bool().view(*terminated.shape, *[1] * (observations.ndim - 1))
    sequences = next_observations.unflatten(0, terminated.shape)
    return torch.where(is_terminal, observations.unsqueeze(1), sequences).flatten(0, 1)


def _pair_by_name(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> list[tuple[Tensor, Tensor]]:
    different = [name for name in targets | sources if name not in targets or name not in sources]
    different += [name for name in targets.keys() & sources.keys() if targets[name].shape != sources[name].shape]
    if different:
        raise ValueError(f"critic and critic_target differ in {different}: replace a layer with weights in both.")
    return [(target, sources[name]) for name, target in targets.items() if target is not sources[name]]
