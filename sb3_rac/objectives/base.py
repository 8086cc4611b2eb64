"""What the update needs from each kind of policy head. Values and λ are in units of the value scale."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sb3_rac.networks.actors import NoiseSpec
from sb3_rac.networks.critics import CriticInput
from sb3_rac.networks.layers import run_hidden_layers
from sb3_rac.networks.preprocessing import NetworkInput
from sb3_rac.objectives import losses
from sb3_rac.policies import RACPolicy
from sb3_rac.regularizers.cells import CellBonus
from sb3_rac.replay.batch import Batch

Noise = tuple[Tensor, ...]
_BONUS_MOMENTUM = 0.01
_MAX_IMITATION_DISTANCE, _IMITATION_PER_VALUE = 0.5, 0.4
"""At a conservatism of 1, a typical gradient g of Q moves an action from the logged one by g / (g / 0.5 + 0.4 |Q|)."""


class ObjectiveOptions(NamedTuple):
    """The hyperparameters that shape the update's graph."""

    pessimism: float
    quiet_actor_target: bool
    actor_widening: float
    action_resolution: float
    precision: str
    image_shift: int
    target_entropy_is_share: bool


class Conservatism(NamedTuple):
    """Keeps offline training near the logged actions."""

    weight: Any
    penalty_scale: Any
    """What `weight` multiplies in the penalty of finite actions, in units of reward."""


class Bootstrap(NamedTuple):
    """The target critics' view of the next states, one row each."""

    values: Tensor
    q_values: Tensor | None = None
    traces: Tensor | None = None
    """Q̄ and min(1, π/μ) of the stored next actions, if the batch has them."""
    distribution: Tensor | None = None
    """Over a categorical critic's atoms, if the next action is a sample."""
    critic_input: CriticInput | None = None
    """The next states and their sampled actions, which share BatchNorm's statistics with the batch."""


class BoxSample(NamedTuple):
    """A reparameterized sample of the continuous entries of an action."""

    entries: Tensor
    log_densities: Tensor
    mean: Tensor
    """Before tanh."""


class CriticFit(NamedTuple):
    loss: Tensor
    predictions: Tensor
    """Before the optimizer's step."""
    intermediates: Any = None
    """What the objective reuses for the actor's loss."""


class ActorLoss(NamedTuple):
    loss: Tensor
    entropy: Tensor
    """What an automatic λ controls."""
    target_entropy: Tensor | float
    intermediates: dict[str, Tensor]
    """For `compute_metrics`."""


class PolicyObjective(ABC):
    """`taken` is the batch's states with their stored actions."""

    def __init__(self, policy: RACPolicy, options: ObjectiveOptions) -> None:
        self.actor, self.critic, self.critic_target = policy.actor, policy.critic, policy.critic_target
        self.value_head: Any = self.critic.value_head
        self.codec, self.options, self.precision = self.actor.codec, options, options.precision
        if self.codec.continuous_size:
            self._cell_bonus = CellBonus(self.actor.regularizer, options.action_resolution, self.actor.device)

    def get_noise_spec(self, batch_size: int) -> NoiseSpec | None:
        """The noise that one sample of the policy takes."""
        return None

    def get_statistics_noise_spec(self, batch_size: int) -> NoiseSpec | None:
        """The noise for `refresh_statistics`, or None if the objective has none to refresh."""
        return None

    def refresh_statistics(self, batch: Batch, noise: Noise) -> None:  # noqa: B027
        """Work that is too slow for every update. It runs eagerly, before some of them."""

    @abstractmethod
    def estimate_bootstrap(
        self, obs: NetworkInput, batch: Batch, taken: CriticInput, noise: Noise, ent_coef: Tensor
    ) -> Bootstrap:
        """For the batch's next observations `obs`."""

    def compute_critic_loss(
        self, taken: CriticInput, returns: Tensor, discounts: Tensor, bootstrap: Bootstrap, noise: Noise, ent_coef: Tensor
    ) -> CriticFit:
        """The squared error, or for a categorical critic the cross-entropy to a distribution with the mean `returns`."""
        predictions = self.critic.compute_predictions(taken, self.precision, bootstrap.critic_input)
        selected = self.codec.select_values(predictions, taken.actions)
        if not self.value_head.atom_count:
            return CriticFit(losses.compute_critic_loss(selected, returns), predictions)
        atoms = self.value_head.atoms
        if bootstrap.distribution is None:
            target = losses.smooth_over_atoms(returns, atoms)
        else:  # r + γ (z + λ bonus) for each atom z
            deviations = atoms - (bootstrap.distribution * atoms).sum(1, keepdim=True)
            target = losses.project_onto_atoms(returns[:, None] + discounts * deviations, bootstrap.distribution, atoms)
        return CriticFit(losses.compute_cross_entropy_loss(selected, target), predictions)

    def compute_critic_penalty(self, taken: CriticInput, fit: CriticFit, ent_coef: Tensor, conservatism: Conservatism) -> Any:
        """What offline training adds to the critics' loss."""
        return 0

    @abstractmethod
    def compute_actor_loss(
        self,
        taken: CriticInput,
        fit: CriticFit,
        noise: Noise,
        ent_coef: Tensor,
        target_entropy: Tensor | float,
        conservatism: Conservatism | None,
    ) -> ActorLoss:
        """A loss whose minimizer maximizes E [Q(s, a) + λ φ(π(a|s))]."""

    @abstractmethod
    def compute_metrics(self, result: dict[str, Tensor]) -> dict[str, Tensor]:
        """Figures in units of reward, from an update's result. Called only when logging."""

    def _get_actor_features(self, obs: NetworkInput, shared_features: Tensor | None = None) -> Tensor:
        if shared_features is not None:
            return shared_features
        return run_hidden_layers(self.actor.features_extractor, obs.encoded, self.precision)

    def _compute_box_loss(
        self, q_values: Tensor, sample: BoxSample, logged: Tensor, ent_coef: Tensor, conservatism: Conservatism | None
    ) -> tuple[Tensor, Tensor]:
        """The actor's loss and entropy, from the (critics, batch) `q_values` of its `sample`."""
        values = losses.combine_critics(q_values, self.options.pessimism)
        if conservatism is not None:
            # As in TD3+BC: leaving the log risks the whole return. The gradient's term is for where Q is near zero.
            (gradient,) = torch.autograd.grad(values.sum(), sample.entries)
            slope = gradient.square().mean().sqrt() / _MAX_IMITATION_DISTANCE
            slope = slope + _IMITATION_PER_VALUE * values.detach().abs().mean()
            distances = (sample.mean.tanh() - logged).square() * (conservatism.weight * slope / 2)
            values = values.detach() + (gradient * (sample.entries - sample.entries.detach()) - distances).sum(1)
        loss = losses.compute_reparameterized_loss(values, self._compute_box_bonus(sample), ent_coef)
        return loss, sample.log_densities.detach().sum() / -len(values)

    def _compute_box_bonus(self, sample: BoxSample) -> Tensor:
        return self._cell_bonus(sample.log_densities).sum(1)

    def _add_bonus(self, values: Tensor, bonus: Tensor, ent_coef: Tensor) -> Tensor:
        """(critics, batch) expected Q → (batch,) V."""
        self.critic.mean_bonus.lerp_(bonus.mean(), _BONUS_MOMENTUM)
        return torch.addcmul(losses.combine_critics(values, self.options.pessimism), bonus, ent_coef)
