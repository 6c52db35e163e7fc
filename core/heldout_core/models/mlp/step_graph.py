"""Replaying a training step as a CUDA graph, since kernel launches dominate a small network."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor


@cache
def _get_capture_stream() -> torch.cuda.Stream:
    """One for the process, because cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream()  # type: ignore[no-untyped-call]


class StepGraph:
    """Calls `run_step(*inputs, output)` on each index of the tensors' first axis.

    A graph has fixed addresses. So it reads its own copy of the tensors, at a counter on the
    device. No later epoch may have more steps than the first.
    """

    def __init__(self) -> None:
        self._graph: torch.cuda.CUDAGraph | None = None

    def run_steps(
        self,
        run_step: Callable[..., None],
        inputs: Sequence[Tensor],
        output: Tensor,
        raise_if_cancelled: Callable[[], None],
    ) -> None:
        step_count = replay_count = len(output)
        if self._graph is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._output = torch.empty_like(output)
            self._step_index = output.new_zeros(1, dtype=torch.int64)
            self._graph = self._run_and_capture_step(run_step)
            replay_count -= 1
        else:
            for static_tensor, tensor in zip(self._inputs, inputs, strict=True):
                static_tensor[:step_count] = tensor
            self._step_index.zero_()
        for _ in range(replay_count):
            raise_if_cancelled()
            self._graph.replay()
        output.copy_(self._output[:step_count])

    def _run_and_capture_step(self, run_step: Callable[..., None]) -> torch.cuda.CUDAGraph:
        def run_indexed_step() -> None:
            inputs = [tensor.index_select(0, self._step_index)[0] for tensor in self._inputs]
            output = torch.empty_like(self._output[:1])
            run_step(*inputs, output[0])
            self._output.index_copy_(0, self._step_index, output)
            self._step_index += 1

        graph, stream = torch.cuda.CUDAGraph(), _get_capture_stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            # The first step runs directly, since libraries cannot initialize during a capture.
            run_indexed_step()
            # `torch.cuda.graph` would also collect garbage, which takes longer than an epoch.
            graph.capture_begin()
            try:
                run_indexed_step()
            finally:
                graph.capture_end()
        torch.cuda.current_stream().wait_stream(stream)
        return graph
