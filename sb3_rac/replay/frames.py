"""Storage that holds each observation, and each frame of a stack, once."""

import math
from functools import cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

_MIN_FRAME_BYTES = 64  # below this, the ids of a frame cost more than sharing it saves


class FrameStore:
    """The observation and next observation of each transition in a ring, as ids into a pool of frames.

    An observation is cut along its stacking axis. A frame shares its id with an equal one in its transition, or in the
    same env's previous next observation. Only the bytes decide, so images that are not stacks are restored exactly too.
    """

    written_ids: list[np.ndarray] | None = None
    """If a list, it collects the ids whose frames change."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike, slot_count: int, n_envs: int) -> None:
        self.shape, self.dtype, self.n_envs = shape, np.dtype(dtype), n_envs
        self.channels_last = len(shape) > 2 and shape[-1] < shape[0]
        byte_count = math.prod(shape) * self.dtype.itemsize
        n_frames = 1 if len(shape) < 2 else shape[-1] if self.channels_last else shape[0]
        self.n_frames = n_frames if byte_count >= _MIN_FRAME_BYTES * n_frames else 1
        self.frame_bytes = byte_count // self.n_frames
        self.n_rows, self.n_used = slot_count * n_envs, 0
        self.ids = np.zeros((0, 2, self.n_frames), np.int32 if 4 * self.n_frames * self.n_rows < 2**31 else np.int64)
        self.pool = bytearray()  # grows in place, so memory follows what is really stored
        self.free_ids: list[int] = []

    def get_state(self) -> dict[str, Any]:
        """Plain data, without the unused rows. Its keys are part of the file format."""
        return {name: value for name, value in vars(self).items() if name != "written_ids"} | {"ids": self.ids[: self.n_used]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        store = cls.__new__(cls)
        vars(store).update(state)
        if store.n_used:
            store._allocate_ids()
            store.ids[: store.n_used] = state["ids"]
        return store

    def _allocate_ids(self) -> None:
        self.ids = np.zeros((self.n_rows, 2, self.n_frames), self.ids.dtype)

    @property
    def row_bytes(self) -> int:
        """What a transition costs besides its frames."""
        return 2 * self.n_frames * self.ids.itemsize

    def view_frames(self, dtype: DTypeLike) -> np.ndarray:
        """The pool, which cannot grow while the result is referenced."""
        return np.frombuffer(self.pool, dtype).reshape(-1, self.frame_bytes // np.dtype(dtype).itemsize)

    def put(self, slot: int, observations: np.ndarray, next_observations: np.ndarray, overwrite: bool) -> np.ndarray:
        """Store one transition per env. Returns, for each, whether it starts where the previous one ended."""
        is_first, count = not self.n_used, self.n_frames
        if is_first:
            self._allocate_ids()
        self.n_used = max(self.n_used, (slot + 1) * self.n_envs)
        table = self.ids.reshape(-1, self.n_envs, 2 * count)
        frames, next_frames = self._to_words(observations), self._to_words(next_observations)
        previous_ids = table[slot - 1, :, count:].copy()
        previous = ~frames if is_first else self.view_frames(frames.dtype)[previous_ids]
        if count > 1:
            ids = self._store_stacks(np.concatenate([previous, frames, next_frames], axis=1), previous_ids, is_first)
            continues = (ids[:, :count] == previous_ids).all(1) & (not is_first)
        else:
            continues = (previous == frames).all((1, 2))
            ids = np.concatenate([previous_ids, self._store(next_frames[:, 0])[:, None]], axis=1)
            if not continues.all():
                ids[~continues, 0] = self._store(frames[~continues, 0])
        replaced = table[slot].copy() if overwrite else None
        table[slot] = ids
        if replaced is not None:
            # A frame is used by an unbroken run of transitions, so only the next oldest can still need it.
            is_needed = (replaced[:, :, None] == table[(slot + 1) % len(table), :, None]).any(2)
            self.free_ids += set(replaced[~is_needed].tolist())
        return continues

    def extend(self, slot: int, observations: np.ndarray, next_observations: np.ndarray) -> np.ndarray:
        """`put` for (slots, envs, ...) arrays, into unused slots."""
        if self.n_frames > 1 or len(observations) == 1:
            pairs = enumerate(zip(observations, next_observations, strict=True), start=slot)
            return np.array([self.put(index, *pair, overwrite=False) for index, pair in pairs])
        continues = np.empty(observations.shape[:2], bool)
        continues[0] = self.put(slot, observations[0], next_observations[0], overwrite=False)
        frames, next_frames = (
            self._to_words(each).reshape(*continues.shape, -1) for each in (observations, next_observations)
        )
        continues[1:] = (frames[1:] == next_frames[:-1]).all(2)
        ids = self.ids.reshape(-1, self.n_envs, 2)[slot : slot + len(frames)]
        ids[1:, :, 1] = self._store(next_frames[1:].reshape(-1, frames.shape[-1])).reshape(-1, self.n_envs)
        ids[1:, :, 0] = ids[:-1, :, 1]
        ids[1:, :, 0][~continues[1:]] = self._store(frames[1:][~continues[1:]])
        self.n_used = (slot + len(frames)) * self.n_envs
        return continues

    def get_ids(self, row_indices: np.ndarray, is_next: bool) -> np.ndarray:
        return self.ids.take(row_indices, axis=0)[:, int(is_next)]

    def get(self, row_indices: np.ndarray, is_next: bool) -> np.ndarray:
        """The observations of the given rows, or with `is_next` their next observations."""
        return self.assemble(self.view_frames(self.dtype).take(self.get_ids(row_indices, is_next), axis=0))

    def assemble(self, frames: Any) -> Any:
        """(rows, frames, entries) → observations, for an array or a tensor."""
        if self.channels_last:
            frames = frames.reshape(len(frames), self.shape[-1], -1).swapaxes(1, 2)
        return frames.reshape(len(frames), *self.shape)

    def _to_words(self, observations: np.ndarray) -> np.ndarray:
        """(rows, frames, words), in the widest unsigned integers, whose equality is that of the bytes."""
        batch = np.asarray(observations, self.dtype).reshape(-1, *self.shape)
        batch = np.ascontiguousarray(np.moveaxis(batch, -1, 1) if self.channels_last else batch)
        return batch.reshape(len(batch), self.n_frames, -1).view(f"u{math.gcd(self.frame_bytes, 8)}")

    def _store_stacks(self, window: np.ndarray, previous_ids: np.ndarray, is_first: bool) -> np.ndarray:
        """The ids of all but the first third of `window`, which is the previous next observation."""
        count, envs = self.n_frames, np.arange(self.n_envs)[:, None]
        hashes = np.einsum("efw,w->ef", window, _get_hash_weights(window.shape[2]), dtype=np.uint64)
        is_candidate = hashes[:, count:, None] == hashes[:, None]
        is_candidate[..., :count] &= not is_first
        sources, frames = is_candidate.argmax(2), window[:, count:]
        is_new = (sources == np.arange(count, 3 * count)) | (window[envs, sources] != frames).any(2)
        ids = np.concatenate([previous_ids] * 3, axis=1)
        ids[:, count:][is_new] = self._store(frames[is_new])
        return np.where(is_new, ids[:, count:], ids[envs, sources])

    def _store(self, frames: np.ndarray) -> np.ndarray:
        """New ids for (count, words) frames."""
        start, reused_count = len(self.pool) // self.frame_bytes, min(len(frames), len(self.free_ids))
        ids = np.arange(start - reused_count, start - reused_count + len(frames))
        if reused_count:
            ids[:reused_count] = self.free_ids[-reused_count:]
            del self.free_ids[-reused_count:]
            self.view_frames(frames.dtype)[ids[:reused_count]] = frames[:reused_count]
        self.pool += frames[reused_count:].tobytes()
        if self.written_ids is not None:
            self.written_ids.append(ids)
        return ids


@cache
def _get_hash_weights(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2**64, size=count, dtype=np.uint64) | np.uint64(1)
