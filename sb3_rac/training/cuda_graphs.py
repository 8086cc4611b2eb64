"""Replays a compiled function as a CUDA graph, with one transfer for all of its inputs."""

from collections.abc import Callable
from itertools import accumulate

import torch
from torch import Tensor

_ALIGNMENT = 256


class PackedInputs:
    """Tensors at fixed addresses on `device`. Those that come from the host share one buffer."""

    def __init__(self, examples: list[Tensor], device: torch.device) -> None:
        sizes = [-(-example.nbytes // _ALIGNMENT) * _ALIGNMENT * example.is_cpu for example in examples]
        self._host_bytes = torch.empty(sum(sizes), dtype=torch.uint8, pin_memory=device.type == "cuda")
        self._device_bytes = torch.empty_like(self._host_bytes, device=device)
        self.tensors, self._destinations = [], []
        for example, start in zip(examples, accumulate(sizes, initial=0), strict=False):
            if example.is_cpu:
                destination, tensor = (
                    buffer[start : start + example.nbytes].view(example.dtype).view(example.shape)
                    for buffer in (self._host_bytes, self._device_bytes)
                )
            else:
                destination = tensor = torch.empty_like(example)
            self.tensors.append(tensor)
            self._destinations.append(destination)

    def fill(self, tensors: list[Tensor]) -> None:
        for destination, tensor in zip(self._destinations, tensors, strict=True):
            destination.copy_(tensor)
        self._device_bytes.copy_(self._host_bytes, non_blocking=True)


class CapturedFunction:
    """Returns without waiting for the GPU. Each call overwrites the outputs of the previous one."""

    def __init__(self, function: Callable[..., list[Tensor]], device: torch.device) -> None:
        self._function, self._device = function, device
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: list[Tensor] = []
        self._transfer = torch.cuda.Event()

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        with torch.cuda.device(self._device):
            if self._graph is None:
                self._inputs = PackedInputs(list(tensors), self._device)
            self._transfer.synchronize()  # the previous transfer may still be reading the host's buffer
            self._inputs.fill(list(tensors))
            self._transfer.record()
            if self._graph is not None:
                self._graph.replay()
                return self._outputs
            # The first call also lets the libraries select their kernels. Capturing executes nothing.
            outputs, graph = self._function(*self._inputs.tensors), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs.tensors)
            self._graph = graph
            return outputs


def start_download(tensors: dict[str, Tensor]) -> Callable[[], dict[str, Tensor]]:
    """Returns a function that gives the tensors on the host. It does not wait for GPU work that is queued in between."""
    first = next(iter(tensors.values()))
    if not first.is_cuda:
        return lambda: {name: tensor.cpu() for name, tensor in tensors.items()}
    copies = {name: tensor.to("cpu", non_blocking=True) for name, tensor in tensors.items()}
    event = torch.cuda.current_stream(first.device).record_event()

    def finish_download() -> dict[str, Tensor]:
        event.synchronize()
        return copies

    return finish_download
