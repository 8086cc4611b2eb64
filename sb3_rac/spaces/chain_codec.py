"""The codec of an action that is chosen one dimension after another."""

import math
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from sb3_rac.spaces.codecs import Array, BoxCodec, FiniteCodec, cast_like

MAX_CHAIN_LENGTH = 128
PREFIX_SIZE = 64
"""The length of the vector that tells a network the earlier choices. Saved weights depend on it."""


class ChainCodec(FiniteCodec):
    """The finite dimensions in order, and then any Box: cut into `bin_count` cells a dimension, or as one continuous step.

    Each step of the chain is a position, and each choice among finitely many a head. A canonical action is the finite
    dimensions' indices followed by the Box's canonical entries.
    """

    kind = "chain"
    prefix_size = PREFIX_SIZE
    first_choices: Tensor

    def __init__(self, space: spaces.Space, finite: FiniteCodec | None, box: BoxCodec | None, bin_count: int) -> None:
        finite_sizes, box_size = finite.sizes.tolist() if finite else [], box.size if box else 0
        sizes = np.array(finite_sizes + [bin_count] * (box_size if bin_count else 0))
        if len(sizes) > MAX_CHAIN_LENGTH:
            raise ValueError(
                f"An autoregressive head has a limit of {MAX_CHAIN_LENGTH} dimensions, but the action space has {len(sizes)}."
                + " Use policy_kwargs=dict(factored=True)." * (box is None)
            )
        super().__init__(space, sizes, np.zeros_like(sizes), factored=True)
        self.finite, self.box, self.bin_count = finite, box, bin_count
        self.finite_count, self.box_size = len(finite_sizes), box_size
        self.continuous_size = 0 if bin_count else box_size
        self.position_count = self.head_count + bool(self.continuous_size)
        self.critic_input_size, self.critic_output_size = PREFIX_SIZE + self.continuous_size, self.width
        self.mask_length, self.finite_entropy = (finite.mask_length, finite.finite_entropy) if finite else (0, 0.0)
        self.cell_entropy = box_size * math.log(2 / bin_count) if bin_count else 0.0
        """Turns the entropy of the cells into that of the density."""
        if box is not None:
            low = self.cell_entropy if bin_count else box.entropy_range[0]
            self.entropy_range = low, self.finite_entropy + box.entropy_range[1]
            bounds = [0] * self.finite_count + [-1] * box_size, [size - 1 for size in finite_sizes] + [1] * box_size
            self.canonical_space = spaces.Box(*np.float32(bounds))
        self.register_buffer("first_choices", torch.tensor(finite.starts if finite else []).long(), persistent=False)

    def get_layout(self) -> dict[str, Any]:
        return dict(factored=None, autoregressive=True, joint_mask=False, bin_count=self.bin_count)

    def decode_parts(self, actions: Array) -> list[Array]:
        indices, entries = actions[:, : self.finite_count], actions[:, self.finite_count :]
        parts = self.finite.decode_parts(cast_like(indices, np.zeros(0, np.int64))) if self.finite else []
        return parts + (self.box.decode_parts(entries) if self.box else [])

    def encode_parts(self, parts: list[np.ndarray]) -> np.ndarray:
        codecs = [codec for codec in (self.finite, self.box) if codec is not None]
        encoded = np.concatenate([codec.encode_parts([part]) for codec, part in zip(codecs, parts, strict=True)], axis=1)
        return encoded.astype(np.float32) if self.box else encoded

    def get_choices(self, actions: Tensor) -> Tensor:
        """Canonical actions → the (batch, heads) index of each choice."""
        indices = actions[:, : self.finite_count].long()
        if not self.bin_count:
            return indices
        cells = ((actions[:, self.finite_count :] + 1) * (self.bin_count / 2)).long().clamp(0, self.bin_count - 1)
        return torch.cat([indices, cells], dim=1)

    def build_actions(self, choices: Tensor, entries: Tensor | None) -> Tensor:
        """:param entries: the continuous step's action, or the position in [0, 1) within each chosen cell."""
        if entries is None:
            return choices
        if self.bin_count:  # strictly inside the cell, whatever the rounding
            entries = (choices[:, self.finite_count :] + 0.001 + 0.998 * entries) * (2 / self.bin_count) - 1
        return torch.cat([choices[:, : self.finite_count].float(), entries], dim=1)

    def to_output_indices(self, actions: Tensor) -> Tensor:
        return self.get_choices(actions) + self.head_offsets

    def get_legal(self, mask: Tensor | None, is_joint: bool | None = None) -> Tensor | None:
        if mask is not None and self.bin_count:
            mask = torch.cat([mask, mask.new_ones(mask.shape[0], self.box_size * self.bin_count)], dim=1)
        return super().get_legal(mask)

    def find_empty_rows(self, masks: np.ndarray) -> np.ndarray:
        assert self.finite is not None
        return self.finite.find_empty_rows(masks)
