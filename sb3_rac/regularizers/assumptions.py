"""A numerical check of what the theory assumes of φ."""

import torch
from torch import Tensor

from sb3_rac.regularizers.calculus import Elementwise, compute_marginal


def check_assumptions(phi: Elementwise, name: str) -> None:
    """Raise a ValueError that names the first assumption that `phi` breaks."""
    x = torch.cat([torch.logspace(-12, -3.5, 64, dtype=torch.float64), torch.linspace(0.0005, 1, 2000, dtype=torch.float64)])

    def require(holds: Tensor, assumption: str) -> None:
        if not holds.all():
            where = x[holds.logical_not().nonzero()[0]].item()
            raise ValueError(f"{name} is not a valid regularizer: {assumption} (it fails near x = {where:.3g}).")

    try:
        values = phi(x).detach()
        slopes = compute_marginal(phi, x * (1 - 1e-12))
    except (AttributeError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"{name}.phi must be differentiable and built from torch operations: {error}") from error
    if values.shape != x.shape:
        raise ValueError(f"{name}.phi must act elementwise, but it turned shape {x.shape} into {values.shape}.")

    require(values.isfinite(), "phi must be finite on (0, 1]")
    size = values[x >= 0.01].abs().max()
    require((values.abs() <= 1e-6 * size) | (x < 1), "phi(1) must be 0")
    noise = 1e-13 * (size + values.abs()[:-1])
    require(values.diff() <= noise, "phi must be non-increasing")
    require(slopes.isfinite(), "phi must be differentiable on (0, 1]")

    secants = (x * values).diff() / x.diff()
    require(secants.diff() <= 1e5 * noise[:-1], "x * phi(x) must be strictly concave")
    # The secant of a concave function lies between the slopes at its ends, unless autograd misses something.
    between = (secants <= slopes[:-1] + 1e5 * noise) & (secants >= slopes[1:] - 1e5 * noise)
    require(between, "phi must be continuous and differentiable by autograd")
    # High powers round to flat near 0 and leave it gradually; a straight piece ends abruptly or never.
    fall = -slopes.diff() * (x[:-1] >= 0.0005)
    following = torch.cat([fall[1:], size.view(1) + 1])
    straight = (fall <= noise) & (following > 1e3 * noise) & (x[:-1] >= 0.0005)
    require(~straight, "x * phi(x) must be strictly concave")

    smallest = torch.tensor([1e-300, 1e-150], dtype=torch.float64)
    nearest, near = (smallest * phi(smallest)).tolist()
    if not nearest <= 0.99 * near:
        raise ValueError(f"{name} is not a valid regularizer: x * phi(x) must tend to 0 as x does.")
