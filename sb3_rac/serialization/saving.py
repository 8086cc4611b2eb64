"""Writing models, checkpoints and replay buffers. The package's own classes are stored as names and plain data."""

from __future__ import annotations

import hashlib
import io
import itertools
import os
import pickle
import warnings
import zipfile
from collections.abc import Iterable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from stable_baselines3.common.save_util import save_to_zip_file

from sb3_rac.buffers import CompactReplayBuffer
from sb3_rac.formats.files import FORMAT_VERSION, Target, open_to_replace
from sb3_rac.policies import POLICY_CLASSES
from sb3_rac.serialization.env_metadata import describe_env
from sb3_rac.serialization.run_state import RUN_STATE_ENTRY, capture_run_state

if TYPE_CHECKING:
    from sb3_rac.rac import RAC


def save_model(
    model: RAC,
    target: Target,
    exclude: Iterable[str] | None = None,
    include: Iterable[str] | None = None,
    with_run_state: bool = False,
) -> None:
    contents = io.BytesIO()
    save_to_zip_file(contents, _get_attributes(model, exclude, include), model.get_parameters(), {})
    with (
        open_to_replace(target, ".zip", partial(_preserve_other_run, model, with_run_state)) as file,
        zipfile.ZipFile(contents) as source,
        zipfile.ZipFile(_hide_seek(file), "w") as archive,
    ):
        for name in source.namelist():
            archive.writestr(name, source.read(name))
        if with_run_state:
            state = capture_run_state(model) | {"replay_buffer": _to_portable(model.replay_buffer)}
            with archive.open(RUN_STATE_ENTRY, "w", force_zip64=True) as entry:
                pickle.dump(state, entry, pickle.HIGHEST_PROTOCOL)
    model._own_checkpoints.add(compute_fingerprint(archive))


def save_replay_buffer(buffer: Any, target: Target) -> None:
    with open_to_replace(target, ".pkl") as file:
        pickle.dump(_to_portable(buffer), file, pickle.HIGHEST_PROTOCOL)


def compute_fingerprint(archive: zipfile.ZipFile) -> str:
    """Identifies a file's contents by the checksums in its directory."""
    return hashlib.sha256(repr([(entry.filename, entry.CRC) for entry in archive.infolist()]).encode()).hexdigest()


def _get_attributes(model: RAC, exclude: Iterable[str] | None, include: Iterable[str] | None) -> dict[str, Any]:
    data = vars(model) | {
        "format_version": FORMAT_VERSION,
        "regularizer": model.regularizer.to_portable(),
        "policy_class": {value: name for name, value in POLICY_CLASSES.items()}.get(model.policy_class, model.policy_class),  # type: ignore[arg-type]
        "replay_buffer_class": None if model.replay_buffer_class is CompactReplayBuffer else model.replay_buffer_class,
        "_collector": asdict(model._collector),
        "_statistics": asdict(model._statistics),
        "_offline": asdict(model._offline),
        "_default_names": sorted(model._default_names),
        "num_timesteps": model.num_timesteps - model._offline.step_count * (model._learn_scope is not None),
    }
    if model.env is not None:
        data["trained_on"] = model.trained_on | describe_env(model.env)  # closed subprocesses no longer answer
    excluded = {*(exclude or ()), *model._excluded_save_params()}.difference(include or ())
    excluded |= {name.partition(".")[0] for names in model._get_torch_save_params() for name in names}
    return {name: value for name, value in data.items() if name not in excluded}


def _hide_seek(file: Any) -> Any:
    """zipfile then never rewinds, which a stream in append mode would ignore."""
    return SimpleNamespace(write=file.write, flush=file.flush)


def _to_portable(buffer: Any) -> Any:
    return buffer.__getstate__() if type(buffer) is CompactReplayBuffer else buffer


def _preserve_other_run(model: RAC, is_checkpoint: bool, path: Path) -> None:
    """Rename the file at `path` if it is another run's, unless one plain model replaces another as in SB3."""
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if compute_fingerprint(archive) in model._own_checkpoints or not (
            is_checkpoint or RUN_STATE_ENTRY in archive.namelist()
        ):
            return
    candidates = (path.with_suffix(f".{index}{path.suffix}") for index in itertools.count(1))
    backup = next(candidate for candidate in candidates if not candidate.exists())
    warnings.warn(f"{path} was saved by another run, and is kept as {backup.name}. RAC.resume continues a run.", stacklevel=2)
    os.rename(path, backup)
