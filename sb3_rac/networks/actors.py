"""The interface of a policy head, and the path from an env's observation to its action."""

from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, create_mlp
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.common.utils import get_device
from torch import Tensor, nn

from sb3_rac.formats import migrations, pickling
from sb3_rac.networks.layers import run_hidden_layers
from sb3_rac.networks.preprocessing import ObservationPreprocessor
from sb3_rac.regularizers import Regularizer, make_regularizer
from sb3_rac.spaces.actions import make_action_codec
from sb3_rac.spaces.masks import MaskLayout

State = tuple[np.ndarray, ...] | None


class NotFiniteError(ValueError):
    """Training has diverged. A ValueError, so that the zoo's tuning prunes the trial and continues."""

    def __init__(self, subject: str) -> None:
        super().__init__(f"{subject} is NaN or infinite: training has diverged, or the observation is not finite.")


class NoiseSpec(NamedTuple):
    """The noise that a head needs: its shape, and a function from uniform noise to a tuple of tensors."""

    shape: tuple[int, ...]
    transform: Any


class Exploration(NamedTuple):
    """The inputs that turn the policy into the behavior policy of training."""

    noise: tuple[Tensor, ...]
    epsilon: Tensor | float


class SavedAlone(BasePolicy):
    """A network whose `load` also reads the files of earlier releases."""

    @classmethod
    def load(cls, path: str, device: torch.device | str = "auto") -> Self:
        saved = torch.load(path, map_location=get_device(device), pickle_module=pickling, weights_only=False)
        network = cls(**migrations.migrate_constructor_parameters(saved["data"]))
        network.load_state_dict(migrations.migrate_state_dict(saved["state_dict"]))
        return network.to(get_device(device))


class Actor(SavedAlone):
    """The hidden layers of the policy. A subclass adds a head. Tensors hold canonical actions.

    :param observation_space: without the mask.
    :param preprocessor: the policy's. If None, one is built from `mask_layout`, `action_layout` and the `normalize_*` flags.
    """

    features_extractor: BaseFeaturesExtractor
    codec: Any

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: list[int],
        features_extractor: nn.Module,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        regularizer: Regularizer | str = "tsallis",
        preprocessor: ObservationPreprocessor | None = None,
        normalize_images: bool = True,
        normalize_observations: bool = False,
        action_layout: dict[str, Any] | None = None,
        mask_layout: dict[str, bool] | None = None,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(observation_space, action_space, features_extractor=features_extractor)
        self.preprocessor = preprocessor or ObservationPreprocessor(
            observation_space,
            make_action_codec(action_space, **action_layout or {}),
            MaskLayout(**mask_layout or {}),
            type(features_extractor),
            normalize_images,
            normalize_observations,
        )
        vars(self)["codec"] = self.preprocessor.codec  # a plain attribute is several times faster to read than a submodule
        self.normalize_images, self.regularizer = self.preprocessor.normalize_images, make_regularizer(regularizer)
        self.net_arch, self.features_dim, self.activation_fn = net_arch, features_dim, activation_fn
        self.layer_norm = layer_norm
        normalization: Any = [partial(nn.LayerNorm, elementwise_affine=False)] * layer_norm
        input_size = features_dim + self.codec.prefix_size
        self.latent_pi = nn.Sequential(*create_mlp(input_size, -1, net_arch, activation_fn, post_linear_modules=normalization))
        self.latent_size = [input_size, *net_arch][-1]

    @abstractmethod
    def run_head(self, latent: Tensor) -> tuple[Tensor, ...]:
        """The parameters of the action distribution. The first is the mean or the logits."""

    @abstractmethod
    def select_actions(self, parameters: tuple[Tensor, ...], legal: Tensor | None, deterministic: bool) -> Tensor:
        """The mode, or a sample from torch's global generator."""

    @abstractmethod
    def explore(self, parameters: tuple[Tensor, ...], legal: Tensor | None, exploration: Exploration) -> dict[str, Tensor]:
        """The behavior policy's "actions", and for finite actions their "probabilities" and "is_random"."""

    @abstractmethod
    def get_exploration_noise_spec(self, env_count: int) -> NoiseSpec | None:
        """The noise for `explore`, or None if the head keeps its own."""

    @property
    @abstractmethod
    def is_sparse(self) -> bool:
        """Whether the policy can give an action probability exactly zero."""

    @property
    @abstractmethod
    def output_layer(self) -> nn.Linear:
        """The layer that gives the mean or the logits."""

    @property
    def device(self) -> torch.device:
        return self.output_layer.weight.device  # SB3's version iterates over the parameters, which slows `predict`

    @contextmanager
    def use_static_operators(self) -> Iterator[None]:
        """Within this context, the head uses fixed shapes and no host reads, as tracing needs."""
        yield

    def extract_features(self, obs: PyTorchObs, features_extractor: BaseFeaturesExtractor) -> Tensor:
        return features_extractor(self.preprocessor(obs).encoded)

    def compute_parameters(self, features: Tensor, precision: str = "float32") -> tuple[Tensor, ...]:
        """The forward pass after the extractor, for acting, learning, `inspect` and export."""
        return self.run_head(run_hidden_layers(self.latent_pi, features, precision))

    def evaluate(
        self, obs: PyTorchObs, legal: Tensor | None = None, actions: Tensor | None = None
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """The distribution's parameters and the legal actions. Only an autoregressive head depends on `actions`."""
        inputs = self.preprocessor(obs, legal)
        return self.compute_parameters(self.features_extractor(inputs.encoded)), inputs.legal

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, legal: Tensor | None = None, exploration: Exploration | None = None
    ) -> Any:
        """A batch of actions; with `exploration`, the result of `explore`."""
        parameters, legal = self.evaluate(obs, legal)
        if exploration is not None:
            return self.explore(parameters, legal, exploration)
        return self.select_actions(parameters, legal, deterministic)

    def sample_uniform(self, observation: Any, rng: np.random.Generator, count: int) -> dict[str, Tensor]:
        """Like `explore`, for the warm-up: uniform over the legal actions, from `count` observations of the env."""
        _, legal, _ = self.prepare_input(observation)
        actions, probabilities = self.codec.sample_uniform(rng, self.codec.get_legal(None) if legal is None else legal, count)
        outputs = {"actions": actions}
        if probabilities is not None:
            outputs |= {"probabilities": probabilities, "is_random": np.ones(count, bool)}
        return {name: torch.from_numpy(array) for name, array in outputs.items()}

    def require_continuations(self, outputs: dict[str, Tensor]) -> None:
        """Raise a ValueError if the masks left no legal action for `explore`."""

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self(observation, deterministic)

    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, State]:
        obs, legal, is_batch = self.prepare_input(observation, action_masks)
        with torch.inference_mode():
            actions = self(obs, deterministic, legal).cpu().numpy()
        if actions.dtype.kind == "f" and np.isnan(actions).any():
            raise NotFiniteError("The actor's output")
        actions = self.codec.decode(actions)
        return (actions if is_batch else actions[0] if self.codec.tree else actions.squeeze(axis=0)), state

    def prepare_input(self, observation: Any, action_masks: Any = None) -> tuple[PyTorchObs, Tensor | None, bool]:
        """From the env's format: tensors, the legal actions, and whether the caller gave a batch."""
        if self.training:
            self.set_training_mode(False)
        preprocessor, device = self.preprocessor, self.device
        obs, observed_mask, batch_size = preprocessor.to_tensors(observation, device)
        legal = preprocessor.mask_layout.combine(observed_mask, action_masks, batch_size or 1, self.codec, device)
        return obs, legal, batch_size is not None

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("net_arch", "features_extractor", "features_dim", "activation_fn", "layer_norm")
        return {
            **super()._get_constructor_parameters(),
            **{name: getattr(self, name) for name in names},
            "regularizer": self.regularizer.to_portable(),
            "normalize_observations": self.preprocessor.normalize_observations,
            "action_layout": self.codec.get_layout(),
            "mask_layout": asdict(self.preprocessor.mask_layout),
        }
