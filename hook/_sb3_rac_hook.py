"""Adds `rac` to rl_zoo3 at the moment it is imported, since the zoo checks `--algo` before it loads any plugin.

Every interpreter imports this at start-up, so it uses nothing that is not loaded by then.
Set SB3_RAC_NO_ZOO_HOOK=1 to turn it off.
"""

import os
import sys


class _ZooFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "rl_zoo3":
            return None
        import importlib.util

        # A probe with importlib.util.find_spec also ends here, so the finder stays for the real import.
        index = sys.meta_path.index(self)  # type: ignore[arg-type]
        del sys.meta_path[index]
        try:
            spec = importlib.util.find_spec(name)
        finally:
            sys.meta_path.insert(index, self)  # type: ignore[arg-type]
        if spec is not None and hasattr(spec.loader, "path"):
            load = spec.loader.exec_module  # type: ignore[union-attr]

            def load_and_register(module: object) -> None:
                load(module)  # type: ignore[arg-type]
                _register()

            spec.loader.exec_module = load_and_register  # type: ignore[method-assign, union-attr]
        return spec


def _register() -> None:
    try:
        from sb3_rac.zoo import register

        register()
    except Exception as error:  # the zoo's other algorithms must keep working
        import warnings

        warnings.warn(f"sb3_rac could not add `rac` to rl_zoo3: {error!r}", stacklevel=2)


def install() -> None:
    is_disabled = os.environ.get("SB3_RAC_NO_ZOO_HOOK", "").strip().lower() not in ("", "0", "false")
    if not is_disabled and not any(isinstance(finder, _ZooFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ZooFinder())  # type: ignore[arg-type]
