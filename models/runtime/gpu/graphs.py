"""CUDA graphs, and copies to and from the device that do not wait for it.

Every thread sends its work to the default stream, so nothing overlaps and all graphs can share their working
memory. On the host, where Triton's interpreter runs, a graph is its function called again.
"""

import gc
import threading
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from torch import Tensor

# torch allows one capture at a time, and a capture and a replay both use its random generator's state.
_lock = threading.Lock()


class DeviceGraph:
    """A function of tensors with these shapes and types, recorded once and then launched as one.

    It must not read a tensor on the host, and what else it reads must stay where it is.
    """

    def __init__(
        self,
        function: Callable[..., Tensor],
        device: torch.device,
        *inputs: tuple[tuple[int, ...], torch.dtype],
        capture: bool = True,
    ) -> None:
        self._function = function  # a graph keeps nothing that it reads alive
        self._graph: torch.cuda.CUDAGraph | None = None
        with torch.inference_mode(False), torch.no_grad():
            self._inputs = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in inputs]
            if capture and device.type == "cuda":
                # The first call compiles and loads what it needs, which a capture may not.
                self._output = function(*self._inputs).clone()
                self._graph = _captured(lambda: self._output.copy_(function(*self._inputs)))

    def __call__(self, *inputs: Tensor | np.ndarray) -> Tensor:
        """An input may be short, and the rows after it stay as they were."""
        with _lock:
            for held, new in zip(self._inputs, inputs, strict=True):
                if len(new):
                    given = new if isinstance(new, Tensor) else staged(new, held.device)
                    held[: len(new)].copy_(given, non_blocking=True)
            return self.replay().clone()

    def replay(self) -> Tensor:
        if self._graph is None:
            with torch.no_grad():
                return self._function(*self._inputs)
        self._graph.replay()
        return self._output


class Download:
    """A tensor on its way to the host. `get` is the only place where a request waits for the device."""

    def __init__(self, tensor: Tensor) -> None:
        self._arrived = torch.cuda.Event() if tensor.is_cuda else None
        self._host = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda)
        self._host.copy_(tensor, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record()

    def get(self) -> np.ndarray:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._host.numpy()


def staged(array: np.ndarray, device: torch.device) -> Tensor:
    """A copy in pinned memory, which torch does not use again until the device has read it."""
    dtype = getattr(torch, array.dtype.name)
    tensor = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
    tensor.numpy()[...] = array
    return tensor


def release_memory() -> None:
    """Give the device what torch keeps for reuse. This waits for it, and no capture may be under way."""
    with _lock:
        torch.cuda.empty_cache()


def _captured(run: Callable[[], object]) -> torch.cuda.CUDAGraph:
    with _lock:
        stream, keeper = _shared()
        return _capture(run, stream, keeper.pool())


@cache
def _shared() -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """The stream of captures, and a graph that keeps their pool: torch frees one with its last graph."""
    stream = torch.cuda.Stream()
    return stream, _capture(lambda: torch.zeros(1, device="cuda"), stream, torch.cuda.graph_pool_handle())


def _capture(run: Callable[[], object], stream: torch.cuda.Stream, pool: object) -> torch.cuda.CUDAGraph:
    """`torch.cuda.graph` would wait for the device and empty the allocator's cache, while requests go on."""
    graph, was_collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    gc.disable()  # freeing another graph would spoil the capture
    try:
        with torch.cuda.stream(stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")  # type: ignore[arg-type]
            try:
                run()
            finally:
                graph.capture_end()
    finally:
        if was_collecting:
            gc.enable()
    torch.cuda.current_stream().wait_stream(stream)  # starting a capture writes the random generator's state
    return graph
