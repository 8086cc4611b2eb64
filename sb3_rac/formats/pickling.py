"""Unpickling that follows moved classes and rejects bytecode of another Python version."""

import pickle
import sys
from typing import Any

from sb3_rac.formats.migrations import MOVED_CLASSES

PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


class ForeignBytecodeError(pickle.UnpicklingError):
    """The pickle defines a function by the bytecode of another Python version, which could crash the interpreter."""


class Unpickler(pickle.Unpickler):
    python_version = PYTHON_VERSION
    """The version that wrote the pickle."""

    def find_class(self, module: str, name: str) -> Any:
        # cloudpickle refers to this function before the code object of every function that it stores by value.
        if name == "_make_function" and module.startswith("cloudpickle") and self.python_version != PYTHON_VERSION:
            raise ForeignBytecodeError(f"it contains code compiled by Python {self.python_version}, not {PYTHON_VERSION}")
        return super().find_class(*MOVED_CLASSES.get((module, name), (module, name)))


def load_pickle(file: Any, description: str) -> Any:
    """Read a file that `pickle.dump` wrote. Raises a ValueError that contains `description` if that fails."""
    try:
        loaded = Unpickler(file).load()
        file.read()  # a zip entry checks its CRC at the end
    except ImportError as error:
        raise ValueError(f"Cannot restore {description}: {error}. It is damaged, or needs that import.") from error
    except Exception as error:  # a flipped byte can make pickle raise anything
        if "format version" in str(error):
            raise
        raise ValueError(f"{description} is damaged: {error!r}") from error
    return loaded
