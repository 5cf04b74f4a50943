"""Capture a function's many small kernels once for each shape of its inputs, and replay them as one."""

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

WARMUP_CALL_COUNT, MAX_GRAPH_COUNT = 2, 64  # capturing costs too much time and memory for a rare shape
Shapes = tuple[torch.Size, ...]


class CudaGraph:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._call_counts: Counter[Shapes] = Counter()
        self._graphs: dict[Shapes, tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}
        self._stream = torch.cuda.Stream()
        self._pool = torch.cuda.graph_pool_handle()  # safe to share, since results are copied out at once

    def __call__(self, *arguments: Tensor) -> Any:
        shapes = tuple(argument.shape for argument in arguments)
        if shapes not in self._graphs:
            self._call_counts[shapes] += 1
            if self._call_counts[shapes] <= WARMUP_CALL_COUNT or len(self._graphs) == MAX_GRAPH_COUNT:
                return self._function(*arguments)
            self._graphs[shapes] = self._capture_graph([argument.clone() for argument in arguments])
        graph, inputs, outputs = self._graphs[shapes]
        for static_input, argument in zip(inputs, arguments):
            static_input.copy_(argument)
        graph.replay()
        return tree_map_only(Tensor, Tensor.clone, outputs)

    def _capture_graph(self, inputs: list[Tensor]) -> tuple[torch.cuda.CUDAGraph, list[Tensor], Any]:
        if not self._graphs:
            gc.collect()  # frees the device memory of graphs that are no longer used
        # Libraries initialize on their first use of a stream, which must not happen during capture.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            self._function(*inputs)
        graph = torch.cuda.CUDAGraph()
        with _disable_garbage_collection(), torch.cuda.graph(graph, self._pool, self._stream):
            outputs = self._function(*inputs)
        return graph, inputs, outputs


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Freeing an old graph would invalidate the capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
