"""The four families of the paper."""

import math

import torch
from torch import Tensor

from sb3_rac.parsing import Number
from sb3_rac.regularizers.base import Regularizer

# Far beyond real use, and small enough that no product of a parameter and a score overflows float32.
SMALLEST_PARAMETER, LARGEST_PARAMETER = 1e-12, 1e12
LARGEST_POWER = 100
parse_positive = Number(SMALLEST_PARAMETER, LARGEST_PARAMETER)


def format_number(value: float) -> str:
    return repr(value).removesuffix(".0")


def _format_call(name: str, **given_and_default: tuple[float, float]) -> str:
    changed = [f"{key}={format_number(value)}" for key, (value, default) in given_and_default.items() if value != default]
    return f"{name}({', '.join(changed)})" if changed else name


class Shannon(Regularizer):
    """φ(x) = −log x, which gives softmax and SAC."""

    def phi(self, p: Tensor) -> Tensor:
        return -torch.log(p)

    def _get_power_form(self) -> tuple[float, float]:
        return 1, 1

    def _format_spec(self) -> str:
        return "shannon"


class Tsallis(Regularizer):
    """φ(x) = k/(q − 1) (1 − x^(q−1)). The default gives sparsemax, and k = 1/q gives q-entmax."""

    def __init__(self, q: float = 2, k: float = 0.5) -> None:
        self.q = Number(SMALLEST_PARAMETER, LARGEST_POWER)("tsallis: q", q)
        self.k = parse_positive("tsallis: k", k)

    def phi(self, p: Tensor) -> Tensor:
        power = self.q - 1
        if power == 0:
            return -self.k * torch.log(p)
        if power == 1:
            return torch.rsub(p, self.k, alpha=self.k)
        if abs(power) < 0.1:  # 1 − x^power would cancel
            return -self.k / power * torch.expm1(power * torch.log(p))
        return self.k / power * (1 - p**power)

    def _get_power_form(self) -> tuple[float, float]:
        return self.q, self.k

    def _format_spec(self) -> str:
        return _format_call("tsallis", q=(self.q, 2), k=(self.k, 0.5))


class Exp(Regularizer):
    """φ(x) = q − x^k q^x."""

    def __init__(self, q: float = math.e, k: float = 0) -> None:
        self.q = Number(1, LARGEST_PARAMETER)("exp: q", q)
        self.k = Number(0, LARGEST_POWER)("exp: k", k)
        if math.log(q) + k < 1e-6:
            raise ValueError("exp: q = 1 with k = 0 makes phi zero everywhere; raise q or k.")

    def phi(self, p: Tensor) -> Tensor:
        growth = torch.exp(p * math.log(self.q))
        return self.q - (growth * p**self.k if self.k else growth)

    def _get_power_form(self) -> tuple[float, float] | None:
        return (self.k + 1, self.k) if self.q == 1 else None

    def _format_spec(self) -> str:
        return _format_call("exp", q=(self.q, math.e), k=(self.k, 0))


class Cos(Regularizer):
    """φ(x) = cos θx − cos θ."""

    def __init__(self, theta: float = math.pi / 2) -> None:
        # 1.5708 is how people type π/2.
        self.theta = min(Number(SMALLEST_PARAMETER, 1.5708)("cos: theta", theta), math.pi / 2)

    def phi(self, p: Tensor) -> Tensor:
        # The same difference of cosines, without its cancellation at a small θ.
        return 2 * (math.sin(self.theta / 2) ** 2 - torch.sin(p * (self.theta / 2)).square())

    def _format_spec(self) -> str:
        return _format_call("cos", theta=(self.theta, math.pi / 2))
