"""RAC's default replay buffer."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.buffers import BaseBuffer, NStepReplayBuffer
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_rac.formats.files import FORMAT_VERSION, require_known_format
from sb3_rac.formats.migrations import migrate_replay_state
from sb3_rac.objectives.returns import compute_n_step_rewards
from sb3_rac.replay.batch import Batch
from sb3_rac.replay.device_frames import DeviceFrames, FrameReference, copy_to_device
from sb3_rac.replay.frames import FrameStore
from sb3_rac.replay.memory import get_memory_limit
from sb3_rac.spaces.actions import supports_masks
from sb3_rac.spaces.masks import MASK_KEY
from sb3_rac.spaces.observations import get_parts, map_parts

_ARRAY_NAMES = ("actions", "rewards", "dones", "timeouts", "successors", "behavior_probabilities")
_SLOTS_BEFORE_FORECAST = 1000


class Transitions(NamedTuple):
    """Arrays with one row per transition, in the form that replay stores."""

    observations: Any
    actions: np.ndarray
    rewards: np.ndarray
    next_observations: Any
    terminated: np.ndarray
    truncated: np.ndarray


class CompactReplayBuffer(NStepReplayBuffer):
    """Stores each observation and stacked frame once, and serves Dict observations, n-step returns and sequences.

    It allocates on the first `add`. `n_steps` and `gamma` are read when sampling, so they may change at any time.
    A row index is slot × n_envs + env.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        BaseBuffer.__init__(self, max(buffer_size // n_envs, 1), observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = False  # SB3's option loses data, and would save nothing here
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self.rng = np.random.default_rng(np.random.randint(2**31))
        self._mask_key = MASK_KEY if supports_masks(action_space) else None  # a hybrid action's mask is stored as it is
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._stores = {
            key: FrameStore(part.shape or (1,), bool if self._is_mask(key) else part.dtype, self.buffer_size, self.n_envs)
            for key, part in get_parts(self.observation_space).items()
        }
        self._allocate(0)
        self._unfinished = np.zeros(self.n_envs, bool)
        self._device_frames: dict[tuple[str | None, torch.device], DeviceFrames | None] = {}

    def _is_mask(self, key: str | None) -> bool:
        return key is not None and key == self._mask_key

    def _allocate(self, slot_count: int) -> None:
        shape, is_float = (slot_count, self.n_envs), isinstance(self.action_space, spaces.Box)
        self.actions = np.zeros((*shape, self.action_dim), np.float32 if is_float else np.int64)
        self.rewards, self.dones, self.timeouts, self.behavior_probabilities = (np.zeros(shape, np.float32) for _ in range(4))
        # The row that continues each transition's episode, or its own row if none does.
        self.successors = np.zeros(slot_count * self.n_envs, np.int64)

    def add(
        self, obs: Any, next_obs: Any, action: np.ndarray, reward: np.ndarray, done: np.ndarray, infos: list[dict]
    ) -> None:
        if not self.full and self.pos in (0, _SLOTS_BEFORE_FORECAST):
            self._require_memory()
            if self.pos == 0:
                self._allocate(self.buffer_size)
        slot = self.pos
        self.actions[slot] = np.reshape(action, (self.n_envs, self.action_dim))
        self.rewards[slot], self.dones[slot], self.behavior_probabilities[slot] = reward, done, 1
        self.timeouts[slot] = 0
        for index in self.dones[slot].nonzero()[0].tolist() if self.handle_timeout_termination else ():
            self.timeouts[slot, index] = bool(infos[index].get("TimeLimit.truncated"))
        is_linked = self._unfinished
        for key, store in self._stores.items():
            is_linked = is_linked & store.put(slot, *self._select_part(key, obs, next_obs), overwrite=self.full)
        self._link_rows(slot, is_linked)
        self._unfinished = self.dones[slot] == 0
        self._advance(1)

    def extend(self, transitions: Transitions) -> None:
        """Add transitions in their order, with an equal share for each env's column. Refuses to overwrite any row.

        If the envs do not divide their number, the first few are stored twice.
        """
        count, free_count = len(transitions.rewards), (self.buffer_size - self.size()) * self.n_envs
        if count > free_count:
            raise ValueError(
                f"The replay buffer has space for {free_count:,} more transitions, but got {count:,}. "
                f"Use buffer_size={(self.size() + 1) * self.n_envs + count:_} or more."
            )
        if self.pos == 0:
            self._require_memory()
            self._allocate(self.buffer_size)
        slot_count = -(-count // self.n_envs)
        order = np.arange(slot_count * self.n_envs).reshape(self.n_envs, slot_count).T % count
        slots = slice(self.pos, self.pos + slot_count)
        terminated, truncated = transitions.terminated[order], transitions.truncated[order]
        self.actions[slots], self.rewards[slots] = transitions.actions[order], transitions.rewards[order]
        self.dones[slots], self.behavior_probabilities[slots] = terminated | truncated, 1
        self.timeouts[slots] = truncated & ~terminated & self.handle_timeout_termination
        is_linked = np.zeros(order.shape, bool)
        is_linked[1:] = ~(terminated | truncated)[:-1] & (order[1:] > 0)
        for key, store in self._stores.items():
            pair = self._select_part(key, transitions.observations, transitions.next_observations)
            # With one env the order is the given one, and a copy of the observations is not needed.
            is_linked &= store.extend(self.pos, *(part[:, None] if self.n_envs == 1 else part[order] for part in pair))
        self._link_rows(self.pos, is_linked.ravel())
        self.end_episodes()
        self._advance(slot_count)

    def _select_part(self, key: str | None, obs: Any, next_obs: Any) -> tuple[Any, Any]:
        pair = (obs, next_obs) if key is None else (obs[key], next_obs[key])
        return (np.greater(pair[0], 0), np.greater(pair[1], 0)) if self._is_mask(key) else pair

    def _link_rows(self, slot: int, is_linked: np.ndarray) -> None:
        """`is_linked` tells, for each new row from `slot` on, whether it continues the same env's previous row."""
        start = slot * self.n_envs
        self.successors[start : start + len(is_linked)] = rows = np.arange(start, start + len(is_linked))
        if self.buffer_size > 1:
            linked = rows[is_linked]
            self.successors[linked - self.n_envs] = linked

    def _advance(self, slot_count: int) -> None:
        self.pos = (self.pos + slot_count) % self.buffer_size
        self.full = self.full or self.pos == 0

    def set_behavior_probabilities(self, probabilities: np.ndarray) -> None:
        """Record μ(a|s) of the actions added last. Without this call it is 1, which gives Tree Backup returns."""
        self.behavior_probabilities[self.pos - 1] = np.maximum(probabilities.ravel(), 1e-37)

    def end_episodes(self, is_selected: np.ndarray | bool = True) -> None:
        """Keep multi-step returns from continuing into whatever is added next, for all envs or the selected ones."""
        self._unfinished = self._unfinished & np.logical_not(is_selected)

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        return self._get_samples(self._sample_row_indices(batch_size), env)

    def sample_batch(self, batch_size: int, env: VecNormalize | None, as_sequences: bool) -> Batch:
        """The update's input, on the host. With `as_sequences`, it has each of the `n_steps` steps, as Retrace needs."""
        row_indices = self._sample_row_indices(batch_size)
        if not as_sequences or self.n_steps == 1:
            last_indices, rewards, discounts = self._sum_rewards(row_indices, env)
            steps, sequences = last_indices[:, None], []
        else:
            chain = self._follow_episodes(row_indices, self.n_steps + 1)
            chain[:, -1] = chain[:, -2]
            steps, next_steps = chain[:, :-1], chain[:, 1:]
            rewards, discounts = self._normalize_reward(self.rewards.take(steps), env), np.full(steps.shape, self.gamma, "f4")
            probabilities = np.where(steps == next_steps, np.float32(np.inf), self.behavior_probabilities.take(next_steps))
            sequences = [self._get_actions(next_steps.ravel()), probabilities]
        return Batch(
            self._refer_to_observations(row_indices, False, env),
            torch.from_numpy(self._get_actions(row_indices)),
            torch.from_numpy(rewards),
            torch.from_numpy(discounts),
            torch.from_numpy(self._get_terminated(steps)),
            self._refer_to_observations(steps.ravel(), True, env),
            *map(torch.from_numpy, sequences),
        )

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        last_indices, rewards, discounts = self._sum_rewards(batch_inds, env)
        samples = (
            self._normalize_obs(self.get_observations(batch_inds), env),
            self._get_actions(batch_inds),
            self._normalize_obs(self.get_observations(last_indices, is_next=True), env),
            self._get_terminated(last_indices[:, None]),
            rewards,
            discounts,
        )
        samples_class: Any = ReplayBufferSamples if None in self._stores else DictReplayBufferSamples
        return samples_class(*(map_parts(lambda part: torch.from_numpy(part).to(self.device), each) for each in samples))

    def _sum_rewards(self, row_indices: np.ndarray, env: VecNormalize | None) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The last row of each n-step return, its rewards and its discount."""
        chain = self._follow_episodes(row_indices, self.n_steps)
        rewards = self._normalize_reward(self.rewards.take(chain), env)
        if self.n_steps == 1:
            return row_indices, rewards, np.full(chain.shape, self.gamma, np.float32)
        return chain[:, -1], *compute_n_step_rewards(rewards, np.diff(chain, prepend=-1) != 0, self.gamma)

    def _refer_to_observations(self, row_indices: np.ndarray, is_next: bool, env: VecNormalize | None) -> Any:
        """Tensors, or references where the device has the frames."""
        if env is not None and env.norm_obs:
            return map_parts(torch.from_numpy, self._normalize_obs(self.get_observations(row_indices, is_next), env))
        parts: dict[str | None, Any] = {}
        for key, store in self._stores.items():
            frames = self._device_frames.get((key, self.device))
            if (key, self.device) not in self._device_frames or (frames is not None and not frames.synchronize()):
                frames = self._device_frames[key, self.device] = copy_to_device(store, self.device)
            if frames is None:
                parts[key] = torch.from_numpy(store.get(row_indices, is_next))
            else:
                parts[key] = FrameReference(frames, torch.from_numpy(store.get_ids(row_indices, is_next)))
        return parts.get(None, parts)

    def _sample_row_indices(self, batch_size: int) -> np.ndarray:
        if self.size() == 0:
            raise ValueError("Cannot sample from an empty replay buffer: collect some steps with learn() first.")
        return (self.rng.random(batch_size) * (self.size() * self.n_envs)).astype(np.intp)  # a third of `integers`' time

    def _follow_episodes(self, row_indices: np.ndarray, length: int) -> np.ndarray:
        """(batch, length) row indices. The last stored row of an episode repeats."""
        chain = np.empty((len(row_indices), length), np.intp)
        chain[:, 0] = row_indices
        for step in range(1, length):
            chain[:, step] = row_indices = self.successors.take(row_indices)
        return chain

    def get_observations(self, row_indices: np.ndarray, is_next: bool = False) -> Any:
        parts = {key: store.get(row_indices, is_next) for key, store in self._stores.items()}
        return parts.get(None, parts)

    def _get_actions(self, row_indices: np.ndarray) -> np.ndarray:
        return self.actions.reshape(-1, self.action_dim).take(row_indices, axis=0)

    def _get_terminated(self, row_indices: np.ndarray) -> np.ndarray:
        return self.dones.take(row_indices) * (1 - self.timeouts.take(row_indices))

    @property
    def observations(self) -> Any:  # type: ignore[override]
        """A read-only copy shaped (slots, envs, ...) as in SB3's buffers."""
        return self._copy_observations(is_next=False)

    @property
    def next_observations(self) -> Any:  # type: ignore[override]
        return self._copy_observations(is_next=True)

    def _copy_observations(self, is_next: bool) -> Any:
        parts = {}
        for key, store in self._stores.items():
            parts[key] = np.zeros((self.buffer_size, self.n_envs, *store.shape), store.dtype)
            if self.size():
                stored = store.get(np.arange(self.size() * self.n_envs), is_next)
                parts[key][: self.size()] = stored.reshape(self.size(), self.n_envs, *store.shape)
            parts[key].flags.writeable = False
        return parts.get(None, parts)

    @property
    def nbytes(self) -> int:
        """The memory that the stored transitions take."""
        return sum(len(store.pool) for store in self._stores.values()) + self.size() * self.n_envs * self._get_row_bytes()

    def _get_row_bytes(self) -> int:
        scalars = 4 * self.rewards.itemsize + self.successors.itemsize + self.action_dim * self.actions.itemsize
        return scalars + sum(store.row_bytes for store in self._stores.values())

    def _require_memory(self) -> None:
        """Refuse a size that would exhaust memory later: first from a lower bound, then from the measured rate."""
        frame_bytes = sum(store.frame_bytes for key, store in self._stores.items() if not self._is_mask(key))
        row_bytes = self.nbytes / (self.pos * self.n_envs) if self.pos else self._get_row_bytes() + frame_bytes
        required, limit = row_bytes * self.buffer_size * self.n_envs, get_memory_limit()
        if required > limit:
            raise ValueError(
                f"buffer_size={self.buffer_size * self.n_envs:,} needs at least {required / 1e9:,.1f} GB, but this process "
                f"may use {limit / 1e9:.1f} GB of memory. Use a buffer_size well below {int(limit / row_bytes):,}."
            )

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = vars(self) | {"format_version": FORMAT_VERSION, "device": torch.device("cpu")}
        state |= {name: state[name][: self.size() * (self.n_envs if name == "successors" else 1)] for name in _ARRAY_NAMES}
        del state["_device_frames"]
        state["_stores"] = {key: store.get_state() for key, store in self._stores.items()}
        return state | {"checksum": _compute_checksum(state)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        require_known_format(state.get("format_version"), "This replay buffer")
        state = migrate_replay_state(state)
        if state.pop("checksum") != _compute_checksum(state):
            raise ValueError("This replay buffer is damaged: its contents do not match their checksum.")
        vars(self).update(state, _stores={key: FrameStore.from_state(store) for key, store in state["_stores"].items()})
        self._unfinished, self._device_frames = np.array(self._unfinished, bool), {}
        if self.pos > 0 and not self.full:
            self._allocate(self.buffer_size)
            for name in _ARRAY_NAMES:
                getattr(self, name)[: len(state[name])] = state[name]


def _compute_checksum(state: dict[str, Any]) -> int:
    parts = [state[name] for name in _ARRAY_NAMES[:-1]]
    for store in state["_stores"].values():
        parts += [store["pool"], store["ids"], np.array(store["free_ids"], np.int64)]
    checksum = state["pos"]
    for part in (*parts, state[_ARRAY_NAMES[-1]]):
        checksum = zlib.crc32(part, checksum)
    return checksum
