"""Policy heads for Box actions. Their layers and methods are those of SB3's SAC actor."""

from abc import abstractmethod
from typing import Any

import torch
from stable_baselines3.common.distributions import StateDependentNoiseDistribution
from stable_baselines3.common.type_aliases import PyTorchObs
from stable_baselines3.sac.policies import LOG_STD_MAX, LOG_STD_MIN
from torch import Tensor, nn

from sb3_rac.distributions import NOISES, BoundedDistribution, gaussian_noise, rsample_squashed, rsample_state_dependent
from sb3_rac.networks.actors import Actor, Exploration, NoiseSpec

_CENTRAL_95_PERCENT = 1.96


class BoxActor(Actor):
    """tanh of a mean plus noise.

    :param distribution: "bounded" or "gaussian"; None selects bounded noise if the regularizer is sparse.
    :param sde_kwargs: gSDE's options, as in SAC.
    """

    use_sde = False
    mu: Any

    def __init__(self, *args: Any, distribution: str | None = None, **kwargs: Any) -> None:
        defaults = dict(use_sde=self.use_sde, log_std_init=-3, full_std=True, use_expln=False, clip_mean=2.0)
        sde_kwargs = {name: kwargs.pop(name, default) for name, default in defaults.items()}
        super().__init__(*args, **kwargs)
        self.requested_distribution, self.sde_kwargs, self._squash_output = distribution, sde_kwargs, True

    @abstractmethod
    def rsample(self, parameters: tuple[Tensor, ...], noise: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """Reparameterized actions, and the log density of each dimension."""

    @abstractmethod
    def get_training_noise_spec(self, batch_size: int) -> NoiseSpec:
        """The noise for `rsample`."""

    @abstractmethod
    def get_interval(self, parameters: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        """The support of each dimension, or for a Gaussian its central 95%."""

    @property
    def distribution(self) -> str:
        return select_distribution(self.requested_distribution, self.regularizer.is_sparse and not self.use_sde)

    @property
    def is_sparse(self) -> bool:
        return self.distribution == "bounded"

    @property
    def output_layer(self) -> nn.Linear:
        return self.mu[0] if isinstance(self.mu, nn.Sequential) else self.mu  # type: ignore[return-value]

    def compute_zero_share(self, parameters: tuple[Tensor, ...]) -> Tensor:
        """The share of [−1, 1] where the density is zero, averaged over all entries."""
        if not self.is_sparse:
            return torch.zeros(())
        low, high = self.get_interval(parameters)
        return 1 - (high - low).mean() / 2

    def get_action_dist_params(self, obs: PyTorchObs) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        mean, log_std, *latent = self.evaluate(obs)[0]
        return mean, log_std, {"latent_sde": latent[0]} if latent else {}

    def action_log_prob(self, obs: PyTorchObs) -> tuple[Tensor, Tensor]:
        parameters, _ = self.evaluate(obs)
        shape, transform = self.get_training_noise_spec(len(parameters[0]))
        actions, log_densities = self.rsample(parameters, transform(torch.rand(shape, device=self.device)))
        return actions, log_densities.sum(1)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.sde_kwargs | {"distribution": self.requested_distribution}


class SquashedActor(BoxActor):
    """Independent noise at every step, with a standard deviation that depends on the state."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.mu, self.log_std = (nn.Linear(self.latent_size, self.codec.size) for _ in range(2))

    def run_head(self, latent: Tensor) -> tuple[Tensor, ...]:
        return run_squashed_head(self, latent)

    def select_actions(self, parameters: tuple[Tensor, ...], legal: Tensor | None, deterministic: bool) -> Tensor:
        if deterministic:
            return parameters[0].tanh()
        noise = NOISES[self.distribution].transform(torch.rand_like(parameters[0]))
        return self.explore(parameters, legal, Exploration((noise,), 0))["actions"]

    def explore(self, parameters: tuple[Tensor, ...], legal: Tensor | None, exploration: Exploration) -> dict[str, Tensor]:
        return {"actions": sample_squashed(parameters, exploration.noise[0])}

    def rsample(self, parameters: tuple[Tensor, ...], noise: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        return rsample_squashed(*parameters, *noise)

    def get_training_noise_spec(self, batch_size: int) -> NoiseSpec:
        return NoiseSpec((batch_size, self.codec.size), NOISES[self.distribution])

    def get_exploration_noise_spec(self, env_count: int) -> NoiseSpec:
        return self.get_training_noise_spec(env_count)

    def get_interval(self, parameters: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        mean, log_std = parameters
        return compute_interval(mean, log_std, self.distribution)


class StateDependentActor(BoxActor):
    """gSDE: Gaussian noise that is a linear function of the last hidden layer, and is held until `reset_noise`."""

    use_sde = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.distribution != "gaussian":
            raise ValueError("gSDE noise is Gaussian, so use_sde cannot be combined with distribution='bounded'.")
        options: dict[str, Any] = self.sde_kwargs
        self.action_dist = StateDependentNoiseDistribution(
            self.codec.size, options["full_std"], options["use_expln"], squash_output=True, learn_features=True
        )
        self.mu, self.log_std = self.action_dist.proba_distribution_net(self.latent_size, options["log_std_init"])
        if options["clip_mean"] > 0:
            self.mu = nn.Sequential(self.mu, nn.Hardtanh(-options["clip_mean"], options["clip_mean"]))
        self.reset_noise()

    def get_std(self) -> Tensor:
        return self.action_dist.get_std(self.log_std)

    @torch.no_grad()
    def reset_noise(self, batch_size: int = 1) -> None:
        self.action_dist.sample_weights(self.log_std, batch_size)

    def run_head(self, latent: Tensor) -> tuple[Tensor, ...]:
        return self.mu(latent), self.log_std, latent

    def select_actions(self, parameters: tuple[Tensor, ...], legal: Tensor | None, deterministic: bool) -> Tensor:
        mean, _, latent = parameters
        return (mean if deterministic else mean + self.action_dist.get_noise(latent)).tanh()

    def explore(self, parameters: tuple[Tensor, ...], legal: Tensor | None, exploration: Exploration) -> dict[str, Tensor]:
        return {"actions": self.select_actions(parameters, legal, deterministic=False)}

    def rsample(self, parameters: tuple[Tensor, ...], noise: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        mean, log_std, latent = parameters
        return rsample_state_dependent(mean, latent, self.action_dist.get_std(log_std), noise[0])

    def get_training_noise_spec(self, batch_size: int) -> NoiseSpec:
        return NoiseSpec((self.latent_size, self.codec.size), gaussian_noise)

    def get_exploration_noise_spec(self, env_count: int) -> None:
        return None

    def get_interval(self, parameters: tuple[Tensor, ...]) -> tuple[Tensor, Tensor]:
        mean, log_std, latent = parameters
        return _squash_central_interval(mean, (latent.square() @ self.action_dist.get_std(log_std).square()).sqrt())


def select_distribution(requested: str | None, is_sparse: bool) -> str:
    return requested or ("bounded" if is_sparse else "gaussian")


def run_squashed_head(actor: Any, latent: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and log σ, from the actor's layers `mu` and `log_std`."""
    return actor.mu(latent), actor.log_std(latent).clamp(LOG_STD_MIN, LOG_STD_MAX)


def sample_squashed(parameters: tuple[Tensor, ...], noise: Tensor) -> Tensor:
    mean, log_std = parameters
    return torch.addcmul(mean, log_std.exp(), noise).tanh()


def compute_interval(mean: Tensor, log_std: Tensor, distribution: str) -> tuple[Tensor, Tensor]:
    if distribution == "bounded":
        return BoundedDistribution(mean.shape[1]).proba_distribution(mean, log_std).support()
    return _squash_central_interval(mean, log_std.exp())


def _squash_central_interval(mean: Tensor, std: Tensor) -> tuple[Tensor, Tensor]:
    return (mean - _CENTRAL_95_PERCENT * std).tanh(), (mean + _CENTRAL_95_PERCENT * std).tanh()
