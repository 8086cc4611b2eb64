"""The description of one training run of a comparison, and its launcher."""

import hashlib
import json
import os
import re
import subprocess
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml

from sb3_rac.formats.files import open_to_replace

JOB_FILE, CURVE_FILE, PARTIAL_CURVE_FILE = "job.yml", "curve.json", "unfinished.json"
Curve = list[dict[str, float]]


@dataclass(frozen=True)
class Job:
    env: str
    algo: str
    regularizer: str | None
    ent_coef: str | None
    seed: int
    steps: int | None
    eval_freq: int | None
    eval_episodes: int
    params: dict[str, Any]
    """Overrides of the YAML's values."""
    yaml_text: str | None
    """The hyperparameter file's content, so that a remote worker needs no copy. None selects the zoo's own file."""
    gym_packages: list[str]
    code_digest: str
    device: str = "auto"

    @property
    def label(self) -> str:
        return (self.regularizer or self.algo) + (f" λ={self.ent_coef}" if self.ent_coef else "")

    @property
    def settings(self) -> str:
        """Everything that affects the result, except `env`, `label` and `seed`."""
        options: dict[str, Any] = {"steps": self.steps, "eval_freq": self.eval_freq, "eval_episodes": self.eval_episodes}
        options["device"] = self.device != "auto" and self.device
        digests = {"yaml": self.yaml_text and _hash_text(self.yaml_text), "code": self.code_digest}
        items = [f"{name}:{value}" for name, value in (options | digests).items() if value]
        return " ".join(items + [f"{name}:{value!r}" for name, value in sorted(self.params.items())])

    def get_directory(self, root: Path) -> Path:
        """The name includes a digest of all settings and of the code, so a change of either starts a new run."""
        env, label = (re.sub(r"[^A-Za-z0-9.-]+", "_", name).strip("_")[:60] for name in (self.env, self.label))
        return root / env / f"{label}-seed{self.seed}-{_hash_text(f'{self.env} {self.label} {self.settings}')}"


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]


def write_text(path: Path, text: str) -> None:
    with open_to_replace(path, "") as file:
        file.write(text.encode())


def run_job(job: Job, root: Path) -> tuple[Job, Curve | str]:
    """Return the job with its curve or an error message. It runs in a subprocess, so a crash does not stop other jobs."""
    directory = job.get_directory(root)
    write_text(directory / JOB_FILE, yaml.dump(asdict(job)))  # unlike JSON, preserves tuples and integer keys in `params`
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    command = [sys.executable, "-m", "sb3_rac.tools.comparison.worker", str(directory)]
    log_path = directory / "log.txt"
    # The worker exits when its stdin closes, so it does not outlive this process.
    with (
        open(log_path, "ab") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment) as worker,
    ):
        status = worker.wait()
    if status == 0:
        return job, json.loads((directory / CURVE_FILE).read_text())
    last_lines = log_path.read_text(errors="replace").strip().splitlines()[-1:]
    return job, f"exit status {status}: {''.join(last_lines)} (see {log_path})"
