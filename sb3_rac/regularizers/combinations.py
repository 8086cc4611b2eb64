"""Positive sums and pointwise minima, which are regularizers again."""

from functools import reduce

import torch
from torch import Tensor

from sb3_rac.regularizers.base import Regularizer
from sb3_rac.regularizers.families import format_number, parse_positive


class Combination(Regularizer):
    def __init__(self, *terms: Regularizer) -> None:
        if not terms or not all(isinstance(term, Regularizer) for term in terms):
            raise ValueError(f"{type(self).__name__} combines one or more Regularizer objects, but got {terms!r}.")
        self.terms = terms

    def check(self) -> None:
        for term in self.terms:
            term.check()

    @property
    def is_built_in(self) -> bool:
        return super().is_built_in and all(term.is_built_in for term in self.terms)

    def _format_label(self) -> str:
        return self._format_spec()


class Sum(Combination):
    """Σ weight × φ, from (weight, regularizer) pairs."""

    weights: list[float]

    def __init__(self, *weighted: tuple[float, Regularizer]) -> None:
        flat: list[tuple[float, Regularizer]] = []
        for weight, term in weighted:
            inner = zip(term.weights, term.terms, strict=True) if type(term) is Sum else [(1.0, term)]
            flat += [(weight * inner_weight, inner_term) for inner_weight, inner_term in inner]
        super().__init__(*(term for _, term in flat))
        self.weights = [parse_positive("A regularizer's weight", weight) for weight, _ in flat]

    def phi(self, p: Tensor) -> Tensor:
        return self._combine([term.phi(p) for term in self.terms])

    def continued_phi(self, log_x: Tensor) -> Tensor:
        return self._combine([term.continued_phi(log_x) for term in self.terms])

    def _combine(self, values: list[Tensor]) -> Tensor:
        return reduce(torch.add, (weight * value for weight, value in zip(self.weights, values, strict=True)))

    def _get_power_form(self) -> tuple[float, float] | None:
        forms = [form for term in self.terms if (form := term.power_form)]
        if len(forms) < len(self.terms) or len({q for q, _ in forms}) > 1:
            return None
        return forms[0][0], sum(weight * k for weight, (_, k) in zip(self.weights, forms, strict=True))

    def _format_spec(self) -> str:
        return " + ".join(
            str(term) if weight == 1 else f"{format_number(weight)}*{term}"
            for weight, term in zip(self.weights, self.terms, strict=True)
        )


class Min(Combination):
    """The pointwise minimum of its terms."""

    def phi(self, p: Tensor) -> Tensor:
        return reduce(torch.minimum, (term.phi(p) for term in self.terms))

    def continued_phi(self, log_x: Tensor) -> Tensor:
        return reduce(torch.minimum, (term.continued_phi(log_x) for term in self.terms))

    def _format_spec(self) -> str:
        return f"min({', '.join(map(str, self.terms))})"
