"""The input of one update."""

from typing import Any, NamedTuple, Self

import torch
from stable_baselines3.common.type_aliases import PyTorchObs
from torch import Tensor

from sb3_rac.replay.device_frames import FrameReference
from sb3_rac.spaces.observations import map_parts


class Batch(NamedTuple):
    """B sequences of T steps. With T = 1, a step may stand for several, whose rewards are already summed."""

    observations: PyTorchObs
    """(B, ...), of the first step."""
    actions: Tensor
    """(B, dimensions), of the first step."""
    rewards: Tensor
    """(B, T)."""
    discounts: Tensor
    """(B, T), whether or not the step terminates."""
    terminated: Tensor
    """(B, T), as 0 or 1."""
    next_observations: PyTorchObs
    """(B·T, ...)."""
    next_actions: Tensor | None = None
    """(B·T, dimensions); None if T = 1."""
    next_behavior_probabilities: Tensor | None = None
    """(B, T): μ of `next_actions`, or infinity where the sequence has ended; None if T = 1."""

    def gather_frames(self) -> Self:
        """With tensors in place of any `FrameReference`."""
        return self._replace(
            observations=map_parts(_gather, self.observations), next_observations=map_parts(_gather, self.next_observations)
        )

    @classmethod
    def from_samples(cls, samples: Any, gamma: float) -> Self:
        """From the result of any SB3 replay buffer's `sample`."""
        discounts = getattr(samples, "discounts", None)
        discounts = torch.full_like(samples.dones, gamma) if discounts is None else discounts
        return cls(samples.observations, samples.actions, samples.rewards, discounts, samples.dones, samples.next_observations)


def _gather(part: Tensor | FrameReference) -> Tensor:
    return part.gather() if isinstance(part, FrameReference) else part
