"""Detection of what users change in the networks and optimizers between two calls of `train`."""

import operator
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as module_globals
from torch.optim import optimizer as optimizer_globals

from sb3_rac.networks.layers import HOOK_ATTRIBUTES, is_hooked

# torch has no public way to list hooks.
_GLOBAL_HOOKS = [
    *(getattr(module_globals, f"_global{name}") for name in HOOK_ATTRIBUTES),
    *(getattr(optimizer_globals, f"_global_optimizer_{name}_hooks") for name in ("pre", "post")),
]
_MODULE_CONTAINERS = {"_parameters", "_buffers", "_modules", *HOOK_ATTRIBUTES}
_UNWATCHED_ATTRIBUTES = vars(nn.Module()).keys() - _MODULE_CONTAINERS - {"training"}
_get_tensor_hooks = operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks")
_get_requires_grad = operator.attrgetter("requires_grad")


class Snapshot:
    """The identity of every attribute, hook, tensor and optimizer option. Comparing them takes microseconds."""

    def __init__(self, networks: Iterable[nn.Module], optimizers: Iterable[torch.optim.Optimizer]) -> None:
        self.modules = [module for network in networks for module in network.modules()]
        self.optimizers = list(optimizers)
        self.parameters = list(dict.fromkeys(each for module in self.modules for each in module.parameters(recurse=False)))
        self._groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        owners = [vars(owner) for owner in (*self.modules, *self.optimizers)]
        entries: list[tuple[Any, Any]] = [
            (owner, name) for owner in owners for name in owner if name not in _UNWATCHED_ATTRIBUTES
        ]
        containers: list[Any] = [*_GLOBAL_HOOKS, *(group["params"] for group in self._groups)]
        containers += [owner[name] for owner, name in entries if isinstance(owner[name], (dict, list))]
        containers += [state for optimizer in self.optimizers for state in optimizer.state.values()]
        # torch changes its own containers in place, so only their contents need watching.
        entries = [(owner, name) for owner, name in entries if name not in _MODULE_CONTAINERS]
        entries += [(each, key) for each in containers for key in (each if isinstance(each, dict) else range(len(each)))]
        self._holders, self._keys = zip(*entries, strict=True)
        self._objects = list(map(operator.getitem, self._holders, self._keys))
        self._containers = owners + containers
        self._contents = [container.copy() for container in self._containers]
        self._values = self._read_values()

    def _read_values(self) -> tuple[Any, ...]:
        parameters = self.parameters
        return (
            list(map(len, self._containers)),
            any(chain.from_iterable(map(_get_tensor_hooks, parameters))),
            list(map(_get_requires_grad, parameters)),
            list(map(torch.Tensor.data_ptr, parameters)),
            [group | {"lr": None, "params": None} for group in self._groups],
        )

    def is_current(self) -> bool:
        try:
            objects = map(operator.getitem, self._holders, self._keys)
            return self._values == self._read_values() and all(map(operator.is_, objects, self._objects))
        except KeyError:
            return False

    def restore(self) -> None:
        """Undo changes to attributes."""
        for container, contents in zip(self._containers, self._contents, strict=True):
            container.clear()
            container.update(contents) if isinstance(container, dict) else container.extend(contents)

    def has_hooks(self) -> bool:
        return (
            any(_GLOBAL_HOOKS)
            or any(map(is_hooked, self.modules))
            or any(chain.from_iterable(map(_get_tensor_hooks, self.parameters)))
            or any(each._optimizer_step_pre_hooks or each._optimizer_step_post_hooks for each in self.optimizers)
            or any("step" in vars(optimizer) for optimizer in self.optimizers)
        )
