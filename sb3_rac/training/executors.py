"""Executors run a `Learner`'s functions. They differ in speed and rounding, never in the algorithm."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from sb3_rac.networks.actors import Exploration
from sb3_rac.training.changes import Snapshot
from sb3_rac.training.compiler import TracedFunction, flatten_inputs, move_inputs
from sb3_rac.training.update import Learner, UpdateInput

_MAX_GRAPH_COUNT = 12
_MAX_COMPILED_POSITIONS = 16
"""Acting unrolls a chain, and a longer one would take minutes to compile."""
_LIBRARIES = ("torch", "stable_baselines3", "sb3_rac")
_MODE_DEPENDENT_FILES = ("batchnorm", "instancenorm", "dropout", "parametrizations")


class CompilationError(Exception):
    """The learner cannot be compiled. Nothing has been changed."""


class EagerExecutor:
    """Calls the modules, autograd and the optimizers as they are. It serves every network and hook."""

    def __init__(self, learner: Learner) -> None:
        self.learner, self._device = learner, learner.policy.device
        # Switching the mode takes a tenth of a small update.
        self._needs_training_mode = any(map(_may_depend_on_mode, learner.policy.modules()))

    def update(self, inputs: UpdateInput) -> dict[str, Tensor]:
        with self._use_training_mode():
            return self.learner.update(_minimize_with_optimizers, move_inputs(inputs, self._device))

    def act(self, observations: Any, exploration: Exploration) -> dict[str, Tensor]:
        with torch.inference_mode():
            return self.learner.act(*move_inputs((observations, exploration), self._device))

    @contextmanager
    def _use_training_mode(self) -> Iterator[None]:
        if self._needs_training_mode:
            self.learner.policy.set_training_mode(True)
        try:
            with torch.enable_grad():
                yield
        finally:
            if self._needs_training_mode:
                self.learner.policy.set_training_mode(False)


class CompiledExecutor(EagerExecutor):
    """Runs each function as one compiled graph, which for the update includes the backward passes and Adam.

    On a CUDA device, the graph is also captured, and a call returns before it has run.
    """

    def __init__(self, learner: Learner) -> None:
        super().__init__(learner)
        self._functions: dict[tuple[Any, ...], TracedFunction] = {}
        self._groups = [group for optimizer in learner.optimizers for group in optimizer.param_groups]
        self._gradients: dict[Tensor, Tensor] = {}
        self._written_gradients: dict[Tensor, Tensor] = {}
        for optimizer in learner.optimizers:
            optimizer.zero_grad()  # a parameter that has been frozen must not keep its last gradient
            for parameter in _list_trainable_parameters((optimizer,)):
                self._gradients[parameter] = torch.zeros_like(parameter)
                if not optimizer.state[parameter]:
                    moments = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
                    optimizer.state[parameter] = {"step": torch.zeros((), device=parameter.device), **moments}

    def update(self, inputs: UpdateInput) -> dict[str, Tensor]:
        result = self._run(self._trace_update, inputs, tuple([float(group["lr"]) for group in self._groups]))
        for parameter, gradient in self._written_gradients.items():
            if parameter.grad is not gradient:
                parameter.grad = gradient
        return result

    def act(self, observations: Any, exploration: Exploration) -> dict[str, Tensor]:
        # Without noise, the head samples from state of its own, which a graph would not follow.
        if not exploration.noise or self.learner.actor.codec.position_count > _MAX_COMPILED_POSITIONS:
            return super().act(observations, exploration)
        return self._run(self._trace_act, observations, exploration)

    def _run(self, function: Callable[..., dict[str, Tensor]], *arguments: Any) -> dict[str, Tensor]:
        tensors: list[Tensor] = []
        floats: list[float] = []
        signature: list[Any] = [function.__name__, torch.get_num_threads()]
        flatten_inputs(arguments, tensors, floats, signature)
        compiled = self._functions.get(key := tuple(signature))
        if compiled is None:
            compiled = self._functions[key] = self._compile(function, arguments)
        return compiled(tensors, floats)

    def _compile(self, function: Callable[..., dict[str, Tensor]], arguments: tuple[Any, ...]) -> TracedFunction:
        if len(self._functions) >= _MAX_GRAPH_COUNT:
            raise CompilationError("the shapes of the batches keep changing")
        learner = self.learner
        snapshot = Snapshot([learner.policy], [])
        # Tracing really executes an operation between a state tensor and a number, such as a counter's increment.
        states = [learner.policy.state_dict(), learner.temperature.state_dict()]
        states += [state for optimizer in learner.optimizers for state in optimizer.state.values()]
        originals = [(tensor, tensor.clone()) for state in states for tensor in state.values() if isinstance(tensor, Tensor)]
        try:
            with learner.actor.use_static_operators():
                traced = TracedFunction(function, arguments, self._device)
            if not snapshot.is_current():
                raise RuntimeError("a module changes its own attributes in forward")
            traced.compile()
        except Exception as error:
            snapshot.restore()  # a module may have kept a tensor of the trace
            raise CompilationError(f"compilation failed with {type(error).__name__}: {str(error).strip()[:300]}") from error
        finally:
            for tensor, original in originals:
                tensor.copy_(original)
        return traced

    @torch.no_grad()
    def _trace_act(self, observations: Any, exploration: Exploration) -> dict[str, Tensor]:
        return self.learner.act(observations, exploration)

    def _trace_update(self, inputs: UpdateInput, learning_rates: tuple[Tensor, ...]) -> dict[str, Tensor]:
        rates = dict(zip(map(id, self._groups), learning_rates, strict=True))

        def minimize(loss: Tensor, optimizers: tuple[torch.optim.Optimizer, ...]) -> None:
            parameters = _list_trainable_parameters(optimizers)
            if not (parameters and loss.requires_grad):
                return
            gradients = dict(zip(parameters, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True))
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        if (gradient := gradients.get(parameter)) is not None:
                            self._written_gradients[parameter] = self._gradients[parameter]
                            self._gradients[parameter].copy_(gradient)
                            _step_adam(parameter, gradient, optimizer.state[parameter], group, rates[id(group)])

        with self._use_training_mode():
            return self.learner.update(minimize, inputs)


def find_eager_reason(snapshot: Snapshot, is_requested: bool) -> str | None:
    """Why a graph would not do what the modules and optimizers do; unless `is_requested`, also why it might not."""
    if snapshot.has_hooks():
        return "a module, parameter or optimizer has a hook"
    for optimizer in snapshot.optimizers:
        if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW):
            return f"the optimizer is {type(optimizer).__name__}, not Adam or AdamW"
        for name in ("amsgrad", "maximize", "differentiable"):
            if any(group[name] for group in optimizer.param_groups):
                return f"the optimizer has {name}=True"
    if is_requested:
        return None
    if not snapshot.parameters[0].is_cpu:
        return "the device is not the CPU; fast_update=True compiles, and captures CUDA graphs"
    for module in snapshot.modules:
        if isinstance(module, torch.nn.Conv2d):
            return "convolutions gain nothing from compilation"
        if _is_user_defined(module):  # it may read Python state, which a graph would freeze
            return f"{type(module).__name__} is user-defined; fast_update=True tries to compile it"
    return None


def _is_user_defined(module: torch.nn.Module) -> bool:
    return type(module).__module__.partition(".")[0] not in _LIBRARIES


def _may_depend_on_mode(module: torch.nn.Module) -> bool:
    is_known = type(module).__module__.endswith(_MODE_DEPENDENT_FILES) or isinstance(module, torch.nn.RReLU)
    return is_known or hasattr(module, "dropout") or _is_user_defined(module)


def _list_trainable_parameters(optimizers: tuple[torch.optim.Optimizer, ...]) -> list[Tensor]:
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [parameter for group in groups for parameter in group["params"] if parameter.requires_grad]


def _minimize_with_optimizers(loss: Tensor, optimizers: tuple[torch.optim.Optimizer, ...]) -> None:
    for parameter in (each for optimizer in optimizers for group in optimizer.param_groups for each in group["params"]):
        parameter.grad = None  # a fifth of the time of `zero_grad`
    parameters = _list_trainable_parameters(optimizers)
    if parameters and loss.requires_grad:
        loss.backward(inputs=parameters)
    for optimizer in optimizers:
        optimizer.step()


@torch.no_grad()
def _step_adam(parameter: Tensor, gradient: Tensor, state: dict[str, Tensor], group: dict[str, Any], rate: Tensor) -> None:
    """torch's Adam and AdamW as plain tensor operations on the optimizer's own state, which the compiler fuses."""
    (beta1, beta2), decay = group["betas"], group["weight_decay"]
    if decay and group["decoupled_weight_decay"]:
        parameter.mul_(1 - rate * decay)
    elif decay:
        gradient = gradient + decay * parameter
    step = state["step"].add_(1)
    average = state["exp_avg"].mul_(beta1).add_(gradient * (1 - beta1))
    square = state["exp_avg_sq"].mul_(beta2).add_(gradient * gradient * (1 - beta2))
    correction = (1 - beta2**step).sqrt()
    # Stacking makes the compiler compute these once, and not for every element.
    step_size, epsilon = torch.stack([rate * correction / (1 - beta1**step), group["eps"] * correction])
    parameter.sub_(step_size * average / (square.sqrt() + epsilon))
