"""The rules of a CUDA graph on the CPU, so that a machine without a GPU tests the replayed step.

A capture records operations and changes no tensor. A replay repeats them on the same memory and
with the same Python numbers, and runs no Python code of the step.
"""

from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from heldout_core.models.mlp import step_graph

aten = torch.ops.aten
HOST_TRANSFERS = (
    aten.item,
    aten._local_scalar_dense,
    aten.is_nonzero,
    aten.nonzero,
    aten.lift_fresh,
)


class EmulatedGraph(TorchDispatchMode):
    def capture_begin(self):
        self.operations = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        assert operation.overloadpacket not in HOST_TRANSFERS, operation
        if operation._schema.is_mutable:
            self.operations.append((operation, args, kwargs, None))
            return kwargs.get("out", args[0])
        # The values are arbitrary during a capture, so an index may be out of range.
        is_gather = operation.overloadpacket is aten.index_select
        result = operation(*args[:2], args[2] * 0) if is_gather else operation(*args, **kwargs)
        first_output, first_input = tree_leaves(result)[0], tree_leaves(args)[0]
        is_view = first_output.untyped_storage() is first_input.untyped_storage()
        if not is_view:
            self.operations.append((operation, args, kwargs, result))
        return result

    def replay(self):
        for operation, args, kwargs, output in self.operations:
            result = operation(*args, **kwargs)
            if output is not None:
                output.copy_(result)


def emulate_cuda_graphs(monkeypatch):
    stream = SimpleNamespace(wait_stream=lambda _: None)
    monkeypatch.setattr(step_graph, "_get_capture_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", EmulatedGraph)
