"""The objective for finite actions: exact expectations, and an actor that is fitted to argmax_φ(Q/λ)."""

from typing import Any

import torch
from torch import Tensor

from sb3_rac.distributions import compute_shannon_entropy
from sb3_rac.networks.critics import CriticInput
from sb3_rac.networks.preprocessing import NetworkInput
from sb3_rac.objectives import losses
from sb3_rac.objectives.base import ActorLoss, Bootstrap, Conservatism, CriticFit, Noise, PolicyObjective
from sb3_rac.objectives.temperature import compute_masked_target_entropy
from sb3_rac.replay.batch import Batch

_MAX_PENALTY_MARGIN = 0.2
"""In units of the value scale."""


class FenchelYoungObjective(PolicyObjective):
    def estimate_bootstrap(
        self, obs: NetworkInput, batch: Batch, taken: CriticInput, noise: Noise, ent_coef: Tensor
    ) -> Bootstrap:
        (logits,) = self.actor.compute_parameters(self._get_actor_features(obs), self.precision)
        policy = self.actor.compute_probabilities(logits, obs.legal).flatten(1)
        q_values = self.critic_target.compute_values(CriticInput(obs), self.precision)
        values = self._add_bonus((q_values * policy).sum(2), self.actor.regularizer.entropy(policy), ent_coef)
        actions, behavior_probabilities = batch.next_actions, batch.next_behavior_probabilities
        if behavior_probabilities is None:
            return Bootstrap(values)
        taken_q_values = losses.combine_critics(self.codec.select_values(q_values, actions), self.options.pessimism)
        traces = (self.codec.select_probabilities(policy, actions) / behavior_probabilities.flatten()).clamp(max=1)
        return Bootstrap(values, taken_q_values, traces)

    def compute_critic_penalty(self, taken: CriticInput, fit: CriticFit, ent_coef: Tensor, conservatism: Conservatism) -> Any:
        """⟨π, Q⟩ − Q(s, a), with a constant π = argmax_φ(Q/margin): the gradient of the Fenchel-Young loss of the logged a."""
        codec = self.codec
        q_values = self.value_head.get_values(fit.predictions)[..., : codec.head_count * codec.width]
        weight = conservatism.weight * conservatism.penalty_scale / self.critic.value_scale
        with torch.no_grad():
            # At an automatic λ alone the penalty is lowest where all actions have the same Q, since λ shrinks with the gaps.
            margin = torch.maximum(ent_coef, weight.clamp(1e-12, _MAX_PENALTY_MARGIN))
            logits = q_values.mean(0).view(-1, codec.head_count, codec.width) / margin
            legal = taken.observations.legal if fit.intermediates is None else fit.intermediates.legal
            policy = self.actor.compute_probabilities(logits, legal).flatten(1)
        gaps = (q_values * policy).sum(2) - codec.select_values(q_values, taken.actions)
        if self.value_head.atom_count:  # the cross-entropy is a squared error divided by the smoothing's variance
            weight = weight / losses.get_smoothing_width(self.value_head.atoms).square()
        return gaps.sum() * weight / (len(policy) * codec.position_count)

    def compute_actor_loss(
        self,
        taken: CriticInput,
        fit: CriticFit,
        noise: Noise,
        ent_coef: Tensor,
        target_entropy: Tensor | float,
        conservatism: Conservatism | None,
    ) -> ActorLoss:
        (logits,) = self.actor.compute_parameters(self._get_actor_features(taken.observations, taken.features), self.precision)
        with torch.no_grad():
            if self.options.quiet_actor_target:
                q_values = self.critic_target.compute_values(CriticInput(taken.observations), self.precision)
            else:
                q_values = self.value_head.get_values(fit.predictions)
        return self._fit_logits(logits, q_values, taken.observations.legal, ent_coef, target_entropy)

    def _fit_logits(
        self, logits: Tensor, q_values: Tensor, legal: Tensor | None, ent_coef: Tensor, target_entropy: Tensor | float
    ) -> ActorLoss:
        widening = self.options.actor_widening
        with torch.no_grad():
            target_logits = q_values.mean(0).view_as(logits) / ent_coef.clamp(min=1e-12)
            # At λ itself the actor would average sharp, noisy targets, which is not sparse. At a multiple, it averages scores.
            scores = torch.stack([logits / widening, target_logits / widening, target_logits])
            wide_policy, wide_target, target = self.actor.compute_probabilities(scores, legal).unbind()
            # Of the target and not of the actor, whose entropy has a lower bound that would drive λ to zero.
            entropy = compute_shannon_entropy(target.flatten()) / len(logits)
        intermediates = {"logits": logits, "wide_policy": wide_policy, "wide_target": wide_target, "target": target}
        if legal is not None:
            target_entropy = compute_masked_target_entropy(
                target_entropy, self.options.target_entropy_is_share, legal, self.codec
            )
            intermediates["legal"] = legal
        loss = losses.compute_fenchel_young_loss(logits, wide_policy, wide_target)
        return ActorLoss(loss, entropy, target_entropy, intermediates)

    def compute_metrics(self, result: dict[str, Tensor]) -> dict[str, Tensor]:
        regularizer, legal = self.actor.regularizer, result.get("legal")
        policy = self.actor.compute_probabilities(result["logits"], legal)
        legal_count = policy.numel() if legal is None else legal.expand_as(policy).sum()
        entropy_gap = regularizer.entropy(result["wide_policy"]) - regularizer.entropy(result["wide_target"])
        return {
            "actor_loss": result["actor_loss"] / self.options.actor_widening + entropy_gap.sum() / len(policy),
            "actor_entropy": compute_shannon_entropy(policy).sum() / len(policy),
            "zero_share": (1 - policy.count_nonzero() / legal_count) * regularizer.is_sparse,
            "target_zero_share": (1 - result["target"].count_nonzero() / legal_count) * regularizer.is_sparse,
        }
