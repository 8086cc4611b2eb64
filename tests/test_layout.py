"""Imports between the package's parts run one way."""

import ast
from pathlib import Path

import sb3_rac

LAYERS = [
    "formats",
    "parsing",
    "regularizers",
    "tabular",
    "spaces",
    "wrappers",
    "envs",
    "distributions",
    "networks",
    "defaults",
    "config",
    "policies",
    "replay.frames",
    "replay.device_frames",
    "replay.batch",
    "replay.memory",
    "objectives",
    "buffers",
    "replay",
    "training",
    "collection",
    "settings",
    "gradient_steps",
    "offline",
    "serialization",
    "rac",
    "zoo",
    "tools.saved_run",
    "export",
    "tools",
    "__main__",
]


def get_layer_index(module):
    """By the longest matching prefix. A bare `sb3_rac` exports RAC, and `__init__` is that module."""
    matches = [layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")]
    return LAYERS.index(max(matches, key=len) if matches else "rac")


def test_no_module_imports_from_a_higher_layer():
    root, violations, import_count = Path(sb3_rac.__file__).parent, [], 0
    for path in root.rglob("*.py"):
        module = ".".join(path.relative_to(root).with_suffix("").parts)
        for node in ast.parse(path.read_text(encoding="utf-8")).body:  # not under `if TYPE_CHECKING`
            if isinstance(node, ast.ImportFrom) and node.module.startswith("sb3_rac"):
                names = [f"{node.module}.{alias.name}".removeprefix("sb3_rac.") for alias in node.names]
                violations += [(module, name) for name in names if get_layer_index(name) > get_layer_index(module)]
                import_count += len(names)
    assert import_count > 100 and violations == []
