"""Noise that is a pure function of the run's key and a step's index, and so needs no saving. It is on the host."""

import math

import numpy as np
import torch
from torch import Tensor

from sb3_rac.networks.actors import NoiseSpec

_NUMBERS_PER_BLOCK = 2**15


class NoiseStream:
    """Generates many steps' noise at once, since most of the cost of a small sample is per call."""

    def __init__(self) -> None:
        self._block_key: tuple = ()
        self._steps: list[tuple[Tensor, ...]] = []

    def get_noise(self, key: int, index: int, spec: NoiseSpec | None) -> tuple[Tensor, ...]:
        if spec is None:
            return ()
        step_count = max(min(_NUMBERS_PER_BLOCK // math.prod(spec.shape), 256), 1)
        block, position = divmod(index, step_count)
        if self._block_key != (key, block, spec):
            self._block_key = (key, block, spec)
            uniform = np.random.default_rng([key, block]).random((step_count, *spec.shape), dtype=np.float32)
            self._steps = list(zip(*spec.transform(torch.from_numpy(uniform)), strict=True))
        return self._steps[position]
