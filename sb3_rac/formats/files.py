"""Atomic file writes, and the format version."""

import glob
import io
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

FORMAT_VERSION = 2

Target = str | os.PathLike | io.BufferedIOBase


def require_known_format(version: Any, description: str) -> None:
    if not isinstance(version, int):
        raise ValueError(f"{description} was not saved by sb3_rac, or is damaged: it has no format version.")
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{description} has format version {version}, but this sb3_rac reads up to {FORMAT_VERSION}. "
            "It was saved by a newer release: upgrade sb3_rac."
        )


def resolve_output_path(target: str | os.PathLike, suffix: str) -> Path:
    """The absolute path, with `suffix` appended if it has none, as in SB3."""
    path = Path(target)
    return (path if path.suffix else Path(f"{path}{suffix}")).resolve()


@contextmanager
def open_to_read(source: Target, suffix: str) -> Iterator[Any]:
    """Open `source`, or as in SB3 `source` + `suffix`."""
    if not isinstance(source, (str, os.PathLike)):
        yield source
        return
    path, suffixed = Path(source), Path(f"{source}{suffix}")
    if not path.is_file() and not suffixed.is_file():
        raise FileNotFoundError(f"There is no file {path}" + ("." if path.suffix == suffix else f" or {suffixed}."))
    with open(path if path.is_file() else suffixed, "rb") as file:
        yield file


@contextmanager
def open_to_replace(target: Target, suffix: str, before_replace: Callable[[Path], None] | None = None) -> Iterator[Any]:
    """A file that replaces `target` only after the block has finished and the bytes are on disk."""
    if not isinstance(target, (str, os.PathLike)):
        yield target
        target.flush()
        return
    path = resolve_output_path(target, suffix)
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale_partial_files(path)
    partial = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}.partial")
    try:
        with open(partial, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.is_file():
            shutil.copymode(path, partial)
            if before_replace is not None:
                before_replace(path)
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _remove_stale_partial_files(path: Path) -> None:
    """A killed process cannot remove its partial file, which can be gigabytes."""
    for partial in path.parent.glob(f".{glob.escape(path.name)}.*.*.partial"):
        process_id = partial.name.split(".")[-3]
        if process_id.isdigit() and not psutil.pid_exists(int(process_id)):
            partial.unlink(missing_ok=True)
