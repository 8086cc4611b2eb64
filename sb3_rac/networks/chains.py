"""The networks of an autoregressive head. Each position of the chain is one row of the usual layers."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_rac.distributions import NOISES, compute_shannon_entropy, select_greedy
from sb3_rac.networks.actors import Exploration, NoiseSpec, NotFiniteError
from sb3_rac.networks.box_actors import compute_interval, run_squashed_head, sample_squashed, select_distribution
from sb3_rac.networks.critics import Critic, CriticInput
from sb3_rac.networks.finite_actors import FiniteActor
from sb3_rac.networks.layers import run_hidden_layers
from sb3_rac.networks.preprocessing import NetworkInput
from sb3_rac.spaces.chain_codec import ChainCodec

ConditionalMask = Callable[[Any, Tensor], Tensor]
_EMBEDDING_LENGTH = 2


class PrefixEmbedding(nn.Module):
    """A position's own vector plus one for each earlier choice. A running sum keeps the cost linear in the length."""

    def __init__(self, codec: ChainCodec) -> None:
        super().__init__()

        def make_table(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.randn(*shape, codec.prefix_size) * (_EMBEDDING_LENGTH / math.sqrt(codec.prefix_size)))

        self.positions = make_table(codec.position_count)
        self.by_choice = make_table(codec.width)  # shared, since dimensions often choose among the same things
        self.by_dimension = nn.Parameter(make_table(codec.position_count - 1, codec.width).detach() / 2)

    def forward(self, features: Tensor, choices: Tensor | None) -> Tensor:
        """Each position's input, (batch, positions, inputs). Without `choices`, the first position's alone."""
        embeddings = self.positions[:1].expand(features.shape[0], 1, -1)
        if choices is not None and len(self.by_dimension):
            indices = torch.arange(len(self.by_choice), device=choices.device)
            # Unlike indexing, a product has a deterministic backward pass.
            one_hot = (choices[:, : len(self.by_dimension)].T[..., None] == indices).float()
            sums = torch.bmm(one_hot, self.by_dimension + self.by_choice).cumsum(0).transpose(0, 1)
            embeddings = torch.cat([embeddings, sums + self.positions[1:]], dim=1)
        return torch.cat([features[:, None].expand(-1, embeddings.shape[1], -1), embeddings], dim=2)


class ChainCritic(Critic):
    """`critic(obs, actions)` gives (batch, positions × width): the value of each choice after the action's earlier ones.

    The first output of a continuous step is the value of the whole action. Without `actions`, there is one position.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.prefix_embedding = PrefixEmbedding(self.preprocessor.codec)

    def _build_rows(self, inputs: CriticInput, precision: str) -> Tensor:
        codec, actions = self.preprocessor.codec, inputs.actions
        features = super()._build_rows(inputs._replace(actions=None), precision)
        rows = self.prefix_embedding(features, None if actions is None else codec.get_choices(actions))
        if not codec.continuous_size:
            return rows
        entries = rows.new_zeros(len(rows), codec.head_count if actions is not None else 1, codec.continuous_size)
        if actions is not None:
            entries = torch.cat([entries, actions[:, None, codec.finite_count :]], dim=1)
        return torch.cat([rows, entries], dim=2)

    def _run_networks(self, rows: Tensor, precision: str, joined_rows: Tensor | None = None) -> Tensor:
        return super()._run_networks(rows.flatten(0, 1), precision).reshape(self.n_critics, len(rows), -1)


class ChainActor(FiniteActor):
    """argmax_φ of the logits for each head in turn, and then any continuous step as in `SquashedActor`.

    :param conditional_mask: (raw observations, the (batch, d) choices so far) → (batch, n_d) booleans.
    """

    codec: ChainCodec
    sampled_entropy: Tensor

    def __init__(
        self, *args: Any, distribution: str | None = None, conditional_mask: ConditionalMask | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.requested_distribution, self.conditional_mask = distribution, conditional_mask
        self.prefix_embedding = PrefixEmbedding(self.codec)
        self.register_buffer("sampled_entropy", torch.zeros(()))
        if self.codec.continuous_size:
            self.mu, self.log_std = (nn.Linear(self.latent_size, self.codec.continuous_size) for _ in range(2))

    @property
    def distribution(self) -> str:
        return select_distribution(self.requested_distribution, self.regularizer.is_sparse)

    def compute_parameters(
        self, features: Tensor, precision: str = "float32", actions: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        """The logits of every head after the choices in `actions`, and a continuous step's mean and log σ, in one pass."""
        rows = self.prefix_embedding(features, None if actions is None else self.codec.get_choices(actions))
        latent = run_hidden_layers(self.latent_pi, rows.flatten(0, 1), precision).unflatten(0, rows.shape[:2])
        logits = self.action_net(latent[:, : self.codec.head_count])
        return (logits, *run_squashed_head(self, latent[:, -1])) if latent.shape[1] > self.codec.head_count else (logits,)

    def get_legal(self, inputs: NetworkInput, actions: Tensor | None, is_strict: bool = False) -> Tensor | None:
        if self.conditional_mask is None:
            return inputs.legal if actions is not None or inputs.legal is None else inputs.legal[:, :1]
        if actions is None:
            count = len(next(iter(inputs.raw.values())) if isinstance(inputs.raw, dict) else inputs.raw)
            return self._get_next_legal(inputs, self.codec.first_choices.new_zeros(count, 0))[0][:, None]
        choices = self.codec.get_choices(actions)
        heads = [self._get_next_legal(inputs, choices[:, :index]) for index in range(choices.shape[1])]
        return torch.stack(
            [legal & ~empty[:, None] if is_strict and empty is not None else legal for legal, empty in heads], 1
        )

    def _get_next_legal(self, inputs: NetworkInput, prefix: Tensor) -> tuple[Tensor, Tensor | None]:
        """The legal choices after `prefix`, and the rows that have none, where `conditional_mask` is then ignored."""
        codec, (count, index) = self.codec, prefix.shape
        legal = (codec.output_exists if inputs.legal is None else inputs.legal)[:, index].expand(count, -1)
        if self.conditional_mask is None or index >= codec.finite_count:
            return legal, None
        allowed, size = self.conditional_mask(inputs.raw, prefix + codec.first_choices[:index]), codec.head_sizes[index]
        if not isinstance(allowed, Tensor) or allowed.shape != (count, size):
            found = tuple(allowed.shape) if isinstance(allowed, Tensor) else type(allowed).__name__
            raise ValueError(
                f"conditional_mask must return a ({count}, {size}) tensor for dimension {index}, but got {found}."
            )
        allowed = legal & torch.cat([allowed.to(legal), legal[:, size:]], dim=1)
        is_empty = ~allowed.any(1)
        return allowed | (legal & is_empty[:, None]), is_empty

    def forward(
        self, obs: PyTorchObs, deterministic: bool = False, legal: Tensor | None = None, exploration: Exploration | None = None
    ) -> Any:
        inputs = self.preprocessor(obs, legal)
        features = self.features_extractor(inputs.encoded)
        if exploration is not None:
            return self._run_chain(inputs, features, exploration)
        return self._select_checked_actions(inputs, features, deterministic)

    def _select_checked_actions(self, inputs: NetworkInput, features: Tensor, deterministic: bool) -> Tensor:
        exploration = None
        if not deterministic:
            shape, transform = self.get_exploration_noise_spec(len(features))
            exploration = Exploration(transform(torch.rand(shape, device=features.device)), 0.0)
        outputs = self._run_chain(inputs, features, exploration)
        if self._static_argmax is None:
            if outputs["probabilities"].isnan().any():
                raise NotFiniteError("The actor's output")
            self.require_continuations(outputs)
        return outputs["actions"]

    def _run_chain(self, inputs: NetworkInput, features: Tensor, exploration: Exploration | None) -> dict[str, Tensor]:
        """Greedy if `exploration` is None. Each dimension explores on its own, so that a share ε of the actions do.

        "empty_indices" is each row's first dimension that has no legal choice, or −1.
        """
        codec, embedding, count = self.codec, self.prefix_embedding, features.shape[0]
        choices, prefix_sum = codec.first_choices.new_zeros(count, 0), features.new_zeros(count, codec.prefix_size)
        probabilities, empty_indices = features.new_ones(count, 1), choices.new_full((count,), -1)
        if exploration is not None:
            switch_noise, choice_noise, box_noise = exploration.noise
            epsilon = 1 - (1 - exploration.epsilon) ** (1 / codec.head_count)
            is_random = switch_noise < epsilon
        for index in range(codec.position_count):
            latent = self.latent_pi(torch.cat([features, prefix_sum + embedding.positions[index]], dim=1))
            if index == codec.head_count:
                break
            logits, (legal, is_empty) = self.action_net(latent), self._get_next_legal(inputs, choices)
            if is_empty is not None:
                empty_indices = torch.where(is_empty & (empty_indices < 0), index, empty_indices)
            if exploration is None:
                choice, probabilities = select_greedy(logits, legal), probabilities + 0 * logits[:, :1]
            else:
                choice, policy, uniform = self._sample_mixture(
                    logits, legal, is_random[:, index, None], choice_noise[:, index, None]
                )
                probabilities = probabilities * torch.lerp(policy, uniform, epsilon)
            choices = torch.cat([choices, choice[:, None]], dim=1)
            if index < len(embedding.by_dimension):
                prefix_sum = prefix_sum + embedding.by_dimension[index][choice] + embedding.by_choice[choice]

        entries = None
        if codec.continuous_size:
            parameters = run_squashed_head(self, latent)
            entries = parameters[0].tanh() if exploration is None else sample_squashed(parameters, box_noise)
        elif codec.bin_count:
            entries = features.new_full((count, codec.box_size), 0.5) if exploration is None else box_noise
        outputs = {
            "actions": codec.build_actions(choices, entries),
            "probabilities": probabilities,
            "empty_indices": empty_indices,
        }
        return outputs if exploration is None else outputs | {"is_random": is_random.any(1)}

    def require_continuations(self, outputs: dict[str, Tensor]) -> None:
        empty_indices = outputs["empty_indices"]
        if self.conditional_mask is not None and (empty_indices >= 0).any():
            row = int((empty_indices >= 0).int().argmax())
            index = int(empty_indices[row])
            prefix = outputs["actions"][row, :index].long().cpu() + self.codec.first_choices[:index].cpu()
            raise ValueError(
                f"conditional_mask leaves no legal choice for dimension {index} after the prefix {prefix.tolist()}, "
                f"in observation {row} of the batch. It must allow only choices that can be completed."
            )

    def sample_uniform(self, observation: Any, rng: np.random.Generator, count: int) -> dict[str, Tensor]:
        obs, legal, _ = self.prepare_input(observation)
        shape, transform = self.get_exploration_noise_spec(count)
        uniform = torch.from_numpy(rng.random(shape, dtype=np.float32)).to(self.device)
        with torch.no_grad():
            outputs = self.forward(obs, False, legal, Exploration(transform(uniform), 1.0))
        if size := self.codec.continuous_size:
            outputs["actions"][:, -size:] = 2 * uniform[:, -size:] - 1
        return {name: tensor.cpu() for name, tensor in outputs.items()}

    @torch.no_grad()
    def measure_entropy(self, obs: PyTorchObs, noise: tuple[Tensor, ...]) -> None:
        """Set `sampled_entropy` to the mean entropy of the heads along the policy's own choices."""
        inputs = self.preprocessor(obs)
        features = self.features_extractor(inputs.encoded)
        actions = self._run_chain(inputs, features, Exploration(noise, 0.0))["actions"]
        policy = self.compute_probabilities(
            self.compute_parameters(features, actions=actions)[0], self.get_legal(inputs, actions)
        )
        self.sampled_entropy.copy_(compute_shannon_entropy(policy).sum() / len(policy))

    def get_exploration_noise_spec(self, env_count: int) -> NoiseSpec:
        codec = self.codec
        return NoiseSpec((env_count, 2 * codec.head_count + codec.box_size), self._split_noise)

    def _split_noise(self, uniform: Tensor) -> tuple[Tensor, ...]:
        count = self.codec.head_count
        switch_noise, choice_noise, box_noise = map(Tensor.contiguous, uniform.tensor_split([count, 2 * count], dim=-1))
        return (
            switch_noise,
            choice_noise,
            NOISES[self.distribution].transform(box_noise) if self.codec.continuous_size else box_noise,
        )

    def evaluate(
        self, obs: PyTorchObs, legal: Tensor | None = None, actions: Tensor | None = None
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        """Along `actions`, by default the greedy ones."""
        inputs = self.preprocessor(obs, legal)
        features = self.features_extractor(inputs.encoded)
        actions = self._select_checked_actions(inputs, features, deterministic=True) if actions is None else actions
        return self.compute_parameters(features, actions=actions), self.get_legal(inputs, actions)

    def get_interval(self, parameters: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return compute_interval(parameters[1], parameters[2], self.distribution)

    def action_log_prob(self, obs: PyTorchObs, legal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """A sample, and the log probability of its finite choices."""
        actions = self.forward(obs, False, legal).detach()
        return actions, self.get_distribution(obs, legal, actions).log_prob(self.codec.get_choices(actions))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        options = dict(distribution=self.requested_distribution, conditional_mask=self.conditional_mask)
        return super()._get_constructor_parameters() | options
