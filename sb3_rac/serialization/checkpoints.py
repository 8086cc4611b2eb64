"""The callback that lets a run be resumed."""

from __future__ import annotations

import io
import os
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import filelock
from stable_baselines3.common.callbacks import BaseCallback

from sb3_rac.formats.files import Target, resolve_output_path
from sb3_rac.parsing import parse_count

if TYPE_CHECKING:
    from sb3_rac.rac import RAC


class Checkpoint(BaseCallback):
    """Keep one file at `path` from which `RAC.resume` can continue: every `save_freq` steps, and when training ends.

    `save_freq` counts the steps of all envs together. The path is locked while the model learns.
    """

    model: RAC

    def __init__(self, path: Target = "checkpoint.zip", save_freq: int = 10_000, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.path, self.save_freq = path, parse_count("save_freq", save_freq)

    @staticmethod
    def is_missing(callbacks: list[Any], path: Target) -> bool:
        """Whether `resume` must add a checkpoint for `path`: it is a file's, and the callbacks hold none at any depth."""
        return isinstance(path, (str, os.PathLike)) and not any(
            isinstance(each, Checkpoint) or not Checkpoint.is_missing(getattr(each, "callbacks", []), path)
            for each in callbacks
        )

    def _init_callback(self) -> None:
        if not hasattr(self.model, "save_checkpoint"):
            raise ValueError(f"sb3_rac's Checkpoint saves RAC models, not {type(self.model).__name__}.")
        self._saved_step = self.model.num_timesteps
        self._target = self._reserve_target()
        self.model.checkpoint_interval = self.save_freq

    def _reserve_target(self) -> Any:
        """Fails before the first step if the path cannot be written, or if a live run holds it."""
        if not isinstance(self.path, (str, os.PathLike)):
            if not (self.path.writable() and self.path.seekable()):
                raise ValueError("Checkpoint needs a path, or a stream that is writable and seekable.")
            return self.path
        path = resolve_output_path(self.path, ".zip")
        if path.is_dir():
            raise IsADirectoryError(f"The checkpoint path {self.path} is a directory.")
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_name(f".{path.name}.lock"), blocking=False, thread_local=False)
        try:
            if self.model._learn_scope is not None:
                self.model._learn_scope.enter_context(lock)
                self.model._learn_scope.callback(_remove_lock_file, lock.lock_file)
        except filelock.Timeout:
            raise FileExistsError(f"A live run is writing checkpoints to {path}: give this one another path.") from None
        return path

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        # Between rollouts, every step taken has been stored and trained on.
        if self.model.num_timesteps // self.save_freq > self._saved_step // self.save_freq:
            self._save()

    def _on_training_end(self) -> None:
        # The zoo calls this once more, even after an error in the middle of a step or before the first.
        was_interrupted = self.model._last_obs is None and not self.model._offline.total_step_count
        if not was_interrupted and self.model.num_timesteps > self._saved_step:
            self._save()

    def _save(self) -> None:
        if isinstance(self._target, os.PathLike):
            self.model.save_checkpoint(self._target)
        else:
            self.model.save_checkpoint(contents := io.BytesIO())
            self._target.seek(0)
            self._target.write(contents.getbuffer())
            self._target.truncate()
            self._target.flush()
        self._saved_step = self.model.num_timesteps
        if self.verbose:
            print(f"Saved a checkpoint of step {self._saved_step} to {self.path}")


def _remove_lock_file(path: str) -> None:
    with suppress(OSError):  # Windows refuses while the lock is held
        os.unlink(path)
