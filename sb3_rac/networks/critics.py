"""The ensemble of Q networks."""

from typing import NamedTuple

import torch
from stable_baselines3.common.policies import BaseModel
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_rac.networks.layers import (
    EnsembleBatchNorm,
    EnsembleLayers,
    EnsembleLinear,
    is_hooked,
    make_ensemble_activation,
    run_hidden_layers,
)
from sb3_rac.networks.preprocessing import NetworkInput, ObservationPreprocessor
from sb3_rac.networks.value_heads import ValueHead


class CriticInput(NamedTuple):
    observations: NetworkInput
    actions: Tensor | None = None
    """Canonical. A critic that gives the value of every action ignores them."""
    features: Tensor | None = None
    """Saves running the extractor."""


class Critic(BaseModel):
    """`critic(obs, actions)` gives one (batch, 1) per member for a Box; `critic(obs)` one (batch, outputs) otherwise.

    The networks work in units of `value_scale`, so that they do not depend on the size of the rewards.
    `forward` returns units of reward.

    :param normalization: of the hidden layers: "layer", "batch" or None.
    """

    features_extractor: BaseFeaturesExtractor
    value_scale: Tensor
    mean_bonus: Tensor
    """A moving average of the bonus of one step, whose discounted sum counts towards `value_scale`."""

    def __init__(
        self,
        preprocessor: ObservationPreprocessor,
        features_extractor: BaseFeaturesExtractor,
        value_head: ValueHead,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        n_critics: int,
        normalization: str | None,
        share_features_extractor: bool,
    ) -> None:
        super().__init__(preprocessor.space, preprocessor.codec.space, features_extractor=features_extractor)
        self.preprocessor, self.value_head = preprocessor, value_head
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        self.has_batch_norm = normalization == "batch"
        self.register_buffer("value_scale", torch.ones(()))
        self.register_buffer("mean_bonus", torch.zeros(()))
        self.latent_q = EnsembleLayers()
        input_size = features_extractor.features_dim + preprocessor.codec.critic_input_size
        for width in net_arch:
            # Before BatchNorm a bias has no gradient but rounding errors, which Adam would amplify.
            self.latent_q.append(EnsembleLinear(n_critics, input_size, width, bias=not self.has_batch_norm))
            if self.has_batch_norm:
                self.latent_q.append(EnsembleBatchNorm(n_critics, width))
            elif normalization:
                self.latent_q.append(nn.LayerNorm(width, elementwise_affine=False))
            self.latent_q.append(make_ensemble_activation(n_critics, activation_fn))
            input_size = width
        self.output_layer = EnsembleLinear(n_critics, input_size, value_head.output_size)

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return features_extractor(self.preprocessor(obs).encoded)

    def forward(self, obs: PyTorchObs, actions: Tensor | None = None, predictions: Tensor | None = None) -> tuple[Tensor, ...]:
        """:param predictions: returned as they are, which shows hooks a pass that the update has computed otherwise."""
        if predictions is not None:
            return predictions.unbind()
        predictions = self._run_networks(self._build_rows(CriticInput(self.preprocessor(obs), actions), "float32"), "float32")
        return (self.value_head.get_values(predictions) * self.value_scale).unbind()

    def q1_forward(self, obs: PyTorchObs, actions: Tensor | None = None) -> Tensor:
        return self(obs, actions)[0]

    def compute_values(self, inputs: CriticInput, precision: str) -> Tensor:
        """Q as (critics, batch, outputs), in units of `value_scale`."""
        if self._is_customized():
            return torch.stack(self(inputs.observations.raw, self._get_actions(inputs))) / self.value_scale
        return self.value_head.get_values(self._run_networks(self._build_rows(inputs, precision), precision))

    def compute_predictions(self, inputs: CriticInput, precision: str, joined: CriticInput | None = None) -> Tensor:
        """The value head's predictions. With BatchNorm, the statistics are those of `inputs` and `joined` together."""
        if not (self.has_batch_norm or self.value_head.atom_count):
            return self.compute_values(inputs, precision)
        joined_rows = self._build_rows(joined, precision) if joined is not None and self.has_batch_norm else None
        predictions = self._run_networks(self._build_rows(inputs, precision), precision, joined_rows)
        if self._is_customized():
            return torch.stack(self(inputs.observations.raw, self._get_actions(inputs), predictions=predictions))
        return predictions

    def _is_customized(self) -> bool:
        return is_hooked(self) or type(self).forward is not Critic.forward

    def _get_actions(self, inputs: CriticInput) -> Tensor | None:
        return inputs.actions if self.preprocessor.codec.critic_input_size else None

    def _build_rows(self, inputs: CriticInput, precision: str) -> Tensor:
        features, actions = inputs.features, self._get_actions(inputs)
        if features is None:
            features = run_hidden_layers(self.features_extractor, inputs.observations.encoded, precision)
        return features if actions is None else torch.cat([features, actions], dim=1)

    def _run_networks(self, rows: Tensor, precision: str, joined_rows: Tensor | None = None) -> Tensor:
        if joined_rows is None:
            latent = run_hidden_layers(self.latent_q, rows.expand(self.n_critics, -1, -1), precision)
        else:
            all_rows = torch.cat([rows, joined_rows]).expand(self.n_critics, -1, -1)
            latent = run_hidden_layers(self.latent_q, all_rows, precision, True)[:, : len(rows)]
        return self.value_head.get_predictions(self.output_layer(latent))
