import numpy as np
import pytest
import torch
from scipy import stats
from stable_baselines3.common.distributions import StateDependentNoiseDistribution

from sb3_rac.distributions import (
    NOISES,
    BoundedDistribution,
    SparseCategoricalDistribution,
    rsample_state_dependent,
    sample_categorical,
)
from sb3_rac.regularizers import make_regularizer

EXTREMES = torch.tensor([0.0, 1 - 2**-24])


@pytest.mark.parametrize(
    ("name", "reference"), [("gaussian", stats.norm()), ("bounded", stats.beta(2, 2, -(5**0.5), 2 * 5**0.5))]
)
def test_noise_is_the_inverse_distribution_function(name, reference):
    uniform = torch.linspace(0.001, 0.999, 101)
    noise, log_density = NOISES[name](uniform)
    np.testing.assert_allclose(noise, reference.ppf(uniform), atol=2e-4)
    np.testing.assert_allclose(log_density, reference.logpdf(noise), atol=2e-4)
    assert reference.var() == pytest.approx(1)
    assert all(part.isfinite().all() for part in NOISES[name](EXTREMES))


def test_the_bounded_density_integrates_to_one_and_is_zero_outside():
    grid = torch.linspace(-0.9999, 0.9999, 20_001).unsqueeze(1)
    distribution = BoundedDistribution(1).proba_distribution(torch.full_like(grid, 0.3), torch.full_like(grid, -1.0))
    density, (low, high) = distribution.log_prob(grid).exp(), distribution.support()
    assert torch.trapezoid(density, grid[:, 0]).item() == pytest.approx(1, abs=1e-3)
    assert torch.equal(density > 0, ((grid > low) & (grid < high))[:, 0])
    actions, log_prob = distribution.log_prob_from_params(distribution.mean, distribution.log_std)
    torch.testing.assert_close(distribution.log_prob(actions), log_prob, atol=1e-2, rtol=0)


def test_the_categorical_samples_its_probabilities():
    logits = torch.tensor([[0.5, 0.0, -3.0, 9.0]]).expand(20_000, -1)
    mask = torch.tensor([True, True, True, False])
    distribution = SparseCategoricalDistribution(4, make_regularizer("tsallis")).proba_distribution(logits, mask)
    counts = distribution.sample().bincount(minlength=4)
    assert counts[2:].sum() == 0 and counts[0] / 20_000 == pytest.approx(0.75, abs=0.01)
    assert distribution.mode()[0] == 0
    assert distribution.entropy()[0].item() == pytest.approx(stats.entropy([3, 1]))
    assert distribution.log_prob(torch.full((20_000,), 2))[0] == -torch.inf


def test_state_dependent_samples_have_the_density_that_sb3_gives_them():
    reference = StateDependentNoiseDistribution(2, squash_output=True)
    log_std = reference.proba_distribution_net(5, log_std_init=-1.5)[1]
    mean, latent = torch.randn(8, 2) / 2, torch.randn(8, 5)
    sample = rsample_state_dependent(mean, latent, log_std.exp(), reference.exploration_mat / log_std.exp())
    actions, log_prob = reference.log_prob_from_params(mean, log_std, latent)
    torch.testing.assert_close((sample[0], sample[1].sum(1)), (actions, log_prob), atol=1e-4, rtol=0)


def test_extreme_noise_never_samples_a_zero():
    probabilities = torch.tensor([0.0, 0.1, 0.0, 0.9000001, 0.0])
    assert sample_categorical(probabilities, EXTREMES.unsqueeze(1)).tolist() == [3, 1]
