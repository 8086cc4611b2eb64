"""RAC's action distributions. All sample from uniform noise, so that a caller can own the randomness."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from stable_baselines3.common.distributions import Distribution
from torch import Tensor, nn

from sb3_rac.regularizers import Regularizer

SQUASH_EPSILON = 1e-6  # SB3's guard inside log(1 − a²)
BOUNDED_RADIUS = math.sqrt(5)
_LOG_PARABOLA_PEAK = math.log(0.75 / BOUNDED_RADIUS)


class Noise(NamedTuple):
    """A distribution of unit variance."""

    quantile: Callable[[Tensor], Tensor]
    """As a function of 2u − 1."""
    log_density: Callable[[Tensor], Tensor]

    def transform(self, uniform: Tensor) -> Tensor:
        # Strictly inside (−1, 1): at the ends the log density is −∞, and generators do return 0.
        return self.quantile(uniform * (2 - 2**-21) + (2**-22 - 1))

    def __call__(self, uniform: Tensor) -> tuple[Tensor, Tensor]:
        """A sample, and its log density."""
        noise = self.transform(uniform)
        return noise, self.log_density(noise)


gaussian_noise = Noise(
    lambda centered: centered.erfinv() * math.sqrt(2), lambda noise: -0.5 * (noise.square() + math.log(2 * math.pi))
)
parabolic_noise = Noise(
    lambda centered: (centered.asin() / 3).sin() * (2 * BOUNDED_RADIUS),
    lambda noise: (1 - noise.square() / 5).clamp(min=1e-30).log() + _LOG_PARABOLA_PEAK,
)
"""The density ¾ (1 − ε²/5)₊ / √5."""

NOISES = {"gaussian": gaussian_noise, "bounded": parabolic_noise}


def squash(unbounded: Tensor, log_densities: Tensor) -> tuple[Tensor, Tensor]:
    """tanh of a sample, and the log density of each dimension after that change of variables."""
    actions = unbounded.tanh()
    return actions, log_densities - (1 - actions * actions + SQUASH_EPSILON).log()


def rsample_squashed(mean: Tensor, log_std: Tensor, noise: Tensor, noise_log_densities: Tensor) -> tuple[Tensor, Tensor]:
    """A reparameterized sample of tanh(mean + σ ε), and the log density of each dimension."""
    return squash(torch.addcmul(mean, log_std.exp(), noise), noise_log_densities - log_std)


def rsample_state_dependent(mean: Tensor, latent: Tensor, std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """gSDE's sample of tanh(mean + latent · σ ε) with one matrix ε for all rows, and the log density of each dimension."""
    offset, variance = latent @ (std * noise), (latent * latent) @ (std * std) + SQUASH_EPSILON
    return squash(mean + offset, -0.5 * (offset * offset / variance + (2 * math.pi * variance).log()))


class BoundedDistribution(Distribution):
    """tanh(μ + σ ε) with parabolic ε: the density is exactly zero beyond √5 σ from μ."""

    mean: Tensor
    log_std: Tensor

    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim

    def proba_distribution_net(self, latent_dim: int) -> tuple[nn.Module, nn.Module]:  # type: ignore[override]
        return nn.Linear(latent_dim, self.action_dim), nn.Linear(latent_dim, self.action_dim)

    def proba_distribution(self, mean_actions: Tensor, log_std: Tensor) -> "BoundedDistribution":
        self.mean, self.log_std = mean_actions, log_std
        return self

    def support(self) -> tuple[Tensor, Tensor]:
        """The lowest and highest possible action in each dimension."""
        radius = BOUNDED_RADIUS * self.log_std.exp()
        return (self.mean - radius).tanh(), (self.mean + radius).tanh()

    def log_prob(self, actions: Tensor) -> Tensor:
        inside = 1 - torch.finfo(actions.dtype).eps
        unbounded = actions.clamp(-inside, inside).atanh()
        noise = (unbounded - self.mean) / self.log_std.exp()
        log_density = torch.where(noise.abs() < BOUNDED_RADIUS, parabolic_noise.log_density(noise), -math.inf)
        return squash(unbounded, log_density - self.log_std)[1].sum(-1)

    def entropy(self) -> None:
        """No closed form after tanh; estimate it as −log_prob."""

    def sample(self) -> Tensor:
        return self.log_prob_from_params(self.mean, self.log_std)[0]

    def mode(self) -> Tensor:
        return self.mean.tanh()

    def actions_from_params(self, mean_actions: Tensor, log_std: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(mean_actions, log_std).get_actions(deterministic)

    def log_prob_from_params(self, mean_actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        self.proba_distribution(mean_actions, log_std)
        actions, log_densities = rsample_squashed(mean_actions, log_std, *parabolic_noise(torch.rand_like(mean_actions)))
        return actions, log_densities.sum(-1)


def sample_categorical(probabilities: Any, uniform: Any) -> Any:
    """One index along the last axis, never one of weight zero. Takes tensors or arrays; `uniform` has a last axis of 1."""
    cumulative = probabilities.cumsum(-1)
    return (cumulative < cumulative[..., -1:] * (1 - uniform)).sum(-1)  # a point in (0, total]


def select_greedy(logits: Tensor, legal: Tensor | None) -> Tensor:
    return (logits if legal is None else torch.where(legal, logits, -math.inf)).argmax(-1)


def compute_shannon_entropy(probabilities: Tensor) -> Tensor:
    """In nats, over the last axis."""
    return -(probabilities * probabilities.clamp(min=1e-30).log()).sum(-1)


class SparseCategoricalDistribution(Distribution):
    """argmax_φ(logits), for logits (batch, actions) or, with independent heads, (batch, heads, actions)."""

    logits: Tensor
    mask: Tensor | None
    probs: Tensor

    def __init__(self, action_dim: int, regularizer: Regularizer) -> None:
        super().__init__()
        self.action_dim, self.regularizer = action_dim, regularizer

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.action_dim)

    def proba_distribution(self, action_logits: Tensor, mask: Tensor | None = None) -> "SparseCategoricalDistribution":
        self.logits, self.mask, self.probs = action_logits, mask, self.regularizer.argmax(action_logits, mask)
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        chosen = self.probs.gather(-1, actions.long().reshape(*self.probs.shape[:-1], 1))
        return chosen.log().reshape(len(chosen), -1).sum(1)

    def entropy(self) -> Tensor:
        return compute_shannon_entropy(self.probs).reshape(len(self.probs), -1).sum(1)

    def sample(self) -> Tensor:
        return sample_categorical(self.probs, torch.rand_like(self.probs[..., :1]))

    def mode(self) -> Tensor:
        return select_greedy(self.logits, self.mask)

    def actions_from_params(self, action_logits: Tensor, deterministic: bool = False) -> Tensor:
        return self.proba_distribution(action_logits).get_actions(deterministic)

    def log_prob_from_params(self, action_logits: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(action_logits)
        return actions, self.log_prob(actions)
