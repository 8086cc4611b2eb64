"""RAC's losses as pure functions. Shapes use E critics, B rows, A atoms, and H heads of W actions."""

import torch
from torch import Tensor

_SMOOTHING_WIDTH = 0.75  # in atoms, after Farebrother et al. (2024)
_FIXED_POINT_UNIT = 2**30


def combine_critics(values: Tensor, pessimism: float) -> Tensor:
    """(E, ...) → (...): the mean of the critics at pessimism 0, and their minimum at 1."""
    if pessimism == 0:
        return values.mean(0)
    minimum = values.min(0).values if values.requires_grad else values.amin(0)  # `min` has the cheaper backward pass
    return minimum if pessimism == 1 else torch.lerp(values.mean(0), minimum, pessimism)


def combine_distributions(distributions: Tensor, values: Tensor, pessimism: float) -> Tensor:
    """(E, B, A) → (B, A): the mixture whose mean is `combine_critics` of their means `values`."""
    is_lowest = (values == values.amin(0)).float()
    weights = pessimism * is_lowest / is_lowest.sum(0) + (1 - pessimism) / len(values)
    return (distributions * weights[..., None]).sum(0)


def project_onto_atoms(points: Tensor, masses: Tensor, atoms: Tensor) -> Tensor:
    """Split the mass at each of the (B, N) points between its two nearest atoms, which keeps the mean. Gives (B, A)."""
    last = len(atoms) - 1
    positions = ((points - atoms[0]) * (last / (atoms[-1] - atoms[0]))).clamp(0, last)
    lower = positions.long().clamp(0, last - 1)  # the lower bound is for NaN
    upper_masses = masses * (positions - lower)
    # Integer sums do not depend on the order in which a GPU adds them.
    parts = (torch.cat([masses - upper_masses, upper_masses], 1) * _FIXED_POINT_UNIT).int()
    sums = parts.new_zeros(len(points), last + 1).scatter_add_(1, torch.cat([lower, lower + 1], 1), parts)
    return sums / _FIXED_POINT_UNIT + 0 * positions[:, :1]  # keeps a NaN visible


def get_smoothing_width(atoms: Tensor) -> Tensor:
    return (atoms[1] - atoms[0]) * _SMOOTHING_WIDTH


def smooth_over_atoms(returns: Tensor, atoms: Tensor) -> Tensor:
    """(B,) → (B, A): a narrow Gaussian around each return."""
    distances = (returns[:, None].clamp(atoms[0], atoms[-1]) - atoms) / get_smoothing_width(atoms)
    return (-0.5 * distances * distances).softmax(1)


def compute_cross_entropy_loss(logits: Tensor, target: Tensor) -> Tensor:
    """Σ_e mean −⟨target, log softmax(logits_e)⟩, for `logits` (E, B, A) and `target` (B, A)."""
    return (logits.log_softmax(2) * target).sum() / -len(target)


def compute_critic_loss(values: Tensor, returns: Tensor) -> Tensor:
    """½ Σ_e mean (Q_e − G)², for `values` (E, B) and `returns` (B,)."""
    return torch.nn.functional.mse_loss(values, returns.expand_as(values)) * (values.shape[0] / 2)


def compute_reparameterized_loss(values: Tensor, bonus: Tensor, ent_coef: Tensor) -> Tensor:
    """−mean [Q(s, a) + λ bonus(a)] for sampled actions, with `values` and `bonus` (B,)."""
    return -torch.addcmul(values, bonus, ent_coef).mean()


def compute_fenchel_young_loss(logits: Tensor, policy: Tensor, target_policy: Tensor) -> Tensor:
    """mean ⟨z, p − q⟩, for logits z, their constant p = argmax_φ(z), and a target q. All are (B, H, W).

    The whole loss adds H_φ(p) − H_φ(q). That term changes no gradient, since p is a maximizer. Unlike the gradient
    through a sparse argmax, p − q restores an action whose probability is zero.
    """
    return (logits * ((policy - target_policy) / logits.shape[0])).sum()


def compute_temperature_loss(log_ent_coef: Tensor, entropy: Tensor, target_entropy: Tensor | float) -> Tensor:
    """log λ · (H − H_target), as in SAC."""
    return log_ent_coef * (entropy - target_entropy)
