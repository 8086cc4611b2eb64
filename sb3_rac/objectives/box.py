"""The objective for Box actions: one differentiable sample per state, whose bonus is that of the cell around it."""

from torch import Tensor

from sb3_rac.networks.actors import NoiseSpec
from sb3_rac.networks.critics import CriticInput
from sb3_rac.networks.preprocessing import NetworkInput
from sb3_rac.objectives import losses
from sb3_rac.objectives.base import ActorLoss, Bootstrap, BoxSample, Conservatism, CriticFit, Noise, PolicyObjective
from sb3_rac.replay.batch import Batch


class ReparameterizedObjective(PolicyObjective):
    def get_noise_spec(self, batch_size: int) -> NoiseSpec:
        return self.actor.get_training_noise_spec(batch_size)

    def _rsample(self, parameters: tuple[Tensor, ...], noise: Noise) -> BoxSample:
        entries, log_densities = self.actor.rsample(parameters, noise)
        return BoxSample(entries, log_densities, parameters[0])

    def estimate_bootstrap(
        self, obs: NetworkInput, batch: Batch, taken: CriticInput, noise: Noise, ent_coef: Tensor
    ) -> Bootstrap:
        parameters = self.actor.compute_parameters(self._get_actor_features(obs), self.precision)
        sample = self._rsample(parameters, noise)
        inputs = CriticInput(obs, sample.entries)
        predictions = self.critic_target.compute_predictions(inputs, self.precision, taken)
        q_values, distribution = self.value_head.get_values(predictions).squeeze(2), None
        if self.value_head.atom_count:
            distribution = losses.combine_distributions(predictions.squeeze(2).softmax(2), q_values, self.options.pessimism)
        values = self._add_bonus(q_values, self._compute_box_bonus(sample), ent_coef)
        return Bootstrap(values, distribution=distribution, critic_input=inputs)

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
        features = self._get_actor_features(taken.observations, taken.features)
        parameters = self.actor.compute_parameters(features, self.precision)
        sample = self._rsample(parameters, noise)
        q_values = self.critic.compute_values(taken._replace(actions=sample.entries), self.precision)
        loss, entropy = self._compute_box_loss(q_values.squeeze(2), sample, taken.actions, ent_coef, conservatism)
        return ActorLoss(loss, entropy, target_entropy, {"mean": parameters[0], "log_std": parameters[1]})

    def compute_metrics(self, result: dict[str, Tensor]) -> dict[str, Tensor]:
        zero_share = self.actor.compute_zero_share((result["mean"], result["log_std"]))
        return {"actor_loss": result["actor_loss"] * result["value_scale"], "zero_share": zero_share}
