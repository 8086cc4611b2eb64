"""The memory that this process may use."""

from pathlib import Path

import psutil

PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")


def get_memory_limit() -> int:
    """In bytes: the host's memory, or the lowest limit of the process's Linux control groups, as a container sets."""
    limits = [psutil.virtual_memory().total]
    lines = PROCESS_CGROUPS.read_text().splitlines() if PROCESS_CGROUPS.exists() else []
    for _, controllers, group in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        root, name = (CGROUP_ROOT / "memory", "memory.limit_in_bytes") if controllers else (CGROUP_ROOT, "memory.max")
        relative = Path(group.lstrip("/"))
        files = [root / directory / name for directory in (relative, *relative.parents)]
        limits += [int(text) for file in files if file.exists() and (text := file.read_text().strip()).isdigit()]
    return min(limits)
