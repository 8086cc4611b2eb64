"""How the critics' last layer represents Q. Shapes use E critics, B rows, V values a row, and A atoms."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from sb3_rac.networks.layers import EnsembleLinear

SUPPORT_RADIUS = 5.0
"""A categorical critic's atoms span plus and minus this many units of the value scale."""
_MAX_AMPLIFIED_GAP = 1.0
"""In the same units. Larger gaps are clear without amplification, which would only make them slower to learn."""


class ValueHead(nn.Module, ABC):
    """With `advantage_scale`, a prediction is a shared last output plus that multiple of the others.

    Actions differ by far less than states do, and at full scale one optimizer step moves an output by more than that.
    """

    atom_count = 0

    def __init__(self, value_count: int, advantage_scale: float | None) -> None:
        super().__init__()
        self.value_count, self.advantage_scale = value_count, advantage_scale

    @property
    def output_size(self) -> int:
        return (self.value_count + bool(self.advantage_scale)) * (self.atom_count or 1)

    def _add_shared_output(self, outputs: Tensor) -> Tensor:
        if not self.advantage_scale:
            return outputs
        advantages, shared = outputs.split([self.value_count, 1], dim=2)
        return torch.add(shared, advantages, alpha=self.advantage_scale)

    @abstractmethod
    def get_predictions(self, outputs: Tensor) -> Tensor:
        """(E, B, output_size) → what the loss reads, (E, B, V, ...)."""

    @abstractmethod
    def get_values(self, predictions: Tensor) -> Tensor:
        """Q as (E, B, V)."""

    @abstractmethod
    def multiply_values(self, output_layer: EnsembleLinear, factor: Tensor) -> None:
        """Change the layer in place so that every Q is multiplied by `factor`, if the representation allows it."""


class ScalarHead(ValueHead):
    """A prediction is Q itself.

    With `advantage_learning` α, the outputs learn the small gaps to the best of `width` actions at 1/(1 − α) times their
    size (Baird, 1993; Bellemare et al., 2016). That is undone here, so Q keeps its fixed point, with less noise in its gaps.
    """

    def __init__(self, value_count: int, advantage_scale: float | None, advantage_learning: float, width: int) -> None:
        super().__init__(value_count, advantage_scale)
        self.advantage_learning, self.width = advantage_learning, width

    def get_predictions(self, outputs: Tensor) -> Tensor:
        values = self._add_shared_output(outputs)
        if not self.advantage_learning:
            return values
        by_head = values.detach().unflatten(2, (-1, self.width))  # illegal actions count, since Q must not depend on a mask
        gaps = (by_head.amax(3, keepdim=True) - by_head).clamp(max=_MAX_AMPLIFIED_GAP)
        return torch.add(values, gaps.flatten(2), alpha=self.advantage_learning)

    def get_values(self, predictions: Tensor) -> Tensor:
        return predictions

    def multiply_values(self, output_layer: EnsembleLinear, factor: Tensor) -> None:
        for parameter in output_layer.parameters():
            parameter.mul_(factor)


class CategoricalHead(ValueHead):
    """A prediction is the logits of a distribution over evenly spaced atoms, whose mean is Q."""

    atoms: Tensor

    def __init__(self, value_count: int, advantage_scale: float | None, atom_count: int) -> None:
        super().__init__(value_count, advantage_scale)
        self.atom_count = atom_count
        self.register_buffer("atoms", torch.linspace(-SUPPORT_RADIUS, SUPPORT_RADIUS, atom_count), persistent=False)

    def get_predictions(self, outputs: Tensor) -> Tensor:
        return self._add_shared_output(outputs.unflatten(2, (-1, self.atom_count)))

    def get_values(self, predictions: Tensor) -> Tensor:
        return (predictions.softmax(-1) * self.atoms).sum(-1)

    def multiply_values(self, output_layer: EnsembleLinear, factor: Tensor) -> None:
        """The atoms move with the value scale, and training corrects the difference."""
