"""The cache key that identifies the code behind a result."""

import hashlib
import importlib.metadata
import importlib.util
from pathlib import Path

_LIBRARIES = "torch numpy scipy gymnasium stable-baselines3 sb3-contrib rl-zoo3 sbx-rl ale-py box2d-py mujoco".split()  # noqa: SIM905


def compute_code_digest(*module_names: str) -> str:
    """Hash the source of sb3_rac and of `module_names`, and the versions of the libraries that affect training."""
    digest = hashlib.sha256()
    for name in ("sb3_rac", *module_names):
        spec = importlib.util.find_spec(name)
        if spec is None:
            raise ModuleNotFoundError(f"No module named {name!r}")
        package_files = [path for directory in spec.submodule_search_locations or [] for path in Path(directory).rglob("*.py")]
        for path in sorted(package_files) or [Path(str(spec.origin))] * spec.has_location:
            digest.update(path.read_bytes())
    for name in _LIBRARIES:
        # Without the local part, such as "+cpu", which differs between the machines of a cluster.
        versions = [each.version.partition("+")[0] for each in importlib.metadata.distributions(name=name)]
        digest.update(f"{name}={versions[:1]}".encode())
    return digest.hexdigest()[:8]
