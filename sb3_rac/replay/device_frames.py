"""A copy of a frame pool on the training device, from which the update gathers its own observations."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_rac.replay.frames import FrameStore

MIN_OBSERVATION_BYTES = 1024
"""A smaller observation is faster to send with its batch."""
_CAPACITY_MARGIN = 1.2
_MAX_SHARE_OF_FREE_MEMORY = 0.5


class DeviceFrames:
    """The host's pool remains the one that is saved."""

    def __init__(self, store: FrameStore, capacity: int, device: torch.device) -> None:
        self.store, frames = store, torch.from_numpy(store.view_frames(store.dtype))
        self.pool = torch.empty(capacity, frames.shape[1], dtype=frames.dtype, device=device)
        self.pool[: len(frames)] = frames
        store.written_ids = []

    def synchronize(self) -> bool:
        """Send the frames that have changed. Returns False if they exceed the capacity."""
        store = self.store
        if len(store.pool) > len(self.pool) * store.frame_bytes:
            return False
        if store.written_ids:
            ids, store.written_ids = np.unique(np.concatenate(store.written_ids)), []
            self.pool.index_copy_(0, self._send(ids), self._send(store.view_frames(store.dtype)[ids]))
        return True

    def _send(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.pool.is_cuda else tensor).to(self.pool.device, non_blocking=True)


class FrameReference(NamedTuple):
    """Stands for a batch of observations in a `Batch`."""

    frames: DeviceFrames
    ids: Tensor

    def gather(self) -> Tensor:
        return self.frames.store.assemble(self.frames.pool[self.ids])


def copy_to_device(store: FrameStore, device: torch.device) -> DeviceFrames | None:
    """Sized for the full buffer at the rate of frames so far. None if the device has no space for that, or gains nothing."""
    store.written_ids = None
    capacity = int(len(store.pool) / store.frame_bytes * max(store.n_rows / store.n_used * _CAPACITY_MARGIN, 1.1))
    is_large = store.n_frames * store.frame_bytes >= MIN_OBSERVATION_BYTES
    fits = capacity * store.frame_bytes < get_free_memory(device) * _MAX_SHARE_OF_FREE_MEMORY
    return DeviceFrames(store, capacity, device) if is_large and fits else None


def get_free_memory(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
