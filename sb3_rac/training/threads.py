"""The number of threads for a computation: a rule of its size. The process's setting is the upper limit."""

import math
import os
import threading
import time

import psutil
import torch

_MIN_PARALLEL_SIZE = 20_000_000
"""Rows × parameters below which synchronizing a second thread costs more than it saves."""
_MEASUREMENT_SECONDS = 0.25
_MAX_PREEMPTIONS_PER_SECOND = 80


def is_parallel(batch_size: int, parameter_count: int) -> bool:
    return batch_size * parameter_count >= _MIN_PARALLEL_SIZE


def select_thread_count(batch_size: int, parameter_count: int) -> int:
    return torch.get_num_threads() if is_parallel(batch_size, parameter_count) else 1


class limit_threads:
    """A context manager. A class, because a generator would cost more than a small network's forward pass."""

    def __init__(self, limit: int) -> None:
        self._limit = limit

    def __enter__(self) -> None:
        self._previous = torch.get_num_threads()
        if self._previous > self._limit:
            torch.set_num_threads(self._limit)

    def __exit__(self, *exception: object) -> None:
        if self._previous > self._limit:
            torch.set_num_threads(self._previous)


class SpinLimiter:
    """Stops OpenMP's threads from busy-waiting while another process competes for the cores.

    A spinning thread occupies the core that its partner needs, which makes two trainings at once several times slower.
    GNU OpenMP reads its wait policy only at start-up, but sleeps instead of spinning whenever it manages more threads
    than there are cores. Idle thread teams therefore switch the policy. No result changes, since no work moves.
    """

    def __init__(self) -> None:
        self._release: threading.Event | None = None
        self._time, self._preemption_count = -math.inf, 0

    def refresh(self) -> None:
        """Call between parallel computations."""
        elapsed = time.monotonic() - self._time
        if elapsed < _MEASUREMENT_SECONDS:
            return
        count = psutil.Process().num_ctx_switches().involuntary
        is_contended = (count - self._preemption_count) / elapsed > _MAX_PREEMPTIONS_PER_SECOND
        self._time, self._preemption_count = time.monotonic(), count
        if not is_contended:
            self.release()
        elif self._release is None:
            self._release = threading.Event()
            for _ in range((os.cpu_count() or 1) // max(torch.get_num_threads() - 1, 1)):
                threading.Thread(target=_hold_idle_team, args=(self._release,), daemon=True).start()

    def release(self) -> None:
        if self._release is not None:
            self._release.set()
            self._release = None

    __del__ = release


def _hold_idle_team(release: threading.Event) -> None:
    torch.ones(2**17)  # large enough to run in parallel, which creates this thread's team
    release.wait()
