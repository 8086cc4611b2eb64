"""The policy head for finite actions."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor, nn

from sb3_rac.distributions import SparseCategoricalDistribution, sample_categorical, select_greedy
from sb3_rac.networks.actors import Actor, Exploration, NoiseSpec, NotFiniteError
from sb3_rac.networks.preprocessing import NetworkInput


class FiniteActor(Actor):
    """Logits of shape (batch, heads, width); the policy of each head is argmax_φ of its logits."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.action_net = nn.Linear(self.latent_size, self.codec.critic_output_size)
        self._head_shape = (-1, self.codec.head_count, self.codec.width)
        self._static_argmax: Callable[[Tensor], Tensor] | None = None

    @property
    def is_sparse(self) -> bool:
        return self.regularizer.is_sparse

    @property
    def output_layer(self) -> nn.Linear:
        return self.action_net

    @contextmanager
    def use_static_operators(self) -> Iterator[None]:
        self._static_argmax = self.regularizer.make_static_argmax(self.codec.width, self.device)
        try:
            yield
        finally:
            self._static_argmax = None

    def compute_probabilities(self, logits: Tensor, legal: Tensor | None) -> Tensor:
        """argmax_φ(logits), without gradients."""
        if self._static_argmax is None:
            return self.regularizer.unchecked_argmax(logits, legal)
        return self._static_argmax(logits if legal is None else torch.where(legal, logits, -math.inf))

    def get_legal(self, inputs: NetworkInput, actions: Tensor | None, is_strict: bool = False) -> Tensor | None:
        """Each head's legal choices after those of `actions`. Unless `is_strict`, a prefix always has a continuation."""
        return inputs.legal

    def run_head(self, latent: Tensor) -> tuple[Tensor, ...]:
        return (self.action_net(latent).view(self._head_shape),)

    def select_actions(self, parameters: tuple[Tensor, ...], legal: Tensor | None, deterministic: bool) -> Tensor:
        (logits,) = parameters
        if self._static_argmax is None and not math.isfinite(logits.sum().item()):
            raise NotFiniteError("The actor's output")
        if deterministic:
            return self.codec.to_actions(select_greedy(logits, legal))
        # On a few rows, a NumPy operation takes a third of the time of a torch one.
        probabilities = self.compute_probabilities(logits.detach(), legal).cpu().numpy()
        choices = sample_categorical(probabilities, torch.rand(*logits.shape[:2], 1).numpy())
        return self.codec.to_actions(torch.from_numpy(choices).to(logits.device))

    def explore(self, parameters: tuple[Tensor, ...], legal: Tensor | None, exploration: Exploration) -> dict[str, Tensor]:
        """Samples the mixture (1 − ε) π + ε uniform."""
        (switch_noise, choice_noise), epsilon = exploration
        is_random = switch_noise < epsilon
        choices, policy, uniform = self._sample_mixture(parameters[0], legal, is_random, choice_noise)
        probabilities = torch.lerp(policy.prod(1), uniform.prod(1), epsilon)
        return {"actions": self.codec.to_actions(choices), "probabilities": probabilities, "is_random": is_random.flatten()}

    def _sample_mixture(self, logits: Tensor, legal: Tensor | None, is_random: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """Choices along the last axis, and their probabilities under the policy and under the uniform distribution."""
        policy = self.compute_probabilities(logits.detach(), legal)
        uniform = torch.full_like(policy, 1 / self.codec.width) if legal is None else legal / legal.sum(-1, keepdim=True)
        choices = sample_categorical(torch.where(is_random, uniform, policy), noise)
        return choices, policy.gather(-1, choices.unsqueeze(-1)), uniform.amax(-1, keepdim=True)

    def get_exploration_noise_spec(self, env_count: int) -> NoiseSpec:
        return NoiseSpec((env_count, 1 + self.codec.head_count, 1), _split_noise)

    def get_distribution(
        self, obs: PyTorchObs, legal: Tensor | None = None, actions: Tensor | None = None
    ) -> SparseCategoricalDistribution:
        (logits, *_), legal = self.evaluate(obs, legal, actions)
        return SparseCategoricalDistribution(self.codec.width, self.regularizer).proba_distribution(logits, legal)

    def action_log_prob(self, obs: PyTorchObs, legal: Tensor | None = None) -> tuple[Tensor, Tensor]:
        distribution = self.get_distribution(obs, legal)
        choices = distribution.sample()
        return self.codec.to_actions(choices), distribution.log_prob(choices)


def _split_noise(uniform: Tensor) -> tuple[Tensor, ...]:
    """One number that decides whether to explore, and one per head."""
    return uniform[..., :1, :].contiguous(), uniform[..., 1:, :].contiguous()
