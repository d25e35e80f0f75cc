"""A training step as a CUDA graph.

A step launches hundreds of kernels that each take microseconds, so without a graph the GPU spends
most of its time waiting for Python.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Step = Callable[[Tensor], Tensor]


def replayed(
    step: Step, generator: torch.Generator, optimisers: Sequence[torch.optim.Optimizer]
) -> Step:
    """`step`, run once for each shape of its argument, and from then on replayed.

    Whatever changes between calls must live in tensors. Each result overwrites the last.
    """
    graphs: dict[torch.Size, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
    # Adam refuses to be captured without this flag, and warns when it has it outside a capture.
    groups = [group for each in optimisers for group in each.param_groups if "capturable" in group]

    def capture(argument: Tensor) -> tuple[torch.cuda.CUDAGraph, Tensor, Tensor]:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        graph.register_generator_state(generator)
        for group in groups:
            group["capturable"] = True
        # cuBLAS has a workspace for each stream, which graphs that run together must not share.
        with torch.cuda.graph(
            graph, stream=None if stream == torch.cuda.default_stream() else stream
        ):
            result = step(argument)
        for group in groups:
            group["capturable"] = False
        return graph, argument, result

    def call(argument: Tensor) -> Tensor:
        with torch.cuda.device(argument.device):
            if argument.shape not in graphs:
                first = step(argument)  # creates the optimisers' state, which a capture must not
                graphs[argument.shape] = capture(argument.clone())
                return first
            graph, fixed, result = graphs[argument.shape]
            fixed.copy_(argument)
            graph.replay()
            return result

    return call
