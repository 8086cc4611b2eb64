"""The objective of an autoregressive head: each position is a step of a regularized MDP, with no reward and no discount."""

from typing import NamedTuple

import torch
from torch import Tensor

from sb3_rac.distributions import NOISES, compute_shannon_entropy, rsample_squashed
from sb3_rac.networks.actors import NoiseSpec
from sb3_rac.networks.critics import CriticInput
from sb3_rac.networks.preprocessing import NetworkInput
from sb3_rac.objectives import losses
from sb3_rac.objectives.base import ActorLoss, Bootstrap, BoxSample, Conservatism, CriticFit, Noise
from sb3_rac.objectives.finite import FenchelYoungObjective
from sb3_rac.objectives.returns import compute_chain_returns
from sb3_rac.replay.batch import Batch


class Prefixes(NamedTuple):
    """The actor and the target critics after each prefix of B actions with H heads of W choices."""

    logits: Tensor
    legal: Tensor | None
    policy: Tensor
    q_values: Tensor
    """(critics, B, H, W)."""
    values: Tensor
    """(B, positions)."""
    sample: BoxSample | None
    """Of any continuous step."""


class ChainObjective(FenchelYoungObjective):
    """Along a chain, returns are Tree Backup's, since replay holds no behavior probability for each choice."""

    def get_noise_spec(self, batch_size: int) -> NoiseSpec | None:
        size = self.codec.continuous_size
        return NoiseSpec((batch_size, size), NOISES[self.actor.distribution]) if size else None

    def get_statistics_noise_spec(self, batch_size: int) -> NoiseSpec:
        return self.actor.get_exploration_noise_spec(batch_size)

    def refresh_statistics(self, batch: Batch, noise: Noise) -> None:
        """Sampling a chain is sequential."""
        self.actor.measure_entropy(batch.gather_frames().observations, noise)

    def _evaluate_prefixes(self, inputs: CriticInput, noise: Noise, ent_coef: Tensor) -> Prefixes:
        obs, actions, features = inputs
        features = self._get_actor_features(obs, None if features is None else features.detach())
        logits, *box_parameters = self.actor.compute_parameters(features, self.precision, actions)
        sample = None
        if box_parameters and actions is not None:
            sample = BoxSample(*rsample_squashed(*box_parameters, *noise), box_parameters[0])
            actions = torch.cat([actions[:, : self.codec.finite_count], sample.entries], dim=1)
        with torch.no_grad():
            legal, head_count = self.actor.get_legal(obs, actions), logits.shape[1]
            policy = self.actor.compute_probabilities(logits.detach(), legal)
            outputs = self.critic_target.compute_values(CriticInput(obs, actions), self.precision)
            outputs = outputs.unflatten(2, (-1, self.codec.width))
            q_values = outputs[:, :, :head_count]
            values = self._add_bonus((q_values * policy).sum(3), self.actor.regularizer.entropy(policy), ent_coef)
            if sample is not None:
                last = self._add_bonus(outputs[:, :, -1, 0], self._compute_box_bonus(sample), ent_coef)
                values = torch.cat([values, last[:, None]], dim=1)
        return Prefixes(logits, legal, policy, q_values, values, sample)

    def _select_choices(self, prefixes: Prefixes, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Q̄ and π of each head's choice, both (B, H)."""
        indices = self.codec.get_choices(actions)[..., None]
        q_values = prefixes.q_values.gather(3, indices.expand(len(prefixes.q_values), -1, -1, -1)).squeeze(3)
        return losses.combine_critics(q_values, self.options.pessimism), prefixes.policy.gather(2, indices).squeeze(2)

    def estimate_bootstrap(
        self, obs: NetworkInput, batch: Batch, taken: CriticInput, noise: Noise, ent_coef: Tensor
    ) -> Bootstrap:
        prefixes = self._evaluate_prefixes(CriticInput(obs, batch.next_actions), noise, ent_coef)
        values = prefixes.values
        if batch.next_actions is None or batch.next_behavior_probabilities is None:
            return Bootstrap(values[:, 0])
        # The corrections of all but the last choice go into V, so that the chain counts as one step.
        q_values, probabilities = self._select_choices(prefixes, batch.next_actions)
        traces = probabilities.cumprod(1) * batch.next_behavior_probabilities.isfinite().view(-1, 1)
        corrections = (traces[:, :-1] * (values[:, 1:] - q_values[:, :-1])).sum(1)
        return Bootstrap(values[:, 0] + corrections, q_values[:, -1], traces[:, -1])

    def compute_critic_loss(
        self, taken: CriticInput, returns: Tensor, discounts: Tensor, bootstrap: Bootstrap, noise: Noise, ent_coef: Tensor
    ) -> CriticFit:
        assert taken.actions is not None
        prefixes = self._evaluate_prefixes(taken, noise, ent_coef)
        q_values, traces = self._select_choices(prefixes, taken.actions)
        predictions = self.critic.compute_values(taken, self.precision)
        indices = self.codec.to_output_indices(taken.actions)
        if self.codec.continuous_size:  # a continuous action has probability zero, which cuts the trace
            q_values, traces = (torch.nn.functional.pad(each, (0, 1)) for each in (q_values, traces))
            indices = torch.nn.functional.pad(indices, (0, 1), value=self.codec.head_count * self.codec.width)
        selected = predictions.gather(2, indices.expand(len(predictions), -1, -1))
        targets = compute_chain_returns(returns, prefixes.values, q_values, traces)
        return CriticFit(losses.compute_critic_loss(selected.flatten(1), targets.flatten()), predictions, prefixes)

    def compute_actor_loss(
        self,
        taken: CriticInput,
        fit: CriticFit,
        noise: Noise,
        ent_coef: Tensor,
        target_entropy: Tensor | float,
        conservatism: Conservatism | None,
    ) -> ActorLoss:
        assert taken.actions is not None
        prefixes, codec = fit.intermediates, self.codec
        q_values = prefixes.q_values
        if not self.options.quiet_actor_target:
            q_values = fit.predictions.detach()[..., : codec.head_count * codec.width]
        loss, entropy, target_entropy, intermediates = self._fit_logits(
            prefixes.logits, q_values, prefixes.legal, ent_coef, target_entropy
        )
        # λ must follow the prefixes that the policy reaches, and not those in replay. The actor tells the difference.
        entropy = entropy + self.actor.sampled_entropy - compute_shannon_entropy(prefixes.policy).sum() / len(prefixes.policy)
        if prefixes.sample is not None:
            indices, logged = taken.actions.tensor_split([codec.finite_count], 1)
            actions = torch.cat([indices, prefixes.sample.entries], dim=1)
            outputs = self.critic.compute_values(taken._replace(actions=actions), self.precision)
            q_values = outputs[:, :, codec.head_count * codec.width]
            box_loss, box_entropy = self._compute_box_loss(q_values, prefixes.sample, logged, ent_coef, conservatism)
            loss, entropy = loss + box_loss, entropy + box_entropy
        return ActorLoss(loss, entropy + codec.cell_entropy, target_entropy, intermediates)
