"""The policies: an actor, critics and their targets, for any action space."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.torch_layers import (
    BaseFeaturesExtractor,
    CombinedExtractor,
    FlattenExtractor,
    NatureCNN,
    get_actor_critic_arch,
)
from stable_baselines3.common.type_aliases import PyTorchObs, Schedule
from torch import Tensor, nn

from sb3_rac.defaults import get_defaults
from sb3_rac.distributions import NOISES
from sb3_rac.networks.actors import Actor, SavedAlone, State
from sb3_rac.networks.box_actors import SquashedActor, StateDependentActor
from sb3_rac.networks.chains import ChainActor, ChainCritic, ConditionalMask
from sb3_rac.networks.critics import Critic
from sb3_rac.networks.extractors import CompactCNN
from sb3_rac.networks.finite_actors import FiniteActor
from sb3_rac.networks.layers import normalize_incoming_weights
from sb3_rac.networks.options import (
    parse_atom_count,
    parse_dueling,
    parse_net_arch,
    require_supported_options,
    resolve_action_layout,
    select_extractor,
)
from sb3_rac.networks.preprocessing import FLATTENING_EXTRACTORS, ObservationPreprocessor
from sb3_rac.networks.value_heads import CategoricalHead, ScalarHead, ValueHead
from sb3_rac.parsing import Choice, Number, parse_count, parse_flag, suggest_choice
from sb3_rac.regularizers import Regularizer, make_regularizer
from sb3_rac.spaces.masks import MaskLayout
from sb3_rac.spaces.observations import get_parts

_ADVANTAGE_SCALE_OF_TRUE = 0.05  # saved weights depend on it
_ACTOR_CLASSES: dict[tuple[str, bool], type[Actor]] = {
    ("box", False): SquashedActor,
    ("box", True): StateDependentActor,
    ("finite", False): FiniteActor,
    ("chain", False): ChainActor,
}
"""By the codec's kind and `use_sde`."""


class RACPolicy(SavedAlone):
    """Selects the extractor that suits the observations; its subclasses name one. Takes SAC's policy keywords, and these:

    :param layer_norm: normalize the critics' hidden layers. False gives SAC's plain networks: the next five default to off.
    :param advantage_learning: for finite actions and scalar critics, the α of `ScalarHead`, from 0 to 0.99.
    :param n_atoms: the number of atoms of a categorical critic; 0 is a scalar critic.
    :param batch_norm: for a Box, give the critics BatchNorm in place of LayerNorm.
    :param normalize_weights: keep each hidden unit's weights at length 1. The actor then has LayerNorm.
    :param normalize_observations: standardize Box observations, except images, by running statistics. By default, if
        `layer_norm` is on and the extractor is FlattenExtractor or CombinedExtractor.
    :param distribution: for a Box, "bounded", "gaussian" or "binned". By default, bounded if the regularizer is sparse.
    :param dueling: for finite actions, give the critics a value that all actions share. A number between 0 and 1 is the
        scale of each action's own output; True is 0.05.
    :param factored: for MultiDiscrete and MultiBinary, one head per dimension instead of one joint head.
    :param autoregressive: choose one dimension after another. By default, where a joint head would be too large.
    :param joint_mask: whether a mask has one entry per combination. RAC sets it from the mask's length.
    :param bin_count: the cells of each binned dimension. RAC sets it from `action_resolution`.
    """

    default_extractor: ClassVar[type[BaseFeaturesExtractor] | None] = None
    actor: Any
    critic: Critic
    critic_target: Critic

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        use_sde: bool = False,
        log_std_init: float = -3,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int | None = None,
        share_features_extractor: bool | None = None,
        regularizer: Regularizer | str = "tsallis",
        layer_norm: bool = True,
        distribution: str | None = None,
        factored: bool | None = None,
        dueling: bool | float | None = None,
        normalize_observations: bool | None = None,
        n_atoms: int | None = None,
        batch_norm: bool | None = None,
        normalize_weights: bool | None = None,
        autoregressive: bool | None = None,
        joint_mask: bool | None = None,
        bin_count: int | None = None,
        conditional_mask: ConditionalMask | None = None,
        advantage_learning: float | None = None,
    ) -> None:
        codec = resolve_action_layout(action_space, locals())
        extractor_class = features_extractor_class or self.default_extractor
        mask_layout = MaskLayout.from_space(observation_space, codec, keep_dict=extractor_class is CombinedExtractor)
        input_space = mask_layout.remove_from_space(observation_space)
        super().__init__(
            observation_space,
            action_space,
            select_extractor(extractor_class, input_space),
            dict(features_extractor_kwargs or {}),
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=codec.kind == "box",
            normalize_images=normalize_images,
        )
        self.activation_fn, self.layer_norm = activation_fn, parse_flag("layer_norm", layer_norm)
        defaults = get_defaults(observation_space, codec, is_scalar=not self.layer_norm)

        def resolve(name: str, value: Any, parse: Callable[[str, Any], Any] = parse_flag) -> Any:
            return parse(name, getattr(defaults, name) if value is None else value)

        self.net_arch = resolve("net_arch", net_arch, parse_net_arch)
        self.n_critics = resolve("n_critics", n_critics, parse_count)
        self.dueling = resolve("dueling", dueling, parse_dueling)
        self.share_features_extractor = resolve("share_features_extractor", share_features_extractor)
        self.n_atoms = resolve("n_atoms", n_atoms, parse_atom_count)
        self.batch_norm = resolve("batch_norm", batch_norm)
        self.normalize_weights = resolve("normalize_weights", normalize_weights)
        if advantage_learning is None and (self.n_atoms or not self.layer_norm):
            advantage_learning = 0
        self.advantage_learning = resolve("advantage_learning", advantage_learning, Number(high=0.99))
        if self.n_atoms and self.advantage_learning:
            raise ValueError(f"advantage_learning={advantage_learning} needs scalar critics, but n_atoms={self.n_atoms}.")
        if self.n_atoms and codec.factored and codec.kind == "finite":
            raise ValueError(f"n_atoms={self.n_atoms} needs one head, but {action_space} has one per dimension.")
        if self.normalize_weights and not (self.layer_norm or self.batch_norm):
            raise ValueError(
                "normalize_weights=True needs layer_norm or batch_norm, which make the weights' length irrelevant."
            )
        if normalize_observations is None:  # a custom extractor may depend on raw values
            is_flattened = self.features_extractor_class in FLATTENING_EXTRACTORS
            has_float_images = self.features_extractor_kwargs.get("normalized_image", False)
            normalize_observations = self.layer_norm and is_flattened and not has_float_images
        self.normalize_observations = parse_flag("normalize_observations", normalize_observations)

        options = dict(factored=factored is not None, dueling=self.dueling, distribution=distribution, use_sde=use_sde)
        options |= dict(batch_norm=self.batch_norm, n_atoms=self.n_atoms, advantage_learning=self.advantage_learning)
        require_supported_options(codec, action_space, **options)
        distribution = distribution and Choice((*NOISES, "binned"))("distribution", distribution)
        self.head_kwargs: dict[str, Any] = {} if codec.kind == "finite" else {"distribution": distribution}
        if codec.kind == "box":
            self.head_kwargs |= dict(use_sde=use_sde, log_std_init=log_std_init, use_expln=use_expln, clip_mean=clip_mean)
        elif codec.kind == "chain":
            self.head_kwargs["conditional_mask"] = conditional_mask

        preprocessor = ObservationPreprocessor(
            input_space, codec, mask_layout, self.features_extractor_class, normalize_images, self.normalize_observations
        )
        self.actor = self._make_actor(preprocessor, _ACTOR_CLASSES[codec.kind, use_sde], make_regularizer(regularizer))
        self.critic = self._make_critic(self.actor.features_extractor if self.share_features_extractor else None)
        if self.normalize_weights:
            normalize_incoming_weights(self.actor.latent_pi)
            normalize_incoming_weights(self.critic.latent_q)
        self.critic_target = self._make_critic(None)
        self.critic_target.load_state_dict(self.critic.state_dict())
        self.critic_target.set_training_mode(False)
        self._make_optimizers(lr_schedule(1), defaults.adam_epsilon)

    def _make_extractor(self, preprocessor: ObservationPreprocessor) -> BaseFeaturesExtractor:
        return self.features_extractor_class(preprocessor.encoded_space, **self.features_extractor_kwargs)

    def _make_actor(self, preprocessor: ObservationPreprocessor, actor_class: type[Actor], regularizer: Regularizer) -> Actor:
        extractor = self._make_extractor(preprocessor)
        return actor_class(
            preprocessor.space,
            self.action_space,
            get_actor_critic_arch(self.net_arch)[0],
            extractor,
            extractor.features_dim,
            self.activation_fn,
            regularizer,
            preprocessor,
            layer_norm=self.normalize_weights,
            **self.head_kwargs,
        )

    def _make_critic(self, extractor: BaseFeaturesExtractor | None) -> Critic:
        advantage_scale = _ADVANTAGE_SCALE_OF_TRUE if self.dueling is True else self.dueling or None
        codec = self.actor.codec
        if self.n_atoms:
            head: ValueHead = CategoricalHead(codec.critic_output_size, advantage_scale, self.n_atoms)
        else:
            head = ScalarHead(codec.critic_output_size, advantage_scale, self.advantage_learning, getattr(codec, "width", 1))
        return (ChainCritic if codec.prefix_size else Critic)(
            self.actor.preprocessor,
            self._make_extractor(self.actor.preprocessor) if extractor is None else extractor,
            head,
            get_actor_critic_arch(self.net_arch)[1],
            self.activation_fn,
            self.n_critics,
            "batch" if self.batch_norm else "layer" if self.layer_norm else None,
            self.share_features_extractor,
        )

    def _make_optimizers(self, learning_rate: float, adam_epsilon: float) -> None:
        # A shared extractor learns from the critics alone: the actor's loss carries too little about the state.
        critic_parameters = list(self.critic.parameters())
        actor_parameters = [each for each in self.actor.parameters() if all(each is not other for other in critic_parameters)]
        kwargs = self.optimizer_kwargs
        chooses_implementation = kwargs.keys() & {"foreach", "fused", "capturable", "differentiable"}
        if self.optimizer_class in (torch.optim.Adam, torch.optim.AdamW):
            kwargs = {"eps": adam_epsilon} | kwargs | ({} if chooses_implementation else {"fused": True})
        for network, parameters in ((self.actor, actor_parameters), (self.critic, critic_parameters)):
            network.optimizer = self.optimizer_class(parameters, lr=learning_rate, **kwargs)  # type: ignore[call-arg]

    @torch.no_grad()
    def validate_extractor(self) -> None:
        """Raise a ValueError if the extractor's output does not have the size that it declares."""
        self.set_training_mode(False)
        preprocessor, extractor = self.actor.preprocessor, self.actor.features_extractor
        parts = get_parts(preprocessor.space)
        zeros = {key: torch.zeros(2, *part.shape, device=self.device) for key, part in parts.items()}
        shape = tuple(self.actor.extract_features(zeros.get(None, zeros), extractor).shape)
        if shape != (2, extractor.features_dim):
            raise ValueError(
                f"The features extractor {type(extractor).__name__} declares features_dim={extractor.features_dim}, "
                f"but returned the shape {shape} for 2 observations."
            )

    def get_architecture(self) -> dict[str, Any]:
        """The choices that give the weights their meaning. A saved model keeps them, whatever later defaults are."""
        names = ("net_arch", "n_critics", "layer_norm", "dueling", "share_features_extractor", "normalize_observations")
        critic_names = ("n_atoms", "batch_norm", "normalize_weights", "advantage_learning")
        return {name: getattr(self, name) for name in names + critic_names} | self.actor.codec.get_layout()

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = (
            "activation_fn",
            "optimizer_class",
            "optimizer_kwargs",
            "features_extractor_class",
            "features_extractor_kwargs",
        )
        return {
            **super()._get_constructor_parameters(),
            **{name: getattr(self, name) for name in names},
            **self.get_architecture(),
            **self.head_kwargs,
            "lr_schedule": self._dummy_schedule,
            "regularizer": self.actor.regularizer.to_portable(),
        }

    def forward(self, obs: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic)

    def _predict(self, observation: PyTorchObs, deterministic: bool = False) -> Tensor:
        return self.actor(observation, deterministic)

    def predict(
        self,
        observation: Any,
        state: State = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[np.ndarray, State]:
        if self.training:
            self.set_training_mode(False)
        return self.actor.predict(observation, state, episode_start, deterministic, action_masks)

    @torch.no_grad()
    def action_probabilities(self, observation: Any, action_masks: Any = None, actions: Any = None) -> np.ndarray:
        if not hasattr(self.actor, "get_distribution"):
            raise ValueError(f"action_probabilities needs finite actions, but this model acts in {self.action_space}.")
        obs, legal, is_batch = self.actor.prepare_input(observation, action_masks)
        canonical = None if actions is None else self._encode_actions(actions, obs)
        probabilities = self.actor.codec.remove_padding(self.actor.get_distribution(obs, legal, canonical).probs).cpu().numpy()
        return probabilities if is_batch else probabilities[0]

    @torch.no_grad()
    def q_values(self, observation: Any, actions: Any = None) -> np.ndarray:
        self.set_training_mode(False)
        codec, preprocessor = self.actor.codec, self.actor.preprocessor
        obs, mask, batch_size = preprocessor.to_tensors(observation, self.device)
        if codec.kind == "finite" and actions is not None:
            raise ValueError("With finite actions, q_values(obs) gives every action's value and takes no actions.")
        if codec.kind == "box" and actions is None:
            raise ValueError(f"With Box actions, q_values(obs, actions) needs one {self.action_space} per observation.")
        canonical = None if actions is None else self._encode_actions(actions, obs)
        if codec.kind == "chain" and actions is None:
            legal = None if mask is None else preprocessor.mask_layout.combine(mask, None, batch_size or 1, codec, self.device)
            canonical = self.actor(obs, True, legal)
        values = torch.stack(self.critic(obs, canonical)).mean(0)
        if actions is None:
            values = codec.remove_padding(values[:, : codec.head_count * codec.width])
        elif codec.continuous_size:  # the first output of the last position
            values = values[:, -codec.critic_output_size]
        else:
            values = values.gather(1, codec.to_output_indices(canonical)[:, -1:])[:, 0]
        return values.cpu().numpy()[0] if batch_size is None else values.cpu().numpy()

    def _encode_actions(self, actions: Any, obs: PyTorchObs) -> Tensor:
        canonical, count = self.actor.codec.encode(actions), len(next(iter(get_parts(obs).values())))
        if len(canonical) != count:
            raise ValueError(f"actions needs one {self.action_space} per observation, but has {len(canonical)} for {count}.")
        return torch.as_tensor(canonical, device=self.device)

    def reset_noise(self, batch_size: int = 1) -> None:
        self.actor.reset_noise(batch_size)

    def set_training_mode(self, mode: bool) -> None:
        self.actor.set_training_mode(mode)
        self.critic.set_training_mode(mode)
        self.training = mode


class MlpPolicy(RACPolicy):
    """For vector and discrete observations, alone or in a Dict or Tuple."""

    default_extractor = FlattenExtractor


class CnnPolicy(RACPolicy):
    """For images."""

    default_extractor = NatureCNN


class CompactCnnPolicy(RACPolicy):
    """For images, with a fifth of CnnPolicy's arithmetic."""

    default_extractor = CompactCNN


class MultiInputPolicy(RACPolicy):
    """For Dict and Tuple observations."""

    default_extractor = CombinedExtractor


POLICY_CLASSES: dict[str, type[RACPolicy]] = {
    "MlpPolicy": MlpPolicy,
    "CnnPolicy": CnnPolicy,
    "CompactCnnPolicy": CompactCnnPolicy,
    "MultiInputPolicy": MultiInputPolicy,
    "AutoPolicy": RACPolicy,
}


def get_policy_class(policy: str | type, aliases: dict[str, Any]) -> type[RACPolicy]:
    if isinstance(policy, str):
        by_name = {name.lower(): policy_class for name, policy_class in aliases.items()}
        if policy.strip().lower() not in by_name:
            raise ValueError(f"Policy {policy} unknown. {suggest_choice(policy, aliases)}")
        return by_name[policy.strip().lower()]
    if not issubclass(policy, RACPolicy):
        raise ValueError(f"{policy} is not a RAC policy: pass its name, or a class from sb3_rac.policies.")
    return policy
