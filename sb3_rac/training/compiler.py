"""Tracing and compilation with Inductor. No other file uses torch's compiler APIs."""

import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only

from sb3_rac.training.cuda_graphs import CapturedFunction

_LOCK = threading.Lock()  # tracing patches nn.Module for the whole process
_MAX_CACHED_GRAPHS = 64
_compiled_graphs: dict[Any, Callable[..., list[Tensor]]] = {}


def _multiply_batches(left: Tensor, right: Tensor) -> Tensor:
    """A product with a side of length 1 is faster as a fused loop than as a call of BLAS."""
    if left.shape[2] == 1:
        return left * right
    return (left * right.mT).sum(2, keepdim=True) if right.shape[2] == 1 else NotImplemented


def _multiply_and_add(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """The bias then fuses with the activation, instead of being copied into the product's output first."""
    return torch.bmm(left, right) + bias


_DECOMPOSITIONS: dict[Any, Any] = {
    torch.ops.aten.bmm.default: _multiply_batches,
    torch.ops.aten.baddbmm.default: _multiply_and_add,
}


def flatten_inputs(node: Any, tensors: list[Tensor], floats: list[float], signature: list[Any]) -> None:
    """Split nested tuples and dicts into what a graph takes as inputs, and what it assumes."""
    for value in node.values() if isinstance(node, dict) else node:
        if isinstance(value, Tensor):
            tensors.append(value.contiguous())
            signature += value.shape, value.dtype
        elif isinstance(value, float):
            floats.append(value)
        elif isinstance(value, (tuple, dict)):
            signature.append(tuple(value) if isinstance(value, dict) else len(value))
            flatten_inputs(value, tensors, floats, signature)
        else:
            signature.append(value)


def move_inputs(node: Any, device: torch.device) -> Any:
    return node if device.type == "cpu" else tree_map_only(Tensor, lambda tensor: tensor.to(device), node)


def _rebuild_inputs(node: Any, tensors: Iterator[Tensor], floats: Iterator[Tensor]) -> Any:
    if isinstance(node, dict):
        return {key: _rebuild_inputs(value, tensors, floats) for key, value in node.items()}
    if isinstance(node, tuple):
        return getattr(node, "_make", tuple)(_rebuild_inputs(value, tensors, floats) for value in node)
    return next(tensors) if isinstance(node, Tensor) else next(floats) if isinstance(node, float) else node


class TracedFunction:
    """A function of nested tensors and floats that returns a dict of tensors, as one graph of tensor operations.

    Tracing runs on tensors without values, so it raises at any host read. Inputs may be on the host.
    The tensors that the function reaches through modules and optimizers become further inputs of the graph.
    """

    def __init__(self, function: Callable[..., dict[str, Tensor]], arguments: tuple[Any, ...], device: torch.device) -> None:
        def call_flat(*inputs: Tensor) -> list[Tensor]:
            result = function(*_rebuild_inputs(arguments, iter(inputs[1:]), iter(inputs[0].unbind())))
            self._output_names = list(result)
            return [output.detach().clone() for output in result.values()]

        tensors: list[Tensor] = []
        self._floats: list[float] = []
        flatten_inputs(arguments, tensors, self._floats, [])
        self._float_tensor = torch.tensor(self._floats)
        inputs = [tensor.to(device, copy=True) for tensor in (self._float_tensor, *tensors)]
        with _LOCK:
            graph = make_fx(call_flat, _DECOMPOSITIONS, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
        self.graph, self._state = _lift_state(graph)
        self._examples: list[Any] = inputs + self._state
        self._device = device
        self._bind(self.graph)

    def compile(self) -> None:
        """Raises if there is no C++ compiler. Inductor keeps the result in its disk cache."""
        from torch._inductor import standalone_compile

        options: dict[str, Any] = {"cpp_wrapper": True, "cpp.threads": torch.get_num_threads(), "compile_threads": 1}
        if self._device.type != "cpu":
            options = {"deterministic": True}  # otherwise a timing selects the order of each sum
        options |= {"size_asserts": False, "alignment_asserts": False}  # the caller selects the graph by its input shapes
        key = self.graph.code, torch.get_num_threads(), *((x.shape, x.stride(), x.dtype, x.device) for x in self._examples)
        with _LOCK, torch.no_grad():
            if key not in _compiled_graphs:
                if len(_compiled_graphs) >= _MAX_CACHED_GRAPHS:
                    del _compiled_graphs[next(iter(_compiled_graphs))]
                _compiled_graphs[key] = standalone_compile(
                    self.graph, self._examples, dynamic_shapes="from_example_inputs", options={"config_patches": options}
                )
            self._bind(_compiled_graphs[key])

    def _bind(self, graph: Callable[..., list[Tensor]]) -> None:
        state, device = self._state, self._device
        self._run: Callable[..., list[Tensor]] = lambda *inputs: graph(*move_inputs(inputs, device), *state)
        if device.type == "cuda":
            self._run = CapturedFunction(self._run, device)

    def __call__(self, tensors: list[Tensor], floats: list[float]) -> dict[str, Tensor]:
        if floats != self._floats:
            self._floats, self._float_tensor = floats, self._float_tensor.new_tensor(floats)
        return dict(zip(self._output_names, self._run(self._float_tensor, *tensors), strict=True))


def _lift_state(module: fx.GraphModule) -> tuple[fx.GraphModule, list[Tensor]]:
    """Replace the graph's constants by inputs. Inductor could otherwise fold their current values into the code."""
    graph = module.graph
    last_input = graph.find_nodes(op="placeholder")[-1]
    inputs: dict[Any, fx.Node] = {}
    state: list[Tensor] = []
    for node in list(graph.nodes):
        node.meta.clear()  # it describes the tensors of the finished trace
        if node.op == "get_attr":
            tensor = getattr(module, node.target).detach()
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
            if key not in inputs:
                with graph.inserting_after(last_input):
                    inputs[key] = last_input = graph.placeholder(f"state_{len(state)}")
                state.append(tensor)
            node.replace_all_uses_with(inputs[key])
            graph.erase_node(node)
    graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule({}, graph), state
