"""Action codecs: conversion between an env's action space and the flat, zero-based form of networks and replay."""

import math
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from sb3_rac.parsing import to_numeric_array
from sb3_rac.spaces.nested_actions import ActionTree, require_float_box

MAX_OUTPUT_COUNT = 2**20
_BOUND_TOLERANCE = 1e-5

Array = Any  # a NumPy array, or a tensor in an exported graph


class ActionCodec(nn.Module, ABC):
    """What the rest of the package knows about an action space. A module, so that its tables follow the device."""

    kind: ClassVar[str]
    """The key under which the defaults, the actor and the objective for this codec are registered."""
    space: Any
    canonical_space: spaces.Space
    """The space of the actions in replay."""
    tree: ActionTree | None = None
    """For a Tuple or Dict. The codec itself then works on its flat parts."""
    factored: bool | None = None
    mask_length = 0
    """The number of entries in a flat action mask; 0 if the space takes no mask."""
    critic_input_size = 0
    critic_output_size = 1
    prefix_size, position_count = 0, 1
    box_size = continuous_size = 0
    """The number of free Box dimensions, and of those that are not binned."""
    finite_entropy = 0.0
    """The log of the number of finite actions."""
    entropy_range: tuple[float, float]

    def get_layout(self) -> dict[str, Any]:
        """The keywords with which `make_action_codec` gives this codec, whatever later defaults are."""
        return dict(factored=self.factored, autoregressive=False, joint_mask=False, bin_count=0)

    def decode(self, actions: np.ndarray) -> np.ndarray:
        """Canonical (batch, dimensions) → a batch of the env's actions."""
        parts = self.decode_parts(actions)
        return parts[0] if self.tree is None else self.tree.build_actions(parts)

    def encode(self, actions: Any) -> np.ndarray:
        """The inverse of `decode`, also for one action. Raises a ValueError that names the first row outside the space."""
        return self.encode_parts(
            [to_numeric_array("actions", actions)] if self.tree is None else self.tree.flatten_actions(actions)
        )

    @abstractmethod
    def decode_parts(self, actions: Array) -> list[Array]:
        """A batch of the finite part and one of the Box part, as far as they exist."""

    @abstractmethod
    def encode_parts(self, parts: list[np.ndarray]) -> np.ndarray:
        """The inverse of `decode_parts`."""

    @abstractmethod
    def sample_uniform(self, rng: np.random.Generator, legal: Tensor | None, count: int) -> tuple[np.ndarray, Any]:
        """Uniform canonical actions, and their probabilities if the space is finite."""

    @abstractmethod
    def select_values(self, values: Tensor, actions: Tensor) -> Tensor:
        """(critics, batch, outputs, ...) → the entries of canonical `actions`, (critics, batch, ...)."""

    def get_legal(self, mask: Tensor | None, is_joint: bool | None = None) -> Tensor | None:
        """(batch or 1, heads, width) booleans from a flat mask; None if every network output is a legal action."""
        return None


class BoxCodec(ActionCodec):
    """A Box, as its dimensions with `low < high`, flat and scaled to [−1, 1]."""

    kind = "box"

    def __init__(self, space: spaces.Box) -> None:
        super().__init__()
        require_float_box(space)
        self.space = space
        self._low, self._high = space.low.ravel(), space.high.ravel()
        self.free_indices = np.flatnonzero(self._low < self._high)
        if not len(self.free_indices):
            raise ValueError(f"action_space must have a dimension with low < high, got low={space.low}, high={space.high}.")
        self._sources = np.maximum(np.cumsum(self._low < self._high) - 1, 0)  # arbitrary where the radius is 0
        low, high = self._low.astype(np.float64), self._high.astype(np.float64)
        self._center, self._radius = low / 2 + high / 2, high / 2 - low / 2
        self.size = self.box_size = self.continuous_size = self.critic_input_size = len(self.free_indices)
        self.canonical_space = spaces.Box(-1, 1, (self.size,), np.float32)
        # A squashed dimension is at most nearly uniform on [−1, 1], and at least as wide as SB3's lowest log σ allows.
        self.entropy_range = (-18.0 * self.size, 0.68 * self.size)

    def decode_parts(self, actions: Array) -> list[Array]:
        low, high, center, radius, sources = _match_library(
            actions, self._low, self._high, self._center, self._radius, self._sources
        )
        scaled = cast_like(center + radius * (actions if self.size == len(self._low) else actions[:, sources]), self._low)
        library: Any = np if isinstance(actions, np.ndarray) else torch
        return [library.minimum(library.maximum(scaled, low), high).reshape(-1, *self.space.shape)]  # rounding can exceed them

    def encode_parts(self, parts: list[np.ndarray]) -> np.ndarray:
        flat, indices = _flatten_rows(parts[0], self.space, len(self._low)), self.free_indices
        tolerance = _BOUND_TOLERANCE * np.maximum(self._radius, np.abs(self._center))
        _require_rows(np.abs(flat - self._center) <= self._radius + tolerance, flat, self.space)
        return ((flat[:, indices] - self._center[indices]) / self._radius[indices]).clip(-1, 1).astype(np.float32)

    def sample_uniform(self, rng: np.random.Generator, legal: Tensor | None, count: int) -> tuple[np.ndarray, None]:
        return 2 * rng.random((count, self.size), dtype=np.float32) - 1, None

    def select_values(self, values: Tensor, actions: Tensor) -> Tensor:
        return values.squeeze(2)


class FiniteCodec(ActionCodec):
    """Discrete, MultiDiscrete or MultiBinary actions, as `head_count` choices among at most `width` each.

    A joint layout has one head over all combinations, in C order. A factored one has a head per dimension.
    A canonical action is one zero-based index per dimension, whatever the layout.
    """

    kind = "finite"
    factored: bool
    combinations: Tensor
    strides: Tensor
    mask_indices: Tensor
    output_exists: Tensor
    output_indices: Tensor
    head_offsets: Tensor

    def __init__(
        self, space: spaces.Space, sizes: np.ndarray, starts: np.ndarray, factored: bool, joint_mask: bool = False
    ) -> None:
        super().__init__()
        if not sizes.size:
            raise ValueError(f"action_space must have at least one dimension, got {space}.")
        self.space, self.sizes, self.starts = space, sizes.astype(np.int64), starts.astype(np.int64)
        combination_count = math.prod(self.sizes.tolist())
        self.factored, self.joint_mask = len(sizes) > 1 and factored, len(sizes) > 1 and joint_mask
        self.head_sizes: list[int] = self.sizes.tolist() if self.factored else [combination_count]
        self.head_count, self.width = len(self.head_sizes), max(self.head_sizes)
        self.critic_output_size = self.head_count * self.width
        if self.critic_output_size > MAX_OUTPUT_COUNT:
            hint = (
                " Use policy_kwargs=dict(autoregressive=True), or factored=True."
                if len(sizes) > 1 and not self.factored
                else ""
            )
            raise ValueError(f"{space} needs more than the limit of {MAX_OUTPUT_COUNT:,} network outputs.{hint}")
        self.is_joint, self.is_padded = self.head_count < len(sizes), min(self.head_sizes) < self.width
        self.finite_entropy = sum(map(math.log, self.head_sizes))
        self.entropy_range = (0, self.finite_entropy)
        self.mask_length = combination_count if self.joint_mask else int(self.sizes.sum())
        self.mask_offsets = np.cumsum(self.sizes) - self.sizes
        self.canonical_space = spaces.Discrete(combination_count) if len(sizes) == 1 else spaces.MultiDiscrete(self.sizes)

        choices = np.arange(self.width)
        exists = choices < np.array(self.head_sizes)[None, :, None]
        tables = {"output_exists": exists, "output_indices": np.flatnonzero(exists)}
        tables["head_offsets"] = np.arange(self.head_count) * self.width
        if self.is_joint:
            tables["strides"] = self.width // np.cumprod(self.sizes)
            tables["combinations"] = choices[:, None] // tables["strides"] % self.sizes
            tables["mask_indices"] = (tables["combinations"] + self.mask_offsets).T
        else:
            tables["mask_indices"] = (self.mask_offsets[:, None] + choices) * exists[0]
        for name, table in tables.items():
            self.register_buffer(name, torch.tensor(np.ascontiguousarray(table)), persistent=False)

    def get_layout(self) -> dict[str, Any]:
        return super().get_layout() | {"joint_mask": self.joint_mask}

    def decode_parts(self, actions: Array) -> list[Array]:
        (starts,) = _match_library(actions, self.starts)
        return [cast_like(actions + starts, np.zeros(0, self.space.dtype)).reshape(-1, *(self.space.shape or ()))]

    def encode_parts(self, parts: list[np.ndarray]) -> np.ndarray:
        flat = _flatten_rows(parts[0], self.space, len(self.sizes))
        indices = flat - self.starts
        _require_rows((indices >= 0) & (indices < self.sizes) & (indices == np.floor(indices)), flat, self.space)
        return indices.astype(np.int64)

    def sample_uniform(self, rng: np.random.Generator, legal: Tensor | None, count: int) -> tuple[np.ndarray, np.ndarray]:
        allowed = np.broadcast_to(True if legal is None else legal.cpu().numpy(), (count, self.head_count, self.width))
        legal_counts = allowed.sum(2, keepdims=True)
        choices = torch.as_tensor((allowed.cumsum(2) <= rng.integers(legal_counts)).sum(2), device=self.head_offsets.device)
        return self.to_actions(choices).cpu().numpy(), (1 / legal_counts).prod((1, 2))

    def select_values(self, values: Tensor, actions: Tensor) -> Tensor:
        # With several heads, Q is the sum of one entry per head.
        indices = self.to_output_indices(actions)[(..., *[None] * (values.ndim - 3))]
        return values.gather(2, indices.expand(len(values), -1, -1, *values.shape[3:])).sum(2)

    def select_probabilities(self, probabilities: Tensor, actions: Tensor) -> Tensor:
        """(batch, outputs) → the probabilities of canonical `actions`, (batch,)."""
        return probabilities.gather(1, self.to_output_indices(actions)).prod(1)

    def get_legal(self, mask: Tensor | None, is_joint: bool | None = None) -> Tensor | None:
        if mask is None:
            return self.output_exists if self.is_padded else None
        if self.joint_mask if is_joint is None else is_joint:
            return mask[:, None]
        if self.is_joint:
            return mask[:, self.mask_indices].all(1, keepdim=True)
        if self.is_padded:
            return mask[:, self.mask_indices] & self.output_exists
        return mask.reshape(-1, self.head_count, self.width)

    def to_actions(self, choices: Tensor) -> Tensor:
        """One choice per head → canonical actions."""
        return self.combinations[choices[:, 0]] if self.is_joint else choices

    def to_output_indices(self, actions: Tensor) -> Tensor:
        """Canonical actions → (batch, heads) indices into the flat network outputs."""
        if self.is_joint:
            return (actions.long() * self.strides).sum(1, keepdim=True)
        return actions.long() + self.head_offsets if self.factored else actions.long()

    def remove_padding(self, values: Tensor) -> Tensor:
        """(batch, heads, width) or (batch, outputs) → (batch, Σ head sizes)."""
        return values.flatten(1)[:, self.output_indices] if self.is_padded else values.flatten(1)

    def find_empty_rows(self, masks: np.ndarray) -> np.ndarray:
        """For each flat mask, whether some dimension has no legal choice."""
        return ~(masks.any(1) if self.joint_mask else np.logical_or.reduceat(masks, self.mask_offsets, axis=1).all(1))


def _flatten_rows(actions: np.ndarray, space: Any, size: int) -> np.ndarray:
    """(rows, size), from one action or a batch. The entries of each may be flat."""
    shapes = {space.shape, (size,), *[()] * (size == 1)}
    if not shapes & {actions.shape, actions.shape[1:]}:
        raise ValueError(f"actions have the shape {actions.shape}, which does not fit {space}.")
    return actions.reshape(-1, size)


def _require_rows(is_valid: np.ndarray, actions: np.ndarray, space: spaces.Space) -> None:
    if not is_valid.all():
        row = int(is_valid.all(1).argmin())
        raise ValueError(f"actions: row {row} is {actions[row].tolist()}, which is outside {space}.")


def _match_library(array: Array, *constants: np.ndarray) -> tuple[Array, ...]:
    return constants if isinstance(array, np.ndarray) else tuple(map(torch.tensor, constants))


def cast_like(array: Array, example: np.ndarray) -> Array:
    return (
        array.astype(example.dtype) if isinstance(array, np.ndarray) else array.to(torch.from_numpy(example[:0].copy()).dtype)
    )
